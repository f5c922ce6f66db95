"""The velocity of a sensor, from odometry, a twist topic, TF or an IMU."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.time_series import TimeSeriesBuffer
from depth_completion_ros.geometry.transforms import TransformBuffer, TransformError
from depth_completion_ros.messages.fields import get_frame_id, get_stamp_ns
from depth_completion_ros.pipeline.motion.imu_frames import get_lidar_from_builtin_imu
from depth_completion_ros.pipeline.motion.pose_velocity import estimate_velocity
from depth_completion_ros.pipeline.motion.topics import ImuTopic, MotionTopic
from depth_completion_ros.pipeline.motion.topics import TwistEstimate as TwistEstimate

WORLD_FRAMES = ("odom", "map", "world", "earth", "utm", "camera_init")  # the last is LOAM's and FAST-LIO's
_ODOMETRY, _TWIST, _IMU = "odometry", "the twist", "the IMU"
_MIN_WINDOW_NS = 50_000_000
_MAX_CACHE_SIZE = 64

_Interval = tuple[int, int, int]
"""The start, the end and the clock offset of a query, in ns."""


class MotionSources:
    """The motion history that all cameras share. The priority is odometry, a twist, TF, and then an IMU."""

    def __init__(self, transforms: TransformBuffer) -> None:
        self.transforms = transforms
        self._topics: dict[str, MotionTopic] = {}
        self._cache: dict[object, tuple[str, TwistEstimate]] = {}
        """The results since the last message. The readiness check and the frame make the same query."""

    def add_message(self, message: Any, received_ns: int | None) -> None:
        """Add an Odometry, a stamped twist or an Imu. `received_ns` is its arrival on the LiDAR's clock."""
        if hasattr(message, "angular_velocity"):
            name, frame_id = _IMU, get_frame_id(message)
        elif hasattr(message, "pose"):
            name, frame_id = _ODOMETRY, message.child_frame_id.lstrip("/") or "base_link"
        else:
            name, frame_id = _TWIST, get_frame_id(message) or "base_link"
        if name not in self._topics or self._topics[name].frame_id != frame_id:
            self._topics[name] = (ImuTopic if name == _IMU else MotionTopic)(name, frame_id)
        self._topics[name].add_message(message, received_ns)
        self._cache.clear()

    def clear(self) -> None:
        """Remove all samples, including those of TF."""
        for history in self._get_histories():
            history.clear()
        self._cache.clear()

    def clear_before_time_jump(self, start_ns: int, jump_ns: int) -> None:
        """Remove the samples of the time epoch that has ended by jumping back `jump_ns`, to `start_ns`."""
        for history in self._get_histories():
            # A history that ends much later than the jump's origin is on another clock.
            if history.is_backward_jump(start_ns) and history.stamps_ns[-1] < start_ns + 2 * jump_ns:
                history.clear()
        self._cache.clear()

    def is_backward_jump(self, message: Any) -> bool:
        """Whether the motion `message` starts a new time epoch."""
        # An IMU often has its own clock, so it is compared with itself only.
        is_imu = hasattr(message, "angular_velocity")
        topics = (topic for name, topic in self._topics.items() if (name == _IMU) == is_imu)
        return any(topic.twists.is_backward_jump(get_stamp_ns(message)) for topic in topics)

    def is_starting(self, frame_ids: Iterable[str]) -> bool:
        """Whether a known motion source for `frame_ids` has fewer than two samples in this time epoch."""
        ancestors = {name for frame in frame_ids for name in self.transforms.get_path_to_root(frame)}
        links = self.transforms.links.values()
        histories = [link.history for link in links if link.child in ancestors and not link.static]
        histories += [topic.twists for name, topic in self._topics.items() if name != _IMU]
        return any(len(history.stamps_ns) < 2 for history in histories)

    def estimate_twist(
        self,
        sensor_from: Mapping[str, np.ndarray],
        offset_ns: int,
        start_ns: int,
        end_ns: int,
        prefer_poses: bool = False,
    ) -> TwistEstimate:
        """Estimate a sensor's mean twist from `start_ns` to `end_ns`.

        `sensor_from` has the (4, 4) pose of each frame that is fixed to the sensor, its own frame first.
        The times are on the LiDAR's clock, which is `offset_ns` ahead of the camera's. With `prefer_poses`,
        odometry's poses have priority over its twists, which are smoother but drift when integrated.
        """
        padding_ns = max(0, _MIN_WINDOW_NS - (end_ns - start_ns)) // 2
        query = tuple(sensor_from), (start_ns - padding_ns, end_ns + padding_ns, offset_ns), prefer_poses
        key = query, self.transforms.revision
        if key not in self._cache:
            if len(self._cache) >= _MAX_CACHE_SIZE:
                self._cache.clear()
            self._cache[key] = self._select_source(*query)
        frame, estimate = self._cache[key]
        return _transform_estimate(sensor_from[frame], estimate)

    def _get_histories(self) -> list[TimeSeriesBuffer]:
        histories = [history for topic in self._topics.values() for history in (topic.twists, topic.poses)]
        return histories + [link.history for link in self.transforms.links.values()]

    def _select_source(
        self, frames: tuple[str, ...], interval: _Interval, prefer_poses: bool
    ) -> tuple[str, TwistEstimate]:
        """Return one of `frames`, and its twist from the usable source with the highest priority."""
        reasons = []
        for topic in filter(None, map(self._topics.get, (_ODOMETRY, _TWIST))):
            frame, estimate = self._estimate_from_topic(topic, frames, interval, prefer_poses)
            if estimate.twist is not None:
                return frame, estimate
            reasons.append(estimate.source)
        for frame in frames:
            if tf_estimate := self._estimate_from_tf(frame, *interval):
                if tf_estimate.twist is not None:
                    return frame, tf_estimate
                reasons.append(tf_estimate.source)
                break
        if imu := self._topics.get(_IMU):
            frame, estimate = self._estimate_from_topic(imu, frames, interval)
            if estimate.twist is not None:
                source = "the IMU, for rotation only"
                return frame, TwistEstimate(estimate.twist, source, failure=" and ".join(reasons))
            reasons.append(estimate.source)
        reason = " and ".join(reasons) or "no odometry, twist or moving TF has arrived, and no IMU"
        return frames[0], TwistEstimate(None, reason)

    def _estimate_from_topic(
        self, topic: MotionTopic, frames: tuple[str, ...], interval: _Interval, prefer_poses: bool = False
    ) -> tuple[str, TwistEstimate]:
        """Return the first of `frames` that is fixed to the frame of `topic`, and its twist."""
        if is_world_frame(topic.frame_id):
            reason = f"{topic.name} is given in {topic.frame_id!r}, not in a frame of the vehicle"
            return frames[0], TwistEstimate(None, reason)
        for frame in frames:
            if (frame_from_topic := self._find_rigid_transform(frame, topic.frame_id)) is not None:
                estimate = topic.estimate_twist(*interval, prefer_poses)
                imu = self._topics.get(_IMU)
                if imu and topic is not imu and not topic.has_rotated:
                    estimate = self._add_imu_rotation(estimate, topic.frame_id, frame, imu, interval)
                return frame, _transform_estimate(frame_from_topic, estimate)
        reason = f"TF does not rigidly connect {topic.name}'s frame {topic.frame_id!r} to the LiDAR"
        return frames[0], TwistEstimate(None, reason)

    def _add_imu_rotation(
        self, estimate: TwistEstimate, frame: str, sensor_frame: str, imu: MotionTopic, interval: _Interval
    ) -> TwistEstimate:
        """Return `estimate`, a twist of `frame` without rotation, with the angular velocity of `imu`."""
        _, imu_estimate = self._estimate_from_topic(imu, (sensor_frame,), interval)
        pose = self._find_rigid_transform(frame, sensor_frame)
        if estimate.twist is None or imu_estimate.twist is None or pose is None:
            return estimate
        twist = np.r_[estimate.twist[:3], pose[:3, :3] @ imu_estimate.twist[3:]]
        return replace(estimate, twist=twist, source=f"{estimate.source}, with rotation from the IMU")

    def _find_rigid_transform(self, target: str, source: str) -> np.ndarray | None:
        """Return the constant (4, 4) target_from_source, or None if there is none."""
        if self.transforms.is_rigidly_connected(target, source):
            return self.transforms.lookup_transform(target, source)
        return get_lidar_from_builtin_imu(target, source)

    def _estimate_from_tf(
        self, frame: str, start_ns: int, end_ns: int, offset_ns: int
    ) -> TwistEstimate | None:
        """Return None if no dynamic link is above `frame`."""
        if is_world_frame(frame) and self.transforms.links:
            return TwistEstimate(np.zeros(6), f"TF, as the points are already in {frame!r}", True, True)
        path = self.transforms.get_path_to_root(frame)
        # The odom frame is continuous, whereas the map frame above it jumps.
        fixed_frame = next((name for name in path if name.rpartition("/")[2] == "odom"), path[-1])
        links = [self.transforms.links[name] for name in path[: path.index(fixed_frame)]]
        dynamic_links = [link for link in links if link.history.is_changing]
        # Joints below the vehicle's base, and an attitude filter's link, omit the vehicle's translation.
        is_continuous = not fixed_frame.rpartition("/")[2].startswith("base")
        is_continuous &= not dynamic_links or any(_has_translated(link.history) for link in dynamic_links)
        if not dynamic_links and is_world_frame(fixed_frame):
            dynamic_links = [link for link in links if not link.static]  # a vehicle at rest
        if not dynamic_links:
            return None
        twist = np.zeros(6)
        middle_ns = (start_ns + end_ns) // 2
        for link in dynamic_links:  # separately, because each has its own pose jumps
            shift_ns = link.history.get_clock_shift_ns(start_ns, offset_ns)
            interval_ns = start_ns + shift_ns, end_ns + shift_ns
            velocity = estimate_velocity(link.history, *interval_ns)
            if velocity is None:
                return TwistEstimate(None, f"TF from {fixed_frame!r} has no usable poses at the cloud's time")
            try:
                pose = self.transforms.lookup_transform(frame, link.child, middle_ns, offset_ns)
            except TransformError as error:
                return TwistEstimate(None, error.cause)
            twist += rigid.transform_twist(pose, velocity.twist)
            is_continuous &= not (velocity.has_jump or link.history.has_gap(*interval_ns))
        return TwistEstimate(twist, f"TF, relative to {fixed_frame!r}", True, is_continuous)


def is_world_frame(frame_id: str) -> bool:
    return frame_id.rpartition("/")[2] in WORLD_FRAMES


def _has_translated(poses: TimeSeriesBuffer) -> bool:
    return bool(poses.values) and poses.values[0][:3] != poses.values[-1][:3]


def _transform_estimate(target_from_source: np.ndarray, estimate: TwistEstimate) -> TwistEstimate:
    if estimate.twist is None:
        return estimate
    return replace(estimate, twist=rigid.transform_twist(target_from_source, estimate.twist))
