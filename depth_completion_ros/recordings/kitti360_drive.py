"""KITTI-360's layout: calibration/, data_2d_raw/DRIVE/, data_3d_raw/DRIVE/ and data_poses/DRIVE/."""

from collections.abc import Collection
from itertools import pairwise, product
from os.path import abspath
from pathlib import Path

import numpy as np

from depth_completion_ros.calibration.kitti_files import read_kitti_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.recordings.file_recording import DEFAULT_START_NS
from depth_completion_ros.recordings.kitti_recording import (
    CAMERAS,
    FRAME_PERIOD_NS,
    KittiRecording,
    find_numbered_files,
    read_stamps,
)

_IMAGES, _SCANS, _POSES = "data_2d_raw", "data_3d_raw", "data_poses"
_MAX_POSE_GAP_M = 1.0  # A longer gap is a part of the drive without poses, not slow motion.
_MAX_POSE_GAP_FRAMES = 10_000


def is_kitti360_drive(path: Path) -> bool:
    """Return whether `path` is one of a drive's three directories."""
    return (
        Path(abspath(path)).parent.name in (_IMAGES, _SCANS, _POSES) and "_drive_" in Path(abspath(path)).name
    )


def find_kitti360_drives(path: Path) -> list[Path]:
    """Return a directory for each drive in `path`: the dataset's root, or one of its data directories."""
    for parent in (path / _IMAGES, path / _SCANS, path):
        if drives := [drive for drive in sorted(parent.glob("*_drive_*")) if is_kitti360_drive(drive)]:
            return drives
    return []


def _read_poses(path: Path) -> dict[int, np.ndarray]:
    """Return (4, 4) world_from_body by frame number. Frames in which the vehicle barely moved have none."""
    try:
        lines = filter(str.strip, path.read_text("utf-8-sig").splitlines())
        rows = [np.asarray_chkfinite(line.split(), float).reshape(13) for line in lines]
    except ValueError as error:
        raise InputError(f"{path} is corrupt: each line has a frame number and a 3x4 matrix") from error
    return {int(row[0]): np.r_[row[1:], 0, 0, 0, 1].reshape(4, 4) for row in rows}


def _fill_pose_gaps(poses: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Return (4, 4) `poses` by frame number, interpolated across gaps of at most _MAX_POSE_GAP_M."""
    filled = dict(poses)
    for (first, start), (last, end) in pairwise(sorted(poses.items())):
        if (
            1 < last - first < _MAX_POSE_GAP_FRAMES
            and np.linalg.norm(end[:3, 3] - start[:3, 3]) <= _MAX_POSE_GAP_M
        ):
            step = rigid.log(rigid.invert(start) @ end) / (last - first)
            filled |= {first + index: start @ rigid.exp(step * index) for index in range(1, last - first)}
    return filled


def _find_stamps(sensor_directories: list[Path], numbers: Collection[int]) -> dict[int, int]:
    """Return the stamps in ns of `numbers`. The sensors are synchronized, so any timestamps.txt serves."""
    for directory in sensor_directories:
        if (directory / "timestamps.txt").exists():
            return read_stamps(directory / "timestamps.txt", numbers)
    return {number: DEFAULT_START_NS + number * FRAME_PERIOD_NS for number in numbers}


class Kitti360Drive(KittiRecording):
    """The drive that has the directory `path`, with its rectified stereo pair and without its fisheyes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        root, name = Path(abspath(path)).parents[1], Path(abspath(path)).name
        if not (root / "calibration/perspective.txt").exists():
            fix = f"unpack KITTI-360's calibration archive into {root}."
            raise InputError(f"there is no calibration/perspective.txt for {path}", fix)
        lidar = root / _SCANS / name / "velodyne_points"
        cameras = [root / _IMAGES / name / f"image_0{index}" for index in range(2)]
        scans = find_numbered_files(lidar / "data", ".bin")
        images = [find_numbered_files(camera / "data_rect", ".png", ".jpg") for camera in cameras]
        if not any(images) and any((root / _IMAGES / name).glob("image_0[23]")):
            cause = f"{path} has only fisheye images, whose unified (MEI) model is not supported"
            raise InputError(cause, "download the perspective images, image_00/data_rect.")
        stamps_ns = _find_stamps([lidar, *cameras], {*scans, *images[0], *images[1]})

        self._add_scans({stamps_ns[number]: file for number, file in scans.items()})
        for index, (camera, files) in enumerate(zip(CAMERAS[2:], images, strict=True)):  # both have color
            if frames := {stamps_ns[number]: file for number, file in files.items()}:
                self._add_camera(camera, frames, read_kitti_calibration(root / "calibration", index))
        poses_path = root / _POSES / name / "poses.txt"
        if self._lidar_from_body is not None and poses_path.exists():
            poses = _fill_pose_gaps(_read_poses(poses_path))
            for number, step in product(scans, (-1, 1)):  # An excerpt's scans need these for their velocity.
                stamps_ns.setdefault(number + step, stamps_ns[number] + step * FRAME_PERIOD_NS)
            numbers = {stamps_ns[number]: number for number in sorted(stamps_ns.keys() & poses.keys())}
            self._add_poses(dict.fromkeys(numbers, poses_path), lambda ns, _: poses[numbers[ns]])
        self._add_extrinsics()
