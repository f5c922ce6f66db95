"""Each Triton kernel against its PyTorch reference: on a GPU, or else under Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from depth_completion_ros import build_model
from depth_completion_ros.models.ops.dispatch import can_use_triton, use_reference_ops
from depth_completion_ros.models.ops.dynamic_filter import apply_filter_bank

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_TRITON_KERNELS = can_use_triton(torch.empty(0, device=DEVICE))
pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


class KernelTests:
    @pytest.fixture(autouse=True)
    def seed_rng(self):
        torch.manual_seed(0)

    @pytest.mark.parametrize(
        ("sizes", "channels", "height", "width"),
        [([3, 5, 7], 6, 7, 11), ([3, 7], 16, 9, 5), ([5], 33, 2, 3)],
    )
    @pytest.mark.parametrize("gated", [False, True])
    def test_filter_values_and_gradients(self, sizes, channels, height, width, gated):
        wide = randn(2, height, width, channels + 8).permute(0, 3, 1, 2).requires_grad_()
        taps = randn(2, sum(k * k for k in sizes) + 3, height, width).requires_grad_()
        gates = randn(2, 4, len(sizes), height, width).requires_grad_() if gated else None
        leaves = (wide, taps, gates) if gated else (wide, taps)
        upstream = randn(2, channels * (4 if gated else len(sizes)), height, width)

        def compute_results(triton):
            def run():
                with use_reference_ops(not triton):
                    return apply_filter_bank(wide[:, :channels], taps[:, :-3], sizes, gates)

            with torch.no_grad():
                inferred = run()
            trained = run()
            return inferred, trained, *torch.autograd.grad(trained, leaves, upstream)

        for actual, expected in zip(compute_results(True), compute_results(False), strict=True):
            assert compute_relative_error(actual, expected) < 1e-6

    @torch.no_grad()
    def test_the_whole_network_in_fp16(self):
        network = build_model("default", widths=[16] * 5, guide_widths=[16] * 5, guided_levels=[2, 3])
        network.eval().head.scale_weights(5)
        sparse = (5 + randn(1, 1, 21, 30).abs() * 20) * (randn(1, 1, 21, 30) > 1)
        image, device = randn(1, 3, 21, 30).sigmoid(), torch.device(DEVICE)
        fast = network.copy_for_inference(device, torch.float16)(image, sparse)
        with use_reference_ops():
            assert compute_relative_error(fast.cpu(), network(image.cpu(), sparse.cpu())) < 3e-3

    def test_fgdc_matches_its_literal_equations(self, monkeypatch):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        fgdc = build_model("default").guidance["1"].fgdc.to(DEVICE)
        depth, guide = (randn(1, 32, 5, 9).requires_grad_() for _ in range(2))

        def compute_results(forward):
            out = forward(depth, guide)
            return out, *torch.autograd.grad(out.square().sum(), (depth, guide, *fgdc.parameters()))

        for actual, expected in zip(compute_results(fgdc), compute_results(fgdc.literal), strict=True):
            assert compute_relative_error(actual, expected) < 1e-5


if HAS_TRITON_KERNELS:
    TestKernels = pytest.mark.gpu(KernelTests) if DEVICE == "cuda" else KernelTests
else:

    def test_kernels_under_the_interpreter():
        """Triton reads its variable at import, so the interpreter needs a process of its own."""
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        result = subprocess.run(
            command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout
        assert "skipped" not in result.stdout
