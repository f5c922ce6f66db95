"""`depth-completion demo`."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from depth_completion_ros.cli import options
from depth_completion_ros.cli.terminal import print_lines
from depth_completion_ros.io.output import OutputDirectory, build_numbered_pattern
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.ros.session import require_ros
from depth_completion_ros.utils.progress import monitor_job


def command(
    source: Annotated[
        Path | None, typer.Argument(help="A bag or a KITTI raw drive.", show_default="a generated street")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The output directory.", show_default="a new one in demo_output/")
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(min=1, help="The number of scans to replay.", show_default="8 generated, 50 recorded"),
    ] = None,
    rate: Annotated[
        float, typer.Option(min=0.01, max=100, help="Replay speed. The default suits a CPU.")
    ] = 0.25,
    model: options.Model = "default",
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Replay a recording over DDS into the node, and save images of its input and output. Needs ROS 2."""
    require_ros("demo")
    from depth_completion_ros.cli.demo.replay import replay_into_node

    out = out or next(path for n in itertools.count(1) if not (path := Path("demo_output", str(n))).exists())
    patterns = [build_numbered_pattern(name, ".png") for name in ("depth", "pictures")]
    with tempfile.TemporaryDirectory() as temporary_directory:
        bag = source or Path(temporary_directory, "street")
        output = OutputDirectory(out, "demo", patterns, overwrite, [bag])
        if source is None:
            typer.echo("Generating a street...", err=True)
            from depth_completion_ros.cli.demo.street_bag import generate_street_bag  # imports torch

            generate_street_bag(bag, frames or 8)
        with output, open_recording(bag) as recording, monitor_job("Replaying") as monitor:
            parameters = {"model": model, "device": device}
            frame_count, diagnostics = replay_into_node(
                recording, output, parameters, rate, frames or 50, monitor
            )
    image_directory = str(output.path / "pictures")
    if as_json:
        summary = {"frames": frame_count, "pictures": image_directory, "diagnostics": diagnostics}
        print(json.dumps(summary, indent=2))
        return
    print_lines(
        "The node turned {clouds_published} of {clouds_received} scans into depth.".format(**diagnostics),
        f"Images, with the input above and the output below: {image_directory}",
    )
