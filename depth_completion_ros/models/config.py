"""The architecture options of a network, as stored in a checkpoint."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from depth_completion_ros.utils.validation import parse_config

LEVEL_COUNT = 5
MAX_WIDTH = 1024
MAX_BLOCKS = 16


def _require_distinct(values: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(values)) < len(values):
        raise ValueError("values must be distinct")
    return values


_PER_LEVEL = Field(min_length=LEVEL_COUNT, max_length=LEVEL_COUNT)
_Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=MAX_WIDTH)], ...], _PER_LEVEL]
_Blocks = Annotated[tuple[Annotated[int, Field(ge=0, le=MAX_BLOCKS)], ...], _PER_LEVEL]
_Level = Annotated[int, Field(ge=0, lt=LEVEL_COUNT)]
_Fraction = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class NetworkConfig:
    """Per-level tuples run from the finest level to the coarsest. Each level halves the resolution."""

    stride: Literal[1, 2] = 1
    """Pixels per cell of the finest level."""
    widths: _Widths = (32, 64, 128, 256, 512)
    encoder_blocks: _Blocks = (2, 2, 2, 2, 2)
    decoder_blocks: _Blocks = (1, 1, 1, 1, 0)
    guide_widths: _Widths = (32, 64, 128, 256, 512)
    guide_encoder_blocks: _Blocks = (2, 2, 2, 2, 2)
    guide_decoder_blocks: _Blocks = (1, 1, 1, 1, 0)
    stem_width: Annotated[int, Field(ge=0, le=MAX_WIDTH)] = 0
    """Width of an extra convolution before each branch's finest level; 0 for none."""
    batch_norm: bool = True
    survival: _Fraction = 1.0
    """Stochastic depth: the last encoder block's survival probability, which decreases linearly from 1."""

    guidance: str = "grm"
    guided_levels: Annotated[tuple[_Level, ...], AfterValidator(_require_distinct)] = (0, 1, 2, 3)
    """Levels that the image guides. If empty, there is no image branch."""
    guided_stage: Literal["encoder", "decoder"] = "decoder"
    """Which half of the depth branch the image's decoder guides."""

    kernel_sizes: Annotated[tuple[Literal[3, 5, 7], ...], AfterValidator(_require_distinct)] = (3, 5, 7)
    """GRM: sizes of the base kernels. If empty, FGDC is omitted."""
    largest_kernel: Annotated[tuple[Annotated[int, Field(ge=3, le=7)], ...], _PER_LEVEL] = (7, 7, 7, 7, 7)
    """GRM: each level uses the kernel sizes up to this one."""
    filtered_channels: _Widths = (MAX_WIDTH,) * LEVEL_COUNT
    """GRM: each level filters at most this many of its channels."""
    wavelet: str = "haar"
    wavelet_gating: bool = True
    spatial_attention: bool = True
    channel_attention: bool = True

    filter_size: Literal[3, 5, 7] = 3
    """DGDF and GuideNet: size of the guided filter."""
    bases: Annotated[int, Field(ge=1, le=64)] = 6
    """DGDF-A: number of bases."""
    squeeze: _Fraction = 0.25
    """GuideNet: the squeeze ratio of its cross-channel stage."""

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "NetworkConfig":
        """Build a config from field names and values. Raises InputError for an unknown or invalid option."""
        return parse_config(cls, options, "model")
