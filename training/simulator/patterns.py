"""Beam patterns: spinning rings, solid-state rasters, rosettes and random points.

Only the beams inside a scene's LiDAR view are generated, as a (B, rows, columns) grid of fixed size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from depth_completion_ros.training.simulator import tensors
from depth_completion_ros.training.simulator.tensors import BatchRng, apply_matrix, normalize

DEGREE = math.pi / 180
_P_SOLID_STATE, _P_ROSETTE, _P_RANDOM = 0.14, 0.1, 0.06  # pattern probabilities of non-KITTI LiDARs


class BeamPattern(NamedTuple):
    u: Tensor  # (B, rows, columns) pixels in the LiDAR's view
    v: Tensor
    valid: Tensor  # bool
    spacing_px: Tensor  # (B, 1, 1) the gap between neighboring rings or points


def _compute_tilt(pitch: Tensor, roll: Tensor) -> Tensor:
    """Return the (3, 3, ...) rotation from the LiDAR's axes (as an optical frame) to the camera's."""
    cp, sp, cr, sr = pitch.cos(), pitch.sin(), roll.cos(), roll.sin()
    entries = [cr, -sr * cp, sr * sp, sr, cr * cp, -cr * sp, torch.zeros_like(cp), sp, cp]
    return torch.stack(entries).unflatten(0, (3, 3))


def _compute_angular_extent(intrinsics: Tensor, tilt: Tensor, size: tuple[int, int]) -> list[Tensor]:
    """Return the minimum and maximum azimuth and elevation of the view in rad, each (B, 1, 1)."""
    grid = tensors.get_constant((0, 0.25, 0.5, 0.75, 1), intrinsics.device).view(1, 1, -1)
    rays = tensors.compute_pixel_rays(intrinsics, grid * size[1], grid.mT * size[0])
    x, y, z = apply_matrix(tilt.transpose(0, 1), normalize(rays))
    azimuth, elevation = torch.atan2(x, z), torch.asin(-y.clamp(-1, 1))
    return [reduce(a, (1, 2), True) for a in (azimuth, elevation) for reduce in (torch.amin, torch.amax)]


def _sample_scan_lines(
    rand: BatchRng, intrinsics: Tensor, is_kitti: Tensor, size: tuple[int, int], grid: tuple[int, int]
) -> BeamPattern:
    """Sample 8 to 128 rings, or the sinusoidal rows of a solid-state scanner."""
    column, row = tensors.make_pixel_grid(grid, rand.device)
    per_ring, focal = (rand.count, grid[0], 1), intrinsics[1]
    solid_state = ~is_kitti & rand.bernoulli(_P_SOLID_STATE / (1 - _P_ROSETTE - _P_RANDOM))
    tilt_sigma = torch.where(is_kitti, 0.003, 0.03 + 0.1 * rand.bernoulli(0.15))
    pitch = rand.normal() * tilt_sigma - 0.008 * is_kitti
    tilt = _compute_tilt(pitch, rand.normal() * tilt_sigma * 0.7 - 0.01 * is_kitti)
    left, right, low, high = _compute_angular_extent(intrinsics, tilt, size)

    ring_count = torch.where(is_kitti, 64, 2 ** torch.floor(rand.uniform(3.5, 7.6)))
    ring_count = torch.where(solid_state, 128, ring_count)
    ring_step = (rand.log_uniform(15, 48) * DEGREE / ring_count).minimum(min(110, size[0] / 2) / focal)
    ring_step = torch.where(is_kitti, 0.343 * DEGREE, ring_step).maximum((high - low) / (grid[0] - 1))
    # Many sensors, including the HDL-64, have a larger ring spacing below `break_ring`.
    top = torch.where(is_kitti, 2.0 * DEGREE, high + (high - low) * rand.uniform(-0.55, 0.8))
    break_ring = torch.where(is_kitti, 31.5, (top - low) / ring_step * rand.uniform(0.3, 1.2))
    step_ratio = torch.where(is_kitti, 1.52, torch.where(rand.bernoulli(0.35), rand.uniform(1.3, 3), 1))
    rings_above = ((top - high) / ring_step).clamp(min=0)
    wide_ring = break_ring + (rings_above - break_ring) / step_ratio
    ring = torch.where(rings_above < break_ring, rings_above, wide_ring).floor() + row
    steps_down = ring + (step_ratio - 1) * (ring - break_ring).clamp(min=0) + rand.normal(0.06, per_ring)
    elevation = top - ring_step * steps_down

    step = torch.where(rand.bernoulli(0.25), 0.35 * DEGREE, rand.log_uniform(0.09, 0.3) * DEGREE)
    step = torch.where(is_kitti, 0.18 * DEGREE, step)
    step = torch.where(solid_state, ring_step * rand.uniform(0.4, 1.2), step)
    step = step.maximum((right - left) / grid[1])
    azimuth = left + step * (column + rand.uniform(shape=per_ring) * (is_kitti | rand.bernoulli(0.7)))
    phase = azimuth * rand.log_uniform(4, 40) + rand.uniform(0, 7) + math.pi * ring * rand.bernoulli(0.5)
    elevation = elevation + phase.sin() * (solid_state * ring_step * rand.uniform(0, 1.5))

    rays = torch.stack([elevation.cos() * azimuth.sin(), -elevation.sin(), elevation.cos() * azimuth.cos()])
    rays = apply_matrix(tilt, rays)
    is_active = rand.bernoulli(torch.where(~is_kitti & rand.bernoulli(0.2), 0.85, 0.997), per_ring)
    valid = is_active & (is_kitti <= (ring < 64)) & (ring < ring_count + rings_above) & (rays[2] > 0.05)
    return BeamPattern(*tensors.project_points(intrinsics, rays), valid, ring_step * step_ratio * focal)


def _sample_unstructured(rand: BatchRng, size: tuple[int, int], grid: tuple[int, int]) -> BeamPattern:
    """Sample the rosette pattern of two counter-rotating prisms, or uniformly random points."""
    height, width = size
    shape, max_count = (rand.count, *grid), grid[0] * grid[1]
    index = torch.arange(max_count, device=rand.device, dtype=torch.float32).view(1, *grid)
    is_rosette = rand.bernoulli(_P_ROSETTE / (_P_ROSETTE + _P_RANDOM))
    count = max_count * torch.where(is_rosette, rand.log_uniform(0.12, 1), rand.log_uniform(0.004, 0.3))
    radius = max(size) * rand.uniform(0.25, 0.55)
    angle = index * (rand.uniform(1.5, 4) / radius) + rand.uniform(0, 7)
    counter_angle = -angle * rand.uniform(0.55, 0.8)
    u = width * rand.uniform(0.1, 0.9) + radius * (angle.cos() + counter_angle.cos())
    v = height * rand.uniform(0.1, 0.9) + radius * (angle.sin() + counter_angle.sin())
    u = torch.where(is_rosette, u, rand.uniform(0, width, shape))
    v = torch.where(is_rosette, v, rand.uniform(0, height, shape))
    return BeamPattern(u, v, index < count, (height * width / count).sqrt() * (1.5 + 4 * is_rosette))


def sample_beam_pattern(
    rand: BatchRng, intrinsics: Tensor, is_kitti: Tensor, size: tuple[int, int]
) -> BeamPattern:
    """Sample a pattern per view of `size` and (4, B, 1, 1) `intrinsics`: an HDL-64 where `is_kitti`."""
    grid = (size[0] // 3 + 2, size[1] * 5 // 9)
    is_unstructured = ~is_kitti & rand.bernoulli(_P_ROSETTE + _P_RANDOM)
    unstructured = _sample_unstructured(rand, size, grid)
    field_pairs = zip(unstructured, _sample_scan_lines(rand, intrinsics, is_kitti, size, grid), strict=True)
    return BeamPattern(*(torch.where(is_unstructured, *fields) for fields in field_pairs))
