import numpy as np
import pytest
import torch

from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.training.batch import SKY
from depth_completion_ros.training.mixture.generated import mask_unobservable
from depth_completion_ros.training.simulator.drive import MovingBox, generate_drive
from depth_completion_ros.training.simulator.lidar import gather_pixels, simulate_scan
from depth_completion_ros.training.simulator.patterns import sample_beam_pattern
from depth_completion_ros.training.simulator.scenes import generate_scenes
from depth_completion_ros.training.simulator.tensors import BatchRng, splat_points

CPU = torch.device("cpu")


def make_rng(count):
    return BatchRng(np.random.default_rng(0), count, CPU)


def sample_beams(count, is_kitti):
    intrinsics = torch.tensor([721.0, 721, 192, 40]).view(4, 1, 1, 1).expand(4, count, 1, 1)
    return sample_beam_pattern(make_rng(count), intrinsics, torch.full((count, 1, 1), is_kitti), (224, 384))


@pytest.mark.parametrize("kind", ["streets", "rooms"])
def test_simulated_returns_match_depth_except_when_occluded(kind):
    scenes = generate_scenes(kind, np.random.default_rng(1), 12, (100, 150), CPU)
    points, u, v, valid, _ = simulate_scan(make_rng(12), scenes)
    truth_m = gather_pixels(scenes.depth_m, u.round(), v.round())
    valid = valid & (u >= 0) & (u < 149) & (v >= 0) & (v < 99) & (truth_m > 0)
    ratio = (points[2] / truth_m)[valid]
    assert len(ratio) > 2000
    assert (ratio - 1).abs().median() < 0.015
    assert 0.001 < (ratio > 1.15).float().mean() < 0.2
    assert scenes.image.float().std((1, 2, 3)).median() > 15


def test_kitti_beam_pattern_has_hdl64_angles():
    u, v, _, _ = sample_beams(32, True)
    center_column = u.shape[2] * 2 // 5
    assert v[:, 0, center_column].mean() == pytest.approx(40 - 721 * np.radians(2 - 0.46), abs=2)
    assert v[:, :30, center_column].diff().mean() == pytest.approx(721 * np.radians(0.343), rel=0.03)
    assert u[:, 5, 60:110].diff().mean() == pytest.approx(721 * np.radians(0.18), rel=0.03)


def test_random_beam_patterns_range_from_sparse_to_dense():
    u, v, valid, spacing_px = sample_beams(300, False)
    counts = (splat_points(u, v, torch.ones_like(u), valid, (224, 384)) > 0).sum((1, 2)).float()
    assert counts.quantile(0.05) < 500 and counts.quantile(0.95) > 5000
    assert (counts > 0).float().mean() > 0.98
    assert spacing_px.min() < 5 and spacing_px.max() > 60


def test_splat_points_keeps_nearest_point_in_view():
    u, v = torch.tensor([[1.2, 0.9, 7, -1, 2, torch.nan]]), torch.tensor([[1.0, 1, 0, 0, 0, 0]])
    keep = torch.tensor([[True, True, True, True, False, True]])
    depth_map = splat_points(u, v, torch.tensor([[5.0, 3, 1, 1, 1, 1]]), keep, (2, 3))
    assert depth_map.tolist() == [[[0, 0, 0], [0, 3, 0]]]


def test_mask_unobservable_keeps_depth_near_returns_and_marks_sky():
    depth_m = torch.full((1, 160, 160), 10.0)
    depth_m[:, :20], depth_m[:, 100:, 120:] = 0, 90
    sparse_m = torch.zeros_like(depth_m)
    sparse_m[:, 100::8, :120:2] = 10
    sparse_m[:, 116:140, 30:60] = 0  # a dark car
    target_m = mask_unobservable(make_rng(1), depth_m, sparse_m, torch.full((1, 1, 1), 8.0))[0]
    assert (target_m[:20] == SKY).all()
    assert (target_m[20:80] == 0).all()
    assert (target_m[100:, :120] == 10).all()
    assert (target_m[100:, 120:] == 0).all()


def test_drive_scan_matches_depth_after_deskew():
    drive = generate_drive(2, (96, 320), moving_box=True)
    frame, k = drive.frames[1], drive.intrinsics
    camera = Camera(320, 96, k[0, 0], k[1, 1], k[0, 2], k[1, 2])
    static_depth_m = frame.depth_m * ~frame.moving

    def compute_error_m(speed_m_s):
        scan = Scan(
            frame.points, drive.camera_from_lidar, frame.point_times_s, np.array([speed_m_s, 0, 0, 0, 0, 0])
        )
        sparse, _ = project_frame(Frame(frame.image, camera, (scan,)))
        return np.median(
            np.abs(sparse - static_depth_m)[(sparse > 0) & (static_depth_m > 0) & (static_depth_m < 15)]
        )

    assert compute_error_m(drive.speed_m_s) < min(0.05, compute_error_m(0))
    assert frame.world_from_lidar[0, 3] - drive.frames[0].world_from_lidar[0, 3] == pytest.approx(0.6)
    first, second = (np.nonzero(drive_frame.moving)[1].mean() for drive_frame in drive.frames)
    assert second > first + 2


def test_drive_shows_other_boxes_to_camera_and_lidar():
    box = MovingBox(position_m=(5.0, 0.0, 0.5), size_m=(1.0, 1.5, 2.0), velocity_m_s=(0.0, 0.0, 0.0))
    frame = generate_drive(1, (48, 160), other_boxes=[box]).frames[0]
    np.testing.assert_allclose(frame.depth_m[frame.moving], 4.5, atol=0.01)
    is_ahead = (frame.points[:, 0] > 0) & (np.abs(frame.points[:, 1:]) < 0.3).all(1)
    assert np.median(frame.points[is_ahead, 0]) == pytest.approx(4.77, abs=0.03)
