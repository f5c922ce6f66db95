"""`depth-completion tune`."""

import json
import sys
import time
from typing import Annotated

import typer

from depth_completion_ros.cli.options import Device, Json, Model
from depth_completion_ros.errors import InputError
from depth_completion_ros.utils.limits import TUNING_TIMEOUT_S

KITTI_SIZE = (375, 1242)


def command(
    model: Model = "default",
    device: Device = "auto",
    seconds: Annotated[
        float, typer.Option(min=1, help="The time limit for all the trials.")
    ] = TUNING_TIMEOUT_S,
    as_json: Json = False,
) -> None:
    """Find the fastest backend for a model on this machine. Later starts use it.

    On a GPU it tunes for the image sizes of the latest runs, so start the node or `run` once beforehand.
    """
    from depth_completion_ros.completer import load_model
    from depth_completion_ros.inference.backends.device import choose_device
    from depth_completion_ros.inference.backends.tuning import tune
    from depth_completion_ros.inference.backends.tuning_cache import TuningCache

    deadline = time.monotonic() + seconds
    network, torch_device = load_model(model), choose_device(device)
    sizes = TuningCache(network, torch_device).read_sizes() if torch_device.type == "cuda" else [KITTI_SIZE]
    if not sizes:
        raise InputError("no image size is known yet", "start the node or `run` once on this GPU, then tune")
    report = {
        f"{width}x{height}": tune(
            network,
            torch_device,
            (height, width),
            deadline - time.monotonic(),
            lambda text: print(text, file=sys.stderr),
        )
        for height, width in sizes
    }
    fastest = {size: trials[0] for size, trials in report.items() if not trials[0].failure}
    if not fastest:
        raise InputError(f"no backend could be tuned: {next(iter(report.values()))[0].failure}")
    if as_json:
        print(
            json.dumps(
                {size: [trial._asdict() for trial in trials] for size, trials in report.items()}, indent=2
            )
        )
        return
    for size, trial in fastest.items():
        print(f"{size}: kept {trial.path}, at {trial.frame_ms:.2f} ms")
