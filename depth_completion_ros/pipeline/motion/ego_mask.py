"""Estimation of the ego vehicle's voxels: those that stay occupied in the LiDAR's frame while it moves."""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from depth_completion_ros.geometry.frame import EGO_MASK_RADIUS_M, EGO_MASK_VOXEL_M
from depth_completion_ros.geometry.ground import GROUND_CLEARANCE_M, estimate_ground_height_m
from depth_completion_ros.pipeline.pending_frame import PendingScan
from depth_completion_ros.pipeline.sync.sweeps import Sweep

# Between two keyframes, a static object must leave its voxel and the neighboring ones.
_MIN_TRANSLATION_M = 0.6
_MIN_ROTATION_RAD = math.radians(20)
_MIN_KEYFRAME_INTERVAL_NS = 180_000_000


class EgoVehicleMask:
    """The intersection of the occupancy grids of one LiDAR's last three keyframes."""

    def __init__(self) -> None:
        self._keyframes: deque[np.ndarray] = deque(maxlen=3)
        self._mask: np.ndarray | None = None
        self._displacement = np.zeros(6)
        self._stamp_ns = self._keyframe_ns = 0

    def add_mask(self, scan: PendingScan) -> PendingScan:
        """Update the estimate, and return `scan` with `ego_mask`, which is None before two keyframes."""
        if scan.twist is None:
            return scan
        stamp_ns = scan.sweep.stamp_ns
        self._displacement += scan.twist * min(max(stamp_ns - self._stamp_ns, 0) / 1e9, 0.25)
        self._stamp_ns = stamp_ns
        translation_m, rotation_rad = np.linalg.norm(self._displacement.reshape(2, 3), axis=1)
        has_moved = translation_m > _MIN_TRANSLATION_M or rotation_rad > _MIN_ROTATION_RAD
        is_due = abs(stamp_ns - self._keyframe_ns) > _MIN_KEYFRAME_INTERVAL_NS
        if is_due and (has_moved or (scan.twist.any() and not self._keyframes)):
            self._keyframes.append(_compute_occupancy(scan.sweep))
            self._displacement = np.zeros(6)
            self._keyframe_ns = stamp_ns
            if len(self._keyframes) > 1:
                self._mask = self._keyframes[0] & self._keyframes[1] & self._keyframes[-1]
        return replace(scan, ego_mask=self._mask)


def _compute_occupancy(sweep: Sweep) -> np.ndarray:
    """Return the cubic bool grid of the voxels that contain a non-ground return, dilated by one voxel."""
    points, limit_m = sweep.points, EGO_MASK_RADIUS_M - EGO_MASK_VOXEL_M
    x, y, z = points[np.flatnonzero((np.abs(points[:, 0]) < limit_m) & (np.abs(points[:, 1]) < limit_m))].T
    is_valid = (np.abs(z) < limit_m) & ((x != 0) | (y != 0) | (z != 0))
    # The ground also stays in place, and would mask the base of every obstacle.
    if (ground_m := estimate_ground_height_m(sweep.coarse_sample)) is not None:
        is_inverted = ground_m > GROUND_CLEARANCE_M
        is_valid &= (ground_m - z if is_inverted else z - ground_m) > GROUND_CLEARANCE_M
    grid = np.zeros((round(2 * EGO_MASK_RADIUS_M / EGO_MASK_VOXEL_M),) * 3, bool)
    positions_m = np.stack([x[is_valid], y[is_valid], z[is_valid]]) + EGO_MASK_RADIUS_M
    grid[tuple((positions_m / EGO_MASK_VOXEL_M).astype(np.intp))] = True
    flat = grid.reshape(-1)
    for stride in grid.strides:  # the outermost voxels are empty, so the dilation does not wrap around
        flat[stride:] |= flat[:-stride].copy()
        flat[:-stride] |= flat[stride:].copy()
    return grid
