"""The point cloud for costmaps: LiDAR returns and completed depth, downsampled to one point per voxel."""

from dataclasses import replace

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.geometry.projection import deskew_points

PLANNER_FIELDS = ("x", "y", "z", "measured")


def build_planner_cloud(
    frame: Frame, depth_m: np.ndarray, camera_from_target: np.ndarray, voxel_m: float, range_m: float
) -> np.ndarray:
    """Return (N, 4) float32 rows of PLANNER_FIELDS within `range_m`, in the target frame at exposure time.

    Returns come from the scans, not from the (H, W) `depth_m`, so they are independent of the camera's
    calibration and field of view. They take priority within a voxel. The (4, 4) `camera_from_target`
    includes the first scan's alignment correction, which moves only the completed points.
    """
    target_from_camera = rigid.invert(camera_from_target)
    target_from_uncorrected = target_from_camera @ get_correction(frame.scans[0])
    measured = [_transform_returns(scan, target_from_uncorrected) for scan in frame.scans]
    # Pixels that are `stride` apart are within one voxel of each other at `range_m`.
    stride = max(1, int(voxel_m * min(frame.camera.fx, frame.camera.fy) / range_m))
    x_slopes, y_slopes = (slopes[::stride] for slopes in frame.camera.compute_ray_slopes())
    completed = [
        ((r0 * x_slopes + (r1 * y_slopes + r2)) * depth_m[::stride, ::stride] + translation).ravel()
        for r0, r1, r2, translation in target_from_camera[:3].astype(np.float32)
    ]
    points = np.hstack([*measured, np.stack(completed)])
    with np.errstate(over="ignore", invalid="ignore"):
        indices = np.flatnonzero(np.einsum("in,in->n", points, points) <= range_m**2)  # also excludes NaN
    indices = indices[_find_first_in_each_voxel(points.take(indices, axis=1), voxel_m, range_m)]
    return np.column_stack([*points.take(indices, axis=1), indices < frame.point_count])


def get_correction(scan: Scan) -> np.ndarray:
    """Return the (4, 4) alignment correction of `scan`, or the identity if it has none."""
    return np.eye(4) if scan.correction is None else scan.correction


def _transform_returns(scan: Scan, target_from_uncorrected: np.ndarray) -> np.ndarray:
    """Return (3, N): the deskewed points in the target frame, with NaN for invalid returns."""
    target_from_lidar = target_from_uncorrected @ rigid.invert(get_correction(scan)) @ scan.camera_from_lidar
    points = deskew_points(replace(scan, camera_from_lidar=target_from_lidar))
    x, y, z = scan.points.T
    points[(x == 0) & (y == 0) & (z == 0)] = np.nan
    return points.T


def _find_first_in_each_voxel(points: np.ndarray, voxel_m: float, range_m: float) -> np.ndarray:
    """Return the index of the first of the (3, N) `points` in each voxel."""
    x, y, z = np.floor(points / np.float32(voxel_m)).astype(np.int64)
    grid_size = 2 * int(range_m / voxel_m) + 4
    voxel_ids = (x * grid_size + y) * grid_size + z
    # Consecutive points mostly share a voxel, so removing runs first shortens the sort.
    run_starts = np.flatnonzero(np.diff(voxel_ids, prepend=voxel_ids[:1] - 1))
    return run_starts[np.unique(voxel_ids[run_starts], return_index=True)[1]]
