"""`depth-completion run`: dense depth for every frame of a recording."""

import time
from collections import Counter, deque
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from depth_completion_ros.cli import options
from depth_completion_ros.cli.alignment_pass import apply_alignment_pass
from depth_completion_ros.cli.run.result_writer import OutputOptions, ResultWriter, create_output_directory
from depth_completion_ros.cli.source import FrameSource, RefutedGeometryError
from depth_completion_ros.cli.terminal import (
    INTERRUPTED_EXIT_CODE,
    format_drop_summary,
    print_json,
    print_lines,
)
from depth_completion_ros.inference.postprocessing import thresholds
from depth_completion_ros.io.output import OutputDirectory
from depth_completion_ros.pipeline.pipeline import try_complete_frame
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.progress import JobMonitor, monitor_job

if TYPE_CHECKING:
    from depth_completion_ros.completer import DepthCompleter


@dataclass(frozen=True)
class RunSummary:
    """The `--json` output. The percentiles are of the interval between results, reading included."""

    frames: int
    clouds: int
    drops: dict[str, int]
    damaged_messages: int
    interrupted: bool
    seconds: float
    frame_ms_p50: float
    frame_ms_p99: float
    completer: str


@options.add_source_options
def command(
    inputs: options.SourceOptions,
    source: options.Source,
    out: Annotated[Path, typer.Option(help="The output directory.")],
    save_sparse: Annotated[bool, typer.Option("--save-sparse", help="Write the sparse depth too.")] = False,
    previews: Annotated[bool, typer.Option(help="Write a preview image of each frame.")] = True,
    video: Annotated[bool, typer.Option("--video", help="Write the previews as OUT/preview.mp4.")] = False,
    bag: Annotated[bool, typer.Option("--bag", help="Write the node's topics to the bag OUT/bag.")] = False,
    storage: options.Storage = options.StorageName.sqlite3,
    dense: options.Dense = False,
    model: options.Model = "default",
    device: options.Device = "auto",
    min_confidence: options.MinConfidence = thresholds.MIN_CONFIDENCE,
    support_radius: options.SupportRadius = thresholds.SUPPORT_RADIUS,
    working_scale: options.WorkingScale = 0.0,
    start: options.Start = 0.0,
    end: options.End = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Complete every frame of a recording, and write depth PNGs (meters x 256, 0 for masked)."""
    inputs = replace(inputs, start_s=start, end_s=end)
    outputs = OutputOptions(out, save_sparse, previews, video, bag, storage.value, dense, overwrite)
    with open_recording(source) as recording, monitor_job("Completing") as monitor:
        frames = FrameSource(recording, inputs, monitor, allow_multiple_cameras=True)
        directory = create_output_directory(outputs, frames)
        from depth_completion_ros.completer import DepthCompleter  # imports torch, so validate first

        completer = DepthCompleter(model, device, min_confidence, support_radius, working_scale)
        monitor.log("info", f"Completing with {model} on {completer.description}")
        if completer.licence:
            monitor.log("info", f"License of {model}: {completer.licence}")
        summary = _complete_frames(frames, completer, directory, outputs, monitor)

    if as_json:
        print_json(summary)
    else:
        text = f"Wrote {summary.frames} frame(s) to {out} in {summary.seconds:.1f} s."
        text += format_drop_summary(summary.drops, summary.damaged_messages)
        print_lines(f"Interrupted. {text}" if summary.interrupted else text)
    if summary.interrupted:
        raise typer.Exit(INTERRUPTED_EXIT_CODE)


def run_recording(source: Path | str, completer: "DepthCompleter", outputs: OutputOptions) -> RunSummary:
    """Run the command on the recording at `source` with default settings, and print nothing."""
    monitor = JobMonitor()
    with open_recording(source) as recording:
        frames = FrameSource(recording, options.SourceOptions(), monitor)
        return _complete_frames(frames, completer, create_output_directory(outputs, frames), outputs, monitor)


def _complete_frames(
    source: FrameSource,
    completer: "DepthCompleter",
    directory: OutputDirectory,
    outputs: OutputOptions,
    monitor: JobMonitor,
) -> RunSummary:
    """Complete and write every frame.

    Raises InputError if a camera has no frame or its geometry is refuted, before any file is replaced.
    """
    frame_counts: Counter[str] = Counter()
    intervals_ms: deque[float] = deque(maxlen=10_000)
    start_s = time.perf_counter()
    with directory, directory.roll_back_on(RefutedGeometryError):
        apply_alignment_pass(source, monitor)
        previous_s = time.perf_counter()
        with (
            closing(ResultWriter(directory, outputs, source)) as writer,
            closing(source.read_frames()) as frames,
        ):
            for recorded in frames:
                result = try_complete_frame(completer, recorded.frame)
                if isinstance(result, Fault):
                    source.drop_frame(result, recorded.pending)
                    continue
                writer.submit_result(recorded, result)
                frame_counts[recorded.pending.camera_name] += 1
                now_s = time.perf_counter()
                intervals_ms.append(1000 * (now_s - previous_s))
                previous_s = now_s
        interrupted = monitor.stop.is_set()
        failed_cameras = [camera for camera in source.cameras if not frame_counts[camera]]
        if failed_cameras and not interrupted:
            raise source.build_no_frames_error(failed_cameras[0])
        if interrupted and directory.discard_staged_files():
            monitor.log("warning", "The earlier output is kept, because its replacement is incomplete")
            frame_counts.clear()
    p50, p99 = np.percentile(intervals_ms or [0.0], [50, 99])
    return RunSummary(
        frames=frame_counts.total(),
        clouds=source.recorder.received["cloud"],
        drops=source.drops,
        damaged_messages=source.corrupt_message_count,
        interrupted=interrupted,
        seconds=time.perf_counter() - start_s,
        frame_ms_p50=float(p50),
        frame_ms_p99=float(p99),
        completer=completer.description,
    )
