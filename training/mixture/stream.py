"""The stream that mixes generated scenes with real frames."""

import math

import numpy as np
import torch

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.datasets import DepthDataset, open_dataset
from depth_completion_ros.training.mixture import frames, kitti_frames
from depth_completion_ros.training.mixture.config import SOURCES, MixtureConfig
from depth_completion_ros.training.mixture.crops import CropBatch, densify_input, drop_object_returns
from depth_completion_ros.training.mixture.generated import GeneratedSource
from depth_completion_ros.training.mixture.photometry import augment_photometric
from depth_completion_ros.training.mixture.recorded import DepthCameraSource, LidarFrameSource
from depth_completion_ros.training.simulator.tensors import BatchRng, upload_array

_SAMPLES_PER_SCENE = 8  # rendering a scene takes as much memory as this many samples
_PLACEHOLDER_DEPTH_M = 10.0

SampleSource = GeneratedSource | LidarFrameSource | DepthCameraSource


def _select_block_size(device: torch.device, crop: tuple[int, int]) -> int:
    """Return a sample count that amortizes kernel launches, within about a tenth of the GPU's memory."""
    if device.type != "cuda":
        return 16
    memory_gib = torch.cuda.get_device_properties(device).total_memory / 2**30
    sample_count = min(2 ** round(math.log2(13 * memory_gib)), 1024)
    return max(sample_count * 224 * 384 // max(crop[0] * crop[1], 224 * 384), 1)


class MixtureStream:
    """An infinite stream of batches of `crop` (height, width), determined by `config`, seed, rank and step.

    Samples are built for a block of steps at once, without per-sample loops or host synchronization.
    `training_set` replaces the frames of the directory source, in a mixture that has exactly one.
    """

    def __init__(
        self,
        config: MixtureConfig,
        batch_size: int,
        crop: tuple[int, int],
        seed: int,
        device: torch.device | str,
        rank: int = 0,
        training_set: DepthDataset | None = None,
    ) -> None:
        self._config = config
        self._batch_size = batch_size
        self._device = torch.device(device)
        self._crop = crop[0], crop[1]
        self._seed = seed % 2**64, rank
        sample_count = _select_block_size(self._device, crop)
        self._chunk_size = config.scenes_per_render or math.ceil(sample_count / _SAMPLES_PER_SCENE)
        self._steps_per_block = math.ceil((config.samples_per_block or sample_count) / batch_size)
        self._block_size = self._steps_per_block * batch_size

        weights = {(name, ""): getattr(config, name) for name in SOURCES}
        for kind in ("folders", "depth_camera_folders"):
            weights |= {(kind, path): weight for path, weight in sorted(getattr(config, kind).items())}
        weights = {key: weight for key, weight in weights.items() if weight > 0}
        self._fractions = np.array(list(weights.values())) / sum(weights.values())
        pairs = zip(weights, self._fractions, strict=True)
        self._sources = [self._open_source(*key, fraction, training_set) for key, fraction in pairs]
        self._cached_block: tuple[int, Batch] | None = None

    def _open_source(
        self, kind: str, path: str, fraction: float, dataset: DepthDataset | None
    ) -> SampleSource:
        config, crop, device = self._config, self._crop, self._device
        if kind in ("streets", "rooms"):
            seed, sample_count = (*self._seed, 1 + SOURCES.index(kind)), fraction * self._block_size
            return GeneratedSource(kind, config, crop, seed, device, self._chunk_size, sample_count)
        if not config.root:
            raise InputError(f"The mixture uses {kind}: add data.root=DIR, or set its weight to 0.")
        root = expand_home(config.root)
        if kind == "nyu":
            real_frames = frames.read_nyu_frames(root, config.max_frames)
        elif kind in ("kitti_depth", "kitti_taught"):
            real_frames = kitti_frames.read_depth_completion_frames(root, config.max_frames, kind)
        elif kind == "kitti_object":
            real_frames = kitti_frames.read_object_frames(root, config.max_frames)
        elif kind == "kitti_stereo":
            real_frames = kitti_frames.read_stereo_frames(root, config.max_frames)
        else:
            dataset = dataset or open_dataset(root / path, "train", "folder")
            real_frames = frames.read_directory_frames(dataset, config.max_frames, kind == "folders")
        if kind in ("nyu", "depth_camera_folders"):
            return DepthCameraSource(real_frames, crop, device)
        return LidarFrameSource(real_frames, config, crop, device, held_out=kind == "kitti_object")

    def batch(self, step: int) -> Batch:
        """Return the batch of `step`, as views into a block: (B, 3, H, W) images and (B, 1, H, W) depths."""
        block, step_in_block = divmod(step, self._steps_per_block)
        if self._cached_block is None or self._cached_block[0] != block:
            self._cached_block = None  # frees the previous block before the next is allocated
            device_type = "cpu" if self._device.type == "cpu" else "cuda"
            with torch.no_grad(), torch.autocast(device_type, enabled=False):
                self._cached_block = block, self._build_block(block)
        start = step_in_block * self._batch_size
        return Batch(*(field[start : start + self._batch_size] for field in self._cached_block[1]))

    def _build_block(self, block: int) -> Batch:
        config, size, device = self._config, self._block_size, self._device
        rng = np.random.default_rng([*self._seed, 0, block])
        ends = np.floor(np.cumsum(self._fractions) * size + rng.uniform(0.001, 0.999)).astype(int)
        counts = np.diff(ends, prepend=0).tolist()
        parts = [src.sample_crops(block, rng, n) for src, n in zip(self._sources, counts, strict=True) if n]
        crops = CropBatch(*(torch.cat(field) for field in zip(*parts, strict=True)))
        del parts
        for augment, rate in ((densify_input, config.dense_share), (drop_object_returns, config.dark_share)):
            if len(selected := np.flatnonzero(rng.random(size) < rate)):
                indices = upload_array(selected, device).long()
                subset = CropBatch(*(field[indices] for field in crops))
                augment(BatchRng(rng, len(selected), device), subset)
                crops.sparse_m[indices] = subset.sparse_m
        is_source_generated = [isinstance(source, GeneratedSource) for source in self._sources]
        is_generated = upload_array(np.repeat(is_source_generated, counts), device) > 0

        # Stratify the batches by source. A crop without input or target is replaced by the last valid one.
        strata = np.arange(size).reshape(self._batch_size, -1)
        order = upload_array(rng.permuted(strata, axis=1).T.ravel(), device).long()
        is_valid = (crops.sparse_m.amax((1, 2)) > 0) & (crops.target_m.amax((1, 2)) > 0)
        last_valid = torch.where(is_valid, torch.arange(size, device=device), -1).cummax(0).values
        order = torch.where(last_valid >= 0, last_valid, last_valid[-1:].clamp(min=0))[order]
        image, sparse_m, target_m = (field[order] for field in crops)
        del crops
        # A small block may have no valid crop. It then gets one placeholder return and an empty target.
        sparse_m[:, 0, 0] = torch.where(is_valid.any(), sparse_m[:, 0, 0], _PLACEHOLDER_DEPTH_M)
        rand = BatchRng(rng, size, device)
        image = augment_photometric(rand, image, is_generated[order].view(-1, 1, 1), config.blind_share)
        return Batch(image, sparse_m[:, None], (target_m * is_valid.any())[:, None])
