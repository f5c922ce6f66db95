"""`depth-completion label`: writes a training set with accumulated LiDAR labels from a recording."""

import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from depth_completion_ros.cli import options, terminal
from depth_completion_ros.cli.alignment_pass import apply_alignment_pass
from depth_completion_ros.cli.label.accumulation import PosedFrame, accumulate_labels
from depth_completion_ros.cli.source import FrameSource, RefutedGeometryError
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.io.depth_png import write_depth_png
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.io.output import OutputDirectory, build_numbered_pattern
from depth_completion_ros.io.visualization import draw_overlay
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.prefetch import prefetch_items
from depth_completion_ros.utils.extras import require_modules
from depth_completion_ros.utils.progress import monitor_job

_SUFFIXES = dict(image=".png", sparse=".png", groundtruth=".png", calibration=".json", preview=".jpg")


@dataclass(frozen=True)
class LabelSummary:
    """The result of `label`. The fields are the keys of --json. Shares are fractions of written pixels."""

    frames: int
    unaligned_frames: int
    sparse_share: float
    labelled_share: float
    drops: dict[str, int]
    damaged_messages: int
    interrupted: bool
    seconds: float


@options.add_source_options
def command(
    inputs: options.SourceOptions,
    source: options.Source,
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("labels"),
    neighbor_count: Annotated[
        int, typer.Option("--neighbours", min=1, max=50, help="Scans to accumulate on each side of a frame.")
    ] = 5,
    stride: Annotated[int, typer.Option("--every", min=1, help="Label one frame in this many.")] = 1,
    start: options.Start = 0.0,
    end: options.End = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Create a training set from a bag or drive by accumulating registered scans, without ground truth."""
    require_modules("label", "small_gicp")
    from depth_completion_ros.cli.label.registration import register_frames  # Imports that extra.

    start_time_s = time.perf_counter()
    frame_count = unaligned_count = 0
    coverage_sums = np.zeros(2)
    with monitor_job("Labeling") as monitor, open_recording(source) as recording:
        frame_source = FrameSource(recording, replace(inputs, start_s=start, end_s=end), monitor)
        patterns = [build_numbered_pattern(name, suffix) for name, suffix in _SUFFIXES.items()]
        output = OutputDirectory(out, "label", patterns, overwrite, [recording.path])
        frames = frame_source.read_frames()
        posed = prefetch_items(register_frames(frames, frame_source.pipeline.settings.deskew), 2)
        with output, output.roll_back_on(RefutedGeometryError), closing(frames), closing(posed):
            apply_alignment_pass(frame_source, monitor)
            for target, neighbors in islice(_iterate_windows(posed, neighbor_count), 0, None, stride):
                if monitor.stop.is_set():
                    break
                if not neighbors:
                    unaligned_count += 1
                    continue
                labels = accumulate_labels(target, neighbors)
                _write_sample(output, target, labels)
                frame_count += 1
                coverage_sums += np.mean(target.visible_depth_m > 0), np.mean(labels > 0)
            if (interrupted := monitor.stop.is_set()) and output.discard_staged_files():
                frame_count = 0
                coverage_sums[:] = 0
    if not frame_count and not interrupted:
        if not unaligned_count:
            raise frame_source.build_no_frames_error()
        cause = f"no scan of {source} could be aligned with another"
        raise InputError(cause, "record consecutive, overlapping scans at most 1 s apart.")

    sparse, labeled = (coverage_sums / max(frame_count, 1)).tolist()
    drops, corrupt_count = dict(frame_source.recorder.drops), frame_source.corrupt_message_count
    elapsed_s = time.perf_counter() - start_time_s
    summary = LabelSummary(
        frame_count, unaligned_count, sparse, labeled, drops, corrupt_count, interrupted, elapsed_s
    )
    if as_json:
        terminal.print_json(summary)
    else:
        text = "Interrupted. " if interrupted else ""
        text += f"Wrote {frame_count} frame(s) to {out} in {elapsed_s:.1f} s."
        text += f" Labels cover {labeled:.1%} of the pixels, and one scan {sparse:.1%}."
        if unaligned_count:
            text += f" Skipped {unaligned_count} frame(s) that could not be aligned."
        terminal.print_lines(text + terminal.format_drop_summary(drops, corrupt_count))
    if interrupted:
        raise typer.Exit(terminal.INTERRUPTED_EXIT_CODE)


def _iterate_windows(
    frames: Iterable[PosedFrame], radius: int
) -> Iterator[tuple[PosedFrame, list[PosedFrame]]]:
    """Yield each frame with the other frames of its segment within `radius` positions, in constant memory."""
    window: deque[PosedFrame | None] = deque([None] * (2 * radius), maxlen=2 * radius + 1)
    for newest in chain(frames, [None] * radius):
        window.append(newest)
        if target := window[radius]:
            others = (frame for frame in window if frame and frame is not target)
            yield target, [frame for frame in others if frame.segment_index == target.segment_index]


def _write_sample(output: OutputDirectory, target: PosedFrame, labels: np.ndarray) -> None:
    """Write the files of `target` and its (H, W) `labels`. The image is last, and marks a complete sample."""
    frame, name = target.frame, target.name
    image = frame.camera.rectify(frame.image)
    if (valid_mask := frame.camera.get_valid_mask()) is not None:
        labels = labels * valid_mask
    calibration = {
        "intrinsics": [float(value) for value in frame.camera.intrinsics],
        "camera_from_lidar": frame.scans[0].camera_from_lidar.tolist(),
    }
    write_atomically(output.add_file("calibration", f"{name}.json"), json.dumps(calibration).encode())
    write_rgb(output.add_file("preview", f"{name}.jpg"), draw_overlay(image, labels))
    write_depth_png(output.add_file("groundtruth", f"{name}.png"), labels)
    write_depth_png(output.add_file("sparse", f"{name}.png"), target.visible_depth_m)
    write_rgb(output.add_file("image", f"{name}.png"), image)
