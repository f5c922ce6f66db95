"""Per-pixel bounds on the visible depth, derived from one scan."""

from typing import NamedTuple

import cv2
import numpy as np

from depth_completion_ros.geometry.camera import Camera

# Many LiDARs have denser scan lines near the horizon, so the spacing is measured per elevation band.
_BAND_RAD = np.radians(1.0)
_MIN_RETURNS_PER_BAND = 30
_MAX_SPACING_RAD = np.radians(4.0)


class DepthBounds(NamedTuple):
    """The depth range of each pixel's nearest return and its Voronoi neighbors. All fields are (H, W).

    Space nearer than `near_m` is free, and space beyond `far_m` is occluded.
    """

    near_m: np.ndarray
    far_m: np.ndarray
    is_scanned: np.ndarray
    """Whether a return is within `spacing_px`. False in the sky and outside the LiDAR's field of view."""
    spacing_px: np.ndarray
    """The approximate local spacing of the scan lines."""


def compute_depth_bounds(sparse_m: np.ndarray, camera: Camera, lidar_up: np.ndarray) -> DepthBounds:
    """Compute the bounds of `sparse_m`, (H, W) with 0 for no return. `lidar_up` (3,) is as in `Frame`."""
    has_return = sparse_m > 0
    if not has_return.any():
        return DepthBounds(sparse_m, sparse_m, has_return, sparse_m)
    distance_px, labels = cv2.distanceTransformWithLabels(
        (~has_return).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    cells = np.asarray(labels, np.intp) - 1  # OpenCV numbers the returns from 1, in row-major order.
    depth_m = sparse_m[has_return]
    spacing_px = _estimate_line_spacing(has_return, cells, distance_px, camera, lidar_up)[cells]
    is_scanned = distance_px <= spacing_px

    near_m, far_m = depth_m.copy(), depth_m.copy()
    for grid, mask in ((cells, is_scanned), (cells.T, is_scanned.T)):
        is_border = (grid[1:] != grid[:-1]) & mask[1:]
        sides = grid[1:][is_border], grid[:-1][is_border]
        for cell, adjacent_cell in (sides, sides[::-1]):
            np.minimum.at(near_m, cell, depth_m[adjacent_cell])
            np.maximum.at(far_m, cell, depth_m[adjacent_cell])
    return DepthBounds(near_m[cells], far_m[cells], is_scanned, spacing_px)


def _estimate_line_spacing(
    has_return: np.ndarray, cells: np.ndarray, distance_px: np.ndarray, camera: Camera, lidar_up: np.ndarray
) -> np.ndarray:
    """Return (N,) pixels per return: twice the median extent of the Voronoi cells at its elevation."""
    x, y = camera.compute_ray_slopes()
    pixel_sines = (lidar_up[0] * x + lidar_up[1] * y + lidar_up[2]) / np.sqrt(x**2 + y**2 + 1)
    return_sines = pixel_sines[has_return]
    extents = np.zeros((len(return_sines), 2), np.float32)  # Below and above each return.
    is_above = pixel_sines > return_sines[cells]
    np.maximum.at(extents.ravel(), (2 * cells + is_above).ravel(), distance_px.ravel())

    median_extents = np.full(len(return_sines), np.median(extents.max(axis=1)), np.float32)
    bands = np.floor(np.arcsin(return_sines.clip(-1, 1)) / _BAND_RAD)
    for band in np.unique(bands):
        if np.count_nonzero(in_band := bands == band) >= _MIN_RETURNS_PER_BAND:
            # The cells of the outermost scan lines are unbounded on one side, so the smaller extent is used.
            band_extent = min(np.median(extents[in_band].min(axis=1)), camera.fy * _MAX_SPACING_RAD / 2)
            median_extents[in_band] = np.maximum(median_extents[in_band], band_extent)
    return 1 + 2 * median_extents
