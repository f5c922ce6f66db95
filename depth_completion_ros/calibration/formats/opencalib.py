"""The sensor files and the LiDAR-to-camera results of OpenCalib (SensorsCalibration)."""

import re
from dataclasses import replace
from pathlib import Path

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.table import CalibrationTable, parse_table
from depth_completion_ros.io.yaml_files import read_text

RESULT_MARKER = re.compile(r"\*+ *json format *\*+")
"""Precedes the matrices in calibration_N.txt."""
_NON_LIDAR_SENSOR = re.compile("cam|radar|imu|gnss|gps|car", re.I)


def find_sensor_table(table: CalibrationTable) -> CalibrationTable | None:
    """Return the only entry of a sensor file, or None if `table` has another format."""
    sensor = table.find_table(str(next(iter(table.entries)))) if len(table.entries) == 1 else None
    return sensor if sensor and sensor.find_key("param") and sensor.find_key("sensor_name") else None


def read_sensor_file(sensor: CalibrationTable) -> CameraCalibration:
    """Read an intrinsic file, or an extrinsic file with its target's intrinsic file in the same directory.

    An intrinsic file gives no pose, since an extrinsic file beside it may be only an initial guess.
    """
    parameters = sensor.get_table("param")
    if not parameters.find_key("sensor_calib"):
        return _read_intrinsics(sensor)
    source, target = sensor.get_string("sensor_name"), sensor.get_string("target_sensor_name")
    if "lidar" not in source.lower() and _NON_LIDAR_SENSOR.search(source):
        fix = "give the file whose sensor_name is the LiDAR, and whose target_sensor_name is the camera."
        raise sensor.make_error(f"it has the transform from {source!r} to {target!r}", fix)
    path = sensor.path.parent / f"{Path(target).name}-intrinsic.json"
    if not path.is_file():
        raise sensor.make_error("it has no intrinsics", f"put the camera's {path.name} in its directory.")
    table = parse_table(read_text(path), path)
    camera = _read_intrinsics(find_sensor_table(table) or table)
    return replace(camera, lidar_pose=parameters.get_pose("sensor_calib"))


def read_result(text: str, path: Path) -> CameraCalibration:
    """Read the `text` of the calibration_N.txt that lidar2camera saves. It states no image size."""
    _, *items = re.split(r"(\w+):", RESULT_MARKER.split(text)[-1])
    table = CalibrationTable(dict(zip(items[::2], items[1::2], strict=True)), path)
    k, d = table.get_floats(9, "Intrinsic"), table.get_floats(None, "Distortion")
    return CameraCalibration(0, 0, k, d, distortion_model="plumb_bob", lidar_pose=table.get_pose("Extrinsic"))


def _read_intrinsics(sensor: CalibrationTable) -> CameraCalibration:
    parameters = sensor.get_table("param")
    k, d = parameters.get_floats(9, "cam_K"), parameters.get_floats(None, "cam_dist")
    width, height = parameters.get_int("img_dist_w"), parameters.get_int("img_dist_h")
    return CameraCalibration(width, height, k, d, distortion_model="plumb_bob")
