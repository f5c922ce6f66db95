"""Directories of image and scan files, including KITTI's odometry and object layouts and SUSTechPOINTS's."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats.sustech_points import is_sustech_points, read_sustech_points
from depth_completion_ros.calibration.kitti_files import KittiCalibration, read_kitti_calibration
from depth_completion_ros.calibration.table import parse_table
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.rigid import from_pose
from depth_completion_ros.io.image_files import read_image_bytes
from depth_completion_ros.io.scan_files import infer_columns, read_scan_fields
from depth_completion_ros.io.yaml_files import read_text
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.image import read_compressed_size
from depth_completion_ros.recordings.file_recording import DEFAULT_START_NS, FileRecording
from depth_completion_ros.recordings.file_times import parse_file_times
from depth_completion_ros.recordings.sensor_files import find_sensor_files

_KITTI_CAMERA = re.compile(r"image_0?([0-3])")
_DEFAULT_PERIOD_NS = 10**8


def _infer_file_stamps(
    sensors: Sequence[Sequence[Path]], times_path: Path
) -> tuple[dict[Path, int], dict[int, int]]:
    """Return each file's stamp in ns, and the frame number of each stamp if the files are numbered.

    `sensors` lists each sensor's files. Names with times give the stamps; otherwise files with equal
    numbers or names share a stamp. The optional file `times_path` has one time in s per frame.
    """
    if stamps_ns := parse_file_times(sensors):
        start_ns = 0 if min(stamps_ns.values()) else DEFAULT_START_NS
        return {file: start_ns + stamp_ns for file, stamp_ns in stamps_ns.items()}, {}

    files = [file for sensor_files in sensors for file in sensor_files]
    keys: dict[Path, tuple] = {file: tuple(map(int, re.findall(r"\d+", file.stem)[-1:])) for file in files}
    are_unique = all(len({keys[file] for file in paths}) == len(paths) for paths in sensors)
    is_numbered = all(keys.values()) and are_unique
    if not is_numbered:
        keys = {file: _get_natural_sort_key(file.stem) for file in files}
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys.values())))}
    stamps = {key: DEFAULT_START_NS + rank * _DEFAULT_PERIOD_NS for key, rank in ranks.items()}
    if times_path.exists():
        times_ns = _read_times(times_path)
        indices = {key: key[0] for key in ranks} if is_numbered and len(times_ns) != len(ranks) else ranks
        if max(indices.values()) >= len(times_ns):
            raise InputError(f"{times_path} has {len(times_ns)} times, which are too few for the frames")
        start_ns = DEFAULT_START_NS if times_ns[0] < DEFAULT_START_NS else 0
        stamps = {key: start_ns + times_ns[line] for key, line in indices.items()}
    numbers = {stamp: key[0] for key, stamp in stamps.items() if key[0] < 10**10} if is_numbered else {}
    return {file: stamps[key] for file, key in keys.items()}, numbers


def _get_natural_sort_key(name: str) -> tuple:
    """Return a key that sorts frame 9 before frame 10."""
    return tuple(int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name)))


def _read_times(path: Path) -> list[int]:
    try:
        times_ns = [int(Decimal(line) * 10**9) for line in read_text(path).splitlines() if line.strip()]
    except (ArithmeticError, ValueError) as error:
        raise InputError(f"{path} must hold one time in seconds on each line") from error
    if times_ns != sorted(set(times_ns)):
        raise InputError(f"the times in {path} must be strictly increasing")
    return times_ns


class FileDirectory(FileRecording):
    """A recording with one camera per image directory and one LiDAR per scan directory, named after it.

    KITTI's `calib.txt`, or its `calib/NAME.txt` for each frame, gives CameraInfo and TF. So does
    SUSTechPOINTS's `calib/camera/NAME.json` for the images in `camera/NAME`.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        cameras, lidars = find_sensor_files(path)
        sensors = [*cameras.values(), *lidars.values()]
        stamps_ns, self._frame_numbers = _infer_file_stamps(sensors, path / "times.txt")
        self.start_ns, self.end_ns = min(stamps_ns.values()), max(stamps_ns.values())

        def index_by_stamp(files: list[Path]) -> dict[int, Path]:
            return dict(sorted((stamps_ns[file], file) for file in files))

        for name, files in lidars.items():
            column_count = infer_columns(files[0]) if files[0].suffix.lower() == ".bin" else 4
            build = partial(_build_cloud, name, column_count)
            self._add_stream(f"/{name}/points", builders.CLOUD, index_by_stamp(files), build)
        is_calibrated = (path / "calib.txt").exists() or any(path.glob("calib/*.txt"))
        indices = {name: int(match[1]) for name in cameras if (match := _KITTI_CAMERA.fullmatch(name))}
        self._camera_indices = (indices or dict.fromkeys(cameras, 2)) if is_calibrated else {}
        lidar = next((name for name in ("velodyne", "lidar") if name in lidars), next(iter(lidars)))
        links = []
        for name, files in cameras.items():
            frames, build = index_by_stamp(files), partial(_build_image, f"{name}_optical")
            self._add_stream(f"/{name}/image/compressed", builders.COMPRESSED_IMAGE, frames, build)
            if name in self._camera_indices:
                build = partial(self._build_camera_info, name)
                self._add_stream(f"/{name}/camera_info", builders.CAMERA_INFO, frames, build)
            elif not is_calibrated and (calibration := self._read_camera_file(files[0].parent)):
                build = partial(_build_calibration_info, f"{name}_optical", calibration)
                self._add_stream(f"/{name}/camera_info", builders.CAMERA_INFO, frames, build)
                links.append((lidar, f"{name}_optical", np.linalg.inv(from_pose(calibration.lidar_pose))))
            if f"/{name}/camera_info" in self.topics:
                self.topics_with_extrinsics |= {f"/{lidar}/points", f"/{name}/image/compressed"}
        if links:
            start = {self.start_ns: path}
            self._add_stream(
                "/tf_static", builders.TF, start, lambda ns, _: builders.build_transforms(ns, links)
            )
        if self._camera_indices:
            build = partial(self._build_extrinsics, lidar)
            if (path / "calib.txt").exists():
                self._add_stream("/tf_static", builders.TF, {self.start_ns: path}, build)
            else:
                self._add_stream("/tf", builders.TF, index_by_stamp(lidars[lidar]), build)
        # KITTI's scans are already deskewed, and only PCD and PLY files can have point times.
        self.needs_deskew = any(file.suffix.lower() in (".pcd", ".ply") for file, *_ in lidars.values())

    def _read_camera_file(self, image_directory: Path) -> CameraCalibration | None:
        """Return SUSTechPOINTS's calibration of `image_directory`, or None if it is missing or invalid."""
        path = self.path / "calib" / f"{image_directory.relative_to(self.path)}.json"
        try:
            if path.is_file() and is_sustech_points(table := parse_table(read_text(path), path)):
                return read_sustech_points(table)
        except InputError as error:  # --calibration may replace the file
            self.warnings.append(str(error))
        return None

    def _read_calibration(self, camera: str, file: Path) -> KittiCalibration:
        path = self.path / "calib.txt"
        path = path if path.exists() else self.path / "calib" / f"{file.stem}.txt"
        return read_kitti_calibration(path, self._camera_indices[camera])

    def _build_camera_info(self, camera: str, stamp_ns: int, file: Path) -> Any:
        pinhole = self._read_calibration(camera, file).create_camera(
            *read_compressed_size(read_image_bytes(file))
        )
        return builders.build_camera_info(stamp_ns, f"{camera}_optical", **pinhole.to_camera_info_fields())

    def _build_extrinsics(self, lidar: str, stamp_ns: int, file: Path) -> Any:
        poses = {name: self._read_calibration(name, file).camera_from_lidar for name in self._camera_indices}
        links = [(lidar, f"{name}_optical", np.linalg.inv(pose)) for name, pose in poses.items()]
        return builders.build_transforms(stamp_ns, links)


def _build_calibration_info(frame_id: str, calibration: CameraCalibration, stamp_ns: int, file: Path) -> Any:
    width, height = read_compressed_size(read_image_bytes(file))
    k, d, model = calibration.k, calibration.d, calibration.distortion_model
    return builders.build_camera_info(stamp_ns, frame_id, width, height, k, d, distortion_model=model)


def _build_image(frame_id: str, stamp_ns: int, file: Path) -> Any:
    return builders.build_compressed_image(
        stamp_ns, frame_id, file.suffix[1:].lower(), read_image_bytes(file)
    )


def _build_cloud(frame_id: str, column_count: int, stamp_ns: int, file: Path) -> Any:
    return builders.build_cloud_from_records(stamp_ns, frame_id, read_scan_fields(file, column_count))
