"""Filters whose taps differ from pixel to pixel and are shared by the channels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.models.ops import dispatch
from depth_completion_ros.models.ops.kernels import filter_cpu
from depth_completion_ros.models.ops.kernels.simd import LANE_COUNT

MAX_PRODUCT_COUNT = 1 << 26
"""The reference implementation stores every tap-value product, so it splits the channels into chunks."""


def apply_filter_bank(x: Tensor, taps: Tensor, sizes: Sequence[int], gates: Tensor | None = None) -> Tensor:
    """Apply up to three per-pixel filters over zero padding, and optionally mix their results per band.

    x is (N, C, H, W). taps is (N, sum of k * k, H, W), one size after another, each in row-major order.
    The result is the concatenated filtered maps, (N, S * C, H, W), or with gates (N, B, S, H, W) their
    B gated sums, (N, B * C, H, W).
    """
    is_vectorizable = taps.dtype in dispatch.KERNEL_DTYPES and x.shape[1] % LANE_COUNT == 0
    if dispatch.can_use_triton(x):
        if gates is None or not torch.is_grad_enabled():
            return dispatch.triton_kernels.filter_bank(x, taps, gates, list(sizes))
        maps = list(dispatch.triton_kernels.filter_bank(x, taps, None, list(sizes)).chunk(len(sizes), 1))
    elif dispatch.can_use_cpu_kernel(taps, traceable=True) and is_vectorizable:
        return filter_cpu.apply_filter_bank(x, taps, gates, sizes)
    else:
        maps = _apply_reference_filters(x, taps, sizes)
    if gates is None:
        return torch.cat(maps, 1)
    weights = gates.to(maps[0].dtype).split(1, 2)
    mixed = maps[0][:, None] * weights[0]
    for filtered, weight in zip(maps[1:], weights[1:], strict=True):
        mixed = mixed.addcmul(filtered[:, None], weight)
    return mixed.flatten(1, 2)


def _apply_reference_filters(x: Tensor, taps: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Compute one product and one sum per size, over a view of all shifts of `x`."""
    batch_size, channels, height, width = (int(size) for size in x.shape)
    radius = max(sizes) // 2
    # The view is a no-op that gives the tracing exporter the padded size.
    padded_shape = batch_size, channels, height + 2 * radius, width + 2 * radius
    shifted = F.pad(x.contiguous(), [radius] * 4).view(padded_shape).unfold(2, height, 1).unfold(3, width, 1)
    maps = []
    for size, weights in zip(sizes, taps.split([k * k for k in sizes], 1), strict=True):
        span = slice(radius - size // 2, radius + size // 2 + 1)
        weights = weights.unflatten(1, (1, size, size))
        chunk_size = max(1, MAX_PRODUCT_COUNT // (batch_size * size**2 * height * width))
        sums = [(weights * chunk).sum((2, 3)) for chunk in shifted[:, :, span, span].split(chunk_size, 1)]
        maps.append(sums[0] if len(sums) == 1 else torch.cat(sums, 1))
    return maps
