import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from depth_completion_ros import DepthCompleter, build_model
from depth_completion_ros.completer import InferenceError, load_model
from depth_completion_ros.errors import InputError
from depth_completion_ros.inference.postprocessing.thresholds import STRICT_CONFIDENCE

IMAGE = np.random.default_rng(0).integers(0, 256, (101, 135, 3), np.uint8)
SPARSE = np.zeros((101, 135), np.float32)
SPARSE[40::6, ::2] = 300 / np.arange(10, 71, 6)[:, None]


@pytest.fixture(scope="module", params=["classical", "default"])
def completer(request):
    return DepthCompleter(request.param, "cpu")


def test_result_has_dense_depth_masked_depth_and_confidence(completer):
    result = completer.complete(IMAGE, SPARSE)
    assert result.depth.dtype == result.dense.dtype == result.confidence.dtype == np.float32
    assert np.isfinite(result.dense).all() and result.dense.min() > 0
    assert 0 <= result.confidence.min() < result.confidence.max() <= 1
    assert np.isnan(result.depth[:24]).all()
    is_valid = np.isfinite(result.depth)
    assert is_valid[60:].mean() > 0.9
    is_certain = result.confidence >= STRICT_CONFIDENCE
    assert np.array_equal(result.depth[is_certain], result.dense[is_certain])
    assert np.abs(result.dense[SPARSE > 0] / SPARSE[SPARSE > 0] - 1).mean() < 0.02
    assert np.array_equal(pickle.loads(pickle.dumps(result)).dense, result.dense)


@pytest.mark.parametrize("scale", [0.01, 7, 1000])
def test_scaling_the_input_scales_the_output(completer, scale):
    unscaled, scaled = completer.complete(IMAGE, SPARSE), completer.complete(IMAGE, SPARSE * scale)
    np.testing.assert_allclose(scaled.dense[40:], unscaled.dense[40:] * scale, rtol=5e-3)
    # The rules are thresholds, so rounding can decide a few pixels differently.
    assert np.isclose(scaled.depth, unscaled.depth * scale, rtol=5e-3, equal_nan=True).mean() > 0.999
    assert np.abs(scaled.dense / (unscaled.dense * scale) - 1).mean() < 1e-3
    assert np.abs(scaled.confidence - unscaled.confidence).mean() < 5e-3


@pytest.mark.parametrize("model", ["classical", "default", "synthetic", "indoor"])
@pytest.mark.parametrize("scale", [0.01, 7, 1000])
@torch.no_grad()
def test_fp32_prediction_is_scale_equivariant_at_every_pixel(model, scale):
    predict = load_model(model).predict
    image, sparse = torch.tensor(IMAGE).permute(2, 0, 1)[None] / 255, torch.tensor(SPARSE)[None, None]
    unscaled, scaled = predict(image, sparse), predict(image, sparse * scale)
    torch.testing.assert_close(scaled.depth, unscaled.depth * scale, rtol=1e-4, atol=0)
    torch.testing.assert_close(scaled.log_error, unscaled.log_error, rtol=0, atol=1e-3)


def test_dtype_memory_layout_and_nonfinite_values_do_not_change_result(completer):
    expected = completer.complete(IMAGE, SPARSE).depth
    sparse = np.asfortranarray(np.where(SPARSE > 0, SPARSE, np.nan).astype(np.float64))
    sparse[0, :2] = np.inf, -np.inf
    reversed_view = IMAGE[..., ::-1].copy()[..., ::-1]
    np.testing.assert_array_equal(completer.complete(reversed_view, sparse).depth, expected)


@pytest.mark.parametrize("size", [(1, 1), (3, 70)])
def test_single_return_fills_image_of_any_size(completer, size):
    sparse = np.zeros(size, np.float32)
    sparse[0, 0] = 250
    dense = completer.complete(np.zeros((*size, 3), np.uint8), sparse).dense
    assert dense.shape == size
    assert dense[0, 0] == pytest.approx(250, rel=0.2)
    assert np.isfinite(dense).all()


@pytest.mark.parametrize(
    ("image", "sparse", "message"),
    [
        (IMAGE / 255, SPARSE, "uint8 RGB"),
        (IMAGE[..., 0], SPARSE, "uint8 RGB"),
        (IMAGE, SPARSE.T, "like the image"),
        (IMAGE, (SPARSE * 256).astype(np.uint16), "float meters"),
        (IMAGE, SPARSE * 0, "no points in view"),
        (IMAGE, SPARSE - 1, "negative"),
        (np.broadcast_to(IMAGE[:1, :1], (9000, 9000, 3)), SPARSE, "limit"),
    ],
)
def test_invalid_input_raises_descriptive_error(completer, image, sparse, message):
    with pytest.raises(InputError, match=message):
        completer.complete(image, sparse)


@pytest.mark.parametrize("model", ["classical", "default", "indoor"])
def test_small_hole_in_depth_image_of_floor_is_filled(model):
    floor_m = np.repeat(np.float32(500) / np.arange(150, 270, dtype=np.float32)[:, None], 160, axis=1)
    sparse, hole = floor_m.copy(), np.s_[47:73, 61:95]
    sparse[hole] = 0
    depth_m = DepthCompleter(model, "cpu").complete(np.full((120, 160, 3), 110, np.uint8), sparse).depth
    assert np.mean(np.abs(depth_m / floor_m - 1)[hole] < 0.03) > 0.95


def test_thresholds_can_change_between_frames():
    completer = DepthCompleter("classical", "cpu", min_confidence=0)
    unmasked_count = np.isfinite(completer.complete(IMAGE, SPARSE).depth).sum()
    completer.min_confidence = 0.5
    assert 0 < np.isfinite(completer.complete(IMAGE, SPARSE).depth).sum() < unmasked_count
    completer.min_confidence = float("nan")
    with pytest.raises(InputError, match="min_confidence"):
        completer.complete(IMAGE, SPARSE)


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "absent"), ("gpu", "unknown device")])
def test_invalid_device_raises_input_error(device, message):
    with pytest.raises(InputError, match=message):
        DepthCompleter("classical", device)


def test_overflowing_model_raises_inference_error():
    network = build_model("default", guided_levels=[])
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.mul_(1e10)
    with pytest.raises(InferenceError, match="not finite"):
        DepthCompleter(network, "cpu").complete(IMAGE, SPARSE)


FIRST_FRAME_SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan

completer = DepthCompleter("default", "cpu", working_scale=0.5)
points = np.random.default_rng(0).uniform([-3, -2, 5], [3, 2, 9], (900, 3))
image, camera = np.zeros((96, 128, 3), np.uint8), Camera(128, 96, 100, 100, 64, 48)
frame = Frame(image, camera, (Scan(points, np.eye(4)),), odom_from_camera=np.eye(4))
modules = set(sys.modules)
list(ThreadPoolExecutor(1).map(completer.complete_frame, [frame, frame]))
print(sorted(set(sys.modules) - modules))
"""


def test_first_frame_imports_nothing_on_worker_thread(tmp_path):
    """Concurrent first imports can deadlock. One run compiles the Numba kernels, and the next loads them."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        output = subprocess.check_output(
            [sys.executable, "-c", FIRST_FRAME_SCRIPT], env=environment, text=True
        )
        assert output.strip() == "[]"
