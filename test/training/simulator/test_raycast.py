import numpy as np
import pytest
import torch

from depth_completion_ros.training.simulator import primitives, raycast
from depth_completion_ros.training.simulator.camera import compute_view_rays
from depth_completion_ros.training.simulator.layout import Layout, Material, ObjectRng, Placement
from depth_completion_ros.training.simulator.scenes import make_lidar_table
from depth_completion_ros.training.simulator.streets import StreetLayout
from depth_completion_ros.training.simulator.views import sample_street_views

CPU = torch.device("cpu")


def build_table(*objects):
    layout = Layout(np.random.default_rng(0), 1)
    for pose, size, shape, options in objects:
        layout.add(pose, size, Material(0.5, **options), shape, (0, 0, -size[2] / 2))
    return torch.from_numpy(layout.build_table())


def cast_parallel_rays(table, half_width_m):
    """Return distances along +x from a 64x64 grid on the plane x = 0, and the grid's y and z."""
    y, z = torch.meshgrid(*[torch.linspace(-half_width_m, half_width_m, 64)] * 2, indexing="xy")
    zero = torch.zeros_like(y)
    origin, direction = torch.stack([zero, y, z])[:, None], torch.stack([zero + 1, zero, zero])[:, None]
    return raycast.cast_rays(table, origin, direction)[0][0], y, z


def make_street_rays(device=CPU):
    rng = np.random.default_rng(3)
    layout = StreetLayout(rng, 4)
    views = sample_street_views(ObjectRng(rng, 4, 1), (64, 96), 1.0, device)
    direction = compute_view_rays(views, views.intrinsics, (64, 96))[0]
    return torch.from_numpy(layout.build_table(512)).to(device), views.position, direction


def test_sphere_distance_matches_analytic_solution():
    distance, y, z = cast_parallel_rays(build_table((Placement(10.0), (2, 2, 2), primitives.SPHERE, {})), 1.2)
    inside = y**2 + z**2 < 1
    assert torch.equal(distance < raycast.NO_HIT_M, inside)
    torch.testing.assert_close(distance[inside], 10 - (1 - y**2 - z**2)[inside].sqrt(), atol=1e-4, rtol=0)


def test_rotated_box_distance_matches_analytic_solution():
    distance, y, _ = cast_parallel_rays(
        build_table((Placement(10.0, yaw=np.pi / 4), (2, 2, 4), primitives.BOX, {})), 1.3
    )
    torch.testing.assert_close(distance, 10 - 2**0.5 + y.abs(), atol=1e-4, rtol=0)


def test_distant_thin_pole_has_exact_width():
    distance, y, _ = cast_parallel_rays(
        build_table((Placement(150.0), (0.04, 0.04, 3), primitives.CYLINDER_Z, {})), 0.05
    )
    assert torch.equal(distance < raycast.NO_HIT_M, y.abs() < 0.02)


def test_primitive_behind_ray_origin_is_not_hit():
    distance, _, _ = cast_parallel_rays(build_table((Placement(-5.0), (2, 9, 9), primitives.BOX, {})), 1)
    assert (distance == raycast.NO_HIT_M).all()


@pytest.mark.parametrize("porosity", [0.3, 0.7])
def test_fence_transmission_matches_porosity(porosity):
    fence = (
        Placement(5.0, yaw=np.pi / 2),
        (9, 0.02, 9),
        primitives.BOX,
        {"porosity": porosity, "hole_pitch_m": 0.23},
    )
    distance, _, _ = cast_parallel_rays(
        build_table(fence, (Placement(9.0), (1, 9, 9), primitives.BOX, {})), 2
    )
    assert (distance > 8).float().mean() == pytest.approx(porosity, abs=0.06)


def test_glass_is_transparent_only_to_lidar():
    table = build_table(
        (Placement(5.0), (1, 9, 9), primitives.BOX, {"transparent": 1}),
        (Placement(9.0), (1, 9, 9), primitives.BOX, {}),
    )
    assert cast_parallel_rays(table, 1)[0].mean() == pytest.approx(4.5)
    assert cast_parallel_rays(make_lidar_table(table, 0), 1)[0].mean() == pytest.approx(8.5)


def test_culling_matches_brute_force_except_for_overflowing_bundles():
    table, origin, direction = make_street_rays()
    rays = torch.cat([origin.expand_as(direction), direction]).flatten(2)[:, :, ::7, None]
    brute_force, _ = raycast.intersect_rays(table[primitives.GEOMETRY][:, :, None], rays)
    for top_k, max_mismatch in ((512, 0.001), (raycast.MAX_CANDIDATES, 0.02)):
        culled = raycast.cast_rays(table, origin, direction, top_k=top_k)[0].flatten(1)[:, ::7]
        assert ((culled - brute_force).abs() > 1e-3).float().mean() < max_mismatch


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_distances_match_cpu(compiled):
    expected = raycast.cast_rays(*make_street_rays())[0]
    actual = raycast.cast_rays(*make_street_rays(torch.device("cuda")), compiled=compiled)[0].cpu()
    assert ((actual - expected).abs() > 1e-2).float().mean() < 0.01
