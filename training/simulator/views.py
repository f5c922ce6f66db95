"""Random camera poses, LiDAR extrinsics and lighting for a batch of scenes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.training.simulator.layout import ObjectRng, Param
from depth_completion_ros.training.simulator.primitives import compute_rotation
from depth_completion_ros.training.simulator.tensors import upload_array

BODY_FROM_OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


@dataclass
class ViewBatch:
    """One view per scene. Every field ends in the axes (B, 1, 1), which broadcast over pixels."""

    position: Tensor  # (3, ...) the camera in the world
    world_from_camera: Tensor  # (3, 3, ...) rotation of the optical frame
    intrinsics: Tensor  # (4, ...) fx, fy, cx, cy
    lidar_position: Tensor  # (3, ...) in the optical frame
    lidar_range_m: Tensor
    lidar_delay_s: Tensor  # time of the scan after the exposure, which displaces moving objects
    kitti_like: Tensor  # 1 or 0
    light_position: Tensor  # (3, ...) in the world; the sun is a distant point light
    light: Tensor  # (3, ...) RGB
    ambient: Tensor  # (3, ...) RGB
    sky: Tensor  # (3, ...) RGB overhead
    shadow_strength: Tensor  # of the shadows cast by objects outside the view
    exposure: Tensor  # mean linear brightness of the image

    @classmethod
    def from_arrays(cls, device: torch.device, **fields: Param) -> "ViewBatch":
        """Build from arrays, or lists of arrays, that end in the axes (B, 1)."""
        return cls(**{name: upload_array(np.array(v)[..., None], device) for name, v in fields.items()})


def compute_camera_rotation(yaw: np.ndarray, pitch: np.ndarray, roll: np.ndarray) -> np.ndarray:
    return np.einsum("ij...,jk->ik...", compute_rotation(yaw, pitch, roll), BODY_FROM_OPTICAL)


def _sample_lidar_position(rand: ObjectRng, scale: Param) -> np.ndarray:
    """Sample (3, B, 1) LiDAR origins in the optical frame, mostly above the camera and within 0.5 m."""
    scale = scale * rand.choice(0.3, 0.6, 1, 1, 1, 1, 1, 2)
    return scale * np.array([rand.normal(0.13), rand(-0.5, 0.12), rand(-0.55, 0.2)])


def sample_street_views(
    rand: ObjectRng, size: tuple[int, int], kitti_fraction: float, device: torch.device
) -> ViewBatch:
    """Sample vehicle camera crops of `size` (height, width); `kitti_fraction` of them use KITTI's rig."""
    height, width = size
    is_kitti = rand.bernoulli(kitti_fraction)
    focal = np.where(is_kitti, rand(700, 740), rand.log_uniform(380, 3000))
    max_offset_px = np.where(is_kitti, 1242, np.minimum(2000, 1.7 * focal)) - width
    cx = width / 2 + np.clip(rand(-0.55, 0.55), -0.5, 0.5) * max_offset_px.clip(min=0)
    kitti_top = np.minimum(rand(60, 170), 375 - height)
    cy = np.where(is_kitti, 175 - kitti_top, height * rand(0.15, 0.65) - focal * rand.normal(0.045))
    is_side_view = rand.bernoulli(np.where(is_kitti, 0.25, 0.4))
    yaw = np.where(is_side_view, rand(-0.9, 0.9), rand.normal(0.06))
    tilt_sigma = np.where(is_kitti, 0.012, 0.03)

    # The HDL-64's beams start 12 to 20 cm above its origin, which is 8 cm above the camera.
    right_camera = rand.bernoulli(0.08)
    hdl64 = [0.06 - 0.53 * right_camera, rand.choice(-0.28, -0.28, -0.2, -0.08), -0.27 + rand.normal(0.05)]
    bearing, elevation = rand(0, 2 * np.pi), rand(0.25, 1.15)
    sun = [np.cos(bearing) * np.cos(elevation), np.sin(bearing) * np.cos(elevation), np.sin(elevation)]
    is_sunny = rand.bernoulli(0.7)
    return ViewBatch.from_arrays(
        device,
        position=[rand(-4, 2), rand.normal(0.35), np.where(is_kitti, rand(1.58, 1.72), rand(0.6, 2.6))],
        world_from_camera=compute_camera_rotation(
            yaw, rand.normal(tilt_sigma), rand.normal(1.3 * tilt_sigma)
        ),
        intrinsics=[focal, focal, cx, cy],
        lidar_position=np.where(is_kitti, hdl64, _sample_lidar_position(rand, 1)),
        lidar_range_m=np.where(is_kitti, 82, rand.log_uniform(50, 200)),
        lidar_delay_s=rand.normal(0.008) * rand.choice(0, 1, 1, 2.5),
        kitti_like=is_kitti,
        light_position=1e4 * np.array(sun),
        light=rand.color(0.6, 0.7, 0.06, (1.08, 1, 0.88))
        * np.where(is_sunny, rand.log_uniform(2.5, 11), rand(0, 0.6)),
        ambient=rand.color(0.4, 0.5, 0.05, (0.92, 1, 1.14)),
        sky=np.where(is_sunny, rand.color(0.3, 0.5, 0.1, (0.5, 0.95, 1.8)), 0.6) * rand.log_uniform(1.2, 5),
        shadow_strength=rand.bernoulli(0.5) * rand(0.7, 1),
        exposure=rand.log_uniform(0.1, 0.3),
    )


def sample_room_views(rand: ObjectRng, size: tuple[int, int], device: torch.device) -> ViewBatch:
    """Sample handheld views of `size` (height, width), mostly with the focal length of a 320x240 Kinect."""
    focal = np.where(rand.bernoulli(0.7), rand(250, 290), rand.log_uniform(200, 700))
    return ViewBatch.from_arrays(
        device,
        position=[rand(-0.8, 0.3), rand.normal(0.15), rand(1, 1.65)],
        world_from_camera=compute_camera_rotation(
            rand.normal(0.38), 0.2 + rand.normal(0.12), rand.normal(0.035)
        ),
        intrinsics=[focal, focal, size[1] / 2 + rand.normal(8), size[0] / 2 + rand.normal(8)],
        lidar_position=_sample_lidar_position(rand, 0.3),
        lidar_range_m=rand(30, 60),
        lidar_delay_s=rand.normal(0.01),
        kitti_like=rand.bernoulli(0),
        light_position=[rand(-1, 2.2), rand(-0.8, 0.8), rand(1.7, 2.35)],
        light=rand.color(0.6, 0.7, 0.12, (1.1, 1, 0.85)) * rand.log_uniform(0.4, 3),
        ambient=rand.color(0.4, 0.5, 0.08),
        sky=rand.color(0.4, 0.8, 0.05),
        shadow_strength=rand.bernoulli(0.15) * rand(0.3, 0.8),
        exposure=rand.log_uniform(0.16, 0.5),
    )
