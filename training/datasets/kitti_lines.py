"""The geometry of KITTI's camera and LiDAR rings, and subsampling of its 64 lines by elevation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from depth_completion_ros.calibration.kitti import LASER_HEIGHT_M
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.camera import Camera

LINE_COUNTS = (64, 32, 16, 8)
BIN_DEG = 0.42
"""Elevation between two adjacent rings of the HDL-64."""
RIGHT_CAMERA_OFFSET_M = 0.535


class KittiRig(NamedTuple):
    """A rectified KITTI camera and the LiDAR's pose in its optical frame."""

    size: tuple[int, int]
    """Image height and width."""
    focal: float
    center: tuple[float, float]
    """Principal point (cx, cy) in pixels."""
    lidar_up: tuple[float, float, float]
    """The LiDAR's z axis."""
    lidar_origin_m: tuple[float, float, float]

    @property
    def camera(self) -> Camera:
        return Camera(self.size[1], self.size[0], self.focal, self.focal, *self.center)

    @property
    def camera_from_lidar(self) -> np.ndarray:
        """(4, 4) transform from a LiDAR frame with z up and x toward the optical axis."""
        return _build_pose(np.divide(self.lidar_up, np.linalg.norm(self.lidar_up)), self.lidar_origin_m)

    @property
    def camera_from_lasers(self) -> np.ndarray:
        """(4, 4) transform like `camera_from_lidar`, from a frame at the beam origin."""
        up = np.array(self.lidar_up)
        return _build_pose(up, self.lidar_origin_m + LASER_HEIGHT_M * up)

    def select_camera(self, frame_name: str) -> "KittiRig":
        """Return the rig of camera 3 if `frame_name` ends with image_03, or else this rig of camera 2."""
        x, y, z = self.lidar_origin_m
        offset_m = RIGHT_CAMERA_OFFSET_M if frame_name.endswith("image_03") else 0
        return self._replace(lidar_origin_m=(x - offset_m, y, z))


def _build_pose(up: np.ndarray, origin_m: Sequence[float] | np.ndarray) -> np.ndarray:
    left = np.cross(up, [0, 0, 1])
    left /= np.linalg.norm(left)
    return np.vstack([np.column_stack([np.cross(left, up), left, up, origin_m]), [0, 0, 0, 1]])


# Camera 2 by recording date, from KITTI's calibration files, which the depth completion download lacks.
CALIBRATIONS = {
    "2011_09_26": KittiRig(
        (375, 1242), 721.5377, (609.5593, 172.854), (-0.01056, -0.99989, 0.01045), (0.057, -0.075, -0.269)
    ),
    "2011_09_28": KittiRig(
        (370, 1224), 707.0493, (604.0814, 180.5066), (-0.01284, -0.9999, -0.00529), (0.038, -0.061, -0.328)
    ),
    "2011_09_29": KittiRig(
        (374, 1238), 718.3351, (600.3891, 181.5122), (-0.01081, -0.99994, -0.00297), (0.053, -0.063, -0.265)
    ),
    "2011_09_30": KittiRig(
        (370, 1226), 707.0912, (601.8873, 183.1104), (-0.00804, -0.99995, -0.0065), (0.056, -0.075, -0.328)
    ),
    "2011_10_03": KittiRig(
        (376, 1241), 718.856, (607.1928, 185.2157), (-0.00808, -0.99994, -0.00721), (0.048, -0.055, -0.288)
    ),
}


def get_kitti_rig(frame_name: str, height: int, width: int) -> KittiRig:
    """Return the rig of a whole frame or of its bottom-center crop of `height` x `width` pixels.

    `frame_name` starts with the recording date and ends with the camera, as in `val_selection_cropped`.
    """
    rig = CALIBRATIONS.get(frame_name[:10])
    if rig is None:
        raise InputError(f"{frame_name} has no known calibration: its name has no KITTI recording date")
    center = rig.center[0] - (rig.size[1] - width) // 2, rig.center[1] - (rig.size[0] - height)
    return rig.select_camera(frame_name)._replace(size=(height, width), center=center)


def compute_elevation_bins(beams: np.ndarray, lidar_up: Sequence[float]) -> np.ndarray:
    """Return the (N,) elevations of (3, N) vectors from the LiDAR, in unrounded multiples of `BIN_DEG`."""
    sine = np.asarray(lidar_up) @ beams / np.linalg.norm(beams, axis=0)
    return np.degrees(np.arcsin(sine.clip(-1, 1))) / BIN_DEG


def select_lines(beams: np.ndarray, lidar_up: Sequence[float], line_count: int) -> np.ndarray:
    """Return the (N,) bool mask of the (3, N) `beams` that a LiDAR with `line_count` lines would have."""
    return np.floor(compute_elevation_bins(beams, lidar_up)) % (LINE_COUNTS[0] // line_count) == 0


def keep_lines(sparse: np.ndarray, frame_name: str, line_count: int) -> np.ndarray:
    """Subsample the (H, W) depth map `sparse` to `line_count` lines. See `get_kitti_rig` for `frame_name`."""
    if line_count not in LINE_COUNTS:
        raise InputError(f"KITTI has {', '.join(map(str, LINE_COUNTS))} lines, not {line_count}")
    if line_count == LINE_COUNTS[0]:
        return sparse
    rig = get_kitti_rig(frame_name, *sparse.shape)
    rows, columns = np.nonzero(sparse)
    rays = np.column_stack([(np.column_stack([columns, rows]) - rig.center) / rig.focal, np.ones(len(rows))])
    beams = rays * sparse[rows, columns, None] - rig.lidar_origin_m
    subsampled = sparse.copy()
    subsampled[rows, columns] *= select_lines(beams.T, rig.lidar_up, line_count)
    return subsampled
