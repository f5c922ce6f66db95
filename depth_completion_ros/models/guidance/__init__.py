"""Guidance modules, which fuse image features into depth features.

Each is built as `Module(channels, guide_channels, config)` and called as `module(depth, guide, skip)`,
on (N, C, H, W) features of one resolution. It returns features shaped like `depth`.
"""

from collections.abc import Callable

from torch import nn

from depth_completion_ros.errors import InputError
from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.guidance.dgdf import SchemeA, SchemeB, SchemeBChannel
from depth_completion_ros.models.guidance.grm import GuidedRefinement
from depth_completion_ros.models.guidance.guidenet import FactorizedFilter, NaiveFilter
from depth_completion_ros.models.guidance.simple import Add, Concat

GUIDANCE: dict[str, Callable[[int, int, NetworkConfig], nn.Module]] = {
    "grm": GuidedRefinement,
    "dgdf-a": SchemeA,
    "dgdf-b": SchemeB,
    "dgdf-b-channel": SchemeBChannel,
    "guidenet": FactorizedFilter,
    "naive": NaiveFilter,
    "add": Add,
    "concat": Concat,
}


def build_guidance(channels: int, guide_channels: int, config: NetworkConfig) -> nn.Module:
    """Build the module that `config.guidance` names, for the given depth and image channel counts."""
    if config.guidance not in GUIDANCE:
        raise InputError(f"unknown guidance {config.guidance!r}; choose from {', '.join(GUIDANCE)}")
    return GUIDANCE[config.guidance](channels, guide_channels, config)
