"""Images of a prediction and its error, as (H, W, 3) uint8 RGB."""

import cv2
import numpy as np

from depth_completion_ros.io.visualization import colorize_depth, draw_overlay
from depth_completion_ros.training.datasets import DepthSample

FULL_SCALE_ERROR = 0.1


def compute_color_range(sparse: np.ndarray) -> tuple[float, float]:
    """Return the near and far limits of the color map in meters, from percentiles of the (H, W) `sparse`."""
    near_m, far_m = np.percentile(sparse[sparse > 0], [0.5, 99.5])
    return float(near_m), float(max(far_m, 1.1 * near_m))


def draw_heat_map(values: np.ndarray) -> np.ndarray:
    """Colorize (H, W) `values` from 0 (black) to 1 (yellow)."""
    levels = np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8)
    return cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)


def draw_error_map(depth_m: np.ndarray, target_m: np.ndarray) -> np.ndarray:
    """Colorize the relative error of the (H, W) `depth_m` up to `FULL_SCALE_ERROR`. Gray is unlabeled."""
    valid = target_m > 0
    error = np.where(valid, np.abs(depth_m - target_m) / np.where(valid, target_m, 1), -1).astype(np.float32)
    error = np.where(valid, error, cv2.dilate(error, np.ones((2, 2), np.uint8)))
    return np.where(error[..., None] < 0, np.uint8(60), draw_heat_map(error / FULL_SCALE_ERROR))


def draw_preview(sample: DepthSample, depth_m: np.ndarray) -> np.ndarray:
    """Stack the input, the (H, W) prediction `depth_m` and its error into one (3H, W, 3) image."""
    color_range = compute_color_range(sample.sparse)
    rows = [draw_overlay(sample.image, sample.sparse, *color_range), colorize_depth(depth_m, *color_range)]
    return np.vstack([*rows, draw_error_map(depth_m, sample.target)])
