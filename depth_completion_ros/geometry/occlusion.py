"""Detection of occluded points: returns that are visible to the LiDAR, but not to the camera.

In the image, the beam to a point is displaced toward the LiDAR by its parallax per unit of inverse depth. A
point is occluded if a nearer surface lies on both sides of it across the scan lines, and its beam is
displaced beyond that surface at the surface's depth. No plane is nearer on both sides, so ground and walls at
grazing angles are kept at any line spacing. The displacement distinguishes an occluded point from one that is
visible to both sensors through a gap.

The search uses an angular grid of fixed size whose rows follow the scan lines, so its cost is independent of
the image size.
"""

# mypy: allow-untyped-defs

import math

import cv2
import numpy as np

from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.utils.jit import jit_compile

GRID_COLUMNS, GRID_ROWS = 768, 288
COLUMN_RAD, ROW_RAD = math.radians(0.125), math.radians(0.25)
SEARCH_RADIUS = 16  # In rows: 4 degrees, the largest line spacing of an 8-line LiDAR.
MAX_LINE_GAP = 8  # In columns. Closer returns of one scan line are merged into a surface.
MIN_OCCLUDER_RATIO = 1.1  # The occluder's inverse depth divided by the point's.
MIN_DISPARITY = 1.0  # In columns.


def compute_grid_projection(camera: Camera, lidar_up: np.ndarray) -> np.ndarray:
    """Return the (2, 3) map from (x/z, y/z, 1) to (column, row). `lidar_up` (3,) is in the camera's frame."""
    length = math.hypot(lidar_up[0], lidar_up[1])
    sine, cosine = (lidar_up[0] / length, -lidar_up[1] / length) if length > 0.3 else (0.0, 1.0)
    rotation = np.array([[cosine, sine], [-sine, cosine]])
    focal, size = np.array([camera.fx, camera.fy]), np.array([camera.width, camera.height])
    center = ((size - 1) / 2 - [camera.cx, camera.cy]) / focal
    extent = np.abs(rotation) @ (size / focal)
    cell_size = np.maximum(extent / [GRID_COLUMNS - 2, GRID_ROWS - 2], [COLUMN_RAD, ROW_RAD])
    linear = rotation / cell_size[:, None]
    return np.column_stack([linear, [GRID_COLUMNS / 2, GRID_ROWS / 2] - linear @ center])


def find_occluded_points(points: np.ndarray, origins: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return an (N,) occlusion mask of `points` (3, N), whose beams start at `origins` (3, N).

    Both are in m in the camera's frame. `grid` is from `compute_grid_projection`, and covers all the points.
    """
    x, y, z = points
    inverse_z = 1 / z
    is_occluded = np.zeros(len(z), bool)
    if not len(z):
        return is_occluded
    columns, rows = (
        ((x_factor * x + y_factor * y) * inverse_z + offset).astype(np.int32).clip(0, count - 1)
        for (x_factor, y_factor, offset), count in zip(grid, (GRID_COLUMNS, GRID_ROWS), strict=True)
    )
    # Only the part of the grid that contains points is allocated, with padding for the filters.
    columns, rows = columns - (columns.min() - MAX_LINE_GAP), rows - (rows.min() - SEARCH_RADIUS)
    max_inverse_z = np.zeros((rows.max() + SEARCH_RADIUS + 1, columns.max() + MAX_LINE_GAP + 1), np.float32)
    np.maximum.at(max_inverse_z.reshape(-1), rows * max_inverse_z.shape[1] + columns, inverse_z)
    surface = _close_scan_lines(max_inverse_z)
    # Row r is the maximum over the SEARCH_RADIUS - 1 rows of `surface` that start at r.
    window_max = cv2.dilate(surface, np.ones((SEARCH_RADIUS - 1, 1), np.uint8), anchor=(0, 0))
    _mark_occluded(points.copy(), origins.copy(), grid, rows, columns, surface, window_max, is_occluded)
    return is_occluded


def _close_scan_lines(max_inverse_z: np.ndarray) -> np.ndarray:
    """Apply a morphological closing along each scan line.

    A line may cross between rows, so row r of the result combines rows r - 1 and r.
    """
    dilated = cv2.dilate(max_inverse_z, np.ones((2, MAX_LINE_GAP), np.uint8), anchor=(MAX_LINE_GAP - 1, 1))
    return cv2.erode(dilated, np.ones((1, MAX_LINE_GAP), np.uint8), anchor=(0, 0))


@jit_compile
def _mark_occluded(points, origins, grid, rows, columns, surface, window_max, is_occluded):
    for i in range(len(is_occluded)):
        row, column, z = rows[i], columns[i], points[2, i]
        inverse_z = np.float32(1) / z
        above = window_max[row + 1 - SEARCH_RADIUS, column] - inverse_z
        below = window_max[row + 2, column] - inverse_z
        same_row = min(surface[row, column], surface[row + 1, column]) - inverse_z
        # A nearer return in the same row counts as a step, but not as the start of a slope.
        min_step = max(min(above, below), same_row if 2 * same_row > max(above, below) else 0)
        if min_step <= (MIN_OCCLUDER_RATIO - 1) * inverse_z:
            continue
        scale = z / max(z - origins[2, i], 0.1)
        parallax_x = (origins[0, i] - points[0, i] * inverse_z * origins[2, i]) * scale
        parallax_y = (origins[1, i] - points[1, i] * inverse_z * origins[2, i]) * scale
        column_parallax = grid[0, 0] * parallax_x + grid[0, 1] * parallax_y
        row_parallax = grid[1, 0] * parallax_x + grid[1, 1] * parallax_y
        occluder = 0.0
        for row_offset in range(-SEARCH_RADIUS, SEARCH_RADIUS):
            distance = row_offset + (row_offset < 0)
            difference = surface[row + 1 + row_offset, column] - inverse_z
            is_crossed = distance * (difference * row_parallax - distance) >= 0
            # Both sides must be near the occluder's depth, so that a rail above the ground is not a wall.
            if is_crossed and difference <= 3 * min_step:
                occluder = max(occluder, difference)
        disparity = occluder * math.sqrt(column_parallax**2 + (row_parallax * (ROW_RAD / COLUMN_RAD)) ** 2)
        is_occluded[i] = occluder > (MIN_OCCLUDER_RATIO - 1) * inverse_z and disparity > MIN_DISPARITY
