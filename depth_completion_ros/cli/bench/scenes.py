"""Synthetic frames of any size for timing: a spinning LiDAR inside a stepped wall, and a forward camera."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.writer import BagWriter

CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1.0]])
TWIST = np.array([12.0, 0, 0, 0, 0, 0.1])
BAG_FRAME_COUNT = 30


def generate_benchmark_frame(width: int, height: int, point_count: int, seed: int = 0) -> Frame:
    """Return a moving vehicle's frame. Its (point_count, 3) cloud has a message's 16-byte stride."""
    rng = np.random.default_rng(seed)
    ring_count = 64 if point_count < 200_000 else 128
    ring, phase = np.divmod(np.arange(point_count) * ring_count / point_count, 1)
    elevation = np.radians(2 - 26 * ring / ring_count)
    azimuth = (2 * phase - 1) * np.pi
    wall_m = 25 + 15 * np.sign(np.sin(23 * azimuth + seed))
    range_m = np.minimum(wall_m, 1.7 / np.maximum(-np.tan(elevation), 1e-6)) + rng.normal(
        0, 0.02, point_count
    )
    directions = np.column_stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation), np.zeros(point_count)])
    rows = (directions * range_m[:, None]).astype(np.float32)
    scan = Scan(rows[:, :3], CAMERA_FROM_LIDAR, (0.1 * (phase - 0.5)).astype(np.float32), TWIST)
    patches = rng.integers(0, 256, (height // 16 + 1, width // 16 + 1, 3), np.uint8)
    camera = Camera(width, height, 0.59 * width, 0.59 * width, width / 2, height / 2)
    return Frame(cv2.resize(patches, (width, height)), camera, (scan,))


def write_benchmark_bag(path: Path, frames: Sequence[Frame]) -> None:
    """Write a 10 Hz ROS 2 bag of `BAG_FRAME_COUNT` frames to `path`, cycling through `frames`."""
    start_ns = 10**18
    with BagWriter(path) as bag:
        extrinsics = [("optical", "lidar", CAMERA_FROM_LIDAR)]
        bag.write("/tf_static", start_ns, builders.build_transforms(start_ns, extrinsics))
        for index in range(BAG_FRAME_COUNT):
            frame = frames[index % len(frames)]
            stamp_ns = start_ns + index * 10**8
            x, y, z = frame.scans[0].points.T
            times_s = frame.scans[0].compute_point_times_s()
            calibration = frame.camera.width, frame.camera.height, frame.camera.matrix
            for topic, message in {
                "/twist": builders.build_twist(stamp_ns, "lidar", TWIST[:3], TWIST[3:]),
                "/camera_info": builders.build_camera_info(stamp_ns, "optical", *calibration),
                "/image": builders.build_image(stamp_ns, "optical", frame.image),
                "/points": builders.build_cloud(stamp_ns, "lidar", x=x, y=y, z=z, time=times_s),
            }.items():
                bag.write(topic, stamp_ns, message)
