"""Creates surfels from the returns and the certain estimates inside a frame's scan."""

# mypy: allow-untyped-defs

import cv2
import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.frame import EGO_MASK_RADIUS_M, EGO_MASK_VOXEL_M, Scan
from depth_completion_ros.inference.local_map.observation import MAX_SLOPE, Observation
from depth_completion_ros.inference.local_map.surfels import (
    ANCHOR,
    CAMERA_INDEX,
    CENTER,
    COLOR,
    COLUMN_AXIS,
    FIELD_COUNT,
    ROW_AXIS,
)
from depth_completion_ros.utils.jit import jit_compile, jit_inline

MAX_SURFEL_DEPTH_M = 80.0
EGO_MARGIN_CELLS = 3
"""The estimates between and beside the returns on the vehicle are not in its ego mask."""
EDGE_LENGTH_CELLS = 0.5
"""A surfel at a depth edge is this short across it, since the object may fill only a part of the cell."""


def create_surfels(
    observation: Observation, camera_index: int, log_gain: np.ndarray, scans: tuple[Scan, ...]
) -> np.ndarray:
    """Return a surfel for each cell of `observation` with a depth, except on the ego masks of `scans`.

    `camera_index` is stored with the colors, and `log_gain` (3,) is subtracted from them.
    """
    top, bottom, _ = observation.envelope
    unprojection = np.linalg.inv(observation.grid.projection).astype(np.float32)
    inverse_depth = observation.inverse_depth
    for scan in scans:
        inverse_depth = _remove_ego_cells(inverse_depth, unprojection, scan)
    surfels = np.zeros((np.count_nonzero(inverse_depth), FIELD_COUNT), np.float32)
    surfels[:, CAMERA_INDEX] = camera_index
    count = _create_kernel(inverse_depth, observation.colors, log_gain, top, bottom, unprojection, surfels)
    return surfels[:count]


def _remove_ego_cells(inverse_depth: np.ndarray, unprojection: np.ndarray, scan: Scan) -> np.ndarray:
    """Return `inverse_depth` (rows, columns) with 0 around the cells that are in the ego mask of `scan`."""
    if scan.ego_mask is None:
        return inverse_depth
    rows, columns = np.nonzero(inverse_depth * (scan.camera_from_lidar[2, 3] + 2 * EGO_MASK_RADIUS_M) > 1)
    points = unprojection @ [columns, rows, np.ones_like(rows)] / inverse_depth[rows, columns]
    points = rigid.transform_points(rigid.invert(scan.camera_from_lidar), points.T)
    voxels = np.floor((points + EGO_MASK_RADIUS_M) / EGO_MASK_VOXEL_M).astype(np.intp)
    is_near = ((voxels >= 0) & (voxels < len(scan.ego_mask))).all(1)
    is_ego = np.zeros(inverse_depth.shape, np.uint8)
    is_ego[rows[is_near], columns[is_near]] = scan.ego_mask[tuple(voxels[is_near].T)]
    return inverse_depth * (cv2.dilate(is_ego, np.ones((2 * EGO_MARGIN_CELLS + 1,) * 2, np.uint8)) == 0)


@jit_inline
def _fit_axis(before, center, after):
    """Return a surfel's length in cells and its relative slope, from three adjacent inverse depths."""
    has_before = abs(before - center) < MAX_SLOPE * center
    has_after = abs(after - center) < MAX_SLOPE * center
    if has_before and has_after:
        return 1.0, 0.5 * (after - before) / center
    difference = center - before if has_before else after - center if has_after else 0.0
    is_edge = (before > 0 and not has_before) or (after > 0 and not has_after)
    return EDGE_LENGTH_CELLS if is_edge else 1.0, difference / center


@jit_inline
def _find_run_ends(inverse_depth, column, first_row, stop_row, step, end_rows):
    """Write to `end_rows`, for each cell of `column`, the earliest visited row of its run of equal depth."""
    end_row = first_row
    for row in range(first_row, stop_row, step):
        value = inverse_depth[row, column]
        if value > 0 and abs(inverse_depth[end_row, column] - value) > MAX_SLOPE * value:
            end_row = row
        end_rows[row] = end_row


@jit_compile
def _create_kernel(inverse_depth, colors, log_gain, top, bottom, unprojection, surfels):
    row_count, column_count = inverse_depth.shape
    count = 0
    highest_rows, lowest_rows = np.empty(row_count, np.intp), np.empty(row_count, np.intp)
    for column in range(column_count):
        _find_run_ends(inverse_depth, column, 0, row_count, 1, highest_rows)
        _find_run_ends(inverse_depth, column, row_count - 1, -1, -1, lowest_rows)
        for row in range(max(top[column], 0), min(bottom[column] + 1, row_count)):
            center = inverse_depth[row, column]
            if center * MAX_SURFEL_DEPTH_M < 1:
                continue
            is_upper_half = 2 * row < top[column] + bottom[column]
            anchor_row = lowest_rows[row] if is_upper_half else highest_rows[row]
            if is_upper_half and anchor_row == row:
                continue  # Without an anchor, later scans cannot show that the object has left.
            depth_m = np.float32(1) / center
            left = inverse_depth[row, column - 1] if column else np.float32(0)
            right = inverse_depth[row, column + 1] if column + 1 < column_count else np.float32(0)
            above = inverse_depth[row - 1, column] if row else np.float32(0)
            below = inverse_depth[row + 1, column] if row + 1 < row_count else np.float32(0)
            width, column_slope = _fit_axis(left, center, right)
            height, row_slope = _fit_axis(above, center, below)
            anchor_depth_m = np.float32(1) / inverse_depth[anchor_row, column]
            for axis in range(3):
                per_column, per_row = unprojection[axis, 0], unprojection[axis, 1]
                first_ray = per_column * np.float32(column) + unprojection[axis, 2]
                ray = first_ray + per_row * np.float32(row)
                surfels[count, CENTER + axis] = ray * depth_m
                surfels[count, ANCHOR + axis] = (first_ray + per_row * anchor_row) * anchor_depth_m
                surfels[count, COLUMN_AXIS + axis] = (per_column - ray * column_slope) * depth_m * width
                surfels[count, ROW_AXIS + axis] = (per_row - ray * row_slope) * depth_m * height
                surfels[count, COLOR + axis] = colors[row, column, axis] - log_gain[axis]
            count += 1
    return count
