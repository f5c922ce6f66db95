"""LiDAR simulation on rendered scenes, with realistic measurement errors."""

from typing import NamedTuple

import torch
from torch import Tensor

from depth_completion_ros.training.simulator.patterns import sample_beam_pattern
from depth_completion_ros.training.simulator.scenes import SceneBatch
from depth_completion_ros.training.simulator.tensors import BatchRng, compute_pixel_rays, project_points

_PATCH_PX = (7, 14)


class SimulatedScan(NamedTuple):
    """Returns projected into the camera, including occluded ones. Fields are (B, rows, columns)."""

    points: Tensor  # (3, ...) in the optical frame
    u: Tensor
    v: Tensor
    valid: Tensor
    spacing_px: Tensor  # (B, 1, 1)


def gather_pixels(maps: Tensor, column: Tensor, row: Tensor) -> Tensor:
    """Gather from (B, H, W) `maps` at integer (B, ...) `column` and `row`, clamped to the border."""
    height, width = maps.shape[1:]
    index = row.clamp(0, height - 1).long() * width + column.clamp(0, width - 1).long()
    return maps.flatten(1).gather(1, index.flatten(1)).view(index.shape)


def _interpolate_inverse_depth(rand: BatchRng, view: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Interpolate inverse depth bilinearly. At a depth edge, take one side, or rarely a mixed pixel."""
    left, top = u.floor(), v.floor()
    a, b, c, d = (gather_pixels(view, left + dx, top + dy) for dy in (0, 1) for dx in (0, 1))
    du, dv = u - left, v - top
    bilinear = torch.lerp(torch.lerp(a, b, du), torch.lerp(c, d, du), dv)
    nearest_neighbor = torch.where(dv < 0.5, torch.where(du < 0.5, a, b), torch.where(du < 0.5, c, d))
    nearest, farthest = a.maximum(b).maximum(c.maximum(d)), a.minimum(b).minimum(c.minimum(d))
    edge_noise = rand.uniform(shape=tuple(u.shape))
    at_edge = torch.where(edge_noise < rand.uniform(0, 0.8), nearest, nearest_neighbor)  # beam divergence
    is_smooth = (farthest > 0.93 * nearest) | ((edge_noise > 0.96) & (farthest > 0.7 * nearest))
    return torch.where(is_smooth, bilinear, at_edge)


def simulate_scan(rand: BatchRng, scenes: SceneBatch) -> SimulatedScan:
    """Scan each of `scenes` with a randomly sampled sensor."""
    height, width = scenes.depth_m.shape[1:]
    camera, view = scenes.intrinsics.T[..., None, None], scenes.lidar_intrinsics.T[..., None, None]
    is_kitti = scenes.kitti_like.view(-1, 1, 1)
    u, v, has_beam, spacing_px = sample_beam_pattern(rand, view, is_kitti, (height, width))
    shape = tuple(u.shape)
    inverse = _interpolate_inverse_depth(rand, scenes.lidar_inverse_depth, u, v)
    probability = gather_pixels(scenes.lidar_probability, u.round(), v.round()) / 255
    # Weak returns drop out mostly in patches, and every pulse also drops out independently.
    patches = rand.uniform(shape=(rand.count, height // _PATCH_PX[0] + 1, width // _PATCH_PX[1] + 1))
    patch = gather_pixels(patches, u / _PATCH_PX[1] + rand.normal(0.3, shape), v / _PATCH_PX[0])
    probability = torch.lerp(probability, (patch < probability).float(), 0.8)
    probability = probability * (1 - rand.uniform() ** 4 * torch.where(is_kitti, 0.05, 0.5))
    valid = has_beam & (u >= 0) & (u <= width - 1) & (v >= 0) & (v <= height - 1) & (inverse > 1e-3)
    valid = valid & rand.bernoulli(probability, shape)

    # Range noise and a per-laser bias. Both decrease below 5 m, as for indoor sensors.
    depth_m = 1 / inverse.clamp(min=1e-3)
    sigma_m = torch.where(is_kitti, rand.uniform(0.01, 0.022), rand.log_uniform(0.004, 0.03))
    noise = rand.normal(1, shape) + rand.normal(0.6, (*shape[:2], 1))
    depth_m = depth_m + noise * sigma_m * (depth_m / 5).clamp(max=1)
    is_dust = rand.bernoulli(0.002 * rand.bernoulli(0.1), shape)
    depth_m = torch.where(is_dust, depth_m * rand.uniform(0.2, 1, shape), depth_m)

    # A timing error translates the whole scan, and a calibration error rotates it slightly.
    error_scale = rand.uniform() ** 2 * torch.where(is_kitti, 1.2, 2)
    shift_m = error_scale * torch.stack([rand.normal(0.008), rand.normal(0.005), rand.normal(0.02)])
    shift_m = shift_m * (depth_m / 8).clamp(max=1)
    points = compute_pixel_rays(view, u, v) * depth_m + scenes.lidar_position.T[..., None, None] + shift_m
    u, v = project_points(camera, points)
    error_px, roll = error_scale * (camera[0] / 720).sqrt(), error_scale * rand.normal(0.002)
    new_u = u + rand.normal(1.2) * error_px - roll * (v - height / 2)
    new_v = v + rand.normal(0.8) * error_px + roll * (u - width / 2)
    return SimulatedScan(points, new_u, new_v, valid & (points[2] > 0.2), spacing_px * camera[1] / view[1])
