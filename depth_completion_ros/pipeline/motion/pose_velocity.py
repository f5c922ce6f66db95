"""Velocity from poses that may jump at a relocalization, or be repeated between updates."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.time_series import MAX_GAP_NS, TimeSeriesBuffer

CONTEXT_NS = 300_000_000
"""The padding on each side of an interval, within which samples define the median velocity."""
_REPETITION_LOOKBACK_NS = 3_500_000_000
_MAX_TWIST = np.array([150.0] * 3 + [15.0] * 3)  # m/s and rad/s
# Each of these pairs has a linear value in m and an angular value in rad.
_MIN_JUMP = np.array([0.05, np.radians(0.75)])
_MAX_CONTINUOUS_JUMP = np.array([0.25, np.radians(2)])  # smaller ones are corrections by a filter
_MIN_JUMP_SPEED = np.array([2.5, 1.0])  # per s; a filter spreads a jump over many small steps
_MAX_ACCELERATION = np.array([20.0, 10.0])


class PoseVelocity(NamedTuple):
    twist: np.ndarray
    """(6,) in m/s and rad/s: the mean over the interval, excluding jumps."""
    median: np.ndarray
    """(6,): the median over the interval and CONTEXT_NS on each side."""
    deviation: float
    """The median absolute deviation from `median`, as the norm of its linear and angular parts."""
    has_jump: bool = False
    """Whether the jumps in the interval add up to more than _MAX_CONTINUOUS_JUMP."""


def is_plausible(twist: np.ndarray) -> bool:
    return bool((np.abs(twist) < _MAX_TWIST).all())


def estimate_velocity(poses: TimeSeriesBuffer, start_ns: int, end_ns: int) -> PoseVelocity | None:
    """Estimate the moving frame's twist in its own axes, or return None if `poses` do not determine it."""
    if len(poses.values) < 2 or not all(map(poses.find_interpolation_samples, (start_ns, end_ns))):
        return None
    if not poses.is_changing:
        return PoseVelocity(np.zeros(6), np.zeros(6), 0.0)
    window = _slice_poses(poses, start_ns, end_ns, CONTEXT_NS)
    has_repeats = len(set(window.values)) < len(window.values)
    updates = _remove_repeats(poses, start_ns, end_ns) if has_repeats else None
    if updates and len(updates.values) < 3:
        return None  # indistinguishable from two jumps of a parked vehicle
    window = updates or window
    times_s = (np.array(window.stamps_ns) - start_ns) / 1e9
    durations_s = np.diff(times_s)
    if not len(durations_s) or durations_s.min() > MAX_GAP_NS / 1e9:
        return None
    twists = _compute_increments(np.array(window.values)) / durations_s[:, None]
    median = np.median(twists, axis=0)
    residuals = np.linalg.norm((twists - median).reshape(-1, 2, 3), axis=2)
    deviation = np.median(residuals, axis=0)
    if len(twists) == 2 and (2 * deviation > _MIN_JUMP_SPEED + _MAX_ACCELERATION * durations_s.max()).any():
        return None  # one of the two increments is a jump, and it is ambiguous which
    is_jump = _find_jumps(residuals - 6 * deviation, durations_s)
    is_smooth = not (updates or is_jump.any())
    first, last = map(window.interpolate_pose, (start_ns, end_ns)) if is_smooth else (None, None)
    interval_s = (end_ns - start_ns) / 1e9
    has_jump = False
    if first is not None and last is not None:
        twist = rigid.log(rigid.invert(first) @ last) / interval_s
    else:
        twists[is_jump] = median
        weights = np.diff(np.r_[0, times_s[1:-1].clip(0, interval_s), interval_s]) / interval_s
        twist = weights @ twists
        has_jump = bool(((durations_s * is_jump * (weights > 0)) @ residuals > _MAX_CONTINUOUS_JUMP).any())
    velocity = PoseVelocity(twist, median, float(np.linalg.norm(deviation)), has_jump)
    return velocity if is_plausible(twist) else None


def _slice_poses(poses: TimeSeriesBuffer, start_ns: int, end_ns: int, lookback_ns: int) -> TimeSeriesBuffer:
    """Return the samples of the padded interval and two more at each end, in the frame of `start_ns`."""
    first = max(bisect_left(poses.stamps_ns, start_ns - lookback_ns) - 2, 0)
    stop = min(bisect_right(poses.stamps_ns, end_ns + CONTEXT_NS) + 2, len(poses.stamps_ns))
    frame = poses.frames[poses.find_index(start_ns)]
    return _select_poses(poses, [index for index in range(first, stop) if poses.frames[index] == frame])


def _select_poses(poses: TimeSeriesBuffer, indices: list[int]) -> TimeSeriesBuffer:
    stamps_ns = [poses.stamps_ns[index] for index in indices]
    return TimeSeriesBuffer(stamps_ns, [poses.values[index] for index in indices], [""] * len(indices))


def _remove_repeats(poses: TimeSeriesBuffer, start_ns: int, end_ns: int) -> TimeSeriesBuffer | None:
    """Return the samples that change the pose if the publisher repeats it between updates, or else None."""
    window = _slice_poses(poses, start_ns, end_ns, _REPETITION_LOOKBACK_NS)
    indices = [i for i in range(1, len(window.values)) if window.values[i] != window.values[i - 1]]
    if len(indices) < 2 or np.mean(np.diff(indices) > 1) < 0.5:
        return None
    updates = _select_poses(window, indices[-64:])
    period_ns = np.median(np.diff(updates.stamps_ns))
    # A pose that is repeated for much longer than the update period is that of a vehicle at rest.
    return updates if np.abs(np.subtract(updates.stamps_ns, start_ns)).min() < 1.5 * period_ns else None


def _compute_increments(poses: np.ndarray) -> np.ndarray:
    """Return (n - 1, 6): the logarithm of each step between the (n, 7) `poses`, in the axes of its start."""
    quaternions = poses[:, 3:] / np.linalg.norm(poses[:, 3:], axis=1, keepdims=True)
    inverse_xyz, w = -quaternions[:-1, :3], quaternions[:-1, 3:]
    next_xyz, next_w = quaternions[1:, :3], quaternions[1:, 3:]
    axis = w * next_xyz + next_w * inverse_xyz + np.cross(inverse_xyz, next_xyz)
    cosine = (quaternions[:-1] * quaternions[1:]).sum(axis=1, keepdims=True)
    sine = np.linalg.norm(axis, axis=1, keepdims=True).clip(1e-12)
    rotation = axis * np.copysign(2 * np.arctan2(sine, np.abs(cosine)) / sine, cosine)
    translation = np.diff(poses[:, :3], axis=0)
    translation += 2 * np.cross(inverse_xyz, np.cross(inverse_xyz, translation) + w * translation)
    return np.hstack([translation - np.cross(rotation, translation) / 2, rotation])


def _find_jumps(residuals: np.ndarray, durations_s: np.ndarray) -> np.ndarray:
    """Return (n,) bool: which steps are jumps. `residuals` is (n, 2), in m/s and rad/s above the noise."""
    thresholds = np.minimum(_MIN_JUMP / durations_s[:, None], _MIN_JUMP_SPEED)
    is_jump, is_outlier = (residuals > thresholds).any(axis=1), (residuals > thresholds / 2).any(axis=1)
    # Outliers that extend to either end of the window are a real change of speed, if that is feasible.
    for order in (slice(None), slice(None, None, -1)):
        run_length = int(np.argmin(is_outlier[order]))
        limits = thresholds[order][:run_length] + _MAX_ACCELERATION * durations_s[order][:run_length].sum()
        is_jump[order][:run_length] = (residuals[order][:run_length] > limits).any(axis=1)
    return is_jump
