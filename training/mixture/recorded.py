"""Sample sources for real frames stored on the device. Depth is warped without interpolation."""

import math

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.io.depth_png import UNITS_PER_METER
from depth_completion_ros.training.datasets.kitti_lines import BIN_DEG
from depth_completion_ros.training.mixture.config import MixtureConfig
from depth_completion_ros.training.mixture.crops import (
    CropBatch,
    CropWarp,
    paste_occluder,
    perturb_inverse_depth,
    sample_random_points,
    subsample_lines,
)
from depth_completion_ros.training.mixture.frames import RealFrame
from depth_completion_ros.training.simulator.tensors import BatchRng, splat_points, upload_array

_PERTURBATION_PER_M = 0.008
_MARGIN_PX = 32  # maximum distance of a crop's top above the highest return


class FrameStore:
    """Concatenates the images and labels of `frames` on `device`, so a read costs the same for any size."""

    def __init__(self, frames: list[RealFrame], device: torch.device) -> None:
        self.device = device
        sizes = np.array([frame.labels_m.shape for frame in frames])
        ends = np.cumsum(sizes.prod(1))
        # A pixel's color takes 32 bits, and its label 16 bits, as in the PNG files.
        colors, units = np.zeros((ends[-1], 4), np.uint8), np.empty(ends[-1], np.uint16)
        for (image, labels, *_), end in zip(frames, ends, strict=True):
            colors[end - labels.size : end, :3] = image.reshape(-1, 3)
            units[end - labels.size : end] = (labels.ravel() * UNITS_PER_METER).round().clip(max=2**16 - 1)
        self._colors = torch.from_numpy(colors.view(np.int32)[:, 0]).to(device)
        self._depth_units = torch.from_numpy(units.view(np.int16)).to(device)
        self._layout = torch.from_numpy(np.array([*sizes.T, ends - sizes.prod(1)])).to(device)

    def __len__(self) -> int:
        return self._layout.shape[1]

    def get_sizes(self, indices: Tensor) -> Tensor:
        """Return the (2, B, 1, 1) heights and widths of the frames at (B,) `indices`."""
        return self._layout[:2, indices, None, None]

    def sample_images(self, indices: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Return (B, 3, h, w) colors in 0..255, interpolated at (B, h, w) `u`, `v`, clamped to the frame."""
        height, width = self.get_sizes(indices)
        u, v = u.clamp(min=0).minimum(width - 1), v.clamp(min=0).minimum(height - 1)
        left, top = u.floor(), v.floor()
        du, dv = u - left, v - top
        top_left = self._compute_index(indices, left, top)
        right, below = (du > 0).long(), (dv > 0) * width

        def gather_colors(index: Tensor) -> Tensor:
            channels = self._colors.index_select(0, index.flatten()).view(torch.uint8).view(*index.shape, 4)
            return channels.permute(0, 3, 1, 2)[:, :3].contiguous().float()

        upper = gather_colors(top_left).lerp_(gather_colors(top_left + right), du[:, None])
        lower = gather_colors(top_left + below).lerp_(gather_colors(top_left + below + right), du[:, None])
        return upper.lerp_(lower, dv[:, None])

    def sample_labels_m(self, indices: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Return the label in m of the pixel nearest to (B, h, w) `u`, `v`, or 0 outside the frame."""
        height, width = self.get_sizes(indices)
        u, v = u.round(), v.round()
        is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
        index = self._compute_index(indices, u, v) * is_inside
        units = self._depth_units.index_select(0, index.flatten()).view(index.shape).int() & (2**16 - 1)
        return units * is_inside / UNITS_PER_METER

    def _compute_index(self, indices: Tensor, column: Tensor, row: Tensor) -> Tensor:
        _, width, start = self._layout[:, indices, None, None]
        return row.long() * width + column.long() + start


def _stack_returns(frame_returns: list[np.ndarray], device: torch.device) -> Tensor:
    """Stack (5, N) arrays to (5, frames, 1, N), padded with returns of depth 0."""
    max_count = max(1, *(points.shape[1] for points in frame_returns))
    stacked = np.zeros((5, len(frame_returns), 1, max_count), np.float32)
    for index, points in enumerate(frame_returns):
        stacked[:, index, 0, : points.shape[1]] = points
    return torch.from_numpy(stacked).to(device)


def _find_reference_rows(returns: np.ndarray) -> tuple[float, float, float]:
    """Return the rows of the highest return, the horizon (the farthest returns) and the lowest return."""
    if not returns.size:
        return 0, 0, 0
    rows, depth_m = returns[1:3]
    return rows.min(), float(np.median(rows[depth_m >= np.quantile(depth_m, 0.95)])), rows.max()


class LidarFrameSource:
    """Crops of LiDAR frames. With `held_out`, the target is the scan's returns that are not in the input."""

    def __init__(
        self,
        frames: list[RealFrame],
        config: MixtureConfig,
        crop: tuple[int, int],
        device: torch.device,
        held_out: bool = False,
    ) -> None:
        self._config = config
        self._crop = crop
        self._held_out = held_out
        self._store = FrameStore(frames, device)
        self._returns = _stack_returns([frame.returns for frame in frames], device)
        self._rows = upload_array(np.array([_find_reference_rows(f.returns) for f in frames]).T, device)
        weights = np.array([frame.weight for frame in frames])
        self._weights = weights / weights.sum()

    def sample_crops(self, block: int, rng: np.random.Generator, count: int) -> CropBatch:
        device = self._store.device
        rand = BatchRng(rng, count, device)
        indices = upload_array(rng.choice(len(self._weights), count, p=self._weights), device).long()
        warp = self._sample_warp(rand, indices)
        sparse_m, pixels = self._sample_input(rand, indices, warp), warp.compute_source_pixels()
        target_m = self._store.sample_labels_m(indices, *pixels)
        if self._held_out:
            # A zoomed label also covers its return's neighbors, which would leak the input into the target.
            target_m *= torch.nn.functional.max_pool2d(sparse_m, 3, 1, 1) == 0
        crops = CropBatch(self._store.sample_images(indices, *pixels), sparse_m, target_m)
        perturb_inverse_depth(rand, crops, _PERTURBATION_PER_M * rand.bernoulli(0.5))
        paste_count = int(rng.binomial(count, self._config.paste_share))
        for shift in (1, 2) if paste_count else ():
            source_images = crops.image[(torch.arange(paste_count, device=device) - shift) % count]
            subset = CropBatch(*(field[:paste_count] for field in crops))
            paste_occluder(BatchRng(rng, paste_count, device), subset, source_images)
        return crops

    def _sample_warp(self, rand: BatchRng, indices: Tensor) -> CropWarp:
        extreme = torch.where(rand.bernoulli(0.5), rand.log_uniform(0.4, 0.75), rand.log_uniform(1.3, 2.5))
        zoom = torch.where(rand.bernoulli(0.7), rand.log_uniform(0.75, 1.4), extreme)
        aligned = rand.bernoulli(0.35)
        rows = self._crop[0] / torch.where(aligned, 1, zoom)
        highest, horizon, lowest = self._rows[:, indices, None, None]
        highest = highest - _MARGIN_PX
        # Most crops keep the horizon in view, where the depth edges are.
        random_top = highest + (lowest - rows - highest) * rand.uniform(0, 1.1)
        top = torch.where(rand.bernoulli(0.75), horizon - rand.uniform(0.1, 0.6) * rows, random_top)
        top = top.maximum(highest).clamp(min=0)
        return CropWarp(rand, self._store.get_sizes(indices), self._crop, zoom, aligned, top)

    def _sample_input(self, rand: BatchRng, indices: Tensor, warp: CropWarp) -> Tensor:
        u, v, depth_m, bins, is_occluded = self._returns[:, indices]
        # A LiDAR's beams may start up to 20 cm above the origin of its scans, which tilts the lines.
        rise_m = rand.bernoulli(0.5) * rand.uniform(0.1, 0.2)
        bins = bins - rise_m / math.radians(BIN_DEG) / depth_m.clamp(min=1)
        is_subsampled = rand.bernoulli(0.8 if self._held_out else self._config.thinned_share)
        max_stride = torch.where(warp.zoom > 1.7, 4, 8)
        keep = subsample_lines(rand, bins, is_subsampled, max_stride) | bins.isnan()
        if self._held_out:
            keep &= is_subsampled | (torch.floor(bins + rand.uniform(0, 4)) % 4 != 0)
        keep &= (is_occluded == 0) | rand.bernoulli(self._config.see_through_share)
        keep &= rand.bernoulli(1 - 0.4 * rand.uniform() ** 6, tuple(u.shape))
        return splat_points(*warp.map_to_crop(u, v), depth_m, keep, self._crop)


class DepthCameraSource:
    """Crops of `frames` with dense labels. The input is a new random subset of the labels each time."""

    def __init__(self, frames: list[RealFrame], crop: tuple[int, int], device: torch.device) -> None:
        self._crop = crop
        self._store = FrameStore(frames, device)

    def sample_crops(self, block: int, rng: np.random.Generator, count: int) -> CropBatch:
        rand = BatchRng(rng, count, self._store.device)
        indices = rand.randint(len(self._store))
        size, zoom, aligned = self._store.get_sizes(indices), rand.log_uniform(0.8, 1.4), rand.bernoulli(0.4)
        max_top = (size[0] - self._crop[0] / torch.where(aligned, 1, zoom)).clamp(min=0)
        top = max_top * rand.uniform(-0.2, 1.1).clamp(0, 1)
        pixels = CropWarp(rand, size, self._crop, zoom, aligned, top).compute_source_pixels()
        depth_m = self._store.sample_labels_m(indices, *pixels)
        image = self._store.sample_images(indices, *pixels)
        crops = CropBatch(image, sample_random_points(rand, depth_m), depth_m)
        strength = 0.4 * rand.bernoulli(0.6) / depth_m.amax((1, 2), keepdim=True).clamp(min=1)
        perturb_inverse_depth(rand, crops, strength)
        return crops
