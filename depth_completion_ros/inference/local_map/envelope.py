"""The newest scan's envelope in the cell grid, and the depth limit that it implies outside it."""

# mypy: allow-untyped-defs

import math
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from depth_completion_ros.inference.local_map.grid import CellGrid
from depth_completion_ros.utils.jit import jit_compile

MAX_GAP_RAD = math.radians(35)
"""The widest object without returns that is detected at the envelope's lower boundary."""
MIN_GAP_DEPTH_RAD = math.radians(2)
"""A shallower indentation of the boundary is the curvature of a ring, or parallax."""
MAX_BEAM_OFFSET_M = 0.25
"""The distance from the origin of a scan to that of its beams."""
MAX_BASELINE_M = 2.0
"""A more distant origin is that of a fixed frame, and not the position of the LiDAR."""
BOUNDARY_ROWS = 3
"""The rows of cells inside the boundary whose returns limit the depth outside it."""
OCCLUDER_MARGIN_M = 0.4
"""An object may be this much wider on each side outside the scan, like a person in mid-stride."""
MAX_DEPTH_RATIO = 1.1
"""The farthest map depth divided by the depth at the boundary."""


class ScanEnvelope(NamedTuple):
    """The cells from the highest to the lowest beam in each column of the grid."""

    top: np.ndarray
    """(columns,) int64: the first row."""
    bottom: np.ndarray
    """(columns,) int64: the last row."""
    min_inverse_depth: np.ndarray
    """(rows, columns) float32 in 1/m: the limit for map depth. Infinite where the map must not be used."""


def compute_envelope(inverse_depth: np.ndarray, grid: CellGrid, baseline_m: float) -> ScanEnvelope:
    """Compute the envelope of `inverse_depth` in `grid`: returns in 1/m, at least one, and 0 for none.

    `baseline_m` is the greatest distance from the camera to a LiDAR.

    An object that crosses the boundary continues outside the scan, where it hides all that is farther. So
    the depth at the boundary limits the map's depth in that column, whatever the colors are.
    """
    # With a long focal length or a sparse scan, whole columns fall between the returns.
    is_occupied = (inverse_depth > 0).view(np.uint8)
    area = math.prod(cv2.boundingRect(is_occupied)[2:])
    width = 2 * math.ceil(math.sqrt(area / np.count_nonzero(is_occupied))) + 1
    inverse_depth = cv2.dilate(inverse_depth, np.ones((1, width), np.uint8))

    row_count = len(inverse_depth)
    heights, upper_limit = _find_boundary(cv2.flip(inverse_depth, 0), grid)
    last_rows, lower_limit = _find_boundary(inverse_depth, grid)
    top = _extend_into_sky(row_count - 1 - heights, inverse_depth, grid, baseline_m)
    bottom = _bridge_gaps(last_rows, grid)
    # A gap is an object without returns, at an unknown depth.
    lower_limit[ndimage.maximum_filter1d(bottom > last_rows, 4 * width + 1)] = np.inf
    rows = np.arange(row_count)[:, None]
    limit = np.where(rows < top, upper_limit, np.where(rows > bottom, lower_limit, np.float32(np.inf)))
    return ScanEnvelope(top, bottom, limit)


def _find_boundary(inverse_depth: np.ndarray, grid: CellGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's last row with a return, or -1, and the minimum inverse depth past it in 1/m."""
    last_rows, nearest = np.full(grid.shape[1], -1), np.zeros(grid.shape[1], np.float32)
    _find_last_returns(inverse_depth, OCCLUDER_MARGIN_M * grid.cells_per_radian, last_rows, nearest)
    return last_rows, np.where(last_rows >= 0, nearest / np.float32(MAX_DEPTH_RATIO), np.float32(np.inf))


def _extend_into_sky(
    first_rows: np.ndarray, inverse_depth: np.ndarray, grid: CellGrid, baseline_m: float
) -> np.ndarray:
    """Raise the (columns,) `first_rows` to the highest return's elevation: beams there hit the sky."""
    elevations = grid.compute_elevations()
    columns = np.flatnonzero(first_rows < grid.shape[0])
    cells = first_rows[columns], columns
    # Parallax may show a near return above its beam's elevation.
    parallax_m = min(baseline_m, MAX_BASELINE_M) + MAX_BEAM_OFFSET_M
    max_elevation = np.max(elevations[cells] - parallax_m * inverse_depth[cells])
    is_reached = elevations <= max_elevation
    return np.minimum(first_rows, np.where(is_reached[-1], is_reached.argmax(0), first_rows))


def _bridge_gaps(last_rows: np.ndarray, grid: CellGrid) -> np.ndarray:
    """Return the (columns,) `last_rows`, lowered where they are far above those on both sides."""
    width = min(round(MAX_GAP_RAD * grid.cells_per_radian), len(last_rows)) | 1
    padding = np.full(width, int(np.median(last_rows[last_rows >= 0])))
    closed = ndimage.grey_closing(np.concatenate([padding, last_rows, padding]), width)[width:-width]
    return np.maximum(last_rows, closed - round(MIN_GAP_DEPTH_RAD * grid.cells_per_radian))


@jit_compile
def _find_last_returns(inverse_depth, margin, last_rows, nearest):
    """Fill in each column's last row with a return, and the maximum inverse depth at the boundary near it.

    A return extends sideways by `margin` times its inverse depth, in cells.
    """
    row_count, column_count = inverse_depth.shape
    for column in range(column_count):
        row = row_count - 1
        while row >= 0 and inverse_depth[row, column] == 0:
            row -= 1
        if row >= 0:
            last_rows[column] = row
            value = inverse_depth[max(row + 1 - BOUNDARY_ROWS, 0) : row + 1, column].max()
            radius = int(margin * value)
            for other in range(max(column - radius, 0), min(column + radius + 1, column_count)):
                nearest[other] = max(nearest[other], value)
