"""Velodyne packet decoding with velodyne-decoder, which detects the sensor model."""

from typing import Any

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.recordings.records import SerializedRecord

SCAN = "velodyne_msgs/msg/VelodyneScan"
builders.define_type("velodyne_msgs/msg/VelodynePacket", "builtin_interfaces/Time stamp", "uint8[1206] data")
builders.define_type(SCAN, "std_msgs/Header header", "VelodynePacket[] packets")
_MAX_RANGE_M = 300


def decode_scan(record: SerializedRecord) -> Any:
    """Decode the VelodyneScan in `record` to a PointCloud2, with `time` in s after the stamp."""
    from velodyne_decoder import Config, PacketVector, ScanDecoder, VelodynePacket

    scan = record.get_message()
    if not scan.packets:
        raise InputError(f"a message on {record.topic.name} has no packets")
    stamps_s = [packet.stamp.sec + packet.stamp.nanosec / 1e9 for packet in scan.packets]
    packets = map(VelodynePacket, stamps_s, (packet.data.tolist() for packet in scan.packets))
    try:
        # A ScanDecoder keeps the rotation rate between packets. After a dropped scan the stale rate
        # displaces a VLS-128's points by decimeters, so each scan gets a new decoder.
        _, rows = ScanDecoder(Config(max_range=_MAX_RANGE_M)).decode(PacketVector(list(packets)))
    except (RuntimeError, ValueError) as error:
        cause = f"the packets on {record.topic.name} cannot be decoded ({error})"
        raise InputError(cause, "convert them with velodyne_pointcloud.") from error
    # Decoded times are relative to the last packet; drivers stamp a scan with the first or the last.
    if abs(last_packet_s := stamps_s[-1] - get_stamp_ns(scan) / 1e9) < 1:
        rows[:, 4] += last_packet_s
    columns = ("x", "y", "z", "intensity", "time")
    return builders.build_cloud_from_rows(get_stamp_ns(scan), scan.header.frame_id, rows[:, :5], columns)
