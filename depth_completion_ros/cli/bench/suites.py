"""The timing suites of `bench`, and the description of the machine."""

import gc
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from depth_completion_ros.cli.bench.scenes import generate_benchmark_frame, write_benchmark_bag
from depth_completion_ros.cli.bench.timing import TimingRow, summarize_times, time_calls
from depth_completion_ros.cli.run.command import run_recording
from depth_completion_ros.cli.run.result_writer import OutputOptions
from depth_completion_ros.completer import DepthCompleter, load_model
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.geometry.projection import project_frame, project_returns
from depth_completion_ros.inference.backends.agreement import generate_probe_frame
from depth_completion_ros.inference.backends.device import choose_device
from depth_completion_ros.inference.estimator import Model
from depth_completion_ros.models.checkpoint import list_shipped_models
from depth_completion_ros.models.guidance.grm import FrequencyGuidedConv
from depth_completion_ros.models.network import DepthNetwork
from depth_completion_ros.models.presets import PRESETS, build_model
from depth_completion_ros.ros.session import require_ros

_TRAINING_BATCH_SIZE = 2
_FIRST_FRAME_SCRIPT = """
import sys
from depth_completion_ros import DepthCompleter
from depth_completion_ros.cli.bench.scenes import generate_benchmark_frame
DepthCompleter(*sys.argv[1:3]).complete_frame(generate_benchmark_frame(*map(int, sys.argv[3:]))).depth
print(flush=True)
"""


def describe_machine(device_name: str) -> dict[str, Any]:
    """Return the hardware and library versions. For a CPU, a matmul's time makes machines comparable."""
    device = choose_device(device_name)
    machine: dict[str, Any] = {"device": f"CPU ({platform.machine()})", "python": platform.python_version()}
    for name in ("torch", "triton", "numba", "numpy"):
        machine.update((package.name, package.version) for package in metadata.distributions(name=name))
    machine["threads"] = torch.get_num_threads()
    if device.type == "cuda":
        return machine | {"device": torch.cuda.get_device_name(device)}
    matrix = torch.rand(2048, 2048)
    return machine | {"matmul_2048_ms": round(time_calls("", lambda: matrix @ matrix, 0)["p50_ms"], 1)}


def load_benchmark_model(name: str) -> Model:
    """Load the model `name`. A preset without shipped weights gets random weights."""
    return build_model(name) if _is_untrained_preset(name) else load_model(name)


def run_suite(
    suite: str, model: str, device: str, case: tuple[int, int, int], duration_s: float
) -> Iterator[TimingRow]:
    """Yield a row for each stage of `suite`. `case` is the image width, the height and the point count."""
    if suite in ("node", "start") and _is_untrained_preset(model):
        raise InputError(f"the {suite} benchmark needs a checkpoint, and {model} has no shipped weights")
    width, height, point_count = case
    # The clouds differ in size, as a real LiDAR's do.
    frames = [
        generate_benchmark_frame(width, height, point_count - point_count * seed // 100, seed)
        for seed in range(3)
    ]
    if suite == "training":
        rows = [_time_training_step(model, device, frames[0], duration_s, flag) for flag in (False, True)]
    elif suite == "node":
        require_ros("timing the node")
        from depth_completion_ros.cli.bench.node_timing import measure_node

        rows = [summarize_times(*stage) for stage in measure_node(frames, model, device).items()]
    elif suite == "start":
        rows = [_time_startup(model, device, case)]
    else:
        rows = _time_completer(suite, model, device, frames, duration_s)
    interface = "complete_frame" if suite == "frame" else suite
    for row in rows:
        yield {"size": f"{width}x{height}", "points": point_count, "interface": interface, **row}


def _is_untrained_preset(name: str) -> bool:
    return name in PRESETS and name not in list_shipped_models()


def _time_completer(
    suite: str, model: str, device: str, frames: Sequence[Frame], duration_s: float
) -> list[TimingRow]:
    """Time `run`, `complete_frame` or `complete`. The first row also has the memory use and the backend."""
    completer = DepthCompleter(build_model(model) if _is_untrained_preset(model) else model, device)
    if suite == "run":
        rows = [_time_run(completer, frames)]
    elif suite == "frame":
        inputs = cycle(frames)
        rows = _time_api_call(completer, lambda: completer.complete_frame(next(inputs)), duration_s)
        rows.append(time_calls("project", lambda: project_returns(next(inputs)), duration_s / 4))
    else:
        arrays = cycle([(frame.image, project_frame(frame)[1]) for frame in frames])
        rows = _time_api_call(completer, lambda: completer.complete(*next(arrays)), duration_s)
    rows[0].update(host_mib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    rows[0].update(path=completer.description)
    if completer.device.type == "cuda":
        rows[0].update(gpu_mib=torch.cuda.memory_reserved(completer.device) / 2**20)
    completer.reset()
    gc.collect()
    return rows


def _time_api_call(completer: DepthCompleter, call: Callable[[], Any], duration_s: float) -> list[TimingRow]:
    """Time `call` from host memory to host memory, and the estimator with its device transfers."""
    call()
    completer.wait_until_tuned()
    call_row = time_calls("whole call", lambda: call().depth, duration_s)
    probe = generate_probe_frame(completer.backend_selector.recent_sizes[-1])
    return [call_row, time_calls("estimator", lambda: completer.backend_selector(*probe), duration_s / 4)]


def _time_run(completer: DepthCompleter, frames: Sequence[Frame]) -> TimingRow:
    """Time the interval between the results of `run`, with its default outputs, on a bag of `frames`."""
    completer.complete_frame(frames[0])
    completer.wait_until_tuned()
    with tempfile.TemporaryDirectory() as directory:
        write_benchmark_bag(Path(directory, "bag"), frames)
        summary = run_recording(Path(directory, "bag"), completer, OutputOptions(Path(directory, "out")))
    percentiles = {"p50_ms": summary.frame_ms_p50, "p99_ms": summary.frame_ms_p99}
    return {"stage": "frame to frame", **percentiles, "runs": summary.frames}


def _time_startup(model: str, device: str, case: tuple[int, int, int]) -> TimingRow:
    """Time a new Python process until its first depth, with the cache in its current state."""
    command = [sys.executable, "-c", _FIRST_FRAME_SCRIPT, model, device, *map(str, case)]
    start_s = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        if process.stdout and process.stdout.readline():
            return summarize_times("start to first depth", [1000 * (time.perf_counter() - start_s)])
    raise subprocess.CalledProcessError(process.returncode, command)


def _time_training_step(
    model: str, device_name: str, frame: Frame, duration_s: float, literal: bool
) -> TimingRow:
    """Time an eager Adam step (bf16 on a GPU). With `literal`, FGDC evaluates the paper's equations."""
    network = load_benchmark_model(model)
    if not isinstance(network, DepthNetwork):
        raise InputError("the training benchmark needs a network, and classical has none")
    device = choose_device(device_name)
    is_cuda = device.type == "cuda"
    layout = torch.channels_last if is_cuda else torch.contiguous_format
    network = network.to(device, memory_format=layout).train()  # type: ignore[call-overload]
    for module in network.modules():
        if literal and isinstance(module, FrequencyGuidedConv):
            module.forward = module.literal  # type: ignore[method-assign]
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True)
    repeats = (_TRAINING_BATCH_SIZE, 1, 1, 1)
    image = torch.tensor(frame.image, device=device).permute(2, 0, 1).repeat(repeats) / 255
    sparse = torch.tensor(project_frame(frame)[1], device=device).repeat(repeats)

    def run_step() -> float:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=is_cuda):
            loss = ((network(image, sparse) - sparse) * (sparse > 0)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    row = time_calls("literal step" if literal else "step", run_step, duration_s)
    return row | {"gpu_mib": torch.cuda.max_memory_allocated(device) / 2**20 if is_cuda else None}
