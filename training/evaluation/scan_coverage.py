"""How much of the scanned region has published depth, and how much of that depth is wrong."""

import cv2
import numpy as np
from scipy.ndimage import median_filter

from depth_completion_ros.training.evaluation.metrics import Metrics

KEYPOINT_COUNT = 2000
OUTLIER_ERROR = 0.1
"""A published depth is an outlier if its relative error exceeds this."""
_RETURN_WINDOW_PX = 15
_SMOOTHING_WINDOW_PX = 61
_MIN_ORB_SIZE_PX = 63
"""ORB ignores a border of 31 pixels, and fails on an image that is too small for its pyramid."""


def find_scan_envelope(sparse: np.ndarray) -> np.ndarray:
    """Return the (H, W) mask between the highest and the lowest returns of `sparse`, smoothed along the rows.

    It reaches at least the median lowest row, so that a near object without returns counts against coverage.
    """
    height = len(sparse)
    is_hit = cv2.dilate((sparse > 0).astype(np.uint8), np.ones((1, _RETURN_WINDOW_PX), np.uint8)) > 0
    has_return = is_hit.any(axis=0)
    first_rows = np.where(has_return, is_hit.argmax(axis=0), height)
    last_rows = np.where(has_return, height - 1 - is_hit[::-1].argmax(axis=0), -1)
    top, bottom = (median_filter(rows, _SMOOTHING_WINDOW_PX) for rows in (first_rows, last_rows))
    row = np.arange(height)[:, None]
    return (top <= row) & (row <= bottom.clip(min=np.median(last_rows)))


def sample_coverage(
    depth_m: np.ndarray, image: np.ndarray, sparse: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether the (H, W) `depth_m` is finite at each pixel and at each ORB keypoint of the envelope.

    `image` is (H, W, 3) uint8 RGB, and `sparse` is (H, W) with 0 for no return. Both results are (N,) bool.
    """
    envelope, is_published = find_scan_envelope(sparse), np.isfinite(depth_m)
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    keypoints = cv2.ORB.create(KEYPOINT_COUNT).detect(gray) if min(gray.shape) >= _MIN_ORB_SIZE_PX else ()
    columns, rows = np.rint([keypoint.pt for keypoint in keypoints]).astype(int).reshape(-1, 2).T
    return is_published[envelope], is_published[rows, columns][envelope[rows, columns]]


def find_outliers(depth_m: np.ndarray, true_m: np.ndarray) -> np.ndarray:
    """Return (N,) bool: whether each finite value of `depth_m` is an outlier from the positive `true_m`."""
    errors = np.abs(depth_m / true_m - 1)
    return errors[np.isfinite(errors)] > OUTLIER_ERROR


def compute_coverage_metrics(
    depth_m: np.ndarray, image: np.ndarray, sparse: np.ndarray, target_m: np.ndarray
) -> Metrics:
    """Return the percentages of one frame's published `depth_m`, omitting those without a sample."""
    envelope, keypoints = sample_coverage(depth_m, image, sparse)
    samples = {
        "image_percent": np.isfinite(depth_m),
        "envelope_percent": envelope,
        "keypoints_percent": keypoints,
        "outliers_percent": find_outliers(depth_m[target_m > 0], target_m[target_m > 0]),
    }
    return {name: float(100 * sample.mean()) for name, sample in samples.items() if sample.size}
