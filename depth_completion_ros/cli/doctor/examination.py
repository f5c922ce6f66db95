"""Checks whether a recording or the live ROS graph can produce depth."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from depth_completion_ros.calibration.alignment.result import AlignmentResult
from depth_completion_ros.cli.options import SourceOptions
from depth_completion_ros.cli.source import FrameSource
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.io.visualization import draw_overlay
from depth_completion_ros.pipeline.camera_pipeline import CameraPipeline
from depth_completion_ros.pipeline.camera_settings import prefix_camera_name
from depth_completion_ros.pipeline.pending_frame import PendingFrame
from depth_completion_ros.recordings import Recording
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.progress import JobMonitor

# The overlay uses this frame, or the last one if there are fewer. Earlier ones may precede the motion data.
_OVERLAY_FRAME_NUMBER = 5
_REPORTED_STATES = {"unknown": "unknown", "aligned": "aligned"}  # the others are reported as misaligned


@dataclass
class DoctorReport:
    """The `--json` output. A pairing error is the difference between a cloud's stamp and its image's."""

    source: str
    healthy: bool = False
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    topics: list[str] = field(default_factory=list)
    received: dict[str, int] = field(default_factory=dict)
    frames: int = 0
    drops: dict[str, int] = field(default_factory=dict)
    pairing_error_ms_p50: float | None = None
    pairing_error_ms_max: float | None = None
    returns_in_view: int | None = None
    alignment: dict[str, str] = field(default_factory=dict)
    """aligned, misaligned or unknown, for each pair of camera and LiDAR."""
    sensors_agree: bool | None = None
    """Whether all pairs agree, after any correction that is applied. None if that cannot be determined."""
    device: str | None = None
    overlay: str | None = None

    def add_faults(self, *faults: Fault) -> None:
        """Append the `faults` that are not listed yet, and update `healthy`."""
        self.faults += [fault for fault in faults if str(fault) not in map(str, self.faults)]
        self.healthy = self.frames > 0 and not any(fault.blocking for fault in self.faults)

    def format_lines(self) -> Iterator[str]:
        """Yield the report as lines of text."""
        pairing_errors = f"median {self.pairing_error_ms_p50} ms, worst {self.pairing_error_ms_max} ms"
        rows = {
            "Source": self.source,
            "Topics": ", ".join(self.topics),
            "Received": ", ".join(f"{count} {kind}" for kind, count in self.received.items()),
            "Frames": self.topics and str(self.frames),
            "Pairing": self.frames and pairing_errors,
            "Dropped": ", ".join(f"{count} {cause}" for cause, count in self.drops.items()),
            "In view": self.returns_in_view and f"{self.returns_in_view} returns",
            "Edges": self.frames and ", ".join(f"{pair} {state}" for pair, state in self.alignment.items()),
            "Device": self.device,
            "Overlay": self.overlay and f"{self.overlay} (the points should follow the image's edges)",
        }
        yield from (f"{name:<9}{value}" for name, value in rows.items() if value)
        yield from (f"{'Note':<9}{note}" for note in self.notes)
        for fault in self.faults:
            yield f"{'PROBLEM' if fault.blocking else 'Warning':<9}{fault.cause}"
            if fault.fix:
                yield f"{'  Fix':<9}{fault.fix}"
        if not self.healthy:
            yield "Fix the problems above for depth."
        elif self.sensors_agree:
            yield "Depth can be made from this source."
        elif self.sensors_agree is None:
            yield (
                "No fault prevents depth, but the check cannot tell whether the camera and the LiDAR agree. "
                "Inspect the overlay, or examine at least 10 s of motion in daylight with check_alignment."
            )
        else:
            yield "The camera and the LiDAR do not agree, so depth is wrong: see the warnings above."


def examine(
    recording: Recording, inputs: SourceOptions, duration_s: float, overlay_path: Path, monitor: JobMonitor
) -> DoctorReport:
    """Run the pipeline on the first `duration_s` seconds, and write each camera's overlay."""
    report = DoctorReport(str(recording.path), notes=list(recording.warnings))
    try:
        # The report contains the pipeline's log, so the source gets a silent monitor.
        source = FrameSource(recording, inputs, JobMonitor(stop=monitor.stop), allow_multiple_cameras=True)
    except InputError as error:
        report.add_faults(Fault.from_error(error, "topics"))
        return report

    errors_ms: list[float] = []
    frame_counts: Counter[str] = Counter()
    overlay_frames = {}
    with closing(source.read_pending_frames(duration_s)) as frames:
        for pending in frames:
            monitor.update_progress(source.recorder.received["cloud"], source.expected_cloud_count)
            errors_ms.append(1000 * pending.pairing_error_s)
            frame_counts[pending.camera_name] += 1
            if frame_counts[pending.camera_name] <= _OVERLAY_FRAME_NUMBER:
                overlay_frames[pending.camera_name] = pending

    image_count = sum(recorder.received["image"] for recorder in source.pipeline.recorders)
    report.received = {"image": image_count, "cloud": source.recorder.received["cloud"]}
    report.topics = source.topic_names
    report.frames = len(errors_ms)
    report.drops = source.drops
    if errors_ms:
        report.pairing_error_ms_p50 = round(float(np.median(errors_ms)), 1)
        report.pairing_error_ms_max = round(max(errors_ms), 1)
    report.notes += source.topics.notes
    if source.corrupt_message_count:
        report.notes.append(f"{source.corrupt_message_count} message(s) are corrupt, and are skipped.")
    agreements = set()
    for camera, camera_pipeline in source.pipeline.camera_pipelines.items():
        recorder = camera_pipeline.recorder
        recoveries = [f"Earlier, and since recovered: {fault}" for fault in recorder.past_faults]
        report.notes += [prefix_camera_name(camera, note) for note in (*recorder.notes, *recoveries)]
        for topic, result in camera_pipeline.alignment.conclusions.items():
            report.alignment[prefix_camera_name(camera, topic)] = _REPORTED_STATES.get(
                result.state, "misaligned"
            )
            agreements.add(_determine_agreement(result, camera_pipeline))
        for fault in recorder.faults:
            report.add_faults(replace(fault, cause=prefix_camera_name(camera, fault.cause)))
        if camera in overlay_frames:
            path = overlay_path.with_stem(f"{overlay_path.stem}_{camera}") if camera else overlay_path
            _write_overlay(overlay_frames[camera], path, report)
        elif (camera or not recording.live) and not any(fault.blocking for fault in recorder.faults):
            report.add_faults(Fault.from_error(source.build_no_frames_error(camera)))
    report.sensors_agree = False if False in agreements else None if None in agreements else True
    report.add_faults()  # updates `healthy` when there is no fault
    return report


def _determine_agreement(result: AlignmentResult, camera: CameraPipeline) -> bool | None:
    """Return whether the output of `camera` is aligned with the LiDAR of `result`, or None if unknown."""
    if result.state == "corrected":
        is_offset_applied = not result.time_offset_s or camera.alignment.get_time_offset_s(camera.settings)
        return bool(camera.settings.correct_alignment and is_offset_applied)
    return {"aligned": True, "refuted": False}.get(result.state)


def _write_overlay(pending: PendingFrame, path: Path, report: DoctorReport) -> None:
    try:
        frame = pending.decode()
    except InputError as error:
        report.add_faults(Fault.from_error(error, "bad_image"))
        return
    sparse_m, _ = project_frame(frame)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_rgb(path, draw_overlay(frame.camera.rectify(frame.image), sparse_m))
    report.returns_in_view = (report.returns_in_view or 0) + int(np.count_nonzero(sparse_m))
    report.overlay = ", ".join(filter(None, (report.overlay, str(path))))
