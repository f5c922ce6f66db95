"""Pipelines with several cameras, which share the clouds but have separate state."""

import dataclasses

import numpy as np
import pytest
from sensor_rig import (
    EXTRINSICS,
    WALL,
    K,
    get_recorder,
    make_camera_info,
    make_cloud,
    make_image,
    make_periodic_events,
    make_static_transforms,
    replay_events,
    to_stamp_ns,
)

from depth_completion_ros.errors import InputError
from depth_completion_ros.pipeline.camera_settings import derive_camera_names
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.settings import Settings


def make_two_camera_pipeline(live=False, overrides=None, **settings):
    topics = ["/cam/front/image", "/cam/rear/image"]
    pipeline = Pipeline(Settings(deskew=False, **settings), overrides, image_topics=topics, live=live)
    for camera in pipeline.camera_pipelines:
        pipeline.add_camera_info(make_camera_info(), camera)
    pipeline.add_tf(make_static_transforms(), static=True)
    return pipeline


def get_stamps_ns(frames, camera):
    return [frame.stamp_ns for frame in frames if frame.camera_name == camera]


@pytest.mark.parametrize(
    ("topics", "names"),
    [
        ("/camera/image_raw", ""),
        ("/cam/front/image_raw /cam/rear/image_rect/compressed", "front,rear"),
        ("/v/a/color/image /v/b/color/image", "a,b"),
        ("/front/left/image /front/right/image /rear/left/image", "front_left,front_right,rear_left"),
        ("/stereo/left_image /stereo/right_image", "left_image,right_image"),
        ("image rear/image", "image,rear_image"),
    ],
)
def test_derive_camera_names_returns_distinguishing_parts(topics, names):
    assert derive_camera_names(topics.split()) == names.split(",")


@pytest.mark.parametrize("live", [False, True])
def test_camera_dropout_or_fault_does_not_affect_other_camera(live):
    pipeline = make_two_camera_pipeline(live)
    events = make_periodic_events(make_cloud, 10, 0, 8) + make_periodic_events(
        make_image, 30, 0, 8, source=["front"]
    )
    events += make_periodic_events(make_image, 10, 0.02, 1, source=["rear"]) + make_periodic_events(
        lambda t: make_image(t, "lost"), 10, 5, 3, source=["rear"]
    )
    frames = replay_events(pipeline, events)
    assert (
        get_stamps_ns(frames, "front") == [to_stamp_ns(step / 10) for step in range(80)]
        and len(get_stamps_ns(frames, "rear")) == 10
    )
    assert not get_recorder(pipeline, "front").faults and not get_recorder(pipeline, "front").drops
    assert [fault.code for fault in get_recorder(pipeline, "rear").faults] == ["missing_tf"]
    assert get_recorder(pipeline, "rear").drops.total() == 70
    assert {event.text[:5] for event in pipeline.take_events() if event.level == "error"} == {"rear:"}


def test_shared_cloud_is_decoded_once_and_its_fault_logged_once():
    pipeline = make_two_camera_pipeline()
    swapped_cloud = make_cloud(0, time=np.linspace(0, 0.1, len(WALL)))
    swapped_cloud.fields[0].name, swapped_cloud.fields[1].name = "y", "x"  # so that decoding has to copy
    swapped_cloud.data.view("<f4").reshape(-1, 4)[:, :2] = WALL[:, 1::-1]
    frames = replay_events(
        pipeline, [(0, make_image(0), "front"), (0, make_image(0), "rear"), (0, swapped_cloud)]
    )
    front, rear = (frame.decode().scans[0] for frame in frames)
    assert front.points is rear.points and np.allclose(front.points, WALL)
    pipeline.take_events()
    replay_events(pipeline, [(1, dataclasses.replace(make_cloud(1), width=900))])
    assert [event.text[:13] for event in pipeline.take_events()] == ["The cloud has"]
    assert get_recorder(pipeline, "front").drops == get_recorder(pipeline, "rear").drops == {"bad_cloud": 1}


def test_cameras_use_separate_calibrations_and_settings():
    rear_extrinsics = (1.0, *EXTRINSICS[1:])
    pipeline = make_two_camera_pipeline(
        overrides={"rear": {"extrinsics": rear_extrinsics, "clock_offset": 5.0}}, output_scale=0.5
    )
    pipeline.add_camera_info(make_camera_info(0, K * [[2, 1, 1], [1, 2, 1], [1, 1, 1]]), "rear")
    front, rear = (
        frame.decode()
        for frame in replay_events(
            pipeline, [(0, make_image(0), "front"), (0, make_image(-5), "rear"), (0, make_cloud(0))]
        )
    )
    assert (front.camera.fx, rear.camera.fx, rear.stamp_ns) == (25, 50, to_stamp_ns(-5))
    assert [frame.scans[0].camera_from_lidar[0, 3] for frame in (front, rear)] == pytest.approx([0, 1])


@pytest.mark.parametrize(
    ("settings", "overrides", "expected_text"),
    [
        ({"extrinsics": EXTRINSICS}, {}, "set it for each, as front.extrinsics"),
        ({}, {"left": {"deskew": True}}, "no camera left; choose from front, rear"),
        ({}, {"rear": {"output_scale": 7}}, "rear: output_scale is 7"),
        ({}, {"rear": {"gather_scans": 2}}, "applies to all cameras"),
        ({"output_scale": 0.5}, {"rear": {"camera_info_file": "/no/such.yaml"}}, "Cannot read"),
    ],
)
def test_configure_with_invalid_rig_settings_changes_nothing(settings, overrides, expected_text):
    pipeline = make_two_camera_pipeline()
    with pytest.raises(InputError, match=expected_text):
        pipeline.configure(Settings(**settings), overrides)
    assert all(
        camera_pipeline.settings == Settings(deskew=False)
        for camera_pipeline in pipeline.camera_pipelines.values()
    )


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_cloud_counts_balance_per_camera_under_random_input(live, seed):
    """The cameras have different frame_rate settings. Stamps jump and repeat, and some clouds are empty."""
    rng = np.random.default_rng(seed)
    pipeline = make_two_camera_pipeline(live, {"rear": {"frame_rate": "camera"}}, gather_scans=3)
    events = []
    stamp_s = 0.0
    for step in range(600):
        stamp_s += rng.choice([0.015, 0, -0.05, -3, 4], p=[0.93, 0.03, 0.02, 0.01, 0.01])
        if (camera := rng.choice(["front", "rear", "", ""])) != "":
            events.append((step * 0.015, make_image(stamp_s, rng.choice(["camera"] * 19 + ["lost"])), camera))
        else:
            points = WALL * rng.choice([1, -1, np.nan], p=[0.55, 0.4, 0.05])
            events.append((step * 0.015, make_cloud(stamp_s, points=points)))
    frames = replay_events(pipeline, events[:300], flush=False)
    pipeline.configure(Settings(deskew=False, frame_rate="camera"), {"rear": {"frame_rate": "lidar"}})
    frames += replay_events(pipeline, events[300:])
    for camera in pipeline.camera_pipelines:
        camera_frames, recorder = (
            [frame for frame in frames if frame.camera_name == camera],
            get_recorder(pipeline, camera),
        )
        assert (
            recorder.received["cloud"]
            == sum(frame.cloud_count for frame in camera_frames) + recorder.drops.total()
        )
        assert len({id(frame.image) for frame in camera_frames}) == len(camera_frames) > 30
    assert not pipeline.is_waiting and all(frame.decode().point_count >= len(WALL) for frame in frames)
