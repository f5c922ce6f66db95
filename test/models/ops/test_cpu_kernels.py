"""Compares each CPU kernel with its PyTorch reference implementation."""

import numpy as np
import pytest
import torch

from depth_completion_ros.completer import load_model
from depth_completion_ros.inference.backends.agreement import generate_probe_frame
from depth_completion_ros.inference.backends.registry import CPU, create_eager_backend
from depth_completion_ros.models.ops import windows
from depth_completion_ros.models.ops.convolution import apply_convolution
from depth_completion_ros.models.ops.dispatch import use_reference_ops
from depth_completion_ros.models.ops.dynamic_filter import apply_filter_bank
from depth_completion_ros.models.ops.gates import compute_gates
from depth_completion_ros.models.ops.wavelet import build_band_filters

TOLERANCES = [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)]


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def assert_matches_reference(operator, inputs, tolerance):
    """Compare values and gradients with the reference implementation in fp64."""

    def compute_output_and_gradients(*leaves):
        leaves = [x.detach().requires_grad_() for x in leaves]
        out = operator(*leaves)
        upstream = torch.arange(out.numel()).remainder(7).sub(3).view(out.shape).to(out.dtype)
        return out, *torch.autograd.grad(out, leaves, upstream)

    with use_reference_ops():
        expected = compute_output_and_gradients(*(x.double() for x in inputs))
    for actual, reference in zip(compute_output_and_gradients(*inputs), expected, strict=True):
        assert (actual - reference).norm() < tolerance * reference.norm()


@pytest.mark.parametrize(("sizes", "size"), [([3, 5, 7], (19, 31)), ([3, 7], (9, 1)), ([5], (2, 300))])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_filter_bank_kernel_matches_reference(sizes, size, gated, dtype, tolerance):
    inputs = [
        torch.randn(2, *size, 19).permute(0, 3, 1, 2),
        torch.randn(2, sum(k * k for k in sizes) + 3, *size),
    ]
    if gated:
        inputs.append(torch.randn(2, 4, len(sizes), *size))
    assert_matches_reference(
        lambda x, taps, *gates: apply_filter_bank(x[:, :16], taps[:, :-3], sizes, *gates),
        [x.to(dtype) for x in inputs],
        tolerance,
    )


@pytest.mark.parametrize(("wavelet", "sizes"), [("haar", 2), ("haar", 3), ("db2", 3), ("haar", 1)])
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@torch.no_grad()
def test_gates_kernel_matches_reference(wavelet, sizes, dtype, tolerance):
    guide_logits, depth_logits = (
        (4 * torch.randn(2, 2, 5, 7, 4 * sizes + 3)).to(dtype).permute(0, 1, 4, 2, 3)[:, :, 3:]
    )
    gates = compute_gates(guide_logits, depth_logits, build_band_filters(wavelet), 4)
    expected = compute_gates(guide_logits.double(), depth_logits.double(), build_band_filters(wavelet), 4)
    assert (gates - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("model", ["default", "classical"])
@pytest.mark.parametrize("size", [(5, 7), (37, 75)])
def test_estimator_with_kernels_matches_reference(model, size):
    """This covers the fused elementwise kernels, at widths that are not multiples of the lane count."""
    actual, expected = (
        create_eager_backend("", CPU, torch.float32, kernels).create_runner(load_model(model), size)(
            *generate_probe_frame(size)
        )
        for kernels in (True, False)
    )
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-4)
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-3)


@pytest.mark.parametrize("shortcut", [False, True])
@pytest.mark.parametrize("relu", [False, True])
@torch.no_grad()
def test_fused_convolution_matches_reference(shortcut, relu):
    inputs = [torch.randn(2, 8, 7, 9), torch.randn(16, 8, 3, 3), torch.randn(16)]
    inputs += [torch.randn(2, 16, 4, 5) if shortcut else None, 2, relu]
    with use_reference_ops():
        expected = apply_convolution(*inputs)
    torch.testing.assert_close(apply_convolution(*inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "operator",
    [windows.average_pool, windows.max_pool, windows.max_filter, windows.repeat_pixels],
)
@pytest.mark.parametrize("window", [(1, 1), (1, 4), (2, 2), (4, 2), (4, 4)])
@pytest.mark.parametrize("size", [(4, 4), (12, 40)])
def test_window_operator_matches_reference(operator, window, size):
    x = torch.randn(2, 1, *size[::-1]).mT - 3
    with use_reference_ops():
        expected = operator(x, *window)
    torch.testing.assert_close(operator(x, *window), expected)


@pytest.mark.parametrize("size", [(3, 20), (6, 10), (12, 20)])
def test_bilinear_resize_matches_reference(size):
    x = torch.randn(2, 1, 3, 5)
    with use_reference_ops():
        expected = windows.resize_bilinear(x, size)
    torch.testing.assert_close(windows.resize_bilinear(x, size), expected)
