"""The messages that KITTI's vehicle would have published, for each of its datasets' layouts."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from depth_completion_ros.calibration.kitti import SECONDS_PER_RADIAN
from depth_completion_ros.calibration.kitti_files import KittiCalibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.image_files import read_image_bytes, read_rgb
from depth_completion_ros.io.scan_files import read_scan
from depth_completion_ros.io.yaml_files import read_text
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.image import read_compressed_size
from depth_completion_ros.recordings.file_recording import FileRecording

CAMERAS = ("camera_gray_left", "camera_gray_right", "camera_color_left", "camera_color_right")
POINTS_TOPIC = "/kitti/velodyne_points"
TWIST_TOPIC = "/kitti/oxts/gps/vel"
_WORLD_FRAME, _BODY_FRAME, _LIDAR = "world", "base_link", "velodyne"
_EARTH_RADIUS_M = 6378137.0
_OXTS_VELOCITY, _OXTS_ANGULAR_VELOCITY = slice(8, 11), slice(20, 23)  # forward, left, up
FRAME_PERIOD_NS = round(-2e9 * np.pi * SECONDS_PER_RADIAN)
"""For layouts without timestamps."""


def find_numbered_files(directory: Path, *suffixes: str) -> dict[int, Path]:
    """Return the files in `directory` with one of `suffixes`, by ascending frame number."""
    files = (file for suffix in suffixes for file in directory.glob(f"*{suffix}"))
    return dict(sorted((int(file.stem), file) for file in files if file.stem.isdecimal()))


def read_stamps(times_path: Path, numbers: Iterable[int]) -> dict[int, int]:
    """Return the stamp in ns of each frame of `numbers`. The clock is interpreted as UTC."""
    lines = read_text(times_path).splitlines()
    stamps_ns = {}
    for number in numbers:  # A frame's number is its line index. The lines of missing scans are blank.
        try:
            stamps_ns[number] = int(np.datetime64(lines[number].strip() or "blank", "ns").astype(np.int64))
        except (IndexError, ValueError) as error:
            raise InputError(f"line {number + 1} of {times_path} gives no time for frame {number}") from error
    return stamps_ns


def parse_oxts(text: str, name: object) -> np.ndarray:
    """Return the (30,) values of one GPS/IMU measurement. `name` identifies `text` in errors."""
    try:
        return np.asarray_chkfinite(text.split(), float).reshape(30)
    except ValueError as error:
        raise InputError(f"{name} is corrupt: an OXTS measurement has 30 numbers") from error


def _compute_oxts_pose(oxts: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return (4, 4) world_from_body of `oxts`, in east-north-up Mercator coordinates from `origin`."""
    radius_m = _EARTH_RADIUS_M * np.cos(np.radians(origin[0]))

    def project_mercator(values: np.ndarray) -> np.ndarray:
        latitude, longitude = np.radians(values[:2])
        north = np.log(np.tan(np.pi / 4 + latitude / 2))
        return np.array([radius_m * longitude, radius_m * north, values[2]])

    world_from_body = np.eye(4)
    world_from_body[:3, :3] = Rotation.from_euler("xyz", oxts[3:6]).as_matrix()
    world_from_body[:3, 3] = project_mercator(oxts) - project_mercator(origin)
    return world_from_body


class KittiRecording(FileRecording):
    """A recording with the TF tree world > base_link (the OXTS unit) > velodyne > rectified cameras.

    A subclass adds its scans, its cameras, its motion and last its extrinsics. Each `frames` parameter maps
    ascending stamps in ns to files.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._calibrations: dict[str, KittiCalibration] = {}

    @property
    def _lidar_from_body(self) -> np.ndarray | None:
        return next((calibration.lidar_from_imu for calibration in self._calibrations.values()), None)

    def _add_scans(self, frames: dict[int, Path]) -> None:
        self._add_stream(POINTS_TOPIC, builders.CLOUD, frames, self._build_cloud)

    def _add_camera(self, camera: str, frames: dict[int, Path], calibration: KittiCalibration) -> None:
        self._calibrations[camera] = calibration
        self._frame_numbers.update({stamp_ns: int(file.stem) for stamp_ns, file in frames.items()})
        build_info, build_image = partial(self._build_info, camera), partial(self._build_image, camera)
        self._add_stream(f"/kitti/{camera}/camera_info", builders.CAMERA_INFO, frames, build_info)
        self._add_stream(f"/kitti/{camera}/image_raw", builders.IMAGE, frames, build_image)
        self.topics_with_extrinsics |= {POINTS_TOPIC, f"/kitti/{camera}/image_raw"}

    def _add_poses(self, frames: dict[int, Path], get_pose: Callable[[int, Path], np.ndarray]) -> None:
        """Add TF from `get_pose`, which returns (4, 4) world_from_body for a stamp in ns and its file."""

        def build_pose(stamp_ns: int, file: Path) -> Any:
            return builders.build_transforms(
                stamp_ns, [(_WORLD_FRAME, _BODY_FRAME, get_pose(stamp_ns, file))]
            )

        self._add_stream("/tf", builders.TF, frames, build_pose)

    def _add_oxts(self, frames: dict[int, Path], read_oxts: Callable[[int, Path], np.ndarray]) -> None:
        """Add TF and a twist from `read_oxts`, which returns (30,) values for a stamp in ns and its file."""

        def build_twist(stamp_ns: int, file: Path) -> Any:
            oxts = read_oxts(stamp_ns, file)
            linear, angular = oxts[_OXTS_VELOCITY], oxts[_OXTS_ANGULAR_VELOCITY]
            return builders.build_twist(stamp_ns, _BODY_FRAME, linear, angular)

        if frames:
            origin = read_oxts(*next(iter(frames.items())))
            self._add_poses(
                frames, lambda stamp_ns, file: _compute_oxts_pose(read_oxts(stamp_ns, file), origin)
            )
            self._add_stream(TWIST_TOPIC, builders.TWIST, frames, build_twist)

    def _add_extrinsics(self) -> None:
        """Set the time range, and add the static TF at its start."""
        stamps = [stamp_ns for frames, _ in self._streams.values() for stamp_ns in frames]
        self.start_ns, self.end_ns = min(stamps, default=0), max(stamps, default=0)
        if self._calibrations:
            self._add_stream("/tf_static", builders.TF, {self.start_ns: self.path}, self._build_extrinsics)

    def _build_cloud(self, stamp_ns: int, file: Path) -> Any:
        x, y, z, intensity = read_scan(file).T
        time = np.float32(SECONDS_PER_RADIAN) * np.arctan2(y, x)
        return builders.build_cloud(stamp_ns, _LIDAR, x=x, y=y, z=z, intensity=intensity, time=time)

    def _build_image(self, camera: str, stamp_ns: int, file: Path) -> Any:
        pixels = read_rgb(file)
        return builders.build_image(stamp_ns, camera, pixels if "color" in camera else pixels[..., 0])

    def _build_info(self, camera: str, stamp_ns: int, file: Path) -> Any:
        calibration = self._calibrations[camera]
        size = calibration.size or read_compressed_size(read_image_bytes(file))
        fields = calibration.create_camera(*size).to_camera_info_fields()
        return builders.build_camera_info(stamp_ns, camera, **fields)

    def _build_extrinsics(self, stamp_ns: int, file: Path) -> Any:
        links = [(_LIDAR, name, np.linalg.inv(c.camera_from_lidar)) for name, c in self._calibrations.items()]
        if self._lidar_from_body is not None:
            links.insert(0, (_BODY_FRAME, _LIDAR, np.linalg.inv(self._lidar_from_body)))
        return builders.build_transforms(stamp_ns, links)
