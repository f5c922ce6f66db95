"""Finds the nearest occupied cell above and below each cell of a mask."""

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.models.ops.dispatch import can_use_cpu_kernel
from depth_completion_ros.utils.jit import jit_compile


def get_row_indices(like: Tensor) -> Tensor:
    """Return 0 to H - 1 as (H, 1) float32, which broadcasts against `like` (N, C, H, W)."""
    return torch.arange(like.shape[2], device=like.device, dtype=torch.float32)[:, None]


def find_adjacent_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row of the last occupied cell at or above each cell, and of the first below it; -1 for none.

    Maps are (N, 1, H, W) float32, and `mask` is 1 for occupied cells and 0 elsewhere.
    """
    if can_use_cpu_kernel(mask):
        above, below = mask.new_empty(2, *mask.shape, dtype=torch.float32)
        _scan_columns(mask.float().contiguous().numpy()[:, 0], above.numpy()[:, 0], below.numpy()[:, 0])
        return above, below
    # A prefix sum ranks the occupied cells, and a table maps rank to row. Unlike a running maximum, it takes
    # one scan for both directions, and TensorRT supports its operators. Empty cells write to an unused entry.
    batch_size, _, height, width = mask.shape
    rank = mask.float().cumsum(2).long()
    table = mask.new_full((batch_size, 1, height + 3, width), -1, dtype=torch.float32)
    table = table.scatter(2, torch.where(mask > 0, rank, height + 2), get_row_indices(rank).expand_as(rank))
    return table.gather(2, rank), table[:, :, 1:].gather(2, rank)


@jit_compile
def _scan_columns(mask: np.ndarray, above: np.ndarray, below: np.ndarray) -> None:
    batch_size, height, width = mask.shape
    for sample in range(batch_size):
        for column in range(width):
            above[sample, 0, column] = mask[sample, 0, column] - 1
            below[sample, height - 1, column] = -1
        for row in range(1, height):
            for column in range(width):
                previous = above[sample, row - 1, column]
                above[sample, row, column] = np.float32(row) if mask[sample, row, column] else previous
        for row in range(height - 1, 0, -1):
            for column in range(width):
                previous = below[sample, row, column]
                below[sample, row - 1, column] = np.float32(row) if mask[sample, row, column] else previous
