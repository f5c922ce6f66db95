"""Kalibr's camchain files."""

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats.pinhole import build_camera_matrix, make_model_error
from depth_completion_ros.calibration.table import CalibrationTable


def read_kalibr(chain: CalibrationTable, keys: list[str], camera_name: str, topic: str) -> CameraCalibration:
    """Read one of the cameras `keys`. Its poses and time shifts do not refer to a LiDAR, and are ignored."""
    table = chain.get_table(_select_camera(chain, keys, camera_name, topic))
    if (camera_model := table.get_string("camera_model")).lower() != "pinhole":
        raise make_model_error(table, "camera_model", camera_model, "pinhole-radtan or pinhole-equi")
    if not (model := table.get_string("distortion_model").lower()):
        raise table.make_error("there is no distortion_model", "add it.")
    k = build_camera_matrix(*table.get_floats(4, "intrinsics"))
    width, height = table.get_ints(2, "resolution")
    d = () if model == "none" else table.get_floats(1 if model == "fov" else 4, "distortion_coeffs")
    model = "equidistant" if model == "equi" else model
    return CameraCalibration(width, height, k, d, distortion_model=model)


def _select_camera(table: CalibrationTable, keys: list[str], camera_name: str, topic: str) -> str:
    """Return the one of `keys` that matches `camera_name`, or else whose rostopic is a prefix of `topic`."""
    matches = keys
    if camera_name:
        matches = table.match_keys(f"(cam)?{camera_name.lower()}")
    elif len(keys) > 1:
        prefixes = {key: table.get_table(key).get_string("rostopic").strip("/") + "/" for key in keys}
        matches = [key for key in keys if f"{topic}/".lstrip("/").startswith(prefixes[key])]
    if len(matches) != 1 or matches[0] not in keys:
        cause = f"it has no camera {camera_name}" if camera_name else "no single rostopic matches the images"
        raise table.make_error(cause, f"name one of {', '.join(keys)}, as in {table.path.name}#{keys[0]}.")
    return matches[0]
