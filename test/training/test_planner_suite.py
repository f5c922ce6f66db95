"""Tests the planner metrics on a synthetic street, with completion functions that have known errors."""

import json

import cv2
import numpy as np
import pytest

from depth_completion_ros.cli.main import main
from depth_completion_ros.completer import Result
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.projection import project_frame, project_returns
from depth_completion_ros.training.datasets import DepthSample
from depth_completion_ros.training.datasets.kitti_lines import CALIBRATIONS
from depth_completion_ros.training.evaluation import planner
from depth_completion_ros.training.evaluation.obstacles import GroundModel, count_false_positive_cells
from depth_completion_ros.training.evaluation.scanned_frame import ScannedFrame

CAMERA = Camera(240, 120, 300, 300, 119.5, 29.5)
CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]])
POST_REGION = np.s_[26:80, 110:130]


@pytest.fixture(scope="module")
def street():
    """A road 1.7 m below the sensors, a wall at 40 m, and a post at 10 m. Its labels are its true depth."""
    ray_slope = np.maximum(np.arange(CAMERA.height) - CAMERA.cy, 1e-3) / CAMERA.fy
    true_m = np.repeat(np.minimum(1.7 / ray_slope, 40)[:, None], CAMERA.width, axis=1).astype(np.float32)
    true_m[POST_REGION] = 10
    sparse = np.zeros_like(true_m)
    sparse[::2] = true_m[::2]
    return ScannedFrame(np.zeros((*true_m.shape, 3), np.uint8), CAMERA, CAMERA_FROM_LIDAR, sparse, true_m)


def make_complete_fn(publish):
    """Return a completion function whose depth is `publish(visible depth map)`."""

    def complete(frame):
        returns, visible = project_returns(frame)
        depth = publish(visible.to_depth_map())
        return Result(depth, np.nan_to_num(depth, nan=40), np.isfinite(depth), frame.image, returns, visible)

    return complete


def publish_returns(visible):
    return np.where(visible > 0, visible, np.nan)


def make_post_complete_fn(street, depth_m):
    depth = street.labels.copy()
    depth[POST_REGION] = depth_m
    return make_complete_fn(lambda visible: depth)


def reduce_terms(terms, case="16 lines"):
    return {
        term.metric: term.numerator / term.denominator
        for term in terms
        if term.case == case and term.denominator
    }


def get_outliers_by_scale(outliers):
    """Map each output scale to the (model, classical) outlier percentages."""
    return {
        scale: [outliers[f"output_scale {scale:g}, {name}"] for name in ("model", "classical")]
        for scale in planner.OUTPUT_SCALES
    }


def fit_ground(street):
    return GroundModel(street.unproject_to_lidar(street.sparse))


def test_costmap_metrics_are_perfect_for_true_depth(street):
    terms = planner.measure_costmap(make_post_complete_fn(street, 10), street, fit_ground(street))
    assert reduce_terms(terms) == {
        planner.FALSE_POSITIVE_CELLS: 0,
        planner.STRICT_FALSE_POSITIVE_CELLS: 0,
        planner.ENVELOPE_COVERAGE: 100,
        planner.MISSED_RETURNS: 0,
        planner.THIN_OBJECT_RECALL: 100,
        planner.LABEL_COVERAGE: 100,
    }


@pytest.mark.parametrize(("post_m", "has_false_positives"), [(np.nan, False), (12, True)])
def test_masked_or_displaced_post_counts_as_missed(street, post_m, has_false_positives):
    metrics = reduce_terms(
        planner.measure_costmap(make_post_complete_fn(street, post_m), street, fit_ground(street))
    )
    assert (metrics[planner.MISSED_RETURNS], metrics[planner.THIN_OBJECT_RECALL]) == (100, 0)
    assert (metrics[planner.FALSE_POSITIVE_CELLS] > 0) == has_false_positives
    assert metrics[planner.LABEL_COVERAGE] == pytest.approx(
        100 if has_false_positives else 100 * (1 - 54 * 20 / (240 * 120))
    )


def test_false_positive_cells_exclude_points_near_scan_obstacles(street):
    obstacles = np.array([[10.3, 0, -1], [15.05, 2.05, -1], [15.15, 2.15, 0], [15.3, 2.1, -1]])
    assert (
        count_false_positive_cells(obstacles, street.unproject_to_lidar(street.sparse), fit_ground(street))
        == 2
    )


def test_ground_model_follows_slope_and_curb():
    x, y = (grid.ravel() for grid in np.mgrid[3:24:0.25, -6:10:0.25])
    road = np.column_stack([x, y, 0.02 * x - 1.7 + 0.25 * (y > 5)])
    probes = np.array([[20, 0, -1.3 + 1], [10, 8, -1.25]])
    np.testing.assert_allclose(GroundModel(road).compute_height_m(probes), [1, 0], atol=0.02)
    with pytest.raises(InputError, match="no ground"):
        GroundModel(road + np.array([0, 0, 5]))


@pytest.mark.parametrize(("post_m", "expected_percent"), [(40, 100), (10, 0), (np.nan, 0)])
def test_post_without_returns_is_missed_only_if_published_as_background(street, post_m, expected_percent):
    terms = planner.measure_object_dropout(make_post_complete_fn(street, post_m), street, fit_ground(street))
    assert reduce_terms(terms) == {planner.DROPOUT_MISSES: expected_percent}


def test_object_dropout_removes_returns_on_post(street):
    inputs = []
    spy = make_complete_fn(lambda visible: inputs.append(visible) or publish_returns(visible))
    assert len(list(planner.measure_object_dropout(spy, street, fit_ground(street)))) == 2
    assert all(visible.any() and not visible[26:68, 110:130].any() for visible in inputs)


def test_dust_metric_counts_pixels_per_echo(street):
    def publish_dilated(visible):
        nearest = cv2.erode(np.where(visible > 0, visible, np.float32(40)), np.ones((3, 3), np.uint8))
        return np.where(nearest < 3, nearest, np.nan)

    undilated_count, dilated_count = (
        reduce_terms(planner.measure_dust(make_complete_fn(publish), street, np.random.default_rng(0)))[
            planner.DUST_PIXELS
        ]
        for publish in (publish_returns, publish_dilated)
    )
    assert undilated_count == 1 and 8 < dilated_count <= 9


def test_rolled_camera_projects_same_returns(street):
    scan = street.get_scan(16)
    rolled = street
    unrolled_m = project_frame(street.make_frame(scan))[0]
    for quarter_turns in (1, 2, 3):
        rolled = rolled.roll_camera()
        np.testing.assert_allclose(
            project_frame(rolled.make_frame(scan))[0], np.rot90(unrolled_m, quarter_turns), rtol=1e-6
        )


def test_outlier_metric_rises_only_in_cases_where_method_fails(street):
    def publish_with_errors(visible):
        is_portrait = visible.shape[0] > visible.shape[1]
        is_quarter_scale = len(visible) == 30
        return publish_returns(visible) * (2 if is_portrait or is_quarter_scale else 1)

    metrics = planner.evaluate_planner(
        make_complete_fn(publish_with_errors), make_complete_fn(publish_returns), [street]
    )
    outliers = metrics[planner.OUTLIERS]
    excess = {
        scale: model - classical for scale, (model, classical) in get_outliers_by_scale(outliers).items()
    }
    assert [scale for scale in excess if excess[scale] > 3] == [0.25]
    by_roll = {deg: outliers[f"16 lines, camera rolled by {deg} degrees"] for deg in (0, 90, 180, 270)}
    assert [deg for deg in by_roll if by_roll[deg] > 1.5 * by_roll[0] + 0.2] == [90, 270]


def test_kitti_crop_unprojects_to_same_points_as_whole_frame():
    sparse = np.zeros(CALIBRATIONS["2011_09_26"].size, np.float32)
    sparse[300, 700] = 10
    full_frame = DepthSample(
        "2011_09_26_drive_0005_sync_5_image_02", np.zeros((375, 1242, 3), np.uint8), sparse, sparse
    )
    scans = [
        ScannedFrame.from_kitti_sample(sample).get_scan(64)
        for sample in (full_frame, full_frame.crop(23, 13, 352, 1216))
    ]
    np.testing.assert_allclose(*scans)
    # The expected point is computed from the calibration files of that date.
    np.testing.assert_allclose(scans[0], [[10.288, -1.176, -1.742]], atol=0.005)


def test_planner_suite_runs_on_real_frames(shared_data, capsys):
    options = ["--suite", "planner", "--model", "classical", "--device", "cpu", "--frames", "1", "--json"]
    with pytest.raises(SystemExit) as exit_info:
        main(["evaluate", str(shared_data), *options])
    assert exit_info.value.code == 0
    metrics = json.loads(capsys.readouterr().out)["planner"]["figures"]
    outliers = metrics.pop(planner.OUTLIERS)
    assert [list(cases) for cases in metrics.values()] == [["64 lines", "16 lines"]] * 9
    assert len(outliers) == 14
    assert [model - classical for model, classical in get_outliers_by_scale(outliers).values()] == [0] * 5
