"""Compares every backend of a device with the CPU on the demo's street, and writes that street as a bag."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from depth_completion_ros.cli.demo.street_bag import write_drive
from depth_completion_ros.completer import DepthCompleter, Result
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.inference.backends import tuning_cache
from depth_completion_ros.inference.backends.registry import summarize_error
from depth_completion_ros.training.simulator.drive import generate_drive

SIZE = (352, 1216)
"""The size that `bench` uses, so that one compilation serves both."""
DEPTH_TOLERANCE = 0.005
"""The mean relative difference of the published depth."""
MASK_TOLERANCE = 0.02
"""The fraction of pixels that only one of two results masks."""


def compare_results(actual: list[Result], expected: list[Result]) -> tuple[float, float]:
    """Return the worst frame's mean relative depth difference, and its fraction of differing mask pixels."""
    pairs = [(a.depth, b.depth) for a, b in zip(actual, expected, strict=True)]
    depth_error = np.max([np.nanmean(np.abs(a / b - 1)) for a, b in pairs])
    return float(depth_error), float(np.max([np.mean(np.isnan(a) != np.isnan(b)) for a, b in pairs]))


def main(device: str, bag: str) -> None:
    drive = generate_drive(frames=8, size=SIZE, seed=7)
    write_drive(drive, Path(bag))
    (fx, _, cx), (_, fy, cy), _ = drive.intrinsics.tolist()
    camera = Camera(SIZE[1], SIZE[0], fx, fy, cx, cy)
    frames = [Frame(x.image, camera, (Scan(x.points, drive.camera_from_lidar),)) for x in drive.frames]
    expected = list(map(DepthCompleter(device="cpu").complete_frame, frames))

    completer = DepthCompleter(device=device)
    selector = completer.backend_selector
    backends = {backend.name: backend for backend in selector.backends}
    compilers = [] if device == "cpu" else tuning_cache.list_installed_compilers()
    failure_count = 0
    for name in [*backends, *compilers]:
        with tempfile.TemporaryDirectory() as directory:
            try:
                if name in compilers:
                    arguments = Path(directory), selector.device, selector.model, SIZE
                    tuning_cache.call_compiler(name, "build_artifact", *arguments)
                    backends[name] = tuning_cache.resolve_backend(name, selector.device, Path(directory))
                selector.backends = [backends[name]]  # No fallback can hide a failure.
                depth_error, mask_error = compare_results(
                    list(map(completer.complete_frame, frames)), expected
                )
            except Exception as error:  # Drivers and compilers share no exception class.
                print(f"{name}: FAILED: {summarize_error(error)}")
                failure_count += 1
                continue
        is_close = depth_error <= DEPTH_TOLERANCE and mask_error <= MASK_TOLERANCE
        failure_count += not is_close
        status = "agrees" if is_close else "DISAGREES"
        print(f"{name}: {status}: depth differs by {depth_error:.3%}, the mask in {mask_error:.3%} of pixels")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
