import numpy as np
import pytest

from depth_completion_ros.training.datasets import open_dataset
from depth_completion_ros.training.evaluation import baselines
from depth_completion_ros.training.evaluation.metrics import (
    average_metrics,
    compute_confidence_metrics,
    compute_mask_metrics,
    compute_metrics,
    compute_region_masks,
)
from depth_completion_ros.training.evaluation.rigs import find_occluded_targets


def test_kitti_metrics_match_hand_computed_values():
    metrics = compute_metrics("kitti", np.array([[5.0, 16.0, 99.0]]), np.array([[2.0, 20.0, 0.0]]))
    # Errors are +3 m and -4 m; inverse errors are -300 and +12.5 per km.
    expected = {"rmse_mm": 3535.534, "mae_mm": 3500, "irmse_per_km": 212.316, "imae_per_km": 156.25}
    assert metrics == pytest.approx(expected, rel=1e-5)


def test_nyu_metrics_match_hand_computed_values():
    metrics = compute_metrics(
        "nyu", np.array([2.0, 2.5, 1.25, 4.0, 7.0]), np.array([2.0, 2.0, 2.0, 2.0, 0.0])
    )
    # Factors are 1, 1.25 (which is not below 1.25), 1.6 and 2.
    expected = {"rmse_m": 1.096871, "rel": 0.40625}
    expected |= {"delta1_percent": 25, "delta2_percent": 50, "delta3_percent": 75}
    assert metrics == pytest.approx(expected, rel=1e-5)


def test_average_weights_frames_equally_and_skips_unlabeled_frame():
    frames = [(np.full(1, 2.0), np.ones(1)), (np.full(99, 4.0), np.ones(99)), (np.ones(5), np.zeros(5))]
    assert average_metrics(compute_metrics("kitti", *frame) for frame in frames)["rmse_mm"] == 2000


def test_inverse_interpolation_is_exact_on_plane():
    rows, columns = np.indices((21, 31))
    plane = (1 / (0.05 + 0.004 * rows + 0.001 * columns)).astype(np.float32)
    sparse = plane * ((rows % 5 == 0) & (columns % 5 == 0))
    np.testing.assert_allclose(
        baselines.interpolate_linear(sparse, plane > 0, inverse=True), plane, rtol=1e-5
    )


def test_interpolation_of_collinear_returns_uses_nearest_return():
    sparse = np.zeros((5, 4), np.float32)
    sparse[2] = [1, 2, 3, 4]
    np.testing.assert_array_equal(
        baselines.interpolate_linear(sparse, np.ones((5, 4), bool)), np.tile(sparse[2], (5, 1))
    )


def test_ip_basic_extrapolates_upward_and_leaves_large_holes():
    sparse = np.zeros((120, 40), np.float32)
    sparse[40, ::3] = 7
    depth = baselines.run_ip_basic(sparse)
    np.testing.assert_allclose(depth[:50], 7, rtol=1e-5)
    assert not depth[70:].any()


def test_depth_edge_mask_covers_labels_at_discontinuity():
    target = np.full((9, 20), 10, np.float32)
    target[:, 10:] = 20
    target[:, 2] = 0
    assert np.flatnonzero(compute_region_masks("kitti", target)["depth edges"][4]).tolist() == [8, 9, 10, 11]


def test_confidence_metrics_drop_least_confident_pixels():
    target = np.full((10, 10), 10, np.float32)
    target[0, :5] = 11
    metrics = compute_confidence_metrics(np.full_like(target, 10), (target == 10).astype(np.float32), target)
    assert metrics["rmse_mm_by_confidence"] == 0
    assert metrics["rmse_mm_by_depth_range"] == pytest.approx(1000 * (5 / 95) ** 0.5)


def test_mask_metrics_count_labels_and_sky():
    sparse, target, depth = (np.zeros((40, 10), np.float32) for _ in range(3))
    sparse[26], target[30:] = 5, 5
    depth[:8] = depth[39] = np.nan
    assert compute_mask_metrics(depth, sparse, target) == {
        "labels_kept_percent": 90,
        "sky_masked_percent": 80,
    }


def test_targets_are_occluded_only_between_nearer_returns():
    ground = np.zeros((60, 9), np.float32)
    ground[::10, 4] = [80, 40, 20, 10, 5, 2.5]
    assert not find_occluded_targets(ground, ground, focal_px=700).any()
    ground[15, 4] = 70
    assert np.argwhere(find_occluded_targets(ground, ground, focal_px=700)).tolist() == [[15, 4]]


def test_linear_interpolation_matches_published_nyu_metrics(shared_data):
    dataset = open_dataset(shared_data / "nyu", "val")
    samples = [dataset.read_sample(index) for index in range(len(dataset))]
    metrics = average_metrics(
        compute_metrics("nyu", baselines.interpolate_linear(s.sparse, s.target > 0), s.target)
        for s in samples
    )
    assert 0.232 <= metrics["rmse_m"] <= 0.245
    assert metrics["rel"] == pytest.approx(0.032, abs=0.002)
