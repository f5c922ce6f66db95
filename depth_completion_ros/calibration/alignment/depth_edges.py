"""Depth edge detection in a LiDAR scan. Neighbors are found by angle, so any scan pattern is supported."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from depth_completion_ros.calibration import kitti
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Scan
from depth_completion_ros.geometry.projection import deskew_points

_STRIP_WIDTH_RAD = np.radians(0.25)  # Returns in one strip are treated as one scan line.
_MAX_EDGE_GAP_RAD = np.radians(0.75)  # A wider gap does not localize the edge.
_MAX_SURFACE_GAP_RAD = np.radians(2.5)
_BEAM_RADIUS_RAD = np.radians(0.05)  # A beam that grazes the foreground returns from it, and so widens it.
_MIN_LOG_JUMP, _MIN_JUMP_M = 0.05, 0.3
_DENSITY_CELL_RAD = np.radians(3)
_MIN_DROP_FRACTION = 0.5  # Of the height difference that the beam's slope gives over the jump.
_ROUGHNESS_RADIUS, _MAX_ROUGH_STEPS = 4, 3  # In returns around an edge.
_MIN_END_GAP_RAD = np.radians(1.3)  # A gap without returns that ends a surface.
_MIN_END_ELEVATION_RAD = np.radians(-2)  # A lower beam hits the ground, so a gap there is a dropout.
_MIN_RANGE_M = 1.0  # Nearer returns are mostly of the ego vehicle, with a large parallax.
_MAX_POINTS, _MAX_EDGES = 1 << 18, 4000
_MAX_SENSOR_DISTANCE_M = 5.0


class DepthEdges(NamedTuple):
    """Points on depth discontinuities, in the camera's frame at the exposure time."""

    points: np.ndarray
    """(3, N) float32, in m."""
    normals: np.ndarray
    """(3, N) float32 unit vectors across the edge, from foreground to background."""
    weights: np.ndarray
    """(N,) float32."""

    @property
    def is_horizontal(self) -> np.ndarray:
        """(N,) mask of the edges that run along the image's rows."""
        return np.abs(self.normals[1]) > np.abs(self.normals[0])

    def select(self, mask: np.ndarray) -> "DepthEdges":
        """Return the edges at which the (N,) `mask` is true."""
        return DepthEdges(*(array.compress(mask, axis=-1) for array in self))

    def transform(self, matrix: np.ndarray) -> "DepthEdges":
        """Return the edges left-multiplied by the (4, 4) or (3, 4) affine `matrix`."""
        linear, translation = matrix[:3, :3].astype(np.float32), matrix[:3, 3:].astype(np.float32)
        return DepthEdges(linear @ self.points + translation, linear @ self.normals, self.weights)


def find_depth_edges(scan: Scan, camera: Camera | None = None, is_kitti: bool = False) -> DepthEdges:
    """Return the edges of `scan` in and near the view of `camera`, or in all directions if it is None.

    If `is_kitti`, the beams start above the origin of the scan.
    """
    rotation, position = scan.camera_from_lidar[:3, :3], scan.camera_from_lidar[:3, 3]
    # A cloud in a world frame does not give the LiDAR's position, so the camera's approximates it.
    origin = -rotation.T @ position if np.linalg.norm(position) > _MAX_SENSOR_DISTANCE_M else np.zeros(3)
    if is_kitti and not origin.any():
        origin[2] = kitti.LASER_HEIGHT_M
    with np.errstate(all="ignore"):
        points = np.asarray(scan.points, np.float32)
        indices = _find_points_near_view(points, scan, camera) if camera else np.arange(len(points))
        indices = indices[:_MAX_POINTS]
        beams = np.stack([points[:, axis][indices] - np.float32(origin[axis]) for axis in range(3)])
        xy_ranges = np.sqrt(beams[0] ** 2 + beams[1] ** 2)
        ranges = np.sqrt(xy_ranges**2 + beams[2] ** 2)
        valid = np.flatnonzero((ranges > _MIN_RANGE_M) & (ranges < 1000))
    indices, beams, ranges = indices[valid], beams.take(valid, axis=1), ranges[valid]
    azimuth, elevation = np.arctan2(beams[1], beams[0]), np.arctan2(beams[2], xy_ranges[valid])
    rows = _sort_into_strips(azimuth, elevation, ranges)
    columns = _sort_into_strips(elevation, azimuth, ranges)
    near, far = np.hstack([_find_range_jumps(rows), _find_range_jumps(columns)])
    # Flat ground at a grazing angle also jumps in range, but at a constant height.
    relative_jump = ranges[far] / ranges[near] - 1
    is_raised = np.abs(beams[2, far] - beams[2, near]) > -_MIN_DROP_FRACTION * beams[2, near] * relative_jump
    last, previous = _find_surface_ends(rows)
    borders_sky = elevation[last] > _MIN_END_ELEVATION_RAD
    # A surface end has no background return, so it uses the previous return and a negated step.
    pairs = np.hstack([[near[is_raised], far[is_raised]], [last[borders_sky], previous[borders_sky]]])
    signs = np.repeat([1, -1], [is_raised.sum(), borders_sky.sum()])
    near, far, signs = (array[:: 1 + len(array) // _MAX_EDGES] for array in (*pairs, signs))
    is_vertical = np.abs(azimuth[near] - azimuth[far]) > np.abs(elevation[near] - elevation[far])
    weights = _compute_weights(azimuth[near], elevation[near], is_vertical)

    step = signs * (beams[:, far] * (ranges[near] / ranges[far]) - beams[:, near])
    directions = step / np.maximum(np.linalg.norm(step, axis=0), 1e-9)
    shifts = step / 2 - _BEAM_RADIUS_RAD * ranges[near] * directions
    edge_points = np.ascontiguousarray((beams[:, near] + shifts + origin[:, None]).T, np.float32)
    times_s = np.broadcast_to(scan.time_s, len(points))[indices[near]]
    deskewed = deskew_points(replace(scan, points=edge_points, time_s=times_s), camera)
    normals = rotation @ directions
    is_finite = np.isfinite(deskewed).all(axis=1)
    arrays = (array[..., is_finite] for array in (deskewed.T, normals, weights))
    return DepthEdges(*(np.ascontiguousarray(array, np.float32) for array in arrays))


def _compute_weights(azimuth: np.ndarray, elevation: np.ndarray, is_vertical: np.ndarray) -> np.ndarray:
    """Weight edges inversely to their angular density, so that one long roof or rail does not dominate."""
    cells = (azimuth // _DENSITY_CELL_RAD * 256 + elevation // _DENSITY_CELL_RAD) * 2 + is_vertical
    _, cell_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
    return np.where(is_vertical, 1, 0.7) / np.sqrt(counts[cell_indices])


def _find_points_near_view(points: np.ndarray, scan: Scan, camera: Camera) -> np.ndarray:
    """Return the indices of the (N, 3) `points` in a cone that exceeds the field of view by 0.1 rad."""
    max_x_slope = max(camera.cx, camera.width - camera.cx) / camera.fx
    max_y_slope = max(camera.cy, camera.height - camera.cy) / camera.fy
    half_angle = min(np.arctan(np.hypot(max_x_slope, max_y_slope)) + 0.1, 1.4)
    z_row = scan.camera_from_lidar[2].astype(np.float32)
    depth_m = points @ z_row[:3] + z_row[3]
    in_front = np.flatnonzero(depth_m > 0)
    center = rigid.invert(scan.camera_from_lidar)[:3, 3].astype(np.float32)
    squared_ranges = sum((points[:, axis][in_front] - center[axis]) ** 2 for axis in range(3))
    return in_front[depth_m[in_front] ** 2 > np.float32(np.cos(half_angle) ** 2) * squared_ranges]


class _Strips(NamedTuple):
    """Returns sorted by angular strip, then by the angle along the strip."""

    order: np.ndarray
    positions: np.ndarray
    """The strip index times 2**20, plus the angle along the strip times 2**16, as integers."""
    ranges: np.ndarray
    gaps: np.ndarray
    """The angle from each return to the next."""
    steps: np.ndarray
    """The difference in log range from each return to the next."""


def _sort_into_strips(along_rad: np.ndarray, across_rad: np.ndarray, ranges: np.ndarray) -> _Strips:
    # Sorting integer keys that embed the index is faster than argsort.
    strip_indices = np.rint(across_rad * np.float32(1 / _STRIP_WIDTH_RAD)).astype(np.int64)
    positions = (strip_indices << 20) + (along_rad * np.float32(1 << 16)).astype(np.int64)
    keys = np.sort((positions << 20) + np.arange(len(ranges)))
    order, positions = keys & ((1 << 20) - 1), keys >> 20
    ranges = ranges[order]
    return _Strips(order, positions, ranges, np.diff(positions) * np.float32(2**-16), np.diff(np.log(ranges)))


def _find_surface_ends(strips: _Strips) -> np.ndarray:
    """Return (2, n) indices: the last return of each surface before a gap, and its surface neighbor."""
    is_smooth = (strips.gaps < 2 * _STRIP_WIDTH_RAD) & (np.abs(strips.steps) < 0.02)
    gap_indices = 3 + np.flatnonzero(strips.gaps[3:-3] > _MIN_END_GAP_RAD)
    ends = []
    for last, direction, first in ((gap_indices, 1, gap_indices - 3), (gap_indices + 1, -1, gap_indices + 1)):
        last = last[is_smooth[first] & is_smooth[first + 1] & is_smooth[first + 2]]
        # A scan line that continues in an adjacent strip has not ended.
        window = np.sort(direction * np.array([_STRIP_WIDTH_RAD, _MIN_END_GAP_RAD]) * 2**16).astype(np.int64)
        for strip_offset in (-1, 1):
            bounds = strips.positions[last] + (strip_offset << 20) + window[:, None]
            start, end = np.searchsorted(strips.positions, bounds)
            last = last[start == end]
        ends.append([last, last - direction])
    return strips.order[np.hstack(ends)]


def _find_range_jumps(strips: _Strips) -> np.ndarray:
    """Return (2, n) indices: the nearer and the farther return of each isolated range jump in a strip."""
    order, _, ranges, gaps, steps = strips
    sizes = np.abs(steps)
    jumps = 1 + np.flatnonzero((sizes > _MIN_LOG_JUMP)[1:-1] & (gaps < _MAX_EDGE_GAP_RAD)[1:-1])
    # Grazing ground gives a run of similar steps, and foliage a run of random ones. An edge is one step.
    is_rising = steps[jumps] > 0
    near_side, far_side = np.where(is_rising, jumps - 1, jumps + 1), np.where(is_rising, jumps + 1, jumps - 1)
    is_edge = (sizes[near_side] < np.minimum(sizes[jumps] / 4, 0.05)) & (sizes[far_side] < sizes[jumps] / 2)
    is_edge &= (gaps[near_side] < _MAX_SURFACE_GAP_RAD) & (np.abs(np.diff(ranges)[jumps]) > _MIN_JUMP_M)
    rough_counts = np.cumsum(sizes > 0.03)
    before, after = rough_counts.take([jumps - _ROUGHNESS_RADIUS - 1, jumps + _ROUGHNESS_RADIUS], mode="clip")
    is_edge &= after - before <= _MAX_ROUGH_STEPS
    return order[np.stack([jumps + ~is_rising, jumps + is_rising])[:, is_edge]]
