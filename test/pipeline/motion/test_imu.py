"""An IMU is the motion source with the lowest priority, and gives rotation only."""

import numpy as np
import pytest
from sensor_rig import (
    BASE_FROM_LIDAR,
    EXTRINSICS,
    WALL,
    get_blocking_faults,
    get_recorder,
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

RATE = np.array([0.3, -0.5, 0.8])
BASE_FROM_IMU = rigid.from_pose([0.2, -0.1, 0.6, 0.6, 0.1, -0.5, 0.6])


def make_imu_events(frame="imu", rate=RATE, rate_hz=200, clock_offset_s=0.0):
    def make_imu(time_s):
        return builders.build_imu(to_stamp_ns(time_s + clock_offset_s), frame, rate)

    return make_periodic_events(make_imu, rate_hz, -0.2, 0.9)


def make_twist_events(angular, duration_s=0.9):
    def make_twist(time_s):
        return builders.build_twist(to_stamp_ns(time_s), "base_link", (4, 0, 0), angular)

    return make_periodic_events(make_twist, 20, -0.7, duration_s + 0.5)


def run_rig(motion_events, cloud_frame="lidar", live=False, **settings):
    pipeline = make_pipeline(live, check_alignment=False, **settings)
    pipeline.add_tf(make_static_transforms(("base_link", "imu", BASE_FROM_IMU)), static=True)
    events = make_periodic_events(lambda t: make_cloud(t, cloud_frame, WALL + t), 10, 0, 0.5)
    return replay_events(
        pipeline, events + make_periodic_events(make_image, 10, 0.03, 0.5) + motion_events
    ), pipeline


def assert_twists_equal(frames, expected, tolerance=1e-6):
    assert len(frames) == 5
    np.testing.assert_allclose([frame.scans[0].twist for frame in frames], [expected] * 5, atol=tolerance)


@pytest.mark.parametrize("live", [False, True])
def test_imu_gives_rotation_about_its_origin_and_no_pose(live):
    frames, pipeline = run_rig(make_imu_events(), live=live, local_map=True)
    lidar_from_imu = rigid.invert(BASE_FROM_LIDAR) @ BASE_FROM_IMU
    assert_twists_equal(frames, rigid.transform_twist(lidar_from_imu, np.r_[0, 0, 0, RATE]))
    assert not get_recorder(pipeline).faults and all(frame.odom_from_camera is None for frame in frames)


def test_vibration_of_fast_imu_does_not_alias():
    def make_imu(time_s):
        return builders.build_imu(to_stamp_ns(time_s), "lidar", RATE + np.cos(2 * np.pi * 400 * time_s))

    frames, _ = run_rig(make_periodic_events(make_imu, 4000, -0.2, 0.9))
    assert_twists_equal(frames, np.r_[0, 0, 0, RATE], 0.03)


@pytest.mark.parametrize(
    ("imu_frame", "cloud_frame", "signs"),
    [
        ("livox_frame", "livox_frame", 1),
        ("livox_frame", "livox_front", 1),
        ("os_imu", "os_sensor", 1),
        ("roof/os_imu", "roof/os_lidar", (-1, -1, 1)),
        ("imu_data_frame", "laser_data_frame", (-1, -1, 1)),
    ],
)
def test_builtin_imu_needs_no_tf(imu_frame, cloud_frame, signs):
    frames, _ = run_rig(make_imu_events(imu_frame), cloud_frame, extrinsics=EXTRINSICS)
    assert_twists_equal(frames, np.r_[0, 0, 0, RATE * signs])


def mark_rate_absent(events):
    for _, message in events:
        message.angular_velocity_covariance[0] = -1
    return events


@pytest.mark.parametrize(
    ("events", "expected_text"),
    [
        (make_imu_events("xsens"), "the IMU's frame 'xsens'"),
        (make_imu_events(""), "the IMU's frame ''"),
        (mark_rate_absent(make_imu_events()), "the IMU has no usable sample"),
        (make_imu_events(rate=(np.nan, 0, 1)), "the IMU has no usable sample"),
        (make_imu_events(clock_offset_s=-500), "the IMU has no usable sample"),
    ],
)
def test_unusable_imu_is_warning_with_reason(events, expected_text):
    frames, pipeline = run_rig(events)
    (fault,) = get_recorder(pipeline).faults
    assert fault.code == "no_motion" and expected_text in fault.cause
    assert [frame.scans[0].twist for frame in frames] == [None] * 5


@pytest.mark.parametrize("clock_offset_s", [0, -500, 500])
def test_twist_has_priority_over_imu_on_any_clock(clock_offset_s):
    events = make_twist_events((0, 0, 0.2)) + make_imu_events(clock_offset_s=clock_offset_s)
    frames, _ = run_rig(events, local_map=True)
    assert_twists_equal(
        frames, rigid.transform_twist(rigid.invert(BASE_FROM_LIDAR), np.array([4, 0, 0, 0, 0, 0.2]))
    )
    assert {frame.pose_epoch for frame in frames} == {1}


def test_imu_completes_twist_without_rotation():
    frames, _ = run_rig(make_twist_events((0, 0, 0)) + make_imu_events())
    base_twist = np.r_[4, 0, 0, BASE_FROM_IMU[:3, :3] @ RATE]
    assert_twists_equal(frames, rigid.transform_twist(rigid.invert(BASE_FROM_LIDAR), base_twist))


def test_imu_in_place_of_stopped_twist_is_warning():
    frames, pipeline = run_rig(make_twist_events((0, 0, 0.2), duration_s=0.1) + make_imu_events())
    (fault,) = get_recorder(pipeline).faults
    assert fault.code == "no_motion" and "rotation only: the twist has no usable sample" in fault.cause
    assert frames[-1].scans[0].twist is not None and not frames[-1].scans[0].has_translation


def test_imu_alone_does_not_move_stale_sweep_to_image():
    frames, pipeline = run_rig([*make_imu_events(), (0.55, make_image(0.55))], frame_rate="camera")
    assert len(frames) == 5 and "An IMU gives no translation" in get_blocking_faults(pipeline)["no_motion"]
