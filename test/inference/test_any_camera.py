"""Large, small and rotated cameras, on a street with known depth."""

from dataclasses import replace

import numpy as np
import pytest

from depth_completion_ros import DepthCompleter
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.geometry.returns import Returns
from depth_completion_ros.inference.postprocessing.thresholds import STRICT_CONFIDENCE
from depth_completion_ros.inference.preprocessing.roi import select_roi

CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]])
QUARTER_ROLL = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def completer():
    return DepthCompleter("default", "cpu")


def render_street(height, width):
    """Return the image and depth of a ground plane, a wall at 40 m, a box at 10 m and a thin pole at 8 m."""
    v, u = (np.mgrid[:height, :width] + 0.5) / [[[height]], [[width]]]
    depth_m = np.minimum(40, 2.5 / np.maximum(v - 0.4, 1e-3))
    gray = np.where(depth_m < 40, 90, 200)
    for left, right, top, object_m, intensity in ((0.2, 0.4, 0.45, 10, 30), (0.7, 0.708, 0, 8, 140)):
        mask = (u > left) & (u < right) & (v > top) & (depth_m > object_m)
        depth_m[mask], gray[mask] = object_m, intensity
    return gray.astype(np.uint8)[..., None].repeat(3, 2), depth_m.astype(np.float32)


def sample_rings(depth_m, row_step, column_step):
    sparse = np.zeros_like(depth_m)
    rings = np.s_[len(depth_m) // 3 :: row_step, ::column_step]
    sparse[rings] = depth_m[rings]
    return sparse


def make_frame(image, sparse, lidar_quarter_turns=0):
    """Return a frame without a frame_id, whose scan projects to `sparse`."""
    height, width = sparse.shape
    camera = Camera(width, height, 200, 200, width / 2, height / 2)
    v, u = np.nonzero(sparse)
    rays = np.column_stack([(u - camera.cx) / 200, (v - camera.cy) / 200, np.ones(len(u))])
    extrinsics = np.linalg.matrix_power(QUARTER_ROLL, lidar_quarter_turns) @ CAMERA_FROM_LIDAR
    return Frame(image, camera, (Scan(rays * sparse[v, u, None] @ extrinsics[:3, :3], extrinsics),))


def compute_outlier_fraction(depth_m, true_m):
    return np.mean(np.abs(depth_m / true_m - 1)[np.isfinite(depth_m)] > 0.1)


def test_large_image_is_downsampled_and_keeps_depth_edges_poles_and_returns(completer):
    image, true_m = render_street(1400, 2200)
    sparse = sample_rings(true_m, 16, 7)
    result = completer.complete(image, sparse)
    assert np.prod(completer.backend_selector.recent_sizes[-1]) < 550_000
    np.testing.assert_array_equal(result.depth[sparse > 0], sparse[sparse > 0])
    assert np.isfinite(result.depth[480:]).mean() > 0.9
    assert compute_outlier_fraction(result.depth, true_m) < 0.003
    assert np.mean(np.abs(result.depth[480:560, 1543:1555] - 8) < 0.2) > 0.9
    pole_region_m = result.depth[480:560, 1520:1580]
    assert not ((pole_region_m > 10) & (pole_region_m < 35)).any()
    assert np.isfinite(result.dense).all() and np.isnan(result.depth[:400]).all()


def test_working_scale_overrides_automatic_scale():
    image, true_m = render_street(192, 256)
    completer = DepthCompleter("classical", "cpu", working_scale=0.5)
    assert completer.complete(image, sample_rings(true_m, 6, 3)).depth.shape == (192, 256)
    assert completer.backend_selector.recent_sizes[-1] == (96, 128)
    completer.working_scale = 1.5
    with pytest.raises(ValueError, match="working_scale"):
        completer.complete(image, true_m)


def test_roi_scale_has_hysteresis_when_return_count_varies():
    returns = Returns.from_depth_map(sample_rings(np.ones((1500, 2000), np.float32), 8, 4))
    rng = np.random.default_rng(0)
    frames = [returns.select(rng.random(len(returns.rows)) < fraction) for fraction in (0.8, 0.55, 0.8, 0.55)]
    assert len({select_roi(frame, 0, False, None, None).size for frame in frames}) == 2
    rois = [None]
    for frame in frames:
        rois.append(select_roi(frame, 0, False, None, rois[-1]))
    assert len({roi.size for roi in rois[1:]}) == 1


def make_history_inputs(history):
    """Return two (image, sparse) inputs of one size. With hysteresis, the first changes the second's ROI."""
    image, true_m = render_street(*((900, 1300) if history == "scale" else (144, 144)))
    if history == "scale":
        return (image, sample_rings(true_m, 5, 5)), (image, sample_rings(true_m, 4, 4))
    # A frontal wall has no ground plane, so its orientation is ambiguous.
    wall_m = np.random.default_rng(0).uniform(11.7, 12.3, true_m.shape).astype(np.float32)
    rotated = np.rot90(image, history), np.rot90(sample_rings(true_m, 9, 2), history)
    return rotated, (image, sample_rings(wall_m, 9, 2))


@pytest.mark.parametrize("history", [1, 2, 3, "scale"])
def test_complete_is_independent_of_earlier_calls(history):
    earlier, current = make_history_inputs(history)
    completer = DepthCompleter("classical", "cpu")
    expected = completer.complete(*current)
    completer.reset()
    completer.complete(*earlier)
    actual = completer.complete(*current)
    np.testing.assert_array_equal(actual.dense, expected.dense)
    np.testing.assert_array_equal(actual.depth, expected.depth)


@pytest.mark.parametrize("history", [2, "scale"])
@pytest.mark.parametrize(
    ("earlier_id", "current_id", "is_same_camera"),
    [("", "", False), ("rear", "", False), ("", "front", False), ("rear", "front", False), ("a", "a", True)],
)
def test_complete_frame_has_history_only_for_the_same_frame_id(
    history, earlier_id, current_id, is_same_camera
):
    earlier, current = (make_frame(*inputs) for inputs in make_history_inputs(history))
    assert earlier.camera == current.camera
    completer = DepthCompleter("classical", "cpu")
    expected = completer.complete_frame(current).dense
    completer.reset()
    completer.complete_frame(replace(earlier, frame_id=earlier_id))
    actual = completer.complete_frame(replace(current, frame_id=current_id)).dense
    assert np.array_equal(actual, expected) != is_same_camera


@pytest.mark.parametrize("model", ["default", "synthetic", "indoor"])
@pytest.mark.parametrize("density", [0.3, 0.6, 0.9, 1])
def test_dense_input_gives_accurate_depth(model, density):
    image, true_m = render_street(96, 160)
    sparse = true_m * (np.random.default_rng(0).random(true_m.shape) < density)
    result = DepthCompleter(model, "cpu").complete(image, sparse)
    depth_m = result.depth
    assert (depth_m <= sparse)[sparse > 0].all() and (depth_m == sparse)[sparse > 0].mean() > 0.998
    strict_m = np.where(result.confidence >= STRICT_CONFIDENCE, depth_m, np.nan)
    assert np.isfinite(strict_m).mean() > 0.9 and compute_outlier_fraction(strict_m, true_m) < 0.01
    # The pixels along the depth edges of this small image are published too, and some take the wrong side.
    assert np.isfinite(depth_m).mean() > 0.99 and compute_outlier_fraction(depth_m, true_m) < 0.015


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotated_map_gives_rotated_depth(completer, turns):
    image, true_m = render_street(192, 256)
    sparse = sample_rings(true_m, 12, 2)
    expected = completer.complete(image, sparse)
    rotated = completer.complete(np.rot90(image, turns), np.rot90(sparse, turns))
    assert np.abs(np.rot90(rotated.dense, -turns) / expected.dense - 1)[64:].mean() < 2e-3


@pytest.mark.parametrize("turns", [0, 1, 2, 3])
@pytest.mark.parametrize("is_lidar_inverted", [False, True])
def test_rotated_camera_gives_rotated_depth_for_upright_and_inverted_lidar(
    completer, turns, is_lidar_inverted
):
    image, true_m = render_street(192, 256)
    sparse = sample_rings(true_m, 12, 2)
    frame = make_frame(np.rot90(image, turns), np.rot90(sparse, turns), turns + 2 * is_lidar_inverted)
    rotated, expected = completer.complete_frame(frame), completer.complete(image, sparse)
    assert np.abs(np.rot90(rotated.dense, -turns) / expected.dense - 1)[64:].mean() < 2e-3


def test_isolated_returns_remain_single_pixels(completer):
    image, true_m = render_street(192, 256)
    sparse = sample_rings(true_m, 6, 2)
    rng = np.random.default_rng(0)
    sparse[rng.integers(0, 192, 40), rng.integers(0, 256, 40)] = rng.uniform(1, 3, 40)
    depth_m = completer.complete(image, sparse).depth
    np.testing.assert_array_equal(depth_m < 3.5, (sparse > 0) & (sparse < 3.5))


def test_pole_with_one_return_per_ring_is_not_filtered_as_noise(completer):
    image, true_m = render_street(192, 256)
    sparse = sample_rings(true_m, 12, 3)
    assert np.count_nonzero(sparse[64] == 8) == 1
    assert np.mean(np.abs(completer.complete(image, sparse).dense[64:100, 180] - 8) < 1) > 0.5


def test_post_without_returns_is_not_published_as_background(completer):
    image, true_m = render_street(192, 256)
    sparse = sample_rings(true_m, 5, 2)
    image[70:130, 130:146], sparse[70:130, 130:146] = 0, 0
    assert np.mean(completer.complete(image, sparse).depth[70:130, 130:146] > 9) < 0.05
