"""A sample source backed by a pool of rendered scenes, which is replaced chunk by chunk."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.training.batch import SKY
from depth_completion_ros.training.datasets.kitti_lines import BIN_DEG, CALIBRATIONS
from depth_completion_ros.training.mixture.config import MixtureConfig
from depth_completion_ros.training.mixture.crops import CropBatch, sample_random_points, subsample_lines
from depth_completion_ros.training.simulator import tensors
from depth_completion_ros.training.simulator.lidar import gather_pixels, simulate_scan
from depth_completion_ros.training.simulator.scenes import SceneBatch, generate_scenes
from depth_completion_ros.training.simulator.tensors import BatchRng, splat_points

_CELL_PX = 8
_MAX_RADIUS_CELLS = 10
_HOLE_CELLS = 3  # holes in the scan, such as dark cars, are filled up to this radius
_MAX_DEPTH_RATIO = 1.2  # of a surface to the farthest nearby return


@dataclass
class GeneratedSource:
    """Crops of streets or rooms. Chunk k depends only on `seed` and k, so any block can be reproduced."""

    kind: str
    config: MixtureConfig
    crop: tuple[int, int]
    seed: tuple[int, ...]
    device: torch.device
    chunk_size: int
    samples_per_block: float

    def __post_init__(self) -> None:
        self._chunks_per_block = self.samples_per_block / (self.config.reuse * self.chunk_size)
        self._slot_chunks = [-1] * max(self.config.pool_renders, math.ceil(self._chunks_per_block))
        self._pool: list[Tensor] = []

    def _refresh_pool(self, block: int) -> int:
        """Render the chunks that `block` needs and the pool lacks. Returns the number of valid scenes."""
        end = math.ceil((block + 1) * self._chunks_per_block)
        slot_count, size = len(self._slot_chunks), self.chunk_size
        options = self.config.kitti_like_share, self.config.compile and self.device.type == "cuda"
        for chunk_index in range(max(end - slot_count, 0), end):
            slot = chunk_index % slot_count
            if self._slot_chunks[slot] == chunk_index:
                continue
            rng = np.random.default_rng([*self.seed, chunk_index])
            scenes = generate_scenes(self.kind, rng, size, self.crop, self.device, *options)
            self._pool = self._pool or [new.new_empty(slot_count * size, *new.shape[1:]) for new in scenes]
            for stored, new in zip(self._pool, scenes, strict=True):
                stored[slot * size : (slot + 1) * size] = new
            self._slot_chunks[slot] = chunk_index
        return min(end, slot_count) * size

    def sample_crops(self, block: int, rng: np.random.Generator, count: int) -> CropBatch:
        rand = BatchRng(rng, count, self.device)
        indices = rand.randint(self._refresh_pool(block))
        scenes = SceneBatch(*(stored[indices] for stored in self._pool))
        sparse_m, target_m = self._sample_scan(rand, scenes)
        if self.kind == "rooms":
            jittered_m = _jitter_depth_edges(rand, scenes.depth_m)
            has_lidar = rand.bernoulli(self.config.room_lidar_share)
            sparse_m = torch.where(has_lidar, sparse_m, sample_random_points(rand, jittered_m))
            target_m = torch.where(has_lidar, target_m, jittered_m)
        # Real surfaces are less flat than primitives are.
        noise = rand.normal(1, (count, 1, 5, 7)) * (rand.bernoulli(0.5) * rand.uniform(0, 0.025))[:, None]
        scale = F.interpolate(1 + noise, (20, 28), mode="bicubic", align_corners=True)
        scale = F.interpolate(scale, self.crop, mode="bilinear")[:, 0]
        sparse_m, target_m = sparse_m * scale, torch.where(target_m > 0, target_m * scale, target_m)
        flip = rand.bernoulli(0.5)
        image = torch.where(flip[:, None], scenes.image.flip(-1), scenes.image).float()
        return CropBatch(image, *(torch.where(flip, depth.flip(-1), depth) for depth in (sparse_m, target_m)))

    def _sample_scan(self, rand: BatchRng, scenes: SceneBatch) -> tuple[Tensor, Tensor]:
        points, u, v, valid, spacing_px = simulate_scan(rand, scenes)
        depth_m = scenes.depth_m
        if self.config.fat_share:
            depth_m = dilate_foreground(depth_m, rand.bernoulli(self.config.fat_share))
        # As in KITTI's protocol, the target of a subsampled scan is that of the full scan.
        full_scan_m = splat_points(u, v, points[2], valid, self.crop)
        target_m = mask_unobservable(rand, depth_m, full_scan_m, spacing_px)

        is_subsampled = scenes.kitti_like.view(-1, 1, 1) & rand.bernoulli(self.config.thinned_share)
        valid = valid & subsample_lines(rand, compute_device_bins(points), is_subsampled)
        surface_m = gather_pixels(scenes.depth_m, u.round(), v.round())
        is_occluded = (surface_m > 0) & (points[2] > 1.15 * surface_m)
        # The node's filter detects most, but not all, occluded returns.
        detection_rate = ~rand.bernoulli(self.config.see_through_share) * rand.uniform(0.6, 1)
        is_detected = rand.bernoulli(detection_rate, tuple(u.shape))
        return splat_points(u, v, points[2], valid & ~(is_occluded & is_detected), self.crop), target_m


def _jitter_depth_edges(rand: BatchRng, depth_m: Tensor) -> Tensor:
    """Displace the edges of (B, H, W) `depth_m` randomly by about a pixel, as a Kinect does."""
    height, width = depth_m.shape[1:]
    jitter = rand.normal(1, (rand.count, 2, height // 5 + 2, width // 5 + 2))
    jitter = jitter * rand.uniform(0, 0.9)[:, None] + rand.normal(0.5, (rand.count, 2, 1, 1))
    jitter = F.interpolate(jitter, (height, width), mode="bilinear")
    u, v = tensors.make_pixel_grid((height, width), depth_m.device)
    grid = [(u + jitter[:, 0]) * (2 / (width - 1)) - 1, (v + jitter[:, 1]) * (2 / (height - 1)) - 1]
    return F.grid_sample(depth_m[:, None], torch.stack(grid, -1), "bilinear", "border", True)[:, 0]


def compute_device_bins(points: Tensor) -> Tensor:
    """Return `kitti_lines.compute_elevation_bins` for (3, B, H, W) `points` in camera 2's optical frame."""
    rig = CALIBRATIONS["2011_09_26"]
    origin, up = tensors.get_constant((rig.lidar_origin_m, rig.lidar_up), points.device).view(2, 3, 1, 1, 1)
    return tensors.dot(tensors.normalize(points - origin), up).clamp(-1, 1).asin() / math.radians(BIN_DEG)


def _compute_depth_limit(sparse_m: Tensor, spacing_px: Tensor) -> Tensor:
    """Return the (B, H, W) maximum of `sparse_m` within about `spacing_px` of each pixel, or 0."""
    farthest = F.max_pool2d(sparse_m, _CELL_PX, ceil_mode=True)
    radius_cells = (spacing_px / _CELL_PX).round().clamp(min=1)
    for iteration in range(_MAX_RADIUS_CELLS):
        farthest = torch.where(radius_cells > iteration, F.max_pool2d(farthest, 3, 1, 1), farthest)
    window = (2 * _HOLE_CELLS + 1, 1, _HOLE_CELLS)
    closed = -F.max_pool2d(-F.max_pool2d(farthest, *window), *window)
    limit = F.interpolate(closed[:, None], scale_factor=_CELL_PX)[:, 0]
    return limit[:, : sparse_m.shape[1], : sparse_m.shape[2]]


def _find_edge_background(rand: BatchRng, depth_m: Tensor) -> Tensor:
    """Return the mask of background within 0 to 2 px of a depth edge, where the image is blurred."""
    inverse = depth_m.reciprocal().nan_to_num_(posinf=0)
    width_px, nearest = rand.uniform(0.1, 2.2), inverse
    for radius_px in (1, 2):
        nearest = torch.where(width_px > radius_px, F.max_pool2d(nearest, 3, 1, 1), nearest)
    return nearest > 1.25 * inverse


def dilate_foreground(depth_m: Tensor, selected: Tensor) -> Tensor:
    """Dilate the foreground of (B, H, W) `depth_m` by 1 px where (B, 1, 1) `selected`, as in real labels."""
    inverse = depth_m.reciprocal().nan_to_num_(posinf=0)
    nearest = F.max_pool2d(inverse, 3, 1, 1)
    return torch.where(selected & (nearest > 1.25 * inverse), nearest.reciprocal(), depth_m)


def mask_unobservable(rand: BatchRng, depth_m: Tensor, sparse_m: Tensor, spacing_px: Tensor) -> Tensor:
    """Return (B, H, W) targets: `depth_m` near the returns in `sparse_m`, SKY for sky, and 0 elsewhere.

    Ground truth that the scan and the image do not determine would otherwise dominate the loss.
    """
    is_observable = depth_m < _MAX_DEPTH_RATIO * _compute_depth_limit(sparse_m, spacing_px)
    return torch.where(depth_m > 0, depth_m * (is_observable & ~_find_edge_background(rand, depth_m)), SKY)
