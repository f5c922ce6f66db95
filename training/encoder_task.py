"""Distills a pretrained model's features into the network's image encoder, on unlabeled photographs.

A few drives with depth labels are too little data to learn object appearance. Only the student is exported,
so the checkpoint runs no slower and contains none of the teacher's weights.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.models.checkpoint import save_checkpoint
from depth_completion_ros.models.network import DepthNetwork
from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.training.datasets.augment import sample_photo_crop
from depth_completion_ros.training.datasets.base import IMAGE_SUFFIXES, make_layout_error
from depth_completion_ros.training.datasets.stream import FileStream
from depth_completion_ros.training.distributed import DistributedContext
from depth_completion_ros.training.networks import build_initial_network, get_distilled_layers
from depth_completion_ros.training.task import TrainingData
from depth_completion_ros.utils.validation import reject_unknown_keys

STRIDES = (2, 4, 8, 16)
"""Strides of the distilled features, which the network's levels 0 to 3 must match."""
_LOSS_NAMES = [f"stride_{stride}" for stride in STRIDES]
_STATISTICS_IMAGE_COUNT = 64


class Teacher(nn.Module):
    """A frozen timm model's features at `STRIDES`, standardized per channel on the (N, 3, H, W) `images`."""

    def __init__(self, name: str, images: Tensor) -> None:
        super().__init__()
        try:
            model: Any = timm.create_model(name, pretrained=True, features_only=True, out_indices=range(4))
        except (RuntimeError, OSError, ValueError) as error:
            raise InputError(f"cannot load teacher={name} from timm: {error}") from error
        if tuple(model.feature_info.reduction()) != STRIDES:
            raise InputError(
                f"teacher={name} has no features at strides {STRIDES}: use a convolutional model"
            )
        self.widths: list[int] = model.feature_info.channels()
        self.model = model.eval().requires_grad_(False).to(images.device, memory_format=torch.channels_last)
        self._image_statistics = [images.new_tensor(model.pretrained_cfg[key]) for key in ("std", "mean")]
        features = self.model(_standardize(images, *self._image_statistics))
        self._feature_statistics = [torch.std_mean(x, (0, 2, 3)) for x in features]

    def forward(self, image: Tensor) -> list[Tensor]:
        features = self.model(_standardize(image, *self._image_statistics))
        return [_standardize(x, *pair) for x, pair in zip(features, self._feature_statistics, strict=True)]


def _standardize(x: Tensor, std: Tensor, mean: Tensor) -> Tensor:
    return (x - mean[:, None, None]) / (std[:, None, None] + 1e-4)


class Student(nn.Module):
    """A network's image encoder, with a 1x1 convolution from each level to the teacher's channel count."""

    def __init__(self, network: DepthNetwork, teacher_widths: list[int]) -> None:
        super().__init__()
        if network.image_branch is None or network.config.stride != STRIDES[0]:
            raise InputError("task=encoder needs a network with model.stride=2 and an image branch")
        self.network = network.requires_grad_(False)
        width_pairs = zip(network.config.guide_widths, teacher_widths, strict=False)
        self.heads = nn.ModuleList(nn.Conv2d(*pair, 1) for pair in width_pairs)
        get_distilled_layers(network).requires_grad_(True)

    def forward(self, image: Tensor) -> list[Tensor]:
        stem, *levels = get_distilled_layers(self.network)
        x = stem(self.network.pack_image(image))
        predictions = []
        for level, head in zip(levels, self.heads, strict=True):
            x = level(x)
            predictions.append(head(x))
        return predictions


class EncoderTask:
    """Exports a complete depth checkpoint in which only the image encoder is trained."""

    _teacher: Teacher
    """Created by `open_data`, since its feature statistics depend on the data."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        reject_unknown_keys(recipe.loss, _LOSS_NAMES, "loss")
        if not recipe.teacher:
            raise InputError("task=encoder needs a teacher, such as teacher=mobilenetv3_large_100.ra_in1k")

    def open_data(self, context: DistributedContext) -> TrainingData:
        if not self.recipe.data.root:
            raise InputError("this recipe needs a directory of photographs: add data.root=DIR")
        root = expand_home(self.recipe.data.root)
        paths = sorted(path for path in root.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
        if not paths:
            raise make_layout_error(root, "no photographs", "JPEG or PNG files, in any subdirectory")
        sample_crop = partial(sample_photo_crop, paths, self.recipe.data)
        rng = np.random.default_rng(self.recipe.seed)
        indices = rng.permutation(len(paths))[:_STATISTICS_IMAGE_COUNT]
        images = torch.cat([sample_crop(index, rng).to_tensors(context.device)[0] for index in indices])
        self._teacher = Teacher(self.recipe.teacher, images)
        return TrainingData(FileStream(sample_crop, len(paths), self.recipe, context).load_batch, len(paths))

    def build_network(self) -> nn.Module:
        return Student(build_initial_network(self.recipe), self._teacher.widths)

    def compute_losses(self, network: Any, batch: Batch, names: tuple[str, ...]) -> Tensor:
        """Return the fraction of the teacher's feature variance left unexplained, for each named stride."""
        levels = zip(_LOSS_NAMES, network(batch.image), self._teacher(batch.image), strict=True)
        losses = {name: (prediction - target).square().mean() for name, prediction, target in levels}
        return torch.stack([losses[name] for name in names])

    def export_network(self, network: Any, path: Path, notes: dict[str, Any]) -> None:
        save_checkpoint(network.network, path, half=True, notes=notes | {"teacher": self.recipe.teacher})
