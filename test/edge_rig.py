"""A synthetic drive among boxes with edges in both sensors, for alignment tests with wrong extrinsics."""

from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.settings import Settings

CAMERA = Camera(400, 160, 300, 300, 199.5, 69.5)
CAMERA_FROM_LIDAR = rigid.from_pose([0.05, -0.15, -0.3, 0.51, -0.49, 0.5, 0.5])
FORWARD_TWIST, YAW_TWIST = (4, 0, 0, 0, 0, 0), (0, 0, 0, 0, 0, 0.3)
PERIOD_S = 0.2

_rng = np.random.default_rng(3)
_sizes = np.array([(3, 1.8, 1.3), (0.3, 0.3, 5), (0.8, 1, 2.4), (1, 2, 3.5)] * 9)
_bearings = _rng.uniform(-1, 1.5, 36)
_ranges_m = _rng.uniform(9, 24, 36)
_corners = np.column_stack(
    [8 + _ranges_m * np.cos(_bearings), _ranges_m * np.sin(_bearings), np.full(36, -1.7)]
)
_WALLS = [((-60, -60, -3), (60, 60, -1.7)), ((45, -60, -2), (46, 60, 40))]
_WALLS += [((-60, side, -2), (60, side + 1, 40)) for side in (-40, 40)]
_BOXES = np.array([*_WALLS, *zip(_corners, _corners + _sizes, strict=True)], np.float32)
_INTENSITIES = _rng.integers(20, 235, len(_BOXES), np.uint8)


def _cast_rays(pose, rays):
    """Return the (N,) distance to the first box along the (3, N) `rays` from `pose`, and its intensity."""
    distances, intensities = np.full(rays.shape[1], np.inf, np.float32), np.zeros(rays.shape[1], np.uint8)
    with np.errstate(all="ignore"):
        inverse_rays = np.float32(1 / (pose[:3, :3] @ rays))
        for box, intensity in zip(_BOXES - np.float32(pose[:3, 3]), _INTENSITIES, strict=True):
            to_min, to_max = box[0][:, None] * inverse_rays, box[1][:, None] * inverse_rays
            entry = np.minimum(to_min, to_max).max(0)
            is_hit = (entry < np.maximum(to_min, to_max).min(0)) & (entry > 0) & (entry < distances)
            distances[is_hit], intensities[is_hit] = entry[is_hit], intensity
    return distances, intensities


@cache
def render_image(index, twist=FORWARD_TWIST):
    v, u = np.mgrid[: CAMERA.height, : CAMERA.width].reshape(2, -1)
    rays = np.linalg.inv(CAMERA.matrix) @ [u, v, np.ones(len(u))]
    _, intensities = _cast_rays(
        rigid.exp(np.multiply(twist, index * PERIOD_S)) @ rigid.invert(CAMERA_FROM_LIDAR), rays
    )
    return intensities.reshape(CAMERA.height, CAMERA.width, 1).repeat(3, axis=2)


@cache
def simulate_scan(index, twist=FORWARD_TWIST, pattern="rings"):
    """Return the (3, N) points of frame `index`, all measured at its exposure time."""
    if pattern == "rosette":
        phase = 2 * np.pi * (index * PERIOD_S + np.arange(24_000) / 240_000)
        angles = np.radians(19) * (np.exp(121.6j * phase) + np.exp(-77.7j * phase))
        azimuth, elevation = angles.real, angles.imag
    else:
        elevations_deg = np.linspace(-15, 15, 16) if pattern == "16 lines" else np.linspace(-12, 10, 48)
        azimuth, elevation = np.radians(
            np.meshgrid(np.arange(-60, 60, 0.25) + index % 5 / 20, elevations_deg)
        ).reshape(2, -1)
    rays = np.array(
        [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
    )
    distances, _ = _cast_rays(rigid.exp(np.multiply(twist, index * PERIOD_S)), rays)
    noise = np.random.default_rng(index).normal(0, 0.01, len(distances))
    return rays * np.where(np.isfinite(distances), distances + noise, np.nan)


def rotate_extrinsics(pitch=0, yaw=0, roll=0):
    """Return the true extrinsics, rotated about the camera's axes by the given angles in degrees."""
    return rigid.exp(np.radians([0, 0, 0, pitch, yaw, roll])) @ CAMERA_FROM_LIDAR


def compute_rotation_error_deg(camera_from_lidar):
    return np.degrees(
        Rotation.from_matrix(camera_from_lidar[:3, :3] @ CAMERA_FROM_LIDAR[:3, :3].T).magnitude()
    )


def to_stamp_ns(time_s):
    return 1_700_000_000 * 10**9 + round(time_s * 1e9)


def build_static_transform_message(extrinsics, lidar="lidar"):
    return builders.build_transforms(to_stamp_ns(0), [("camera_optical", lidar, extrinsics)])


def build_frame_messages(
    index,
    twist=FORWARD_TWIST,
    pattern="rings",
    stamp_delay_s=0.0,
    image=render_image,
    lidar="lidar",
    start_s=0.0,
):
    """Return the twist, image and cloud of frame `index`. The image is stamped `stamp_delay_s` late."""
    time_s = start_s + index * PERIOD_S
    x, y, z = simulate_scan(index, twist, pattern)
    return (
        builders.build_twist(to_stamp_ns(time_s), "lidar", twist[:3], twist[3:]),
        builders.build_image(to_stamp_ns(time_s + stamp_delay_s), "camera_optical", image(index, twist)),
        builders.build_cloud(to_stamp_ns(time_s), lidar, x=x, y=y, z=z),
    )


def make_pipeline(extrinsics, topics=("points",), live=False, **settings):
    pipeline = Pipeline(Settings(**settings), cloud_topics=topics, live=live)
    pipeline.add_camera_info(
        builders.build_camera_info(0, "camera_optical", **CAMERA.to_camera_info_fields())
    )
    pipeline.add_tf(build_static_transform_message(extrinsics), static=True)
    return pipeline


def process_frames(pipeline, indices=range(12), motion=True, **options):
    frames = []
    for index in indices:
        twist, image, cloud = build_frame_messages(index, **options)
        if motion:
            pipeline.add_motion(twist)
        pipeline.add_image(image, to_stamp_ns(index * PERIOD_S))
        pipeline.add_cloud(cloud, received_ns=to_stamp_ns(index * PERIOD_S))
        frames += pipeline.pop_ready_frames(final=True)
    return frames
