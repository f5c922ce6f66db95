"""Non-learned interpolation of a sparse depth map.

It operates on inverse depth, in which planes are linear, and has no range constant: scaling the input scales
the output. Maps are (N, 1, H, W) fp32, with 0 for no return. `measured` is 1 at the returns, and 0 elsewhere.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.models.ops.neighbors import find_adjacent_rows, get_row_indices
from depth_completion_ros.models.ops.windows import average_pool, resize_bilinear

CELL_SIZE = 4
"""Pixels per column of `interpolate_rings`. Map widths must be a multiple of it."""


def invert_depth(sparse: Tensor) -> Tensor:
    """Return inverse depth in 1/m, with 0 for no return."""
    return sparse.reciprocal().nan_to_num_(0, 0, 0).relu_()


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Zero-pad `x` (..., H, W) at the bottom and right, until H and W are divisible by `multiple`."""
    rows, columns = (-int(size) % multiple for size in x.shape[-2:])
    return F.pad(x, [0, columns, 0, rows]) if rows or columns else x


def fill_push_pull(inverse: Tensor, measured: Tensor) -> Tensor:
    """Return dense inverse depth: returns are kept, and the finest covering pyramid level fills each gap."""
    return _fill_level(torch.cat([inverse, measured], 1), level=0)


def _fill_level(pair: Tensor, level: int) -> Tensor:
    """Fill one pyramid level. `pair` (N, 2, h, w) is the weighted inverse depth and its weight."""
    weighted, weight = pair.split(1, 1)
    height, width = (int(size) for size in weight.shape[-2:])
    if max(height, width) <= 8:
        total = weight.sum((2, 3), keepdim=True)
        # A map without returns is filled with 1, which keeps NaN out of a training batch.
        coarse = torch.where(total > 0, weighted.sum((2, 3), keepdim=True) / total, 1.0)
    else:
        # Coarse levels matter only far from all returns, so a larger step there saves kernel launches.
        step = 2 if level < 4 else 4
        mean = average_pool(pad_to_multiple(pair, step), step, step)
        coarse = _fill_level(mean / mean[:, 1:].clamp(min=1 / step**2), level + 1)
        coarse = resize_bilinear(coarse, [step * size for size in coarse.shape[2:]])[..., :height, :width]
    return weighted.addcmul(1 - weight, coarse)


class RingInterpolation(NamedTuple):
    """Inverse depth from the rings above and below each pixel. Maps are (N, 1, H, W / CELL_SIZE)."""

    linear: Tensor
    above: Tensor
    below: Tensor
    gap: Tensor
    """Rows between the two returns; twice the distance if there is only one."""
    phase: Tensor
    """From 0 at the return above to 1 at the return below."""


def interpolate_rings(inverse: Tensor, measured: Tensor, fill: Tensor) -> RingInterpolation:
    """Interpolate `inverse` along each column, which is exact on planes at any ring spacing.

    `fill` is the dense inverse depth that is used in columns without returns.
    """
    total, count = (_sum_adjacent_columns(average_pool(x, 1, CELL_SIZE)) for x in (inverse, measured))
    occupied = count.sign()
    values = (total / (count + (1 - occupied))).addcmul(1 - occupied, average_pool(fill, 1, CELL_SIZE))
    upper, lower = find_adjacent_rows(occupied)
    row = get_row_indices(occupied)
    # A side without a return defaults to the other side, and an empty column to each pixel's own row.
    upper = _replace_missing(upper, _replace_missing(lower, row))
    lower = _replace_missing(lower, upper)
    above, below = values.gather(2, upper.long()), values.gather(2, lower.long())
    up, down = ((row - side).abs().to(fill.dtype) for side in (upper, lower))
    gap = (up + down).clamp(min=1)
    phase = up / gap
    return RingInterpolation(above.lerp(below, phase), above, below, gap, phase)


def _sum_adjacent_columns(x: Tensor) -> Tensor:
    x = F.pad(x, [1, 1])
    return x[..., :-2] + x[..., 1:-1] + x[..., 2:]


def _replace_missing(rows: Tensor, default: Tensor) -> Tensor:
    """Replace each -1 in `rows` with `default`. On a CPU this is ten times as fast as `torch.where`."""
    return rows.addcmul(rows.clamp(max=0), default + 1, value=-1)
