"""The GPU backends run on the CPU with mock CUDA graphs, and an error is injected into each."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from depth_completion_ros import DepthCompleter
from depth_completion_ros.completer import InferenceError
from depth_completion_ros.inference.backends import registry
from depth_completion_ros.inference.backends.agreement import generate_probe_frame
from depth_completion_ros.models.ops import dispatch, dynamic_filter

IMAGE, SPARSE, _ = generate_probe_frame((40, 70))
SPARSE = SPARSE[:, ::-1].copy()


@pytest.fixture(scope="module")
def expected():
    completer = DepthCompleter("default", "cpu")
    completer.backend_selector.backends = [registry.REFERENCE]
    return completer.complete(IMAGE, SPARSE)


@pytest.fixture
def completer(mock_cuda_graphs, monkeypatch):
    """A completer whose Triton kernel is the reference filter, unless a test replaces it."""

    class MockKernels:
        @staticmethod
        def filter_bank(x, taps, gates, sizes):
            with dispatch.use_reference_ops():
                return dynamic_filter.apply_filter_bank(x, taps, sizes, gates)

    completer = DepthCompleter("default", "cpu")
    monkeypatch.setattr(dispatch, "triton_kernels", MockKernels)
    monkeypatch.setattr(dispatch, "_INTERPRETED", True)
    # The CPU's kernels work outside torch, where a graph cannot record them.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    completer.backend_selector.backends = registry.list_gpu_backends(registry.CPU)
    return completer


def raise_injected_error(*_arguments, **_options):
    raise RuntimeError("the injected cause\nand a traceback")


def assert_backend_completes(completer, expected, backend, caplog, cause=None):
    for scale in (1, 2, 1):
        result = completer.complete(IMAGE, SPARSE * scale)
        assert np.nanmean(np.abs(result.depth / (scale * expected.depth) - 1)) < 2e-3
        assert np.mean(np.isnan(result.depth) != np.isnan(expected.depth)) < 0.03
    assert f": {backend}" in completer.description
    assert len(caplog.messages) == (cause is not None)
    if cause:
        assert (
            cause in caplog.messages[0] and backend in caplog.messages[0] and cause in completer.description
        )


def test_selector_defaults_to_graph_with_triton_kernel(completer, expected, caplog):
    assert_backend_completes(completer, expected, "a CUDA graph with the Triton kernel", caplog)


def test_kernel_error_falls_back_to_plain_graph(completer, expected, caplog):
    dispatch.triton_kernels.filter_bank = raise_injected_error
    assert_backend_completes(completer, expected, "a plain CUDA graph", caplog, "the injected cause")


@pytest.mark.parametrize(("factor", "cause"), [(-3, "disagrees"), (float("nan"), "not finite")])
def test_wrong_kernel_output_falls_back_to_plain_graph(completer, expected, caplog, factor, cause):
    original = dispatch.triton_kernels.filter_bank
    dispatch.triton_kernels.filter_bank = lambda *arguments: factor * original(*arguments)
    assert_backend_completes(completer, expected, "a plain CUDA graph", caplog, cause)


def test_capture_error_falls_back_to_eager(completer, expected, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", raise_injected_error)
    assert_backend_completes(completer, expected, "eager CUDA in fp32", caplog, "the injected cause")


def test_replay_error_falls_back_without_dropping_frame(completer, expected, caplog, monkeypatch):
    completer.complete(IMAGE, SPARSE)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", raise_injected_error)
    assert_backend_completes(completer, expected, "eager CUDA in fp32", caplog, "the injected cause")


def test_error_on_every_backend_disables_no_backend(completer, expected, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "depth_completion_ros.inference.estimator.Estimator.estimate_batch", raise_injected_error
        )
        with pytest.raises(InferenceError, match="the injected cause"):
            completer.complete(IMAGE, SPARSE)
    assert_backend_completes(completer, expected, "a CUDA graph with the Triton kernel", caplog)


def test_runner_of_unused_size_is_freed(completer):
    completer.backend_selector.recent_sizes = type(completer.backend_selector.recent_sizes)(maxlen=2)
    for width, retained_count in ((70, 1), (60, 2), (70, 2), (70, 1)):
        completer.complete(IMAGE[:, :width], SPARSE[:, :width])
        assert len(completer.backend_selector._runners) == retained_count


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs CUDA to fail")
def test_cuda_init_error_falls_back_to_cpu_only_with_auto_device(expected, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(InferenceError, match="eager CUDA in fp32 failed"):
        DepthCompleter("default", "cuda").complete(IMAGE, SPARSE)
    assert_backend_completes(
        DepthCompleter("default", "auto"), expected, "CPU kernels", caplog, "eager CUDA in fp32 failed"
    )


def test_triton_import_error_is_reported_and_cpu_completes(tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('libtriton.so is corrupt')")
    code = (
        "from depth_completion_ros import DepthCompleter;"
        "from depth_completion_ros.models.ops import dispatch;"
        "from depth_completion_ros.inference.backends.agreement import generate_probe_frame;"
        "result = DepthCompleter(device='cpu').complete(*generate_probe_frame((40, 70))[:2]);"
        "print(result.dense.shape, dispatch.TRITON_UNAVAILABLE_REASON)"
    )
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout == "(40, 70) Triton cannot be imported: libtriton.so is corrupt\n", done.stderr
