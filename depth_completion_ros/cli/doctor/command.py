"""`depth-completion doctor`: diagnoses a recording or the live topics."""

import glob
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from depth_completion_ros.cli import options
from depth_completion_ros.cli.doctor.examination import DoctorReport, examine
from depth_completion_ros.cli.options import SourceOptions
from depth_completion_ros.cli.terminal import print_json, print_lines
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.output import OutputFile
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.ros.session import require_ros
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.progress import JobMonitor, monitor_job

_LIVE_DURATION_S = 5.0
_RECORDED_DURATION_S = 30.0
_DEFAULT_DURATION_TEXT = f"{_LIVE_DURATION_S:g} live, {_RECORDED_DURATION_S:g} recorded"


@options.add_source_options
def command(
    inputs: SourceOptions,
    source: Annotated[Path | None, typer.Argument(help="A recording. Omit it for the live topics.")] = None,
    seconds: Annotated[
        float | None,
        typer.Option(min=0.1, help="The duration to check.", show_default=_DEFAULT_DURATION_TEXT),
    ] = None,
    overlay: Annotated[
        Path | None,
        typer.Option("--overlay", "--out", help="The overlay's path.", show_default="overlay[_N].png"),
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Check topics, clocks, TF, calibration and GPU, print each fault's fix, and save a LiDAR overlay.

    Exits with 1 if a fault prevents depth.
    """
    for number in count(1):
        path = overlay or Path(f"overlay_{number}.png" if number > 1 else "overlay.png")
        # Live, only the node knows whether there are several cameras.
        camera_paths = _find_camera_overlays(path) if source is None or len(inputs.images) > 1 else []
        if overlay or overwrite or not (path.exists() or camera_paths):
            break
    for output_path in (path, *camera_paths):
        OutputFile(output_path, (".png", ".jpg"), overwrite, [source])

    with monitor_job("Examining") as monitor:
        if source is None:
            report = _examine_live_graph(inputs, seconds or _LIVE_DURATION_S, path, monitor)
        else:
            with open_recording(source) as recording:
                report = examine(recording, inputs, seconds or _RECORDED_DURATION_S, path, monitor)

    from depth_completion_ros.inference.backends.device import choose_device  # imports torch

    try:
        report.device = str(choose_device(device))
    except InputError as error:
        report.add_faults(Fault.from_error(error, "no_gpu"))

    if as_json:
        print_json(report)
    else:
        print_lines(*report.format_lines())
    if not report.healthy:
        raise typer.Exit(1)


def _find_camera_overlays(overlay: Path) -> list[Path]:
    """Return the existing files named like `overlay` with a _CAMERA suffix, but not a _NUMBER suffix."""
    paths = overlay.parent.glob(f"{glob.escape(overlay.stem)}_*{glob.escape(overlay.suffix)}")
    return [path for path in paths if not path.stem[len(overlay.stem) + 1 :].partition("_")[0].isdigit()]


def _examine_live_graph(
    inputs: SourceOptions, duration_s: float, overlay: Path, monitor: JobMonitor
) -> DoctorReport:
    """Check the live topics. Options that were not given default to the running node's parameters."""
    require_ros("doctor")
    from depth_completion_ros.cli.doctor.live_graph import LiveGraph  # imports rclpy

    with LiveGraph(duration_s) as graph:
        report = examine(graph, inputs.apply_defaults(graph.node_inputs), duration_s, overlay, monitor)
        if graph.rediscover():
            monitor.log("info", "A node or a topic was discovered meanwhile, so the examination starts again")
            report = examine(graph, inputs.apply_defaults(graph.node_inputs), duration_s, overlay, monitor)
        report.notes.insert(0, graph.note)
        faults = graph.faults
    if any(fault.code == "no_publisher" for fault in faults):  # more specific than a missing topic
        report.faults = [fault for fault in report.faults if fault.code != "topics"]
    report.add_faults(*faults)
    return report
