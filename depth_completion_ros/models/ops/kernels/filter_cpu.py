"""Per-pixel filters on the CPU, forward and backward.

All tensors are channels-last, like the adjacent convolutions. The features are first copied into
padded float32 images of eight channels each, so that a tap is one load and one multiply-add.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.models.ops.dispatch import is_traced
from depth_completion_ros.models.ops.kernels import simd
from depth_completion_ros.models.ops.kernels.simd import LANE_COUNT, get_buffer, load_vector, store_vector
from depth_completion_ros.models.ops.strides import allocate_channels_last, to_channels_last
from depth_completion_ros.utils.jit import jit_compile, jit_inline

PADDING = 3
"""The radius of the largest filter, which is 7x7."""


@jit_inline
def _filter_window(padded, center, pitch, taps, first_tap, size):
    """Apply one filter at one pixel. One accumulator per row allows instruction-level parallelism."""
    corner = center - size // 2 * (pitch + LANE_COUNT)
    result = simd.load_splat(taps, first_tap) * 0
    for i in range(size):
        offset, tap = corner + i * pitch, first_tap + i * size
        row = load_vector(padded, offset) * simd.load_splat(taps, tap)
        for j in range(1, size):
            row += load_vector(padded, offset + j * LANE_COUNT) * simd.load_splat(taps, tap + j)
        result += row
    return result


@jit_inline
def _filter_pixel(padded, center, pitch, taps, sizes, maps):
    first_tap = 0
    for index in range(len(sizes)):
        # A call with a constant size lets the compiler unroll its loops.
        if sizes[index] == 3:
            filtered = _filter_window(padded, center, pitch, taps, first_tap, 3)
        elif sizes[index] == 5:
            filtered = _filter_window(padded, center, pitch, taps, first_tap, 5)
        else:
            filtered = _filter_window(padded, center, pitch, taps, first_tap, 7)
        store_vector(maps, index * LANE_COUNT, filtered)
        first_tap += sizes[index] ** 2


@jit_inline
def _copy_vectors(source, source_start, target, target_start, count):
    """Copy `count` elements. The last vector overlaps the previous one, to stay within bounds."""
    for index in range(0, count, LANE_COUNT):
        offset = min(index, count - LANE_COUNT)
        store_vector(target, target_start + offset, load_vector(source, source_start + offset))


@jit_inline
def _get_offset(group, y, x, height, width):
    return ((group * (height + 2 * PADDING) + y + PADDING) * (width + 2 * PADDING) + x + PADDING) * LANE_COUNT


@jit_compile
def _pad_features(features, stride, shape, padded):
    height, width, channels = shape
    for y in range(height):
        for group in range(channels // LANE_COUNT):
            for x in range(width):
                value = load_vector(features, (y * width + x) * stride + group * LANE_COUNT)
                store_vector(padded, _get_offset(group, y, x, height, width), value)


@jit_compile
def _forward(padded, taps, gates, stride, sizes, shape, scratch, out):
    height, width, channels, bands, tap_count = shape
    local_taps, maps = scratch
    pitch = (width + 2 * PADDING) * LANE_COUNT
    for y in range(height):
        for x in range(width):
            pixel = y * width + x
            _copy_vectors(taps, pixel * stride, local_taps, 0, tap_count)
            for group in range(channels // LANE_COUNT):
                center = _get_offset(group, y, x, height, width)
                _filter_pixel(padded, center, pitch, local_taps, sizes, maps)
                for band in range(bands):
                    gate = (pixel * bands + band) * len(sizes)
                    mixed = load_vector(maps, 0) * simd.load_splat(gates, gate)
                    for index in range(1, len(sizes)):
                        mixed += load_vector(maps, index * LANE_COUNT) * simd.load_splat(gates, gate + index)
                    store_vector(out, (pixel * bands + band) * channels + group * LANE_COUNT, mixed)


@jit_compile
def _backward(padded, taps, gates, stride, sizes, shape, scratch, grad, padded_grad, taps_grad, gates_grad):
    height, width, channels, bands, tap_count = shape
    local_taps, maps = scratch
    pitch = (width + 2 * PADDING) * LANE_COUNT
    local_grad = np.empty(tap_count, np.float32)
    for y in range(height):
        for x in range(width):
            pixel = y * width + x
            _copy_vectors(taps, pixel * stride, local_taps, 0, tap_count)
            local_grad[:] = 0
            for group in range(channels // LANE_COUNT):
                center = _get_offset(group, y, x, height, width)
                _filter_pixel(padded, center, pitch, local_taps, sizes, maps)
                tap = 0
                for index, size in enumerate(sizes):
                    map_grad = load_vector(maps, 0) * 0
                    for band in range(bands):
                        gate = (pixel * bands + band) * len(sizes) + index
                        upstream = load_vector(grad, (pixel * bands + band) * channels + group * LANE_COUNT)
                        map_grad += upstream * simd.load_splat(gates, gate)
                        gates_grad[gate] += simd.sum_lanes(upstream * load_vector(maps, index * LANE_COUNT))
                    for i in range(size):
                        for j in range(size):
                            offset = center + (i - size // 2) * pitch + (j - size // 2) * LANE_COUNT
                            value = load_vector(padded, offset)
                            local_grad[np.uint64(tap)] += simd.sum_lanes(map_grad * value)
                            term = map_grad * simd.load_splat(local_taps, tap)
                            store_vector(padded_grad, offset, load_vector(padded_grad, offset) + term)
                            tap += 1
            _copy_vectors(local_grad, 0, taps_grad, pixel * tap_count, tap_count)


def _pack_arguments(x: Tensor, taps: Tensor, gates: Tensor, sizes: list[int]) -> tuple[Tensor, list[tuple]]:
    """Return the padded features, and per sample the leading arguments of `_forward` and `_backward`."""
    batch_size, channels, height, width = x.shape
    padded_size = height + 2 * PADDING, width + 2 * PADDING
    padded = torch.zeros(batch_size, channels // LANE_COUNT, *padded_size, LANE_COUNT, dtype=torch.float32)
    for features, target in zip(to_channels_last(x), padded, strict=True):
        _pad_features(get_buffer(features), features.stride(2), (height, width, channels), get_buffer(target))
    taps, gates = to_channels_last(taps), gates.permute(0, 3, 4, 1, 2).contiguous()
    scratch = np.empty(taps.shape[1], np.float32), np.empty(len(sizes) * LANE_COUNT, np.float32)
    shared = np.array(sizes), (height, width, channels, gates.shape[3], taps.shape[1]), scratch
    samples = zip(padded, taps, gates, strict=True)
    return padded, [(*map(get_buffer, sample), taps.stride(3), *shared) for sample in samples]


def _allocate_output(x: Tensor, taps: Tensor, gates: Tensor, sizes: list[int]) -> Tensor:
    return allocate_channels_last(taps, gates.shape[1] * x.shape[1])


def _compute_output(x: Tensor, taps: Tensor, gates: Tensor, sizes: list[int]) -> Tensor:
    out = _allocate_output(x, taps, gates, sizes)
    for arguments, target in zip(_pack_arguments(x, taps, gates, sizes)[1], out, strict=True):
        _forward(*arguments, get_buffer(target))
    return out


def _allocate_gradients(x: Tensor, taps: Tensor, gates: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    grads = [allocate_channels_last(like, like.shape[1]) for like in (x, taps, gates.flatten(1, 2))]
    return grads[0], grads[1], grads[2].unflatten(1, gates.shape[1:3])


# The schemas are explicit, because torch 2.5 cannot infer them from these annotations.
@torch.library.custom_op(
    "depth_completion::filter_bank_cpu_backward",
    mutates_args=(),
    schema="(Tensor x, Tensor taps, Tensor gates, Tensor grad, int[] sizes) -> (Tensor, Tensor, Tensor)",
)
def _compute_gradients(
    x: Tensor, taps: Tensor, gates: Tensor, grad: Tensor, sizes: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    padded, samples = _pack_arguments(x, taps, gates, sizes)
    padded_grad = torch.zeros_like(padded)
    x_grad, taps_grad, gates_grad = _allocate_gradients(x, taps, gates)
    grad = allocate_channels_last(taps, grad.shape[1]).copy_(grad)
    for arguments, *gradients in zip(samples, grad, padded_grad, taps_grad, gates_grad.zero_(), strict=True):
        _backward(*arguments, *map(get_buffer, gradients))
    cropped = padded_grad[:, :, PADDING:-PADDING, PADDING:-PADDING]
    x_grad.unflatten(1, (-1, LANE_COUNT)).copy_(cropped.permute(0, 1, 4, 2, 3))
    return x_grad, taps_grad, gates_grad


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.sizes = inputs
    ctx.save_for_backward(*tensors)


def _backward_operator(ctx: Any, grad: Tensor) -> tuple:
    return *_compute_gradients(*ctx.saved_tensors, grad, ctx.sizes), None


_operator = torch.library.custom_op(
    "depth_completion::filter_bank_cpu",
    _compute_output,
    mutates_args=(),
    schema="(Tensor x, Tensor taps, Tensor gates, int[] sizes) -> Tensor",
)
_operator.register_fake(_allocate_output)
_compute_gradients.register_fake(_allocate_gradients)
_operator.register_autograd(_backward_operator, setup_context=_setup_context)


def apply_filter_bank(x: Tensor, taps: Tensor, gates: Tensor | None, sizes: Sequence[int]) -> Tensor:
    """See `dynamic_filter.apply_filter_bank`. The channel count must be a multiple of `LANE_COUNT`."""
    if gates is None:
        gates = torch.eye(len(sizes))[..., None, None].expand(len(x), -1, -1, *x.shape[2:])
    # The first call of a registered operator imports torch's compiler, which would delay the first frame.
    run = _operator if torch.is_grad_enabled() or is_traced(x) else _compute_output
    return run(x, taps, gates.float(), list(sizes))
