"""Unsupported sensor message types, each with a conversion tool or the reason why it is unusable."""

import re
from typing import Literal, NamedTuple

from depth_completion_ros.recordings import decoders
from depth_completion_ros.utils.extras import get_install_command

Sensor = Literal["camera", "LiDAR"]


class DecoderAdvice(NamedTuple):
    sensor: Sensor
    text: str


_TO_CLOUDS, _TO_IMAGES = "convert it to PointCloud2 with", "convert it to images with"
_PROTOBUF_ADVICE = "to read it, pip install 'depth_completion_ros[foxglove]'"
_FOXGLOVE_ADVICE = (
    "this encoding is not supported, so log it as protobuf or JSON, or convert it to sensor_msgs"
)
_LASER_SCAN_ADVICE = (
    "a 2D scan covers one plane, which is insufficient for depth completion, so use a 3D LiDAR"
)
# The first matching pattern applies.
_ADVICE: tuple[tuple[str, Sensor, str], ...] = (
    (r"LaserScan", "LiDAR", _LASER_SCAN_ADVICE),
    (r"^foxglove\.PointCloud \(protobuf", "LiDAR", _PROTOBUF_ADVICE),
    (r"^foxglove\.(Raw|Compressed)(Image|Video) \(protobuf", "camera", _PROTOBUF_ADVICE),
    (r"^foxglove.*PointCloud", "LiDAR", f"{_FOXGLOVE_ADVICE}/PointCloud2"),
    (r"^foxglove.*(Image\b|Video \()", "camera", f"{_FOXGLOVE_ADVICE}/Image or CompressedImage"),
    (r"VelodyneScan", "LiDAR", f"{_TO_CLOUDS} velodyne_pointcloud's velodyne_transform_node"),
    (r"ouster.*Packet", "LiDAR", f"{_TO_CLOUDS} ouster_ros's replay.launch.xml"),
    (r"(pandar|hesai).*(Scan|Packet|UdpFrame)", "LiDAR", f"{_TO_CLOUDS} Hesai's driver, or Nebula"),
    (r"(rslidar|robosense).*(Scan|Packet)", "LiDAR", f"{_TO_CLOUDS} rslidar_sdk, or Nebula"),
    (r"NebulaPacket", "LiDAR", f"{_TO_CLOUDS} Nebula"),
    (r"CompressedPointCloud", "LiDAR", f"{_TO_CLOUDS} point_cloud_transport's republish"),
    (r"^sensor_msgs/msg/PointCloud$", "LiDAR", f"{_TO_CLOUDS} sensor_msgs' convertPointCloudToPointCloud2"),
    (r"lidar.*(Scan|Packet)|CustomMsg$", "LiDAR", f"{_TO_CLOUDS} the LiDAR's own driver"),
    (r"theora.*Packet|FFMPEGPacket|Video|H26[45]", "camera", f"{_TO_IMAGES} image_transport's republish"),
    (r"Event(Array|Packet)", "camera", "an event camera gives no images, so use a frame camera"),
)


def get_decoder_advice(stored_type: str, live: bool = False) -> DecoderAdvice | None:
    """Return how to make `stored_type` readable, or None if it is neither a camera nor a LiDAR type."""
    decoder = decoders.find_format(stored_type)
    if decoder is decoders.LIVOX:
        return DecoderAdvice("LiDAR", "source the Livox driver's workspace, or start it with xfer_format 0")
    if decoder and not live and (command := get_install_command(decoder.library)):
        return DecoderAdvice("camera" if decoder is decoders.VIDEO else "LiDAR", f"to read it, {command}")
    for pattern, sensor, text in _ADVICE:
        if re.search(pattern, stored_type, re.I):
            return DecoderAdvice(sensor, text)
    return None


def describe_unsupported_type(types: dict[str, str], sensor: Sensor, live: bool = False) -> list[str]:
    """Return a line of advice for each topic in `types` (name to type) that belongs to a `sensor`."""
    return [
        f"{name} is {stored_type}: {advice.text}"
        for name, stored_type in sorted(types.items())
        if (advice := get_decoder_advice(stored_type, live)) and advice.sensor == sensor
    ]
