"""A textured ground plane with boxes, ray-cast in a few milliseconds for long drives."""

from dataclasses import dataclass, replace

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan

CAMERA = Camera(240, 160, 150.0, 150.0, 119.5, 79.5)
CAMERA_M, LIDAR_M = np.array([0.2, 0.0, 1.5]), np.array([0.0, 0.0, 1.6])
GROUND_COLOR, SKY_COLOR = (120, 116, 112), (190, 205, 230)
_BODY_FROM_OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


@dataclass(frozen=True)
class Box:
    """From `low_m` to `high_m` at time 0, with x forward, y left and z up."""

    low_m: tuple
    high_m: tuple
    color: tuple
    velocity_m_s: tuple = (0, 0, 0)


@dataclass(frozen=True)
class View:
    frame: Frame
    depth_m: np.ndarray
    """(H, W) true depth, infinite for the sky."""
    box_index: np.ndarray
    """(H, W), -1 for the ground and the sky."""
    elevation_deg: np.ndarray
    """(H, W) of each pixel's ray."""


def _cast_rays(origin, rays, boxes, time_s):
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.where(rays[2] < 0, -origin[2] / rays[2], np.inf)
        box_index = np.full(distance.shape, -1)
        for index, box in enumerate(boxes):
            offset = np.multiply(box.velocity_m_s, time_s) - origin
            low, high = ((offset + corner)[:, None] / rays for corner in (box.low_m, box.high_m))
            near, far = np.minimum(low, high).max(0), np.maximum(low, high).min(0)
            is_hit = (near > 0) & (near < far) & (near < distance)
            distance[is_hit], box_index[is_hit] = near[is_hit], index
    return distance, box_index


def render_view(time_s, boxes=(), x_m=None, roll_deg=0.0, yaw_deg=0.0, gain=1.0, name="front"):
    """Render a rig at `x_m`, by default after `time_s` at 8 m/s. Its beams span -10 to 4 degrees."""
    position = np.array([8 * time_s if x_m is None else x_m, 0, 0])
    yaw, roll = (rigid.exp(np.radians([0, 0, 0, 0, 0, angle]))[:3, :3] for angle in (yaw_deg, roll_deg))
    odom_from_camera, odom_from_lidar = np.eye(4), np.eye(4)
    odom_from_camera[:3] = np.column_stack([yaw @ _BODY_FROM_OPTICAL @ roll, position + CAMERA_M])
    odom_from_lidar[:3, 3] = position + LIDAR_M

    rays = np.stack(np.broadcast_arrays(*CAMERA.compute_ray_slopes(), 1.0)).reshape(3, -1)
    rays = odom_from_camera[:3, :3] @ rays
    depth_m, box_index = _cast_rays(position + CAMERA_M, rays, boxes, time_s)
    x, y, _ = (position + CAMERA_M)[:, None] + rays * np.minimum(depth_m, 1e3)
    colors = np.array([*(box.color for box in boxes), GROUND_COLOR], float)[box_index]
    colors += ((box_index < 0) * 4 * np.sin(1.3 * x) * np.sin(1.7 * y))[:, None]
    colors[np.isinf(depth_m)] = SKY_COLOR
    size = CAMERA.height, CAMERA.width
    image = (gain * colors).clip(0, 255).astype(np.uint8).reshape(*size, 3)

    azimuth, elevation = np.radians(np.meshgrid(np.arange(-50, 50, 0.4) + yaw_deg, np.linspace(-10, 4, 20)))
    beams = np.array([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]).reshape(3, -1)
    distance, _ = _cast_rays(position + LIDAR_M, beams, boxes, time_s)
    points = (beams[:, distance < 90] * distance[distance < 90]).T.astype(np.float32)
    scan = Scan(points, rigid.invert(odom_from_camera) @ odom_from_lidar)
    frame = Frame(image, CAMERA, (scan,), round(time_s * 1e9), camera_name=name)
    elevation_deg = np.degrees(np.arctan2(rays[2], np.hypot(rays[0], rays[1])))
    maps = (values.reshape(size) for values in (depth_m, box_index, elevation_deg))
    return View(replace(frame, odom_from_camera=odom_from_camera), *maps)
