"""Applies `min_confidence` and restores the measured returns, on host arrays and in an exported graph."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.geometry.returns import write_min_depth
from depth_completion_ros.inference.postprocessing.thresholds import STRICT_CONFIDENCE
from depth_completion_ros.inference.postprocessing.upsampling import upsample_maps
from depth_completion_ros.inference.preprocessing.network_input import NetworkInput

MAX_OCCLUDER_DEPTH_RATIO = 0.92
"""A predicted surface occludes a return only if its depth is below this fraction of the return's."""


def postprocess_maps(
    maps: tuple[np.ndarray, np.ndarray],
    inputs: NetworkInput,
    min_confidence: float,
    valid_mask: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Upsample and mask `maps`, the estimator's depths (2, h, w) and confidence (h, w) for `inputs`.

    `valid_mask` is (H, W) bool, False where the rectified image has no source pixel. Returns masked depth,
    dense depth and confidence, each (H, W) float32.
    """
    dense, depth, confidence = upsample_maps(*maps, inputs)
    np.copyto(depth, np.float32(np.nan), where=~_is_confident(confidence, min_confidence))

    # The model cannot override a return that was filtered out of its input.
    roi_pixels, measured_m = inputs.returns.pixel_indices, inputs.returns.depth_m
    predicted_m = np.where(
        inputs.sparse.take(roi_pixels) == measured_m, maps[0][0].take(roi_pixels), measured_m
    )
    values = predicted_m, maps[1].take(roi_pixels), measured_m, np.array(min_confidence, np.float32)
    depth_m, dense_m, return_confidence = (x.numpy() for x in _fuse_returns(*map(torch.from_numpy, values)))
    pixels = inputs.source_returns.pixel_indices
    write_min_depth(depth, pixels, depth_m)
    write_min_depth(dense, pixels, dense_m)
    is_published = depth.take(pixels) == depth_m  # Of several returns in one pixel, only the nearest is.
    confidence.put(pixels[is_published], return_confidence[is_published])

    if valid_mask is not None:
        is_invalid = ~valid_mask
        depth[is_invalid], confidence[is_invalid] = np.nan, 0
    return depth, dense, confidence


def mask_depth(
    dense: Tensor, selected: Tensor, confidence: Tensor, sparse: Tensor, min_confidence: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply the masking of `postprocess_maps` with exportable operators, without resampling.

    Maps are (N, 1, H, W): the results of `Estimator.estimate_batch`, and `sparse` with 0 for no return.
    Returns masked depth, dense depth and confidence.
    """
    estimated = torch.where(_is_confident(confidence, min_confidence), selected, torch.nan), dense, confidence
    fused = _fuse_returns(dense, confidence, sparse, min_confidence)
    depth, dense, confidence = (torch.where(sparse > 0, *pair) for pair in zip(fused, estimated, strict=True))
    return depth, dense, confidence


def _is_confident(confidence: Any, min_confidence: float | Tensor) -> Any:
    """Threshold an array or a tensor. Pixels without support have confidence 0, and are always masked."""
    return (confidence > 0) & (confidence >= min_confidence)


def _fuse_returns(
    predicted_m: Tensor, confidence: Tensor, measured_m: Tensor, min_confidence: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the masked depth, the dense depth and the confidence of pixels that contain a return.

    Both depths are `measured_m`, unless the model predicts an occluder. The masked depth takes only one that
    is certain and passes `min_confidence`, and the pixel then has the estimate's confidence instead of 1.
    """
    is_occluded = predicted_m < MAX_OCCLUDER_DEPTH_RATIO * measured_m
    is_replaced = is_occluded & (confidence >= min_confidence.clamp(min=STRICT_CONFIDENCE))
    return (
        torch.where(is_replaced, predicted_m, measured_m),
        torch.where(is_occluded, predicted_m, measured_m),
        torch.where(is_replaced, confidence, 1.0),
    )
