"""Builds the network's input. Returns that are filtered out here are still published."""

# mypy: allow-untyped-defs

import math
from typing import NamedTuple

import numpy as np

from depth_completion_ros.geometry.returns import Returns
from depth_completion_ros.inference.preprocessing.roi import InferenceRoi, rotate_image
from depth_completion_ros.utils.jit import jit_compile

BLOCK_SIZE = 12
MAX_DENSITY = 0.25
"""Blocks with more returns per pixel are subsampled, since networks fail far above the training density."""
MAX_NOISE_DEPTH_RATIO = 0.6
"""A return can be rain or dust only if its depth is below this fraction of its block's geometric mean."""
SURFACE_TOLERANCE = 0.04
"""Returns whose relative depth difference is below this lie on one surface."""


class NetworkInput(NamedTuple):
    """A preprocessed frame. `image`, `sparse` and `returns` are cropped, downsampled and rotated by `roi`."""

    image: np.ndarray
    """(h, w, 3) uint8 RGB."""
    sparse: np.ndarray
    """(h, w) float32 meters, 0 for no return, without isolated points and subsampled where too dense."""
    returns: Returns
    """Unfiltered, and in the order of `source_returns`."""
    roi: InferenceRoi
    source_image: np.ndarray
    source_returns: Returns


def preprocess_frame(image: np.ndarray, returns: Returns, roi: InferenceRoi) -> NetworkInput:
    """Transform `image` (H, W, 3) uint8 and its `returns` by `roi`, and filter the returns."""
    roi_image = rotate_image(roi.downsample_image(image), roi.quarter_turns)
    roi_returns = roi.transform_returns(returns)
    return NetworkInput(roi_image, _build_sparse_input(roi_returns), roi_returns, roi, image, returns)


def _build_sparse_input(returns: Returns) -> np.ndarray:
    sparse, spacing = returns.to_depth_map(), returns.spacing
    outliers = returns.select(_find_near_outliers(returns, max(BLOCK_SIZE, round(6 * spacing))))
    isolated = outliers.select(_find_isolated_points(sparse, *outliers[:3], math.ceil(spacing)))
    sparse[isolated.rows, isolated.columns] = 0
    is_dense = np.bincount(_get_block_indices(returns, BLOCK_SIZE)) > MAX_DENSITY * BLOCK_SIZE**2
    return _subsample_blocks(sparse, is_dense) if is_dense.any() else sparse


def _get_block_indices(returns: Returns, block_size: int) -> np.ndarray:
    """Return the (N,) row-major index of the square block that contains each return."""
    blocks_per_row = math.ceil(returns.size[1] / block_size)
    return (returns.rows // block_size * blocks_per_row + returns.columns // block_size).astype(np.intp)


def _find_near_outliers(returns: Returns, block_size: int) -> np.ndarray:
    """Return (N,) bool: the returns far nearer than their block's mean, whose prior is the frame's mean."""
    blocks, log_depth = _get_block_indices(returns, block_size), np.log(returns.depth_m)
    block_means = (np.bincount(blocks, log_depth) + 6 * log_depth.mean()) / (np.bincount(blocks) + 6)
    return log_depth < block_means[blocks] + math.log(MAX_NOISE_DEPTH_RATIO)


@jit_compile
def _find_isolated_points(sparse, rows, columns, depth_m, spacing):
    """Return (N,) bool: the points with no adjacent return on their surface, nor two on nearby rings."""
    height, width = sparse.shape
    is_isolated = np.empty(len(rows), np.bool_)
    for i in range(len(rows)):
        neighbor_count = 0
        for row in range(max(0, rows[i] - 6 * spacing), min(height, rows[i] + 6 * spacing + 1)):
            for column in range(max(0, columns[i] - 2 * spacing), min(width, columns[i] + 2 * spacing + 1)):
                if abs(sparse[row, column] - depth_m[i]) < SURFACE_TOLERANCE * depth_m[i]:
                    distance = max(abs(row - rows[i]), abs(column - columns[i]))
                    neighbor_count += 0 if distance == 0 else 2 if distance <= spacing else 1
            if neighbor_count >= 2:
                break
        is_isolated[i] = neighbor_count < 2
    return is_isolated


def _subsample_blocks(sparse: np.ndarray, is_dense: np.ndarray) -> np.ndarray:
    """Keep one return per 3x2 cell in the blocks where `is_dense` is set, preferring the middle row."""
    height, width = sparse.shape
    padded = np.pad(sparse, [(0, -height % BLOCK_SIZE), (0, -width % BLOCK_SIZE)])
    is_dense = np.pad(is_dense, (0, padded.size // BLOCK_SIZE**2 - len(is_dense)))
    is_dense = is_dense.reshape(len(padded) // BLOCK_SIZE, -1)
    is_dense = is_dense.repeat(BLOCK_SIZE // 3, 0).repeat(BLOCK_SIZE // 2, 1)
    is_filled = np.zeros_like(is_dense)
    for row, column in ((1, 0), (1, 1), (0, 0), (0, 1), (2, 0), (2, 1)):
        phase = padded[row::3, column::2]
        phase *= ~is_filled
        is_filled |= is_dense & (phase > 0)
    return np.ascontiguousarray(padded[:height, :width])
