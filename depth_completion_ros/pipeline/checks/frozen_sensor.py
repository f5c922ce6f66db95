"""Detection of sensors that repeat old data with new stamps while the vehicle moves.

A noiseless simulator also repeats its data: at rest, and in scenes that are invariant under the motion, such
as an empty plane. So a repetition is a fault only if the vehicle has moved and the data should have changed.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline.motion.sources import TwistEstimate
from depth_completion_ros.pipeline.pending_frame import PendingScan
from depth_completion_ros.pipeline.sync.matcher import Match

_MIN_TRANSLATION_M = 0.1
_MIN_ROTATION_RAD = math.radians(1)
_DECAY_TIME_S = 2.0  # keeps odometry drift at rest from accumulating into a displacement
_MAX_CYCLE_LENGTH = 8

TwistFunction = Callable[[int, int], TwistEstimate]
"""Returns a sensor's mean twist between two of its own stamps, in ns."""


class _RepetitionTracker:
    """The fingerprints of one sensor's latest messages, and its displacement since its data last changed."""

    def __init__(self) -> None:
        self.cycle_length = 0
        """How many messages ago the latest data last occurred, or 0 if it is new."""
        self._is_frozen = False
        self._history: deque[tuple[int, int]] = deque(maxlen=32)
        """(stamp in ns, fingerprint), newest first."""
        self._displacement = np.zeros(6)
        self._integrated_ns = 0

    def add_fingerprint(self, stamp_ns: int, fingerprint: int) -> None:
        if self._history and stamp_ns <= self._history[0][0]:
            if stamp_ns == self._history[0][0]:
                return
            self._history.clear()
        ages = (age for age, (_, previous) in enumerate(self._history, 1) if previous == fingerprint)
        self.cycle_length = next(ages, 0)
        self._history.appendleft((stamp_ns, fingerprint))
        if not self.cycle_length:
            self._is_frozen = False
            self._displacement = np.zeros(6)

    def detect_freeze(self, get_twist: TwistFunction, expects_change: Callable[[np.ndarray], bool]) -> bool:
        """Return whether the sensor is frozen. That state lasts until new data, even if the vehicle stops.

        `expects_change` takes the (6,) displacement.
        """
        if not 0 < self.cycle_length <= _MAX_CYCLE_LENGTH:
            return False
        previous_ns, stamp_ns = self._history[1][0], self._history[0][0]
        if not self._is_frozen and stamp_ns != self._integrated_ns:
            self._integrated_ns = stamp_ns
            interval_s = min((stamp_ns - previous_ns) / 1e9, 1.0)
            twist = get_twist(stamp_ns - round(interval_s * 1e9), stamp_ns).twist
            if twist is not None:
                self._displacement *= math.exp(-interval_s / _DECAY_TIME_S)
                self._displacement += twist * interval_s
            translation_m, rotation_rad = np.linalg.norm(self._displacement.reshape(2, 3), axis=1)
            has_moved = bool(translation_m > _MIN_TRANSLATION_M or rotation_rad > _MIN_ROTATION_RAD)
            self._is_frozen = has_moved and expects_change(self._displacement)
        return self._is_frozen


class FrozenSensorDetector:
    """Checks one camera and its LiDARs. For each match, call `add_match` before the checks."""

    def __init__(self, image_topic: str) -> None:
        self._image_topic = image_topic
        self._camera = _RepetitionTracker()
        self._lidars: dict[str, _RepetitionTracker] = defaultdict(_RepetitionTracker)

    def add_match(self, match: Match) -> None:
        self._camera.add_fingerprint(match.image.stamp_ns, match.image.fingerprint)
        for topic, sweep in match.sweeps.items():
            self._lidars[topic].add_fingerprint(sweep.stamp_ns, hash(sweep.coarse_sample.tobytes()))

    def check_lidar(self, scan: PendingScan, get_twist: TwistFunction) -> None:
        """Raise InputError if the LiDAR of `scan` is frozen."""
        is_expected = partial(_is_scan_change_expected, scan.sweep.coarse_sample)
        if not self._is_replay(scan.topic) and self._lidars[scan.topic].detect_freeze(get_twist, is_expected):
            cause = f"The LiDAR is frozen: {scan.topic} repeats old scans while the vehicle moves"
            raise InputError(cause, "restart the LiDAR or its driver.", "frozen_lidar")

    def check_camera(
        self, image: CameraImage, camera: Camera, scans: Mapping[str, PendingScan], get_twist: TwistFunction
    ) -> None:
        """Raise InputError if the camera is frozen. The first of `scans`, by topic, provides the depth."""
        is_expected = partial(_is_image_change_expected, image, camera, next(iter(scans.values())))
        if not any(map(self._is_replay, scans)) and self._camera.detect_freeze(get_twist, is_expected):
            cause = f"The camera is frozen: {self._image_topic} repeats old images while the vehicle moves"
            raise InputError(cause, "restart the camera or its driver.", "frozen_camera")

    def _is_replay(self, topic: str) -> bool:
        """Whether both sensors cycle through a few frames, as a looped and restamped recording does."""
        return self._lidars[topic].cycle_length > 1 and self._camera.cycle_length > 1


def _is_scan_change_expected(points: np.ndarray, displacement: np.ndarray) -> bool:
    """False only for noiseless (N, 3) `points` whose surfaces are all tangent to the (6,) `displacement`."""
    if len(points) < 16:
        return False
    patches = points[KDTree(points).query(points, 8)[1]]
    _, extents_m, axes = np.linalg.svd(patches - patches.mean(axis=1, keepdims=True), full_matrices=False)
    is_surface = extents_m[:, 1] > 0.02
    is_planar = is_surface & (extents_m[:, 2] < 3e-4)
    shifts_m = np.abs((axes[:, 2] * (displacement[:3] + np.cross(displacement[3:], points))).sum(axis=1))
    return bool(is_planar.sum() <= is_surface.sum() / 2 or (shifts_m[is_planar] > 0.03).sum() >= 3)


def _is_image_change_expected(
    image: CameraImage, camera: Camera, scan: PendingScan, displacement: np.ndarray
) -> bool:
    """Whether the (6,) `displacement` moves returns onto other colors. In a uniform image it does not."""
    pixels = camera.rectify(image.decode_rgb())
    before = rigid.transform_points(scan.camera_from_lidar, scan.sweep.sample_points(1 << 13))
    after = rigid.transform_points(rigid.exp(-displacement), before)
    is_visible = camera.is_in_view(before) & camera.is_in_view(after)

    def sample_colors(points: np.ndarray) -> np.ndarray:
        columns, rows, _ = np.floor(points / points[:, 2:] @ camera.matrix.T + 0.5).astype(int).T
        return pixels[rows.clip(0, camera.height - 1), columns.clip(0, camera.width - 1)].astype(int)

    has_changed = np.abs(sample_colors(before[is_visible]) - sample_colors(after[is_visible])).max(axis=1) > 8
    return bool(has_changed.sum() > max(3, 0.01 * len(has_changed)))
