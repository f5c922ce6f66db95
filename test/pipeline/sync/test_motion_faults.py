"""Twist estimation and TF lookups with pose jumps, interrupted links and clock offsets."""

import numpy as np
import pytest
from sensor_rig import (
    BASE_FROM_LIDAR,
    CAMERA_FROM_LIDAR,
    get_blocking_faults,
    get_recorder,
    make_camera_info,
    make_cloud,
    make_image,
    make_periodic_events,
    make_pipeline,
    make_static_transforms,
    process_pair,
    replay_events,
    to_stamp_ns,
)

from depth_completion_ros.geometry import rigid
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.pipeline import Pipeline

TWIST = np.array([12.0, 0, 0, 0, 0, 0.3])
BASE_FROM_CAMERA = BASE_FROM_LIDAR @ rigid.invert(CAMERA_FROM_LIDAR)
POINT_TIMES = np.linspace(0, 0.1, 200)


def get_true_pose(time_s):
    return rigid.exp(TWIST * time_s)


def make_gradual_jump(step, duration_s=1e-9):
    return lambda t: (
        get_true_pose(t) @ rigid.exp(np.clip((t - 0.53) / duration_s, 0, 1) * np.array(step, float))
    )


def make_relocalization(step):
    """Return a pose function that jumps by `step` at 0.53 s, and continues from the new pose."""
    return lambda t: (
        get_true_pose(0.53) @ rigid.exp((t > 0.53) * np.array(step, float)) @ get_true_pose(t - 0.53)
    )


def make_motion_source(kind, get_pose, get_twist=lambda t: TWIST, clock_offset_s=0.0):
    def make_message(t):
        stamp_ns, twist = to_stamp_ns(t + clock_offset_s), get_twist(t) * (kind != "poses")
        if kind == "tf":
            return builders.build_transforms(stamp_ns, [("odom", "base_link", get_pose(t))])
        if kind == "twist":
            return builders.build_twist(stamp_ns, "base_link", twist[:3], twist[3:])
        return builders.build_odometry(stamp_ns, "odom", "base_link", get_pose(t), twist[:3], twist[3:])

    return make_message


def make_sensor_events(duration_s, lidar_offset_s=0.0):
    def make_timed_cloud(t):
        message = make_cloud(t + lidar_offset_s, time=POINT_TIMES)
        message.data.view("f4")[::4] += t
        return message

    return make_periodic_events(make_image, 10, 0, duration_s, 0.02) + make_periodic_events(
        make_timed_cloud, 10, 0, duration_s, 0.105
    )


def get_base_twists(frames):
    return np.array([rigid.transform_twist(BASE_FROM_LIDAR, frame.scans[0].twist) for frame in frames])


POSE_FUNCTIONS = {
    "0.5 m sideways": make_relocalization([0, 0.5, 0, 0, 0, 0]),
    "1 km backward": make_relocalization([-1000, 0, 0, 0, 0, 0]),
    "ten degrees": make_relocalization([0, 0, 0, 0, 0, 0.17]),
    "180 degrees": make_relocalization([3, 1, 0, 0, 0, 3.1]),
    "one outlier pose": lambda t: get_true_pose(t + (0.5 <= t < 0.51)),
    "updated at 2 Hz": lambda t: get_true_pose(np.floor(2 * t + 1e-6) / 2),
}


@pytest.mark.parametrize(("live", "rate_hz"), [(True, 10), (True, 50), (False, 20)])
@pytest.mark.parametrize("kind", ["odometry", "poses", "tf"])
@pytest.mark.parametrize("poses", POSE_FUNCTIONS)
def test_twist_ignores_pose_jump(poses, kind, live, rate_hz):
    frames = replay_events(
        make_pipeline(live),
        make_sensor_events(0.8)
        + make_periodic_events(make_motion_source(kind, POSE_FUNCTIONS[poses]), rate_hz, -2, 3.2),
    )
    np.testing.assert_allclose(get_base_twists(frames), np.tile(TWIST, (8, 1)), atol=0.05)


def test_twist_ignores_filtered_pose_jump():
    poses = make_gradual_jump([1, 0, 0, 0, 0, 0], duration_s=0.1)
    frames = replay_events(
        make_pipeline(),
        make_sensor_events(0.8) + make_periodic_events(make_motion_source("tf", poses), 100, -0.5, 2),
    )
    np.testing.assert_allclose(get_base_twists(frames), np.tile(TWIST, (8, 1)), atol=0.35)


def test_reported_twist_has_priority_over_noisy_poses():
    rng = np.random.default_rng(0)
    noisy_source = make_motion_source(
        "odometry", lambda t: get_true_pose(t) @ rigid.exp(rng.normal(0, [0.3, 0.3, 0, 0, 0, 0.01]))
    )
    frames = replay_events(
        make_pipeline(True), make_sensor_events(1) + make_periodic_events(noisy_source, 10, -1, 3)
    )
    np.testing.assert_allclose(get_base_twists(frames), np.tile(TWIST, (10, 1)), atol=1e-6)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("is_starting", [False, True])
def test_reported_twist_is_used_for_instant_start_or_stop(is_starting, live):
    get_pose = (
        (lambda t: get_true_pose(max(t, 0.39))) if is_starting else (lambda t: get_true_pose(min(t, 0.39)))
    )
    abrupt_source = make_motion_source("odometry", get_pose, lambda t: TWIST * ((t > 0.39) == is_starting))
    twists = get_base_twists(
        replay_events(
            make_pipeline(live), make_sensor_events(0.8) + make_periodic_events(abrupt_source, 50, -1, 2.5)
        )
    )
    np.testing.assert_allclose(twists[:3], np.tile(TWIST * (not is_starting), (3, 1)), atol=1e-6)
    np.testing.assert_allclose(twists[4:], np.tile(TWIST * is_starting, (4, 1)), atol=1e-6)


def test_twist_ignores_spike():
    spiked_source = make_motion_source(
        "twist", get_true_pose, lambda t: TWIST * (1 + 9 * (abs(t - 0.5) < 0.005))
    )
    frames = replay_events(
        make_pipeline(), make_sensor_events(0.8) + make_periodic_events(spiked_source, 100, -0.5, 2)
    )
    np.testing.assert_allclose(get_base_twists(frames), np.tile(TWIST, (8, 1)), atol=1e-6)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("rate_hz", [10, 100])
@pytest.mark.parametrize(
    "get_yaw",
    [lambda t: max(t - 0.4, 0), lambda t: 0.2 * np.sin(12 * t), lambda t: 4 * max(t - 0.3, 0) ** 2],
    ids=["rate step", "oscillation", "acceleration"],
)
def test_twist_follows_fast_rotation(get_yaw, rate_hz, live):
    turning_source = make_motion_source(
        "tf", lambda t: rigid.exp(np.array([0, 0, 0, 0, 0, get_yaw(t)], float))
    )
    frames = replay_events(
        make_pipeline(live), make_sensor_events(0.8) + make_periodic_events(turning_source, rate_hz, -1, 2.5)
    )
    expected = [(get_yaw(t + 0.1) - get_yaw(t)) / 0.1 for t in np.arange(8) / 10]
    np.testing.assert_allclose(get_base_twists(frames)[:, 5], expected, atol=0.02)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("kind", ["twist", "odometry", "tf"])
@pytest.mark.parametrize("offset_s", [37, 0.6, -2])
@pytest.mark.parametrize("on_lidar_clock", [False, True])
def test_twist_is_found_on_camera_or_lidar_clock(on_lidar_clock, offset_s, kind, live):
    forward_axis = np.array([1.0, 0, 0, 0, 0, 0])
    accelerating_source = make_motion_source(
        kind,
        lambda t: rigid.exp(forward_axis * (10 * t + t * t)),
        lambda t: forward_axis * (10 + 2 * t),
        offset_s * on_lidar_clock,
    )
    frames = replay_events(
        make_pipeline(live, clock_offset=offset_s),
        make_sensor_events(0.5, offset_s) + make_periodic_events(accelerating_source, 20, -3, 5),
    )
    np.testing.assert_allclose(get_base_twists(frames)[:, 0], 10.1 + 0.2 * np.arange(5), atol=0.01)


def replay_with_camera_on_dynamic_tf(events, duration_s, live):
    pipeline = Pipeline(live=live)
    pipeline.add_camera_info(make_camera_info())
    pipeline.add_tf(builders.build_transforms(0, [("base_link", "lidar", BASE_FROM_LIDAR)]), static=True)
    return pipeline, replay_events(pipeline, make_sensor_events(duration_s) + events)


def make_camera_tf_source(clock_offset_s=0.0):
    return lambda t: builders.build_transforms(
        to_stamp_ns(t + clock_offset_s), [("base_link", "camera", BASE_FROM_CAMERA)]
    )


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("clock_offset_s", [0, -500, 500])
def test_interrupted_tf_link_is_stale_until_it_resumes(clock_offset_s, live):
    pipeline, frames = replay_with_camera_on_dynamic_tf(
        make_periodic_events(make_camera_tf_source(clock_offset_s), 20, -1, 2), 4, live
    )
    assert 9 <= len(frames) <= 13 and "the link is stale" in get_blocking_faults(pipeline)["missing_tf"]
    events = (
        make_periodic_events(make_camera_tf_source(clock_offset_s), 20, 5, 1)
        + make_periodic_events(make_image, 10, 5.1, 0.5)
        + make_periodic_events(make_cloud, 10, 5.1, 0.5)
    )
    assert len(replay_events(pipeline, events)) == 5 and not get_blocking_faults(pipeline)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("rate_hz", "clock_offset_s", "duration_s"), [(20, -500, 8), (20, 500, 8), (0.5, 0, 8), (1, 0, 1)]
)
def test_constant_tf_link_stays_valid_at_any_rate_or_clock(rate_hz, clock_offset_s, duration_s, live):
    pipeline, frames = replay_with_camera_on_dynamic_tf(
        make_periodic_events(make_camera_tf_source(clock_offset_s), rate_hz, -4, duration_s), 3, live
    )
    assert len(frames) == 30 and not get_blocking_faults(pipeline) and not get_recorder(pipeline).drops


def test_recording_waits_for_next_sample_of_slow_tf_link():
    def get_pan_rotation(t):
        return rigid.exp(np.array([0, 0, 0, 0, 0.03 * max(t, 0), 0]))

    def make_pan_transform(t):
        return builders.build_transforms(
            to_stamp_ns(t), [("base_link", "camera", BASE_FROM_CAMERA @ get_pan_rotation(t))]
        )

    _, frames = replay_with_camera_on_dynamic_tf(
        make_periodic_events(make_pan_transform, 2 / 3, -3, 7.5), 3, live=False
    )
    expected = [rigid.invert(get_pan_rotation(step / 10)) @ CAMERA_FROM_LIDAR for step in range(30)]
    np.testing.assert_allclose([frame.scans[0].camera_from_lidar for frame in frames], expected, atol=1e-6)


def test_non_unit_quaternion_in_tf_blocks_frames():
    pipeline = Pipeline()
    transforms = make_static_transforms()
    transforms.transforms[1].transform.rotation.w *= 1.1
    pipeline.add_camera_info(make_camera_info())
    pipeline.add_tf(transforms, static=True)
    assert not process_pair(pipeline) and "no unit quaternion" in get_blocking_faults(pipeline)["missing_tf"]
