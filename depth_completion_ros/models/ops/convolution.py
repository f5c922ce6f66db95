"""Convolutions with a fused shortcut and activation."""

import torch
import torch.nn.functional as F
from torch import Tensor, backends

from depth_completion_ros.models.ops.dispatch import can_use_cpu_kernel, can_use_inference_kernel

# oneDNN applies the shortcut and ReLU while the result is in registers. Inductor calls the same operator.
_HAS_ONEDNN_FUSION = backends.mkldnn.is_available() and backends.cpu.get_cpu_capability().startswith("AVX")


def apply_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, shortcut: Tensor | None, stride: int, relu: bool
) -> Tensor:
    """Return relu(conv(x) + bias + shortcut) for `x` (N, C, H, W), an odd kernel and "same" zero padding."""
    padding = int(weight.shape[-1]) // 2
    if not (_HAS_ONEDNN_FUSION and can_use_inference_kernel(x) and x.dtype == weight.dtype):
        return add_and_activate(F.conv2d(x, weight, bias, stride, padding), shortcut, relu)
    fused, shape = torch.ops.mkldnn._convolution_pointwise, ([padding] * 2, [stride] * 2, [1, 1], 1)
    if shortcut is None:
        return fused.default(x, weight, bias, *shape, "relu" if relu else "none", [], "")
    return fused.binary(x, shortcut, weight, bias, *shape, "add", None, "relu" if relu else None, [], None)


def add_and_activate(x: Tensor, shortcut: Tensor | None, relu: bool) -> Tensor:
    """Add `shortcut`, if any, to `x`, and apply ReLU if `relu` is set. Modifies `x` in place."""
    if shortcut is not None:
        x = x.add_(shortcut)
    return x.relu_() if relu else x


def generate_taps(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve `x` (N, C, H, W) with the 1x1 `weight` (O, C). The result is planar, except on the CPU."""
    if can_use_cpu_kernel(x, traceable=True):
        return apply_convolution(x, weight[..., None, None], None, None, 1, relu=False)
    return torch.bmm(weight.expand(len(x), -1, -1), x.flatten(2)).unflatten(2, x.shape[2:])
