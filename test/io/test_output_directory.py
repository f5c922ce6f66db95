"""Staging and replacement in an output directory."""

import pytest

from depth_completion_ros.io.output import OutputDirectory


def write_files(path, names, text, error=None):
    with OutputDirectory(path, "job", ["*/*.txt"], overwrite=True) as directory:
        for name in names:
            directory.add_file(name).write_text(text)
        if error:
            raise error


def read_files(path):
    return {str(file.relative_to(path)): file.read_text() for file in path.rglob("*.txt")}


@pytest.mark.parametrize("error", [OSError(), ValueError(), KeyboardInterrupt()])
def test_failed_job_keeps_earlier_files(tmp_path, error):
    write_files(tmp_path, ["a/1.txt", "b/1.txt"], "old")
    with pytest.raises(type(error)):
        write_files(tmp_path, ["a/1.txt", "c/1.txt"], "new", error)
    assert read_files(tmp_path) == {"a/1.txt": "old", "b/1.txt": "old"}


def test_job_without_files_keeps_earlier_files(tmp_path):
    write_files(tmp_path, ["a/1.txt"], "old")
    write_files(tmp_path, [], "new")
    assert read_files(tmp_path) == {"a/1.txt": "old"}


def test_successful_job_replaces_earlier_files_and_stale_staging_directory(tmp_path):
    write_files(tmp_path, ["a/1.txt", "b/1.txt"], "old")
    (tmp_path / ".depth-completion/job.staging/a").mkdir(parents=True)
    (tmp_path / ".depth-completion/job.staging/a/9.txt").write_text("from a killed process")
    write_files(tmp_path, ["a/1.txt", "c/1.txt"], "new")
    assert read_files(tmp_path) == {"a/1.txt": "new", "c/1.txt": "new"}
    assert not (tmp_path / "b").exists()
    assert (tmp_path / ".depth-completion/job").read_text() == "a/1.txt\nc/1.txt\n"
