"""The depth completion network: two branches, joined by a guidance module at the guided levels."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from depth_completion_ros.models import head
from depth_completion_ros.models.config import LEVEL_COUNT, NetworkConfig
from depth_completion_ros.models.guidance import build_guidance
from depth_completion_ros.models.layers import Conv, ResidualBlock
from depth_completion_ros.models.ops.layout import add_upsampled, pack_features, pixel_shuffle
from depth_completion_ros.models.prefill import pad_to_multiple

GuidanceHook = Callable[[int, Tensor, Tensor], Tensor]
"""Takes a level, its features and its encoder features, and returns the guided features."""


class Branch(nn.Module):
    """A five-level U-Net with additive skip connections, whose decoder stops at `finest_level`."""

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int],
        encoder_blocks: Sequence[int],
        decoder_blocks: Sequence[int],
        config: NetworkConfig,
        finest_level: int = 0,
    ) -> None:
        super().__init__()
        norm = config.batch_norm
        self.decoder_levels = range(LEVEL_COUNT - 1, finest_level - 1, -1)
        self.stem = Conv(in_channels, config.stem_width, norm=norm) if config.stem_width else nn.Identity()
        last_index = max(sum(encoder_blocks) - 1, 1)
        survivals = (1 - (1 - config.survival) * i / last_index for i in range(last_index + 1))
        in_widths = [config.stem_width or in_channels, *widths]
        self.down = nn.ModuleList(
            nn.Sequential(
                Conv(in_widths[level], width, stride=2 if level else 1, norm=norm),
                *(ResidualBlock(width, norm, next(survivals)) for _ in range(encoder_blocks[level])),
            )
            for level, width in enumerate(widths)
        )
        self.up, self.blocks = nn.ModuleDict(), nn.ModuleDict()
        for level in self.decoder_levels[1:]:
            self.up[str(level)] = Conv(widths[level + 1], widths[level], norm=norm)
        for level in self.decoder_levels:
            blocks = (ResidualBlock(widths[level], norm) for _ in range(decoder_blocks[level]))
            self.blocks[str(level)] = nn.Sequential(*blocks)

    @property
    def first_weight(self) -> Tensor:
        """The weight of the input convolution."""
        return next(self.parameters())

    def encode(self, x: Tensor, guidance: GuidanceHook | None = None) -> list[Tensor]:
        """Encode `x` (N, in_channels, H, W) into each level's features, finest first."""
        x = self.stem(x)
        skips = []
        for level, stage in enumerate(self.down):
            x = stage(x)
            x = guidance(level, x, x) if guidance else x
            skips.append(x)
        return skips

    def decode(self, skips: Sequence[Tensor], guidance: GuidanceHook | None = None) -> dict[int, Tensor]:
        """Decode the output of `encode` into features of the same shapes, keyed by level."""
        x = skips[-1]
        decoded = {}
        for level in self.decoder_levels:
            if level < LEVEL_COUNT - 1:
                x = add_upsampled(self.up[str(level)](x), skips[level])
            x = guidance(level, x, skips[level]) if guidance else x
            x = decoded[level] = self.blocks[str(level)](x)
        return decoded


class DepthNetwork(nn.Module):
    """Predicts dense depth from an image and sparse depth of any size."""

    licence = ""
    """The license of the weights, from their checkpoint."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.size_multiple = config.stride * 2 ** (LEVEL_COUNT - 1)
        shape = config.widths, config.encoder_blocks, config.decoder_blocks
        self.depth_branch = Branch(head.FEATURE_CHANNELS, *shape, config)
        self.image_branch = None
        if config.guided_levels:
            shape = config.guide_widths, config.guide_encoder_blocks, config.guide_decoder_blocks
            # The image is zero-padded to a channel count that tensor cores accept.
            self.image_branch = Branch(8 * config.stride, *shape, config, min(config.guided_levels))
        self.guidance = nn.ModuleDict()
        for level in sorted(config.guided_levels):
            widths = config.widths[level], config.guide_widths[level]
            self.guidance[str(level)] = build_guidance(*widths, _get_level_config(config, level))
        self.head = Conv(config.widths[0], head.OUTPUT_CHANNELS * config.stride**2, relu=False)
        self.head.scale_weights(0.05)

    def forward(self, image: Tensor, sparse: Tensor) -> Tensor:
        """Return the depth (N, 1, H, W) of `predict`, in meters."""
        return self.predict(image, sparse).depth

    def predict(self, image: Tensor, sparse: Tensor) -> head.Prediction:
        """Predict dense depth and its expected error.

        `image` is (N, 3, H, W) RGB in 0..1. `sparse` is (N, 1, H, W) in meters, with 0 for no return.
        """
        stride, branch = self.config.stride, self.depth_branch
        guides = {}
        if self.image_branch is not None:
            guides = self.image_branch.decode(self.image_branch.encode(self.pack_image(image)))

        def apply_guidance(level: int, features: Tensor, skip: Tensor) -> Tensor:
            if str(level) not in self.guidance:
                return features
            return self.guidance[str(level)](features, guides[level], skip)

        padded = pad_to_multiple(sparse.float(), self.size_multiple)
        prefills, fine, coarse = head.compute_input_features(padded, stride)
        features = pack_features(fine, coarse, stride, branch.first_weight)
        if self.config.guided_stage == "encoder":
            decoded = branch.decode(branch.encode(features, apply_guidance))
        else:
            decoded = branch.decode(branch.encode(features), apply_guidance)
        outputs = pixel_shuffle(self.head(decoded[0]), stride)
        return head.blend_candidates(prefills, outputs).crop_padding(sparse.shape[-2:])

    def pack_image(self, image: Tensor) -> Tensor:
        """Normalize and pad `image` (N, 3, H, W) in 0..1, and pack it as the image branch's input."""
        assert self.image_branch is not None
        # This is image * 4 - 2, in one pass.
        normalized = pad_to_multiple(torch.rsub(image, -2, alpha=-4), self.size_multiple)
        return pack_features(normalized, None, self.config.stride, self.image_branch.first_weight)

    def copy_for_inference(self, device: torch.device, dtype: torch.dtype) -> "DepthNetwork":
        """Return a frozen copy on `device` whose trunk runs in `dtype`, with batch norms folded."""
        network = copy.deepcopy(self).eval()
        for module in list(network.modules()):
            if isinstance(module, Conv):
                module.fold_norm()
        return network.requires_grad_(False).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _get_level_config(config: NetworkConfig, level: int) -> NetworkConfig:
    """Return `config` with its per-level guidance options resolved for `level`."""
    sizes = tuple(size for size in config.kernel_sizes if size <= config.largest_kernel[level])
    channels = (config.filtered_channels[level],) * LEVEL_COUNT
    return replace(config, kernel_sizes=sizes, filtered_channels=channels)
