"""`gather_scans`: accumulation of a non-repetitive LiDAR's earlier scans where they agree with the newest."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Scan, is_return
from depth_completion_ros.geometry.projection import deskew_points

_DEPTH_TOLERANCE = 0.02
"""The fraction of its depth by which a return may lie outside the depth range of the newest neighbors."""
_RADII = np.array([2, 4, 8, 16, 32])
"""The neighborhood radii in cells. A cell is half the mean spacing of the newest returns."""
_MIN_RETURNS = 64


def accumulate_scans(newest: Scan, earlier_scans: Sequence[Scan], camera: Camera) -> Scan:
    """Return `newest` with the returns of `earlier_scans` that are in view of `camera` and agree with it.

    A return agrees if its depth is within the range of the newest returns around it. That alone would keep
    the boundary of a moved object, where the range spans object and background. So the neighbors of each
    conflicting return are also removed.
    """
    reference = _get_visible_points(newest, camera)
    if len(reference) < _MIN_RETURNS:
        return newest
    extent_px = np.ptp(_project_points(reference, camera), axis=1)
    # The lower bound limits the grid's size if all returns lie on one point or line.
    cell_px = max(np.sqrt(extent_px.prod() / len(reference)) / 2, max(camera.width, camera.height) / 640)
    shape = int(camera.height / cell_px) + 1, int(camera.width / cell_px) + 1

    def get_cells(points: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple((_project_points(points, camera) / cell_px).astype(np.intp))

    cells = get_cells(reference)
    max_depth = _apply_max_filter(shape, cells, reference[:, 2])
    max_inverse_depth = _apply_max_filter(shape, cells, reference[:, 2] ** -1)
    # A rosette has dense lines and wide gaps, so each cell uses the smallest radius that spans its gap.
    is_empty = np.ones(shape, np.uint8)
    is_empty[cells] = 0
    radius_indices = np.searchsorted(_RADII, 2 * cv2.distanceTransform(is_empty, cv2.DIST_C, 3))
    accepted = [np.empty((0, 3), np.float32)]
    for scan in earlier_scans:
        points = _get_visible_points(scan, camera)
        points = points[radius_indices[get_cells(points)] < len(_RADII)]
        cells, depth_m = get_cells(points), points[:, 2]
        index = radius_indices[cells], *cells
        is_too_near = depth_m * max_inverse_depth[index] < 1 - _DEPTH_TOLERANCE
        is_too_far = depth_m > max_depth[index] * (1 + _DEPTH_TOLERANCE)
        accepted.append(points[_apply_max_filter(shape, cells, is_too_near | is_too_far)[index] == 0])
    # The accepted points are already deskewed, so their time offset is 0.
    lidar_from_camera = rigid.invert(newest.camera_from_lidar)
    added = rigid.transform_points(lidar_from_camera, np.vstack(accepted)).astype(np.float32)
    times_s = np.concatenate([newest.compute_point_times_s(), np.zeros(len(added), np.float32)])
    return replace(newest, points=np.vstack([newest.points, added]), time_s=times_s, seconds_per_radian=0.0)


def _apply_max_filter(
    shape: tuple[int, int], cells: tuple[np.ndarray, ...], values: np.ndarray
) -> np.ndarray:
    """Return (len(_RADII), *shape): the maximum of the (N,) `values` at `cells` within each radius, or 0."""
    grid = np.zeros(shape, np.float32)
    np.maximum.at(grid, cells, values.astype(np.float32))
    return np.stack([cv2.dilate(grid, np.ones((2 * radius + 1,) * 2, np.uint8)) for radius in _RADII])


def _project_points(points: np.ndarray, camera: Camera) -> np.ndarray:
    """Return (2, N): the row and the column of the (N, 3) `points`, which are in the camera's frame."""
    x, y, z = points.T
    return np.stack([camera.fy * y / z + camera.cy, camera.fx * x / z + camera.cx])


def _get_visible_points(scan: Scan, camera: Camera) -> np.ndarray:
    """Return (n, 3) in m: the returns in view, in the camera's frame at the exposure time."""
    points = deskew_points(scan)
    with np.errstate(invalid="ignore"):
        return points[camera.is_in_view(points) & is_return(scan.points)]
