import pytest
import torch

from depth_completion_ros.inference.postprocessing.support import compute_support, upsample_cells


def compute_support_mask(sparse, radius=8.0):
    sparse = sparse[None, None]
    return upsample_cells(compute_support(sparse, torch.tensor(radius)).mask, sparse)[0, 0] > 0


@pytest.mark.parametrize(
    ("ring_spacing", "point_spacing"), [(5, 2), (45, 2), (90, 14), (4, 9), (2, 5), (2, 45)]
)
def test_support_spans_rings_and_excludes_sky(ring_spacing, point_spacing):
    sparse = torch.zeros(401, 300)
    sparse[130::ring_spacing, ::point_spacing] = 10
    mask = compute_support_mask(sparse)
    assert mask[130:, :270].float().mean() > 0.95
    assert not mask[: 130 - 16].any()


def test_unevenly_spaced_rings_leave_no_hole():
    sparse = torch.zeros(300, 300)
    sparse[[0, 40, 60, *range(70, 130, 3), 140, 170, 230, 299], ::2] = 10
    assert compute_support_mask(sparse)[40:230].all()


@pytest.mark.parametrize("density", [0.007, 0.03, 0.15])
def test_scattered_points_leave_few_holes(density):
    sparse = 5.0 * (torch.rand(228, 304, generator=torch.Generator().manual_seed(0)) < density)
    assert compute_support_mask(sparse).float().mean() > 0.93


def test_wide_hole_is_supported_only_with_large_radius():
    sparse = torch.zeros(300, 300)
    sparse[::5, ::2] = 10
    sparse[100:200, 100:200] = 0
    assert not compute_support_mask(sparse)[150, 150]
    assert compute_support_mask(sparse, 150.0).all()


@pytest.mark.parametrize("left", range(100, 104))
@pytest.mark.parametrize("ring_spacing", [5, 20])
def test_post_without_returns_has_no_support(left, ring_spacing):
    sparse = torch.zeros(300, 300)
    sparse[::ring_spacing, ::2] = 10
    sparse[101:200, left : left + 13] = 0
    mask = compute_support_mask(sparse)
    assert mask[104:198, left : left + 13].float().mean() < 0.05
    assert mask[:, :90].all() and mask[:, 125:].all()
