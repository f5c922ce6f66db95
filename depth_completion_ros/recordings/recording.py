"""The base class of recordings: topics, and their messages in time order."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from zstandard import ZstdDecompressor

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages.builders import CLOUD, COMPRESSED_IMAGE, IMAGE, KNOWN_TYPES, TF
from depth_completion_ros.recordings import decoders
from depth_completion_ros.recordings.decoders import video
from depth_completion_ros.recordings.records import (
    BuiltRecord,
    CorruptRecord,
    Record,
    SerializedRecord,
    Topic,
)
from depth_completion_ros.utils.extras import get_install_command

_MAX_KEY_FRAME_INTERVAL_NS = 30 * 10**9  # video decoding starts this long before the requested time
_Self = TypeVar("_Self", bound="Recording")


def is_static_tf(name: str, type_name: str) -> bool:
    """Return whether a topic carries static transforms. Bags indicate this only by the topic name."""
    return type_name == TF and name.rsplit("/", 1)[-1] == "tf_static"


def _decode_records(stored: Iterator[Record]) -> Iterator[Record]:
    """Replace each record of a driver-specific format by its decoded records."""
    video_decoders: dict[str, video.VideoDecoder] = defaultdict(video.VideoDecoder)
    for record in stored:
        decoder = record.topic.format
        if decoder is decoders.VIDEO and not isinstance(record, CorruptRecord):
            yield from video_decoders[record.topic.name].decode_record(record)
        elif decoder and decoder.decode and isinstance(record, SerializedRecord):
            yield BuiltRecord(record.topic, record.time_ns, partial(decoder.decode, record))
        else:
            yield record
    for video_decoder in video_decoders.values():
        yield from video_decoder.flush_frames()


class Recording(ABC):
    """An open recording. Use it in a `with` block.

    `topics` maps names to the topics of supported types, and `other_topics` maps the remaining names to their
    types. `warnings` lists recoverable defects of the files.
    """

    live = False
    """True for a live ROS graph, which can be read only once."""
    needs_deskew = True
    """False if the scans are deskewed already, or cannot be."""

    def __init__(self, path: Path, warnings: Sequence[str] = ()) -> None:
        self.path = path
        self.topics: dict[str, Topic] = {}
        self.other_topics: dict[str, str] = {}
        self.warnings = list(warnings)
        self.start_ns = 0
        self.end_ns = 0
        self._resources = ExitStack()

    def read_records(self, names: Collection[str] | None = None, since_ns: int = 0) -> Iterator[Record]:
        """Yield the records of the topics `names` (default: all) from `since_ns` on. Not reentrant."""
        selected = set(self.topics) if names is None else set(names) & set(self.topics)
        if not selected:
            return
        has_video = any(self.topics[name].format is decoders.VIDEO for name in selected)
        try:
            stored = self._read_stored(selected, max(0, since_ns - _MAX_KEY_FRAME_INTERVAL_NS * has_video))
            yield from (record for record in _decode_records(stored) if record.time_ns >= since_ns)
        except InputError:
            raise
        except Exception as error:  # each storage library raises its own exception types for a corrupt file
            raise InputError(f"{self.path} has corrupt data: {error!r}") from error

    def read_first_message(self, name: str) -> Any:
        """Return the first readable message of the topic `name`, or None."""
        for record in self.read_records([name]):
            with suppress(InputError):
                return record.get_message()
        return None

    def get_main_topics(self) -> list[str]:
        """Return all topic names, except video and packet topics that duplicate a decoded topic."""
        has_clouds = any(topic.type == CLOUD and not topic.format for topic in self.topics.values())
        images = [name for name, topic in self.topics.items() if topic.type == IMAGE]
        formats = {name: topic.format for name, topic in self.topics.items() if topic.format}
        duplicates = {name for name in formats if name.rpartition("/")[0] in images}
        duplicates |= {name for name in formats if has_clouds and formats[name] is decoders.VELODYNE}
        return [name for name in self.topics if name not in duplicates]

    def detect_video_topics(self) -> None:
        """Reclassify CompressedImage topics whose first message's `format` names a video codec."""
        for name in [name for name, topic in self.topics.items() if topic.type == COMPRESSED_IMAGE]:
            if video.find_codec(getattr(self.read_first_message(name), "format", "")):
                topic = self.topics.pop(name)
                if not self._can_decode(decoders.VIDEO, topic.type):
                    self.other_topics[name] = video.COMPRESSED_VIDEO
                else:
                    self.topics[name] = replace(topic, type=IMAGE, format=decoders.VIDEO)

    def get_frame_number(self, stamp_ns: int) -> int | None:
        """Return the frame number of the image at `stamp_ns`, or None if the frames are not numbered."""
        return None

    def close(self) -> None:
        """Close the files."""
        self._resources.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _read_stored(self, names: set[str], since_ns: int) -> Iterator[Record]:
        """Yield the stored records of the topics `names`. Those before `since_ns` may be skipped."""

    def _decompress_file(self, path: Path) -> Path:
        """Return `path`, or for a .zstd file a decompressed copy that `close` deletes."""
        if path.suffix != ".zstd":
            return path
        copy_path = Path(self._resources.enter_context(TemporaryDirectory()), path.stem)
        with path.open("rb") as source, copy_path.open("wb") as destination:
            ZstdDecompressor().copy_stream(source, destination)
        return copy_path

    def _can_decode(self, decoder: decoders.MessageFormat, stored_type: str) -> bool:
        if self.live:  # a subscription requires the driver's message package
            return decoder is decoders.LIVOX and find_spec(stored_type.partition("/")[0]) is not None
        if decoder.library and not get_install_command(decoder.library):
            with suppress(ImportError):  # raised again if the topic is read
                import_module(decoder.library)  # the first import must not happen on a worker thread
            return True
        return not decoder.library

    def _add_topic(self, name: str, stored_type: str, count: int, latched: bool = False) -> Topic | None:
        """Register a channel of `count` messages, merged by name. Returns None if empty or unsupported."""
        name = "/" + name.lstrip("/")
        parts = stored_type.split("/")
        type_name = TF if parts[-1] == "tfMessage" else f"{parts[0]}/msg/{parts[-1]}"
        decoder = decoders.find_format(type_name)
        is_supported = self._can_decode(decoder, type_name) if decoder else type_name in KNOWN_TYPES
        decoded_type = decoder.decoded_type if decoder else type_name
        topic = self.topics.get(name, Topic(name, decoded_type, 0, stored_type=type_name, format=decoder))
        if not is_supported or topic.stored_type != type_name:
            self.other_topics[name] = type_name
            return None
        if count == 0:
            return None
        latched = latched or topic.latched or is_static_tf(name, type_name)
        self.topics[name] = replace(topic, message_count=topic.message_count + count, latched=latched)
        return self.topics[name]
