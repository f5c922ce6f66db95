import numpy as np
import pytest
import torch

from depth_completion_ros import DepthCompleter
from depth_completion_ros.cli.bench.scenes import generate_benchmark_frame
from depth_completion_ros.completer import load_model
from depth_completion_ros.inference.backends.agreement import (
    compute_reference_maps,
    generate_probe_frame,
    require_agreement,
)
from depth_completion_ros.inference.backends.registry import list_gpu_backends

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["default", "classical"])
def test_every_gpu_backend_matches_reference(name):
    model, size = load_model(name), (201, 333)
    for backend in list_gpu_backends(torch.device("cuda", 0)):
        require_agreement(
            backend.create_runner(model, size)(*generate_probe_frame(size)),
            compute_reference_maps(model, size),
        )


def test_gpu_depth_matches_cpu_before_and_after_tuning(caplog):
    cpu, gpu = DepthCompleter("default", "cpu"), DepthCompleter("default", "cuda")
    frames = [
        generate_benchmark_frame(333, 201, points, seed)
        for seed, points in enumerate([60_000, 250_000, 30_000])
    ]
    results = [gpu.complete_frame(frame) for frame in frames]
    gpu.wait_until_tuned()
    results += [gpu.complete_frame(frame) for frame in frames]
    assert "tuned" in gpu.description and not caplog.messages
    for result, frame in zip(results, frames * 2, strict=True):
        assert np.nanmean(np.abs(result.depth / cpu.complete_frame(frame).depth - 1)) < 3e-3


def test_results_hold_no_gpu_memory_and_reset_frees_runners():
    gpu, (image, sparse, _) = DepthCompleter("default", "cuda"), generate_probe_frame((50, 70))
    results = [gpu.complete(image, sparse)]
    retained_count = torch.cuda.memory_allocated()
    results += [gpu.complete(image, sparse * scale) for scale in range(2, 10)]
    assert torch.cuda.memory_allocated() == retained_count
    assert [round(np.median(result.dense / results[0].dense)) for result in results] == list(range(1, 10))
    gpu.reset()
    assert torch.cuda.memory_allocated() < retained_count
