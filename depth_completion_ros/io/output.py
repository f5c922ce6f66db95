"""Output files and directories, and the rules for replacing them.

An output directory's `.depth-completion/` contains a lock file and, for each command, a manifest of the
files that it wrote and a staging directory.
"""

import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import append_atomically, write_atomically
from depth_completion_ros.io.paths import expand_home

_METADATA_DIRECTORY = ".depth-completion"
InputPaths = Iterable[Path | str | None]
"""The paths that a command reads. Entries that do not exist, such as a shipped model's name, are ignored."""


class OutputFile:
    """An output `path` that the user named. The constructor validates it, and writes nothing.

    It must end in one of `suffixes`, must not be one of `inputs`, and may exist only with `overwrite`.
    """

    def __init__(
        self, path: Path, suffixes: tuple[str, ...], overwrite: bool, inputs: InputPaths = ()
    ) -> None:
        self.path = expand_home(path)
        self._overwrite = overwrite
        self._input_paths = _resolve_existing_paths(inputs)
        if path.suffix.lower() not in suffixes:
            raise InputError(f"cannot write {path}: give a file name that ends in {' or '.join(suffixes)}")
        self._check_path(self.path)

    def prepare_path(self) -> Path:
        """Validate the path again after a long job, create its parent directory, and return it."""
        self._check_path(self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return self.path

    def _check_path(self, path: Path) -> None:
        _check_directory(path.parent)
        if not path.exists():
            return
        if not path.is_file():
            raise InputError(f"{path} is not a file: choose another name for the output")
        if any(path.samefile(source) or source in path.resolve().parents for source in self._input_paths):
            raise InputError(f"{path} is an input, or is inside one: choose another name for the output")
        if not self._overwrite:
            raise InputError(f"{path} exists already: choose another name, or pass --overwrite to replace it")


class OutputDirectory:
    """A directory that `command` locks and writes to inside a `with` block.

    Existing files that match the glob `patterns` are the earlier output. They need `overwrite`, must be in
    the command's manifest, and must not be among `inputs`. If there are any, new files go to a staging
    directory, and replace them only when the block ends without an exception. Otherwise, new files are
    written in place.
    """

    def __init__(
        self,
        path: Path,
        command: str,
        patterns: Iterable[str],
        overwrite: bool,
        inputs: InputPaths = (),
    ) -> None:
        self.path = expand_home(path)
        self._command = command
        self._patterns = list(patterns)
        self._overwrite = overwrite
        self._input_paths = _resolve_existing_paths(inputs)
        self._manifest_path = self.path / _METADATA_DIRECTORY / command
        self._staging_path = self._manifest_path.with_suffix(".staging")
        self._earlier_files = self._find_earlier_files()
        self._in_place_files: list[Path] = []

    def __enter__(self) -> "OutputDirectory":
        with ExitStack() as stack:
            stack.enter_context(lock_directory(self.path))
            self._earlier_files = self._find_earlier_files()  # they may have changed before the lock
            self.discard_staged_files()  # those of a killed process
            stack.callback(self.discard_staged_files)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, exception_type: object, *exception_info: object) -> None:
        with self._exit_stack:
            if exception_type is None:
                self._commit_staged_files()

    def add_file(self, *parts: str) -> Path:
        """Return the path at which to write the output file `parts` now, with its parent created.

        The file's final path is `self.path.joinpath(*parts)`. Thread-safe.
        """
        path = self.register_files([Path(*parts)]).joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def register_files(self, relative_paths: Collection[Path]) -> Path:
        """Declare files that a library is about to create. Returns the directory to create them under."""
        if self._earlier_files:
            return self._staging_path
        append_atomically(self._manifest_path, _format_manifest(relative_paths))
        self._in_place_files.extend(relative_paths)
        return self.path

    @contextmanager
    def roll_back_on(self, error_type: type[Exception]) -> Iterator[None]:
        """If the block raises `error_type`, also delete the files that were written in place."""
        try:
            yield
        except error_type:
            if self._in_place_files:
                self._delete_files(set(self._in_place_files))
            raise

    def discard_staged_files(self) -> bool:
        """Keep the earlier output, as an interrupted job must. Returns whether there is any."""
        shutil.rmtree(self._staging_path, ignore_errors=True)
        return bool(self._earlier_files)

    def _commit_staged_files(self) -> None:
        """Rename the staged files into place, and delete the earlier files that they do not replace."""
        staging_path = self._staging_path
        new_files = {path.relative_to(staging_path) for path in staging_path.rglob("*") if path.is_file()}
        if not new_files:
            return
        # The steps that need disk space precede the first rename.
        for parent in {file.parent for file in new_files}:
            (self.path / parent).mkdir(parents=True, exist_ok=True)
        own_files = {file for file in self._read_manifest() if (self.path / file).exists()} | new_files
        write_atomically(self._manifest_path, _format_manifest(own_files))
        for file in new_files:
            shutil.move(staging_path / file, self.path / file)
        self._delete_files(self._earlier_files - new_files)

    def _delete_files(self, files: set[Path]) -> None:
        """Delete the relative paths `files`, their manifest entries, and directories that become empty."""
        for file in files:
            (self.path / file).unlink(missing_ok=True)
        for parent in sorted({parent for file in files for parent in file.parents[:-1]}, reverse=True):
            with suppress(OSError):  # the directory is not empty, or is a symlink
                (self.path / parent).rmdir()
        if other_files := self._read_manifest() - files:
            write_atomically(self._manifest_path, _format_manifest(other_files))
        else:
            self._manifest_path.unlink(missing_ok=True)

    def _read_manifest(self) -> set[Path]:
        text = self._manifest_path.read_text("utf-8", "replace") if self._manifest_path.exists() else ""
        return set(map(Path, text.splitlines()))

    def _find_earlier_files(self) -> set[Path]:
        """Return the relative paths that match the patterns. Raises InputError unless all may be replaced."""
        _check_directory(self.path)
        files = {
            path.relative_to(self.path) for pattern in self._patterns for path in self.path.glob(pattern)
        }
        resolved_paths = {(self.path / file).resolve() for file in files}
        if sources := self._input_paths & (resolved_paths | {path.parent for path in resolved_paths}):
            raise InputError(f"the output would replace the source {min(sources)}: choose another directory")
        if foreign_files := files - self._read_manifest():
            cause = f"{self.path / min(foreign_files)} exists, and `{self._command}` did not write it"
            raise InputError(cause, "move it, or choose another directory")
        if files and not self._overwrite:
            cause = f"{self.path} contains earlier output ({min(files)})"
            raise InputError(cause, "choose another directory, or pass --overwrite to replace it")
        return files


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the directory `path` and lock it against other commands. If it stays empty, it is removed."""
    _check_directory(path)
    lock_path = path / _METADATA_DIRECTORY / "lock"
    created_directories = [directory for directory in lock_path.parents if not directory.exists()]
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another command is writing to {path}: choose another directory") from None
    except NotImplementedError:
        pass  # some network file systems do not support locks
    try:
        yield
    finally:
        lock_path.unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):  # stops at the first directory that is not empty
            for directory in created_directories:
                directory.rmdir()


def is_absent_or_empty(path: Path) -> bool:
    """Return whether `path` does not exist, or is a directory that contains at most the metadata."""
    return not path.exists() or (path.is_dir() and set(path.iterdir()) <= {path / _METADATA_DIRECTORY})


def build_numbered_pattern(directory: str, suffix: str) -> str:
    """Return the glob pattern of the frame files in `directory`: ten digits, then `suffix`."""
    return f"{directory}/{'[0-9]' * 10}{suffix}"


def _format_manifest(relative_paths: Iterable[Path]) -> bytes:
    return "".join(f"{path.as_posix()}\n" for path in sorted(relative_paths)).encode()


def _resolve_existing_paths(paths: InputPaths) -> set[Path]:
    return {path.resolve() for path in map(expand_home, filter(None, paths)) if path.exists()}


def _check_directory(path: Path) -> None:
    existing_path = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    if not existing_path.is_dir():
        raise InputError(f"{existing_path} is a file: give a directory for the output")
