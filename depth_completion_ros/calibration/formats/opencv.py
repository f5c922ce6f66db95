"""The calibration files of camera_calibration, OpenCV and Autoware."""

import numpy as np

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.lens_models import is_wide_angle_name, merge_model_names
from depth_completion_ros.calibration.table import FORMATS_FIX, CalibrationTable

_K_KEYS = ("camera_matrix", "k", "intrinsic_matrix", "mtx")
_R_KEYS, _P_KEYS = ("rectification_matrix", "r"), ("projection_matrix", "p")
# OpenCV does not standardize this key, so it varies between calibration scripts.
_DISTORTION_PATTERN = r"d|(camera|lens)?dist(ortion)?(coe?ff?(icient)?s?|param(eter)?s|matrix|vector)?"
_MODEL_PATTERN = r"(cam(era)?|lens|projection)model|(model|projection)type"
_MODEL_OR_PRODUCT_PATTERN = r"model(name)?|(camera|lens)?type|projection"


def read_opencv(table: CalibrationTable) -> CameraCalibration:
    """Read a file of camera_calibration or OpenCV, or the output of `ros2 topic echo --once camera_info`."""
    if not table.find_key(*_K_KEYS, *_P_KEYS):
        raise table.make_error("there is no camera_matrix", FORMATS_FIX)
    k, r, p = (
        table.get_floats(count, *keys, allow_nan=keys != _R_KEYS) if table.find_key(*keys) else (0.0,) * count
        for count, keys in ((9, _K_KEYS), (9, _R_KEYS), (12, _P_KEYS))
    )
    width = height = 0
    if table.find_key("image_width", "width", "image_height", "height"):
        width, height = table.get_int("image_width", "width"), table.get_int("image_height", "height")
    elif size_key := table.find_key("image_size", "resolution", "camera_resolution"):
        width, height = table.get_ints(2, size_key)
    roi = table.get_table("roi")
    x, y, w, h = (roi.get_int(key, default=0) for key in ("x_offset", "y_offset", "width", "height"))
    distortion = read_distortion(table)
    pose_key = table.find_key("camera_from_lidar", "T_cam_lidar", "T_camera_lidar")
    return CameraCalibration(
        width,
        height,
        k,
        distortion or (),
        r,
        p,
        distortion_model=read_model_name(table),
        binning=(table.get_int("binning_x", default=1) or 1, table.get_int("binning_y", default=1) or 1),
        roi=(x, y, w, h),
        rectify_roi=roi.get_string("do_rectify").lower() == "true",
        is_distortion_missing=distortion is None and table.find_key(*_K_KEYS) is not None,
        lidar_pose=table.get_pose(pose_key) if pose_key else (),
    )


def read_model_name(table: CalibrationTable) -> str:
    """Return the camera model that the entries of `table` name or imply, or an empty string."""
    names = [table.get_string("distortion_model", "DistModel", "distortion_type")]
    names += map(table.get_string, table.match_keys(_MODEL_PATTERN))
    names += filter(is_wide_angle_name, map(table.get_string, table.match_keys(_MODEL_OR_PRODUCT_PATTERN)))
    if table.get_string("fisheye_model", "fisheye").lower() in ("1", "true"):
        names.append("equidistant")
    if table.find_key("xi") and any(table.get_floats(None, "xi")):  # The mirror parameter of cv::omnidir.
        names.append("omnidirectional (xi)")
    return merge_model_names(names)


def read_distortion(table: CalibrationTable) -> tuple[float, ...] | None:
    """Return the distortion coefficients, or None if `table` has no key for them."""
    keys = table.match_keys(_DISTORTION_PATTERN)
    if not keys and table.get_string("distortion_model"):
        raise table.make_error("it names a distortion_model but has no distortion_coefficients", "add them.")
    if keys == ["d"] and table.find_key("header") and table.entries["d"] == []:
        return ()  # A CameraInfo message of a camera without distortion.
    values = {table.get_floats(None, key) for key in keys}
    if len(values) > 1:
        raise table.make_error(f"{' and '.join(keys)} give different distortions", "keep one.")
    return values.pop() if values else None


def read_autoware(table: CalibrationTable) -> CameraCalibration:
    """Read the OpenCV file that Autoware's camera-LiDAR calibration saves."""
    width, height = table.get_ints(2, "ImageSize")
    # This is the camera's pose in the LiDAR's frame, and the identity until the LiDAR is calibrated.
    key = "CameraExtrinsicMat"
    has_pose = table.find_key(key) and table.get_floats(None, key) != tuple(np.eye(4).ravel())
    k, d = table.get_floats(9, "CameraMat"), table.get_floats(None, "DistCoeff")
    model = read_model_name(table) or "plumb_bob"
    pose = table.get_pose(key, inverted=True) if has_pose else ()
    return CameraCalibration(width, height, k, d, distortion_model=model, lidar_pose=pose)
