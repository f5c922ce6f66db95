"""The demo's generated drive, written as the ROS 2 bag that a vehicle would record."""

from pathlib import Path

import numpy as np

from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.writer import BagWriter
from depth_completion_ros.training.simulator.drive import Drive, generate_drive

CAMERA_FRAME = "camera_optical"
LIDAR_FRAME = "velodyne"
START_NS = 1_700_000_000 * 10**9


def generate_street_bag(path: Path, frame_count: int) -> None:
    write_drive(generate_drive(frames=frame_count, size=(288, 960), seed=7), path)


def write_drive(drive: Drive, path: Path) -> None:
    """Write the images, clouds, TF and twist of `drive` to a new ROS 2 bag at `path`."""
    with BagWriter(path) as bag:
        extrinsics = [(LIDAR_FRAME, CAMERA_FRAME, np.linalg.inv(drive.camera_from_lidar))]
        bag.write("/tf_static", START_NS, builders.build_transforms(START_NS, extrinsics))
        for frame in drive.frames:
            stamp_ns = START_NS + round(frame.time_s * 1e9)
            height, width = frame.image.shape[:2]
            x, y, z = frame.points.T
            columns = {"x": x, "y": y, "z": z, "intensity": frame.intensity, "time": frame.point_times_s}
            for topic, message in {
                "/tf": builders.build_transforms(stamp_ns, [("odom", LIDAR_FRAME, frame.world_from_lidar)]),
                "/twist": builders.build_twist(stamp_ns, LIDAR_FRAME, (drive.speed_m_s, 0, 0), (0, 0, 0)),
                "/camera/camera_info": builders.build_camera_info(
                    stamp_ns, CAMERA_FRAME, width, height, drive.intrinsics
                ),
                "/camera/image_rect": builders.build_image(stamp_ns, CAMERA_FRAME, frame.image),
                "/points": builders.build_cloud(stamp_ns, LIDAR_FRAME, **columns),
            }.items():
                bag.write(topic, stamp_ns, message)
