"""The pipeline step that estimates camera-LiDAR alignment, and corrects or rejects scans accordingly."""

import logging
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import numba
import numpy as np

from depth_completion_ros.calibration.alignment.depth_edges import DepthEdges, find_depth_edges
from depth_completion_ros.calibration.alignment.estimator import AlignmentEstimator
from depth_completion_ros.calibration.alignment.image_edges import ImageEdges
from depth_completion_ros.calibration.alignment.result import AlignmentResult
from depth_completion_ros.calibration.alignment.sample import ScanSample, get_camera_twist
from depth_completion_ros.calibration.alignment.thresholds import MAX_TIME_OFFSET_S, MIN_TIME_OFFSET_S
from depth_completion_ros.calibration.alignment.window import SweepEdges
from depth_completion_ros.calibration.camera_model import ResolvedCamera
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Scan
from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline.pending_frame import PendingScan
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.faults import Fault

log = logging.getLogger(__name__)

RETRY_DELAY_S = 1.0
_MAX_RECENT_SCANS = 4
_TIMING_SETTINGS = "clock_offset", "deskew", "readout_time"


class _TimedScan(NamedTuple):
    scan: PendingScan
    time_s: float
    """The time to which the decoded points refer, on the clock of `_SensorPair.time_s`."""


@dataclass
class _SensorPair:
    """The alignment state of one camera and one LiDAR, valid while their calibration is unchanged."""

    estimator: AlignmentEstimator
    last_known_result: AlignmentResult
    camera: Camera | None = None
    extrinsics: np.ndarray | None = None
    """None before the first frame."""
    has_static_extrinsics: bool = False
    stamp_ns: int = 0
    time_s: float = 0.0
    """Elapsed image stamp time, monotonic across backward time jumps."""
    next_sample_s: float = 0.0
    recent_scans: deque[_TimedScan] = field(default_factory=lambda: deque(maxlen=_MAX_RECENT_SCANS))
    """One scan of each sweep since the last sample, including that of the latest frame."""

    @property
    def conclusion(self) -> AlignmentResult:
        result = self.estimator.result
        return self.last_known_result if result.state == "unknown" else result


def _create_pair(result: AlignmentResult | None = None) -> _SensorPair:
    estimator = AlignmentEstimator(result)
    return _SensorPair(estimator, estimator.result)


def _reset_except_refutation(pair: _SensorPair) -> _SensorPair:
    """Return a new pair for the same extrinsics as `pair`, which stay refuted if they are."""
    result = replace(pair.estimator.result, estimate=np.zeros(4))
    reset = _create_pair(result if result.state == "refuted" else None)
    reset.camera, reset.extrinsics, reset.stamp_ns = pair.camera, pair.extrinsics, pair.stamp_ns
    reset.has_static_extrinsics = pair.has_static_extrinsics
    return reset


class AlignmentMonitor:
    """Tracks the alignment of one camera with the LiDAR on each of `cloud_topics`.

    If `live`, samples are processed on a worker thread, so that they delay no frame. Otherwise they are
    processed synchronously, so that results are deterministic.
    """

    def __init__(self, cloud_topics: Sequence[str], live: bool) -> None:
        self.has_external_matching = False
        """Whether message_filters matches by raw stamps, so that no clock correction can apply."""
        self._live = live
        self._pairs = {topic: _create_pair() for topic in cloud_topics}
        self._thread: threading.Thread | None = None
        if live:
            _preload_numba()

    @property
    def states(self) -> dict[str, str]:
        """By cloud topic, the current state for /diagnostics: aligned, misaligned or unknown."""
        states = {topic: pair.estimator.result.state for topic, pair in self._pairs.items()}
        return {topic: s if s in ("unknown", "aligned") else "misaligned" for topic, s in states.items()}

    @property
    def conclusions(self) -> dict[str, AlignmentResult]:
        """By cloud topic, the latest result whose state is not unknown, if there has been one."""
        return {topic: pair.conclusion for topic, pair in self._pairs.items()}

    @property
    def is_settled(self) -> bool:
        """Whether more frames are unlikely to change `conclusions`."""
        return all(result.is_settled for result in self.conclusions.values())

    def adopt_conclusions(self, conclusions: Mapping[str, AlignmentResult]) -> None:
        """Start from the `conclusions` of another monitor, which has seen the same calibration."""
        for topic, result in conclusions.items():
            self._pairs[topic] = _create_pair(result)

    def get_time_offset_s(self, settings: Settings) -> float:
        """Return the amount to add to `settings.clock_offset`. It is 0 unless the LiDARs agree on it."""
        if self.has_external_matching or not (settings.check_alignment and settings.correct_alignment):
            return 0.0
        results = [result for result in self.conclusions.values() if result.state in ("aligned", "corrected")]
        offsets_s = [result.time_offset_s for result in results]
        offset_s = max(offsets_s, key=abs, default=0.0)
        # A LiDAR that was aligned only at rest has no evidence on the clocks.
        others_s = [result.time_offset_s for result in results if result.is_settled or result.time_offset_s]
        return (
            offset_s if all(abs(other_s - offset_s) < 2 * MIN_TIME_OFFSET_S for other_s in others_s) else 0.0
        )

    def reset_if_reconfigured(self, previous: Settings, settings: Settings) -> None:
        """Discard the results that rest on a setting which differs between `previous` and `settings`."""
        if (previous.extrinsics, previous.check_alignment) != (settings.extrinsics, settings.check_alignment):
            self._pairs = {topic: _create_pair() for topic in self._pairs}
        elif any(getattr(previous, name) != getattr(settings, name) for name in _TIMING_SETTINGS):
            self._pairs = {topic: _reset_except_refutation(pair) for topic, pair in self._pairs.items()}

    def correct_scans(
        self,
        scans: Mapping[str, PendingScan],
        image: CameraImage,
        camera: ResolvedCamera,
        settings: Settings,
        time_offset_s: float,
    ) -> tuple[dict[str, PendingScan], dict[str, Fault | None]]:
        """Update the estimates from `image` and `scans` (by cloud topic), and apply their rotations.

        The caller has matched and deskewed them with `time_offset_s` added to `settings.clock_offset`.
        Returns the corrected scans and the fault or None, both by topic. A scan whose fault is blocking is
        omitted.
        """
        if not settings.check_alignment:
            return dict(scans), dict.fromkeys(self._pairs)
        for topic, scan in scans.items():
            self._update_pair(topic, scan, image.stamp_ns, camera.camera, settings)
        pairs = [self._pairs[topic] for topic in scans]
        due_pairs = [pair for pair in pairs if pair.time_s >= pair.next_sample_s]
        if due_pairs and not (self._thread and self._thread.is_alive()):
            samples = [(pair, list(pair.recent_scans), pair.time_s) for pair in due_pairs]
            task = partial(_process_samples, image, camera, time_offset_s, samples)
            for pair in due_pairs:
                pair.recent_scans.clear()
            if self._live:
                # Not a daemon: the interpreter must not finalize in an OpenCV call, and the task is short.
                self._thread = threading.Thread(target=task, name="alignment", daemon=False)
                self._thread.start()
            else:
                task()

        corrected_scans, faults = dict(scans), {}
        for topic, scan in scans.items():
            result = self._pairs[topic].estimator.result
            obstacle = "" if settings.correct_alignment else "correct_alignment is false"
            if result.time_offset_s and not (obstacle or self.get_time_offset_s(settings)):
                has_filter = self.has_external_matching
                obstacle = "sync is not nearest" if has_filter else "the other LiDARs have another offset"
            fault = faults[topic] = result.to_fault(topic, scan.camera_from_lidar, camera, settings, obstacle)
            if fault and fault.blocking:
                del corrected_scans[topic]
            elif settings.correct_alignment and result.rotation_vector.any():
                correction = result.correction
                extrinsics = correction @ scan.camera_from_lidar
                corrected_scans[topic] = replace(scan, camera_from_lidar=extrinsics, correction=correction)
        return corrected_scans, faults

    def _update_pair(
        self, topic: str, scan: PendingScan, stamp_ns: int, camera: Camera, settings: Settings
    ) -> None:
        """Advance the pair of `topic` to `stamp_ns`. A new `camera` or new static extrinsics reset it."""
        pair = self._pairs[topic]
        if pair.extrinsics is not None:
            change = np.abs(scan.camera_from_lidar - pair.extrinsics).max()
            has_new_extrinsics = pair.has_static_extrinsics and change > 1e-3
            if has_new_extrinsics or pair.camera != camera:
                pair = self._pairs[topic] = (
                    _create_pair() if has_new_extrinsics else _reset_except_refutation(pair)
                )
                # This frame is skipped, so a calibration that changes in every frame (zoom) is never sampled.
                pair.next_sample_s = 1e-3
            else:
                pair.has_static_extrinsics = change < 1e-9
                # After a backward jump, no clock offset may pair messages from both sides of it.
                elapsed_s = (stamp_ns - pair.stamp_ns) / 1e9
                pair.time_s += elapsed_s if elapsed_s >= 0 else 2 * MAX_TIME_OFFSET_S
        pair.camera, pair.extrinsics, pair.stamp_ns = camera, scan.camera_from_lidar, stamp_ns
        if pair.recent_scans and pair.recent_scans[-1].scan.sweep is scan.sweep:
            pair.recent_scans.pop()
        reference_ns = scan.sweep.stamp_ns if scan.twist is None else scan.exposure_ns
        delay_s = (reference_ns - settings.get_exposure_ns(stamp_ns)) / 1e9
        pair.recent_scans.append(_TimedScan(scan, pair.time_s + delay_s))


@cache
def _preload_numba() -> None:
    """Compile an empty kernel, so that Numba completes its lazy imports (SciPy included) on this thread.

    On Python 3.14, concurrent first imports of SciPy from two threads raise _DeadlockError.
    """
    numba.njit(lambda: None)()


def _process_samples(
    image: CameraImage,
    resolved: ResolvedCamera,
    time_offset_s: float,
    samples: Sequence[tuple[_SensorPair, list[_TimedScan], float]],
) -> None:
    """Add each (pair, recent scans, time in s) of `samples` to its estimator, and schedule the next one."""
    camera, is_kitti = resolved.camera, resolved.is_kitti
    for pair, _, time_s in samples:
        pair.next_sample_s = time_s + RETRY_DELAY_S
    try:
        image_edges = ImageEdges(image.decode_rgb(), camera)
        for pair, (*earlier, latest), time_s in samples:
            estimator = pair.estimator
            for timed in earlier if estimator.is_searching else ():
                scan = timed.scan.decode(camera)
                estimator.add_sweep(
                    _build_sweep_edges(timed, scan, find_depth_edges(scan, image_edges.camera, is_kitti))
                )
            sample = ScanSample(image_edges, latest.scan.decode(camera), time_s, is_kitti)
            estimator.add_sample(sample, _build_sweep_edges(latest, sample.scan, sample.edges), time_offset_s)
            if estimator.result.state != "unknown":
                pair.last_known_result = estimator.result
            pair.next_sample_s = time_s + estimator.sample_period_s
    except InputError:
        pass  # The depth path decodes the same frame, and reports the error.
    except Exception:  # A failure of this check must not stop depth output.
        log.exception("The alignment check failed on one frame")


def _build_sweep_edges(timed: _TimedScan, scan: Scan, edges: DepthEdges) -> SweepEdges:
    return SweepEdges(edges, get_camera_twist(scan), timed.scan.has_translation, timed.time_s)
