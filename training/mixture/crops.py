"""The batch type that sample sources return, the geometry of random crops, and depth augmentations.

The augmentations simulate cases that are rare in recordings, and modify their `crops` in place.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.training.simulator.tensors import BatchRng, make_pixel_grid

_CELL_PX = 8
_NYU_POINTS_PER_PIXEL = 500 / (228 * 304)


class CropBatch(NamedTuple):
    image: Tensor  # (B, 3, H, W) float32 in 0..255, before photometric augmentation
    sparse_m: Tensor  # (B, H, W)
    target_m: Tensor  # (B, H, W)


def sample_random_points(rand: BatchRng, depth_m: Tensor) -> Tensor:
    """Keep random pixels of (B, H, W) `depth_m`: usually NYUv2's 500 per frame, otherwise 50 to 5,000."""
    density = _NYU_POINTS_PER_PIXEL * torch.where(rand.bernoulli(0.7), 1, rand.log_uniform(0.1, 10))
    return depth_m * rand.bernoulli(density, tuple(depth_m.shape))


class CropWarp:
    """A random zoom, roll and flip that maps frames of (2, B, 1, 1) `size` to `crop` (h, w).

    `zoom`, `aligned` and `top` are (B, 1, 1). The `aligned` samples are only translated by whole pixels and
    flipped. `top` is each crop's first row, and is limited so that the crop fits in the frame.
    """

    def __init__(
        self, rand: BatchRng, size: Tensor, crop: tuple[int, int], zoom: Tensor, aligned: Tensor, top: Tensor
    ) -> None:
        height, width = size
        self._crop = crop
        self.zoom = torch.where(aligned, 1, zoom).maximum(crop[0] / height).maximum(crop[1] / width)
        roll = rand.normal(0.04) * ~aligned
        self._cos, self._sin = roll.cos(), roll.sin()
        self._mirror = torch.where(rand.bernoulli(0.5), -1.0, 1.0)
        self._crop_u, self._crop_v = (crop[1] - 1) / 2, (crop[0] - 1) / 2  # the crop's center
        left = (width - crop[1] / self.zoom) * rand.uniform(-0.05, 1.05).clamp(0, 1)
        self._frame_u = left.round() + self._crop_u / self.zoom
        self._frame_v = top.minimum(height - crop[0] / self.zoom).round() + self._crop_v / self.zoom

    def compute_source_pixels(self) -> tuple[Tensor, Tensor]:
        """Return the (B, h, w) frame column and row of every crop pixel."""
        u, v = make_pixel_grid(self._crop, self.zoom.device)
        x, y = (u - self._crop_u) * self._mirror / self.zoom, (v - self._crop_v) / self.zoom
        return self._frame_u + self._cos * x - self._sin * y, self._frame_v + self._sin * x + self._cos * y

    def map_to_crop(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Convert (B, 1, N) frame columns `u` and rows `v` to crop coordinates."""
        x, y = u - self._frame_u, v - self._frame_v
        cos, sin = self._cos * self.zoom, self._sin * self.zoom
        crop_u = (self._crop_u + x * (cos * self._mirror)).addcmul_(y, sin * self._mirror)
        return crop_u, (self._crop_v + y * cos).addcmul_(x, -sin)


def perturb_inverse_depth(rand: BatchRng, crops: CropBatch, strength: Tensor) -> None:
    """Add a random plane, of magnitude `strength` (B, 1, 1) in 1/m, to the inverse depth.

    Planar surfaces remain planar, and each use of a scene has different geometry, which limits memorization.
    """
    height, width = crops.sparse_m.shape[1:]
    u, v = make_pixel_grid((height, width), rand.device)
    slope = rand.normal(0.6) * (u / width - 0.5) + rand.normal(0.6) * (v / height - 0.5)
    plane = (rand.uniform(-0.7, 1) + slope) * strength
    for depth_m in (crops.sparse_m, crops.target_m):
        depth_m /= (1 + plane * depth_m).clamp_(min=0.4)


def drop_object_returns(rand: BatchRng, crops: CropBatch) -> None:
    """Remove the returns of one foreground object per crop, to simulate a low-reflectance surface."""
    inverse = crops.sparse_m.reciprocal().nan_to_num_(posinf=0)
    nearest = F.max_pool2d(inverse, _CELL_PX, ceil_mode=True)
    row_average = F.avg_pool2d(nearest, (1, 9), 1, (0, 4), count_include_pad=False)
    contrast = (nearest / (row_average + 1e-6)).clamp(max=1.5) * rand.uniform(0.8, 1, tuple(nearest.shape))
    cell = contrast.flatten(1).argmax(1, keepdim=True)
    object_inverse = nearest.flatten(1).gather(1, cell)[..., None]
    row, column = cell[..., None] // nearest.shape[2], cell[..., None] % nearest.shape[2]
    u, v = make_pixel_grid((inverse.shape[1], inverse.shape[2]), rand.device)
    in_box = (u - (column + 0.5) * _CELL_PX).abs() < rand.log_uniform(12, 60)
    in_box = in_box & ((v - (row + 0.5) * _CELL_PX).abs() < rand.log_uniform(20, 70))
    is_dropped = in_box & (inverse > object_inverse * rand.uniform(0.85, 0.95))
    has_other_returns = (inverse * ~is_dropped).amax((1, 2), keepdim=True) > 0
    crops.sparse_m.masked_fill_(is_dropped & has_other_returns, 0)


def densify_input(rand: BatchRng, crops: CropBatch) -> None:
    """Copy targets into the input, up to a density of 30%, to simulate a low-resolution camera."""
    shape = tuple(crops.target_m.shape)
    labeled = crops.target_m > 0
    probability = rand.uniform(0.05, 0.25) / labeled.float().mean((1, 2), keepdim=True)
    added = labeled & (crops.sparse_m == 0) & rand.bernoulli(probability.clamp(max=0.8), shape)
    crops.sparse_m.add_(added * crops.target_m * (1 + rand.normal(0.001, shape)))


def paste_occluder(rand: BatchRng, crops: CropBatch, source_images: Tensor) -> None:
    """Paste a pole- or blob-shaped patch of (B, 3, H, W) `source_images` in front of each scene."""
    height, width = crops.sparse_m.shape[1:]
    u, v = make_pixel_grid((height, width), rand.device)
    dv = (v - height * rand.uniform(0, 0.6)) / (height * rand.log_uniform(0.08, 0.5))
    half_width = rand.log_uniform(2, 50) * (1 + rand.uniform(0, 0.3) * torch.sin(dv * rand.uniform(2, 9)))
    power = rand.log_uniform(1.5, 10)
    half_width = half_width * (1 - dv.abs().clamp(max=1) ** power) ** (1 / power)
    du = u - width * rand.uniform() - dv * rand.normal(5)
    is_covered = du.abs() < half_width
    is_hit = (du - rand.normal(0.8)).abs() < half_width

    all_depth_m = torch.maximum(crops.sparse_m, crops.target_m)
    nearest = torch.where(is_covered & (all_depth_m > 0), all_depth_m, math.inf).amin((1, 2), keepdim=True)
    has_depth = nearest < math.inf
    depth_m = nearest.nan_to_num(posinf=1) * rand.uniform(0.6, 1)
    depth_m = depth_m * (1 + (du / half_width.clamp(min=2)).clamp(-1, 1) * rand.normal(0.005))
    crops.sparse_m.copy_(torch.where(has_depth & is_hit & (crops.sparse_m > 0), depth_m, crops.sparse_m))
    crops.target_m.copy_(torch.where(has_depth & is_covered & (crops.target_m > 0), depth_m, crops.target_m))
    opacity = ((half_width - du.abs()) / 1.5 + 0.5).clamp(0, 1) * (has_depth & (half_width > 0))
    crops.image.lerp_(source_images.flip(-2), opacity[:, None])


def subsample_lines(
    rand: BatchRng, bins: Tensor, is_subsampled: Tensor, max_stride: Tensor | int = 8
) -> Tensor:
    """Return the mask of kept returns: every 2nd, 4th or 8th of the elevation `bins` if `is_subsampled`."""
    stride = torch.where(is_subsampled, 2 ** rand.uniform(1.1, 3.9).floor(), 1).clamp(max=max_stride)
    return torch.floor(bins + rand.uniform(0, 8)) % stride == 0
