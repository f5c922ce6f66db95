"""Pooling and resizing of maps (N, C, H, W). On the CPU, OpenCV is 3 to 50 times as fast as torch."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.models.ops.dispatch import can_use_cpu_kernel


def average_pool(x: Tensor, block_height: int, block_width: int) -> Tensor:
    """Return the mean of each block. H and W must be multiples of the block size."""
    if not _can_use_opencv(x):
        return F.avg_pool2d(x, (block_height, block_width))
    # OpenCV vectorizes halving, but no other block mean.
    while block_height > 1 or block_width > 1:
        step_y, step_x = min(block_height, 2), min(block_width, 2)
        x = resize_bilinear(x, (x.shape[2] // step_y, x.shape[3] // step_x))
        block_height, block_width = block_height // step_y, block_width // step_x
    return x


def max_pool(x: Tensor, block_height: int, block_width: int) -> Tensor:
    """Return the maximum of each block. H and W must be multiples of the block size."""
    if not _can_use_opencv(x):
        return F.max_pool2d(x, (block_height, block_width))
    x = x.unflatten(2, (-1, block_height)).amax(3)
    return _dilate_planes(x, (1, block_width), anchor=(0, 0))[..., ::block_width].contiguous()


def max_filter(x: Tensor, radius_y: int, radius_x: int) -> Tensor:
    """Return the maximum within `radius_y` rows and `radius_x` columns of each pixel."""
    size = 2 * radius_y + 1, 2 * radius_x + 1
    if _can_use_opencv(x):
        return _dilate_planes(x, size, anchor=(-1, -1))
    if min(radius_y, radius_x) > 2:
        return max_filter(max_filter(x, radius_y, 0), 0, radius_x)
    return F.max_pool2d(x, size, 1, (radius_y, radius_x))


def resize_bilinear(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `x` to `size`, a height and a width."""
    if not _can_use_opencv(x):
        return F.interpolate(x, list(size), mode="bilinear")
    return _resize_planes(x, size, cv2.INTER_LINEAR)


def repeat_pixels(x: Tensor, block_height: int, block_width: int) -> Tensor:
    """Upsample `x` by expanding each pixel to a block."""
    height, width = x.shape[2], x.shape[3] * block_width
    if not _can_use_opencv(x):
        return F.interpolate(x, [height * block_height, width])
    x = _resize_planes(x, (height, width), cv2.INTER_NEAREST)
    return x[:, :, :, None].expand(-1, -1, -1, block_height, -1).flatten(2, 3)


def _resize_planes(x: Tensor, size: Sequence[int], mode: int) -> Tensor:
    return _map_planes(x, size, lambda plane, out: cv2.resize(plane, (size[1], size[0]), out, 0, 0, mode))


def _dilate_planes(x: Tensor, size: tuple[int, int], anchor: tuple[int, int]) -> Tensor:
    kernel = np.ones(size, np.uint8)
    return _map_planes(x, x.shape[2:], lambda plane, out: cv2.dilate(plane, kernel, out, anchor))


def _can_use_opencv(x: Tensor) -> bool:
    return can_use_cpu_kernel(x) and x.dtype == torch.float32 and not x.requires_grad


def _map_planes(x: Tensor, size: Sequence[int], write: Callable[[np.ndarray, np.ndarray], object]) -> Tensor:
    result = x.new_empty(*x.shape[:2], *size)
    for plane, out in zip(x.flatten(0, 1).numpy(), result.flatten(0, 1).numpy(), strict=True):
        write(plane, out)
    return result
