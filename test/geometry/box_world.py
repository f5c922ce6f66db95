"""Boxes on a ground plane, ray-cast exactly. Coordinates are the camera's: x right, y down, z forward."""

import numpy as np

from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan

CAMERA = Camera(960, 540, 600.0, 600.0, 479.5, 269.5)
CAMERA_FROM_BODY = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])
GROUND = ((-200, 1.5, -200), (200, 2, 200))
BACKDROP = ((-200, -30, 45), (200, 2, 46))


def generate_street(seed):
    """Return boxes for cars, pedestrians and poles in front of a backdrop, between two walls."""
    rng = np.random.default_rng(seed)
    boxes = [GROUND, BACKDROP, ((-12, -6, 0), (-11, 2, 45)), ((9, -6, 0), (10, 2, 30))]
    for size in [(1.8, 1.5, 4)] * 4 + [(0.5, 1.8, 0.4)] * 3 + [(0.2, 5, 0.2)] * 3 + [(2.5, 3, 6)]:
        corner = np.array([rng.uniform(-8, 7), 1.5 - size[1], rng.uniform(4, 25)])
        boxes.append((corner, corner + size))
    return boxes


def cast_rays(boxes, origin, directions):
    """Return the (N,) ray parameter of the first hit from `origin` along (N, 3) `directions`, or inf."""
    distances = np.full(len(directions), np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        for min_corner, max_corner in boxes:
            to_min, to_max = (
                np.subtract(min_corner, origin) / directions,
                np.subtract(max_corner, origin) / directions,
            )
            entry, exit_distance = np.minimum(to_min, to_max).max(1), np.maximum(to_min, to_max).min(1)
            distances = np.where(
                (entry < exit_distance) & (entry > 0), np.minimum(distances, entry), distances
            )
    return distances


def simulate_frame(boxes, origin, line_count, step_deg=0.2, roll_deg=0.0, stated_origin=None):
    """Simulate a spinning LiDAR at `origin`. The cloud's frame is at `stated_origin`, if that is given."""
    elevation, azimuth = np.meshgrid(
        np.radians(np.linspace(-22, 10, line_count)), np.radians(np.arange(-60, 60, step_deg))
    )
    beams = np.stack(
        [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)], -1
    )
    cosine, sine = np.cos(np.radians(roll_deg)), np.sin(np.radians(roll_deg))
    camera_from_lidar = np.eye(4)
    camera_from_lidar[:3, :3] = (
        np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]]) @ CAMERA_FROM_BODY
    )
    camera_from_lidar[:3, 3] = origin if stated_origin is None else stated_origin
    directions = beams.reshape(-1, 3) @ camera_from_lidar[:3, :3].T
    distances = cast_rays(boxes, origin, directions)
    hits = origin + directions[distances < 150] * distances[distances < 150, None]
    points = (hits - camera_from_lidar[:3, 3]) @ camera_from_lidar[:3, :3]
    image = np.zeros((CAMERA.height, CAMERA.width, 3), np.uint8)
    return Frame(image, CAMERA, (Scan(points.astype(np.float32), camera_from_lidar),))


def compute_true_occlusion(boxes, sparse):
    """Return two (N,) masks of the returns in `sparse`: occluded and visible, with a 1.5 pixel margin."""
    v, u = np.nonzero(sparse)
    is_behind = []
    for du, dv in ((-1.5, -1.5), (-1.5, 1.5), (1.5, -1.5), (1.5, 1.5)):
        rays = np.stack(
            [(u + du - CAMERA.cx) / CAMERA.fx, (v + dv - CAMERA.cy) / CAMERA.fy, np.ones(len(u))], 1
        )
        is_behind.append(sparse[v, u] > 1.15 * cast_rays(boxes, np.zeros(3), rays))
    return np.all(is_behind, 0), ~np.any(is_behind, 0)
