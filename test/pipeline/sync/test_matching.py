import numpy as np
import pytest
from sensor_rig import (
    BASE_FROM_LIDAR,
    EXTRINSICS,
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

parametrize_live = pytest.mark.parametrize("live", [False, True], ids=["recording", "live"])


@parametrize_live
@pytest.mark.parametrize(
    ("image_latency_s", "cloud_latency_s"), [(0, 0), (0.02, 0.12), (0.2, 0.01), (0.6, 0)]
)
def test_matcher_selects_nearest_image_for_each_cloud(live, image_latency_s, cloud_latency_s):
    rng = np.random.default_rng(0)
    image_times = np.arange(100) / 30 + rng.normal(0, 0.0005, 100)
    cloud_times = 0.02 + np.arange(30) * 0.103
    events = [(t + image_latency_s, make_image(t)) for t in image_times]
    events += [(t + cloud_latency_s, make_cloud(t)) for t in cloud_times]
    frames = replay_events(make_pipeline(live), events)
    expected_stamps_ns = [to_stamp_ns(image_times[np.abs(image_times - t).argmin()]) for t in cloud_times]
    assert [frame.stamp_ns for frame in frames] == expected_stamps_ns
    assert max(frame.pairing_error_s for frame in frames) < 0.018


def test_live_match_is_ready_at_its_last_message():
    pipeline = make_pipeline(live=True, deskew=False)
    replay_events(
        pipeline,
        make_periodic_events(make_image, 30, 0, 1) + make_periodic_events(make_cloud, 10, 0.005, 1),
        flush=False,
    )
    assert (
        len(replay_events(pipeline, [(1.0, make_image(1.0)), (1.005, make_cloud(1.005))], flush=False)) == 1
    )


@parametrize_live
@pytest.mark.parametrize("duration_s", [0.2, 0.3, 0.7, 1.1, 1.2, 1.3, 3.0])
@pytest.mark.parametrize(("image_latency_s", "cloud_latency_s"), [(0, 0), (0.01, 0.12), (0.12, 0.01)])
def test_looped_replay_matches_within_each_time_epoch(live, duration_s, image_latency_s, cloud_latency_s):
    events = []
    for loop_index in range(3):
        loop_events = make_periodic_events(
            lambda t, loop_index=loop_index: make_image(t, intensity=loop_index),
            30,
            0,
            duration_s,
            image_latency_s,
        )
        loop_events += make_periodic_events(make_cloud, 10, 0.01, duration_s, cloud_latency_s)
        events += [(arrival_s + loop_index * duration_s, message) for arrival_s, message in loop_events]
    pipeline = make_pipeline(live)
    intensities = [frame.decode().image[0, 0, 0] for frame in replay_events(pipeline, events)]
    assert intensities == np.repeat([0, 1, 2], round(duration_s * 10)).tolist()
    assert not get_recorder(pipeline).drops and not get_blocking_faults(pipeline)


@parametrize_live
def test_camera_dropout_does_not_reuse_images(live):
    pipeline = make_pipeline(live)
    frames = replay_events(
        pipeline,
        make_periodic_events(make_image, 10, 0, 1)
        + make_periodic_events(make_image, 10, 5, 1)
        + make_periodic_events(make_cloud, 10, 0, 6),
    )
    assert len(frames) == 20 and all(frame.scans[0].sweep.stamp_ns == frame.stamp_ns for frame in frames)
    assert get_recorder(pipeline).drops.total() == 40 and not get_blocking_faults(pipeline)


@parametrize_live
def test_pauses_and_forward_jumps_drop_no_frames(live):
    events = []
    for start_s, delay_s in ((0, 0), (1, 30), (500, -468)):
        segment_events = make_periodic_events(make_image, 30, start_s, 1) + make_periodic_events(
            make_cloud, 10, start_s + 0.01, 1, 0.05
        )
        events += [(arrival_s + delay_s, message) for arrival_s, message in segment_events]
    pipeline = make_pipeline(live)
    assert len(replay_events(pipeline, events)) == 30 and not get_blocking_faults(pipeline)


@parametrize_live
def test_outlier_stamp_and_reordered_images_drop_at_most_one_frame(live):
    images = make_periodic_events(make_image, 30, 0, 3)
    images[10], images[11] = (images[10][0], images[11][1]), (images[11][0], images[10][1])
    images[40] = (images[40][0], make_image(9999))
    assert (
        len(replay_events(make_pipeline(live), images + make_periodic_events(make_cloud, 10, 0.01, 3, 0.05)))
        >= 29
    )


@parametrize_live
@pytest.mark.parametrize("phase_s", [0.0, 0.03, 0.07])
def test_two_lidars_share_images_and_tolerate_dropout(live, phase_s):
    pipeline = make_pipeline(live, ("front", "side"))
    side = ("base_link", "side", BASE_FROM_LIDAR @ rigid.from_pose([2, 0, 0, 0, 0, 0, 1]))
    pipeline.add_tf(make_static_transforms(side), static=True)
    events = make_periodic_events(make_image, 30, 0, 4.1) + make_periodic_events(
        make_cloud, 10, 0.005, 2, 0.02, ["front"]
    )
    events += make_periodic_events(lambda t: make_cloud(t, "side"), 10, phase_s, 4, 0.1, ["side"])
    frames = replay_events(pipeline, events)
    assert sum(frame.cloud_count for frame in frames) == 60 and not get_recorder(pipeline).drops
    assert sum(frame.cloud_count == 2 for frame in frames) >= 19
    assert len({frame.stamp_ns for frame in frames}) == len(frames)
    front, side = frames[5].decode().scans
    assert side.camera_from_lidar[2, 3] - front.camera_from_lidar[2, 3] == pytest.approx(2)


def test_late_lidar_is_reported_and_does_not_block_frames():
    pipeline = make_pipeline(True, ("front", "slow"), deskew=False)
    events = make_periodic_events(make_image, 10, 0, 2) + make_periodic_events(
        make_cloud, 10, 0, 2, 0.01, ["front"]
    )
    frames = replay_events(pipeline, events + make_periodic_events(make_cloud, 10, 0, 2, 0.45, ["slow"]))
    assert [frame.stamp_ns for frame in frames] == [to_stamp_ns(step / 10) for step in range(20)]
    assert get_recorder(pipeline).drops == {"late": 20} and "late" in [
        fault.code for fault in get_recorder(pipeline).faults
    ]


def test_lidar_out_of_view_does_not_block_other_lidar():
    rear_extrinsics = (0, 0, -1, 0.5, 0.5, -0.5, 0.5)
    pipeline = make_pipeline(topics=("rear", "front"), extrinsics=rear_extrinsics + EXTRINSICS)
    frames = replay_events(
        pipeline, [(0, make_image(0)), (0, make_cloud(0), "rear"), (0, make_cloud(0), "front")]
    )
    assert [frame.cloud_count for frame in frames] == [1]
    assert get_recorder(pipeline).drops == {"no_points_in_view": 1} and not get_blocking_faults(pipeline)


def test_external_matcher_returns_given_matches_and_counts_other_clouds():
    pipeline = make_pipeline(live=True)
    pipeline.reset(external_matching=True)
    for step in range(5):
        image, points = make_image(step / 10 + 0.08), make_cloud(step / 10)
        pipeline.add_image(image)
        pipeline.add_cloud(points)
        if step != 2:
            pipeline.add_match(image, [points])
    assert [round(frame.pairing_error_s, 3) for frame in pipeline.pop_ready_frames(final=True)] == [0.08] * 4
    assert get_recorder(pipeline).drops == {"unpaired": 1}


@parametrize_live
@pytest.mark.parametrize("seed", range(5))
def test_cloud_counts_balance_under_random_timing(live, seed):
    rng = np.random.default_rng(seed)
    pipeline = make_pipeline(live, ("a", "b"))
    events = []
    stamp_s = 0.0
    for step in range(500):
        stamp_s += rng.choice([0.02, 0, -0.05, -3, 4], p=[0.9, 0.04, 0.03, 0.015, 0.015])
        source = rng.choice(["camera", "a", "b"], p=[0.5, 0.25, 0.25])
        message = (
            make_image(stamp_s)
            if source == "camera"
            else make_cloud(stamp_s, rng.choice(["lidar"] * 9 + ["lost"]))
        )
        events.append((step * 0.02, message, *([] if source == "camera" else [source])))
    frames = replay_events(pipeline, events[:250], flush=False)
    assert get_recorder(pipeline).received["cloud"] == sum(
        frame.cloud_count for frame in frames
    ) + get_recorder(pipeline).drops.total() + len(pipeline.camera_pipelines[""].matcher.buffer.sweeps)
    pipeline.reset()
    frames += replay_events(pipeline, events[250:])
    assert (
        get_recorder(pipeline).received["cloud"]
        == sum(frame.cloud_count for frame in frames) + get_recorder(pipeline).drops.total()
    )
    assert len(frames) > 30 and max(frame.pairing_error_s for frame in frames) <= 0.06


def test_sweep_buffer_is_bounded_without_images():
    pipeline = make_pipeline()
    replay_events(pipeline, make_periodic_events(make_cloud, 10, 0, 30), flush=False)
    assert len(pipeline.camera_pipelines[""].matcher.buffer.sweeps) <= 22 and get_recorder(
        pipeline
    ).drops.keys() == {"no_image"}
