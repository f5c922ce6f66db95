"""Named architectures."""

from dataclasses import asdict, replace
from typing import Any

from depth_completion_ros.errors import InputError
from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.network import DepthNetwork

_DEFAULT = NetworkConfig(
    stride=2,
    widths=(16, 32, 64, 64, 64),
    encoder_blocks=(0, 1, 1, 1, 1),
    decoder_blocks=(1, 1, 1, 0, 0),
    guide_widths=(16, 32, 32, 32, 32),
    guide_encoder_blocks=(0, 0, 1, 1, 1),
    guide_decoder_blocks=(0, 0, 1, 0, 0),
    largest_kernel=(5, 7, 7, 7, 7),
    filtered_channels=(8, 8, 16, 32, 32),
)
_SLIM = replace(
    _DEFAULT,
    widths=(16, 32, 48, 64, 64),
    encoder_blocks=(0, 0, 1, 1, 1),
    guide_widths=(16, 32, 48, 64, 64),
    guide_decoder_blocks=(0, 0, 0, 0, 0),
)
_GUIDENET_BACKBONE = NetworkConfig(
    stem_width=32,
    widths=(64, 128, 256, 256, 256),
    guide_widths=(64, 128, 256, 256, 256),
    decoder_blocks=(0, 0, 0, 0, 0),
    guide_decoder_blocks=(0, 0, 0, 0, 0),
    survival=0.5,
    guided_stage="encoder",
)
_GUIDENET_VARIANTS = ("guidenet", "dgdf-a", "dgdf-b", "dgdf-b-channel", "add", "concat")

PRESETS: dict[str, NetworkConfig] = {
    "default": _DEFAULT,
    "slim": _SLIM,
    "grm-paper": NetworkConfig(guide_decoder_blocks=(0, 1, 1, 1, 0), decoder_blocks=(1, 1, 1, 2, 0)),
    **{name: replace(_GUIDENET_BACKBONE, guidance=name) for name in _GUIDENET_VARIANTS},
}


def build_model(name: str = "default", **overrides: Any) -> DepthNetwork:
    """Build an untrained network from the preset `name`. `overrides` replace `NetworkConfig` fields.

    The preset `default` is not the architecture of the shipped weights `default`, which use the preset
    `slim`. For a trained network, call `load_checkpoint`.
    """
    if name not in PRESETS:
        raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return DepthNetwork(NetworkConfig.from_options(asdict(PRESETS[name]) | overrides))
