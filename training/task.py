"""The interface between the trainer and a task: depth completion, encoder distillation or saliency."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.training.distributed import DistributedContext
from depth_completion_ros.utils.extras import require_modules

ValidationResult = tuple[dict[str, float], np.ndarray | None]
"""Metrics by name, and an (H, W, 3) uint8 RGB preview."""


class TrainingData(NamedTuple):
    load_batch: Callable[[int], Batch]
    """Depends only on the seed, the rank and the step, so that a resumed run is exact."""
    frame_count: int | None
    """None for an infinite stream."""
    validate: Callable[[Any], ValidationResult] | None = None
    """Evaluates a network on the validation frames. None if there are none."""


class Task(Protocol):
    """A task's constructor validates the recipe and reads no data."""

    def open_data(self, context: DistributedContext) -> TrainingData: ...

    def build_network(self) -> nn.Module: ...

    def compute_losses(self, network: Any, batch: Batch, names: tuple[str, ...]) -> Tensor:
        """Return the unweighted loss terms `names` as one vector."""

    def export_network(self, network: Any, path: Path, notes: dict[str, Any]) -> None:
        """Write a checkpoint to `path`, with `notes` in its metadata."""


def make_task(recipe: Recipe) -> Task:
    """Create the task that `recipe.task` names, importing only its dependencies."""
    if recipe.task == "saliency":
        require_modules("salient object detection", "timm", "py_sod_metrics")
        from depth_completion_ros.training.saliency.task import SaliencyTask

        return SaliencyTask(recipe)
    if recipe.task == "encoder":
        require_modules("task=encoder", "timm")
        from depth_completion_ros.training.encoder_task import EncoderTask

        return EncoderTask(recipe)
    from depth_completion_ros.training.depth_task import DepthTask

    return DepthTask(recipe)
