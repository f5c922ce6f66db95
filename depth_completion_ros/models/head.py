"""The trunk's input features and output head, computed in fp32 and in log inverse depth.

The trunk receives only differences between pre-fills, and predicts how to blend them. That makes the
network equivariant to the scale of the depth.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from numba.extending import register_jitable
from torch import Tensor

from depth_completion_ros.models.ops.fused import fuse_elementwise
from depth_completion_ros.models.ops.windows import average_pool, max_filter, max_pool, resize_bilinear
from depth_completion_ros.models.prefill import CELL_SIZE, fill_push_pull, interpolate_rings, invert_depth

OUTPUT_CHANNELS = 8
"""Per pixel: a logit for the base and for each of five candidates, a residual, and the log error."""
FEATURE_CHANNELS = 16
RETURN_TOLERANCE = 0.1
"""A return is kept if the blend is within this log depth difference, and replaced from twice this."""


class Prediction(NamedTuple):
    """A model's output. Maps are (N, 1, H, W) fp32."""

    depth: Tensor
    """Meters."""
    log_error: Tensor
    """Log of the expected absolute error of log depth."""

    def crop_padding(self, size: Sequence[int]) -> "Prediction":
        """Crop both maps to `size`, a height and a width."""
        return Prediction(*(x[..., : size[0], : size[1]] for x in self))


class Prefills(NamedTuple):
    """The push-pull pre-fill and the alternative candidates, in log inverse depth. Maps are (N, 1, H, W)."""

    base: Tensor
    candidates: list[Tensor]
    measured: Tensor
    """1 where `base` is a return, and 0 elsewhere."""


def compute_input_features(sparse: Tensor, stride: int) -> tuple[Prefills, Tensor, Tensor]:
    """Return the pre-fills of `sparse` (N, 1, H, W), and features at 1 and 1 / `stride` of its resolution."""
    inverse = invert_depth(sparse)
    measured = inverse.sign()
    fill = fill_push_pull(inverse, measured)
    base, size = fill.log(), sparse.shape[2:]
    rings = interpolate_rings(inverse, measured, fill)
    ring_fills = torch.cat([rings.linear, rings.above, rings.below], 1).log()
    groups = [resize_bilinear(x, size) for x in (ring_fills, torch.cat(compute_local_extrema(base), 1))]

    smooth, pooled = average_pool(base, CELL_SIZE, CELL_SIZE), average_pool(base, stride, stride)
    fine = [measured, *_fused_compress(base, resize_bilinear(smooth, size))]
    coarse = [_fused_compress(average_pool(group, stride, stride), pooled)[0] for group in groups]
    coarse.append(pooled - smooth.mean((2, 3), keepdim=True))
    coarse += [resize_bilinear(x, pooled.shape[2:]) for x in (rings.gap.log() * 0.5 - 1, rings.phase * 2 - 1)]
    prefills = Prefills(base, [candidate for group in groups for candidate in group.split(1, 1)], measured)
    return prefills, torch.cat(fine, 1), torch.cat(coarse, 1)


def blend_candidates(prefills: Prefills, outputs: Tensor) -> Prediction:
    """Blend `prefills` with the trunk's `outputs` (N, OUTPUT_CHANNELS, H, W)."""
    *logits, residual, log_error = outputs.split(1, 1)
    (offset,) = _fused_offset(prefills.base, *prefills.candidates, *logits, residual)
    return Prediction(*_fused_decode(prefills.base, prefills.measured, offset, offset.detach(), log_error))


def compute_local_extrema(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum and minimum of `x` (N, 1, H, W) over 3x3 cells, as (N, 1, H / 4, W / 4)."""
    maximum, negated_minimum = (max_filter(max_pool(y, CELL_SIZE, CELL_SIZE), 1, 1) for y in (x, -x))
    return maximum, -negated_minimum


@register_jitable
def _exp_clamped(logit: Tensor) -> Tensor:
    """Clamped logits need no maximum subtracted, so the softmax fuses, and its sums fit in fp16."""
    return torch.exp(torch.clamp(logit, -7, 7))


def _compute_offset(
    base: Tensor, linear: Tensor, above: Tensor, below: Tensor, near: Tensor, far: Tensor,
    base_logit: Tensor, linear_logit: Tensor, above_logit: Tensor, below_logit: Tensor,
    near_logit: Tensor, far_logit: Tensor, residual: Tensor,
) -> tuple[Tensor]:  # fmt: skip
    """Return the softmax blend of the candidates plus the residual, relative to `base`."""
    w1, w2, w3 = _exp_clamped(linear_logit), _exp_clamped(above_logit), _exp_clamped(below_logit)
    w4, w5 = _exp_clamped(near_logit), _exp_clamped(far_logit)
    total = torch.addcmul(torch.addcmul(w1 * (linear - base), w2, above - base), w3, below - base)
    total = torch.addcmul(torch.addcmul(total, w4, near - base), w5, far - base)
    return (total / (_exp_clamped(base_logit) + w1 + w2 + w3 + w4 + w5) + torch.clamp(residual * 0.1, -2, 2),)


def _decode_outputs(
    base: Tensor, measured: Tensor, offset: Tensor, detached_offset: Tensor, log_error: Tensor
) -> tuple[Tensor, Tensor]:
    return_weight = measured * torch.clamp(2 - abs(detached_offset) / RETURN_TOLERANCE, 0, 1)
    return torch.exp(offset * (return_weight - 1) - base), torch.clamp(log_error - 4, -9, 2)


def _compress_difference(candidate: Tensor, base: Tensor) -> tuple[Tensor]:
    """Return a signed square root of the difference, so that fp16 resolves steps of both 1% and 100%."""
    difference = candidate - base
    return (2 * difference / torch.sqrt(abs(difference) + 0.01),)


_fused_offset = fuse_elementwise(_compute_offset, output_count=1)
_fused_decode = fuse_elementwise(_decode_outputs, output_count=2)
_fused_compress = fuse_elementwise(_compress_difference, output_count=1)
