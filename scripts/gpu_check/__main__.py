"""Runs every GPU check within ten minutes, and writes one report. Exits with 1 unless all of them pass."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch

from depth_completion_ros import __version__
from scripts.gpu_check.runner import Check, CheckResult, format_report, run_check

COMPILATION_TIMEOUT_S = 390.0
"""The limit for the concurrent checks, which spend most of their time compiling."""
TOTAL_TIMEOUT_S = 570.0
TRAINING_STEPS = 300
LIBRARIES = ("torch", "triton", "numpy", "numba", "onnxruntime", "onnxruntime-gpu", "rclpy", "ros-rclpy")
PYTHON = (sys.executable, "-u", "-m")
COMMAND = (*PYTHON, "depth_completion_ros")


def describe_environment(device: str) -> dict[str, str]:
    """Return the hardware and the versions that a bug report needs."""
    environment = {"depth_completion_ros": __version__, "device": device}
    if shutil.which("nvidia-smi"):
        query = [
            "nvidia-smi",
            "--query-gpu=name,compute_cap,memory.total,driver_version",
            "--format=csv,noheader",
        ]
        environment["GPU"] = " ".join(subprocess.run(query, capture_output=True, text=True).stdout.split())
    environment["system"] = f"{platform.platform()}, {os.cpu_count()} CPUs"
    environment["Python"] = platform.python_version()
    environment["CUDA"] = str(torch.version.cuda)
    return environment | {x.name: x.version for name in LIBRARIES for x in metadata.distributions(name=name)}


def run_checks(device: str, output_directory: Path, work_directory: Path) -> list[CheckResult]:
    """Run the checks that compile concurrently, and then those that measure time one after another."""
    start_s = time.monotonic()
    bag = str(work_directory / "street")
    training = [f"device={device}", f"out={work_directory / 'run'}", "log.tensorboard=false", "log.every=50"]
    training += ["schedule.seconds=0", f"schedule.steps={TRAINING_STEPS}", "data.batch_size=4"]
    concurrent_checks = [
        Check("tests", [*PYTHON, "pytest", "-q", "-m", "gpu", "-n", "3", "--tb=short", "--disable-warnings"]),
        Check("backends", [*PYTHON, "scripts.gpu_check.compare_backends", device, bag]),
        Check("training", [*COMMAND, "train", "synthetic", *training]),
    ]
    demo = ["--out", str(output_directory / "node"), "--rate", "1", "--json"]
    serial_checks = [
        Check("tuning", [*COMMAND, "tune", "--device", device]),
        Check("live node", [*COMMAND, "demo", bag, "--device", device, *demo]),
        Check("frame timings", [*COMMAND, "bench", "complete", "frame", "--device", device]),
        Check("node timings", [*COMMAND, "bench", "node", "--device", device]),
    ]
    with ThreadPoolExecutor() as pool:
        deadline_s = start_s + COMPILATION_TIMEOUT_S
        results = list(pool.map(lambda x: run_check(x, deadline_s, output_directory), concurrent_checks))
    for index, check in enumerate(serial_checks):
        # Half of the remaining time is reserved, so that a check that hangs cannot starve the later ones.
        remaining_s = start_s + TOTAL_TIMEOUT_S - time.monotonic()
        timeout_s = remaining_s if index == len(serial_checks) - 1 else remaining_s / 2
        results.append(run_check(check, time.monotonic() + timeout_s, output_directory))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N. cpu rehearses the checks.")
    parser.add_argument("--out", type=Path, help="A new output directory. Default: one in gpu_check_output/.")
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"No GPU: torch {torch.__version__} finds no CUDA device. Check the driver with nvidia-smi.")
    output_directory = arguments.out or Path("gpu_check_output", time.strftime("%Y%m%d-%H%M%S"))
    if output_directory.exists():
        sys.exit(f"{output_directory} exists already; name a new output directory.")
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as work_directory:
        # The user's tuning results are neither used nor replaced.
        os.environ["XDG_CACHE_HOME"] = work_directory
        results = run_checks(arguments.device, output_directory, Path(work_directory))
    report_path = output_directory / "report.md"
    report_path.write_text(format_report(describe_environment(arguments.device), results))
    print(f"Wrote {report_path}")
    sys.exit(any(result.status != "passed" for result in results))


if __name__ == "__main__":
    main()
