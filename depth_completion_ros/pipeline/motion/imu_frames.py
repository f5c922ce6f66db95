"""The axes of the IMUs that are built into LiDARs, for rigs whose TF does not include them."""

import re

import numpy as np

_HALF_TURN_ABOUT_Z = np.diag([-1.0, -1.0, 1.0, 1.0])
# Patterns of the IMU's and the cloud's frame, and the pose. The offsets, a few centimeters, are negligible.
_CONVENTIONS = (
    (r"(.*os\d?_)imu", r"\1sensor", np.eye(4)),  # ouster_ros
    (r"(.*os\d?_)imu", r"\1lidar", _HALF_TURN_ABOUT_Z),
    (r"(.*)imu_data_frame", r"\1laser_sensor_frame", np.eye(4)),  # ros2_ouster
    (r"(.*)imu_data_frame", r"\1laser_data_frame", _HALF_TURN_ABOUT_Z),
)


def get_lidar_from_builtin_imu(lidar_frame_id: str, imu_frame_id: str) -> np.ndarray | None:
    """Return the (4, 4) pose of `imu_frame_id` in `lidar_frame_id` if a driver's naming implies it."""
    # Livox's IMU has the axes of its cloud. Its frame_id is fixed, whereas the cloud's is a parameter.
    if imu_frame_id == "livox_frame" and "livox" in lidar_frame_id.lower():
        return np.eye(4)
    for imu_pattern, lidar_template, pose in _CONVENTIONS:
        if (match := re.fullmatch(imu_pattern, imu_frame_id)) and match.expand(
            lidar_template
        ) == lidar_frame_id:
            return pose
    return None
