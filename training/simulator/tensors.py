"""Tensor helpers that never synchronize the host with the device."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` as float32, without blocking."""
    tensor = torch.from_numpy(np.ascontiguousarray(array, np.float32))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@cache
def get_constant(values: tuple, device: torch.device) -> Tensor:
    """Return `values` as a cached float32 tensor on `device`. Callers must not modify it."""
    return upload_array(np.array(values), device)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Dot product over a leading axis of 3."""
    return torch.addcmul(torch.addcmul(a[0] * b[0], a[1], b[1]), a[2], b[2])


def apply_matrix(matrix: Tensor, vectors: Tensor) -> Tensor:
    """Multiply (3, 3, ...) `matrix` by (3, ...) `vectors` elementwise; matmul may lose precision in TF32."""
    return dot(matrix.transpose(0, 1), vectors[:, None])


def normalize(vectors: Tensor) -> Tensor:
    """Normalize over a leading axis of 3."""
    return vectors * torch.rsqrt(dot(vectors, vectors) + 1e-20)


def compute_pixel_rays(intrinsics: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Return (3, ...) rays with z = 1 through pixels `u`, `v`. `intrinsics` is (4, ...): fx, fy, cx, cy."""
    x, y = torch.broadcast_tensors((u - intrinsics[2]) / intrinsics[0], (v - intrinsics[3]) / intrinsics[1])
    return torch.stack([x, y, torch.ones_like(x)])


def project_points(intrinsics: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column and row of (3, ...) `points`. Points behind the camera get finite values."""
    inverse_depth = points[2].clamp(min=1e-3).reciprocal()
    u = torch.addcmul(intrinsics[2], points[0] * inverse_depth, intrinsics[0])
    return u, torch.addcmul(intrinsics[3], points[1] * inverse_depth, intrinsics[1])


def make_pixel_grid(size: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the (1, 1, W) column and (1, H, 1) row indices for `size` (H, W)."""
    rows, columns = (torch.arange(length, device=device, dtype=torch.float32) for length in size)
    return columns.view(1, 1, -1), rows.view(1, -1, 1)


def splat_points(u: Tensor, v: Tensor, depth_m: Tensor, keep: Tensor, size: tuple[int, int]) -> Tensor:
    """Z-buffer the (B, ...) points where `keep` is true into (B, H, W) depth maps. 0 marks empty pixels."""
    height, width = size
    u, v, depth_m = u.round().flatten(1), v.round().flatten(1), depth_m.flatten(1)
    keep = keep.flatten(1) & (u >= 0) & (u < width) & (v >= 0) & (v < height) & (depth_m > 0)
    # Discarded points write infinity to distinct pixels, since one shared index would serialize the atomics.
    dummy_index = torch.arange(u.shape[1], device=u.device) % (height * width)
    index = torch.where(keep, v.long() * width + u.long(), dummy_index)
    nearest = depth_m.new_full((len(u), height * width), math.inf)
    nearest.scatter_reduce_(1, index, torch.where(keep, depth_m, math.inf), "amin")
    return nearest.nan_to_num_(0.0, 0.0).view(-1, height, width)


class BatchRng:
    """Samples random tensors on `device`, by default of shape (count, 1, 1): one value per sample."""

    def __init__(self, rng: np.random.Generator, count: int, device: torch.device) -> None:
        self.count = count
        self.device = device
        self.generator = torch.Generator(device if device.type == "cuda" else "cpu")
        self.generator.manual_seed(int(rng.integers(2**62)))

    def _allocate_tensor(self, shape: tuple[int, ...] | None) -> Tensor:
        return torch.empty(shape or (self.count, 1, 1), device=self.device)

    def uniform(self, low: float = 0, high: float = 1, shape: tuple[int, ...] | None = None) -> Tensor:
        return self._allocate_tensor(shape).uniform_(low, high, generator=self.generator)

    def log_uniform(self, low: float, high: float, shape: tuple[int, ...] | None = None) -> Tensor:
        return self.uniform(math.log(low), math.log(high), shape).exp_()

    def normal(self, sigma: float = 1, shape: tuple[int, ...] | None = None) -> Tensor:
        return self._allocate_tensor(shape).normal_(0, sigma, generator=self.generator)

    def bernoulli(self, probability: float | Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        return self.uniform(shape=shape) < probability

    def randint(self, length: int) -> Tensor:
        """Sample (count,) integers below `length`."""
        return torch.randint(length, (self.count,), device=self.device, generator=self.generator)
