"""Each blocking fault reports its cause and fix, produces no frame, and clears when the input is valid."""

import dataclasses

import numpy as np
import pytest
from sensor_rig import (
    CAMERA_FROM_LIDAR,
    EXTRINSICS,
    START_S,
    WALL,
    K,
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

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.settings import Settings


def assert_only_error(pipeline, code, *phrases):
    assert list(get_blocking_faults(pipeline)) == [code]
    assert all(phrase in get_blocking_faults(pipeline)[code] for phrase in phrases), get_blocking_faults(
        pipeline
    )
    assert [event.level for event in get_recorder(pipeline).take_events() if phrases[0] in event.text] == [
        "error"
    ]


def assert_recovers(pipeline):
    assert len(process_pair(pipeline, 50)) == 1 and not get_blocking_faults(pipeline)
    assert any("Recovered" in event.text for event in get_recorder(pipeline).take_events())


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("offset_s", [1.0, -1.5, 37.0, 100.0 - START_S])
def test_clock_offset_blocks_frames_until_corrected(live, offset_s):
    events = make_periodic_events(make_image, 30, 0, 4) + make_periodic_events(
        lambda t: make_cloud(t + offset_s), 10, 0, 4
    )
    pipeline = make_pipeline(live)
    assert not replay_events(pipeline, events)
    assert_only_error(
        pipeline, "clock_offset", f"differ by {abs(offset_s):.2f} s", f"clock_offset to {offset_s:.2f}"
    )
    assert get_recorder(pipeline).drops == {"clock_offset": 40}
    assert (
        len(
            replay_events(
                pipeline,
                make_periodic_events(make_image, 30, 4, 4) + make_periodic_events(make_cloud, 10, 4, 4),
            )
        )
        >= 28
    )
    assert not get_blocking_faults(pipeline)
    assert len(replay_events(make_pipeline(live, clock_offset=offset_s), events)) == 40


def test_clock_offset_is_reported_for_single_frame_recording():
    pipeline = make_pipeline()
    assert not replay_events(pipeline, [(0, make_cloud(37)), (0.01, make_image(0.01))])
    assert_only_error(pipeline, "clock_offset", "37.00 s")


@pytest.mark.parametrize("offset_s", [37, -500])
def test_clock_offset_is_reported_for_recording_sorted_by_stamp(offset_s):
    pipeline = make_pipeline()
    assert not replay_events(
        pipeline,
        make_periodic_events(make_image, 10, 0, 3) + make_periodic_events(make_cloud, 10, offset_s, 3),
    )
    assert_only_error(
        pipeline, "clock_offset", f"differ by {abs(offset_s)}.00 s", f"clock_offset to {offset_s}.00"
    )


@pytest.mark.parametrize("live", [False, True])
def test_clock_step_is_fault_but_queueing_delay_is_not(live):
    initial_events = make_periodic_events(make_image, 30, 0, 8) + make_periodic_events(make_cloud, 10, 0, 2)
    pipeline = make_pipeline(live)
    assert (
        len(
            replay_events(
                pipeline, initial_events + make_periodic_events(make_cloud, 10, 2, 4, latency_s=1.2)
            )
        )
        == 60
    )
    pipeline = make_pipeline(live)
    assert (
        len(
            replay_events(
                pipeline, initial_events + make_periodic_events(make_cloud, 10, 3.2, 4, latency_s=-1.2)
            )
        )
        == 20
    )
    assert_only_error(pipeline, "clock_offset", "differ by 1.20 s")


def test_small_clock_offset_is_warning():
    pipeline = make_pipeline(deskew=False)
    assert replay_events(
        pipeline,
        make_periodic_events(make_image, 30, 0, 3)
        + make_periodic_events(lambda t: make_cloud(t + 0.5), 10, 0, 2),
    )
    assert [(fault.code, fault.blocking) for fault in get_recorder(pipeline).faults] == [
        ("clock_offset", False)
    ]


def test_unsynchronized_sensors_report_unpaired():
    pipeline = make_pipeline(max_time_difference=0.01)
    assert not replay_events(
        pipeline, make_periodic_events(make_image, 10, 0, 4) + make_periodic_events(make_cloud, 10, 0.04, 4)
    )
    assert_only_error(pipeline, "unpaired", "40.0 ms", "max_time_difference")
    assert_recovers(pipeline)


@pytest.mark.parametrize("topic", ["image", "points"])
def test_zero_stamp_is_reported_with_topic(topic):
    pipeline = make_pipeline()
    zero_stamp_message = (
        {"image": make_image(-START_S)} if topic == "image" else {"points": make_cloud(-START_S)}
    )
    assert not process_pair(pipeline, **zero_stamp_message)
    assert_only_error(pipeline, "zero_stamp", f"on {topic} have zero stamps", "header.stamp")
    assert_recovers(pipeline)


def test_missing_tf_is_reported_with_frame_names():
    pipeline = make_pipeline()
    assert not process_pair(pipeline, points=make_cloud(0, "velodyne"))
    assert_only_error(pipeline, "missing_tf", "from 'velodyne' to 'camera'", "'lidar'", "extrinsics")
    assert_recovers(pipeline)
    assert process_pair(make_pipeline(extrinsics=EXTRINSICS), points=make_cloud(0, "velodyne"))
    assert process_pair(make_pipeline(), points=make_cloud(0, "/lidar"))


@pytest.mark.parametrize("live", [False, True])
def test_late_camera_info_and_tf_drop_no_frames(live):
    pipeline = Pipeline(live=live)
    events = [
        (0.4, make_camera_info()),
        (0.6, make_static_transforms()),
        *make_periodic_events(make_image, 10, 0, 1),
        *make_periodic_events(make_cloud, 10, 0, 1),
    ]
    assert len(replay_events(pipeline, events)) == 10 and not get_recorder(pipeline).past_faults


def test_body_frame_fault_suggests_optical_child():
    pipeline = make_pipeline()
    body_from_optical = rigid.from_pose([0, 0, 0, -0.5, 0.5, -0.5, 0.5])
    pipeline.add_tf(
        builders.build_transforms(0, [("lidar", "body", np.eye(4)), ("body", "eye", body_from_optical)]), True
    )
    assert not process_pair(pipeline, image=make_image(0, "body"))
    assert_only_error(pipeline, "body_frame", "'body' is a body frame", "camera_frame to eye")
    pipeline.configure(Settings(camera_frame="eye"))
    assert process_pair(pipeline, 1, make_image(1, "body"))[0].decode().frame_id == "eye"


def test_body_frame_is_detected_from_points():
    pipeline = make_pipeline()
    assert not process_pair(pipeline, image=make_image(0, "base_link"))
    assert_only_error(pipeline, "body_frame", "body frame", "camera_frame")
    assert_recovers(pipeline)
    pipeline = make_pipeline(extrinsics=(0, 0, 0.2, 0, 0, 0, 1))
    assert not process_pair(pipeline)
    assert_only_error(pipeline, "body_frame", "extrinsics is given in the camera's body frame")


def test_cloud_in_optical_frame_is_accepted():
    assert process_pair(
        make_pipeline(), points=make_cloud(0, "camera", rigid.transform_points(CAMERA_FROM_LIDAR, WALL))
    )


@pytest.mark.parametrize(
    "points", [-WALL, WALL * np.nan, WALL * 0, WALL[:0]], ids=["behind", "NaN", "zero", "none"]
)
def test_cloud_without_points_in_view_is_rejected(points):
    pipeline = make_pipeline()
    assert not process_pair(pipeline, points=make_cloud(0, points=points))
    assert_only_error(pipeline, "no_points_in_view", "No points are in view", "check")
    assert_recovers(pipeline)


def test_large_cloud_with_one_point_in_view_is_accepted():
    assert process_pair(
        make_pipeline(), points=make_cloud(0, points=np.vstack([np.tile(-WALL, (500, 1)), WALL[:1]]))
    )


@pytest.mark.parametrize(
    ("camera_info", "code", "phrases"),
    [
        (make_camera_info(k=K * 0, size=(0, 0)), "uncalibrated", ("uncalibrated", "camera_calibration")),
        (make_camera_info(k=K * np.nan), "uncalibrated", ("not finite",)),
        (make_camera_info(k=K.T), "uncalibrated", ("transposed",)),
        (make_camera_info(d=[0.1], distortion_model="fov"), "uncalibrated", ("'fov'", "distortion_model")),
        (
            make_camera_info(k=K * [[2], [2], [1]], size=(128, 96)),
            "calibration_size",
            ("128x96", "64x48", "calibration_size"),
        ),
        (make_camera_info(k=K * [[2], [2], [1]]), "calibration_size", ("states 64x48", "near 126x94")),
        (make_camera_info(size=(48, 64)), "calibration_size", ("48x64",)),
    ],
)
def test_unusable_calibration_is_rejected_until_replaced(camera_info, code, phrases):
    pipeline = make_pipeline()
    pipeline.add_camera_info(camera_info)
    assert not process_pair(pipeline) and not process_pair(pipeline, 1)
    assert_only_error(pipeline, code, *phrases)
    assert get_recorder(pipeline).drops == {code: 2}
    pipeline.add_camera_info(make_camera_info(50))
    assert_recovers(pipeline)


def test_missing_camera_info_is_reported_until_it_arrives():
    pipeline = Pipeline(Settings(extrinsics=EXTRINSICS))
    assert not process_pair(pipeline)
    assert_only_error(pipeline, "no_camera_info", "No camera_info", "camera_info_file")
    pipeline.add_camera_info(make_camera_info())
    assert_recovers(pipeline)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("info_latency_s", [-0.02, 0.02])
def test_image_uses_calibration_valid_at_its_stamp(live, info_latency_s):
    info_events = make_periodic_events(
        lambda t: make_camera_info(t, K * [2, 2, 1] if t > 0.45 else K), 10, 0, 1, info_latency_s
    )
    frames = replay_events(
        make_pipeline(live),
        info_events + make_periodic_events(make_image, 10, 0, 1) + make_periodic_events(make_cloud, 10, 0, 1),
    )
    assert [frame.decode().camera.fx for frame in frames] == [50] * 5 + [100] * 5


def test_invalid_messages_are_counted_and_skipped():
    pipeline = make_pipeline(deskew=False)
    invalid_transforms = make_static_transforms()
    invalid_transforms.transforms[0].transform.rotation.w = float("nan")
    pipeline.add_tf(invalid_transforms, static=True)
    assert not process_pair(
        pipeline,
        0,
        dataclasses.replace(make_image(0), encoding="x"),
        dataclasses.replace(make_cloud(0), width=900),
    )
    assert get_recorder(pipeline).drops == {"bad_cloud": 1} and get_recorder(pipeline).skipped == {
        "bad_image": 1,
        "bad_tf": 1,
    }
    assert_recovers(pipeline)


def test_intermittent_fault_logging_is_throttled():
    pipeline = make_pipeline(deskew=False)
    for step in range(50):
        process_pair(pipeline, step, points=make_cloud(step, points=WALL * (-1) ** step))
    assert len(get_recorder(pipeline).take_events()) < 12


def test_calibration_note_is_logged_once():
    pipeline = make_pipeline()
    replay_events(
        pipeline,
        make_periodic_events(make_image, 10, 0, 1)
        + make_periodic_events(make_cloud, 10, 0, 1)
        + make_periodic_events(make_camera_info, 10, 0, 1),
    )
    assert (
        sum(
            event.text.startswith("Calibration: raw images") for event in get_recorder(pipeline).take_events()
        )
        == 1
    )
    assert (
        process_pair(pipeline, 2)[0].stamp_ns == to_stamp_ns(2) and not get_recorder(pipeline).take_events()
    )


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"extrinsics": (1, 2, 3)}, "seven"),
        ({"extrinsics": (0, 0, 0, 1, 1, 1, 1)}, "length 2"),
        ({"extrinsics": EXTRINSICS * 2}, "14 numbers for 1 LiDAR"),
        ({"image_kind": "fisheye"}, "auto, raw, rectified"),
        ({"output_scale": float("nan")}, "0.05 to 1"),
        ({"camera_info_file": "/no/such.yaml"}, "Cannot read"),
    ],
)
def test_configure_rejects_invalid_settings_with_reason(settings, phrases):
    pipeline = make_pipeline()
    with pytest.raises(InputError, match=phrases):
        pipeline.configure(Settings(**settings))
    assert process_pair(pipeline)
