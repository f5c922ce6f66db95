"""Recognition of clouds that their producer has already deskewed, from the topic's name and from the points.

The azimuth of a spinning LiDAR's beam is linear in time. Deskewing displaces each point by the velocity times
its time, which adds a parallax to that azimuth. A fit of the parallax shows whether it is there, and the time
at which it is zero.
"""

import re
from typing import NamedTuple

import numpy as np

from depth_completion_ros.messages.cloud import Cloud
from depth_completion_ros.messages.point_times import DeskewState, estimate_spin_rate
from depth_completion_ros.pipeline.motion.sources import MotionSources
from depth_completion_ros.settings import Settings

# Patterns of topic names, each with the instant that the producer deskews to. The first match applies.
_PRODUCERS = (
    (r"concatenated/pointcloud", "stamp", "Autoware's concatenation"),
    (
        r"(rectified|outlier_filtered)/pointcloud|pointcloud_before_sync|sensing/lidar/\w+/pointcloud$",
        "start",
        "Autoware's distortion corrector",
    ),
    (r"compensator/pointcloud2", "end", "Apollo's compensator"),
    (r"cloud_registered", "stamp", "FAST-LIO or LIO-SAM"),
)
_GENERIC_NAME = re.compile(
    r"(?<![a-z])(?<!not_)(?<!non_)(?<!pre_)(deskewed|dewarped|undistorted|(motion_?)?compensated|motion_corrected)"
)
_FIT_INTERVAL_NS = 450_000_000
_INITIAL_FIT_COUNT = 4
"""The first clouds are all fitted, since motion may not have arrived for the very first."""
_MIN_SPEED_M_S = 0.5
_MIN_RANGE_M = 2.0
_MIN_POINT_COUNT = 100
_MAX_RESIDUAL_RAD = 0.12  # the lasers of one firing differ by up to 9 degrees in azimuth
_MAX_STANDARD_ERROR = 0.08
_GAIN_TOLERANCE = 0.25


class _ParallaxFit(NamedTuple):
    gain: float
    """The fraction of the vehicle's displacement that the points contain: 0 if raw, and 1 if deskewed."""
    origin_m: np.ndarray
    """(2,): x and y of the beams' origin at the cloud's stamp."""


class UpstreamDeskewDetector:
    """Decides whether the clouds on `topic` are already deskewed."""

    def __init__(self, topic: str, motion: MotionSources) -> None:
        self._topic = topic
        self._motion = motion
        self._named_state = _get_state_from_name(topic)
        self._measured_instant: str | None = None
        """The latest conclusive result. It is kept while the vehicle is too slow for another."""
        self._cloud_count = self._fit_ns = 0

    def classify_cloud(self, cloud: Cloud, settings: Settings) -> DeskewState:
        """Return the state of `cloud`. The setting has priority over the points, and they over the name."""
        self._cloud_count += 1
        is_due = (
            self._cloud_count <= _INITIAL_FIT_COUNT or abs(cloud.stamp_ns - self._fit_ns) > _FIT_INTERVAL_NS
        )
        if is_due and settings.deskew and cloud.clock:
            self._fit_ns = cloud.stamp_ns
            self._measured_instant = self._measure_instant(cloud, settings) or self._measured_instant
        is_auto = settings.deskewed_to == "auto"
        stated = self._named_state if is_auto else DeskewState(settings.deskewed_to, "as deskewed_to says")
        measured = self._measured_instant
        if measured is None:
            return stated
        if (measured == "none") == (stated.instant == "none"):
            # A generic name does not say which instant.
            return stated._replace(instant=measured) if stated == _GENERIC_STATE else stated
        finding = "not deskewed" if measured == "none" else f"already deskewed to their {measured}"
        doubt = f"The azimuths and times of the points on {self._topic} suggest that the clouds are {finding}"
        if is_auto:
            return DeskewState(measured, "as their points show", f"{doubt}, so they are treated as such")
        return stated._replace(doubt=f"{doubt}, but deskewed_to is {stated.instant}")

    def _measure_instant(self, cloud: Cloud, settings: Settings) -> str | None:
        """Return a value of deskewed_to, or None if the points of `cloud` are inconclusive."""
        frames = {cloud.frame_id: np.eye(4)}
        estimate = self._motion.estimate_twist(frames, settings.clock_offset_ns, *cloud.span_ns)
        if estimate.twist is None or not estimate.has_translation or cloud.clock is None:
            return None
        velocity = estimate.twist[:2]
        if np.linalg.norm(velocity) < _MIN_SPEED_M_S:
            return None
        fit = _fit_parallax(cloud.coarse_sample[0][:, :2], cloud.get_sample_times_s(), velocity)
        if fit is None or min(abs(fit.gain), abs(fit.gain - 1)) > _GAIN_TOLERANCE:
            return None
        if fit.gain < 0.5:
            return "none"
        # In a frame of the vehicle, the LiDAR's offset is indistinguishable from a shift of the instant.
        if cloud.frame_id.rpartition("/")[2].startswith(("base", "body")):
            return "stamp"
        tolerance_m = 0.2 * np.linalg.norm(velocity) * (cloud.clock.end_s - cloud.clock.start_s)
        for instant in ("stamp", "start", "end", "middle"):
            expected_m = -fit.gain * velocity * cloud.clock.get_instant_s(instant)
            if np.linalg.norm(fit.origin_m - expected_m) < tolerance_m:
                return instant
        return "stamp"


_GENERIC_STATE = DeskewState("stamp", "as their topic's name says")


def _get_state_from_name(topic: str) -> DeskewState:
    for pattern, instant, producer in _PRODUCERS:
        if re.search(pattern, topic.lower()):
            return DeskewState(instant, f"as their topic is that of {producer}")
    return _GENERIC_STATE if _GENERIC_NAME.search(topic.lower()) else DeskewState()


def _fit_parallax(points: np.ndarray, times_s: np.ndarray, velocity: np.ndarray) -> _ParallaxFit | None:
    """Fit azimuth(point - origin - gain * velocity * time) = phase + rate * time, by Gauss-Newton steps.

    `points` is (N, 2) in m, `times_s` is (N,) from the stamp, and `velocity` is (2,) in m/s. Returns None if
    the LiDAR does not spin about z, or if the gain is not observable.
    """
    order = np.argsort(times_s)
    order = order[np.hypot(*points[order].T) > _MIN_RANGE_M]
    if len(order) < _MIN_POINT_COUNT:
        return None
    positions, times_s = points[order] @ [1, 1j], times_s[order].astype(float)
    displacements = velocity @ [1, 1j] * times_s
    rate = estimate_spin_rate(np.angle(positions), times_s)
    phase = np.angle(np.exp(1j * (np.angle(positions) - rate * times_s)).sum())
    parameters = np.array([0, 0, 0, phase, rate])
    for _ in range(4):
        gain, x, y, phase, rate = parameters
        beams = positions - complex(x, y) - gain * displacements
        residuals = (np.angle(beams) - phase - rate * times_s + np.pi) % (2 * np.pi) - np.pi
        inverse = beams.conj() / np.maximum(np.abs(beams) ** 2, 1)
        columns = (displacements * inverse).imag, inverse.imag, inverse.real, np.ones_like(times_s), times_s
        jacobian = np.stack(columns, axis=1)
        covariance = np.linalg.inv(jacobian.T @ jacobian + 1e-9 * np.eye(5))
        parameters = parameters + covariance @ (jacobian.T @ residuals)
    residual_rad = max(float(np.sqrt(np.mean(residuals**2))), 0.002)
    if residual_rad < _MAX_RESIDUAL_RAD and 0 < residual_rad**2 * covariance[0, 0] < _MAX_STANDARD_ERROR**2:
        return _ParallaxFit(float(parameters[0]), parameters[1:3])
    return None
