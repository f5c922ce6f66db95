"""Rendering of scene batches from the camera and from the LiDAR."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.training.simulator import primitives as p
from depth_completion_ros.training.simulator import tensors
from depth_completion_ros.training.simulator.camera import compute_view_rays, pad_to_tiles, render_camera
from depth_completion_ros.training.simulator.layout import ObjectRng
from depth_completion_ros.training.simulator.raycast import NO_HIT_M, cast_rays
from depth_completion_ros.training.simulator.rooms import RoomLayout
from depth_completion_ros.training.simulator.streets import StreetLayout
from depth_completion_ros.training.simulator.views import ViewBatch, sample_room_views, sample_street_views

_MAX_PRIMITIVES = 512  # per scene; equal for streets and rooms, so that the kernels compile once
_MAX_LAYOUTS = 32  # a larger batch reuses each layout with several views, to save host time


class SceneBatch(NamedTuple):
    """Rendered scenes.

    The LiDAR's view is a second pinhole image, cast from the LiDAR's own origin with the camera's axes.
    Any beam pattern can be sampled from it without further ray casting.
    """

    image: Tensor  # (B, 3, H, W) uint8
    depth_m: Tensor  # (B, H, W), 0 is sky
    intrinsics: Tensor  # (B, 4) fx, fy, cx, cy
    lidar_inverse_depth: Tensor  # (B, H, W) in 1/m, 0 for no hit
    lidar_probability: Tensor  # (B, H, W) uint8: the return probability times 255
    lidar_intrinsics: Tensor  # (B, 4)
    lidar_position: Tensor  # (B, 3) in the camera's optical frame
    kitti_like: Tensor  # (B,) bool


def _compute_lidar_intrinsics(views: ViewBatch, depth_m: Tensor) -> Tensor:
    """Return (4, B, 1, 1) intrinsics of a LiDAR view that covers the camera's, at half resolution or more."""
    height, width = depth_m.shape[1:]
    columns, rows = tensors.make_pixel_grid((height, width), depth_m.device)
    coarse = torch.where(depth_m > 0, depth_m, NO_HIT_M)[:, ::4, ::4]
    rays = tensors.compute_pixel_rays(views.intrinsics, columns[..., ::4], rows[:, ::4])
    projected = tensors.project_points(views.intrinsics, rays * coarse - views.lidar_position)
    focal, center = [], []
    for axis, (pixels, length) in enumerate(zip(projected, (width, height), strict=True)):
        low = pixels.amin((1, 2), keepdim=True).clamp(-length / 2, 0) - 2
        high = (pixels.amax((1, 2), keepdim=True) + 4).clamp(length, 1.5 * length) + 1
        zoom = length / (high - low)
        focal.append(views.intrinsics[axis] * zoom)
        center.append((views.intrinsics[2 + axis] - low) * zoom)
    return torch.stack(focal + center)


def compute_return_probability(
    table: Tensor, index: Tensor, distance_m: Tensor, range_m: Tensor | float
) -> Tensor:
    """Return the probability of a LiDAR return from the primitives `index` at `distance_m`."""
    fade_m = table[p.RANGE_FRACTION].flatten()[index] * range_m
    probability = table[p.RETURN_PROBABILITY].flatten()[index] * torch.sigmoid(14 * (1 - distance_m / fade_m))
    return probability * (distance_m < range_m)


def make_lidar_table(table: Tensor, delay_s: Tensor | float) -> Tensor:
    """Return a copy of `table` without transparent glass, and with moving objects advanced by `delay_s`."""
    table = table.clone()
    table[p.POROSITY] = torch.maximum(table[p.POROSITY], table[p.IS_TRANSPARENT])
    table[p.CENTER][:2] += table[p.VELOCITY] * delay_s
    return table


def render_scenes(
    table: Tensor, views: ViewBatch, size: tuple[int, int], compiled: bool = False
) -> SceneBatch:
    """Render a (COLUMN_COUNT, B, P) `table` at `size` (height, width)."""
    image, depth_m, _ = render_camera(table, views, size, compiled)
    intrinsics = _compute_lidar_intrinsics(views, depth_m)
    direction, depth_per_m = compute_view_rays(views, intrinsics, pad_to_tiles(size))
    origin = views.position + tensors.apply_matrix(views.world_from_camera, views.lidar_position)
    lidar_table = make_lidar_table(table, views.lidar_delay_s[..., 0])
    distance, index = cast_rays(lidar_table, origin, direction, compiled)
    inverse = torch.where(distance < NO_HIT_M, 1 / (distance * depth_per_m), 0)
    probability = compute_return_probability(table, index, distance, views.lidar_range_m)
    return SceneBatch(
        image,
        depth_m,
        views.intrinsics.flatten(1).T,
        inverse[:, : size[0], : size[1]],
        (255 * probability).round_().byte()[:, : size[0], : size[1]],
        intrinsics.flatten(1).T,
        views.lidar_position.flatten(1).T,
        views.kitti_like.flatten() > 0,
    )


def generate_scenes(
    kind: str,
    rng: np.random.Generator,
    count: int,
    size: tuple[int, int],
    device: torch.device,
    kitti_fraction: float = 0.5,
    compiled: bool = False,
) -> SceneBatch:
    """Generate and render `count` scenes of `kind` "streets" or "rooms", at `size` (height, width)."""
    layout = (StreetLayout if kind == "streets" else RoomLayout)(rng, min(count, _MAX_LAYOUTS))
    rand = ObjectRng(rng, count, 1)
    if kind == "streets":
        views = sample_street_views(rand, size, kitti_fraction, device)
    else:
        views = sample_room_views(rand, size, device)
    table = tensors.upload_array(layout.build_table(_MAX_PRIMITIVES), device)
    table = table[:, torch.arange(count, device=device) % layout.scene_count]
    return render_scenes(table, views, size, compiled)
