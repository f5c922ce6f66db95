"""The camera files of FAST-LIVO and FAST-LIVO2 (vikit's keys), and the results of FAST-Calib."""

import numpy as np

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats.pinhole import build_camera_matrix, make_model_error
from depth_completion_ros.calibration.table import CalibrationTable
from depth_completion_ros.settings import convert_matrix_to_pose

_DISTORTION_MODELS = {"pinhole": "plumb_bob", "equidistantcamera": "equidistant"}


def is_fast_livo(table: CalibrationTable) -> bool:
    """Return whether `table` has FAST-LIVO's camera keys, or its LiDAR pose and no camera matrix."""
    has_pose_only = _find_pose_table(table) is not None and not table.find_key("camera_matrix")
    return table.find_key("cam_fx") is not None or has_pose_only


def read_fast_livo(table: CalibrationTable) -> CameraCalibration:
    """Read the camera, and the LiDAR's pose if the file has it. `scale` is internal to FAST-LIVO2."""
    if not table.find_key("cam_fx"):
        fix = "append the cam_ lines of FAST-LIVO's camera file to a copy of it."
        raise table.make_error("it has the LiDAR's pose (Rcl and Pcl), but no intrinsics (cam_fx)", fix)
    name = table.get_string("cam_model")
    if (model := _DISTORTION_MODELS.get(name.lower())) is None:
        raise make_model_error(table, "cam_model", name, "Pinhole or EquidistantCamera")
    k = build_camera_matrix(*table.get_scalars("cam_fx", "cam_fy", "cam_cx", "cam_cy"))
    if model == "equidistant" and (table.find_key("k1") or not table.find_key("cam_d0")):
        d = table.get_scalars("k1", "k2", "k3", "k4")
    else:
        d = table.get_scalars("cam_d0", "cam_d1", "cam_d2", "cam_d3")
        d += table.get_scalars("cam_d4", default=0.0)
    pose: tuple[float, ...] = ()
    if extrinsics := _find_pose_table(table):  # p_camera = Rcl p_lidar + Pcl, in m
        matrix = np.c_[np.reshape(extrinsics.get_floats(9, "Rcl"), (3, 3)), extrinsics.get_floats(3, "Pcl")]
        pose = convert_matrix_to_pose(matrix.ravel().tolist(), f"{table.path}: Rcl")
    width, height = table.get_int("cam_width"), table.get_int("cam_height")
    return CameraCalibration(width, height, k, d, distortion_model=model, lidar_pose=pose)


def _find_pose_table(table: CalibrationTable) -> CalibrationTable | None:
    """Return the table with Rcl and Pcl: FAST-Calib's top level, or a section of FAST-LIVO's config."""
    candidates = table, table.find_table("extrin_calib"), table.find_table("camera")
    return next(
        (candidate for candidate in candidates if candidate and candidate.find_key("Rcl", "Pcl")), None
    )
