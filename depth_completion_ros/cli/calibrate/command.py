"""`depth-completion calibrate`: estimates extrinsics and clock offset from a recording and a guess."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from depth_completion_ros.calibration.alignment.image_edges import ImageEdges
from depth_completion_ros.calibration.alignment.sample import ScanSample
from depth_completion_ros.calibration.alignment.solver import (
    MAX_MARGINS,
    CalibrationSolution,
    solve_calibration,
)
from depth_completion_ros.cli import options
from depth_completion_ros.cli.calibrate.output import FILE_NAMES, write_calibration
from depth_completion_ros.cli.source import FrameSource
from depth_completion_ros.cli.terminal import INTERRUPTED_EXIT_CODE, print_json, print_lines
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.output import OutputDirectory
from depth_completion_ros.pipeline.pending_frame import PendingFrame
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.progress import monitor_job

_MIN_SAMPLES, _MAX_SAMPLES = 6, 100
_MIN_SAMPLE_PERIOD_S = 0.09


@options.add_source_options
def command(
    inputs: options.SourceOptions,
    source: options.Source,
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("calibration"),
    seconds: Annotated[float, typer.Option(min=1, help="The duration of the recording to use.")] = 60.0,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Refine the extrinsics and the clock offset from a guess in TF or --extrinsics, without a target.

    Exits with 1 and writes nothing if no extrinsics fit the recording, or if it determines no value.
    """
    input_paths = source, inputs.settings.camera_info_file
    output = OutputDirectory(out, "calibrate", FILE_NAMES, overwrite, input_paths)
    inputs = replace(inputs, settings=inputs.settings.model_copy(update={"check_alignment": False}))
    with monitor_job("Calibrating") as monitor, output, open_recording(source) as recording:
        frame_source = FrameSource(recording, inputs, monitor)
        if len(frame_source.topics.points) > 1:
            raise InputError("this command takes one LiDAR at a time", "give --points once.")
        samples, best_frame = _collect_samples(frame_source, seconds)
        has_translation = best_frame.scans[0].has_translation
        solution = None if monitor.stop.is_set() else _solve_samples(samples, has_translation)
        if solution is None or monitor.stop.is_set():
            raise typer.Exit(INTERRUPTED_EXIT_CODE)
        report = write_calibration(output, frame_source.pipeline, best_frame, solution)
    if as_json:
        print_json(report)
    else:
        print_lines(*report.format_lines())


def _collect_samples(frame_source: FrameSource, duration_s: float) -> tuple[list[ScanSample], PendingFrame]:
    """Return evenly spaced samples of the first `duration_s`, and the best frame.

    That has the most depth edges among those with a linear velocity, if there are any.
    """
    samples: list[ScanSample] = []
    best_frame, best_rank = None, (False, -1)
    period_s = _MIN_SAMPLE_PERIOD_S
    with closing(frame_source.read_pending_frames(duration_s)) as pending_frames:
        for pending in pending_frames:
            time_s = pending.stamp_ns / 1e9
            if samples and abs(time_s - samples[-1].time_s) < period_s:
                continue
            try:
                frame = pending.decode()
            except InputError as error:
                frame_source.drop_frame(Fault.from_error(error, "bad_image"), pending)
                continue
            image_edges = ImageEdges(frame.image, frame.camera)
            samples.append(ScanSample(image_edges, frame.scans[0], time_s, pending.view.resolved.is_kitti))
            rank = pending.scans[0].has_translation, len(samples[-1].edges.weights)
            if rank > best_rank:
                best_frame, best_rank = pending, rank
            if len(samples) > _MAX_SAMPLES:
                samples = samples[::2]
                period_s *= 2
    if best_frame is None:
        raise frame_source.build_no_frames_error()
    # The first frames may precede the motion data, and their zero twist would be mistaken for a standstill.
    moving = [sample for sample in samples if sample.camera_twist.any()]
    return moving if moving and len(samples) - len(moving) <= 2 else samples, best_frame


def _solve_samples(samples: list[ScanSample], has_translation: bool) -> CalibrationSolution:
    """Validate and solve `samples`. Raises InputError if they are unsuitable or no extrinsics fit."""
    if len(samples) < _MIN_SAMPLES:
        cause = f"the recording has {len(samples)} usable frame(s), and {_MIN_SAMPLES} are needed"
        raise InputError(cause, "record 10 to 60 s of driving.")
    if np.ptp([sample.scan.camera_from_lidar for sample in samples], axis=0)[:3].max() > 0.05:
        cause = "the transform between the camera and the cloud's frame changes during the recording"
        raise InputError(cause, "record clouds in the LiDAR's own frame, and keep all joints fixed.")
    solution = solve_calibration(samples, has_translation)
    if solution is None:
        raise InputError(
            "calibration failed: no extrinsics near the guess align the depth edges with the image's edges",
            "check the guess on the overlay of `doctor`, and record in daylight among poles or furniture.",
        )
    if (solution.margins > MAX_MARGINS).all():
        raise InputError(
            "calibration failed: the recording determines no angle, translation or clock offset",
            "record 10 to 60 s with odometry or a twist among poles, cars or furniture, and vary the speed.",
        )
    return solution
