"""Deskewing: a wall scanned from a turning vehicle must be at its true position at the exposure time."""

import numpy as np
import pytest
from sensor_rig import (
    BASE_FROM_LIDAR,
    CAMERA_FROM_LIDAR,
    EXTRINSICS,
    WALL,
    get_recorder,
    make_cloud,
    make_image,
    make_periodic_events,
    make_pipeline,
    replay_events,
    to_stamp_ns,
)

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.projection import deskew_points
from depth_completion_ros.messages import builders

TWIST = np.array([15.0, 0.3, 0, 0.02, -0.05, 0.5])
POINT_TIMES = np.linspace(0, 0.1, len(WALL))


def get_odom_from_base(time_s):
    return rigid.from_pose([500, -300, 0, 0, 0, 0.6, 0.8]) @ rigid.exp(TWIST * time_s)


def get_odom_from_lidar(time_s):
    return get_odom_from_base(time_s) @ BASE_FROM_LIDAR


WALL_IN_ODOM = rigid.transform_points(get_odom_from_lidar(0.5), WALL)


def make_skewed_cloud(time_s, times=POINT_TIMES, **columns):
    rows = zip(WALL_IN_ODOM, times, strict=True)
    points = np.array(
        [rigid.transform_points(rigid.invert(get_odom_from_lidar(time_s + t)), point) for point, t in rows]
    )
    return make_cloud(time_s, points=points, **columns)


def compute_deskew_error_m(frame, exposure_s):
    expected = rigid.transform_points(
        CAMERA_FROM_LIDAR @ rigid.invert(get_odom_from_lidar(exposure_s)), WALL_IN_ODOM
    )
    return np.abs(deskew_points(frame.decode().scans[0]) - expected).max()


def make_tf(time_s):
    return builders.build_transforms(to_stamp_ns(time_s), [("odom", "base_link", get_odom_from_base(time_s))])


def make_tf_with_map_jumps(time_s):
    jump = rigid.from_pose([round(time_s * 10) % 2, 0, 0, 0, 0, 0, 1])
    return builders.build_transforms(
        to_stamp_ns(time_s), [("odom", "base_link", get_odom_from_base(time_s)), ("map", "odom", jump)]
    )


def make_twist(time_s, frame="base_link"):
    return builders.build_twist(to_stamp_ns(time_s), frame, TWIST[:3], TWIST[3:])


def make_odometry(time_s, pose=None, reported_twist=TWIST):
    pose = get_odom_from_base(time_s) if pose is None else pose
    return builders.build_odometry(
        to_stamp_ns(time_s), "odom", "base_link", pose, reported_twist[:3], reported_twist[3:]
    )


SOURCES = {
    "tf": make_tf,
    "tf with map jumps": make_tf_with_map_jumps,
    "twist": make_twist,
    "odometry": make_odometry,
    "odometry without a twist": lambda t: make_odometry(t, reported_twist=np.zeros(6)),
    "odometry without a pose": lambda t: make_odometry(t, pose=np.eye(4)),
    "odometry in the world's axes": lambda t: make_odometry(
        t, reported_twist=np.r_[get_odom_from_base(t)[:3, :3] @ TWIST[:3], TWIST[3:]]
    ),
}
FRAME_EVENTS = [(0.52, make_image(0.51)), (0.6, make_skewed_cloud(0.5, time=POINT_TIMES))]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("rate_hz", [10, 100])
@pytest.mark.parametrize("source", SOURCES)
def test_deskew_is_exact_with_each_motion_source(source, rate_hz, live):
    pipeline = make_pipeline(live)
    (frame,) = replay_events(
        pipeline, FRAME_EVENTS + make_periodic_events(SOURCES[source], rate_hz, 0.02, 1, 0.03)
    )
    assert compute_deskew_error_m(frame, 0.51) < 0.002 and not get_recorder(pipeline).faults


def test_deskew_is_exact_when_first_cloud_precedes_first_pose():
    (frame,) = replay_events(make_pipeline(), FRAME_EVENTS + make_periodic_events(make_tf, 10, 0.61, 1))
    assert compute_deskew_error_m(frame, 0.51) < 0.002


def test_deskew_without_point_times_is_rigid_and_applies_clock_offset():
    events = [
        (0.5, make_image(0.55)),
        (0.5, make_skewed_cloud(0.5, POINT_TIMES * 0)),
        *make_periodic_events(make_twist, 50, 0, 1),
    ]
    (frame,) = replay_events(make_pipeline(clock_offset=-0.02), events)
    assert compute_deskew_error_m(frame, 0.53) < 0.002 and frame.stamp_ns == to_stamp_ns(0.55)


def test_deskew_with_extrinsics_needs_only_camera_frame_in_tf():
    unknown_frame_cloud = make_skewed_cloud(0.5, time=POINT_TIMES)
    unknown_frame_cloud.header.frame_id = "not_in_tf"
    for source in (make_tf, make_twist):
        (frame,) = replay_events(
            make_pipeline(extrinsics=EXTRINSICS),
            [FRAME_EVENTS[0], (0.6, unknown_frame_cloud), *make_periodic_events(source, 50, 0, 1)],
        )
        assert compute_deskew_error_m(frame, 0.51) < 0.002


def test_deskew_skips_cloud_in_fixed_frame():
    registered = make_cloud(0.5, "odom", WALL_IN_ODOM, time=POINT_TIMES)
    pipeline = make_pipeline()
    (frame,) = replay_events(
        pipeline,
        [
            FRAME_EVENTS[0],
            (0.6, registered),
            *make_periodic_events(make_tf, 50, 0, 1),
            *make_periodic_events(make_odometry, 50, 0, 1),
        ],
    )
    assert compute_deskew_error_m(frame, 0.51) < 0.002 and not get_recorder(pipeline).faults


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("source", ["tf", "twist"])
def test_last_frame_before_time_jump_is_deskewed(source, live):
    loop_events = (
        FRAME_EVENTS
        + make_periodic_events(SOURCES[source], 50, -2.4, 3.02)
        + make_periodic_events(make_image, 10, -2.4, 2)
    )
    frames = replay_events(
        make_pipeline(live),
        [(arrival_s + 3.02 * n, message) for n in range(3) for arrival_s, message in loop_events],
    )
    assert len(frames) == 3 and max(compute_deskew_error_m(frame, 0.51) for frame in frames) < 0.002


@pytest.mark.parametrize(
    ("events", "expected_text"),
    [
        ([], "no odometry, twist or moving TF"),
        (make_periodic_events(make_twist, 10, -5, 1), "no usable sample at the cloud's time"),
        (make_periodic_events(lambda t: make_twist(t, "gps"), 10, 0, 1), "frame 'gps'"),
        (make_periodic_events(lambda t: make_twist(t, "map"), 10, 0, 1), "given in 'map'"),
        (make_periodic_events(make_tf, 10, -5, 1), "no usable poses"),
    ],
)
def test_missing_motion_is_warning_with_reason(events, expected_text):
    pipeline = make_pipeline()
    (frame,) = replay_events(pipeline, FRAME_EVENTS + events)
    (fault,) = get_recorder(pipeline).faults
    assert fault.code == "no_motion" and not fault.blocking and expected_text in fault.cause
    assert not frame.decode().scans[0].twist.any()


def test_deskew_disabled_leaves_points_unchanged():
    pipeline = make_pipeline(deskew=False)
    (frame,) = replay_events(pipeline, FRAME_EVENTS + make_periodic_events(make_twist, 50, 0, 1))
    assert compute_deskew_error_m(frame, 0.51) > 1 and not get_recorder(pipeline).faults


def test_constant_odom_transform_is_motion_source():
    pipeline = make_pipeline()
    stationary_events = make_periodic_events(
        lambda t: builders.build_transforms(to_stamp_ns(t), [("odom", "base_link", np.eye(4))]), 10, 0, 1
    )
    assert replay_events(pipeline, FRAME_EVENTS + stationary_events) and not get_recorder(pipeline).faults
