"""The first pass of `run` and `label`, which estimates the alignment before any frame is written."""

from depth_completion_ros.calibration.alignment.result import AlignmentResult
from depth_completion_ros.cli.source import FrameSource, TimeRange
from depth_completion_ros.utils.progress import JobMonitor

_FIRST_WINDOW_NS = 30 * 10**9
_WINDOW_NS = 10 * 10**9
_LATER_WINDOW_COUNT = 3
_INCONCLUSIVE_STATES = ("unknown", "suspect")


def apply_alignment_pass(source: FrameSource, monitor: JobMonitor) -> None:
    """Estimate the alignment from at most 60 s of `source`, and apply it from the first frame on.

    Raises RefutedGeometryError if the geometry of any camera and LiDAR is refuted. Reading the frames of
    `source` raises it too, if that happens later.
    """
    source.raise_if_refuted = True
    if not (conclusions := source.get_conclusions()):
        return
    monitor.log("info", "Checking the alignment of camera and LiDAR")
    for window in list_windows(source.time_range):
        if pairs := [pair for pair, result in conclusions.items() if not result.is_settled]:
            for pair, result in source.estimate_alignment(window, pairs).items():
                conclusions[pair] = merge_results(conclusions[pair], result)
    # A range that is too short for a result takes the evidence around it.
    window = widen_range(source.time_range, TimeRange(source.recording.start_ns, source.recording.end_ns))
    pairs = [pair for pair, result in conclusions.items() if result.state in _INCONCLUSIVE_STATES]
    if pairs and window != source.time_range:
        for pair, result in source.estimate_alignment(window, pairs).items():
            conclusions[pair] = merge_results(conclusions[pair], result)
    for (camera, topic), result in conclusions.items():
        source.pipeline.camera_pipelines[camera].adopt_alignment({topic: result})


def list_windows(time_range: TimeRange) -> list[TimeRange]:
    """Return the start of `time_range`, and parts of the rest, as a rig may start parked or in the dark."""
    start_ns, end_ns = time_range
    if end_ns - start_ns <= _FIRST_WINDOW_NS + _LATER_WINDOW_COUNT * _WINDOW_NS:
        return [time_range]
    rest_ns = start_ns + _FIRST_WINDOW_NS
    step_ns = (end_ns - rest_ns) // _LATER_WINDOW_COUNT
    starts_ns = [
        rest_ns + index * step_ns + (step_ns - _WINDOW_NS) // 2 for index in range(_LATER_WINDOW_COUNT)
    ]
    return [TimeRange(start_ns, rest_ns), *(TimeRange(ns, ns + _WINDOW_NS) for ns in starts_ns)]


def widen_range(time_range: TimeRange, limits: TimeRange) -> TimeRange:
    """Return `time_range`, extended to the length of one window as far as `limits` allow."""
    if time_range.end_ns - time_range.start_ns >= _WINDOW_NS:
        return time_range
    start_ns = max(limits.start_ns, min((sum(time_range) - _WINDOW_NS) // 2, limits.end_ns - _WINDOW_NS))
    return TimeRange(start_ns, min(start_ns + _WINDOW_NS, limits.end_ns))


def merge_results(earlier: AlignmentResult, later: AlignmentResult) -> AlignmentResult:
    """Return the result that applies to the first frame, of those of two windows."""
    if earlier.state in _INCONCLUSIVE_STATES:
        return earlier if later.state == "unknown" else later
    # A clock offset shows only in motion, whereas a new rotation means that the mount has moved since.
    is_unchanged = earlier.state == "aligned" and not later.rotation_vector.any()
    return later if is_unchanged and later.is_settled and not earlier.is_settled else earlier
