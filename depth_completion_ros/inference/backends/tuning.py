"""Times every installed backend, and stores the fastest that agrees with the reference.

Each trial runs in a child process, so that it can be killed at the timeout, and so that a compiler that
crashes or patches torch cannot affect the caller.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from depth_completion_ros.inference.backends import tuning_cache
from depth_completion_ros.inference.backends.agreement import (
    compute_reference_maps,
    generate_probe_frame,
    require_agreement,
)
from depth_completion_ros.inference.backends.registry import (
    CPU,
    REFERENCE,
    Size,
    list_cpu_backends,
    list_gpu_backends,
    summarize_error,
)
from depth_completion_ros.inference.estimator import Model
from depth_completion_ros.models.checkpoint import load_checkpoint, save_checkpoint
from depth_completion_ros.models.classical import ClassicalModel

TIMED_FRAME_COUNT = 20
PROGRESS_INTERVAL_S = 20.0


class Trial(NamedTuple):
    """A backend's name, with its median time per frame or the cause of its failure."""

    path: str
    frame_ms: float | None
    failure: str = ""


def list_candidates(device: torch.device) -> list[str]:
    """List the backends to try. Compilers come last, so that a short timeout still gives a result."""
    if device == CPU:
        return [backend.name for backend in list_cpu_backends() if backend is not REFERENCE]
    graphs = [backend.name for backend in list_gpu_backends(device) if not backend.supports_any_size]
    return graphs + tuning_cache.list_installed_compilers()


def tune(
    model: Model, device: torch.device, size: Size, timeout_s: float, report_progress: Callable[[str], None]
) -> list[Trial]:
    """Try each backend at `size` (height, width), store the fastest, and return the trials, fastest first.

    `timeout_s` bounds all trials together. `report_progress` is called with lines of text.
    """
    deadline = time.monotonic() + timeout_s
    entry = tuning_cache.TuningCache(model, device).get_directory(size)
    entry.parent.mkdir(parents=True, exist_ok=True)
    names = list_candidates(device)
    with tempfile.TemporaryDirectory(dir=entry.parent) as staging:
        weights = ""
        if not isinstance(model, ClassicalModel):
            weights = f"{staging}/model.safetensors"
            save_checkpoint(model, weights)
        trials = []
        for index, name in enumerate(names):
            label = f"{size[1]}x{size[0]}, {name} ({index + 1} of {len(names)})"
            job = {"weights": weights, "device": str(device), "size": size, "name": name}
            trial = _run_trial_in_child(job, Path(staging, name), deadline, label, report_progress)
            report_progress(f"{label}: {trial.failure or f'{trial.frame_ms:.2f} ms'}")
            trials.append(trial)
        trials.sort(key=lambda trial: trial.frame_ms or float("inf"))
        if not trials[0].failure:
            Path(staging, trials[0].path, "choice").write_text(trials[0].path)
            shutil.rmtree(entry, ignore_errors=True)
            Path(staging, trials[0].path).rename(entry)
    return trials


def _run_trial_in_child(
    job: dict[str, Any], directory: Path, deadline: float, label: str, report_progress: Callable[[str], None]
) -> Trial:
    directory.mkdir()
    start_s = time.monotonic()
    report_progress(f"{label}: starting")
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(job), str(directory)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        ) as child,
    ):
        while child.poll() is None:
            if (remaining_s := deadline - time.monotonic()) <= 0:
                child.kill()
                return Trial(job["name"], None, "the time limit was reached")
            try:
                child.wait(min(remaining_s, PROGRESS_INTERVAL_S))
            except subprocess.TimeoutExpired:
                report_progress(f"{label}: {time.monotonic() - start_s:.0f} s so far")
    if not (directory / "trial").exists():
        last_line = (directory / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        return Trial(job["name"], None, f"its process exited with status {child.returncode}: {last_line}")
    return Trial(*json.loads((directory / "trial").read_text()))


def _run_trial(job: dict[str, Any], directory: Path) -> Trial:
    name = job["name"]
    device = torch.device(job["device"])
    size = job["size"][0], job["size"][1]
    model = load_checkpoint(job["weights"]) if job["weights"] else ClassicalModel()
    frame = generate_probe_frame(size)
    try:
        if name in tuning_cache.COMPILERS:
            tuning_cache.call_compiler(name, "build_artifact", directory, device, model, size)
        runner = tuning_cache.resolve_backend(name, device, directory).create_runner(model, size)
        require_agreement(runner(*frame), compute_reference_maps(model, size))
    except Exception as error:  # Drivers and compilers share no exception class.
        return Trial(name, None, summarize_error(error))
    times_s = timeit.repeat(lambda: runner(*frame), number=1, repeat=TIMED_FRAME_COUNT)
    return Trial(name, 1000 * statistics.median(times_s))


def _exit_with_parent() -> None:
    """Exit when standard input closes, which happens however the parent exits."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    result = _run_trial(json.loads(sys.argv[1]), Path(sys.argv[2]))
    Path(sys.argv[2], "trial").write_text(json.dumps(result))
