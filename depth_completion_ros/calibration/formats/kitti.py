"""The selection of one rectified camera from a calibration of KITTI or KITTI-360."""

import re
from pathlib import Path

from depth_completion_ros.calibration import kitti_files
from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats.pinhole import build_camera_matrix
from depth_completion_ros.errors import InputError
from depth_completion_ros.settings import convert_matrix_to_pose

KITTI_LINE = re.compile(
    r"^\s*(?:P\d|Tr|Tr_velo\w*|R0_rect)\s*[:=\s][ \t]*(?:[-+.\d][^\s,;]*[ \t,;]+){4}", re.I | re.M
)
"""Requires several numbers, since other formats have the tangential coefficients p1 and p2 as keys."""
_KITTI_CAMERA_NAMES = ("gray_left", "gray_right", "color_left", "color_right")


def read_kitti(path: Path, camera_name: str, topic: str) -> CameraCalibration:
    """Read the camera numbered `camera_name`, or else the one that `topic` names, or the left color one."""
    if camera_name and not camera_name.isdecimal():
        raise InputError(f"{path} has no camera {camera_name}", "give its number, as in calib.txt#2.")
    index = next((index for index, name in enumerate(_KITTI_CAMERA_NAMES) if name in topic), 2)
    if kitti_files.is_kitti360_format(path):
        index %= 2  # Its only stereo pair is cameras 0 and 1.
    match = re.search(r"(?:image_0?|cam(?:era)?_?0)(\d)(?!\d)", topic)
    kitti = kitti_files.read_kitti_calibration(path, int(camera_name or (match[1] if match else index)))
    width, height = kitti.size or (0, 0)
    pose = convert_matrix_to_pose(kitti.camera_from_lidar.ravel().tolist(), str(path))
    return CameraCalibration(width, height, build_camera_matrix(*kitti.intrinsics), lidar_pose=pose)
