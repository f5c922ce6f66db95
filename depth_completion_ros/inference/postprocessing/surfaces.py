"""The surfaces that the rings above and below each cell allow, from the returns and the image alone.

Depths are inverse depths in 1/m, in which planes are linear. Each ring contributes its nearest and its
farthest return within one cell to either side, so both sides of a vertical depth edge are represented.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from depth_completion_ros.inference.postprocessing.support import CELL_SIZE, Support
from depth_completion_ros.models.ops.neighbors import find_adjacent_rows
from depth_completion_ros.models.ops.windows import max_filter
from depth_completion_ros.models.prefill import invert_depth, pad_to_multiple

UNBOUNDED = 1e6
"""An inverse depth above that of any estimate."""
RING_NOISE = 0.02
"""The relative difference between two rings that needs no slope to explain it."""
MAX_SLOPE_RATIO = 1.5
"""Two rings lie on one surface if their slope is within this factor of the slopes both above and below."""
SLOPE_TOLERANCE = 0.15
"""They plausibly do if it is within this fraction of the slope below, like the ground before an object."""
FOREGROUND_TOLERANCE = 0.05
"""A foreground patch is at most this fraction behind the return below it."""
BACKGROUND_RATIO, BACKGROUND_RADIUS_CELLS = 0.85, (16, 8)
"""A foreground patch has less than this fraction of the depth of a return above it or within this radius."""
HOLE_CELLS_PER_RADIUS = 4
"""A small hole is at most this many cells high per unit of `support_radius`."""
HOLE_INTENSITY_TOLERANCE = 0.08
"""A small hole has the intensity of the rings above and below it within this, on a scale of 0 to 1."""
DARK_OBJECT_CONTRAST = 0.15
"""A region that is this much darker than both rings may be a separate object."""


class Surfaces(NamedTuple):
    """Maps of cells, each (N, 1, H / 2, W / 4)."""

    near_low: Tensor
    """The lower of the two rings' nearest returns; 0 in a column without returns."""
    near_high: Tensor
    """The higher of the two. `UNBOUNDED` under the lowest ring, where the ground continues to approach."""
    far_low: Tensor
    """The lower of the two rings' farthest returns."""
    far_high: Tensor
    continuity: Tensor
    """1 if the rings are one surface, which allows any depth between them; 0.5 if plausible; else 0."""
    min_patch_inverse: Tensor
    """A pixel without support may be published above this: 0 in a small hole, and `UNBOUNDED` for never."""


class _Gaps(NamedTuple):
    """For each cell, the rows of the rings above and below with -1 for none, and 1 where each exists."""

    upper_row: Tensor
    lower_row: Tensor
    has_upper: Tensor
    has_lower: Tensor


def find_surfaces(image: Tensor, support: Support, support_radius: Tensor) -> Surfaces:
    """Find the surfaces of the returns in `support`. `image` is (N, 3, H, W) in 0..1."""
    nearest, farthest_m = (max_filter(x, 0, 1) for x in (support.max_inverse, support.max_depth_m))
    upper_row, lower_row = find_adjacent_rows(nearest.sign())
    gaps = _Gaps(upper_row, lower_row, (upper_row + 1).sign(), (lower_row + 1).sign())
    intensity = _sample_intensity(image, nearest)
    cells = torch.cat([nearest, invert_depth(farthest_m), intensity], 1)
    # A missing ring is replaced by the other one.
    upper, upper_intensity = _gather_rows(cells, torch.lerp(lower_row, upper_row, gaps.has_upper)).split(
        [2, 1], 1
    )
    lower, lower_intensity = _gather_rows(cells, torch.lerp(upper_row, lower_row, gaps.has_lower)).split(
        [2, 1], 1
    )
    is_continuous, is_plausible = _compare_slopes(upper, lower, gaps)

    # A dark object in front of a wall has the geometry of a hole, but not the wall's intensity.
    darkness = torch.minimum(upper_intensity, lower_intensity) - intensity
    contrast = torch.maximum(darkness, intensity - torch.maximum(upper_intensity, lower_intensity))
    spare_rows = HOLE_CELLS_PER_RADIUS * support_radius - (lower_row - upper_row)
    is_hole = torch.minimum(HOLE_INTENSITY_TOLERANCE - contrast, spare_rows).relu().sign()
    is_hole = is_hole * is_continuous * gaps.has_upper * gaps.has_lower
    is_dark = (darkness - DARK_OBJECT_CONTRAST).relu().sign()
    min_patch_inverse = (1 - is_hole) * _find_foreground_limit(
        upper, lower, gaps, support.max_depth_m, is_dark
    )

    # Scattered returns have no slopes, and nothing bounds the depth under the lowest ring.
    is_plausible = torch.maximum(is_plausible, 1 - support.has_rings.float() * gaps.has_lower)
    continuity = torch.maximum(is_continuous * gaps.has_lower, 0.5 * is_plausible)
    near_low, far_low = torch.minimum(upper, lower).split(1, 1)
    near_high, far_high = torch.maximum(upper, lower).split(1, 1)
    near_high = torch.maximum(near_high, UNBOUNDED * (1 - gaps.has_lower))
    return Surfaces(near_low, near_high, far_low, far_high, continuity, min_patch_inverse)


def _compare_slopes(upper: Tensor, lower: Tensor, gaps: _Gaps) -> tuple[Tensor, Tensor]:
    """Return 1 where rings `upper` and `lower` (N, 2, h, w) are one surface, and where they plausibly are.

    At a depth edge, the difference between the rings exceeds what the slopes of the adjacent gaps predict.
    """
    height = (gaps.lower_row - gaps.upper_row).clamp(min=1)
    # A slanted ring occupies several rows, so the search for the next ring starts over half a gap away.
    offset = (0.6 * height).floor()
    above, has_above = _measure_slope(upper, gaps.upper_row, gaps.upper_row - offset - 1)
    below, has_below = _measure_slope(lower, gaps.lower_row, gaps.lower_row + offset)
    above, below = above.addcmul(1 - has_above, below) * height, below.addcmul(1 - has_below, above) * height

    difference, noise = lower - upper, RING_NOISE * upper
    highest, lowest = torch.minimum(above, below).relu(), torch.maximum(above, below).clamp(max=0)
    excess = torch.maximum(difference - MAX_SLOPE_RATIO * highest, MAX_SLOPE_RATIO * lowest - difference)
    mismatch = (difference - below).abs() - SLOPE_TOLERANCE * difference.abs()
    is_continuous, is_plausible = (
        torch.minimum(*(noise - x).split(1, 1)).relu().sign() for x in (excess, mismatch)
    )
    return is_continuous, is_plausible


def _measure_slope(ring: Tensor, ring_row: Tensor, query_row: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope per row from each cell's `ring` to that of `query_row`, and 1 where they differ."""
    next_ring, next_row = _gather_rows(torch.cat([ring, ring_row], 1), query_row).split([2, 1], 1)
    distance = (next_row - ring_row) * (torch.minimum(next_row, ring_row) + 1).sign()
    return (next_ring - ring) * (distance / (distance * distance).clamp(min=1)), distance.sign().abs()


def _sample_intensity(image: Tensor, cells: Tensor) -> Tensor:
    """Return the mean of the channels of `image` (N, 3, H, W) at one pixel of each of `cells`."""
    red, green, blue = image[:, :, :: CELL_SIZE[0], :: CELL_SIZE[1]].split(1, 1)
    return pad_to_multiple((red + green + blue) / 3, 2)[..., : cells.shape[2], : cells.shape[3]]


def _find_foreground_limit(
    upper: Tensor, lower: Tensor, gaps: _Gaps, max_depth_m: Tensor, is_dark: Tensor
) -> Tensor:
    """Return the inverse depth above which a region without returns is foreground.

    An object is not behind the return below it, on which it stands, and it is in front of something. One that
    reaches the bottom of the scan is in front of the lowest ring. A region without a return above may be sky.
    Where `is_dark` is 1, the region may hide the surface around it, so only a farther return above counts.
    """
    around = invert_depth(max_filter(max_depth_m, *BACKGROUND_RADIUS_CELLS))
    background = torch.minimum(upper[:, 1:], around + UNBOUNDED * (1 + is_dark - around.sign()))
    column_count = gaps.has_upper[:, :, -1:].sum(3, keepdim=True).clamp(min=1)
    bottom_inverse = upper[:, :1, -1:].sum(3, keepdim=True) / column_count
    is_outside = (column_count / 2 - gaps.has_lower.sum(3, keepdim=True)).relu().sign()  # under most columns
    open_limit = torch.maximum(bottom_inverse / BACKGROUND_RATIO, UNBOUNDED * (is_outside + is_dark))
    enclosed_limit = torch.maximum((1 - FOREGROUND_TOLERANCE) * lower[:, :1], background / BACKGROUND_RATIO)
    limit = gaps.has_lower * enclosed_limit + (1 - gaps.has_lower) * open_limit
    return torch.maximum(limit, UNBOUNDED * (1 - gaps.has_upper))


def _gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Return `x` (N, C, h, w) at the float32 `rows` (N, 1, h, w), which are clamped to the map."""
    return x.gather(2, rows.clamp(0, x.shape[2] - 1).long().expand_as(x))
