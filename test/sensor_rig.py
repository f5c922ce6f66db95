"""Message builders for a small camera and LiDAR rig, and helpers that replay them into a pipeline."""

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.settings import Settings

WIDTH, HEIGHT = 64, 48
K = np.array([[50.0, 0, 31.5], [0, 50, 23.5], [0, 0, 1]])
EXTRINSICS = (0.0, -0.2, -0.1, 0.5, -0.5, 0.5, 0.5)
CAMERA_FROM_LIDAR = rigid.from_pose(EXTRINSICS)
BASE_FROM_LIDAR = rigid.from_pose([1.0, 0.3, 1.8, 0, 0, 0.1, 1])
START_S = 1_700_000_000
WALL = np.stack(np.meshgrid([10.0], np.linspace(-4, 4, 20), np.linspace(-2, 2, 10)), -1).reshape(-1, 3)


def to_stamp_ns(time_s):
    return START_S * 10**9 + round(time_s * 1e9)


def make_image(time_s, frame="camera", intensity=0, size=(WIDTH, HEIGHT)):
    return builders.build_image(
        to_stamp_ns(time_s), frame, np.full((size[1], size[0], 3), intensity, np.uint8)
    )


def make_camera_info(time_s=0.0, k=K, size=(WIDTH, HEIGHT), **fields):
    return builders.build_camera_info(to_stamp_ns(time_s), "camera", *size, k, **fields)


def make_cloud(time_s, frame="lidar", points=WALL, **columns):
    return builders.build_cloud(
        to_stamp_ns(time_s), frame, x=points[:, 0], y=points[:, 1], z=points[:, 2], **columns
    )


def make_static_transforms(*extra_links, camera_from_lidar=CAMERA_FROM_LIDAR):
    base_from_camera = BASE_FROM_LIDAR @ rigid.invert(camera_from_lidar)
    links = [("base_link", "lidar", BASE_FROM_LIDAR), ("base_link", "camera", base_from_camera)]
    return builders.build_transforms(0, [*links, *extra_links])


def make_pipeline(live=False, topics=("points",), image_topic="image", **settings):
    """Return a pipeline that has already received the CameraInfo and the static transforms."""
    pipeline = Pipeline(Settings(**settings), image_topics=[image_topic], cloud_topics=topics, live=live)
    pipeline.add_camera_info(make_camera_info())
    pipeline.add_tf(make_static_transforms(), static=True)
    return pipeline


def replay_events(pipeline, events, flush=True):
    """Add each (arrival time in s, message, optional topic or camera) in order, and return the frames."""
    frames = []
    for arrival_s, message, *source in sorted(events, key=lambda event: event[0]):
        message_type, received_ns = message.__msgtype__, to_stamp_ns(arrival_s)
        if message_type == builders.CLOUD:
            pipeline.add_cloud(message, *source, received_ns=received_ns)
        elif message_type == builders.IMAGE:
            pipeline.add_image(message, received_ns, *source)
        else:
            handlers = {
                builders.CAMERA_INFO: pipeline.add_camera_info,
                builders.TF: pipeline.add_tf,
                builders.TWIST: pipeline.add_motion,
                builders.ODOMETRY: pipeline.add_motion,
                builders.IMU: pipeline.add_motion,
            }
            handlers[message_type](message)
        frames += pipeline.pop_ready_frames(received_ns)
    return frames + (pipeline.pop_ready_frames(final=True) if flush else [])


def make_periodic_events(make_message, rate_hz, start_s, duration_s, latency_s=0.0, source=()):
    times_s = start_s + np.arange(round(duration_s * rate_hz)) / rate_hz
    return [(time_s + latency_s, make_message(time_s), *source) for time_s in times_s]


def process_pair(pipeline, time_s=0.0, image=None, points=None):
    """Add an image and a cloud (`points`), and return the resulting list of at most one frame."""
    return replay_events(
        pipeline, [(time_s, image or make_image(time_s)), (time_s, points or make_cloud(time_s))]
    )


def get_blocking_faults(pipeline):
    return {fault.code: str(fault) for fault in get_recorder(pipeline).faults if fault.blocking}


def get_recorder(pipeline, camera=""):
    return pipeline.camera_pipelines[camera].recorder
