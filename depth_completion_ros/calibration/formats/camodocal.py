"""CamOdoCal's camera files, which VINS-Mono, VINS-Fusion, LVI-SAM and KITTI-360's fisheye cameras use."""

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats.pinhole import build_camera_matrix, make_model_error
from depth_completion_ros.calibration.table import CalibrationTable


def read_camodocal(table: CalibrationTable) -> CameraCalibration:
    """Read a file with `projection_parameters`. Its poses refer to an IMU, and are ignored."""
    width, height = table.get_int("image_width"), table.get_int("image_height")
    projection = table.get_table("projection_parameters")
    model = table.get_string("model_type") or ("MEI" if table.find_key("mirror_parameters") else "PINHOLE")
    if model.upper() == "KANNALA_BRANDT":  # Its k1 is fixed at 1, so k2 is OpenCV's first coefficient.
        k = build_camera_matrix(*projection.get_scalars("mu", "mv", "u0", "v0"))
        d = projection.get_scalars("k2", "k3", "k4", "k5")
        return CameraCalibration(width, height, k, d, distortion_model="equidistant")
    if model.upper() not in ("PINHOLE", "PINHOLE_FULL"):
        raise make_model_error(table, "model_type", model, "PINHOLE or KANNALA_BRANDT")
    k = build_camera_matrix(*projection.get_scalars("fx", "fy", "cx", "cy"))
    distortion = table.get_table("distortion_parameters")
    d = distortion.get_scalars("k1", "k2", "p1", "p2")
    d += distortion.get_scalars("k3", "k4", "k5", "k6", default=0.0)
    return CameraCalibration(width, height, k, d, distortion_model="rational_polynomial")
