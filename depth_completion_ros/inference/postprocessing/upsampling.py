"""Transforms the network's maps back to the output image, preserving depth edges."""

# mypy: allow-untyped-defs

import cv2
import numpy as np

from depth_completion_ros.inference.preprocessing.network_input import NetworkInput
from depth_completion_ros.inference.preprocessing.roi import rotate_image
from depth_completion_ros.utils.jit import jit_compile

DEPTH_EDGE_RATIO = 1.06
"""Adjacent pixels whose depths differ by more than this factor are not interpolated."""


def upsample_maps(
    depths: np.ndarray, confidence: np.ndarray, inputs: NetworkInput
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Resample the estimator's `depths` (2, h, w) and `confidence` (h, w) to `inputs.source_image`.

    Returns the dense depth, the selected depth and the confidence, each (H, W). Outside the ROI, the dense
    depth replicates the border, and the others are 0.
    """
    roi, image = inputs.roi, inputs.source_image
    rows, columns = roi.rows, roi.columns
    dense, selected, confidence = maps = [rotate_image(x, -roi.quarter_turns) for x in (*depths, confidence)]
    full_dense, full_selected, full_confidence = full_maps = [
        np.zeros(image.shape[:2], np.float32) for _ in maps
    ]
    height, width = full_dense[rows, columns].shape
    if roi.size == (height, width):
        for source, target in zip(maps, full_maps, strict=True):
            target[rows, columns] = source
    else:
        # Interpolating the confidence would move pixels into another band.
        modes = cv2.INTER_LINEAR, cv2.INTER_LINEAR, cv2.INTER_NEAREST_EXACT
        for source, target, mode in zip(maps, full_maps, modes, strict=True):
            cv2.resize(source, (width, height), target[rows, columns], interpolation=mode)
        _resample_depth_edges(
            np.flatnonzero(_find_depth_edges(dense) | _find_depth_edges(selected)),
            (
                dense,
                selected,
                confidence,
                np.ascontiguousarray(rotate_image(inputs.image, -roi.quarter_turns)),
            ),
            (full_dense, full_selected, full_confidence, image),
            (rows.start, columns.start, height, width),
        )
    full_dense[rows, : columns.start] = full_dense[rows, columns.start, None]
    full_dense[rows, columns.stop :] = full_dense[rows, columns.stop - 1, None]
    full_dense[: rows.start], full_dense[rows.stop :] = full_dense[rows.start], full_dense[rows.stop - 1]
    return full_dense, full_selected, full_confidence


def _find_depth_edges(depth_m: np.ndarray) -> np.ndarray:
    """Return (h, w) bool: the top left pixels of the 2x2 blocks of `depth_m` that contain a depth edge."""
    kernel = np.ones((2, 2), np.uint8)
    farthest, nearest = (apply(depth_m, kernel, anchor=(0, 0)) for apply in (cv2.dilate, cv2.erode))
    return farthest > DEPTH_EDGE_RATIO * nearest


@jit_compile
def _resample_depth_edges(edge_indices, source, target, window):
    """Between the 2x2 source pixels at each edge index, copy the nearest in position and color."""
    dense, selected, confidence, image = source
    full_dense, full_selected, full_confidence, full_image = target
    top, left, height, width = window
    rows, columns = dense.shape
    scale_y, scale_x = height / rows, width / columns
    for index in edge_indices:
        row, column = index // columns, index % columns
        for y in range(int((row + 0.5) * scale_y), min(height, int((row + 1.5) * scale_y) + 1)):
            for x in range(int((column + 0.5) * scale_x), min(width, int((column + 1.5) * scale_x) + 1)):
                min_cost, best_row, best_column = np.inf, row, column
                for r in range(row, min(rows, row + 2)):
                    for c in range(column, min(columns, column + 2)):
                        dy, dx = (y + 0.5) / scale_y - r - 0.5, (x + 0.5) / scale_x - c - 0.5
                        cost = 40 * (dy**2 + dx**2)
                        for channel in range(3):
                            intensity = np.int32(full_image[top + y, left + x, channel])
                            cost += abs(intensity - np.int32(image[r, c, channel]))
                        if cost < min_cost:
                            min_cost, best_row, best_column = cost, r, c
                full_dense[top + y, left + x] = dense[best_row, best_column]
                full_selected[top + y, left + x] = selected[best_row, best_column]
                full_confidence[top + y, left + x] = confidence[best_row, best_column]
