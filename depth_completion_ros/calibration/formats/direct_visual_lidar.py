"""The calib.json of direct_visual_lidar_calibration."""

import math

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats.pinhole import build_camera_matrix, make_model_error
from depth_completion_ros.calibration.table import CalibrationTable
from depth_completion_ros.geometry.rigid import from_pose
from depth_completion_ros.settings import convert_matrix_to_pose

_COEFFICIENT_COUNTS = {"plumb_bob": 5, "rational_polynomial": 8, "fisheye": 4, "equidistant": 4}
"""By camera model. The calibrator ignores further coefficients, and pads missing ones with zeros."""


def read_direct_visual_lidar(table: CalibrationTable) -> CameraCalibration:
    """Read the camera and the LiDAR's pose. The file states no image size."""
    camera, results = table.get_table("camera"), table.get_table("results")
    if (model := camera.get_string("camera_model").lower()) not in _COEFFICIENT_COUNTS:
        raise make_model_error(table, "camera_model", model, "plumb_bob, rational_polynomial or fisheye")
    k = build_camera_matrix(*camera.get_floats(4, "intrinsics"))
    is_undistorted = camera.entries.get("distortion_coeffs") == []
    d = () if is_undistorted else camera.get_floats(None, "distortion_coeffs")
    d = (*d, *(0.0,) * 8)[: _COEFFICIENT_COUNTS[model]]
    if not results.find_key("T_lidar_camera"):
        fix = "run direct_visual_lidar_calibration's `calibrate` step, since an initial guess is inaccurate."
        raise table.make_error("there is no results.T_lidar_camera", fix)
    camera_pose = results.get_floats(7, "T_lidar_camera")  # x y z qx qy qz qw, in the LiDAR's frame
    if abs(math.hypot(*camera_pose[3:]) - 1) > 0.01:
        raise table.make_error("T_lidar_camera has no unit quaternion", "write it as x y z qx qy qz qw.")
    pose = convert_matrix_to_pose(from_pose(camera_pose).ravel().tolist(), str(table.path), inverted=True)
    return CameraCalibration(0, 0, k, d, distortion_model=model, lidar_pose=pose)
