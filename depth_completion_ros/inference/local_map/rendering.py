"""Renders surfels into the cell grid, and rejects the cells that the current frame contradicts."""

import cv2
import numpy as np

from depth_completion_ros.inference.local_map.observation import Observation
from depth_completion_ros.inference.local_map.surfels import rasterize_surfels

COLOR_TOLERANCE = 0.03
"""The color difference in log intensity that noise explains. It is about 4 gray levels at mid-gray."""
CONTRAST_TOLERANCE = 0.8
"""The further difference that a pose error explains, as a fraction of the color range in the window."""
CONTRAST_WINDOW = 7
MIN_MISMATCH_COUNT = 6
"""This many mismatches in 3x3 cells are an object, and reject `MISMATCH_MARGIN` cells around them."""
MISMATCH_MARGIN = 2
# Shadows and texture are mostly in the luminance, so the two chrominance channels stay sensitive on them.
_OPPONENT_FROM_RGB = np.array([[1, 1, 1], [1.5, 0, -1.5], [-1, 2, -1]], np.float32) / 3


def render_surfels(surfels: np.ndarray, observation: Observation, log_gains: np.ndarray) -> np.ndarray:
    """Return the inverse depth of `surfels` outside the scan of `observation`, and 0 where it is rejected.

    `log_gains` (cameras, 3) converts stored colors to observed ones. The result is (rows, columns) in 1/m.
    """
    inverse_depth, colors = rasterize_surfels(surfels, observation, log_gains)
    is_visible = (inverse_depth > 0) & (inverse_depth >= observation.envelope.min_inverse_depth)
    return inverse_depth * (is_visible & ~_find_changed_cells(colors, observation.colors, is_visible))


def _find_changed_cells(stored: np.ndarray, observed: np.ndarray, is_rendered: np.ndarray) -> np.ndarray:
    """Return the mask of cells in which the `stored` and `observed` (rows, columns, 3) colors differ."""
    stored, observed = (cv2.transform(colors, _OPPONENT_FROM_RGB) for colors in (stored, observed))
    window = np.ones((CONTRAST_WINDOW, CONTRAST_WINDOW), np.uint8)
    # The edges of an object that appeared or left are in one image only, so they add no tolerance.
    contrast = cv2.min(*(cv2.morphologyEx(x, cv2.MORPH_GRADIENT, window) for x in (stored, observed)))
    excess = np.abs(cv2.blur(observed - stored, (3, 3))) - CONTRAST_TOLERANCE * contrast
    is_mismatch = np.maximum(np.maximum(excess[..., 0], excess[..., 1]), excess[..., 2]) > COLOR_TOLERANCE
    is_mismatch &= is_rendered
    is_object = cv2.boxFilter(is_mismatch.view(np.uint8), -1, (3, 3), normalize=False) >= MIN_MISMATCH_COUNT
    margin = np.ones((2 * MISMATCH_MARGIN + 1,) * 2, np.uint8)
    return is_mismatch | cv2.dilate(is_object.view(np.uint8), margin).view(bool)
