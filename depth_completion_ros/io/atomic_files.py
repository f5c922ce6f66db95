"""Atomic file writes. A failed write raises an OSError that has the destination path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomically(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds. `durable` adds an fsync."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, durable: bool = False) -> None:
    """Replace `path` with `content`, or leave it unchanged. `durable` adds an fsync.

    Do not pass `BytesIO.getbuffer()`: an error's traceback keeps the view alive, and CPython can crash when
    it collects the BytesIO first.
    """
    with open_atomically(path, durable) as file:
        file.write(content)


def append_atomically(path: Path, content: bytes) -> None:
    """Append `content` to `path`. A partial write is rolled back."""
    with path.open("ab", buffering=0) as file:
        written_count = 0
        try:
            while written_count < len(content):
                written_count += file.write(content[written_count:])
        except OSError as error:
            if written_count:
                file.truncate(file.tell() - written_count)
            raise OSError(error.errno, error.strerror, str(path)) from error
