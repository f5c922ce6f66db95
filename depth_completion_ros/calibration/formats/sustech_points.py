"""The camera files of the annotation tool SUSTechPOINTS: calib/camera/NAME.json."""

import numpy as np

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats.opencv import read_distortion, read_model_name
from depth_completion_ros.calibration.table import CalibrationTable
from depth_completion_ros.settings import convert_matrix_to_pose


def is_sustech_points(table: CalibrationTable) -> bool:
    """Return whether `table` has `intrinsic` and `extrinsic` as flat lists."""
    entries = table.entries.get("intrinsic"), table.entries.get("extrinsic")
    return all(isinstance(entry, list) and not any(isinstance(x, list) for x in entry) for entry in entries)


def read_sustech_points(table: CalibrationTable) -> CameraCalibration:
    """Read a pinhole camera that projects a LiDAR point by `intrinsic` @ `rect` @ `extrinsic`.

    `intrinsic` is 3x3, or 3x4 with a baseline. `rect` is optional.
    """
    values = table.get_floats(None, "intrinsic")
    projection = np.reshape(values if len(values) == 12 else table.get_floats(9, "intrinsic"), (3, -1))
    k = projection[:, :3]
    if np.linalg.det(k) <= 0:
        raise table.make_error("intrinsic is no camera matrix", "write it as fx 0 cx, 0 fy cy, 0 0 1.")
    rectification = np.reshape(table.get_floats(16, "rect"), (4, 4)) if table.find_key("rect") else np.eye(4)
    camera_from_lidar = rectification @ np.reshape(table.get_floats(16, "extrinsic"), (4, 4))
    if len(values) == 12:
        camera_from_lidar[:3, 3] += np.linalg.solve(k, projection[:, 3])
    pose = convert_matrix_to_pose(camera_from_lidar.ravel().tolist(), f"{table.path}: extrinsic")
    d, model = read_distortion(table) or (), read_model_name(table)
    return CameraCalibration(0, 0, tuple(k.ravel().tolist()), d, distortion_model=model, lidar_pose=pose)
