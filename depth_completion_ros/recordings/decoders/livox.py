"""Zero-copy decoding of Livox's CustomMsg. A generic deserializer would allocate an object per point."""

import struct
from typing import Any

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.records import SerializedRecord

# Bytes per point. CDR pads each point but the last to 20, and early ROS 1 drivers have no `tag`.
_CDR_POINT_STEP, _ROS1_POINT_STEPS = 20, (19, 18)
_FIELDS: Any = {"names": ["offset_time", *"xyz", "intensity"], "formats": ["<u4", "<f4", "<f4", "<f4", "u1"]}


def read_livox(data: bytes, ros1: bool = False) -> Any:
    """Decode the serialized CustomMsg `data` to a PointCloud2. `offset_time` is in ns after the stamp."""
    try:
        # Skip four bytes: the ROS 1 sequence number, or the CDR encapsulation header.
        seconds, nanoseconds, frame_id_length = struct.unpack_from("<iII", data, 4)
        frame_id = bytes(data[16 : 16 + frame_id_length]).rstrip(b"\0").decode()
        body_offset = 16 + frame_id_length if ros1 else 4 + (12 + frame_id_length + 7) // 8 * 8
        # The array length follows timebase, point_num, lidar_id and rsvd.
        (point_count,) = struct.unpack_from("<I", data, body_offset + 16)
    except (struct.error, UnicodeDecodeError) as error:
        raise InputError(f"a Livox message is corrupt: {error}", code="bad_cloud") from error
    points = memoryview(data)[body_offset + 20 :]
    ros1_step = next((step for step in _ROS1_POINT_STEPS if len(points) == point_count * step), 0)
    point_step = ros1_step if ros1 else _CDR_POINT_STEP
    if not point_step or not -1 <= len(points) - point_count * point_step <= 3:
        cause = f"a Livox message is corrupt: {len(points)} bytes do not match its {point_count} points"
        raise InputError(cause, code="bad_cloud")
    padded = points if len(points) >= point_count * point_step else bytes(points) + b"\0"
    records = np.frombuffer(padded, np.dtype(_FIELDS | {"itemsize": point_step}), point_count)
    return builders.build_cloud_from_records(seconds * 10**9 + nanoseconds, frame_id, records)


def decode_record(record: SerializedRecord) -> Any:
    return read_livox(record.get_payload(), record.ros1)
