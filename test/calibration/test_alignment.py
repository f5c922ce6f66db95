"""The alignment step of the pipeline: accepted, corrected and rejected extrinsics."""

import re
import threading
from dataclasses import replace

import numpy as np
import pytest
from edge_rig import (
    CAMERA,
    CAMERA_FROM_LIDAR,
    PERIOD_S,
    YAW_TWIST,
    build_frame_messages,
    build_static_transform_message,
    compute_rotation_error_deg,
    make_pipeline,
    process_frames,
    render_image,
    rotate_extrinsics,
)

from depth_completion_ros.calibration.alignment.depth_edges import find_depth_edges
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.frame import Scan
from depth_completion_ros.pipeline.outputs.planner_cloud import build_planner_cloud


def get_state(pipeline):
    return pipeline.camera_pipelines[""].alignment.states["points"]


def get_faults(pipeline):
    return {fault.code: fault for fault in pipeline.recorders[0].faults if fault.code != "no_motion"}


def parse_suggested_pose(fault):
    return rigid.from_pose(re.search(r"fits is ((?:\S+ ){6}-?[\d.]*\d)", fault.fix)[1].split())


def has_extrinsics(frames, extrinsics):
    return all(np.allclose(frame.scans[0].camera_from_lidar, extrinsics, atol=1e-12) for frame in frames)


@pytest.mark.parametrize("pattern", ["rings", "16 lines", "rosette"])
def test_alignment_is_aligned_and_extrinsics_unchanged_for_calibrated_rig(pattern):
    pipeline = make_pipeline(CAMERA_FROM_LIDAR)
    frames = process_frames(pipeline, pattern=pattern)
    assert (get_state(pipeline), get_faults(pipeline), len(frames)) == ("aligned", {}, 12)
    assert has_extrinsics(frames, CAMERA_FROM_LIDAR)


def test_alignment_is_aligned_for_inverted_camera_with_matching_extrinsics():
    pipeline = make_pipeline(rotate_extrinsics(roll=180))
    # The principal point is 10 rows above the middle, so the rotated image is shifted to preserve it.
    process_frames(pipeline, image=lambda *args: np.roll(render_image(*args)[::-1, ::-1], -20, axis=0))
    assert (get_state(pipeline), get_faults(pipeline)) == ("aligned", {})


@pytest.mark.parametrize(
    "image",
    [
        lambda index, twist: np.zeros((160, 400, 3), np.uint8),
        lambda index, twist: np.random.default_rng(index).integers(0, 255, (160, 400, 3), np.uint8),
        lambda index, twist: (
            np.random.default_rng(index).integers(0, 255, (5, 16, 3), np.uint8).repeat(32, 0).repeat(25, 1)
        ),
    ],
    ids=["black", "noise", "another scene"],
)
def test_alignment_is_unknown_and_drops_no_frame_for_uninformative_image(image):
    pipeline = make_pipeline(rotate_extrinsics(yaw=2))
    frames = process_frames(pipeline, image=image)
    assert (get_state(pipeline), get_faults(pipeline), len(frames)) == ("unknown", {}, 12)
    assert has_extrinsics(frames, rotate_extrinsics(yaw=2))


@pytest.mark.parametrize(
    ("error", "pattern"),
    [
        ((0.6, 0, 0), "rings"),
        ((0, 0, -1.5), "rings"),
        ((0, 0, 0.5), "rings"),
        ((0.3, -0.3, 0.3), "rings"),
        ((1, -2, 1), "rings"),
        ((0, 1, 0), "16 lines"),
        ((1, 1, 0), "rosette"),
    ],
)
def test_small_rotation_is_corrected_and_reported(error, pattern):
    pipeline = make_pipeline(rotate_extrinsics(*error))
    frames = process_frames(pipeline, pattern=pattern)
    fault = get_faults(pipeline)["alignment_corrected"]
    assert len(frames) == 12
    assert compute_rotation_error_deg(frames[-1].decode().scans[0].camera_from_lidar) < 0.15
    assert not fault.blocking
    assert "correct TF" in fault.fix
    assert np.allclose(parse_suggested_pose(fault), frames[-1].scans[0].camera_from_lidar, atol=1e-4)


def test_small_rotation_is_only_reported_if_correction_is_disabled():
    pipeline = make_pipeline(rotate_extrinsics(yaw=1), correct_alignment=False)
    assert has_extrinsics(process_frames(pipeline), rotate_extrinsics(yaw=1))
    assert compute_rotation_error_deg(parse_suggested_pose(get_faults(pipeline)["turned_mount"])) < 0.15


def test_correction_is_removed_in_first_frame_after_tf_update():
    pipeline = make_pipeline(rotate_extrinsics(yaw=1))
    process_frames(pipeline, range(10))
    pipeline.add_tf(build_static_transform_message(CAMERA_FROM_LIDAR), static=True)
    assert has_extrinsics(process_frames(pipeline, range(10, 12)), CAMERA_FROM_LIDAR)
    assert not get_faults(pipeline)


def test_extrinsics_change_while_driving_is_corrected_within_four_seconds():
    pipeline = make_pipeline(CAMERA_FROM_LIDAR)
    process_frames(pipeline)
    process_frames(pipeline)
    assert get_state(pipeline) == "aligned"
    # Six pixels are 1.1 degrees of pitch in the middle of the image.
    frames = process_frames(
        pipeline, [*range(12), *range(9)], image=lambda *args: np.roll(render_image(*args), 6, axis=0)
    )
    assert (
        compute_rotation_error_deg(
            rotate_extrinsics(pitch=1.1)
            @ rigid.invert(CAMERA_FROM_LIDAR)
            @ frames[-1].scans[0].camera_from_lidar
        )
        < 0.2
    )


@pytest.mark.parametrize("motion", [True, False])
def test_clock_offset_at_constant_yaw_rate_is_not_corrected_as_rotation(motion):
    pipeline = make_pipeline(CAMERA_FROM_LIDAR)
    if motion:
        frames = process_frames(pipeline, twist=YAW_TWIST, stamp_delay_s=0.05)
        assert "clock_offset of -0.05" in get_faults(pipeline)["clock_misaligned"].fix
    else:  # Without motion data, the offset is simulated by rendering the image 0.25 periods later.
        frames = process_frames(
            pipeline,
            motion=False,
            twist=YAW_TWIST,
            image=lambda index, twist: render_image(index + 0.25, twist),
        )
    assert has_extrinsics(frames, CAMERA_FROM_LIDAR)


@pytest.mark.parametrize(
    ("extrinsics", "cause"),
    [
        (rotate_extrinsics(roll=180), "upside down"),
        (rotate_extrinsics(pitch=8, yaw=-17, roll=6), "by 20 degrees"),
        (rotate_extrinsics(yaw=50), "another camera"),
    ],
)
def test_gross_extrinsics_error_blocks_frames_until_tf_update(extrinsics, cause):
    pipeline = make_pipeline(extrinsics)
    process_frames(pipeline, range(11))
    assert not process_frames(pipeline, [11])
    fault = get_faults(pipeline)["misaligned"]
    assert fault.blocking
    assert cause in fault.cause
    assert compute_rotation_error_deg(parse_suggested_pose(fault)) < 0.5
    assert pipeline.recorders[0].drops["misaligned"] > 0
    pipeline.add_tf(build_static_transform_message(CAMERA_FROM_LIDAR), static=True)
    assert len(process_frames(pipeline, [12])) == 1
    assert not get_faults(pipeline)


def test_camera_inverted_while_driving_blocks_frames_until_restored():
    pipeline = make_pipeline(CAMERA_FROM_LIDAR)
    process_frames(pipeline)
    process_frames(
        pipeline,
        [*range(12), *range(6)],
        image=lambda *args: np.roll(render_image(*args)[::-1, ::-1], -20, axis=0),
    )
    assert get_faults(pipeline)["misaligned"].blocking
    process_frames(pipeline, range(6, 12))
    assert process_frames(pipeline)
    assert (get_state(pipeline), get_faults(pipeline)) == ("aligned", {})


def test_gross_error_is_not_blocking_if_stop_if_misaligned_is_false():
    pipeline = make_pipeline(rotate_extrinsics(roll=180))
    process_frames(pipeline, range(11))
    pipeline.configure(pipeline.settings.model_copy(update={"stop_if_misaligned": False}))
    assert has_extrinsics(frames := process_frames(pipeline, [11]), rotate_extrinsics(roll=180))
    assert frames
    assert not get_faults(pipeline)["misaligned"].blocking


@pytest.mark.parametrize("gray_levels", [1, 255], ids=["dark", "noise"])
def test_refuted_geometry_stays_blocked_while_images_are_uninformative(gray_levels):
    pipeline = make_pipeline(rotate_extrinsics(roll=180))
    process_frames(pipeline)
    rng = np.random.default_rng(1)
    for _ in range(6):  # Looping reuses the cached scans.
        assert not process_frames(
            pipeline, image=lambda *_: rng.integers(0, gray_levels, (160, 400, 3), np.uint8)
        )
    assert get_faults(pipeline)["misaligned"].blocking


def test_refuted_geometry_stays_blocked_after_change_of_unrelated_settings():
    pipeline = make_pipeline(rotate_extrinsics(roll=180))
    process_frames(pipeline, range(10))
    pipeline.configure(pipeline.settings.model_copy(update={"clock_offset": 0.01, "output_scale": 0.5}))
    assert not process_frames(pipeline, range(10, 12))


def test_alignment_is_estimated_separately_for_each_lidar():
    extrinsics_by_topic = {
        "good": CAMERA_FROM_LIDAR,
        "rotated": rotate_extrinsics(yaw=1.5),
        "wrong": rotate_extrinsics(roll=180),
    }
    pipeline = make_pipeline(CAMERA_FROM_LIDAR, topics=tuple(extrinsics_by_topic))
    for name, extrinsics in extrinsics_by_topic.items():
        pipeline.add_tf(build_static_transform_message(extrinsics, name), static=True)
    for index in range(12):
        twist, image, _ = build_frame_messages(index)
        pipeline.add_motion(twist)
        pipeline.add_image(image)
        for name in extrinsics_by_topic:
            pipeline.add_cloud(build_frame_messages(index, lidar=name)[2], name)
        (frame,) = pipeline.pop_ready_frames(final=True)
    assert [scan.topic for scan in frame.scans] == ["good", "rotated"]
    assert [scan.correction is None for scan in frame.scans] == [True, False]
    assert compute_rotation_error_deg(frame.scans[1].camera_from_lidar) < 0.15


def test_live_pipeline_corrects_rotation_on_worker_thread():
    pipeline = make_pipeline(rotate_extrinsics(yaw=1), live=True)
    for index in range(12):
        frames = process_frames(pipeline, [index])
        for thread in threading.enumerate():
            if thread.name == "alignment":
                thread.join()
    assert compute_rotation_error_deg(frames[-1].scans[0].camera_from_lidar) < 0.15


def test_correction_does_not_move_measured_points_of_planner_cloud():
    frame = process_frames(make_pipeline(rotate_extrinsics(yaw=1.5)))[-1].decode()
    other_scan = Scan(np.array([[5.0, 0, 3], [6, 1, 3]]), rotate_extrinsics(yaw=-1))
    uncorrected = replace(frame.scans[0], camera_from_lidar=rotate_extrinsics(yaw=1.5), correction=None)
    empty_depth = np.full((CAMERA.height, CAMERA.width), np.nan, np.float32)
    clouds = [
        build_planner_cloud(
            replace(frame, scans=(first, other_scan)), empty_depth, first.camera_from_lidar, 0.01, 30
        )
        for first in (frame.scans[0], uncorrected)
    ]
    assert frame.scans[0].correction is not None
    assert np.allclose(*clouds, atol=1e-4)


def test_depth_edges_are_found_against_sky_but_not_at_ground_dropout():
    azimuth, elevation = np.radians(np.meshgrid(np.arange(-20, 20, 0.2), np.arange(-15, 16, 2)))
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], axis=-1)
    is_central = np.abs(azimuth) < np.radians(5.1)
    board, ground = rays[is_central & (elevation > 0)], rays[~is_central & (elevation < -0.1)]
    points = np.vstack([10 * board / board[:, :1], -1.7 * ground / ground[:, 2:]])
    edges = find_depth_edges(Scan(points.astype(np.float32), np.eye(4)))
    edge_azimuths_deg = np.degrees(np.arctan2(edges.points[1], edges.points[0]))
    # Half a step beyond the last return at 5 degrees, minus the beam's radius of 0.05 degrees.
    assert len(edge_azimuths_deg) >= 14 and np.allclose(np.abs(edge_azimuths_deg), 5.05, atol=0.01)
    assert (edges.normals[1] * np.sign(edge_azimuths_deg) > 0.9).all()


def test_rolling_shutter_at_constant_yaw_rate_is_not_corrected_as_rotation():
    def render_rolling_shutter(index, twist):
        """Render four bands of rows, each at the readout time of its center."""
        delays = np.array([1, 3, 5, 7]) / 8 * 0.05 / PERIOD_S
        return np.vstack(
            [np.split(render_image(index + delay, twist), 4)[band] for band, delay in enumerate(delays)]
        )

    pipeline = make_pipeline(CAMERA_FROM_LIDAR, readout_time=0.05)
    frames = process_frames(pipeline, range(8), twist=YAW_TWIST, image=render_rolling_shutter)
    assert (get_state(pipeline), get_faults(pipeline)) == ("aligned", {})
    assert has_extrinsics(frames, CAMERA_FROM_LIDAR)
