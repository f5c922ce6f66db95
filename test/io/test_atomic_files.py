"""Atomic file writes."""

import pytest

from depth_completion_ros.io.atomic_files import open_atomically, write_atomically


@pytest.mark.parametrize("durable", [False, True])
def test_interrupted_write_keeps_earlier_file_and_removes_temporary_file(tmp_path, durable):
    path = tmp_path / "file"
    write_atomically(path, b"first", durable)
    with pytest.raises(KeyboardInterrupt), open_atomically(path, durable) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"first"
    write_atomically(path, b"second", durable)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"second"
