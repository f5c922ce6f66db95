"""MCAP files with ROS 1, ROS 2 or Foxglove messages, including corrupt and truncated files."""

import struct
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from itertools import count, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mcap.data_stream import ReadDataStream
from mcap.exceptions import EndOfFile
from mcap.reader import SeekingReader
from mcap.records import Channel, Chunk, ChunkIndex, McapRecord, Message, Schema
from mcap.stream_reader import StreamReader, breakup_chunk

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages.builders import TF, TYPESTORE
from depth_completion_ros.messages.fields import get_transform_values
from depth_completion_ros.recordings.decoders import foxglove
from depth_completion_ros.recordings.recording import Recording, is_static_tf
from depth_completion_ros.recordings.records import BuiltRecord, CorruptRecord, Record, SerializedRecord

MCAP_MAGIC = b"\x89MCAP0\r\n"
_RECORD_HEADER_BYTES = 9  # opcode and length


class _CorruptChunk(NamedTuple):
    """A chunk that fails its checksum, or cannot be unpacked."""

    log_time: int
    end_time: int


_Entry = McapRecord | _CorruptChunk


class _McapChannel(NamedTuple):
    topic: str
    is_ros1: bool = False
    decode: foxglove.MessageDecoder | None = None
    """Set for Foxglove's schemas only."""


class _McapSplit(NamedTuple):
    stream: BinaryIO
    chunks: list[ChunkIndex]
    """Empty for a file without an index."""
    channels: dict[int, _McapChannel]
    """The supported channels, by ID."""


class McapFile(Recording):
    """A recording that consists of the MCAP files `split_paths`, in time order."""

    def __init__(self, path: Path, split_paths: Sequence[Path], warnings: Sequence[str] = ()) -> None:
        super().__init__(path, warnings)
        self._time_range_ns: tuple[int, ...] = ()
        self._splits = [self._open_split(split) for split in split_paths]
        self.start_ns, self.end_ns = self._time_range_ns or (0, 0)

    def _open_split(self, path: Path) -> _McapSplit:
        stream = self._resources.enter_context(self._decompress_file(path).open("rb"))
        stream.seek(-len(MCAP_MAGIC), 2)
        has_footer = stream.read() == MCAP_MAGIC
        stream.seek(0)
        summary = SeekingReader(stream).get_summary() if has_footer else None
        if not has_footer:
            self.warnings.append(f"{path} is truncated, and is read up to its last complete record")

        schemas: dict[int, Schema] = {}
        channels: dict[int, Channel] = {}
        counts: Counter[int] = Counter()
        chunks: list[ChunkIndex] = []
        if summary and (statistics := summary.statistics) and summary.channels and summary.chunk_indexes:
            schemas, channels, chunks = summary.schemas, summary.channels, summary.chunk_indexes
            counts.update(statistics.channel_message_counts)
            self._extend_time_range(statistics.message_start_time, statistics.message_end_time)
        for record in () if chunks else _read_sequentially(stream):
            if isinstance(record, Schema):
                schemas[record.id] = record
            elif isinstance(record, Channel):
                channels[record.id] = record
            elif isinstance(record, Message):
                counts[record.channel_id] += 1
                self._extend_time_range(record.log_time)
            elif isinstance(record, _CorruptChunk):
                self.warnings.append(f"{path} has a corrupt chunk; topics declared in it are lost")

        supported = {}
        for key, channel in channels.items():
            if entry := self._add_channel(channel, schemas.get(channel.schema_id), counts[key]):
                supported[key] = entry
        return _McapSplit(stream, chunks, supported)

    def _add_channel(
        self, channel: Channel, schema: Schema | None, message_count: int
    ) -> _McapChannel | None:
        """Register the topic of `channel`. Returns None if it is empty or unsupported."""
        name, encoding = channel.topic, channel.message_encoding
        if schema and encoding in ("cdr", "ros1"):
            topic = self._add_topic(name, schema.name, message_count, _is_latched(channel))
            return _McapChannel(topic.name, encoding == "ros1") if topic else None
        if schema and (ros_type := foxglove.get_ros_type(schema.name, encoding)):
            if ros_type == TF and not is_static_tf(name, TF):
                name = "/tf"  # Foxglove builds one tree from the transforms on all topics.
            if topic := self._add_topic(name, ros_type, message_count):
                decode = foxglove.create_decoder(channel.topic, schema.name, schema.data, encoding)
                return _McapChannel(topic.name, decode=decode)
        else:
            self.other_topics[name] = f"{schema.name} ({encoding})" if schema else encoding
        return None

    def _extend_time_range(self, *times_ns: int) -> None:
        self._time_range_ns = min((*self._time_range_ns, *times_ns)), max((*self._time_range_ns, *times_ns))

    def read_records(self, names: Collection[str] | None = None, since_ns: int = 0) -> Iterator[Record]:
        channels = [channel for split in self._splits for channel in split.channels.values()]
        has_foxglove_tf = any(channel.topic == "/tf" and channel.decode for channel in channels)
        if has_foxglove_tf and (names is None or "/tf" in names) and since_ns > self.start_ns:
            # Foxglove has no static transforms: a link that is logged once holds for the whole recording.
            yield self._collect_constant_transforms(since_ns)
        yield from super().read_records(names, since_ns)

    def _collect_constant_transforms(self, end_ns: int) -> Record:
        """Return a record at `end_ns` with the links on /tf that have only one value before that time."""
        links: dict[str, Any] = {}
        changed_frames = set()
        for record in takewhile(lambda record: record.time_ns < end_ns, super().read_records(["/tf"])):
            with suppress(InputError):
                for link in record.get_message().transforms:
                    first = links.setdefault(link.child_frame_id, link)
                    if get_transform_values(first) != get_transform_values(link):
                        changed_frames.add(link.child_frame_id)
        constant_links = [link for frame, link in links.items() if frame not in changed_frames]
        return BuiltRecord(self.topics["/tf"], end_ns, partial(TYPESTORE.types[TF], constant_links))

    def _read_stored(self, names: set[str], since_ns: int) -> Iterator[Record]:
        for split in self._splits:
            selected = {key: channel for key, channel in split.channels.items() if channel.topic in names}
            if not selected:
                continue
            for record in _read_in_time_order(split, selected, since_ns):
                if isinstance(record, Message) and record.channel_id in selected:
                    name, is_ros1, decode = selected[record.channel_id]
                    topic, time_ns = self.topics[name], record.log_time
                    if decode:
                        yield BuiltRecord(topic, time_ns, partial(decode, record.data, time_ns))
                    else:
                        yield SerializedRecord(topic, time_ns, record.data, is_ros1)
                elif isinstance(record, _CorruptChunk):
                    first_s, last_s = ((time_ns - self.start_ns) / 1e9 for time_ns in record)
                    cause = f"{self.path} is corrupt from {first_s:.2f} to {last_s:.2f} s; skipping the chunk"
                    yield CorruptRecord(self.topics[min(names)], record.log_time, cause)


def _is_latched(channel: Channel) -> bool:
    qos = channel.metadata.get("offered_qos_profiles", "")
    is_durable = "durability: 1" in qos or "durability: transient_local" in qos
    return is_durable or channel.metadata.get("latching") == "1"


def _read_in_time_order(split: _McapSplit, channels: Collection[int], since_ns: int) -> Iterator[_Entry]:
    """Merge the indexed chunks by log time. Unlike mcap's reader, this continues after a corrupt chunk."""
    if not split.chunks:  # without an index, use the file order
        yield from _read_sequentially(split.stream)
    heap: list[tuple[int, int, _Entry]] = []
    order = count()
    for index in sorted(split.chunks, key=lambda index: index.message_start_time):
        offsets = index.message_index_offsets
        if index.message_end_time < since_ns or (offsets and offsets.keys().isdisjoint(channels)):
            continue
        while heap and heap[0][0] <= index.message_start_time:
            yield heappop(heap)[2]
        split.stream.seek(index.chunk_start_offset + _RECORD_HEADER_BYTES)
        for record in _unpack_chunk(index, split.stream):
            if isinstance(record, Message) and record.channel_id not in channels:
                continue
            if isinstance(record, Message | _CorruptChunk):
                heappush(heap, (record.log_time, next(order), record))
    while heap:
        yield heappop(heap)[2]


def _read_sequentially(stream: BinaryIO) -> Iterator[_Entry]:
    """Yield every complete record in file order. Sorting would require the whole file in memory."""
    stream.seek(0)
    try:
        for record in StreamReader(stream, emit_chunks=True).records:
            yield from _unpack_chunk(record, stream) if isinstance(record, Chunk) else [record]
    except (EndOfFile, struct.error):
        return


def _unpack_chunk(chunk: Chunk | ChunkIndex, stream: BinaryIO) -> Sequence[_Entry]:
    """Return the records of `chunk`. For a ChunkIndex, the chunk is read at the position of `stream`."""
    try:
        loaded = chunk if isinstance(chunk, Chunk) else Chunk.read(ReadDataStream(stream))
        return breakup_chunk(loaded, validate_crc=True)
    except Exception:  # the checksum and each decompressor raise their own exception types
        return [_CorruptChunk(chunk.message_start_time, chunk.message_end_time)]
