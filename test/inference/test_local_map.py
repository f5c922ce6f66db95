"""The local map, through `DepthCompleter`: what it adds outside the scan, and what it must never publish."""

from dataclasses import replace

import numpy as np
import pytest
from colored_boxes import CAMERA, GROUND_COLOR, SKY_COLOR, Box, render_view

from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Lens
from depth_completion_ros.geometry.frame import EGO_MASK_RADIUS_M, EGO_MASK_VOXEL_M
from depth_completion_ros.inference.local_map import surfel_map
from depth_completion_ros.inference.postprocessing.thresholds import MAP_CONFIDENCE, STRICT_CONFIDENCE

FAR_WALL = Box((70, -80, 0), (71, 80, 9), (90, 120, 80))
SIGN = Box((36, -5, 2.6), (36.2, -1, 3.6), (30, 60, 200))


@pytest.fixture
def completer():
    return DepthCompleter("classical", "cpu")


@pytest.fixture
def network_completer():
    """For tests of coverage: `classical` is certain of only a part of the ground between the rings."""
    return DepthCompleter("default", "cpu")


@pytest.fixture(scope="module")
def approach():
    """Five views of an empty road, which together scan all the ground below the last one's scan."""
    return [render_view(0.2 * index, [FAR_WALL]) for index in range(5)]


def complete_views(completer, views):
    return [completer.complete_frame(view.frame) for view in views][-1]


def get_map_mask(result):
    return result.confidence == np.float32(MAP_CONFIDENCE)


def get_error(result, view):
    """Return the relative error of the map's pixels, which is 1 on the sky, and NaN for other pixels."""
    return np.where(get_map_mask(result), np.abs(result.depth / view.depth_m - 1), np.nan)


def assert_near_ground_is_mapped(result, view, min_coverage=0.85):
    is_near_ground = (view.elevation_deg < -13) & (view.elevation_deg > -24) & (view.box_index < 0)
    error = get_error(result, view)[is_near_ground]
    assert np.isfinite(error).mean() > min_coverage
    assert np.nanquantile(error, 0.99) < 0.08


@pytest.mark.parametrize("roll_deg", [0, 25, 90, 180])
def test_ground_below_scan_is_mapped_at_any_roll(network_completer, roll_deg):
    views = [render_view(0.2 * index, [FAR_WALL], roll_deg=roll_deg) for index in range(6)]
    assert_near_ground_is_mapped(complete_views(network_completer, views), views[-1])


def test_ground_is_mapped_when_frames_are_dropped_and_exposure_changes(network_completer):
    views = [render_view(time_s, [FAR_WALL], gain=gain) for time_s, gain in ((0, 1), (0.7, 0.8), (0.9, 0.7))]
    # The first frame alone measured this ground, and some of its surfels are magnified too much to use.
    assert_near_ground_is_mapped(complete_views(network_completer, views), views[-1], min_coverage=0.7)


def test_sign_above_scan_is_mapped(completer):
    views = [render_view(0.25 * index, [SIGN, FAR_WALL]) for index in range(15)]
    error = get_error(complete_views(completer, views), views[-1])
    is_sign = views[-1].box_index == 0
    assert views[-1].elevation_deg[is_sign].min() > 5
    assert (error[is_sign] < 0.05).mean() > 0.6
    assert (error > 0.15).sum() < 0.1 * is_sign.sum()


def test_map_changes_no_published_pixel_and_none_inside_scan(completer, approach):
    result = complete_views(completer, approach)
    plain = completer.complete_frame(replace(approach[-1].frame, odom_from_camera=None))
    is_map = get_map_mask(result)
    assert is_map.any() and not get_map_mask(plain).any()
    assert np.isnan(plain.depth[is_map]).all()
    assert not is_map[np.abs(approach[-1].elevation_deg + 3) < 6].any()
    for name in ("depth", "dense", "confidence"):
        np.testing.assert_array_equal(getattr(result, name)[~is_map], getattr(plain, name)[~is_map])
    np.testing.assert_array_equal(result.dense[is_map], result.depth[is_map])


def test_strict_min_confidence_masks_map_pixels(completer, approach):
    completer.min_confidence = STRICT_CONFIDENCE
    result = complete_views(completer, approach)
    assert get_map_mask(result).any() and np.isnan(result.depth[get_map_mask(result)]).all()


def test_pixels_outside_captured_image_stay_masked(completer, approach):
    camera = replace(CAMERA, lens=Lens(CAMERA.width, CAMERA.height, CAMERA.intrinsics), cy=CAMERA.cy - 20)
    for view in approach:
        result = completer.complete_frame(replace(view.frame, camera=camera))
    assert get_map_mask(result).any() and np.isnan(result.depth[~camera.get_valid_mask()]).all()


def test_rear_camera_uses_scans_of_front_camera(network_completer):
    walls = [FAR_WALL, Box((-61, -80, 0), (-60, 80, 9), (150, 90, 80))]
    for index in range(10):
        network_completer.complete_frame(render_view(0.25 * index, walls).frame)
        rear = render_view(0.25 * index - 0.03, walls, yaw_deg=180, gain=1.25, name="rear")
        result = network_completer.complete_frame(rear.frame)
    # Some of the ground at the sides left the front camera's view between its frames.
    assert_near_ground_is_mapped(result, rear, min_coverage=0.75)


@pytest.mark.parametrize(
    ("height_m", "color"),
    [(1.7, GROUND_COLOR), (0.6, (170, 40, 40)), (0.6, tuple(value + 18 for value in GROUND_COLOR))],
    ids=["adult_in_ground_color", "child_in_red", "child_near_ground_color"],
)
def test_person_who_steps_below_scan_gets_no_ground_depth(completer, approach, height_m, color):
    complete_views(completer, approach)
    view = render_view(0.9, [Box((11, 0.5, 0), (11.3, 0.9, height_m), color), FAR_WALL])
    error = get_error(completer.complete_frame(view.frame), view)
    is_person = (view.box_index == 0) & (view.elevation_deg < -11)
    assert is_person.sum() > 200 and (error[is_person] > 0.1).mean() < 0.02
    assert np.isfinite(error[view.elevation_deg < -13]).mean() > 0.5


def test_object_without_returns_at_lowest_beam_gets_no_ground_depth(completer, approach):
    complete_views(completer, approach)
    view = render_view(0.9, [Box((11, -0.8, 0), (12, 0.8, 1.4), GROUND_COLOR), FAR_WALL])
    scan = view.frame.scans[0]
    scan = replace(scan, points=scan.points[np.linalg.norm(scan.points, axis=1) > 6])
    result = completer.complete_frame(replace(view.frame, scans=(scan,)))
    assert get_map_mask(result).any() and not get_map_mask(result)[view.box_index == 0].any()


@pytest.mark.parametrize(("start_m", "speed_m_s"), [(4, 14), (12, 9), (32, -9)])
def test_truck_in_sky_color_leaves_no_depth_above_scan(network_completer, start_m, speed_m_s):
    truck = Box((start_m, 2, 0.4), (start_m + 9, 4.5, 3.9), SKY_COLOR, (speed_m_s, 0, 0))
    truck_count = stale_count = 0
    for index in range(14):
        view = render_view(0.15 * index, [truck])
        is_above = view.elevation_deg > 4
        stale_count += (get_error(network_completer.complete_frame(view.frame), view)[is_above] > 0.15).sum()
        truck_count += (view.box_index[is_above] == 0).sum()
    assert stale_count < 0.02 * truck_count


@pytest.mark.parametrize("has_ego_mask", [False, True])
def test_points_in_ego_mask_never_enter_map(completer, has_ego_mask):
    # The box is static, so that only the mask can keep it out of the map.
    box = Box((2.5, -0.5, 0), (2.7, 0.5, 1.35), (200, 50, 50))
    first, second = (render_view(time_s, [box, FAR_WALL]) for time_s in (0, 0.125))
    scan = first.frame.scans[0]
    ego_mask = np.zeros((round(2 * EGO_MASK_RADIUS_M / EGO_MASK_VOXEL_M),) * 3, bool)
    near_points = scan.points[np.linalg.norm(scan.points, axis=1) < 3]
    ego_mask[tuple(((near_points.T + EGO_MASK_RADIUS_M) / EGO_MASK_VOXEL_M).astype(int))] = has_ego_mask
    completer.complete_frame(replace(first.frame, scans=(replace(scan, ego_mask=ego_mask),)))
    is_map = get_map_mask(completer.complete_frame(second.frame))
    assert is_map[second.box_index == 0].any() != has_ego_mask


def test_map_expires_and_stays_small_at_standstill(completer, approach):
    initial_count = get_map_mask(complete_views(completer, approach)).sum()
    frame, sizes = approach[-1].frame, []
    for second in range(1, 26):
        result = completer.complete_frame(replace(frame, stamp_ns=frame.stamp_ns + second * 10**9))
        sizes.append(len(completer._local_map))
        if second == 8:
            assert get_map_mask(result).sum() > 0.95 * initial_count > 5000
    assert not get_map_mask(result)[approach[-1].elevation_deg < -13].any()
    assert sizes[-1] == sizes[-10]


def test_map_drops_oldest_surfels_at_its_capacity(completer, approach, monkeypatch):
    complete_views(completer, approach[:1])
    capacity = len(completer._local_map) + 900
    completer.reset()
    monkeypatch.setattr(surfel_map, "MAX_SURFELS", capacity)
    result = complete_views(completer, approach)
    assert len(completer._local_map) == capacity
    assert np.nanmax(get_error(result, approach[-1])[approach[-1].elevation_deg < -10]) < 0.1


def shift_pose(frame, *twist):
    return replace(frame, odom_from_camera=frame.odom_from_camera @ rigid.exp(np.array(twist, float)))


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: replace(frame, pose_epoch=3),
        lambda frame: replace(frame, stamp_ns=frame.stamp_ns - 300_000_000),
        lambda frame: replace(frame, stamp_ns=frame.stamp_ns + 3 * 10**9),
        lambda frame: replace(frame, camera=replace(CAMERA, fx=151.0)),
        lambda frame: shift_pose(frame, 0, 0, 16, 0, 0, 0),
        lambda frame: shift_pose(frame, 0, 0.5, 0, 0, 0, 0),
    ],
    ids=["epoch", "backward_time", "forward_time", "camera", "pose_jump", "pose_that_scan_contradicts"],
)
def test_discontinuity_resets_map(completer, approach, change):
    assert get_map_mask(complete_views(completer, approach[:4])).any()
    assert not get_map_mask(completer.complete_frame(change(approach[4].frame))).any()


def test_reset_clears_map(completer, approach):
    complete_views(completer, approach[:4])
    completer.reset()
    assert not get_map_mask(completer.complete_frame(approach[4].frame)).any()


@pytest.mark.parametrize("point_count", [1, 3, 40])
def test_scan_of_few_returns_gets_no_map_depth(completer, approach, point_count):
    complete_views(completer, approach[:4])
    frame = approach[4].frame
    scan = replace(frame.scans[0], points=frame.scans[0].points[2100 : 2100 + point_count])
    error = get_error(completer.complete_frame(replace(frame, scans=(scan,))), approach[4])
    assert not (error > 0.15).any()


@pytest.mark.parametrize("pose", [np.eye(3), np.full((4, 4), np.nan)])
def test_invalid_pose_raises_input_error(completer, approach, pose):
    with pytest.raises(InputError, match="odom_from_camera"):
        completer.complete_frame(replace(approach[0].frame, odom_from_camera=pose))
