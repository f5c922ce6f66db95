import pytest
import torch

from depth_completion_ros.models.prefill import fill_push_pull, interpolate_rings, invert_depth


def make_random_sparse(height, width, count):
    generator = torch.Generator().manual_seed(count)
    sparse = torch.zeros(height * width)
    indices = torch.randperm(height * width, generator=generator)[:count]
    sparse[indices] = 1 + 400 * torch.rand(len(indices), generator=generator)
    return sparse.view(1, 1, height, width)


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (37, 53), (352, 1216)])
@pytest.mark.parametrize("count", [1, 30, 10**6])
def test_push_pull_keeps_returns_fills_every_pixel_and_is_scale_equivariant(size, count):
    sparse = make_random_sparse(*size, count)
    returns = sparse[sparse > 0]
    dense = 1 / fill_push_pull(invert_depth(sparse), sparse.sign())
    torch.testing.assert_close(dense[sparse > 0], returns)
    assert returns.min() * 0.9999 <= dense.min() <= dense.max() <= returns.max() * 1.0001
    torch.testing.assert_close(
        1 / fill_push_pull(invert_depth(sparse * 1000), sparse.sign()), dense * 1000, rtol=1e-4, atol=0
    )


def test_ring_interpolation_is_exact_on_ground_plane():
    ground = (torch.arange(120.0) + 10)[:, None].expand(1, 1, 120, 32) / 1200
    inverse = torch.zeros_like(ground)
    inverse[..., [5, 12, 100], ::3] = ground[..., [5, 12, 100], ::3]
    rings = interpolate_rings(inverse, inverse.sign(), fill_push_pull(inverse, inverse.sign()))
    torch.testing.assert_close(rings.linear[..., 5:101, :], ground[..., 5:101, :8])
    assert rings.gap[0, 0, 50, 0] == 88
    torch.testing.assert_close(rings.linear[0, 0, [0, 119], 0], ground[0, 0, [5, 100], 0])
