"""Well-formed but implausible input is rejected, and similar valid input is accepted."""

import numpy as np
import pytest
from moving_street import CAMERA_FROM_LIDAR as STREET_EXTRINSICS
from moving_street import TWIST, MovingStreet
from sensor_rig import (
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

from depth_completion_ros.geometry import rigid
from depth_completion_ros.messages import builders

STREET = MovingStreet(0, width=64)
STEPS = range(8)


def make_beam_directions(elevation_deg=(-20, 10), azimuth_deg=(-180, 180), size=(16, 360)):
    elevation, azimuth = np.radians(
        np.meshgrid(np.linspace(*elevation_deg, size[0]), np.linspace(*azimuth_deg, size[1]))
    )
    return np.stack(
        [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)], -1
    ).reshape(-1, 3)


def scan_box_interior(low, high, beams=None):
    """Return noiseless (N, 3) returns from inside the box `low` to `high`, up to a range of 1 km."""
    beams = make_beam_directions() if beams is None else beams
    with np.errstate(divide="ignore"):
        range_m = np.maximum(np.divide(low, beams), np.divide(high, beams)).min(axis=1)
    return beams[range_m < 1000] * range_m[range_m < 1000, None]


YARD = scan_box_interior((-20, -14, -2), (25, 12, 9))
IMAGES = [STREET.render(step / 10)[0] for step in STEPS]


def make_noisy_scan(step):
    return YARD + np.random.default_rng(step).normal(0, 0.01, YARD.shape)


def replay_drive(scans, images, get_twist=lambda t: TWIST, **settings):
    """Return the pipeline, and the indices of the steps that produce a frame."""
    pipeline = make_pipeline(**settings)
    pipeline.add_camera_info(builders.build_camera_info(0, "camera", **STREET.camera.to_camera_info_fields()))
    pipeline.add_tf(make_static_transforms(camera_from_lidar=STREET_EXTRINSICS), static=True)
    events = make_periodic_events(
        lambda t: builders.build_twist(to_stamp_ns(t), "lidar", get_twist(t)[:3], get_twist(t)[3:]),
        50,
        -0.2,
        1.5,
    )
    for step, (points, pixels) in enumerate(zip(scans, images, strict=True)):
        t, times = step / 10, np.linspace(0, 0.09 + step * 1e-4, len(points))
        events += [
            (t, builders.build_image(to_stamp_ns(t), "camera", pixels)),
            (t, make_cloud(t, points=points, time=times)),
        ]
    return pipeline, [
        round((frame.stamp_ns - to_stamp_ns(0)) / 1e8) for frame in replay_events(pipeline, events)
    ]


@pytest.mark.parametrize("settings", [{}, {"deskew": False}, {"live": True}])
@pytest.mark.parametrize("frozen_sensor", ["lidar", "camera"])
@pytest.mark.parametrize(
    ("order", "expected_steps"),
    [((0, 1, 1, 1, 1, 5, 6, 7), [0, 1, 5, 6, 7]), ((0, 1, 2, 0, 1, 2, 0, 7), [0, 1, 2, 7])],
    ids=["one repeated message", "ring buffer"],
)
def test_frozen_sensor_blocks_frames_until_data_changes(order, expected_steps, frozen_sensor, settings):
    scans = [make_noisy_scan(step) for step in (order if frozen_sensor == "lidar" else STEPS)]
    images = [IMAGES[step] for step in (order if frozen_sensor == "camera" else STEPS)]
    pipeline, steps = replay_drive(scans, images, **settings)
    assert steps == expected_steps and get_recorder(pipeline).drops == {
        f"frozen_{frozen_sensor}": 8 - len(expected_steps)
    }
    assert "frozen" in get_recorder(pipeline).past_faults[0].cause and not get_blocking_faults(pipeline)


@pytest.mark.parametrize("twist", [TWIST, np.array([0, 0, 0, 0, 0, 0.5])], ids=["driving", "turning"])
def test_frozen_state_persists_after_vehicle_stops(twist):
    pipeline, steps = replay_drive([YARD] * 8, [IMAGES[0]] * 8, lambda t: twist * (t < 0.3))
    assert steps == [0] and "while the vehicle moves" in get_blocking_faults(pipeline)["frozen_lidar"]


def test_valid_repeated_data_is_accepted():
    horizon = np.repeat(np.uint8([200, 90]), 16 * 64 * 3).reshape(32, 64, 3)
    forward_twist, drift_twist = np.array([10.0, 0, 0, 0, 0, 0]), np.array([0.02, 0, 0, 0, 0, 0.003])
    corridor = scan_box_interior((-1e4, -4, -2), (1e4, 5, 9))
    for scans, images, twist in (
        ([YARD] * 8, [IMAGES[0]] * 8, drift_twist),
        ([scan_box_interior((-1e4, -1e4, -2), (1e4,) * 3)] * 8, [horizon] * 8, TWIST),
        ([corridor] * 8, [0 * horizon] * 8, forward_twist),
        ([make_noisy_scan(step % 3) for step in STEPS], [IMAGES[step % 3] for step in STEPS], TWIST),
    ):
        assert replay_drive(scans, images, lambda t, twist=twist: twist)[1] == list(STEPS)


@pytest.mark.parametrize(("unit", "scale"), [("cm", 100), ("mm", 1000)])
@pytest.mark.parametrize(
    "points", [YARD, WALL, scan_box_interior((-2, -2, -0.6), (3, 2, 2))], ids=["yard", "wall", "room"]
)
def test_cloud_in_cm_or_mm_requires_cloud_unit(points, unit, scale):
    pipeline = make_pipeline()
    assert not process_pair(pipeline, points=make_cloud(0, points=points * scale))
    assert "centimeters or millimeters" in get_blocking_faults(pipeline)["cloud_unit"]
    (frame,) = process_pair(make_pipeline(cloud_unit=unit), points=make_cloud(0, points=points * scale))
    np.testing.assert_allclose(frame.decode().scans[0].points, points, atol=1e-5)
    assert process_pair(make_pipeline(cloud_unit="m"), points=make_cloud(0, points=points * 100))


@pytest.mark.parametrize(
    "points",
    [
        WALL * 40,
        scan_box_interior((-300, -200, -15), (450, 300, 900)),
        np.vstack([YARD[::3], make_beam_directions((0, 10)) * 5000]),
    ],
    ids=["airborne", "ship mast", "sky at maximum range"],
)
def test_distant_returns_are_accepted(points):
    assert process_pair(make_pipeline(), points=make_cloud(0, points=points))


def test_cloud_in_map_coordinates_is_accepted():
    pipeline = make_pipeline()
    map_from_lidar = rigid.from_pose([4e3, 5e3, 0, 0, 0, 0, 1])
    pipeline.add_tf(
        builders.build_transforms(0, [("lidar", "map", rigid.invert(map_from_lidar))]), static=True
    )
    assert process_pair(pipeline, points=make_cloud(0, "map", rigid.transform_points(map_from_lidar, YARD)))


def make_intrinsics(fx, fy=None, cx=31.5):
    return np.array([[fx, 0, cx], [0, fy or fx, 23.5], [0, 0, 1]])


@pytest.mark.parametrize(
    ("camera_info", "expected_text"),
    [
        (make_camera_info(k=make_intrinsics(64 * 180)), "field of view of 0.318"),
        (make_camera_info(k=make_intrinsics(64 * 47)), "field of view of 1.2"),
        (make_camera_info(k=make_intrinsics(2.8)), "field of view of 170"),
        (make_camera_info(k=make_intrinsics(50, 500)), "cannot be those of one lens"),
        (make_camera_info(k=make_intrinsics(50, cx=90)), "outside its image"),
        (
            make_camera_info(d=[0.1, 0, 0, 0, 0], p=np.c_[K * [[2], [2], [1]], np.zeros(3)]),
            "not of one camera",
        ),
        (make_camera_info(p=np.c_[K, [-50 * 120, 0, 0]]), "baseline of 120 m"),
    ],
)
def test_implausible_calibration_is_rejected(camera_info, expected_text):
    pipeline = make_pipeline()
    pipeline.add_camera_info(camera_info)
    assert not process_pair(pipeline) and expected_text in " ".join(get_blocking_faults(pipeline).values())


@pytest.mark.parametrize("fov_deg", [1, 5])
def test_narrow_field_of_view_with_returns_is_accepted(fov_deg):
    pipeline = make_pipeline()
    pipeline.add_camera_info(make_camera_info(k=make_intrinsics(64 / np.radians(fov_deg))))
    assert process_pair(
        pipeline, points=make_cloud(0, points=200 * make_beam_directions((-2, 2), (-2, 2), (80, 80)))
    )


def make_camera_pose(x, y, yaw_deg=0):
    body = rigid.exp(np.array([0, 0, 0, 0, 0, np.radians(yaw_deg)]))
    body[:3, 3] = x, y, 0
    return body @ rigid.from_pose([0, 0, 0, -0.5, 0.5, -0.5, 0.5])


@pytest.mark.parametrize(
    ("topic", "frame", "other_frame", "pose", "has_baseline"),
    [
        ("front/image", "front_optical", "side_optical", make_camera_pose(0, 0.4, 60), False),
        ("front/image", "front_optical", "rear_camera", make_camera_pose(-2, -0.4, 180), False),
        ("cam2/image", "cam2_optical", "cam1_optical", make_camera_pose(0, -0.4), False),
        ("right/image", "right_optical", "imu", np.eye(4), False),
        ("right/image", "left_optical", "right_optical", make_camera_pose(0, -0.4), True),
        ("infra2/image", "infra1_optical", "infra2_optical", make_camera_pose(0, -0.4), True),
        ("right/image", "stereo_optical", "imu", make_camera_pose(1, -0.4, 90), True),
    ],
)
def test_stereo_baseline_is_applied_once(topic, frame, other_frame, pose, has_baseline):
    pipeline = make_pipeline(image_topic=topic)
    pipeline.add_tf(
        builders.build_transforms(
            0, [("lidar", frame, make_camera_pose(0, 0)), ("lidar", other_frame, pose)]
        ),
        True,
    )
    pipeline.add_camera_info(make_camera_info(p=np.c_[K, [-50 * 0.4, 0, 0]]))
    (frame,) = process_pair(pipeline, image=make_image(0, frame))
    np.testing.assert_allclose(
        frame.scans[0].camera_from_lidar[:3, 3], [-0.4 * has_baseline, 0, 0], atol=1e-9
    )
