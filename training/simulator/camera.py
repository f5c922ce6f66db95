"""Camera rendering: textured and shaded images with shadows, and ground-truth depth."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from depth_completion_ros.training.simulator import primitives as p
from depth_completion_ros.training.simulator import tensors
from depth_completion_ros.training.simulator.raycast import MAX_CANDIDATES, NO_HIT_M, TILE_SIZE, cast_rays
from depth_completion_ros.training.simulator.tensors import apply_matrix, dot, normalize
from depth_completion_ros.training.simulator.textures import BLOTCHES, NOISE, sample_texture
from depth_completion_ros.training.simulator.views import ViewBatch

_MAX_SHADING_DISTANCE_M = 400.0


def pad_to_tiles(size: tuple[int, int]) -> tuple[int, int]:
    """Round `size` up to a multiple of TILE_SIZE."""
    return size[0] + -size[0] % TILE_SIZE, size[1] + -size[1] % TILE_SIZE


def compute_view_rays(views: ViewBatch, intrinsics: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return (3, B, H, W) unit rays in the world frame, and their (B, H, W) depth per meter of range."""
    u, v = tensors.make_pixel_grid(size, intrinsics.device)
    rays = normalize(tensors.compute_pixel_rays(intrinsics, u, v))
    return apply_matrix(views.world_from_camera, rays), rays[2]


def _compute_surface(hit: Tensor, point: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return normals, texture coordinates in meters, and the quadric's value (below 1 inside foliage)."""
    axes = hit[p.AXES].unflatten(0, (3, 3))
    local = apply_matrix(axes, point - hit[p.CENTER])
    abs_local = local.abs()
    max_coordinate = abs_local.amax(0)
    face = abs_local >= max_coordinate
    gradient = hit[p.ROUNDNESS] * local
    quadric = dot(gradient, local)
    # Shading normals of rounded boxes are smoother than their geometry.
    gradient = gradient + face * local * (max_coordinate > 0.999) + 1e-6 * face * local
    normal = normalize(apply_matrix(axes.transpose(0, 1), gradient * hit[p.HALF_SIZE].clamp(max=1).sqrt()))
    local_m = local * hit[p.HALF_SIZE]
    # The offset decorrelates the textures of adjacent primitives.
    u_m = torch.where(face[0], local_m[1], local_m[0]) + hit[p.CENTER][0]
    return normal, u_m, torch.where(face[2], local_m[1], local_m[2]), quadric


def _compute_albedo(hit: Tensor, u_m: Tensor, v_m: Tensor, pixel_m: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (3, B, H, W) albedo, and its fine noise component in about -0.5..0.5."""
    cos, sin = hit[p.PATTERN_ANGLE].cos(), hit[p.PATTERN_ANGLE].sin()
    scale = hit[p.PATTERN_SCALE]
    u, v = (cos * u_m + sin * v_m) * scale[0], (cos * v_m - sin * u_m) * scale[1]
    weight = sample_texture(hit[p.PATTERN], u, v, pixel_m * scale[0])
    grain = sample_texture(NOISE + 1, 0.31 * u_m, 0.31 * v_m, 0.2 * pixel_m) - 0.5
    color = torch.lerp(hit[p.COLOR], hit[p.PATTERN_COLOR], weight)
    return color * (2 * grain * hit[p.NOISE_CONTRAST]).exp(), grain


def _compute_sky_radiance(views: ViewBatch, direction: Tensor) -> Tensor:
    sin_elevation = direction[2].clamp(min=0)
    u, v = 0.12 * direction[:2] / (sin_elevation + 0.15) + views.light_position[:2]
    cloud = sample_texture(NOISE + 7, u, v, torch.zeros_like(u))
    cloudiness = (torch.exp(-7 * sin_elevation) * 0.7 + (4 * cloud - 2.2).clamp(min=0)).clamp(max=1)
    return torch.lerp(views.sky, views.sky[2:], cloudiness)


def _compute_direct_light(
    table: Tensor, views: ViewBatch, point: Tensor, normal: Tensor, pixel_m: Tensor, trace: Callable
) -> Tensor:
    """Return the (B, H, W) direct illumination in 0..1: Lambertian shading times shadows."""
    offset = views.light_position - point
    light_direction = normalize(offset)
    occluder_m, _ = trace(table, point + 0.015 * normal, light_direction)
    ground_xy = point[:2] - light_direction[:2] * point[2] / light_direction[2].clamp(min=0.2)
    u, v = 0.035 * ground_xy + views.light_position[:2]
    shade = sample_texture(BLOTCHES + 4, u, v, 0.035 * pixel_m)
    is_lit = occluder_m > dot(offset, light_direction)
    return dot(normal, light_direction).clamp(min=0) * is_lit * (1 - views.shadow_strength * shade)


def render_camera(
    table: Tensor,
    views: ViewBatch,
    size: tuple[int, int],
    compiled: bool = False,
    top_k: int = MAX_CANDIDATES,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (B, 3, H, W) uint8 images, (B, H, W) depth in m (0 is sky) and (B, H, W) primitive indices."""
    direction, depth_per_m = compute_view_rays(views, views.intrinsics, pad_to_tiles(size))
    trace = partial(cast_rays, compiled=compiled, top_k=top_k)
    distance, index = trace(table, views.position, direction)
    is_hit = distance < NO_HIT_M
    # Sky pixels take their bundle's nearest distance, which keeps the bundles of shadow rays narrow.
    nearest = -torch.nn.functional.max_pool2d(-distance, TILE_SIZE)
    nearest = nearest[:, :, None, :, None].expand(-1, -1, TILE_SIZE, -1, TILE_SIZE).reshape(distance.shape)
    range_m = torch.where(is_hit, distance, nearest).clamp(max=_MAX_SHADING_DISTANCE_M)
    point = torch.addcmul(views.position, direction, range_m)
    hit = table[p.APPEARANCE].flatten(1)[:, index]

    normal, u_m, v_m, quadric = _compute_surface(hit, point)
    cosine = dot(normal, direction)
    pixel_m = range_m / views.intrinsics[0] * cosine.abs().clamp(min=0.02).rsqrt()
    albedo, grain = _compute_albedo(hit, u_m, v_m, pixel_m)
    light = views.light * _compute_direct_light(table, views, point, normal, pixel_m, trace)
    visibility = (0.75 + 0.3 * normal[2]) * (1 - hit[p.IS_FOLIAGE] * (1.6 * (1 - quadric)).clamp(0, 0.7))
    noise = sample_texture(NOISE + 7, 0.04 * (point[0] + point[2]), 0.04 * point[1], 0.1 * pixel_m)
    radiance = albedo * (light + views.ambient * (visibility * (0.4 + 1.2 * noise)) + hit[p.EMISSION])

    reflected_z = direction[2] - 2 * cosine * normal[2] + 0.15 * grain
    specular = hit[p.GLOSS] * (0.035 + 0.4 * (1 - cosine.abs()) ** 4) * torch.sigmoid(12 * reflected_z - 2)
    haze = 1 - torch.exp(range_m * (-1 / 5000))
    radiance = torch.addcmul(radiance, 0.5 * (views.sky + views.sky[1:2]), specular + haze)

    # Auto-exposure ignores the sky, which therefore often saturates, as in real driving images.
    hit_count = is_hit.sum((1, 2), keepdim=True).clamp(min=1)
    mean_amplitude = (radiance[1].sqrt() * is_hit).sum((1, 2), keepdim=True) / hit_count
    radiance = torch.where(is_hit, radiance, _compute_sky_radiance(views, direction))
    gain = views.exposure / (1.25 * mean_amplitude * mean_amplitude + 0.01)
    image = (radiance * gain).clamp_(0, 1).pow_(1 / 1.9)
    image = image.mul_(255).round_().nan_to_num_().byte().transpose(0, 1)
    depth_m = torch.where(is_hit, distance * depth_per_m, 0)
    height, width = size
    return image[..., :height, :width], depth_m[:, :height, :width], index[:, :height, :width]
