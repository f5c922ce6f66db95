"""The depth edges and image edges of one frame, and their alignment score under perturbed extrinsics.

A perturbation is a (7,) vector in the camera's frame: a rotation vector about the camera's center in rad, a
translation in m, and an increment of the clock offset in s.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from depth_completion_ros.calibration.alignment.depth_edges import DepthEdges, find_depth_edges
from depth_completion_ros.calibration.alignment.grid import RotationGrid, compute_z_scores
from depth_completion_ros.calibration.alignment.image_edges import ImageEdges
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.frame import Scan

ROTATION, TRANSLATION, TIME_OFFSET = [0, 1, 2], [3, 4, 5], [6]
"""Indices into a perturbation."""
_PATCH_COUNT = 32 * 16
_PATCH_SIZE_RAD = np.radians(4)
_LOCAL_GRID = RotationGrid(max_yaw=9.6, max_tilt=3.6, pitch_step=0.4, roll_step=0.9)
MAX_TURN_DEG = 36
"""The largest yaw that a time error causes: 0.5 s on a spinning rig, or a fast object at short range."""
_TURN_GRID = RotationGrid(max_yaw=MAX_TURN_DEG, max_tilt=1, pitch_step=0.5, roll_step=1)


class EdgeSample:
    """The edges of one `image`, the depth `edges` to project into it, and the (6,) `camera_twist`."""

    def __init__(self, image: ImageEdges, edges: DepthEdges, camera_twist: np.ndarray) -> None:
        self.image, self.edges, self.camera_twist = image, edges, camera_twist
        self._is_horizontal = edges.is_horizontal

    @cached_property
    def local_scores(self) -> np.ndarray:
        """The (tilts, yaws) scores on the grid of small rotations."""
        return _LOCAL_GRID.score_rotations(self.edges, self.image.panorama)

    @cached_property
    def _patch_indices(self) -> np.ndarray:
        x, y, z = self.edges.points
        column, row = np.arctan2(x, z) // _PATCH_SIZE_RAD, np.arctan2(y, np.hypot(x, z)) // _PATCH_SIZE_RAD
        return (column % 32 + 32 * (row % 16)).astype(np.intp)

    def compute_jacobian(self) -> np.ndarray:
        """Return (N, 7): each edge's displacement along its normal in rad, per unit of perturbation."""
        points, normals = self.edges.points.T, self.edges.normals.T
        ranges = np.linalg.norm(points, axis=1, keepdims=True)
        rotation, translation = np.cross(points / ranges, normals), normals / ranges
        time_offset = -translation @ self.camera_twist[:3] - rotation @ self.camera_twist[3:]
        return np.column_stack([rotation, translation, time_offset])

    def score_edges(self, matrices: np.ndarray, time_offsets_s: np.ndarray) -> np.ndarray:
        """Return the (K, N) weighted edge strengths, for (K, 3, 4) `matrices` and (K,) time offsets."""
        points, camera = self.edges.points, self.image.camera
        if not points.size:
            return np.zeros((len(matrices), 0), np.float32)
        if time_offsets_s.any():
            matrices = matrices @ compute_motions(self.camera_twist, time_offsets_s)
        matrices = (camera.matrix @ matrices).astype(np.float32)
        u, v, z = (matrices[..., :3] @ points + matrices[..., 3:]).transpose(1, 0, 2)
        inverse_z = 1 / np.maximum(z, np.float32(1e-3))
        rows = (v * inverse_z).clip(0, camera.height - 1) + self._is_horizontal * np.float32(camera.height)
        columns = (u * inverse_z).clip(-1, camera.width)
        stacked_planes = self.image.strength.reshape(-1, camera.width)
        return self.edges.weights * cv2.remap(stacked_planes, columns, rows, cv2.INTER_LINEAR)

    def sum_by_patch(self, scores: np.ndarray) -> np.ndarray:
        """Sum the (K, N) edge `scores` over 4-degree image patches, to (K, _PATCH_COUNT)."""
        bins = self._patch_indices + _PATCH_COUNT * np.arange(len(scores))[:, None]
        return np.bincount(bins.ravel(), scores.ravel(), _PATCH_COUNT * len(scores)).reshape(len(scores), -1)


class ScanSample(EdgeSample):
    """The edges of `image` and of the `scan` in its frame. `time_s` is on a monotonic clock."""

    def __init__(self, image: ImageEdges, scan: Scan, time_s: float, is_kitti: bool) -> None:
        super().__init__(image, find_depth_edges(scan, image.camera, is_kitti), get_camera_twist(scan))
        self.scan, self.time_s, self._is_kitti = scan, time_s, is_kitti

    @cached_property
    def all_edges(self) -> DepthEdges:
        """The depth edges in all directions, including those outside the field of view."""
        return find_depth_edges(self.scan, is_kitti=self._is_kitti)

    def apply_correction(self, correction: np.ndarray) -> "ScanSample":
        """Return the sample with its extrinsics left-multiplied by the (4, 4) `correction`, and new edges."""
        scan = replace(self.scan, camera_from_lidar=correction @ self.scan.camera_from_lidar)
        return ScanSample(self.image, scan, self.time_s, self._is_kitti)


def get_camera_twist(scan: Scan) -> np.ndarray:
    """Return the (6,) twist of `scan` in the camera's frame."""
    return rigid.transform_twist(scan.camera_from_lidar, np.asarray(scan.twist, float))


def compute_motions(camera_twist: np.ndarray, durations_s: np.ndarray) -> np.ndarray:
    """Return the (K, 4, 4) transforms of static points into the camera's frame (K,) `durations_s` later."""
    vx, vy, vz, wx, wy, wz = camera_twist.tolist()
    generator = np.array([[0, -wz, wy, vx], [wz, 0, -wx, vy], [-wy, wx, 0, vz], [0, 0, 0, 0]])
    # The closed form of the matrix exponential.
    rate = max(float(np.linalg.norm(camera_twist[3:])), 1e-3)
    angles, unit = -rate * durations_s[:, None, None], generator / rate
    squared = unit @ unit
    return (
        np.eye(4)
        + angles * unit
        + (1 - np.cos(angles)) * squared
        + (angles - np.sin(angles)) * (squared @ unit)
    )


class ScorePeak(NamedTuple):
    """The best perturbation on a rotation grid. `nominal_z_score` is that of the unperturbed extrinsics."""

    perturbation: np.ndarray
    z_score: float
    nominal_z_score: float


def find_local_peak(samples: Sequence[EdgeSample]) -> ScorePeak:
    """Return the best rotation for `samples` within about 4 degrees, in steps of 0.3 to 0.9 degrees."""
    scores = np.sum([sample.local_scores for sample in samples], axis=0)
    margin = scores.shape[1] // 4  # The outer yaws only estimate the background distribution.
    tilt, yaw = divmod(int(scores[:, margin:-margin].argmax()), scores.shape[1] - 2 * margin)
    z_scores = compute_z_scores(scores, margin + yaw)
    rotation = _LOCAL_GRID.get_rotation(tilt * scores.shape[1] + margin + yaw)
    perturbation = np.concatenate([rotation.as_rotvec(), np.zeros(4)])
    z_score = float(z_scores[tilt, margin + yaw])
    return ScorePeak(perturbation, z_score, _LOCAL_GRID.get_nominal_score(z_scores))


def find_turn_peak(samples: Sequence[EdgeSample]) -> np.ndarray:
    """Return the (7,) perturbation that is best for `samples` among the yaws of up to MAX_TURN_DEG."""
    scores = np.sum([_TURN_GRID.score_rotations(s.edges, s.image.panorama) for s in samples], axis=0)
    return np.concatenate([_TURN_GRID.get_rotation(int(scores.argmax())).as_rotvec(), np.zeros(4)])
