"""Frames carry poses in one fixed frame, and a new epoch wherever earlier poses are not comparable."""

from dataclasses import replace

import numpy as np
import pytest
from sensor_rig import (
    BASE_FROM_LIDAR,
    CAMERA_FROM_LIDAR,
    WALL,
    K,
    make_camera_info,
    make_cloud,
    make_image,
    make_periodic_events,
    make_pipeline,
    make_static_transforms,
    replay_events,
    to_stamp_ns,
)

from depth_completion_ros.geometry import rigid
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.motion.trajectory import RigTrajectory
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.settings import Settings

BASE_FROM_CAMERA = BASE_FROM_LIDAR @ rigid.invert(CAMERA_FROM_LIDAR)
SCREW = np.array([1.0, 0, 0, 0, 0.005, 0.04])


def get_pose(time_s):
    """Return odom_from_base of a vehicle that accelerates along a curve."""
    return rigid.exp(SCREW * (7 * time_s + time_s**2))


def get_velocities(time_s):
    return np.split(SCREW * (7 + 2 * time_s), 2)


def make_twist(time_s):
    return builders.build_twist(to_stamp_ns(time_s), "base_link", *get_velocities(time_s))


def make_odometry(time_s, shift_m=0.0):
    """The twist is 5% too fast, so only the poses give the true trajectory."""
    pose = rigid.from_pose([0, shift_m, 0, 0, 0, 0, 1]) @ get_pose(time_s)
    linear, angular = get_velocities(time_s)
    return builders.build_odometry(to_stamp_ns(time_s), "odom", "base_link", pose, 1.05 * linear, angular)


def make_tf(time_s, shift_m=0.0):
    pose = rigid.from_pose([0, shift_m, 0, 0, 0, 0, 1]) @ get_pose(time_s)
    return builders.build_transforms(to_stamp_ns(time_s), [("odom", "base_link", pose)])


def make_sensor_events(start_s=0.0, duration_s=1.2, image_rate_hz=10):
    def make_sweep(time_s):
        return make_cloud(time_s, points=WALL + time_s / 100)

    clouds = make_periodic_events(make_sweep, 10, start_s, duration_s)
    return clouds + make_periodic_events(make_image, image_rate_hz, start_s + 0.02, duration_s)


def make_motion_events(make_message, start_s=-0.4, duration_s=2.0):
    return make_periodic_events(make_message, 25, start_s, duration_s)


def assert_poses_match(frames, base_from_cameras=None):
    """Assert that one rigid transform maps the true pose of each of `frames` to its odom_from_camera."""
    transforms = []
    for frame in frames:
        base_from_camera = base_from_cameras[frame.camera_name] if base_from_cameras else BASE_FROM_CAMERA
        expected = get_pose((frame.stamp_ns - to_stamp_ns(0)) / 1e9) @ base_from_camera
        transforms.append(frame.odom_from_camera @ rigid.invert(expected))
    assert np.ptp(transforms, axis=0).max() < 0.01


def get_epoch_count(frames):
    return len({frame.pose_epoch for frame in frames if frame.odom_from_camera is not None})


@pytest.mark.parametrize("make_motion", [make_twist, make_odometry, make_tf])
@pytest.mark.parametrize(("frame_rate", "live", "frame_count"), [("lidar", False, 12), ("camera", True, 24)])
def test_poses_follow_motion_source(make_motion, frame_rate, live, frame_count):
    pipeline = make_pipeline(live, local_map=True, frame_rate=frame_rate, check_alignment=False)
    events = make_sensor_events(image_rate_hz=20) + make_motion_events(make_motion)
    frames = [frame.decode() for frame in replay_events(pipeline, events)]
    assert len(frames) == frame_count and get_epoch_count(frames) == 1 and frames[0].camera_name == ""
    assert_poses_match(frames)


def test_cameras_with_different_lidars_share_fixed_frame():
    half_turn = rigid.from_pose([0, 0, 0, 0, 0, 1, 0])
    base_from_cameras = {"front": BASE_FROM_CAMERA, "rear": half_turn @ BASE_FROM_CAMERA}
    settings = Settings(local_map=True, check_alignment=False)
    pipeline = Pipeline(settings, image_topics=["front/image", "rear/image"], cloud_topics=["a", "b"])
    links = [
        ("base_link", "rear", base_from_cameras["rear"]),
        ("base_link", "b", half_turn @ BASE_FROM_LIDAR),
    ]
    pipeline.add_tf(make_static_transforms(*links), static=True)
    events = make_motion_events(make_twist)
    for name, image_frame, topic, cloud_frame in (
        ("front", "camera", "a", "lidar"),
        ("rear", "rear", "b", "b"),
    ):
        pipeline.add_camera_info(builders.build_camera_info(0, image_frame, 64, 48, K), name)
        for time_s in np.arange(8) / 10:
            events.append((time_s, make_image(time_s, image_frame), name))
            events.append((time_s, make_cloud(time_s, cloud_frame, WALL + time_s / 100), topic))
    frames = replay_events(pipeline, events)
    assert len(frames) == 16 and get_epoch_count(frames) == 1
    assert_poses_match(frames, base_from_cameras)


@pytest.mark.parametrize("make_motion", [make_odometry, make_tf])
def test_pose_jump_starts_new_epoch(make_motion):
    motion_events = make_motion_events(lambda t: make_motion(t, 3.0 * (t > 0.55)))
    frames = replay_events(make_pipeline(local_map=True), make_sensor_events() + motion_events)
    assert frames[4].pose_epoch == frames[0].pose_epoch != frames[7].pose_epoch == frames[-1].pose_epoch
    assert_poses_match(frames[7:])


def test_gap_in_motion_source_starts_new_epoch():
    motion_events = [event for event in make_motion_events(make_twist) if not 0.3 < event[0] < 0.8]
    frames = replay_events(make_pipeline(local_map=True), make_sensor_events() + motion_events)
    assert frames[6].odom_from_camera is None
    assert frames[2].pose_epoch == frames[0].pose_epoch != frames[9].pose_epoch == frames[-1].pose_epoch


def test_backward_time_jump_starts_new_epoch():
    events = make_sensor_events(duration_s=1.5) + make_motion_events(make_twist, 0, 1.5)
    looped = events + [(time_s + 1.6, message) for time_s, message in events]
    frames = replay_events(make_pipeline(local_map=True), looped)
    assert len(frames) == 30 and get_epoch_count(frames) == 2
    assert get_epoch_count(frames[:15]) == get_epoch_count(frames[15:]) == 1


@pytest.mark.parametrize(
    ("apply_change", "epoch_count"),
    [
        (lambda pipeline: pipeline.configure(pipeline.settings), 1),
        (lambda pipeline: pipeline.configure(Settings(local_map=True, readout_time=0.01)), 2),
        (lambda pipeline: pipeline.add_camera_info(make_camera_info(0.5, K * [[1.1], [1.1], [1]])), 2),
        (
            lambda pipeline: pipeline.add_tf(make_static_transforms(("base_link", "lidar", np.eye(4))), True),
            2,
        ),
    ],
)
def test_changed_geometry_starts_new_epoch(apply_change, epoch_count):
    pipeline = make_pipeline(local_map=True)
    frames = replay_events(pipeline, make_sensor_events(0, 0.5) + make_motion_events(make_twist))
    apply_change(pipeline)
    frames += replay_events(pipeline, make_sensor_events(0.5, 0.5))
    assert len(frames) == 10 and get_epoch_count(frames) == epoch_count


@pytest.mark.parametrize(
    ("angle_deg", "offset_ns", "epoch_count"), [(0.1, 5_000_000, 1), (0.6, 0, 2), (0, 70_000_000, 2)]
)
def test_material_correction_starts_new_epoch(angle_deg, offset_ns, epoch_count):
    pipeline = make_pipeline()
    first, second = replay_events(pipeline, make_sensor_events(0, 0.2) + make_motion_events(make_twist))
    (scan,), correction = second.scans, rigid.exp(np.radians([0, 0, 0, 0, angle_deg, 0]))
    scan = replace(scan, correction=correction, exposure_ns=scan.exposure_ns + offset_ns)
    trajectory, settings = RigTrajectory(pipeline._motion, ["points"]), Settings(local_map=True)
    frames = [trajectory.add_pose(frame, settings) for frame in (first, replace(second, scans=(scan,)))]
    assert get_epoch_count(frames) == epoch_count


def make_attitude(time_s):
    pose = rigid.exp(np.array([0, 0, 0, 0, 0, time_s]))
    return builders.build_transforms(to_stamp_ns(time_s), [("odom", "base_link", pose)])


@pytest.mark.parametrize(
    ("local_map", "motion_events"),
    [(False, make_motion_events(make_twist)), (True, []), (True, make_motion_events(make_attitude))],
)
def test_pose_is_none_without_setting_or_translation(local_map, motion_events):
    frames = replay_events(make_pipeline(local_map=local_map), make_sensor_events(0, 0.4) + motion_events)
    assert len(frames) == 4 and all(frame.odom_from_camera is None for frame in frames)


@pytest.mark.parametrize("make_motion", [make_twist, make_tf])
def test_last_frames_keep_motion_that_continues_after_sensors_end(make_motion):
    """Only the sensors' messages advance the pipeline's clock here, as in the offline commands."""
    pipeline = make_pipeline(local_map=True)
    events = make_sensor_events(0, 0.5) + make_motion_events(make_motion, duration_s=0.9)
    frames = replay_events(pipeline, events, flush=False)
    for _, message in make_motion_events(make_motion, 0.52, 13):
        (pipeline.add_tf if make_motion is make_tf else pipeline.add_motion)(message)
    frames += pipeline.pop_ready_frames(final=True)
    assert len(frames) == 5
    assert_poses_match(frames)
