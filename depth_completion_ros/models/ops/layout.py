"""Data movement operators: between planar and channels-last layout, and between pyramid levels.

A phase is one of the `stride` x `stride` pixels of a cell.
"""

# mypy: allow-untyped-defs

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.models.ops.dispatch import KERNEL_DTYPES, can_use_inference_kernel
from depth_completion_ros.models.ops.kernels.simd import LANE_COUNT, get_buffer, load_vector, store_vector
from depth_completion_ros.models.ops.strides import allocate_channels_last
from depth_completion_ros.utils.jit import jit_compile


def pack_features(fine: Tensor, coarse: Tensor | None, stride: int, weight: Tensor) -> Tensor:
    """Build a convolution's input (N, C, H / stride, W / stride), in the dtype and layout of its `weight`.

    The channels are the phases of `fine` (N, F, H, W), then those of `coarse`, then zeros.
    """
    channels, is_channels_last = weight.shape[1], weight.stride(1) == 1
    is_supported = fine.dtype == torch.float32 and weight.dtype in KERNEL_DTYPES
    if not (
        can_use_inference_kernel(fine) and is_channels_last and is_supported and channels % LANE_COUNT == 0
    ):
        x = F.pixel_unshuffle(fine.to(weight.dtype), stride)
        x = x if coarse is None else torch.cat([x, coarse.to(weight.dtype)], 1)
        x = F.pad(x, [0, 0, 0, 0, 0, channels - x.shape[1]]) if x.shape[1] < channels else x
        return x.to(weight.dtype, memory_format=torch.channels_last if is_channels_last else None)
    batch_size, plane_count, height, width = fine.shape
    coarse = torch.empty(batch_size, 0, 0, 0) if coarse is None else coarse.contiguous()
    out = weight.new_empty(batch_size, height // stride, width // stride, channels)
    row = np.zeros((width // stride, channels), np.float32)
    for x, planes, target in zip(fine, coarse.numpy(), out, strict=True):
        _interleave_planes(get_buffer(x), x.stride(), plane_count, planes, stride, row, get_buffer(target))
    return out.permute(0, 3, 1, 2)


@jit_compile
def _interleave_planes(fine, strides, plane_count, coarse, stride, row, out):
    width = len(row)
    for y in range(len(out) // row.size):
        for channel in range(plane_count * stride**2):
            plane, phase = divmod(channel, stride**2)
            source_y, source_x = y * stride + phase // stride, phase % stride
            offset = plane * strides[0] + source_y * strides[1] + source_x * strides[2]
            for x in range(width):
                row[x, channel] = fine[np.uint64(offset + x * stride * strides[2])]
        for plane in range(len(coarse)):
            channel = np.uint64(plane_count * stride**2 + plane)
            for x in range(width):
                row[x, channel] = coarse[plane, y, x]
        for index in range(0, row.size, LANE_COUNT):
            store_vector(out, y * row.size + index, load_vector(row, index))


def pixel_shuffle(x: Tensor, stride: int) -> Tensor:
    """`F.pixel_shuffle` of `x` (N, C * stride**2, H, W), with a contiguous result for any input layout."""
    batch_size, channels, height, width = x.shape
    if can_use_inference_kernel(x) and stride == 2 and x.is_contiguous(memory_format=torch.channels_last):
        out = x.new_empty(batch_size, channels // 4, 2 * height, 2 * width)
        # Two horizontally adjacent phases stay adjacent, so they are copied as one element of twice the size.
        pair_dtype = np.int32 if x.element_size() == 2 else np.int64
        for cells, planes in zip(x, out, strict=True):
            source, target = get_buffer(cells).view(pair_dtype), get_buffer(planes).view(pair_dtype)
            _deinterleave_rows(source.reshape(height, width, -1), target.reshape(-1, 2 * height, width))
        return out
    cells = x.unflatten(1, (-1, stride, stride)).permute(0, 1, 4, 2, 5, 3)
    return cells.contiguous().flatten(4, 5).flatten(2, 3)


@jit_compile
def _deinterleave_rows(cells, planes):
    for y in range(cells.shape[0]):
        for index in range(cells.shape[2]):
            channel, row = np.uint64(index // 2), np.uint64(2 * y + index % 2)
            for x in range(cells.shape[1]):
                planes[channel, row, x] = cells[y, x, index]


def add_upsampled(coarse: Tensor, fine: Tensor) -> Tensor:
    """Return `fine` (N, C, 2H, 2W) plus `coarse` (N, C, H, W), upsampled by nearest neighbor."""
    batch_size, channels, height, width = fine.shape
    is_channels_last = all(x.is_contiguous(memory_format=torch.channels_last) for x in (coarse, fine))
    is_supported = is_channels_last and coarse.dtype == fine.dtype
    if not (can_use_inference_kernel(fine) and is_supported and channels % LANE_COUNT == 0):
        cells = fine.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        cells = cells + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
        return cells.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
    out = allocate_channels_last(fine, channels)
    _add_upsampled(*map(get_buffer, (coarse, fine, out)), batch_size * height, width, channels)
    return out


@jit_compile
def _add_upsampled(coarse, fine, out, row_count, width, channels):
    for y in range(row_count):
        for x in range(width):
            target, source = (y * width + x) * channels, (y // 2 * (width // 2) + x // 2) * channels
            for i in range(0, channels, LANE_COUNT):
                store_vector(out, target + i, load_vector(fine, target + i) + load_vector(coarse, source + i))
