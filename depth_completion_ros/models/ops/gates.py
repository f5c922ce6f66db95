"""FGDC's gates: for each wavelet sub-band, a softmax over the kernel sizes."""

# mypy: allow-untyped-defs

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.models.ops.dispatch import can_use_inference_kernel
from depth_completion_ros.models.ops.kernels.simd import LANE_COUNT, get_buffer, load_vector, store_vector
from depth_completion_ros.models.ops.strides import to_channels_last
from depth_completion_ros.models.ops.wavelet import apply_stationary_wavelet
from depth_completion_ros.utils.jit import jit_compile

MAX_LOGIT = 9
"""Clamping the logits keeps every kernel size's weight above zero, so that it still receives a gradient."""


def compute_gates(
    guide_logits: Tensor, depth_logits: Tensor, filters: Tensor | None, band_count: int
) -> Tensor:
    """Return gates (N, B, S, H, W) for B bands and S kernel sizes, from logits (N, B * S, H, W).

    `filters`, from `build_band_filters`, are applied to `guide_logits` before the two are added.
    """
    batch_size, channels, height, width = guide_logits.shape
    if can_use_inference_kernel(guide_logits) and filters is not None and channels >= LANE_COUNT:
        taps_y, taps_x = np.repeat(filters.float().numpy(), channels // band_count, axis=1).transpose(0, 2, 1)
        shifts = np.arange(len(taps_y)) - len(taps_y) // 2
        rows, columns = ((np.arange(length)[:, None] - shifts) % length for length in (height, width))
        weights = (taps_y[:, None] * taps_x).ravel()
        gates = torch.empty(batch_size, height, width, band_count, channels // band_count)
        for sample in zip(to_channels_last(guide_logits), to_channels_last(depth_logits), gates, strict=True):
            strides = sample[0].stride(2), sample[1].stride(2)
            _compute_gates(*map(get_buffer, sample), strides, rows, columns, weights, band_count)
        return gates.permute(0, 3, 4, 1, 2)
    guide, depth = (x.contiguous().unflatten(1, (band_count, -1)) for x in (guide_logits, depth_logits))
    if filters is not None:
        guide = apply_stationary_wavelet(guide, filters.to(guide.dtype))
    return (guide + depth).clamp(-MAX_LOGIT, MAX_LOGIT).softmax(2)


@jit_compile
def _compute_gates(guide, depth, out, strides, rows, columns, weights, band_count):
    (height, tap_count), width = rows.shape, len(columns)
    channels = len(weights) // tap_count**2
    size_count, row_size = channels // band_count, width * channels
    for y in range(height):
        for x in range(width):
            for start in range(0, channels, LANE_COUNT):
                lane = min(start, channels - LANE_COUNT)
                logit = load_vector(depth, (y * width + x) * strides[1] + lane)
                for i in range(tap_count):
                    for j in range(tap_count):
                        value = load_vector(guide, (rows[y, i] * width + columns[x, j]) * strides[0] + lane)
                        logit += value * load_vector(weights, (i * tap_count + j) * channels + lane)
                logit = torch.clamp(logit, -MAX_LOGIT, MAX_LOGIT)
                store_vector(out, (y * width + x) * channels + lane, torch.exp(logit))
        # FGDC has at most three kernel sizes, and at least two if the channels fill a vector.
        for first in range(np.uint64(y * row_size), np.uint64((y + 1) * row_size), np.uint64(size_count)):
            second, third = first + np.uint64(1), first + np.uint64(2)
            total = out[first] + out[second] + (out[third] if size_count == 3 else np.float32(0))
            scale = np.float32(1) / total
            out[first], out[second] = out[first] * scale, out[second] * scale
            if size_count == 3:
                out[third] *= scale
