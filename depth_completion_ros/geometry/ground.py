"""The height of the ground in a LiDAR's frame."""

import numpy as np

from depth_completion_ros.geometry.frame import EGO_MASK_RADIUS_M

GROUND_CLEARANCE_M = 0.3


def estimate_ground_height_m(points: np.ndarray) -> float | None:
    """Return the mode of z among the (N, 3) `points` around the vehicle, or None without a clear mode."""
    distances_m = np.abs(points[:, :2]).max(axis=1)
    heights_m = np.sort(points[(distances_m > EGO_MASK_RADIUS_M) & (distances_m < 4 * EGO_MASK_RADIUS_M), 2])
    counts = np.searchsorted(heights_m, heights_m + 0.15) - np.arange(len(heights_m))
    if len(counts) < 20 or counts.max() < len(counts) / 4:
        return None
    return float(heights_m[counts.argmax() + counts.max() // 2])


def is_inverted(points: np.ndarray) -> bool:
    """Return whether the ground among the (N, 3) `points` is on the side of positive z."""
    return (estimate_ground_height_m(points) or 0.0) > GROUND_CLEARANCE_M
