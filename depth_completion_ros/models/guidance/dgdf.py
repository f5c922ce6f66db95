"""Decomposed Guided Dynamic Filters (DGDF): image-generated adaptors, times a spatially shared component.

No scheme materializes the per-pixel, per-channel filter, in the forward or the backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.guidance.simple import GuidedFilter, shift_map, shift_padded, sum_products
from depth_completion_ros.models.ops.dynamic_filter import apply_filter_bank


class SchemeA(GuidedFilter):
    """W[p, d, c] = sum over m of A[p, d, m] D[m, c]: filter with each base, then mix channel by channel."""

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__(channels, guide_channels, config, config.bases * config.filter_size**2)
        self.component = nn.Parameter(torch.randn(config.bases, channels, 1, 1) / config.bases**0.5)

    def apply_filter(self, depth: Tensor, guide: Tensor) -> Tensor:
        bases = self.generate(guide).split(self.size**2, 1)
        filtered = (apply_filter_bank(depth, taps, [self.size]) for taps in bases)
        return sum_products(zip(filtered, self.component.to(depth.dtype).unbind(), strict=True))


class SchemeB(GuidedFilter):
    """W[p, d, c] = A[p, d] D[d, c]: a static depth-wise filter under spatial attention."""

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__(channels, guide_channels, config, config.filter_size**2)
        self.component = nn.Parameter(torch.randn(self.size**2, channels, 1, 1))

    def apply_filter(self, depth: Tensor, guide: Tensor) -> Tensor:
        adaptors = self.generate(guide).to(depth.dtype)
        return _AttendedDepthwise.apply(depth, adaptors, self.component.to(depth.dtype), self.size)


class SchemeBChannel(GuidedFilter):
    """W[p, d, c] = A[p, c] D[d, c]: a static depth-wise filter under channel attention at each pixel."""

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__(channels, guide_channels, config, channels)
        self.component = nn.Parameter(torch.randn(channels, 1, self.size, self.size))

    def apply_filter(self, depth: Tensor, guide: Tensor) -> Tensor:
        filtered = F.conv2d(depth, self.component, padding=self.size // 2, groups=len(self.component))
        return self.generate(guide) * filtered


class _AttendedDepthwise(torch.autograd.Function):
    """Scheme B's filter. Autograd would keep a product per offset: as much memory as the whole filter.

    Its taps differ by channel, so the shared dynamic filter does not apply.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, adaptors: Tensor, component: Tensor, size: int) -> Tensor:
        ctx.save_for_backward(x, adaptors, component)
        ctx.size = size
        weighted = (shifted * weight for shifted, weight in zip(shift_map(x, size), component, strict=True))
        return sum_products(zip(weighted, adaptors.split(1, 1), strict=True))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        x, adaptors, component = ctx.saved_tensors
        size, radius = ctx.size, ctx.size // 2
        x_gradient = F.pad(torch.zeros_like(x), [radius] * 4)
        adaptor_gradients, component_gradients = [], []
        terms = shift_map(x, size), shift_padded(x_gradient, size), adaptors.split(1, 1), component
        for shifted, shifted_gradient, adaptor, weight in zip(*terms, strict=True):
            shifted_gradient.addcmul_(gradient * adaptor, weight)
            product = gradient * shifted
            adaptor_gradients.append((product * weight).sum(1))
            component_gradients.append((product * adaptor).sum((0, 2, 3))[:, None, None])
        cropped = x_gradient[..., radius:-radius, radius:-radius]
        return cropped, torch.stack(adaptor_gradients, 1), torch.stack(component_gradients), None
