"""Validates a runner against the reference backend on a generated frame."""

from typing import NamedTuple

import numpy as np

from depth_completion_ros.inference.backends.registry import REFERENCE, Size
from depth_completion_ros.inference.estimator import Maps, Model
from depth_completion_ros.inference.postprocessing.thresholds import SUPPORT_RADIUS

DEPTH_TOLERANCE = 0.003
CONFIDENCE_TOLERANCE = 0.01
"""Both bound a mean over the frame, and are several times the error of a bf16 trunk."""


class MapDifference(NamedTuple):
    mean_relative_depth: float
    mean_confidence: float

    @classmethod
    def compute(cls, actual: Maps, expected: Maps) -> "MapDifference":
        return cls(
            float(np.abs(actual[0] / expected[0] - 1).mean()), float(np.abs(actual[1] - expected[1]).mean())
        )


def generate_probe_frame(size: Size) -> tuple[np.ndarray, np.ndarray, float]:
    """Generate a runner's arguments at `size` (height, width): scan lines on posts, a floor and a wall."""
    height, width = size
    row, column = np.ogrid[:height, :width]
    floor_m = np.minimum(40, 2 * height / np.maximum(row - 0.3 * height, 1e-3))
    post_m = np.where(column % 61 < 17, 4 + column // 61 % 5 * 3.0, 40)
    depth_m = np.minimum(floor_m, post_m).astype(np.float32)
    sparse = depth_m * (((row + column // 50) % 5 == 0) & (column % 3 == 0))
    noise = np.random.default_rng(0).integers(0, 40, (height, width, 3), np.uint8)
    return noise + (depth_m * 5).astype(np.uint8)[..., None], sparse, SUPPORT_RADIUS


def compute_reference_maps(model: Model, size: Size) -> Maps:
    """Run the reference backend on the probe frame of `size`."""
    return require_finite(REFERENCE.create_runner(model, size)(*generate_probe_frame(size)))


def require_finite(maps: Maps) -> Maps:
    """Return `maps`, or raise FloatingPointError if a value is not finite or a depth is not positive."""
    depths, confidence = maps
    if not (depths.min() > 0 and np.isfinite(depths.max()) and np.isfinite(confidence.max())):
        raise FloatingPointError("the result is not finite")
    return maps


def require_agreement(actual: Maps, expected: Maps) -> None:
    """Raise ArithmeticError if `actual` differs from `expected` by more than the tolerances."""
    depth, confidence = MapDifference.compute(require_finite(actual), expected)
    if depth > DEPTH_TOLERANCE or confidence > CONFIDENCE_TOLERANCE:
        raise ArithmeticError(
            f"it disagrees with {REFERENCE.name}, by {depth:.1%} in depth and {confidence:.3f} in confidence"
        )
