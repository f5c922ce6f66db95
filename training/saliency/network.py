"""Two backbones, fusion at four levels, and a UNet decoder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.guidance import GUIDANCE
from depth_completion_ros.training.saliency.checkpoint import FORMAT, is_saliency_checkpoint
from depth_completion_ros.utils.validation import parse_config

LEVEL_COUNT = 4


@dataclass(frozen=True)
class SaliencyConfig:
    backbone: str = "resnet50"
    """A timm model."""
    pretrained: bool = True
    channels: int = 64
    fusion: Literal["none", "add", "concat", "guidenet", "dgdf-a", "dgdf-b", "dgdf-b-channel"] = "dgdf-a"
    """`none` uses no depth."""
    filter_size: int = 3


def _make_conv_block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


def _resize_like(features: Tensor, reference: Tensor) -> Tensor:
    return functional.interpolate(features, reference.shape[-2:], mode="bilinear")


class BackboneEncoder(nn.Module):
    """A backbone's last four levels, each projected to `config.channels` channels."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: SaliencyConfig) -> None:
        super().__init__()
        # A name with a prefix would make timm download a third-party model definition.
        if ":" in config.backbone or not timm.is_model(config.backbone):
            raise InputError(f"model.backbone={config.backbone} is not one of timm's models")
        self.backbone = timm.create_model(
            config.backbone,
            pretrained=config.pretrained,
            features_only=True,
            out_indices=range(-LEVEL_COUNT, 0),
        )
        widths = self.backbone.feature_info.channels()  # type: ignore[operator, union-attr]
        self.reduce = nn.ModuleList(_make_conv_block(width, config.channels) for width in widths)
        for name, values in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return four feature maps, finest first, for an (N, 3 or 1, H, W) `image` in 0..1."""
        levels = self.backbone((image - self.mean) / self.std)
        return [reduce(level) for reduce, level in zip(self.reduce, levels, strict=True)]


class SaliencyNetwork(nn.Module):
    """Depth features guide the image features. With `fusion` none, the network uses only the image."""

    def __init__(self, config: SaliencyConfig) -> None:
        super().__init__()
        self.config = config
        channels = config.channels
        self.image_encoder = BackboneEncoder(config)
        self.depth_encoder = None if config.fusion == "none" else BackboneEncoder(config)
        self.fuse = nn.ModuleList()
        if self.depth_encoder is not None:
            options = NetworkConfig.from_options({"filter_size": config.filter_size})
            self.fuse.extend(GUIDANCE[config.fusion](channels, channels, options) for _ in range(LEVEL_COUNT))
        self.decode = nn.ModuleList(
            nn.Sequential(_make_conv_block(2 * channels, channels), _make_conv_block(channels, channels))
            for _ in range(LEVEL_COUNT - 1)
        )
        self.head = nn.Conv2d(channels, 1, 1)

    def forward(self, image: Tensor, depth: Tensor) -> Tensor:
        """Return (N, 1, H, W) logits for `image` (N, 3, H, W) and `depth` (N, 1, H, W), both in 0..1."""
        levels = self.image_encoder(image)
        if self.depth_encoder is not None:
            level_inputs = zip(self.fuse, levels, self.depth_encoder(depth), strict=True)
            levels = [fuse(level, guide, level) for fuse, level, guide in level_inputs]
        features = levels.pop()
        for decode, skip in zip(self.decode, reversed(levels), strict=True):
            features = decode(torch.cat([_resize_like(features, skip), skip], 1))
        return _resize_like(self.head(features).float(), image)


def save_saliency_network(network: SaliencyNetwork, path: Path, input_size: tuple[int, int]) -> None:
    """Write the config, the weights and `input_size`, the (height, width) to which inputs are resized."""
    weights = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    metadata = {"config": json.dumps(asdict(network.config)), "size": json.dumps(input_size)}
    write_atomically(path, save(weights, {"format": FORMAT, **metadata}), durable=True)


def load_saliency_network(path: Path) -> tuple[SaliencyNetwork, tuple[int, int]]:
    """Return the network of the checkpoint at `path`, and the (height, width) of its input."""
    if not is_saliency_checkpoint(path):
        raise InputError(f"{path} is not a saliency checkpoint of format {FORMAT}")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    options = json.loads(metadata["config"]) | {"pretrained": False}
    network = SaliencyNetwork(parse_config(SaliencyConfig, options, "model"))
    network.load_state_dict(load_file(path))
    return network, tuple(json.loads(metadata["size"]))
