"""LiDARs that are faster than the camera, and depth at the camera's rate."""

import numpy as np
import pytest
from sensor_rig import (
    WALL,
    get_blocking_faults,
    get_recorder,
    make_cloud,
    make_image,
    make_periodic_events,
    make_pipeline,
    replay_events,
    to_stamp_ns,
)

from depth_completion_ros.messages import builders

parametrize_live = pytest.mark.parametrize("live", [False, True], ids=["recording", "live"])


def make_forward_twist(time_s):
    return builders.build_twist(to_stamp_ns(time_s), "lidar", (5, 0, 0), (0, 0, 0))


@parametrize_live
@pytest.mark.parametrize("rate_hz", [20, 50])
@pytest.mark.parametrize("latency_s", [0, 0.08])
def test_fast_lidar_gives_one_frame_per_image_with_nearest_cloud(live, rate_hz, latency_s):
    pipeline = make_pipeline(live, deskew=False)
    frames = replay_events(
        pipeline,
        make_periodic_events(make_image, 10, 0.2, 3)
        + make_periodic_events(make_cloud, rate_hz, 0.104, 3.15, latency_s),
    )
    assert [frame.stamp_ns for frame in frames] == [to_stamp_ns(0.2 + step / 10) for step in range(30)]
    assert [frame.pairing_error_s for frame in frames] == pytest.approx([0.004] * 30, abs=1e-6)
    drops = get_recorder(pipeline).drops
    assert drops.total() + 30 == round(3.15 * rate_hz) and drops["surplus"] >= drops.total() - 0.15 * rate_hz
    assert not get_recorder(pipeline).faults


@parametrize_live
def test_antiphase_sensors_with_jitter_drop_no_frames(live):
    times_s = 0.05 + np.arange(50) / 10 + np.random.default_rng(0).uniform(-0.002, 0.002, 50)
    frames = replay_events(
        make_pipeline(live),
        make_periodic_events(make_image, 10, 0, 5.1) + [(t, make_cloud(t)) for t in times_s],
    )
    assert len({frame.stamp_ns for frame in frames}) == len(frames) == 50


@parametrize_live
def test_camera_rate_deskews_sweep_to_each_image_across_time_jump(live):
    clouds = make_periodic_events(
        lambda t: make_cloud(t, points=np.add(WALL, (10 - 5 * t, 0, 0))), 10, 0, 2, 0.11
    )
    loop_events = (
        make_periodic_events(make_image, 30, 0, 2, 0.02)
        + clouds
        + make_periodic_events(make_forward_twist, 50, 0, 2.02)
    )
    pipeline = make_pipeline(live, frame_rate="camera")
    frames = replay_events(
        pipeline, [(arrival_s + 2.2 * n, message) for n in range(2) for arrival_s, message in loop_events]
    )
    assert [frame.stamp_ns for frame in frames] == [to_stamp_ns(step / 30) for step in range(60)] * 2
    assert sum(frame.cloud_count for frame in frames) + get_recorder(
        pipeline
    ).drops.total() == 40 and not get_blocking_faults(pipeline)
    for frame in frames:
        (scan,), age_s = frame.decode().scans, (frame.scans[0].sweep.stamp_ns - frame.stamp_ns) / 1e9
        assert (
            scan.time_s == pytest.approx(age_s)
            and scan.twist[0] == 5
            and abs(age_s) < (0.2 if live else 0.07)
        )


def test_camera_rate_live_frame_is_ready_immediately():
    pipeline = make_pipeline(True, frame_rate="camera", deskew=False)
    assert len(replay_events(pipeline, [(0.1, make_cloud(0)), (0.15, make_image(0.14))], flush=False)) == 1


@parametrize_live
def test_camera_rate_skips_images_beyond_max_sweep_age(live):
    pipeline = make_pipeline(live, frame_rate="camera", deskew=False, max_sweep_age=0.15)
    frames = replay_events(
        pipeline,
        make_periodic_events(make_image, 25, 0, 4)
        + make_periodic_events(make_cloud, 10, 0, 1)
        + make_periodic_events(make_cloud, 10, 1.6, 2.4),
    )
    assert max(frame.pairing_error_s for frame in frames) <= 0.15
    assert (
        get_recorder(pipeline).skipped == {"no_sweep": 10}
        and len(frames) == 90
        and not get_blocking_faults(pipeline)
    )
    assert any("max_sweep_age" in event.text for event in pipeline.take_events())


@parametrize_live
def test_camera_rate_without_motion_uses_only_synchronous_images(live):
    pipeline = make_pipeline(live, frame_rate="camera", max_time_difference=0.02)
    frames = replay_events(
        pipeline,
        make_periodic_events(make_image, 30, 0, 2) + make_periodic_events(make_cloud, 10, 0, 2, -0.001),
    )
    assert [frame.stamp_ns for frame in frames] == [to_stamp_ns(step / 10) for step in range(20)]
    assert "cannot be moved" in get_blocking_faults(pipeline)["no_motion"]
