from functools import cache

import numpy as np
import pytest
import torch

from depth_completion_ros import DepthCompleter
from depth_completion_ros.cli.bench.scenes import generate_benchmark_frame
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.models.checkpoint import list_shipped_models, load_checkpoint
from depth_completion_ros.models.layers import Conv
from depth_completion_ros.training.datasets import open_dataset
from depth_completion_ros.training.evaluation import baselines
from depth_completion_ros.training.evaluation.frames import IP_BASIC, MODEL, InputCondition, evaluate_frames
from depth_completion_ros.training.simulator.drive import generate_drive
from depth_completion_ros.training.simulator.scenes import generate_scenes

# Upper bounds on a model's error over a baseline's, about 5% above the measured ratios. After retraining,
# `pytest -s` prints the new ratios.
MAX_GENERATED_RATIOS = {  # (model, scenes): MAE and RMSE, over those of linear interpolation
    ("default", "streets"): (0.55, 0.58),
    ("synthetic", "streets"): (0.61, 0.63),
    ("synthetic", "rooms"): (0.77, 0.80),
    ("indoor", "rooms"): (0.525, 0.62),
}
MAX_KITTI_RATIOS = {"mae_mm": 0.83, "rmse_mm": 0.86}  # `default`, over IP-Basic


@cache
def generate_streets():
    """Return (image, sparse, true depth) of four streets, scanned with 16 rings."""
    samples = []
    for seed in range(4):
        drive = generate_drive(1, (128, 384), seed)
        (frame,), ((fx, _, cx), (_, fy, cy), _) = drive.frames, drive.intrinsics
        scan = Scan(frame.points[frame.ring % 4 == 0], drive.camera_from_lidar)
        sparse = project_frame(Frame(frame.image, Camera(384, 128, fx, fy, cx, cy), (scan,)))[1]
        is_scanned = np.maximum.accumulate(sparse.any(1))[:, None] & (frame.depth_m < 80)
        samples.append((frame.image, sparse, frame.depth_m * is_scanned))
    return samples


@cache
def generate_rooms():
    """Return (image, sparse, true depth) of four rooms, with 500 random returns each."""
    rng = np.random.default_rng(18)
    scenes = generate_scenes("rooms", rng, 4, (228, 304), torch.device("cpu"))
    images, depths_m = scenes.image.permute(0, 2, 3, 1).numpy(), scenes.depth_m.numpy()
    is_sampled = rng.permutation(228 * 304).reshape(228, 304) < 500
    return list(zip(images, depths_m * is_sampled, depths_m, strict=True))


def compute_mae_and_rmse(depth_m, true_m):
    errors_m = np.abs(depth_m - true_m)[true_m > 0]
    return errors_m.mean(), np.sqrt(np.mean(errors_m**2))


def test_every_shipped_model_has_an_accuracy_bound():
    assert {name for name, _ in MAX_GENERATED_RATIOS} == set(list_shipped_models())


@pytest.mark.parametrize(("name", "scenes"), MAX_GENERATED_RATIOS)
def test_error_on_generated_scenes_is_within_bound(name, scenes):
    completer = DepthCompleter(name, "cpu")
    model_errors, baseline_errors = [], []
    for image, sparse, true_m in {"streets": generate_streets, "rooms": generate_rooms}[scenes]():
        model_errors.append(compute_mae_and_rmse(completer.complete(image, sparse).dense, true_m))
        baseline_errors.append(compute_mae_and_rmse(baselines.interpolate_linear(sparse, true_m > 0), true_m))
    ratios = np.mean(model_errors, 0) / np.mean(baseline_errors, 0)
    print(f"{name} on {scenes}: MAE ratio {ratios[0]:.3f}, RMSE ratio {ratios[1]:.3f}")
    np.testing.assert_array_less(ratios, MAX_GENERATED_RATIOS[name, scenes])


@pytest.mark.parametrize("name", ["default", "indoor", "synthetic"])
@torch.no_grad()
def test_activations_are_nonzero_and_far_below_fp16_overflow(name):
    frame = generate_benchmark_frame(333, 201, 60_000)
    image = torch.tensor(frame.image).permute(2, 0, 1)[None] / 255
    sparse = torch.tensor(project_frame(frame)[1])[None, None]
    network = load_checkpoint(name)
    half = network.copy_for_inference(torch.device("cpu"), torch.float16)
    maxima = []
    for module in network.modules():
        if isinstance(module, Conv):
            module.register_forward_hook(lambda _module, _inputs, output: maxima.append(output.abs().max()))
    assert (half(image, sparse) / network(image, sparse) - 1).abs().mean() < 5e-4
    assert 0.01 < min(maxima) < max(maxima) < 2000


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [("default", "No commercial use"), ("indoor", "NYU"), ("synthetic", "Apache-2.0")],
)
def test_shipped_weights_state_their_license(name, expected_text):
    assert expected_text in load_checkpoint(name).licence


def test_default_has_lower_error_than_ip_basic_on_kitti(shared_data):
    frames = open_dataset(shared_data / "kitti_depth", "val").subsample_frames(24)
    result = evaluate_frames(DepthCompleter("default", "cpu"), frames, InputCondition(64), False)
    for metric, max_ratio in MAX_KITTI_RATIOS.items():
        ratio = result["methods"][MODEL][metric] / result["methods"][IP_BASIC][metric]
        print(f"default on KITTI: {metric} ratio {ratio:.3f}")
        assert ratio < max_ratio
    assert result["masking"]["labels_kept_percent"] > 90
    assert result["masking"]["sky_masked_percent"] > 95


def test_default_leaves_no_flying_pixels_between_pole_and_wall():
    truth = np.full((160, 256), 30, np.float32)
    truth[:, 120:136] = 8
    image = np.where(truth[..., None] < 10, 60, 180).astype(np.uint8).repeat(3, 2)
    sparse = np.zeros_like(truth)
    sparse[::5, ::3] = truth[::5, ::3]
    depth = DepthCompleter("default", "cpu").complete(image, sparse).depth
    assert np.isfinite(depth).mean() > 0.9
    assert np.nanmedian(depth[:, 124:132]) == pytest.approx(8, rel=0.02)
    assert ((depth > 9.5) & (depth < 25)).sum() < 0.05 * len(depth)
