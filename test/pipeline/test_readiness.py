"""Matches wait for CameraInfo, TF and motion until a timeout, and are then processed once."""

import numpy as np
import pytest
from sensor_rig import (
    WALL,
    get_recorder,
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
from depth_completion_ros.pipeline import timeouts
from depth_completion_ros.pipeline.checks.frozen_sensor import FrozenSensorDetector
from depth_completion_ros.pipeline.pipeline import Pipeline

TWIST = np.array([10.0, 0, 0, 0, 0, 0])
LOOP_COUNT = 3


def make_twist(time_s):
    return builders.build_twist(to_stamp_ns(time_s), "base_link", TWIST[:3], TWIST[3:])


def make_pose(time_s):
    return builders.build_transforms(to_stamp_ns(time_s), [("world", "base_link", rigid.exp(TWIST * time_s))])


def replay_looped_drive(live, motion_events):
    """Replay 2 s with KITTI's timing LOOP_COUNT times, and return the frames and the logged warnings."""
    events = make_periodic_events(lambda t: make_cloud(t, points=WALL + t), 10, 0, 2)
    events += make_periodic_events(make_image, 10, 0.01, 2) + motion_events
    events += make_periodic_events(
        make_camera_info, 100, 0, 2
    )  # polls the pipeline, as the node's timer does
    pipeline = make_pipeline(live)
    looped = [(time_s + 2.1 * index, message) for index in range(LOOP_COUNT) for time_s, message in events]
    frames = replay_events(pipeline, looped)
    return frames, [event.text for event in pipeline.take_events() if event.level != "info"]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(("make_motion", "latency_s"), [(make_pose, 0), (make_twist, 0), (make_twist, 0.08)])
def test_looped_drive_with_motion_source_logs_no_warning(make_motion, latency_s, live):
    """Each loop clears the motion history, and its first cloud precedes its first twist and second pose."""
    motion_events = make_periodic_events(make_motion, 10, 0.013, 2, latency_s)
    frames, warnings = replay_looped_drive(live, motion_events)
    assert not warnings and len(frames) == 20 * LOOP_COUNT
    speeds_m_s = [np.linalg.norm(frame.decode().scans[0].twist) for frame in frames]
    np.testing.assert_allclose(speeds_m_s, 10)


@pytest.mark.parametrize("live", [False, True])
def test_looped_drive_without_motion_source_warns_once(live):
    frames, warnings = replay_looped_drive(live, [])
    assert len(frames) == 20 * LOOP_COUNT
    assert len(warnings) == 1 and warnings[0].startswith("There is no motion source")


def test_motion_source_that_stops_after_one_pose_warns_at_startup_timeout():
    pipeline = make_pipeline(live=True)
    assert not replay_events(
        pipeline, [(0, make_pose(0)), (0, make_image(0)), (0, make_cloud(0))], flush=False
    )
    assert not pipeline.pop_ready_frames(to_stamp_ns(0) + timeouts.LIVE_STARTUP_NS - 1)
    assert pipeline.pop_ready_frames(to_stamp_ns(0) + timeouts.LIVE_STARTUP_NS)
    assert [fault.code for fault in get_recorder(pipeline).faults] == ["no_motion"]


def test_missing_tf_waits_for_startup_timeout_then_for_latency_timeout():
    pipeline = Pipeline(live=True)
    pipeline.add_camera_info(make_camera_info(-1))
    for time_s, timeout_ns in ((0, timeouts.LIVE_STARTUP_NS), (2, timeouts.LATENCY_NS)):
        replay_events(pipeline, [(time_s, make_image(time_s)), (time_s, make_cloud(time_s))], flush=False)
        pipeline.pop_ready_frames(to_stamp_ns(time_s) + timeout_ns - 1)
        assert pipeline.is_waiting
        pipeline.pop_ready_frames(to_stamp_ns(time_s) + timeout_ns)
        assert not pipeline.is_waiting
    assert get_recorder(pipeline).drops == {"missing_tf": 2}


def test_stateful_step_runs_once_for_match_that_waits(monkeypatch):
    matches = []
    monkeypatch.setattr(FrozenSensorDetector, "add_match", lambda _, match: matches.append(match))
    events = [(0, make_image(0)), (0, make_cloud(0)), (0.01, make_pose(0.01)), (0.11, make_pose(0.11))]
    assert len(replay_events(make_pipeline(live=True), events, flush=False)) == len(matches) == 1
    with pytest.raises(TypeError):
        del matches[0].sweeps["points"]


def test_first_match_waits_for_motion_after_late_camera_info():
    """DDS can discover CameraInfo and the twist long after the first image and cloud have arrived."""
    pipeline = Pipeline(live=True)
    pipeline.add_tf(make_static_transforms(), static=True)
    assert not replay_events(pipeline, [(0, make_image(0)), (0, make_cloud(0))], flush=False)
    pipeline.add_camera_info(make_camera_info())
    assert not pipeline.pop_ready_frames(to_stamp_ns(0.7))
    pipeline.add_motion(make_twist(0.013))
    (frame,) = pipeline.pop_ready_frames(to_stamp_ns(0.8))
    assert np.linalg.norm(frame.scans[0].twist) == pytest.approx(10)
    assert not get_recorder(pipeline).faults
