"""Per-pixel filters of up to three sizes in one pass, forward and backward, without unfolding.

Features are channels-last, so a thread loads its channels as one vector. Taps and gates are planes,
so neighboring pixels share a cache line. A program owns BLOCK_P pixels with all their channels.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from depth_completion_ros.models.ops.strides import allocate_channels_last, to_channels_last


@triton.jit
def _locate_tile(height, width, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    pixel = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    channel = tl.arange(0, BLOCK_C)[None, :]
    return tl.program_id(1).to(tl.int64), pixel, pixel // width, pixel % width, channel


@triton.jit
def _is_inside(row, column, height, width):
    return (row >= 0) & (row < height) & (column >= 0) & (column < width)


@triton.jit
def _add_tap(total, value, taps, plane, mask, K: tl.constexpr, DY: tl.constexpr, DX: tl.constexpr):
    R: tl.constexpr = K // 2
    if (K > 0) & (DY * DY <= R * R) & (DX * DX <= R * R):
        total += value * tl.load(taps + ((DY + R) * K + DX + R) * plane, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def _forward_kernel(
    x, taps, gates, out, height, width, x_stride, taps_stride,
    C: tl.constexpr, K0: tl.constexpr, K1: tl.constexpr, K2: tl.constexpr, S: tl.constexpr, R: tl.constexpr,
    BANDS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    sample, pixel, row, column, channel = _locate_tile(height, width, C, BLOCK_P, BLOCK_C)
    plane = tl.cast(height, tl.int64) * width
    pixel_mask = pixel < plane
    x += sample * plane * x_stride + pixel * x_stride + channel
    taps += sample * taps_stride + pixel
    y0 = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    y1 = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    y2 = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for dy in tl.static_range(-R, R + 1):
        for dx in tl.static_range(-R, R + 1):
            mask = _is_inside(row + dy, column + dx, height, width) & (channel < C)
            value = tl.load(x + (dy * width + dx) * x_stride, mask, 0.0).to(tl.float32)
            y0 = _add_tap(y0, value, taps, plane, pixel_mask, K0, dy, dx)
            y1 = _add_tap(y1, value, taps + K0 * K0 * plane, plane, pixel_mask, K1, dy, dx)
            y2 = _add_tap(y2, value, taps + (K0 * K0 + K1 * K1) * plane, plane, pixel_mask, K2, dy, dx)
    store_mask = pixel_mask & (channel < C)
    if BANDS > 0:
        out += (sample * plane + pixel) * (BANDS * C) + channel
        gates += sample * (BANDS * S) * plane + pixel
        for band in tl.static_range(BANDS):
            mixed = y0 * tl.load(gates + band * S * plane, pixel_mask).to(tl.float32)
            if S > 1:
                mixed += y1 * tl.load(gates + (band * S + 1) * plane, pixel_mask).to(tl.float32)
            if S > 2:
                mixed += y2 * tl.load(gates + (band * S + 2) * plane, pixel_mask).to(tl.float32)
            tl.store(out + band * C, mixed, store_mask)
    else:
        out += (sample * plane + pixel) * (S * C) + channel
        tl.store(out, y0, store_mask)
        if S > 1:
            tl.store(out + C, y1, store_mask)
        if S > 2:
            tl.store(out + 2 * C, y2, store_mask)


@triton.jit
def _accumulate_gradients(
    total, x, taps, grad, grad_taps, row, column, channel_mask, height, width, x_stride,
    GRAD_STRIDE: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Stores one size's tap gradients, and adds its term of the feature gradient to `total`."""
    plane = tl.cast(height, tl.int64) * width
    pixel_mask = row < height
    center_grad = tl.load(grad, pixel_mask & channel_mask, 0.0).to(tl.float32)
    # Only the inner loop is unrolled: all 83 taps at once take several times as long to compile.
    for i in range(K):
        for j in tl.static_range(K):
            dy, dx = i - K // 2, j - K // 2
            shift = dy * width + dx
            value = tl.load(
                x + shift * x_stride, _is_inside(row + dy, column + dx, height, width) & channel_mask, 0.0
            )
            tl.store(
                grad_taps + (i * K + j) * plane, tl.sum(center_grad * value, 1, keep_dims=True), pixel_mask
            )
            source_mask = _is_inside(row - dy, column - dx, height, width)
            tap = tl.load(taps + (i * K + j) * plane - shift, source_mask, 0.0).to(tl.float32)
            total += tap * tl.load(grad - shift * GRAD_STRIDE, source_mask & channel_mask, 0.0).to(tl.float32)
    return total


@triton.jit
def _backward_kernel(
    x, taps, grad, grad_x, grad_taps, height, width, x_stride, taps_stride,
    C: tl.constexpr, K0: tl.constexpr, K1: tl.constexpr, K2: tl.constexpr, S: tl.constexpr, R: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    sample, pixel, row, column, channel = _locate_tile(height, width, C, BLOCK_P, BLOCK_C)
    plane = tl.cast(height, tl.int64) * width
    channel_mask = channel < C
    x += sample * plane * x_stride + pixel * x_stride + channel
    grad += (sample * plane + pixel) * (S * C) + channel
    taps += sample * taps_stride + pixel
    grad_taps += sample * (K0 * K0 + K1 * K1 + K2 * K2) * plane + pixel
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for size in tl.static_range(S):
        tap_offset = ((size > 0) * K0 * K0 + (size > 1) * K1 * K1) * plane
        total = _accumulate_gradients(
            total, x, taps + tap_offset, grad + size * C, grad_taps + tap_offset, row, column, channel_mask,
            height, width, x_stride, S * C, (size == 0) * K0 + (size == 1) * K1 + (size == 2) * K2,
        )  # fmt: skip
    tl.store(grad_x + (sample * plane + pixel) * C + channel, total, (pixel < plane) & channel_mask)


def _to_pixel_major(x: Tensor) -> Tensor:
    """The kernels also need the samples to follow one another without a gap."""
    x = to_channels_last(x)
    if len(x) == 1 or x.stride(0) == x.shape[2] * x.stride(2):
        return x
    return allocate_channels_last(x, x.shape[1]).copy_(x)


def _to_planar(taps: Tensor) -> Tensor:
    return taps if taps[0].is_contiguous() else taps.contiguous()


def _launch_kernel(
    kernel: triton.JITFunction, sizes: Sequence[int], *tensors: Tensor, **constants: int
) -> None:
    x, taps = tensors[:2]
    batch_size, channels, height, width = x.shape
    block_c = triton.next_power_of_2(channels)
    # At most 64 pixels for 128 threads: Triton then reloads each tap in the layout of the features,
    # and does not pass it through shared memory.
    block_p = max(2, min(64, 1024 // block_c))
    k0, k1, k2 = (*sizes, 0, 0)[:3]
    kernel[triton.cdiv(height * width, block_p), batch_size](
        *tensors, height, width, x.stride(3), taps.stride(0),
        C=channels, K0=k0, K1=k1, K2=k2, S=len(sizes), R=max(sizes) // 2,
        BLOCK_P=block_p, BLOCK_C=block_c, enable_fp_fusion=True, **constants,
    )  # fmt: skip


def _allocate_output(x: Tensor, taps: Tensor, gates: Tensor | None, sizes: list[int]) -> Tensor:
    return allocate_channels_last(x, x.shape[1] * (len(sizes) if gates is None else gates.shape[1]))


# The schemas are spelled out, because torch 2.5 cannot infer them from these annotations.
@torch.library.custom_op(
    "depth_completion::filter_bank",
    mutates_args=(),
    schema="(Tensor x, Tensor taps, Tensor? gates, int[] sizes) -> Tensor",
)
def filter_bank(x: Tensor, taps: Tensor, gates: Tensor | None, sizes: list[int]) -> Tensor:
    """See `dynamic_filter.apply_filter_bank`. Differentiable only without gates."""
    out = _allocate_output(x, taps, gates, sizes)
    weights, bands = (out, 0) if gates is None else (gates.contiguous(), gates.shape[1])
    _launch_kernel(_forward_kernel, sizes, _to_pixel_major(x), _to_planar(taps), weights, out, BANDS=bands)
    return out


def _allocate_gradients(x: Tensor, taps: Tensor, grad: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    return allocate_channels_last(x, x.shape[1]), taps.new_empty(taps.shape)


@torch.library.custom_op(
    "depth_completion::filter_bank_backward",
    mutates_args=(),
    schema="(Tensor x, Tensor taps, Tensor grad, int[] sizes) -> (Tensor, Tensor)",
)
def _compute_gradients(x: Tensor, taps: Tensor, grad: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    grad_x, grad_taps = _allocate_gradients(x, taps, grad, sizes)
    grad = grad.permute(0, 2, 3, 1).contiguous()
    _launch_kernel(_backward_kernel, sizes, _to_pixel_major(x), _to_planar(taps), grad, grad_x, grad_taps)
    return grad_x, grad_taps


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, taps, _, ctx.sizes = inputs
    ctx.save_for_backward(x, taps)


def _backpropagate(ctx: Any, grad: Tensor) -> tuple:
    return *_compute_gradients(*ctx.saved_tensors, grad, ctx.sizes), None, None


filter_bank.register_fake(_allocate_output)
_compute_gradients.register_fake(_allocate_gradients)
filter_bank.register_autograd(_backpropagate, setup_context=_setup_context)
