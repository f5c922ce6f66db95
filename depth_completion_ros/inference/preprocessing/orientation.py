"""Estimates the rotation to the canonical orientation of the training data: upright, horizontal rings."""

import math

import numpy as np

from depth_completion_ros.geometry.returns import Returns

GRID_SIZE = 12
"""Cells per side of the grid on which the depth gradient is measured."""
MIN_GROUND_SCORE = 0.35
"""A ground score above this, of at most 1, overrides the assumed orientation."""


def estimate_quarter_turns(returns: Returns, lidar_up: np.ndarray | None, previous: int | None) -> int:
    """Return the `np.rot90` count that makes the image upright.

    `lidar_up` (3,), the LiDAR's z axis in the camera frame, gives the direction of the rings. Its sign is
    ambiguous, since LiDARs are often mounted inverted, so the ground decides: its depth decreases toward the
    bottom of an upright image. `previous` is this camera's last result, and applies in unclear cases.
    """
    down, right = _compute_ground_scores(returns)
    scores = (down, -right, -down, right)
    if lidar_up is not None and math.hypot(lidar_up[0], lidar_up[1]) > 0.3:
        x, y = lidar_up[:2]
        # If the axis points down the image, one sensor is inverted, and even a weak score identifies which.
        assumed = (1 if x > 0 else 3) if abs(x) > abs(y) else 2 if y > 0 > down else 0
        turns = previous if previous is not None and previous % 2 == assumed % 2 else assumed
    else:
        turns = previous or 0
        perpendicular = max((turns + 1) % 4, (turns + 3) % 4, key=scores.__getitem__)
        is_dominant = scores[perpendicular] > max(MIN_GROUND_SCORE, 2 * abs(scores[turns]))
        # A side wall has the same gradient as the ground, so the ring direction must agree.
        if is_dominant and _has_horizontal_rings(returns.rotate(perpendicular)):
            turns = perpendicular
    return (turns + 2) % 4 if scores[turns] < -MIN_GROUND_SCORE else turns


def _compute_ground_scores(returns: Returns) -> tuple[float, float]:
    """Return how consistently depth decreases downward and rightward, each from -1 to 1."""
    step = 1 + len(returns.rows) // 4000
    row, column = (
        (x - x.min()) * GRID_SIZE // (np.ptp(x) + 1) for x in (returns.rows[::step], returns.columns[::step])
    )
    cell = row * GRID_SIZE + column
    sums = np.bincount(cell, np.log(returns.depth_m[::step]), GRID_SIZE**2)
    with np.errstate(invalid="ignore"):
        log_depth = (sums / np.bincount(cell, minlength=GRID_SIZE**2)).reshape(GRID_SIZE, GRID_SIZE)
    slopes = [(np.diff(log_depth, axis=axis) / -0.05).clip(-1, 1) for axis in (0, 1)]
    # A prior of GRID_SIZE zero slopes shrinks the mean when few cells are occupied.
    down, right = (float(np.nansum(slope) / (np.isfinite(slope).sum() + GRID_SIZE)) for slope in slopes)
    return down, right


def _has_horizontal_rings(returns: Returns) -> bool:
    """Return whether the returns occupy fewer wide cells than tall cells of the same area."""
    long_side, short_side = math.ceil(3 * returns.spacing), math.ceil(returns.spacing / 2)
    wide_count, tall_count = (
        len(np.unique(returns.rows // height * returns.size[1] + returns.columns // width))
        for height, width in ((short_side, long_side), (long_side, short_side))
    )
    return wide_count < 0.85 * tall_count
