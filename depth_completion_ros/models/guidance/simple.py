"""Additive and concatenating fusion, and the base class of the guided filters."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.layers import Conv


class Add(nn.Module):
    """Element-wise addition, through a 1x1 convolution if the widths differ."""

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__()
        is_same_width = channels == guide_channels
        self.project = nn.Identity() if is_same_width else Conv(guide_channels, channels, size=1, relu=False)

    def forward(self, depth: Tensor, guide: Tensor, skip: Tensor) -> Tensor:
        return depth + self.project(guide)


class Concat(nn.Module):
    """Concatenation, and a 3x3 convolution back to the width of depth."""

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__()
        self.mix = Conv(channels + guide_channels, channels, norm=config.batch_norm)

    def forward(self, depth: Tensor, guide: Tensor, skip: Tensor) -> Tensor:
        return self.mix(torch.cat([depth, guide], 1))


class GuidedFilter(nn.Module):
    """Filters depth features with `tap_count` coefficients per pixel, from the image features.

    A subclass's `apply_filter` is its paper's equation, without bias. The result passes through batch
    norm and ReLU, and is added to the features.
    """

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig, tap_count: int) -> None:
        super().__init__()
        self.size = config.filter_size
        self.generate = nn.Conv2d(guide_channels, tap_count, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels) if config.batch_norm else nn.Identity()
        with torch.no_grad():
            self.generate.weight.div_(self.size)  # the sum over a window starts no larger than one tap

    def forward(self, depth: Tensor, guide: Tensor, skip: Tensor) -> Tensor:
        return depth + F.relu(self.norm(self.apply_filter(depth, guide).to(depth.dtype)))

    def apply_filter(self, depth: Tensor, guide: Tensor) -> Tensor:
        raise NotImplementedError

    def visualize_guidance(self, depth: Tensor, guide: Tensor) -> dict[str, Tensor]:
        """Return the channel sum of the adaptors as an image (N, 1, H, W) in 0..1, as in the DGDF paper."""
        total = self.generate(guide).sum(1, keepdim=True)
        return {"adaptors": (total - total.min()) / (total.max() - total.min()).clamp_min(1e-12)}


def shift_padded(padded: Tensor, size: int) -> Iterator[Tensor]:
    """Yield the `size`**2 shifted views of a map that is padded by `size` // 2, in row-major order."""
    height, width = (int(length) - size + 1 for length in padded.shape[-2:])
    for row, column in itertools.product(range(size), repeat=2):
        yield padded[..., row : row + height, column : column + width]


def shift_map(x: Tensor, size: int) -> Iterator[Tensor]:
    """Yield `x` (..., H, W) shifted by each offset of a `size` x `size` window, with zero padding."""
    return shift_padded(F.pad(x, [size // 2] * 4), size)


def sum_products(pairs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    products = (first * second for first, second in pairs)
    return sum(products, next(products))
