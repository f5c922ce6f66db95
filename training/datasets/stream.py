"""Training batches from files, prefetched by DataLoader workers."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from depth_completion_ros.errors import InputError
from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.training.datasets.base import DepthSample
from depth_completion_ros.training.distributed import DistributedContext

MAX_DEFAULT_WORKERS = 8

CropSampler = Callable[[int, np.random.Generator], DepthSample]
"""(frame index, generator) -> an augmented crop. All crops have the same size."""


class FileStream:
    """Iterates over `frame_count` frames, reshuffled each epoch. Each process loads its shard of a batch."""

    def __init__(
        self, sample_crop: CropSampler, frame_count: int, recipe: Recipe, context: DistributedContext
    ) -> None:
        self._global_batch_size = recipe.data.batch_size
        shard_size = context.get_shard_size(recipe.data.batch_size)
        self._shard_offset = context.rank * shard_size
        self._collate = partial(_collate_crops, sample_crop, frame_count, recipe.seed, shard_size)
        self._device = context.device
        cpus_per_gpu = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        default_count = min(MAX_DEFAULT_WORKERS, cpus_per_gpu) if context.device.type == "cuda" else 0
        self._worker_count = default_count if recipe.data.workers is None else recipe.data.workers
        self._batches: Iterator[list[Tensor] | str] = iter(())
        self._next_step = -1

    def load_batch(self, step: int) -> Batch:
        """Return this process's shard of the batch for `step`. Skipping steps restarts the workers."""
        if step != self._next_step:
            start = step * self._global_batch_size + self._shard_offset
            start_positions: Any = range(start, sys.maxsize, self._global_batch_size)
            loader = DataLoader(
                start_positions,
                batch_size=None,
                collate_fn=self._collate,
                num_workers=self._worker_count,
                pin_memory=self._device.type == "cuda",
                worker_init_fn=_initialize_worker,
            )
            self._batches = iter(loader)
        self._next_step = step + 1
        tensors = next(self._batches)
        if isinstance(tensors, str):
            raise InputError(tensors)
        image, sparse, target = (tensor.to(self._device, non_blocking=True) for tensor in tensors)
        return Batch(image.permute(0, 3, 1, 2) / 255, sparse[:, None], target[:, None])


def _collate_crops(
    sample_crop: CropSampler, frame_count: int, seed: int, crop_count: int, start: Any
) -> list[Tensor] | str:
    """Stack `crop_count` crops from stream position `start`, or return the message of an InputError."""
    samples = []
    for position in range(start, start + crop_count):
        epoch, offset = divmod(position, frame_count)
        index = int(_shuffle_frames(seed, epoch, frame_count)[offset])
        try:
            samples.append(sample_crop(index, np.random.default_rng([seed, position, 1])))
        except InputError as error:
            return str(error)  # DataLoader would wrap the exception's message in a traceback
    return [
        torch.from_numpy(np.stack(arrays)) for arrays in zip(*(sample[1:] for sample in samples), strict=True)
    ]


@lru_cache(maxsize=2)
def _shuffle_frames(seed: int, epoch: int, frame_count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 2]).permutation(frame_count)


def _initialize_worker(_worker_index: int) -> None:
    cv2.setNumThreads(0)
    # After Ctrl-C, the trainer needs batches until it has saved its state.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
