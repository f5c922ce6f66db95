"""KITTI's calibration files, in the raw, object, tracking and odometry formats, and KITTI-360's."""

import re
from contextlib import suppress
from dataclasses import dataclass
from os.path import exists, isdir
from pathlib import Path

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.camera import Camera, Intrinsics
from depth_completion_ros.io.yaml_files import read_text

RAW_FILE_NAMES = ("calib_cam_to_cam.txt", "calib_velo_to_cam.txt", "calib_imu_to_velo.txt")
KITTI360_FILE_NAMES = ("perspective.txt", "calib_cam_to_velo.txt", "calib_cam_to_pose.txt")


@dataclass(frozen=True, eq=False)
class KittiCalibration:
    """The calibration of one rectified camera."""

    intrinsics: Intrinsics
    camera_from_lidar: np.ndarray
    """(4, 4), including the rectifying rotation and P's fourth column."""
    lidar_from_imu: np.ndarray | None
    """(4, 4), or None if the calibration has no valid pose of an IMU."""
    size: tuple[int, int] | None
    """Width and height. Only the raw format and KITTI-360 state them."""

    def create_camera(self, width: int, height: int) -> Camera:
        """Return the camera for `width` x `height` images. Raises InputError if `size` differs."""
        if self.size not in (None, (width, height)):
            raise InputError(
                f"The image is {width}x{height}, but the calibration is for {self.size[0]}x{self.size[1]}; "
                "use the uncropped image and the calibration of its recording date."
            )
        return Camera(width, height, *self.intrinsics)


class _KittiTable:
    """The `name: numbers` lines of a file, with case-insensitive names.

    A file that consists of numbers only is one entry, called `implicit_name`.
    """

    def __init__(self, path: Path, implicit_name: str = "") -> None:
        self.path = path
        self.rows: dict[str, list[str]] = {}
        lines = [line.partition("#")[0] for line in read_text(path).splitlines()]
        for line in [" ".join([implicit_name, *lines])] if implicit_name else lines:
            name, *values = re.findall(r"[^\s:=,;\[\]]+", line) or [""]
            if name and self.rows.setdefault(name.lower(), values) != values and name.lower() != "calib_time":
                raise InputError(f"{path} gives {name} twice, with different values; keep one.")

    def get_matrix(self, shape: tuple[int, int], *names: str) -> np.ndarray:
        """Return the first of `names` that exists, as an array of `shape`."""
        name = next((name for name in names if name.lower() in self.rows), None)
        if name is None:
            raise InputError(f"{self.path} has no {names[0]} line; give a complete KITTI calibration.")
        try:
            return np.asarray_chkfinite(self.rows[name.lower()], float).reshape(shape)
        except ValueError as error:
            cause = f"{self.path}: {name} must be {shape[0] * shape[1]} numbers, with points for decimals."
            raise InputError(cause) from error

    def get_rotation(self, *names: str) -> np.ndarray:
        return self._validate_rotation(self.get_matrix((3, 3), *names), names[0])

    def get_transform(self, *names: str) -> np.ndarray:
        """Return the (4, 4) transform of a 3x4 or 4x4 entry, or of the R and T entries without `names`."""
        if not names:
            return np.block([[self.get_rotation("R"), self.get_matrix((3, 1), "T")], [np.eye(4)[3]]])
        rows = 4 if any(len(self.rows.get(name.lower(), ())) == 16 for name in names) else 3
        matrix = np.vstack([self.get_matrix((rows, 4), *names), [0, 0, 0, 1]])[:4]
        if matrix[3].tolist() != [0, 0, 0, 1]:
            raise InputError(f"{self.path}: the last row of {names[0]} is not 0 0 0 1; write it row by row.")
        self._validate_rotation(matrix[:3, :3], names[0])
        return matrix

    def _validate_rotation(self, rotation: np.ndarray, name: str) -> np.ndarray:
        if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) or np.linalg.det(rotation) < 0:
            raise InputError(f"{self.path}: {name} is not a rotation; restore the dataset's file.")
        return rotation


def is_multi_file_format(path: Path) -> bool:
    """Return whether `path` is a directory, or one of the files of the raw format or of KITTI-360."""
    return isdir(path) or path.name in (*RAW_FILE_NAMES, *KITTI360_FILE_NAMES)


def is_kitti360_format(path: Path) -> bool:
    """Return whether `path` is KITTI-360's calibration directory, or one of its files."""
    return path.name in KITTI360_FILE_NAMES or exists(path / KITTI360_FILE_NAMES[0])


def read_kitti_calibration(path: str | Path, camera: int = 2) -> KittiCalibration:
    """Read `camera` (0 to 3) from an object, tracking or odometry file, or from a multi-file format."""
    path = Path(path)
    rectified_from_camera0 = np.eye(4)
    size = None
    if is_multi_file_format(path):
        directory, is_kitti360 = path if path.is_dir() else path.parent, is_kitti360_format(path)
        if is_kitti360 and camera in (2, 3):
            cause = (
                f"camera {camera} of KITTI-360 has the unified (MEI) fisheye model, which is not supported"
            )
            raise InputError(cause, "choose camera 0 or 1, as in perspective.txt#0.")
        table = _KittiTable(directory / (KITTI360_FILE_NAMES if is_kitti360 else RAW_FILE_NAMES)[0])
        projection = table.get_matrix((3, 4), f"P_rect_0{camera}")
        rectified_from_camera0[:3, :3] = table.get_rotation("R_rect_00")
        width, height = table.get_matrix((1, 2), f"S_rect_0{camera}")[0]
        size = (round(width), round(height))
        read_extrinsics = _read_kitti360_extrinsics if is_kitti360 else _read_raw_extrinsics
        camera0_from_lidar, lidar_from_imu = read_extrinsics(directory)
    else:
        table = _KittiTable(path)
        projection = table.get_matrix((3, 4), f"P{camera}")
        names = "Tr_velo_to_cam", f"Tr_velo_to_cam_{camera}", "Tr_velo_cam", "Tr"
        camera0_from_lidar = table.get_transform(*names)
        if "tr" not in table.rows:  # The odometry format's Tr is already rectified.
            rectified_from_camera0[:3, :3] = table.get_rotation("R0_rect", "R_rect")
        lidar_from_imu = None
        with suppress(InputError):  # Datasets without an IMU leave this entry empty or zero.
            lidar_from_imu = table.get_transform("Tr_imu_velo", "Tr_imu_to_velo")
    fx, fy, cx, cy = (float(value) for value in projection[[0, 1, 0, 1], [0, 1, 2, 2]])
    if min(fx, fy) <= 0 or projection[2, 2] != 1:
        raise InputError(f"{table.path} has no valid projection for camera {camera}; choose another camera.")
    rectified_from_camera0[:3, 3] = np.linalg.solve(projection[:, :3], projection[:, 3])
    camera_from_lidar = rectified_from_camera0 @ camera0_from_lidar
    return KittiCalibration((fx, fy, cx, cy), camera_from_lidar, lidar_from_imu, size)


def _read_raw_extrinsics(directory: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return (4, 4) camera0_from_lidar, and lidar_from_imu if its file exists."""
    _, lidar_path, imu_path = (directory / name for name in RAW_FILE_NAMES)
    camera0_from_lidar = _KittiTable(lidar_path).get_transform()
    return camera0_from_lidar, _KittiTable(imu_path).get_transform() if imu_path.exists() else None


def _read_kitti360_extrinsics(directory: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Like `_read_raw_extrinsics`. KITTI-360 stores the pose of camera 0 in each other sensor's frame."""
    _, lidar_path, imu_path = (directory / name for name in KITTI360_FILE_NAMES)
    lidar_from_camera0 = _KittiTable(lidar_path, "cam_to_velo").get_transform("cam_to_velo")
    lidar_from_imu = None
    if imu_path.exists():
        lidar_from_imu = lidar_from_camera0 @ np.linalg.inv(_KittiTable(imu_path).get_transform("image_00"))
    return np.linalg.inv(lidar_from_camera0), lidar_from_imu
