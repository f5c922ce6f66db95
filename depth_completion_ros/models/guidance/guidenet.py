"""The guided dynamic filters that DGDF decomposes: the naive form, and GuideNet's factorized one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.guidance.simple import GuidedFilter, shift_map, sum_products

_FIXED_SQUEEZE = 0.25


def infer_squeeze_ratio(declared: float, shapes: Mapping[str, Sequence[int]]) -> float:
    """Infer the squeeze ratio from state-dict `shapes`. Release 0.1 used 0.25, whatever it `declared`."""
    layers = [shape for name, shape in shapes.items() if name.endswith(".squeeze.weight") and len(shape) == 2]

    def is_consistent(ratio: float) -> bool:
        return all(squeezed == _get_squeezed_channels(channels, ratio) for squeezed, channels in layers)

    return _FIXED_SQUEEZE if is_consistent(_FIXED_SQUEEZE) and not is_consistent(declared) else declared


def _get_squeezed_channels(channels: int, ratio: float) -> int:
    return max(1, round(ratio * channels))


class NaiveFilter(GuidedFilter):
    """A full C x C x K x K convolution at every pixel, feasible only for small C."""

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__(channels, guide_channels, config, config.filter_size**2 * channels**2)
        with torch.no_grad():
            self.generate.weight.div_(channels**0.5)

    def apply_filter(self, depth: Tensor, guide: Tensor) -> Tensor:
        channels = int(depth.shape[1])
        taps = self.generate(guide).unflatten(1, (-1, channels, channels))  # (N, offset, out, in, H, W)
        return sum_products(zip(taps.unbind(1), shift_map(depth[:, None], self.size), strict=True)).sum(2)


class FactorizedFilter(GuidedFilter):
    """GuideNet: a filter per pixel and channel, then one C x C mix for the whole image."""

    def __init__(self, channels: int, guide_channels: int, config: NetworkConfig) -> None:
        super().__init__(channels, guide_channels, config, config.filter_size**2 * channels)
        squeezed = _get_squeezed_channels(guide_channels, config.squeeze)
        self.squeeze = nn.Linear(guide_channels, squeezed, bias=False)
        self.excite = nn.Linear(squeezed, channels**2, bias=False)

    def apply_filter(self, depth: Tensor, guide: Tensor) -> Tensor:
        channels = int(depth.shape[1])
        taps = self.generate(guide).split(channels, 1)
        filtered = sum_products(zip(taps, shift_map(depth, self.size), strict=True))
        # Leaky ReLU, since dead units in a narrow squeeze layer would zero the module's output.
        mix = self.excite(nn.functional.leaky_relu(self.squeeze(guide.mean((2, 3))), 0.1))
        return (mix.unflatten(1, (channels, channels)) @ filtered.flatten(2)).view_as(depth)
