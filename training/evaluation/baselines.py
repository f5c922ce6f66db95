"""Classical depth completion baselines. Depth maps are (H, W) float32 meters, with 0 for no depth."""

import cv2
import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import KDTree, QhullError

_MAX_DEPTH_M = 100.0
_EMPTY_THRESHOLD = 0.1


def run_ip_basic(sparse: np.ndarray) -> np.ndarray:
    """Complete `sparse` with IP-Basic (Ku, Harakeh and Waslander, 2018): fast, extrapolated, Gaussian blur.

    As published, it discards returns beyond 100 m and leaves 0 outside the range of its largest kernel.
    """
    inverted = np.where(sparse > _EMPTY_THRESHOLD, _MAX_DEPTH_M - sparse, sparse)
    offsets = np.abs(np.arange(-2, 3))
    inverted = cv2.dilate(inverted.astype(np.float32), (offsets[:, None] + offsets <= 2).astype(np.uint8))
    inverted = _fill_holes(cv2.morphologyEx(inverted, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8)), 7)
    top_rows = np.argmax(inverted > _EMPTY_THRESHOLD, axis=0)
    is_above_top = np.arange(len(inverted))[:, None] < top_rows
    inverted = np.where(is_above_top, inverted[top_rows, np.arange(len(top_rows))], inverted)
    inverted = cv2.medianBlur(_fill_holes(inverted, 31), 5)
    inverted = np.where(inverted > _EMPTY_THRESHOLD, cv2.GaussianBlur(inverted, (5, 5), 0), inverted)
    return np.where(inverted > _EMPTY_THRESHOLD, _MAX_DEPTH_M - inverted, 0).astype(np.float32)


def _fill_holes(inverted: np.ndarray, kernel_size: int) -> np.ndarray:
    dilated = cv2.dilate(inverted, np.ones((kernel_size, kernel_size), np.uint8))
    return np.where(inverted < _EMPTY_THRESHOLD, dilated, inverted)


def interpolate_linear(sparse: np.ndarray, query_mask: np.ndarray, inverse: bool = False) -> np.ndarray:
    """Interpolate `sparse` over a Delaunay triangulation, with the nearest return outside its convex hull.

    Only the pixels of the (H, W) bool `query_mask` are filled. `inverse` interpolates 1 / depth, which is
    exact on planes.
    """
    return_pixels, query_pixels = np.argwhere(sparse > 0), np.argwhere(query_mask)
    values = 1 / sparse[sparse > 0] if inverse else sparse[sparse > 0]
    try:
        interpolated = LinearNDInterpolator(return_pixels, values)(query_pixels)
    except QhullError:  # the returns are collinear, so every pixel is outside the hull
        interpolated = np.full(len(query_pixels), np.nan)
    is_outside = np.isnan(interpolated)
    interpolated[is_outside] = values[KDTree(return_pixels).query(query_pixels[is_outside])[1]]
    depth_m = np.zeros_like(sparse)
    depth_m[query_mask] = 1 / interpolated if inverse else interpolated
    return depth_m
