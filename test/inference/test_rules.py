"""The postprocessing rules, on predictions with known faults."""

import math

import pytest
import torch

from depth_completion_ros.inference.postprocessing.rules import apply_rules
from depth_completion_ros.inference.postprocessing.thresholds import (
    DECIDED_CONFIDENCE,
    MIN_CONFIDENCE,
    STRICT_CONFIDENCE,
)
from depth_completion_ros.models.head import Prediction
from depth_completion_ros.models.ops.dispatch import use_reference_ops

UNTRAINED_ERROR = math.exp(-4)
"""What a network without a trained error head predicts everywhere."""


@torch.no_grad()
def run_rules(predicted_m, sparse, error=0.005, intensity=None, support_radius=8.0):
    """Return the (H, W) depth that is published by default, and the confidence."""
    intensity = torch.full_like(sparse, 0.5) if intensity is None else intensity
    log_error = (torch.ones_like(sparse) * error).log()
    prediction = Prediction(predicted_m.contiguous()[None, None], log_error[None, None])
    image = intensity.expand(1, 3, -1, -1)
    depth_m, confidence = apply_rules(prediction, image, sparse[None, None], torch.tensor(support_radius))
    return torch.where(confidence >= MIN_CONFIDENCE, depth_m, torch.nan)[0, 0], confidence[0, 0]


def sample_rings(depth_m, row_step, column_step=2):
    sparse = torch.zeros(depth_m.shape)
    sparse[::row_step, ::column_step] = depth_m[::row_step, ::column_step]
    return sparse


def make_street():
    """Return (201, 240) depth: a wall at 30 m down to row 80, and ground that approaches to 6 m."""
    return (900 / (torch.arange(201.0) - 50).clamp(min=30))[:, None].repeat(1, 240)


def is_close(depth_m, expected_m, tolerance=0.021):
    return (depth_m / expected_m - 1).abs() < tolerance


def is_decided(confidence):
    return torch.isclose(confidence, torch.tensor(DECIDED_CONFIDENCE))


@pytest.mark.parametrize("error", [0.005, UNTRAINED_ERROR, 0.2])
@pytest.mark.parametrize("flying_m", [[12], [25], [11, 18], [10, 14, 20], [9, 10.4, 12.3, 15, 20]])
def test_flying_pixels_take_one_of_the_two_surfaces(flying_m, error):
    predicted_m = torch.tensor([8.0] * 20 + flying_m + [30.0] * 20).expand(21, -1)
    sparse = sample_rings(torch.where(predicted_m < 14, 8.0, 30.0), 4)
    depth_m, confidence = run_rules(predicted_m, sparse, error)
    assert (is_close(depth_m, 8, 1e-6) | is_close(depth_m, 30, 1e-6)).all()
    assert (depth_m[:, :20] < 9).all() and (depth_m[:, -20:] > 29).all()
    assert is_decided(confidence[:, 20:-20]).all()


@pytest.mark.parametrize("error", [UNTRAINED_ERROR, 0.04, 0.15])
def test_ramp_between_rings_is_never_published_as_a_mixture(error):
    predicted_m = torch.cat([torch.full((40,), 14.0), torch.linspace(14, 9, 21), torch.full((40,), 9.0)])
    predicted_m = predicted_m[:, None].expand(-1, 32)
    depth_m, confidence = run_rules(predicted_m, sample_rings(predicted_m, 20), error)
    assert (is_close(depth_m, 14) | is_close(depth_m, 9) | depth_m.isnan()).all()
    assert depth_m[:43].isfinite().all() and depth_m[59:].isfinite().all()
    assert (confidence[43:59] < STRICT_CONFIDENCE).all() and confidence.min() > 0


@pytest.mark.parametrize("error", [0.005, UNTRAINED_ERROR, 0.04])
def test_grazing_ground_between_distant_rings_is_certain(error):
    ground_m = make_street()[80:]
    depth_m, confidence = run_rules(ground_m, sample_rings(ground_m, 20), error)
    assert torch.equal(depth_m[7:], ground_m[7:]) and (confidence[7:] >= STRICT_CONFIDENCE).all()


def test_one_pixel_pole_has_reduced_confidence_but_is_certain():
    depth_m = torch.full((9, 21), 80.0)
    depth_m[:, 10] = 2
    confidence = run_rules(depth_m, sample_rings(depth_m, 4))[1]
    assert STRICT_CONFIDENCE < confidence[5, 10] < confidence[5, 0]


def test_confidence_decreases_with_predicted_error_and_stays_below_one():
    wall_m = torch.full((9, 9), 5.0)
    confidence = [run_rules(wall_m, wall_m, error)[1][4, 4].item() for error in (0, 0.01, 0.03, 0.27)]
    assert 0.99 < confidence[0] < 1
    assert confidence[1:] == pytest.approx([0.75, 0.5, DECIDED_CONFIDENCE])


@pytest.mark.parametrize(("predicted_m", "expected_m"), [(10.8, 10), (9.5, 10), (28, 30), (17, math.nan)])
def test_uncertain_post_between_rings_takes_the_nearby_surface_or_is_rejected(predicted_m, expected_m):
    post_m = torch.full((61, 48), 30.0)
    post_m[:, 22:27] = 10
    sparse = sample_rings(post_m, 20, 1)
    post_m[22:39, 22:27] = predicted_m
    depth_m, confidence = run_rules(post_m, sparse, 0.08)
    assert depth_m[30, 24].item() == pytest.approx(expected_m, nan_ok=True)
    assert 0 < confidence[30, 24] < STRICT_CONFIDENCE


def test_uncertain_slope_between_scattered_returns_is_not_terraced():
    slope_m = torch.linspace(5, 8, 150)[:, None].expand(-1, 200)
    sparse = slope_m * (torch.rand(150, 200, generator=torch.Generator().manual_seed(0)) < 0.007)
    depth_m = run_rules(slope_m, sparse, 0.03)[0][30:120]
    assert is_close(depth_m, slope_m[30:120], 1e-3).float().mean() > 0.85


@pytest.mark.parametrize("error", [UNTRAINED_ERROR, 0.1])
@pytest.mark.parametrize(("predicted_m", "expected_m"), [(9.2, 9), (14, math.nan), (None, math.nan)])
def test_object_without_returns_is_published_only_as_foreground(predicted_m, expected_m, error):
    street_m, region = make_street(), (slice(41, 149), slice(90, 150))
    sparse = sample_rings(street_m, 5)
    sparse[region] = 0
    if predicted_m:
        street_m[region] = predicted_m
    depth_m, confidence = run_rules(street_m, sparse, error)
    assert depth_m[45:135, 96:144].flatten().tolist() == pytest.approx([expected_m] * 90 * 48, nan_ok=True)
    assert (confidence[45:135, 96:144] < STRICT_CONFIDENCE).all()


def test_near_object_that_hides_the_lowest_rings_is_published_down_to_them():
    street_m = make_street()
    street_m[100:, 60:140] = 4
    sparse = sample_rings(street_m, 5)
    sparse[111:, 60:140] = sparse[171:] = 0
    depth_m = run_rules(street_m, sparse, 0.03)[0]
    assert (depth_m[115:165, 68:132] == 4).all() and depth_m[190:].isnan().all()


@pytest.mark.parametrize("top", [31, 161])
@pytest.mark.parametrize(
    ("intensity", "support_radius", "is_filled"),
    [(0.5, 8.0, True), (0.1, 8.0, False), (0.5, 2.0, False)],
)
def test_small_hole_in_wall_or_floor_is_filled_unless_the_image_shows_an_object(
    top, intensity, support_radius, is_filled
):
    street_m, hole = make_street(), (slice(top, top + 27), slice(100, 140))
    sparse, image = sample_rings(street_m, 2), torch.full_like(street_m, 0.5)
    sparse[hole], image[hole] = 0, intensity
    depth_m, confidence = run_rules(street_m, sparse, 0.02, image, support_radius)
    inner = slice(top + 3, top + 20), slice(108, 132)
    if is_filled:
        assert is_close(depth_m, street_m, 1e-5)[inner].all() and is_decided(confidence[inner]).all()
    else:
        assert depth_m[inner].isnan().all()


def test_large_hole_in_wall_and_sky_are_not_filled():
    wall_m = torch.full((260, 240), 7.0)
    sparse = sample_rings(wall_m, 4)
    sparse[:60] = sparse[101:200, 70:170] = 0
    confidence = run_rules(wall_m, sparse)[1]
    assert not confidence[:44].any() and not confidence[110:190, 80:160].any()


def test_fused_kernels_match_reference_operators():
    generator = torch.Generator().manual_seed(3)
    street_m = make_street()
    street_m[60:150, 100:130] = 9
    sparse = sample_rings(street_m, 7)
    sparse[90:130, 80:125] = sparse[170:190, 20:50] = 0
    predicted_m = street_m * (1 + 0.01 * torch.randn(street_m.shape, generator=generator))
    error = 0.2 * torch.rand(street_m.shape, generator=generator) ** 3
    actual = torch.stack(run_rules(predicted_m, sparse, error))
    with use_reference_ops():
        expected = torch.stack(run_rules(predicted_m, sparse, error))
    assert torch.isclose(actual, expected, rtol=1e-5, equal_nan=True).float().mean() > 0.9999


@pytest.mark.parametrize("bottom", [170, 201])
def test_dark_object_in_front_of_a_near_vehicle_is_not_published_as_that_vehicle(bottom):
    street_m, region = make_street(), (slice(121, bottom), slice(70, 100))
    street_m[100:, 60:140] = 4
    sparse, image = sample_rings(street_m, 5), torch.full_like(street_m, 0.6)
    sparse[region], image[region] = 0, 0.1
    assert run_rules(street_m, sparse, 0.03, image)[0][124 : bottom - 4, 76:94].isnan().all()
