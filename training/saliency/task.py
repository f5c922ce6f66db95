"""Training and evaluation of salient object detection."""

from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import py_sod_metrics
import torch
from numpy.random import Generator
from torch import Tensor, nn

from depth_completion_ros.errors import InputError
from depth_completion_ros.inference.backends.device import choose_device
from depth_completion_ros.io.image_files import read_image_file, read_rgb
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.config import DataConfig, Recipe
from depth_completion_ros.training.datasets import DepthDataset, DepthSample, base
from depth_completion_ros.training.datasets.augment import flip_and_jitter_color
from depth_completion_ros.training.datasets.directory import split_dataset
from depth_completion_ros.training.datasets.stream import FileStream
from depth_completion_ros.training.distributed import DistributedContext
from depth_completion_ros.training.evaluation.visualization import draw_heat_map
from depth_completion_ros.training.saliency.network import (
    SaliencyConfig,
    SaliencyNetwork,
    load_saliency_network,
    save_saliency_network,
)
from depth_completion_ros.training.task import TrainingData, ValidationResult
from depth_completion_ros.utils.validation import parse_config, reject_unknown_keys


class SaliencyDataset(DepthDataset):
    """A sample's `sparse` is its dense depth normalized to 0..1, and its `target` is the mask in 0..1."""

    kind = "saliency"

    def read_sample(self, index: int, density: int | None = None, seed: int = 0) -> DepthSample:
        files = self.frames[index]
        assert files.sparse is not None and files.target is not None
        image = read_rgb(files.image)
        depth = read_image_file(files.sparse, cv2.IMREAD_ANYDEPTH).astype(np.float32)
        mask = read_image_file(files.target, cv2.IMREAD_GRAYSCALE).astype(np.float32)
        base.require_same_size(files.target, mask, files.image, image)
        depth = (depth - depth.min()) / max(float(np.ptp(depth)), 1)
        return DepthSample(files.name, image, depth, mask / max(float(mask.max()), 1))


def _open_dataset(root: str | Path) -> DepthDataset:
    """Open a benchmark in its distributed layout: the directories RGB, depth and GT, with matching names."""
    path, suffixes = expand_home(root), (*base.IMAGE_SUFFIXES, ".bmp")
    directories = [path / name for name in ("RGB", "depth", "GT")]
    indexes = {directory: base.index_files_by_stem(directory, suffixes) for directory in directories}
    if frames := base.match_frame_files(indexes[path / "RGB"], indexes):
        return SaliencyDataset(path, frames)
    raise base.make_layout_error(path, "no saliency frames", "RGB/NAME.jpg, depth/NAME.png and GT/NAME.png")


def _resize_sample(sample: DepthSample, size: tuple[int, int]) -> DepthSample:
    """Resize all arrays of `sample` to `size`, which is (height, width)."""
    return DepthSample(sample.name, *(cv2.resize(array, size[::-1]) for array in sample[1:]))


def _sample_crop(dataset: DepthDataset, config: DataConfig, index: int, rng: Generator) -> DepthSample:
    """Return frame `index`, resized to `config.crop` and augmented."""
    return flip_and_jitter_color(_resize_sample(dataset.read_sample(index), config.crop), config.augment, rng)


def _compute_soft_iou_loss(logits: Tensor, mask: Tensor) -> Tensor:
    saliency = logits.sigmoid()
    intersection, total = (saliency * mask).sum((1, 2, 3)), (saliency + mask).sum((1, 2, 3))
    return (1 - (intersection + 1) / (total - intersection + 1)).mean()


_LOSSES: dict[str, Any] = {
    "bce": nn.functional.binary_cross_entropy_with_logits,
    "iou": _compute_soft_iou_loss,
}


class SaliencyTask:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        reject_unknown_keys(recipe.loss, _LOSSES, "loss")
        self._config = parse_config(SaliencyConfig, recipe.model, "model")

    def build_network(self) -> nn.Module:
        init = self.recipe.init
        return load_saliency_network(Path(init))[0] if init else SaliencyNetwork(self._config)

    def open_data(self, context: DistributedContext) -> TrainingData:
        data, validation = self.recipe.data, self.recipe.validation
        if not data.root:
            raise InputError("this recipe needs its saliency data: add data.root=DIR")
        dataset = _open_dataset(data.root)
        validate = None
        if validation.frames:
            if validation.root:
                validation_set = _open_dataset(validation.root)
            else:
                dataset, validation_set = split_dataset(dataset, validation.holdout)
            validation_set = validation_set.subsample_frames(validation.frames)
            validate = partial(_validate_network, validation_set, data.crop)
        stream = FileStream(partial(_sample_crop, dataset, data), len(dataset), self.recipe, context)
        return TrainingData(stream.load_batch, len(dataset), validate)

    def compute_losses(self, network: Any, batch: Batch, names: tuple[str, ...]) -> Tensor:
        logits = network(batch.image, batch.sparse)
        return torch.stack([_LOSSES[name](logits, batch.target) for name in names])

    def export_network(self, network: Any, path: Path, notes: dict[str, Any]) -> None:
        save_saliency_network(network, path, self.recipe.data.crop)


def evaluate_saliency(path: Path, root: Path, device: str, max_frames: int | None) -> dict[str, Any]:
    """Evaluate the checkpoint at `path` on the dataset at `root`, as one item of the JSON `results`."""
    dataset = _open_dataset(root).subsample_frames(max_frames)
    network, size = load_saliency_network(path)
    metrics, _ = _validate_network(dataset, size, network.to(choose_device(device)).eval())
    header = dataset.summary | {"seed": None, "input": f"resized to {size[1]}x{size[0]}"}
    return header | {"methods": {network.config.fusion: metrics}}


def _validate_network(dataset: DepthDataset, size: tuple[int, int], network: nn.Module) -> ValidationResult:
    """Compute MAE and the F-, S- and E-measures with PySODMetrics. F and E are means over all thresholds."""
    f_handler = py_sod_metrics.FmeasureHandler(with_dynamic=True, with_adaptive=False, beta=0.3)
    meters = [py_sod_metrics.MAE(), py_sod_metrics.Smeasure(), py_sod_metrics.Emeasure()]
    meters.append(py_sod_metrics.FmeasureV2({"fm": f_handler}))
    preview = None
    for sample in map(dataset.read_sample, range(len(dataset))):
        saliency = _predict_saliency(network, sample, size)
        for meter in meters:
            meter.step(saliency, np.rint(255 * sample.target).astype(np.uint8))
        if preview is None:
            preview = np.hstack([sample.image, draw_heat_map(saliency / 255), draw_heat_map(sample.target)])
    results = {name: value for meter in meters for name, value in meter.get_results().items()}
    return {
        "mae": float(results["mae"]),
        "f_measure": float(results["fm"]["dynamic"].mean()),
        "s_measure": float(results["sm"]),
        "e_measure": float(results["em"]["curve"].mean()),
    }, preview


@torch.no_grad()
def _predict_saliency(network: nn.Module, sample: DepthSample, size: tuple[int, int]) -> np.ndarray:
    """Run `network` at `size` (height, width), and return uint8 saliency at the size of the mask."""
    logits = network(*_resize_sample(sample, size).to_tensors(next(network.parameters()).device))
    saliency = cv2.resize(logits[0, 0].sigmoid().cpu().numpy(), sample.target.shape[::-1])
    return np.rint(255 * saliency).astype(np.uint8)
