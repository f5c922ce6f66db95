"""Clock offsets, moving objects and reflections: what the alignment check corrects, and what it must not."""

import numpy as np
import pytest
from edge_rig import (
    CAMERA,
    CAMERA_FROM_LIDAR,
    FORWARD_TWIST,
    PERIOD_S,
    YAW_TWIST,
    build_frame_messages,
    compute_rotation_error_deg,
    make_pipeline,
    process_frames,
    render_image,
    rotate_extrinsics,
    simulate_scan,
    to_stamp_ns,
)

from depth_completion_ros.geometry import rigid
from depth_completion_ros.messages import builders

ZERO_TWIST = (0,) * 6


def get_conclusion(pipeline):
    return pipeline.camera_pipelines[""].alignment.conclusions["points"]


def get_fault(pipeline, code):
    return next(fault for fault in pipeline.recorders[0].faults if fault.code == code)


def replay_messages(pipeline, messages, motion=True):
    """Add each (twist, image, cloud) of `messages` at its frame's time, and return the frames."""
    frames = []
    for index, (twist, image, cloud) in enumerate(messages):
        if motion:
            pipeline.add_motion(twist)
        pipeline.add_image(image, to_stamp_ns(index * PERIOD_S))
        pipeline.add_cloud(cloud, received_ns=to_stamp_ns(index * PERIOD_S))
        frames += pipeline.pop_ready_frames()
    return frames + pipeline.pop_ready_frames(final=True)


def build_drive(stamp_delay_s, frame_count=16, **options):
    return [
        build_frame_messages(index, stamp_delay_s=stamp_delay_s, **options) for index in range(frame_count)
    ]


def assert_simultaneous(frame, stamp_delay_s):
    """Assert that the image of `frame` has the sweep and the deskew time of its true exposure."""
    (scan,), true_exposure_ns = frame.scans, frame.stamp_ns - round(stamp_delay_s * 1e9)
    assert scan.sweep.stamp_ns == pytest.approx(true_exposure_ns, abs=1000, rel=0)
    assert scan.twist is None or abs(scan.exposure_ns - true_exposure_ns) < 15e6


@pytest.mark.parametrize(("stamp_delay_s", "motion"), [(0.24, True), (-0.43, True), (0.4, False)])
def test_clock_offset_changes_matching_and_deskew_time(stamp_delay_s, motion):
    pipeline = make_pipeline(CAMERA_FROM_LIDAR)
    frames = replay_messages(pipeline, build_drive(stamp_delay_s), motion)
    assert_simultaneous(frames[-1], stamp_delay_s)
    assert get_conclusion(pipeline).time_offset_s == pytest.approx(-stamp_delay_s, abs=0.015)
    assert "set clock_offset to" in get_fault(pipeline, "alignment_corrected").fix
    assert all(frame.scans[0].correction is None for frame in frames)
    assert np.all(np.diff([frame.stamp_ns for frame in frames]) > 0)


def test_clock_offset_is_only_reported_if_correction_is_disabled():
    pipeline = make_pipeline(CAMERA_FROM_LIDAR, correct_alignment=False)
    frames = replay_messages(pipeline, build_drive(0.24, 10))
    assert all(frame.scans[0].exposure_ns == frame.stamp_ns for frame in frames)
    assert float(get_fault(pipeline, "clock_misaligned").fix.split()[-1][:-1]) == pytest.approx(
        -0.24, abs=0.015
    )


def test_adopted_rotation_and_clock_offset_apply_to_first_frame():
    first, second = (make_pipeline(rotate_extrinsics(pitch=-1.2, yaw=0.8)) for _ in range(2))
    replay_messages(first, build_drive(0.17))
    second.camera_pipelines[""].adopt_alignment(first.camera_pipelines[""].alignment.conclusions)
    frames = replay_messages(second, build_drive(0.17, 3))
    assert len(frames) == 3
    assert_simultaneous(frames[0], 0.17)
    assert compute_rotation_error_deg(frames[0].scans[0].camera_from_lidar) < 0.15


def test_setting_clock_offset_replaces_clock_correction():
    pipeline = make_pipeline(CAMERA_FROM_LIDAR)
    messages = build_drive(0.24)
    replay_messages(pipeline, messages[:12])
    pipeline.configure(pipeline.settings.model_copy(update={"clock_offset": -0.24}))
    frames = replay_messages(pipeline, messages[12:])
    assert frames[-1].scans[0].exposure_ns == frames[-1].stamp_ns - 240_000_000
    assert not pipeline.recorders[0].faults


def test_late_camera_at_constant_yaw_rate_is_reported_as_clock_offset_and_changes_nothing():
    pipeline = make_pipeline(CAMERA_FROM_LIDAR)
    frames = replay_messages(pipeline, build_drive(0.36, twist=YAW_TWIST))  # 6 degrees of yaw
    assert get_conclusion(pipeline).state == "suspect"
    assert "clock_offset of -0.36" in get_fault(pipeline, "clock_misaligned").fix
    assert not pipeline.recorders[0].drops["misaligned"]
    assert all(frame.scans[0].correction is None for frame in frames)


@pytest.mark.parametrize("motion", [True, False])
def test_rotation_of_parked_rig_is_reported_without_correction_or_pose(motion):
    pipeline = make_pipeline(rotate_extrinsics(yaw=1.4))
    frames = replay_messages(pipeline, build_occluded_drive(ZERO_TWIST, frame_count=9), motion)
    assert all(frame.scans[0].correction is None for frame in frames)
    assert "TF" not in get_fault(pipeline, "turned_mount").fix


@pytest.mark.parametrize("mirrored_sensor", ["cloud", "image"])
def test_mirrored_sensor_is_refuted_and_adopted_refutation_blocks_first_frame(mirrored_sensor):
    pipeline, messages = make_pipeline(CAMERA_FROM_LIDAR), []
    for index, (twist, image, cloud) in enumerate(build_drive(0, 10)):
        if mirrored_sensor == "cloud":
            x, y, z = simulate_scan(index)
            cloud = builders.build_cloud(to_stamp_ns(index * PERIOD_S), "lidar", x=x, y=-y, z=z)
        else:
            image = builders.build_image(
                to_stamp_ns(index * PERIOD_S), "camera_optical", render_image(index)[:, ::-1].copy()
            )
        messages.append((twist, image, cloud))
    replay_messages(pipeline, messages)
    fault = get_fault(pipeline, "misaligned")
    assert fault.blocking
    assert "mirrored" in fault.cause
    second = make_pipeline(CAMERA_FROM_LIDAR)
    second.camera_pipelines[""].adopt_alignment(pipeline.camera_pipelines[""].alignment.conclusions)
    assert not process_frames(second, [0])


def cast_trucks(points, time_s, speed_m_s):
    """Return for (3, N) `points` in the LiDAR's frame: the scale to a row of trucks 6 m ahead, or else 1."""
    with np.errstate(all="ignore"):
        scales = 6 / points[0]
        is_hit = ((scales * points[1] - speed_m_s * time_s) % 4 < 2.6) & (scales * points[2] < 0.9)
    return np.where(is_hit & (scales > 0) & (scales < 1), scales, 1)


def build_occluded_drive(
    twist, truck_speed_m_s=None, stamp_delay_s=0.0, pattern="rings", gain=1.0, frame_count=12
):
    """Return the messages of a drive with image noise, and with trucks that are scanned 30 ms late."""
    v, u = np.mgrid[: CAMERA.height, : CAMERA.width].reshape(2, -1)
    far_points = 1e3 * np.linalg.inv(CAMERA.matrix) @ [u, v, np.ones(len(u))]
    lidar_from_camera = rigid.invert(CAMERA_FROM_LIDAR)
    rays = lidar_from_camera[:3, :3] @ far_points
    # Each pixel's ray is intersected with the plane of the trucks, and extended from the LiDAR's position.
    pixel_points = 2 * (lidar_from_camera[:3, 3:] + rays * (6 - lidar_from_camera[0, 3]) / rays[0])
    rng, messages = np.random.default_rng(7), []
    for index in range(frame_count):
        time_s, scene_index = index * PERIOD_S, index if any(twist) else 0
        pixels, points = render_image(scene_index, twist), simulate_scan(scene_index, twist, pattern)
        if truck_speed_m_s:
            is_truck = cast_trucks(pixel_points, time_s, truck_speed_m_s) < 1
            pixels = np.where(is_truck.reshape(CAMERA.height, CAMERA.width, 1), 255, pixels)
            points = points * cast_trucks(points, time_s + 0.03, truck_speed_m_s)
        pixels = (gain * pixels + rng.integers(0, 5, pixels.shape)).clip(0, 255).astype(np.uint8)
        x, y, z = points + rng.normal(0, 0.003, points.shape)
        motion = builders.build_twist(to_stamp_ns(time_s), "lidar", twist[:3], twist[3:])
        image = builders.build_image(to_stamp_ns(time_s + stamp_delay_s), "camera_optical", pixels)
        messages.append((motion, image, builders.build_cloud(to_stamp_ns(time_s), "lidar", x=x, y=y, z=z)))
    return messages


@pytest.mark.parametrize("seed", range(9))
def test_calibrated_rig_gets_no_rotation_no_wrong_clock_correction_and_no_stop(seed):
    rng = np.random.default_rng(seed)
    stamp_delay_s = rng.uniform(-0.1, 0.1)
    messages = build_occluded_drive(
        twist=(ZERO_TWIST, FORWARD_TWIST, YAW_TWIST)[seed % 3],
        truck_speed_m_s=rng.uniform(3, 18) if seed < 6 else None,
        stamp_delay_s=stamp_delay_s,
        pattern="16 lines" if seed == 7 else "rings",
        gain=0.06 if seed == 8 else 1.0,
    )
    pipeline = make_pipeline(CAMERA_FROM_LIDAR, max_time_difference=0.1)
    frames = replay_messages(pipeline, messages, motion=seed not in (3, 4, 5))
    assert len(frames) == len(messages)
    for frame in frames:
        assert frame.scans[0].correction is None
        correction_s = (frame.scans[0].exposure_ns - frame.stamp_ns) / 1e9
        assert correction_s == 0 or correction_s == pytest.approx(-stamp_delay_s, abs=0.02)


def test_clock_offset_is_not_applied_with_external_matching():
    first, second = (make_pipeline(CAMERA_FROM_LIDAR) for _ in range(2))
    replay_messages(first, build_drive(0.24, 8))
    second.reset(external_matching=True)
    second.camera_pipelines[""].adopt_alignment(first.camera_pipelines[""].alignment.conclusions)
    twist, image, cloud = build_frame_messages(0, stamp_delay_s=0.24)
    second.add_motion(twist)
    second.add_image(image)
    second.add_cloud(cloud)
    second.add_match(image, [cloud])
    (frame,) = second.pop_ready_frames(final=True)
    assert frame.scans[0].exposure_ns == frame.stamp_ns
    assert "sync is not nearest" in get_fault(second, "clock_misaligned").cause
