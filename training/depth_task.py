"""The depth completion training task."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.models.checkpoint import save_checkpoint
from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.training.datasets import DepthDataset, DepthSample, open_dataset
from depth_completion_ros.training.datasets.augment import sample_depth_crop
from depth_completion_ros.training.datasets.directory import mask_depth_edges, split_dataset
from depth_completion_ros.training.datasets.stream import FileStream
from depth_completion_ros.training.distributed import DistributedContext
from depth_completion_ros.training.evaluation.metrics import average_metrics, compute_metrics
from depth_completion_ros.training.evaluation.visualization import draw_preview
from depth_completion_ros.training.losses import DEPTH_LOSSES, compute_depth_losses
from depth_completion_ros.training.mixture import MixtureConfig, MixtureStream
from depth_completion_ros.training.networks import build_initial_network, parse_network_options
from depth_completion_ros.training.task import TrainingData, ValidationResult
from depth_completion_ros.utils.validation import parse_config, reject_unknown_keys


class DepthTask:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        reject_unknown_keys(recipe.loss, DEPTH_LOSSES, "loss")
        parse_network_options(recipe)
        data = recipe.data
        self._mixture = parse_config(MixtureConfig, {"root": data.root, **data.mixture}, "data.mixture")
        if data.augment.lines and data.kind != "kitti":
            raise InputError("data.augment.lines needs data.kind=kitti")
        if (data.augment.zoom != 1 or data.augment.rotation_deg) and data.kind != "nyu":
            raise InputError("data.augment.zoom and rotation_deg need the dense depth of data.kind=nyu")

    def build_network(self) -> nn.Module:
        return build_initial_network(self.recipe)

    def open_data(self, context: DistributedContext) -> TrainingData:
        data = self.recipe.data
        training_set, validation_set = self._split_data(self._open_dataset())
        if data.kind == "mixture":
            arguments = context.get_shard_size(data.batch_size), data.crop, self.recipe.seed, context.device
            load_batch = MixtureStream(self._mixture, *arguments, context.rank, training_set).batch
        else:
            assert training_set is not None
            sample_crop = partial(sample_depth_crop, training_set, data)
            load_batch = FileStream(sample_crop, len(training_set), self.recipe, context).load_batch
        if validation_set and not validation_set.has_labels:
            raise InputError(f"{validation_set.root} has no ground truth to validate with")
        validate = partial(self._validate, validation_set) if validation_set else None
        return TrainingData(load_batch, len(training_set) if training_set else None, validate)

    def _open_dataset(self) -> DepthDataset | None:
        """Open the dataset that defines an epoch. A mixture has one only if it reads a single directory."""
        data, mixture = self.recipe.data, self._mixture
        if data.kind == "mixture":
            if len(mixture.folders) != 1 or mixture.depth_camera_folders or not mixture.root:
                return None
            ((name, weight),) = mixture.folders.items()
            return open_dataset(expand_home(mixture.root) / name, "train", "folder") if weight else None
        if not data.root:
            raise InputError(f"this recipe needs its {data.kind} data: add data.root=DIR")
        dataset = open_dataset(data.root, "train", data.kind, data.raw)
        if not dataset.has_labels:
            raise InputError(f"{dataset.root} has no ground truth to train on")
        return dataset

    def _split_data(self, dataset: DepthDataset | None) -> tuple[DepthDataset | None, DepthDataset | None]:
        """Return the training and validation sets: `validation.root`, the `val` split, or a holdout."""
        data, validation = self.recipe.data, self.recipe.validation
        if validation.frames and validation.root:
            return dataset, open_dataset(validation.root, "val", raw=data.raw)
        if not validation.frames or dataset is None:
            return dataset, None
        if dataset.kind == "folder" or dataset.root == expand_home(data.root):
            return split_dataset(dataset, validation.holdout, validation.gap)
        try:
            return dataset, open_dataset(data.root, "val", data.kind, data.raw)
        except InputError as error:
            raise InputError(f"{error}. To train without validation, set validation.frames=0") from error

    def compute_losses(self, network: Any, batch: Batch, names: tuple[str, ...]) -> Tensor:
        prediction = network.predict(batch.image, batch.sparse)
        return compute_depth_losses(names, prediction.depth, prediction.log_error, batch.target)

    def export_network(self, network: Any, path: Path, notes: dict[str, Any]) -> None:
        save_checkpoint(network, path, half=True, notes=notes)

    def _validate(self, dataset: DepthDataset, network: nn.Module) -> ValidationResult:
        dataset = dataset.subsample_frames(self.recipe.validation.frames)
        frame_metrics = []
        preview = None
        for index in range(len(dataset)):
            sample = dataset.read_sample(index, self.recipe.data.points if dataset.kind == "nyu" else None)
            if not sample.sparse.any():
                continue
            depth_m = self._predict_depth(network, sample)
            median_error = _compute_median_error(depth_m, sample) if dataset.kind == "folder" else {}
            frame_metrics.append(median_error | compute_metrics(dataset.kind, depth_m, sample.target))
            preview = draw_preview(sample, depth_m) if preview is None else preview
        return average_metrics(frame_metrics), preview

    def _predict_depth(self, network: nn.Module, sample: DepthSample) -> np.ndarray:
        data = self.recipe.data
        padded = sample.pad(*data.crop) if data.kind == "nyu" else sample  # as in training
        image, sparse = padded.to_tensors(next(network.parameters()).device)
        depth_m = network(torch.zeros_like(image) if data.blank_image else image, sparse)
        return depth_m[0, 0, : sample.sparse.shape[0], : sample.sparse.shape[1]].cpu().numpy()


def _compute_median_error(depth_m: np.ndarray, sample: DepthSample) -> dict[str, float]:
    """Return the median absolute error of the (H, W) `depth_m`, excluding depth edges and input pixels.

    Labels from accumulated scans are wrong at depth edges and on glass. A network that learns these errors
    reduces its mean error by several times its real improvement, so fine-tuning is measured by the median.
    """
    is_scored = (mask_depth_edges(sample.target) > 0) & (sample.sparse == 0)
    errors_m = np.abs(depth_m - sample.target)[is_scored]
    return {"median_mm": 1000 * float(np.median(errors_m))} if is_scored.any() else {}
