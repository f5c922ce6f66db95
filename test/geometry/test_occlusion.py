import numpy as np
import pytest
from box_world import BACKDROP, GROUND, compute_true_occlusion, generate_street, simulate_frame

from depth_completion_ros.geometry.projection import project_frame


@pytest.mark.parametrize(
    ("origin", "line_count", "options", "min_recall"),
    [
        ((0.06, -0.08, -0.27), 64, {}, 0.8),
        ((0, -0.6, -0.8), 64, {}, 0.95),
        ((0.6, 0, 0), 16, {}, 0.9),
        ((0.5, -0.5, -0.3), 16, {}, 0.7),
        ((0, -0.5, -0.3), 64, {"stated_origin": (0, 1.5, -1.6)}, 0.9),
        ((0.3, -0.3, 0), 64, {"roll_deg": 90}, 0.9),
    ],
    ids=["close", "roof", "beside", "diagonal", "cloud in the vehicle's frame", "rolled"],
)
def test_occlusion_filter_removes_occluded_points_and_keeps_visible_ones(
    origin, line_count, options, min_recall
):
    removed, occluded, unoccluded = [], [], []
    for seed in range(3):
        sparse, visible = project_frame(
            simulate_frame(generate_street(seed), np.array(origin), line_count, **options)
        )
        removed.append(visible[sparse > 0] == 0)
        for masks, mask in zip(
            (occluded, unoccluded), compute_true_occlusion(generate_street(seed), sparse), strict=True
        ):
            masks.append(mask)
    removed, occluded, unoccluded = map(np.concatenate, (removed, occluded, unoccluded))
    assert occluded.sum() > 200
    assert removed[occluded].mean() > min_recall
    assert removed[unoccluded].mean() < 0.005


@pytest.mark.parametrize("line_count", [8, 64, 256])
@pytest.mark.parametrize("origin", [(0, -1.0, -1), (0.8, 0, 0), (0, 1.0, 1.5)])
def test_occlusion_filter_keeps_surfaces_at_grazing_angles(line_count, origin):
    tunnel = [GROUND, ((-3, -9, -5), (-2, 2, 40)), ((2, -9, -5), (3, 2, 40)), ((-3, -3, -5), (3, -2, 40))]
    for boxes in ([GROUND], tunnel):
        sparse, visible = project_frame(simulate_frame(boxes, np.array(origin), line_count, step_deg=0.3))
        assert np.count_nonzero(sparse) > 300
        assert np.count_nonzero(sparse != visible) <= 0.002 * np.count_nonzero(sparse)


def test_occlusion_filter_keeps_points_visible_through_slot():
    wall_with_slot = [GROUND, BACKDROP, ((-9, -9, 10), (9, -0.25, 10.1)), ((-9, 0.25, 10), (9, 2, 10.1))]
    sparse, visible = project_frame(simulate_frame(wall_with_slot, np.array([0, -0.05, 0]), 64))
    middle = np.s_[262:278, 100:860]
    assert np.count_nonzero(sparse[middle] > 40) > 500
    np.testing.assert_array_equal(visible[middle], sparse[middle])


def test_occlusion_filter_removes_nothing_without_parallax():
    np.testing.assert_array_equal(*project_frame(simulate_frame(generate_street(0), np.zeros(3), 64)))
