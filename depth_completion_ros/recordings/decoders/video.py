"""Video decoding (H.264, H.265, VP9, AV1) with PyAV. Each message contains one frame."""

import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.records import BuiltRecord, CorruptRecord, Record
from depth_completion_ros.utils.limits import MAX_PIXELS

FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
COMPRESSED_VIDEO = "foxglove_msgs/msg/CompressedVideo"
builders.define_type(
    FFMPEG_PACKET,
    *("std_msgs/Header header", "int32 width", "int32 height", "string encoding"),
    *("uint64 pts", "uint8 flags", "bool is_bigendian", "uint8[] data"),
)
builders.define_type(
    COMPRESSED_VIDEO, "builtin_interfaces/Time timestamp", "string frame_id", "uint8[] data", "string format"
)
# Publishers name the codec, or the encoder that they used, such as libx264 or hevc_nvenc.
_CODEC_PATTERNS = {"h264": r"[hx]\.?264|avc\b", "hevc": r"[hx]\.?265|hevc", "vp9": "vp9", "libdav1d": "av1"}
_MAX_BUFFERED_FRAMES = 32  # the maximum reordering delay of any supported codec


def find_codec(name: str) -> str | None:
    return next((codec for codec, pattern in _CODEC_PATTERNS.items() if re.search(pattern, name, re.I)), None)


class VideoDecoder:
    """Decodes one topic's records in order. Output starts, and resumes after corruption, at a key frame."""

    def __init__(self) -> None:
        import av

        self._av = av
        self._context: Any = None
        # By packet index: the stamp, frame_id and publisher's sequence number of each buffered frame.
        self._headers: dict[int, tuple[int, str, int]] = {}
        self._recent_sequence_numbers: deque[int] = deque(maxlen=2)
        self._packet_count = 0
        self._has_valid_reference = False

    def decode_record(self, record: Record) -> Iterator[Record]:
        self._latest_record = record
        try:
            message = record.get_message()
            codec_name = getattr(message, "encoding", None) or message.format
            self._context = self._context or self._open_codec(codec_name)
            header = getattr(message, "header", message)  # CompressedVideo has no header
            stamp = message.timestamp if header is message else header.stamp
            stamp_ns = stamp.sec * 10**9 + stamp.nanosec
            packet = self._av.Packet(message.data.tobytes())
            packet.pts = self._packet_count = self._packet_count + 1
            self._headers[self._packet_count] = stamp_ns, header.frame_id, getattr(message, "pts", 0)
            if self._headers.pop(self._packet_count - _MAX_BUFFERED_FRAMES, None):  # dropped by the codec
                yield self._build_corrupt_record()
            frames = self._context.decode(packet) if packet.size else []  # an empty packet means EOF
        except InputError as error:
            self._has_valid_reference = False
            yield CorruptRecord(record.topic, record.time_ns, str(error))
        except self._av.FFmpegError:
            self._headers.pop(self._packet_count, None)
            self._has_valid_reference = False
            yield self._build_corrupt_record()
        else:
            yield from map(self._build_record, frames)

    def flush_frames(self) -> Iterator[Record]:
        if self._context:
            yield from map(self._build_record, self._context.decode(None))
        yield from (self._build_corrupt_record() for _ in self._headers)

    def _open_codec(self, name: str) -> Any:
        if (codec := find_codec(name)) is None:
            topic = self._latest_record.topic.name
            cause = f"the video on {topic} is {name[:40]!r}, not H.264, H.265, VP9 or AV1"
            raise InputError(cause, "decode it with image_transport's republish.")
        context = self._av.CodecContext.create(codec, "r")
        context.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
        context.thread_type = "SLICE"  # frame threading would delay images relative to clouds
        return context

    def _build_record(self, frame: Any) -> Record:
        header = self._headers.pop(frame.pts, None)
        if header is None:
            return self._build_corrupt_record()
        stamp_ns, frame_id, sequence_number = header
        # H.264 decoders conceal a missing packet, so detect it from a gap in the sequence numbers.
        recent = self._recent_sequence_numbers
        if len(recent) == 2 and recent[1] - recent[0] == 1 < sequence_number - recent[1]:
            self._has_valid_reference = False
        recent.append(sequence_number)
        self._has_valid_reference = (self._has_valid_reference or frame.key_frame) and not frame.is_corrupt
        if not self._has_valid_reference:
            return self._build_corrupt_record()
        build = partial(_build_image, stamp_ns, frame_id, frame)
        return BuiltRecord(self._latest_record.topic, self._latest_record.time_ns, build)

    def _build_corrupt_record(self) -> Record:
        cause = f"a video frame on {self._latest_record.topic.name} is corrupt or lacks a key frame"
        return CorruptRecord(self._latest_record.topic, self._latest_record.time_ns, cause)


def _build_image(stamp_ns: int, frame_id: str, frame: Any) -> Any:
    return builders.build_image(stamp_ns, frame_id, frame.to_ndarray(format="rgb24"))
