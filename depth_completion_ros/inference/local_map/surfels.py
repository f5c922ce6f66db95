"""Surfels, the colored surface patches of the local map: their layout, motion, removal and rasterization.

A set of surfels is an (N, FIELD_COUNT) float32 array, oldest first, in a camera's frame.
"""

# mypy: allow-untyped-defs

import numpy as np

from depth_completion_ros.geometry.camera import MIN_DEPTH_M
from depth_completion_ros.inference.local_map.observation import MAX_SLOPE, Observation
from depth_completion_ros.utils.jit import jit_compile, jit_inline

# The index of each field's first column. Vectors have three columns, in m.
CENTER = 0
ANCHOR = 3  # the other end of the object in this column, toward the inside of the scan
COLUMN_AXIS = 6  # the two edges of the patch
ROW_AXIS = 9
COLOR = 12  # log intensities, minus the camera's log gain
AGE_S = 15
TRAVEL_M = 16  # the rig's path length since the measurement
UNSEEN_M = 17  # the same, since it was last in view of any camera
CAMERA_INDEX = 18  # of the camera that gave the color
FIELD_COUNT = 19

MAX_AGE_S = 10.0
MAX_TRAVEL_M = 60.0
SAME_SURFACE_TOLERANCE = 0.05
"""The relative depth difference up to which two measurements are of one surface."""
SEE_THROUGH_RATIO = 1.1
"""A scan sees through a point if all its depths around that point are greater by this factor."""
RETAINED_ROWS = 3
"""Surfels this near the envelope's boundary are not replaced, since they take several frames to cross it."""
SURFEL_RADIUS = 0.7
"""In units of a surfel's axes. Above 0.5, neighbors overlap, which closes the cracks between them."""
MAX_RADIUS_CELLS = 12.0
"""A surfel that is magnified beyond this is too coarse to use."""
OCCLUSION_RATIO = 1.1
"""Of two surfels in a cell, the newer one is rendered, unless it is farther by this factor."""


def move_surfels(surfels: np.ndarray, transform: np.ndarray, elapsed_s: float, travel_m: float) -> np.ndarray:
    """Apply the (4, 4) `transform`, add `elapsed_s` and `travel_m`, and return the unexpired `surfels`.

    The result is a view of `surfels`, which is overwritten.
    """
    return surfels[: _move_kernel(surfels, transform.astype(np.float32), elapsed_s, travel_m)]


def compare_surfels(surfels: np.ndarray, observation: Observation) -> tuple[float, np.ndarray, np.ndarray]:
    """Compare a sample of `surfels` with the depth of `observation`.

    Returns the fraction that agrees among the nearer half of those that have a depth to compare with (1 if
    there are few). Of all that agree, returns the (n, 3) observed minus stored color and (n,) camera index.
    """
    sample = surfels[:: 1 + len(surfels) // 3000]
    sample = sample[sample[:, CENTER + 2] > MIN_DEPTH_M]
    u, v, depth_m = observation.grid.projection @ sample[:, CENTER : CENTER + 3].T
    rows, columns = np.rint(v / depth_m).astype(np.intp), np.rint(u / depth_m).astype(np.intp)
    row_count, column_count = observation.grid.shape
    indices = np.flatnonzero((rows >= 0) & (rows < row_count) & (columns >= 0) & (columns < column_count))
    ratios = observation.inverse_depth[rows[indices], columns[indices]] * depth_m[indices]
    indices, is_agreeing = indices[ratios > 0], np.abs(ratios[ratios > 0] - 1) < SAME_SURFACE_TOLERANCE
    agreeing = indices[is_agreeing]
    differences = observation.colors[rows[agreeing], columns[agreeing]] - sample[agreeing, COLOR : COLOR + 3]
    # Far points agree even with a wrong pose.
    nearer_half = np.argsort(depth_m[indices])[: len(indices) // 2]
    agreement = float(is_agreeing[nearer_half].mean()) if len(nearer_half) >= 50 else 1.0
    return agreement, differences, sample[agreeing, CAMERA_INDEX].astype(np.intp)


def prune_surfels(
    surfels: np.ndarray, observation: Observation, remove_rescanned: bool, max_unseen_m: float
) -> np.ndarray:
    """Return `surfels` without those whose center or anchor the scan of `observation` sees through.

    Also removes those that have been out of view for `max_unseen_m` of travel, and with `remove_rescanned`
    all that are well inside the envelope. The result is a view of `surfels`, which is overwritten.
    """
    top, bottom, _ = observation.envelope
    projection = observation.grid.projection.astype(np.float32)
    count = _prune_kernel(
        surfels, projection, top, bottom, observation.max_inverse_depth, remove_rescanned, max_unseen_m
    )
    return surfels[:count]


def rasterize_surfels(
    surfels: np.ndarray, observation: Observation, log_gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the `surfels` outside the scan of `observation` into its grid.

    `log_gains` (cameras, 3) is added to the colors, by camera index.
    Returns (rows, columns) inverse depth in 1/m and (rows, columns, 3) colors. A cell without a surfel has
    inverse depth 0 and the observed color.
    """
    top, bottom, _ = observation.envelope
    inverse_depth, colors = np.zeros_like(observation.inverse_depth), observation.colors.copy()
    projection = observation.grid.projection.astype(np.float32)
    _rasterize_kernel(surfels, projection, top, bottom, log_gains, inverse_depth, colors)
    return inverse_depth, colors


@jit_inline
def _multiply_field(matrix, surfels, index, field):
    """Return the upper left (3, 3) of `matrix` times the vector `field` of one surfel."""
    x, y, z = surfels[index, field], surfels[index, field + 1], surfels[index, field + 2]
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z,
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z,
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z,
    )


@jit_compile
def _move_kernel(surfels, transform, elapsed_s, travel_m):
    count = 0
    for i in range(len(surfels)):
        age_s, total_travel_m = surfels[i, AGE_S] + elapsed_s, surfels[i, TRAVEL_M] + travel_m
        if age_s > MAX_AGE_S or total_travel_m > MAX_TRAVEL_M:
            continue
        for field in (CENTER, ANCHOR):
            x, y, z = _multiply_field(transform, surfels, i, field)
            surfels[count, field] = x + transform[0, 3]
            surfels[count, field + 1] = y + transform[1, 3]
            surfels[count, field + 2] = z + transform[2, 3]
        for field in (COLUMN_AXIS, ROW_AXIS):
            x, y, z = _multiply_field(transform, surfels, i, field)
            surfels[count, field], surfels[count, field + 1], surfels[count, field + 2] = x, y, z
        for field in (COLOR, COLOR + 1, COLOR + 2, CAMERA_INDEX):
            surfels[count, field] = surfels[i, field]
        surfels[count, AGE_S], surfels[count, TRAVEL_M] = age_s, total_travel_m
        surfels[count, UNSEEN_M] = surfels[i, UNSEEN_M] + travel_m
        count += 1
    return count


@jit_inline
def _get_cell(u, v, depth_m, shape):
    """Return the row and column of the homogeneous (`u`, `v`, `depth_m`), or -1, -1 outside the grid."""
    u, v = u + np.float32(0.5) * depth_m, v + np.float32(0.5) * depth_m
    if not (0 <= u < shape[1] * depth_m and 0 <= v < shape[0] * depth_m):
        return -1, -1
    return min(int(v / depth_m), shape[0] - 1), min(int(u / depth_m), shape[1] - 1)


@jit_inline
def _is_seen_through(row, column, depth_m, top, bottom, max_inverse_depth):
    is_scanned = row >= 0 and top[column] <= row <= bottom[column]
    return is_scanned and max_inverse_depth[row, column] * depth_m * SEE_THROUGH_RATIO < 1


@jit_compile
def _prune_kernel(surfels, projection, top, bottom, max_inverse_depth, remove_rescanned, max_unseen_m):
    count = 0
    for i in range(len(surfels)):
        u, v, depth_m = _multiply_field(projection, surfels, i, CENTER)
        row, column = _get_cell(u, v, depth_m, max_inverse_depth.shape)
        if row < 0:
            if surfels[i, UNSEEN_M] >= max_unseen_m:
                continue
        else:
            is_rescanned = top[column] + RETAINED_ROWS <= row <= bottom[column] - RETAINED_ROWS
            if remove_rescanned and is_rescanned:
                continue
            if _is_seen_through(row, column, depth_m, top, bottom, max_inverse_depth):
                continue
            surfels[i, UNSEEN_M] = 0
            # Test the point between the center and the anchor that is nearest to the scan's middle row.
            anchor_u, anchor_v, anchor_m = _multiply_field(projection, surfels, i, ANCHOR)
            middle = np.float32(0.5) * (top[column] + bottom[column])
            offset, anchor_offset = v - middle * depth_m, anchor_v - middle * anchor_m
            weight = offset / (offset - anchor_offset) if offset * anchor_offset < 0 else 1.0
            depth_m += weight * (anchor_m - depth_m)
            u, v = u + weight * (anchor_u - u), v + weight * (anchor_v - v)
            row, column = _get_cell(u, v, depth_m, max_inverse_depth.shape)
            if _is_seen_through(row, column, depth_m, top, bottom, max_inverse_depth):
                continue
        if count < i:
            for field in range(FIELD_COUNT):
                surfels[count, field] = surfels[i, field]
        count += 1
    return count


@jit_compile
def _rasterize_kernel(surfels, projection, top, bottom, log_gains, inverse_depth, colors):
    """Draw each surfel as a parallelogram, newest first, unless it is inside the envelope."""
    row_count, column_count = inverse_depth.shape
    for i in range(len(surfels) - 1, -1, -1):
        u, v, depth_m = _multiply_field(projection, surfels, i, CENTER)
        if depth_m < MIN_DEPTH_M:
            continue
        center = np.float32(1) / depth_m
        u, v = u * center, v * center
        if not (-2 < u < column_count + 1 and -2 < v < row_count + 1):
            continue
        nearest_column = min(max(int(u + 0.5), 0), column_count - 1)
        if top[nearest_column] < v < bottom[nearest_column]:
            continue
        # The axes in cells, and the relative change of depth along each.
        au, av, az = _multiply_field(projection, surfels, i, COLUMN_AXIS)
        bu, bv, bz = _multiply_field(projection, surfels, i, ROW_AXIS)
        au, av, az = (au - u * az) * center, (av - v * az) * center, az * center
        bu, bv, bz = (bu - u * bz) * center, (bv - v * bz) * center, bz * center
        determinant = au * bv - av * bu
        u_radius, v_radius = SURFEL_RADIUS * (abs(au) + abs(bu)), SURFEL_RADIUS * (abs(av) + abs(bv))
        is_coarse = max(u_radius, v_radius) > MAX_RADIUS_CELLS or max(abs(az), abs(bz)) > 2 * MAX_SLOPE
        if is_coarse or determinant <= 0:  # A negative determinant is the back face.
            continue
        camera_index = int(surfels[i, CAMERA_INDEX])
        limit, scale = SURFEL_RADIUS * determinant, center / determinant
        for row in range(max(int(v - v_radius + 1), 0), min(int(v + v_radius + 1), row_count)):
            for column in range(max(int(u - u_radius + 1), 0), min(int(u + u_radius + 1), column_count)):
                du, dv = np.float32(column) - u, np.float32(row) - v
                a, b = du * bv - dv * bu, dv * au - du * av
                value = center - (a * az + b * bz) * scale
                if max(abs(a), abs(b)) <= limit and value > OCCLUSION_RATIO * inverse_depth[row, column]:
                    inverse_depth[row, column] = value
                    for channel in range(3):
                        colors[row, column, channel] = (
                            surfels[i, COLOR + channel] + log_gains[camera_index, channel]
                        )
