"""Detection of a calibration file's format. Each format's reader is a module of this package."""

from os.path import exists
from pathlib import Path

from depth_completion_ros.calibration import kitti_files
from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats import opencalib
from depth_completion_ros.calibration.formats.camodocal import read_camodocal
from depth_completion_ros.calibration.formats.direct_visual_lidar import read_direct_visual_lidar
from depth_completion_ros.calibration.formats.fast_livo import is_fast_livo, read_fast_livo
from depth_completion_ros.calibration.formats.kalibr import read_kalibr
from depth_completion_ros.calibration.formats.kitti import KITTI_LINE, read_kitti
from depth_completion_ros.calibration.formats.opencv import read_autoware, read_opencv
from depth_completion_ros.calibration.formats.sustech_points import is_sustech_points, read_sustech_points
from depth_completion_ros.calibration.table import CalibrationTable, parse_table
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.io.yaml_files import read_text
from depth_completion_ros.settings import Settings


def read_calibration(file: str | Path, topic: str = "") -> CameraCalibration:
    """Read one camera from `file`, detecting the format from its content. Raises InputError if it is invalid.

    In a file with several cameras, a suffix such as camchain.yaml#cam1 or else `topic` selects one.
    """
    path, camera_name = _split_camera_suffix(file)
    if kitti_files.is_multi_file_format(path) or KITTI_LINE.search(text := read_text(path)):
        return read_kitti(path, camera_name, topic)
    table = None if opencalib.RESULT_MARKER.search(text) else parse_table(text, path)
    if table and (camera_keys := table.match_keys(r"cam\d+")):
        return read_kalibr(table, camera_keys, camera_name, topic)
    if camera_name:
        raise InputError(f"{path} has one camera", f"omit #{camera_name}.")
    return _read_single_camera(table) if table else opencalib.read_result(text, path)


def apply_file_extrinsics(settings: Settings, topic: str, lidar_count: int) -> Settings:
    """Return `settings` with empty `extrinsics` set to the LiDAR pose in `camera_info_file`, if any."""
    file = settings.camera_info_file
    pose = read_calibration(file, topic).lidar_pose if file else ()
    if settings.extrinsics or not pose:
        return settings
    if lidar_count > 1:
        cause = f"{file} has the pose of one LiDAR, and there are {lidar_count}"
        raise InputError(cause, "give extrinsics for each, or remove the pose from the file to use TF.")
    return settings.model_copy(update={"extrinsics": pose})


def _split_camera_suffix(file: str | Path) -> tuple[Path, str]:
    """Split `file` into the path and the name after its last #, unless `file` itself exists."""
    path, separator, camera_name = str(file).rpartition("#")
    if separator and camera_name.isalnum() and not exists(expand_home(file)):
        return expand_home(path), camera_name
    return expand_home(file), ""


def _read_single_camera(table: CalibrationTable) -> CameraCalibration:
    if table.find_key("CameraMat", "CameraExtrinsicMat"):
        return read_autoware(table)
    if table.find_key("projection_parameters"):
        return read_camodocal(table)
    if (
        (camera := table.find_table("camera"))
        and camera.find_key("intrinsics")
        and table.find_key("meta", "results")
    ):
        return read_direct_visual_lidar(table)
    if is_fast_livo(table):
        return read_fast_livo(table)
    if sensor := opencalib.find_sensor_table(table):
        return opencalib.read_sensor_file(sensor)
    return read_sustech_points(table) if is_sustech_points(table) else read_opencv(table)
