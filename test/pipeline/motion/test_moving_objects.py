"""Objects that travel with the vehicle are deskewed by their relative motion, and all others as static."""

from functools import partial

import numpy as np
import pytest
from highway import Highway, get_rosette_beams, get_spinning_beams, make_box
from sensor_rig import CAMERA_FROM_LIDAR, make_pipeline, replay_events

from depth_completion_ros.geometry.frame import Scan
from depth_completion_ros.geometry.moving_objects import compensate_moving_objects, find_moving_objects

make_car = partial(make_box, length=4.4, width=1.8, height=1.5, clearance=0.25)
BEAMS = {
    "32 lines": lambda start_s: get_spinning_beams(),
    "16 lines": lambda start_s: get_spinning_beams(16),
    "rosette": get_rosette_beams,
}


def compute_frame_errors_m(highway, exposure_delay_s=0.0, live=False, **options):
    pipeline = make_pipeline(
        live, check_alignment=False, max_time_difference=0.09, **options.pop("settings", {})
    )
    frames = replay_events(pipeline, highway.make_events(exposure_delay_s, 2, **options))
    assert len(frames) == 2
    return [highway.compute_errors_m(frame) for frame in frames]


def assert_only_first_box_is_dynamic(errors_m, box_indices, max_error_m=0.06):
    """The ground is exempt: next to a vehicle, some of its points may shift within their plane."""
    assert np.count_nonzero(box_indices == 0) > 20
    assert np.abs(errors_m[box_indices == 0]).max() < max_error_m
    assert np.abs(errors_m[box_indices > 1]).max() < 0.005
    assert np.mean(np.abs(errors_m[box_indices == 1]) > 0.005) < 0.06


@pytest.mark.parametrize("beams", BEAMS)
@pytest.mark.parametrize(("x_m", "y_m", "speed_m_s"), [(5, 0, 26), (14, 0.4, 33), (17, -3.5, 22), (9, 0, 7)])
def test_lead_vehicle_keeps_measured_distance(beams, x_m, y_m, speed_m_s):
    highway = Highway(speed_m_s, [make_car(x_m, y_m, speed_m_s=speed_m_s)], BEAMS[beams])
    errors_m, _, box_indices = compute_frame_errors_m(highway, live=True)[1]
    assert_only_first_box_is_dynamic(errors_m, box_indices)


@pytest.mark.parametrize(("x_m", "exposure_delay_s"), [(11, 0.0), (11, 0.04), (-16, 0.04), (-16, -0.04)])
def test_vehicle_ahead_or_behind_is_compensated_from_first_frame_of_recording(x_m, exposure_delay_s):
    highway = Highway(24, [make_car(x_m, 0, speed_m_s=24)])
    for errors_m, _, box_indices in compute_frame_errors_m(highway, exposure_delay_s):
        assert_only_first_box_is_dynamic(errors_m, box_indices)


def test_slower_lead_vehicle_is_never_farther_than_measured():
    _, shifts_m, box_indices = compute_frame_errors_m(Highway(27, [make_car(13, 0, speed_m_s=21)]))[1]
    np.testing.assert_allclose(shifts_m[box_indices == 0], 0, atol=1e-4)


@pytest.mark.parametrize("lead_speed_m_s", [10, 33])
def test_much_slower_or_faster_vehicle_is_at_true_position(lead_speed_m_s):
    highway = Highway(26, [make_car(13, 0, speed_m_s=lead_speed_m_s)])
    errors_m, _, box_indices = compute_frame_errors_m(highway)[1]
    assert_only_first_box_is_dynamic(errors_m, box_indices)


def test_lead_vehicle_in_deskewed_cloud_returns_to_measured_distance():
    highway, settings = Highway(25, [make_car(12, 0, speed_m_s=25)]), {"deskewed_to": "start"}
    errors_m, _, box_indices = compute_frame_errors_m(highway, deskewed_to_s=0.0, settings=settings)[1]
    assert_only_first_box_is_dynamic(errors_m, box_indices)


@pytest.mark.parametrize("beams", BEAMS)
@pytest.mark.parametrize(
    "boxes",
    [
        [make_car(13, 0), make_car(8, 3.5), make_car(22, -3.5)],
        [make_box(2.5 * index + 0.4, -3, 0.1, 0.1, 2.5) for index in range(-3, 10)],
        [make_box(2.5 * index, 4, 0.3, 0.6, 1.5) for index in range(-3, 10)],
    ],
    ids=["standing vehicles", "thin posts, one sweep apart", "wide posts, one sweep apart"],
)
def test_static_scene_is_deskewed_as_static(beams, boxes):
    for errors_m, _, _ in compute_frame_errors_m(Highway(25, boxes, BEAMS[beams])):
        assert np.abs(errors_m).max() < 0.005


@pytest.mark.parametrize(
    "rotation", [np.diag([1.0, -1, -1]), np.diag([-1.0, -1, 1]), CAMERA_FROM_LIDAR[:3, :3]], ids=str
)
def test_lead_vehicle_is_found_in_any_lidar_axes(rotation):
    highway, twist = Highway(20, [make_car(8, 0, speed_m_s=20)]), np.r_[20 * rotation[:, 0], 0, 0, 0]
    scans = []
    for start_s in (-0.1, 0.0):
        points, offsets_s, box_indices = highway.simulate_scan(start_s + 0.1)
        points = np.vstack([points @ rotation.T, [[np.nan] * 3, [0, 0, 0], [np.inf, 1, 1e30]]])
        scans.append(Scan(points, np.eye(4), np.r_[offsets_s + start_s, 0, 0, 0], twist))
    objects = find_moving_objects(scans[1], scans[0])
    scan = compensate_moving_objects(scans[1], objects, None, is_inverted=rotation[2, 2] < -0.5)
    np.testing.assert_allclose(scan.time_s[:-3][box_indices == 0], 0, atol=0.002)
