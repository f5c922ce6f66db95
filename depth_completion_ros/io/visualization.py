"""Depth visualization. The color scale is fixed, so a color has the same depth in every frame."""

from functools import lru_cache

import cv2
import numpy as np

NEAR_M = 1.5
FAR_M = 90.0


@lru_cache(maxsize=8)
def _build_color_table(near_m: float, far_m: float) -> np.ndarray:
    """Return (65536,) packed RGBA colors, indexed by the upper 16 bits of a float32 depth in meters.

    One lookup takes the logarithm, clips, and maps NaN, infinity and zero to black.
    """
    depth_m = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        valid = np.isfinite(depth_m) & (depth_m > 0)
    normalized_depth = np.log(np.clip(depth_m[valid], near_m, far_m) / near_m) / np.log(far_m / near_m)
    # Both ends of the Turbo colormap are excluded, because they resemble the black of invalid depth.
    levels = np.rint(245 - 235 * normalized_depth).astype(np.uint8)
    colors = np.zeros((1 << 16, 4), np.uint8)
    colors[valid, :3] = cv2.applyColorMap(levels[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1]
    return colors.view(np.uint32)[:, 0]


def colorize_depth(depth: np.ndarray, near_m: float = NEAR_M, far_m: float = FAR_M) -> np.ndarray:
    """Map (H, W) `depth` in meters to (H, W, 3) uint8 RGB: `near_m` red, `far_m` blue, NaN and 0 black."""
    upper_bits = np.ascontiguousarray(depth, "<f4").view("<u2")[:, 1::2]
    packed = _build_color_table(near_m, far_m).take(upper_bits)
    return cv2.cvtColor(packed.view(np.uint8).reshape(*depth.shape, 4), cv2.COLOR_RGBA2RGB)


def draw_overlay(
    image: np.ndarray, sparse: np.ndarray, near_m: float = NEAR_M, far_m: float = FAR_M
) -> np.ndarray:
    """Draw (H, W) `sparse` depth in meters (0 for none) on a copy of the (H, W, 3) uint8 RGB `image`.

    Nearer points are drawn on top. The marker size grows with the image size and the point spacing.
    """
    valid = sparse > 0
    spacing = (sparse.size / max(int(np.count_nonzero(valid)), 1)) ** 0.5
    marker_size = int(np.clip(spacing / 2, 1, 2 + max(sparse.shape) // 800))
    sentinel = np.finfo(np.float32).max
    kernel = np.ones((marker_size, marker_size), np.uint8)
    marker_depth = cv2.erode(np.where(valid, sparse, sentinel).astype(np.float32, copy=False), kernel)
    mask = (marker_depth < sentinel).view(np.uint8)
    return cv2.copyTo(colorize_depth(marker_depth, near_m, far_m), mask, np.array(image, order="C"))


def draw_preview(image: np.ndarray, sparse: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Stack the overlay of `sparse` on `image` above the colorized `depth`. Returns (2H, W, 3) uint8 RGB."""
    return np.vstack([draw_overlay(image, sparse), colorize_depth(depth)])
