"""The history of one odometry, twist or IMU topic, and its mean twist over an interval."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from depth_completion_ros.geometry.time_series import TimeSeriesBuffer, Values
from depth_completion_ros.messages.fields import get_frame_id, get_pose_values, get_stamp_ns, get_twist_values
from depth_completion_ros.pipeline.motion.pose_velocity import (
    CONTEXT_NS,
    PoseVelocity,
    estimate_velocity,
    is_plausible,
)

_SPIKE_THRESHOLD = np.array([5.0] * 3 + [3.0] * 3)  # m/s and rad/s from the median, within one sweep
_MIN_IMU_PERIOD_NS = 4_000_000
"""Faster IMU samples are averaged, so that the history's duration does not depend on their rate."""


@dataclass(frozen=True)
class TwistEstimate:
    twist: np.ndarray | None
    """(6,) in m/s and rad/s in the sensor's frame, or None if it is unknown."""
    source: str
    """The source of `twist`, or the reason why there is none."""
    has_translation: bool = False
    """Whether the linear part of `twist` is measured."""
    is_continuous: bool = False
    """Whether the source tracks the pose in a fixed frame over the interval, without a gap or a jump."""
    failure: str = ""
    """Why the other sources are unusable, if `twist` is from the IMU in their place."""


class MotionTopic:
    """The twists of `frame_id` from one topic, and its poses if the topic is odometry."""

    def __init__(self, name: str, frame_id: str) -> None:
        self.name = name
        self.frame_id = frame_id
        self.twists = TimeSeriesBuffer()
        self.poses = TimeSeriesBuffer()
        self.has_rotated = False
        self._has_translated = False

    def add_message(self, message: Any, received_ns: int | None) -> None:
        """Add an Odometry or a stamped twist. `received_ns` is its arrival time on the LiDAR's clock."""
        stamp_ns, twist = get_stamp_ns(message), get_twist_values(message.twist)
        self.twists.add_sample(stamp_ns, twist, received_ns=received_ns)
        self._has_translated |= any(twist[:3])
        self.has_rotated |= any(twist[3:])
        pose = getattr(message, "pose", None)
        # Odometry with an empty pose still has a twist.
        if pose is not None and (values := get_pose_values(pose.pose.position, pose.pose.orientation)):
            previous = self.poses.values[-1] if self.poses.values else values
            self._has_translated |= values[:3] != previous[:3]
            self.has_rotated |= values[3:] != previous[3:]
            self.poses.add_sample(stamp_ns, values, get_frame_id(message))

    def estimate_twist(self, start_ns: int, end_ns: int, offset_ns: int, prefer_poses: bool) -> TwistEstimate:
        """Estimate the mean twist of `frame_id`. For the arguments, see `MotionSources.estimate_twist`."""
        shift_ns = self.twists.get_clock_shift_ns(start_ns, offset_ns)
        start_ns, end_ns = start_ns + shift_ns, end_ns + shift_ns
        twist = self._average_reported_twists(start_ns, end_ns)
        derived = estimate_velocity(self.poses, start_ns, end_ns) if self.poses.is_changing else None
        if derived and (twist is None or (prefer_poses and derived.median.any())):
            twist = derived.twist
        elif derived and twist is not None:
            twist = self._select_twist(twist, derived, start_ns, end_ns)
        if twist is None:
            return TwistEstimate(None, f"{self.name} has no usable sample at the cloud's time")
        # A source that has only ever rotated may be derived from a gyroscope.
        is_continuous = self._has_translated or not self.has_rotated
        is_continuous &= not (self.twists.has_gap(start_ns, end_ns) or (derived and derived.has_jump))
        return TwistEstimate(twist, self.name, True, is_continuous)

    def _select_twist(
        self, reported: np.ndarray, derived: PoseVelocity, start_ns: int, end_ns: int
    ) -> np.ndarray:
        """Return the (6,) `reported` twist, unless the velocity `derived` from poses contradicts it."""
        if reported.any() and not derived.median.any():
            return reported  # the pose is not being updated
        # Some odometry has a zero twist, or one in the world's axes. It then disagrees with the poses over
        # the whole context window, unlike a pose jump or noise.
        first, last = map(self.twists.find_index, (start_ns - CONTEXT_NS, end_ns + CONTEXT_NS))
        context = np.array(self.twists.values[first : last + 1])
        differences = [reported - derived.twist, np.median(context, axis=0) - derived.median]
        tolerance = 0.1 + 0.1 * np.linalg.norm(derived.median) + 2 * derived.deviation
        if not (min(np.linalg.norm(differences, axis=1)) < tolerance and context.any()):
            return derived.twist
        return reported if context[:, 3:].any() else np.r_[reported[:3], derived.twist[3:]]

    def _average_reported_twists(self, start_ns: int, end_ns: int) -> np.ndarray | None:
        """Return the (6,) time average over all samples in the interval, so that vibration does not alias."""
        history = self.twists
        first, last = history.find_index(start_ns), history.find_index(end_ns)
        samples: dict[int, Values | np.ndarray] = {
            history.stamps_ns[index]: history.values[index]
            for index in range(first, min(last + 1, len(history.values)))
            if start_ns < history.stamps_ns[index] < end_ns
        }
        for stamp_ns in (start_ns, (start_ns + end_ns) // 2, end_ns):
            if neighbors := history.find_interpolation_samples(stamp_ns):
                before, after, weight = neighbors
                samples[stamp_ns] = np.add(before, np.subtract(after, before) * min(max(weight, 0), 1))
        if not samples:
            return None
        stamps_ns = sorted(samples)
        twists = np.array([samples[stamp_ns] for stamp_ns in stamps_ns])
        # A twist that was differentiated from poses has a spike at each pose jump.
        median = np.median([*twists, *history.values[max(first - 3, 0) : first + 4]], axis=0)
        is_spike = (np.abs(twists - median) > _SPIKE_THRESHOLD).any(axis=1, keepdims=True)
        times_ns = np.array(stamps_ns) - start_ns
        weights = np.diff(np.r_[0, (times_ns[:-1] + times_ns[1:]) / 2, end_ns - start_ns])
        twist = weights @ np.where(is_spike, median, twists) / (end_ns - start_ns)
        return twist if is_plausible(twist) else None


class ImuTopic(MotionTopic):
    """The angular velocities of an IMU, as twists without a linear part."""

    def __init__(self, name: str, frame_id: str) -> None:
        super().__init__(name, frame_id)
        self._batch: list[tuple[int, float, float, float]] = []
        """The stamps and angular velocities that are not yet averaged into a sample."""
        self._batch_end_ns = 0

    def add_message(self, message: Any, received_ns: int | None) -> None:
        """Add an Imu, unless its angular velocity is not finite or is marked as absent (REP 145)."""
        stamp_ns, rate = get_stamp_ns(message), message.angular_velocity
        if message.angular_velocity_covariance[0] == -1 or not math.isfinite(rate.x + rate.y + rate.z):
            return
        if self._batch and abs(stamp_ns - self._batch[0][0]) > 2 * _MIN_IMU_PERIOD_NS:
            self._batch.clear()
        self._batch.append((stamp_ns, rate.x, rate.y, rate.z))
        count = len(self._batch)
        # The count bounds the batch if the stamps do not advance.
        if abs(stamp_ns - self._batch_end_ns) >= _MIN_IMU_PERIOD_NS or count >= 64:
            stamps_ns, *rates = zip(*self._batch, strict=True)
            twist = (0.0, 0.0, 0.0, *(sum(values) / count for values in rates))
            self.twists.add_sample(sum(stamps_ns) // count, twist, received_ns=received_ns)
            self._batch, self._batch_end_ns = [], stamp_ns
