"""Driver-specific message types that are decoded to Image or PointCloud2, with one module per family."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.decoders import livox, velodyne, video
from depth_completion_ros.recordings.records import SerializedRecord


class MessageFormat(NamedTuple):
    """A family of stored message types and its decoder."""

    stored_types: str
    """A regular expression that matches the type names."""
    decoded_type: str
    decode: Callable[[SerializedRecord], Any] | None
    """Decodes one record. None for video, which needs a stateful `VideoDecoder`."""
    library: str = ""
    """The optional module that decoding requires."""


VIDEO = MessageFormat(f"{video.FFMPEG_PACKET}|{video.COMPRESSED_VIDEO}", builders.IMAGE, None, "av")
VELODYNE = MessageFormat(velodyne.SCAN, builders.CLOUD, velodyne.decode_scan, "velodyne_decoder")
LIVOX = MessageFormat(r"livox\w*/msg/CustomMsg", builders.CLOUD, livox.decode_record)


def find_format(stored_type: str) -> MessageFormat | None:
    """Return the format that decodes the message type `stored_type`, or None."""
    return next((f for f in (VIDEO, VELODYNE, LIVOX) if re.fullmatch(f.stored_types, stored_type)), None)
