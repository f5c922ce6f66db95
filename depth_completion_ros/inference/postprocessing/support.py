"""The LiDAR's support: the image region that the scan covers, computed from the returns alone.

A cell is 2x4 pixels, and a block is 4x4 pixels.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.models.ops.neighbors import find_adjacent_rows, get_row_indices
from depth_completion_ros.models.ops.windows import max_filter, max_pool, repeat_pixels
from depth_completion_ros.models.prefill import invert_depth, pad_to_multiple

CELL_SIZE = (2, 4)
MAX_MARGIN_BLOCKS = 2
"""The support extends one block past the outermost returns, and up to this many more."""
MAX_RING_SPACING_CELLS = 5
"""Returns with a larger horizontal spacing count as scattered, not as rings."""
DENSITY_RADIUS_CELLS = 24
"""Radius of the box filter on the scan's per-column density."""


class Support(NamedTuple):
    """The support mask and the scan statistics that the rules depend on."""

    mask: Tensor
    """(N, 1, H / 2, W / 4): 1 for supported cells, and 0 elsewhere."""
    max_inverse: Tensor
    """(N, 1, H / 2, W / 4): the maximum inverse depth of each cell's returns in 1/m, and 0 for none."""
    max_depth_m: Tensor
    """(N, 1, H / 2, W / 4): their maximum depth, and 0 for none."""
    mean_depth_m: Tensor
    """(N, 1, 1, 1): the geometric mean depth of the occupied blocks."""
    has_rings: Tensor
    """(N, 1, 1, 1) bool: whether the returns lie on rings."""


def compute_support(sparse: Tensor, support_radius: Tensor) -> Support:
    """Compute the support of `sparse` (N, 1, H, W) in meters, 0 for no return, for a scalar radius."""
    sparse = pad_to_multiple(sparse, CELL_SIZE[1])
    max_depth, max_inverse = (max_pool(x, *CELL_SIZE) for x in (sparse, invert_depth(sparse)))
    block_depth = max_pool(max_depth, 2, 1)
    occupied_blocks = block_depth.sign()
    occupancy = _average_pixels(occupied_blocks).clamp(min=1e-6)
    mean_depth_m = (_average_pixels((block_depth + (1 - occupied_blocks)).log()) / occupancy).exp()
    scanned = repeat_pixels(_find_scanned_blocks(occupied_blocks, occupancy, support_radius), 2, 1)
    occupied = max_depth.sign()
    # This approximates the spacing along a ring in cells, and approaches 9 for scattered returns.
    spacing = _sum_pixels(max_filter(occupied, 0, 4)) / _sum_pixels(occupied).clamp(min=1)
    mask = scanned * (1 - _find_holes(occupied, spacing, support_radius))
    return Support(mask, max_inverse, max_depth, mean_depth_m, spacing < MAX_RING_SPACING_CELLS)


def upsample_cells(cells: Tensor, like: Tensor) -> Tensor:
    """Upsample `cells` (N, 1, H / 2, W / 4) to the size of `like` (N, 1, H, W), by nearest neighbor."""
    return repeat_pixels(cells, *CELL_SIZE)[..., : like.shape[2], : like.shape[3]]


def _find_scanned_blocks(occupied: Tensor, occupancy: Tensor, radius: Tensor) -> Tensor:
    """Return 1 for blocks between returns at most `radius` spacings apart, in their row or their column.

    The spacing is measured from the returns, so one `radius` suits any LiDAR and any camera.
    """
    dilated = max_filter(occupied, 1, 1)
    no_gap = float(sum(dilated.shape[-2:]))
    vertical, horizontal = _measure_gaps(dilated, no_gap), _measure_gaps(dilated.transpose(2, 3), no_gap)
    gap, distance = (torch.minimum(a, b.transpose(2, 3)) for a, b in zip(vertical, horizontal, strict=True))
    spacing = _average_pixels((gap < no_gap).float()) / occupancy
    is_bridged = gap <= (radius * spacing).clamp(max=no_gap - 1)
    scanned = (is_bridged | (distance <= (spacing / 2).clamp(max=MAX_MARGIN_BLOCKS))).float()
    # With a long focal length, whole columns fall between a ring's returns. Morphological closing fills them.
    return -max_filter(-max_filter(scanned, 2, 2), 2, 2)


def _measure_gaps(occupied: Tensor, sentinel: float) -> tuple[Tensor, Tensor]:
    """Return the vertical gap around each block, and the distance to its nearer end; `sentinel` for none."""
    row = get_row_indices(occupied)
    up, down = (torch.where(end >= 0, (row - end).abs(), sentinel) for end in find_adjacent_rows(occupied))
    return (up + down) * (1 - occupied), torch.minimum(up, down)


def _find_holes(occupied: Tensor, spacing: Tensor, radius: Tensor) -> Tensor:
    """Return 1 for cells in regions that returned nothing, such as a black car. Maps are (N, 1, h, w).

    The surrounding returns belong to the background, so they do not constrain such a region's depth. A cell
    is in a hole if the density of its rows predicts about `radius` returns in the narrow vertical strip that
    extends from it to the next return above and below.
    """
    height, width = occupied.shape[2:]
    strip_width = (1.5 * spacing).round().clamp(min=2)
    prefix_sums = F.pad(occupied.cumsum(3), [1, 0])
    strip_start = torch.arange(width, device=occupied.device) - (strip_width / 2).floor()
    start_sums, end_sums = (
        prefix_sums.gather(3, column.clamp(0, width).long().expand(-1, -1, height, -1))
        for column in (strip_start, strip_start + strip_width)
    )
    occupied_strips = (end_sums - start_sums).sign()
    upper, lower = find_adjacent_rows(occupied_strips)

    column_sums = occupied.sum(2, keepdim=True)
    column_count = _sum_pixels(column_sums.sign()).clamp(min=1)
    row_sums = F.pad(occupied.sum(3, keepdim=True).cumsum(2), [0, 0, 1, 0])
    row_sums = row_sums.expand(-1, -1, -1, width) / column_count
    expected = row_sums.gather(2, (lower % (height + 1)).long()) - row_sums.gather(2, (upper + 1).long())
    # Density decreases toward the sides of a wide-angle image, and of some scan patterns.
    window = (1, 2 * DENSITY_RADIUS_CELLS + 1)
    density = F.avg_pool2d(column_sums, window, 1, (0, DENSITY_RADIUS_CELLS), False, False)
    density = (density * column_count / _sum_pixels(column_sums).clamp(min=1)).clamp(max=1)
    # Scattered returns leave longer random gaps than rings do.
    threshold = radius * (0.6 + 0.08 * spacing)
    holes = (expected * (strip_width * density) - threshold).relu().sign() * (1 - occupied_strips)
    # The strip misses a hole's border cells, so holes are dilated. The sky is not, which would mask poles.
    dilated = max_filter(holes * (upper + 1).sign(), 0, 1)
    # A strip of two cells is offset to the left, so the hole extends one more cell in that direction.
    return torch.maximum(torch.maximum(holes, dilated), F.pad(dilated[..., 1:], [0, 1]))


def _average_pixels(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


def _sum_pixels(x: Tensor) -> Tensor:
    return x.sum((2, 3), keepdim=True)
