"""The wait for the inputs that a match needs besides its image and sweeps: CameraInfo, TF and motion."""

from collections import Counter

import numpy as np

from depth_completion_ros.geometry.transforms import TransformError
from depth_completion_ros.pipeline import timeouts
from depth_completion_ros.pipeline.camera_resolver import CameraResolver
from depth_completion_ros.pipeline.motion.sources import MotionSources
from depth_completion_ros.pipeline.sync.matcher import Match
from depth_completion_ros.settings import Settings

MAX_MOTION_TIMEOUT_COUNT = 2
"""After this many consecutive timeouts, matches stop waiting for motion. TF needs two poses for a twist."""
FIRST_MOTION_TIMEOUT_NS = 500_000_000
"""The first match waits this long for a source of translation, whose discovery may lag the sensors'. The
wait starts when CameraInfo and TF have arrived, since their discovery may lag too."""


class ReadinessChecker:
    """Decides whether the matches of one camera wait for their inputs."""

    def __init__(self, camera_resolver: CameraResolver, motion: MotionSources, live: bool) -> None:
        self._camera_resolver = camera_resolver
        self._motion = motion
        self._live = live
        self._startup_timeout_ns = timeouts.LIVE_STARTUP_NS if live else timeouts.RECORDING_STARTUP_NS
        self._timeout_counts: Counter[tuple[str, str]] = Counter()
        """By input and cloud topic, the number of consecutive matches that were accepted without it."""
        self._is_first_match = True
        self._first_motion_timeout_ns = 0

    def accept_match(self, match: Match, settings: Settings) -> bool:
        """Return whether each input of `match` has arrived or timed out. If so, count the timeouts."""
        timeouts_ns = self._get_timeouts_ns(match, settings)
        if match.age_ns < max(filter(None, timeouts_ns.values()), default=0):
            return False
        self._is_first_match = False
        for key, timeout_ns in timeouts_ns.items():
            self._timeout_counts[key] = 0 if timeout_ns is None else self._timeout_counts[key] + 1
        return True

    def _get_timeouts_ns(self, match: Match, settings: Settings) -> dict[tuple[str, str], int | None]:
        """Return the timeout of each missing input, and None for each input that has arrived."""
        resolver, transforms = self._camera_resolver, self._motion.transforms
        if not resolver.has_calibration:
            return {("camera_info", ""): self._get_startup_timeout_ns("camera_info", "")}
        is_info_pending = resolver.is_camera_info_pending(match.image.stamp_ns)
        timeouts_ns = {("camera_info update", ""): timeouts.LATENCY_NS if is_info_pending else None}
        image_frame_id = resolver.get_frame_id(match.image, settings)
        exposure_ns = settings.get_exposure_ns(match.image.stamp_ns)
        for topic, sweep in match.sweeps.items():
            frame_ids = [sweep.newest_cloud.frame_id]
            if settings.extrinsics:
                frame_ids.append(image_frame_id)
            else:
                query = image_frame_id, frame_ids[0], exposure_ns, settings.clock_offset_ns
                if not self._live and transforms.is_update_pending(*query, timeouts.RECORDING_STARTUP_NS):
                    timeouts_ns["tf update", topic] = timeouts.RECORDING_STARTUP_NS
                try:
                    transforms.lookup_transform(*query)
                    timeouts_ns["tf", topic] = None
                except TransformError:
                    timeouts_ns["tf", topic] = self._get_startup_timeout_ns("tf", topic)
                    continue
            if self._live and settings.deskew:  # a recording's matcher has already waited for the motion
                interval_ns = min(sweep.span_ns[0], exposure_ns), max(sweep.span_ns[1], exposure_ns)
                frames = dict.fromkeys(frame_ids, np.eye(4))
                estimate = self._motion.estimate_twist(frames, settings.clock_offset_ns, *interval_ns)
                is_missing = estimate.twist is None or bool(estimate.failure)
                is_missing |= self._is_first_match and not estimate.has_translation
                timeout_ns = self._get_motion_timeout_ns(match, topic, frame_ids) if is_missing else None
                timeouts_ns["motion", topic] = timeout_ns
        return timeouts_ns

    def _get_startup_timeout_ns(self, name: str, topic: str) -> int:
        return timeouts.LATENCY_NS if self._timeout_counts[name, topic] else self._startup_timeout_ns

    def _get_motion_timeout_ns(self, match: Match, topic: str, frame_ids: list[str]) -> int:
        if self._timeout_counts["motion", topic] >= MAX_MOTION_TIMEOUT_COUNT:
            return 0
        # After a backward time jump, the first cloud can precede the first twist and the second pose.
        if self._motion.is_starting(frame_ids):
            return timeouts.LIVE_STARTUP_NS
        if not self._is_first_match:
            return timeouts.LATENCY_NS
        if not self._first_motion_timeout_ns:
            timeout_ns = match.age_ns + FIRST_MOTION_TIMEOUT_NS
            self._first_motion_timeout_ns = min(timeout_ns, timeouts.MAX_BUFFER_AGE_NS)
        return self._first_motion_timeout_ns
