"""Recordings with one file per message."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from heapq import merge
from os.path import abspath, relpath
from pathlib import Path
from typing import Any

from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.records import BuiltRecord, Record

DEFAULT_START_NS = 10**18
"""For files without times. It is nonzero, because ROS treats a stamp of 0 as unset."""
MessageBuilder = Callable[[int, Path], Any]
"""Builds a message from a stamp in ns and a file path."""


class FileRecording(Recording):
    """A recording whose subclass registers each topic's files with `_add_stream`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.sensor_directories: dict[str, Path] = {}
        """The directory of each image and cloud topic's files."""
        self.topics_with_extrinsics: set[str] = set()
        """The image and cloud topics whose relative poses the calibration files give."""
        self._streams: dict[str, tuple[dict[int, Path], MessageBuilder]] = {}
        self._frame_numbers: dict[int, int] = {}

    def get_frame_number(self, stamp_ns: int) -> int | None:
        return self._frame_numbers.get(stamp_ns)

    def get_directory_name(self, topic: str) -> str:
        """Return the directory of the files of `topic`, relative to `path`."""
        return relpath(self.sensor_directories[topic], self.path)

    def find_directory_topic(self, directory: str, topics: Sequence[str]) -> str | None:
        """Return the only one of `topics` whose files are in or below `directory`, or None.

        `directory` is relative to `path` or to the working directory.
        """
        for base in (self.path, Path()):
            parent = abspath(base / directory)
            names = [
                name for name in topics if Path(abspath(self.sensor_directories[name])).is_relative_to(parent)
            ]
            if len(names) == 1:
                return names[0]
        return None

    def _add_stream(self, name: str, type_name: str, frames: dict[int, Path], build: MessageBuilder) -> None:
        if self._add_topic(name, type_name, len(frames)):
            self._streams[name] = frames, build
            if type_name in (builders.IMAGE, builders.COMPRESSED_IMAGE, builders.CLOUD):
                self.sensor_directories[name] = next(iter(frames.values())).parent

    def _read_stored(self, names: set[str], since_ns: int) -> Iterator[Record]:
        def read_stream(name: str) -> Iterator[Record]:
            frames, build = self._streams[name]
            for stamp_ns, file in frames.items():
                yield BuiltRecord(self.topics[name], stamp_ns, partial(build, stamp_ns, file))

        # At equal times, TF goes first and CameraInfo precedes its image.
        ordered_names = sorted(names, key=lambda name: (self.topics[name].type != builders.TF, name))
        return merge(*map(read_stream, ordered_names), key=lambda record: record.time_ns)
