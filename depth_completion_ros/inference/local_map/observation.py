"""A completed frame, resampled to its cell grid: the input of the local map."""

from typing import NamedTuple

import cv2
import numpy as np

from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.geometry.returns import Returns
from depth_completion_ros.inference.local_map.envelope import ScanEnvelope, compute_envelope
from depth_completion_ros.inference.local_map.grid import CellGrid, build_cell_grid
from depth_completion_ros.inference.postprocessing.thresholds import STRICT_CONFIDENCE

MAX_SLOPE = 0.15
"""The relative depth difference between adjacent cells above which they are at a depth edge."""
POSE_ERROR_WINDOW = (3, 5)
"""The rows and columns of cells within which a pose error may displace a point."""


class DepthMaps(NamedTuple):
    """The (H, W) float32 fields of the same names in `Result`."""

    depth: np.ndarray
    dense: np.ndarray
    confidence: np.ndarray


class Observation(NamedTuple):
    """One frame in its cell grid. Maps are (rows, columns) float32."""

    grid: CellGrid
    envelope: ScanEnvelope
    inverse_depth: np.ndarray
    """In 1/m: returns and certain estimates, and 0 elsewhere."""
    max_inverse_depth: np.ndarray
    """In 1/m: the nearest return or supported estimate around each cell, and 0 for none."""
    colors: np.ndarray
    """(rows, columns, 3) log intensities."""


def observe_frame(
    frame: Frame, image: np.ndarray, returns: Returns, maps: DepthMaps, quarter_turns: int
) -> Observation:
    """Resample `frame` to its cell grid.

    `image` (H, W, 3) uint8 is rectified, `returns` are the visible ones, `maps` are completed from them, and
    `quarter_turns` is the `np.rot90` count that makes the image upright.
    """
    grid = build_cell_grid(frame.camera, frame.lidar_up, quarter_turns)
    measured = grid.rasterize_returns(returns)
    confidence = grid.sample_map(maps.confidence)
    estimated = np.zeros_like(measured)
    np.divide(1, grid.sample_map(maps.dense), out=estimated, where=confidence > 0)
    baseline_m = max(float(np.linalg.norm(scan.camera_from_lidar[:3, 3])) for scan in frame.scans)
    envelope = compute_envelope(measured, grid, baseline_m)
    # Decided pixels are left out: they widen the objects, and the map magnifies that.
    inverse_depth = np.where(confidence >= STRICT_CONFIDENCE, estimated, measured)
    if (valid_mask := frame.camera.get_valid_mask()) is not None:
        inverse_depth *= grid.sample_map(valid_mask.view(np.uint8))
    max_inverse_depth = cv2.dilate(np.maximum(measured, estimated), np.ones(POSE_ERROR_WINDOW, np.uint8))
    return Observation(grid, envelope, inverse_depth, max_inverse_depth, grid.sample_colors(image))
