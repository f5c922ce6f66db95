"""Fuses an elementwise function into one pass on the CPU, where torch makes one pass per operator."""

# mypy: allow-untyped-defs

from collections.abc import Callable
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from depth_completion_ros.models.ops.dispatch import can_use_inference_kernel
from depth_completion_ros.models.ops.kernels.simd import LANE_COUNT, get_buffer, load_vectors, store_vectors
from depth_completion_ros.utils.jit import jit_compile


def fuse_elementwise(function: Callable[..., tuple[Tensor, ...]], output_count: int) -> Callable[..., Any]:
    """Wrap `function`, which takes maps that broadcast to the first and returns `output_count` float32 maps.

    It may use only the operators that `simd` overloads. Without a CPU kernel, it runs on tensors.
    """
    register_jitable(function)

    def apply_rows(inputs, strides, height, width, outputs, output_strides):
        for y in range(height):
            for start in range(0, width, LANE_COUNT):
                x = min(start, width - LANE_COUNT)
                store_vectors(outputs, output_strides, y, x, function(*load_vectors(inputs, strides, y, x)))

    apply_rows.__qualname__ = function.__qualname__
    kernel = jit_compile(apply_rows)

    def apply_fused(*maps: Tensor) -> tuple[Tensor, ...]:
        width = maps[0].shape[-1]
        if not (all(map(can_use_inference_kernel, maps)) and width >= LANE_COUNT):
            return function(*(x.float() for x in maps))
        inputs = [x.expand(maps[0].shape).reshape(-1, width) for x in maps]
        inputs = [x if x.stride(1) == 1 else x.contiguous() for x in inputs]
        outputs = tuple(torch.empty(maps[0].shape, dtype=torch.float32) for _ in range(output_count))
        sources, targets = tuple(map(get_buffer, inputs)), tuple(map(get_buffer, outputs))
        strides = tuple(x.stride(0) for x in inputs)
        kernel(sources, strides, len(inputs[0]), width, targets, (width,) * output_count)
        return outputs

    return apply_fused
