import numpy as np
import pytest

from depth_completion_ros.training.evaluation.scan_coverage import (
    compute_coverage_metrics,
    find_scan_envelope,
)


@pytest.fixture
def sparse():
    sparse = np.zeros((200, 400), np.float32)
    sparse[50:150:9, ::4] = 12
    return sparse


def test_envelope_includes_object_without_returns_at_the_bottom_of_the_scan(sparse):
    sparse[100:, 40:140] = 0
    expected = np.zeros(sparse.shape, bool)
    expected[50:150] = True
    np.testing.assert_array_equal(find_scan_envelope(sparse), expected)


def test_coverage_counts_envelope_keypoints_and_outliers(sparse):
    image = np.zeros((200, 400, 3), np.uint8)
    image[35:120, 60:150] = np.random.default_rng(0).integers(0, 256, (85, 90, 1))
    target_m, depth_m = np.full((2, 200, 400), 12, np.float32)
    depth_m[170:] = 13.5
    depth_m[:50] = depth_m[:, 300:] = np.nan
    assert compute_coverage_metrics(depth_m, image, sparse, target_m) == pytest.approx(
        {"image_percent": 56.25, "envelope_percent": 75, "keypoints_percent": 100, "outliers_percent": 20}
    )
    depth_m[:, :200] = np.nan
    assert compute_coverage_metrics(depth_m, image, sparse, target_m)["keypoints_percent"] == 0


def test_metrics_without_samples_are_omitted():
    ones = np.ones((1, 5), np.float32)
    metrics = compute_coverage_metrics(ones, np.zeros((1, 5, 3), np.uint8), ones, 0 * ones)
    assert metrics == {"image_percent": 100, "envelope_percent": 100}
