"""A synthetic drive along a street: camera images and LiDAR scans as NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.training.simulator import primitives as p
from depth_completion_ros.training.simulator import textures
from depth_completion_ros.training.simulator.camera import render_camera
from depth_completion_ros.training.simulator.layout import Layout, Material, Placement
from depth_completion_ros.training.simulator.raycast import cast_rays
from depth_completion_ros.training.simulator.scenes import compute_return_probability, make_lidar_table
from depth_completion_ros.training.simulator.streets import StreetLayout
from depth_completion_ros.training.simulator.tensors import upload_array
from depth_completion_ros.training.simulator.views import BODY_FROM_OPTICAL, ViewBatch

PERIOD_S = 0.1
SPEED_M_S = 6.0
_RING_COUNT, _COLUMN_COUNT = 64, 1024
_RANGE_M = 100.0
_CAMERA_M = np.array([0.0, 0.0, 1.65])  # in the world, at time 0
_LIDAR_M = np.array([-0.27, 0.0, 1.73])
_SUNLIGHT = {"light_position": (-4000, -4200, 8000), "light": (2.3, 2.1, 1.75), "shadow_strength": 0}
_SUNLIGHT |= {"ambient": (0.5, 0.56, 0.68), "sky": (0.16, 0.36, 0.8), "exposure": 0.27}
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class MovingBox:
    """An axis-aligned striped box at a constant velocity. Vectors are x forward, y left and z up."""

    position_m: tuple[float, float, float] = (11.0, 1.3, 0.0)
    """The center of its base at time 0, from the ground below the camera."""
    size_m: tuple[float, float, float] = (1.2, 1.2, 1.6)
    velocity_m_s: tuple[float, float, float] = (4.0, -2.5, 0.0)


@dataclass(frozen=True)
class DriveFrame:
    time_s: float
    """The exposure time, when the LiDAR points straight ahead."""
    image: np.ndarray
    """(H, W, 3) uint8 RGB."""
    depth_m: np.ndarray
    """(H, W) float32 true depth, 0 for the sky."""
    moving: np.ndarray
    """(H, W) bool: the mask of the moving boxes."""
    points: np.ndarray
    """(N, 3) float32, each in the LiDAR's frame (x forward, z up) at its own time."""
    point_times_s: np.ndarray
    """(N,) float32, relative to `time_s`."""
    intensity: np.ndarray
    """(N,) float32 in 0..1."""
    ring: np.ndarray
    """(N,) uint16, 0 for the lowest ring."""
    world_from_lidar: np.ndarray
    """(4, 4) at `time_s`."""


@dataclass(frozen=True)
class Drive:
    intrinsics: np.ndarray
    """The (3, 3) camera matrix."""
    camera_from_lidar: np.ndarray
    """(4, 4), into the optical frame."""
    speed_m_s: float
    """The speed along the LiDAR's x axis."""
    frames: list[DriveFrame]


def _build_box_table(rng: np.random.Generator, box: MovingBox) -> Tensor:
    """Return the scene table of `box` at time 0."""
    layout = Layout(rng, 1)
    paint = Material(np.reshape([0.8, 0.3, 0.03], (3, 1, 1)), 0.05, textures.STRIPES, angle=0.8)
    layout.add(Placement(*box.position_m), box.size_m, paint)
    return upload_array(layout.build_table(), _CPU)


def _build_view(position: np.ndarray, intrinsics: tuple[float, ...]) -> ViewBatch:
    """Build a forward-facing view at (3,) `position`, with fixed sunlight."""
    fields = dict(position=position, world_from_camera=BODY_FROM_OPTICAL, intrinsics=intrinsics, **_SUNLIGHT)
    fields |= dict.fromkeys(("lidar_position", "lidar_range_m", "lidar_delay_s", "kitti_like"), 0)
    return ViewBatch.from_arrays(_CPU, **{name: np.array(v)[..., None, None] for name, v in fields.items()})


def _simulate_rotation(
    rng: np.random.Generator, street: Tensor, boxes: Sequence[tuple[Tensor, np.ndarray]], time_s: float
) -> dict[str, np.ndarray]:
    """Simulate one clockwise rotation. Each beam column is cast from the LiDAR's position at its time.

    `boxes` holds the scene table and the (3,) velocity in m/s of each moving box.
    """
    phase = (np.arange(_COLUMN_COUNT) + rng.random()) / _COLUMN_COUNT - 0.5
    azimuth, elevation = np.meshgrid(-2 * np.pi * phase, np.radians(np.linspace(-20, 6, _RING_COUNT)))
    beams = np.array([np.cos(azimuth), np.sin(azimuth), np.sin(elevation)])
    beams[:2] *= np.cos(elevation)
    times_s = time_s + PERIOD_S * phase
    origins = _LIDAR_M[:, None] + np.outer([SPEED_M_S, 0, 0], times_s)

    def trace_beams(table: Tensor, start: np.ndarray) -> np.ndarray:
        rays = upload_array(start[:, None, None], _CPU), upload_array(beams[:, None], _CPU)
        distance, index = cast_rays(table, *rays, top_k=table.shape[2])
        brightness = table[p.COLOR].mean(0).flatten()[index].sqrt()
        probability = compute_return_probability(table, index, distance, _RANGE_M)
        return torch.cat([distance, probability, brightness]).numpy()

    hits = trace_beams(street, origins)
    for box, velocity_m_s in boxes:
        box_hits = trace_beams(box, origins - np.outer(velocity_m_s, times_s))
        hits = np.where(box_hits[0] < hits[0], box_hits, hits)
    distance_m, probability, intensity = hits
    column, ring = np.nonzero((rng.random(probability.shape) < probability).T)
    points = beams[:, ring, column] * (distance_m[ring, column] + rng.normal(0, 0.01, len(ring)))
    return {
        "points": np.ascontiguousarray(points.T, np.float32),
        "point_times_s": (PERIOD_S * phase[column]).astype(np.float32),
        "intensity": intensity[ring, column],
        "ring": ring.astype(np.uint16),
    }


def generate_drive(
    frames: int = 10,
    size: tuple[int, int] = (192, 640),
    seed: int = 0,
    moving_box: bool = False,
    other_boxes: Sequence[MovingBox] = (),
) -> Drive:
    """Render `frames` frames of `size` (height, width) at 10 Hz.

    The street is static. `moving_box` adds a box that crosses the lane, and `other_boxes` adds any others.
    """
    rng = np.random.default_rng(seed)
    street = upload_array(StreetLayout(rng, 1, drivable=True).build_table(), _CPU)
    all_boxes = (MovingBox(), *other_boxes) if moving_box else other_boxes
    boxes = [(_build_box_table(rng, box), np.array(box.velocity_m_s)) for box in all_boxes]
    lidar_street = make_lidar_table(street, 0)
    focal, cx, cy = 0.58 * size[1], (size[1] - 1) / 2, 0.44 * size[0]

    def render_frame(time_s: float) -> DriveFrame:
        translation = np.array([SPEED_M_S * time_s, 0, 0])
        table = street
        for box, velocity_m_s in boxes:
            table = torch.cat([table, box], 2)
            table[p.CENTER, 0, -1] += upload_array(velocity_m_s * time_s, _CPU)
        view = _build_view(_CAMERA_M + translation, (focal, focal, cx, cy))
        image, depth_m, index = render_camera(table, view, size, top_k=table.shape[2])
        world_from_lidar = np.eye(4)
        world_from_lidar[:3, 3] = _LIDAR_M + translation
        return DriveFrame(
            time_s=time_s,
            image=cv2.GaussianBlur(image[0].permute(1, 2, 0).contiguous().numpy(), (3, 3), 0.55),
            depth_m=depth_m[0].contiguous().numpy(),
            moving=((index[0] >= street.shape[2]) & (depth_m[0] > 0)).numpy(),
            world_from_lidar=world_from_lidar,
            **_simulate_rotation(rng, lidar_street, boxes, time_s),
        )

    camera_from_lidar = np.eye(4)
    camera_from_lidar[:3] = BODY_FROM_OPTICAL.T @ np.column_stack([np.eye(3), _LIDAR_M - _CAMERA_M])
    intrinsics = np.array([[focal, 0, cx], [0, focal, cy], [0, 0, 1]])
    drive_frames = [render_frame(PERIOD_S * index) for index in range(frames)]
    return Drive(intrinsics, camera_from_lidar, SPEED_M_S, drive_frames)
