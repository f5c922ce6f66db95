"""A time-indexed tree of coordinate frames with tf2's semantics, without ROS.

Unlike tf2, it extrapolates over short intervals, and a constant transform that is repeated on /tf is valid
between its messages, on any clock.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.time_series import HISTORY_NS, TimeSeriesBuffer, Values

MAX_FRAMES = 1_000  # Object trackers create an unbounded number of frames.
_QUATERNION_TOLERANCE = 0.01  # On the squared norm, as in tf2.
_QUASI_STATIC_TOLERANCE = np.array([0.005] * 3 + [0.0005] * 3)  # Subpixel motion, in m and rad.


class TransformError(InputError):
    """A transform is invalid, or two frames are not connected at the requested time."""


@dataclass
class TransformLink:
    """The pose of `child` in its parent over time. `parent` is the latest parent.

    `stamp_ns` and `offset_ns` are as in `TransformBuffer`.
    """

    parent: str
    child: str
    static: bool
    latest_pose: Values
    history: TimeSeriesBuffer = field(default_factory=TimeSeriesBuffer)

    def get_parent(self, stamp_ns: int, offset_ns: int = 0) -> str:
        """Return the parent frame at `stamp_ns`."""
        history = self.history
        if not (stamp_ns and history.is_changing and history.frames):
            return self.parent
        return history.frames[history.find_index(stamp_ns + history.get_clock_shift_ns(stamp_ns, offset_ns))]

    def get_transform(self, stamp_ns: int, offset_ns: int = 0) -> np.ndarray:
        """Return the (4, 4) parent_from_child at `stamp_ns`. Raises TransformError if it is out of range."""
        if not stamp_ns:
            return rigid.from_pose(self.latest_pose)
        history = self.history
        link_time_ns = stamp_ns + history.get_clock_shift_ns(stamp_ns, offset_ns)
        if not history.is_changing:
            if not self._is_stale(stamp_ns, link_time_ns):
                return rigid.from_pose(self.latest_pose)
        elif samples := history.find_interpolation_samples(link_time_ns, HISTORY_NS):
            first, second, weight = samples
            pose = rigid.interpolate_poses(first, second, weight)
            if 0 < weight < 1:  # tf2 interpolates the translation linearly.
                pose[:3, 3] = np.add(first[:3], weight * np.subtract(second[:3], first[:3]))
            return pose
        elif self._is_quasi_static(link_time_ns):
            return rigid.from_pose(history.values[-1])
        detail = "it has stopped"
        if history.stamps_ns:
            detail = f"the newest is {(history.stamps_ns[-1] - link_time_ns) / 1e9:+.2f} s away"
        cause = f"TF has no {self.parent!r} to {self.child!r} at the image's time ({detail})"
        raise TransformError(cause if history.is_changing else f"{cause}, so the link is stale")

    def _is_stale(self, stamp_ns: int, link_time_ns: int) -> bool:
        """Return whether a constant link has timed out by both its stamps and its arrival times."""
        history = self.history
        timeout_ns = history.timeout_ns
        if not timeout_ns or -HISTORY_NS <= link_time_ns - history.stamps_ns[-1] <= timeout_ns:
            return False
        return history.received_ns is None or stamp_ns - history.received_ns > timeout_ns

    def _is_quasi_static(self, stamp_ns: int) -> bool:
        """Return whether the last 4 samples are nearly equal, and the next is not overdue at `stamp_ns`."""
        stamps, poses = self.history.stamps_ns, self.history.values
        if len(stamps) < 2 or len(set(self.history.frames[-4:])) > 1:
            return False
        last_from_parent = rigid.invert(rigid.from_pose(poses[-1]))
        deltas = [rigid.log(last_from_parent @ rigid.from_pose(pose)) for pose in poses[-4:-1]]
        is_on_schedule = 0 < stamp_ns - stamps[-1] < 1.5 * (stamps[-1] - stamps[-2])
        return is_on_schedule and bool((np.abs(deltas) < _QUASI_STATIC_TOLERANCE).all())


def _find_rejection_reason(parent: str, child: str, pose: Values) -> str | None:
    """Return the reason for which tf2 would ignore this transform, or None if it is valid."""
    if not parent or not child:
        return "lacks a frame's name"
    if parent == child:
        return "joins a frame to itself"
    if not math.hypot(*pose) < 1e9:
        return "is not finite"
    norm = math.hypot(*pose[3:])
    if abs(norm**2 - 1) >= _QUATERNION_TOLERANCE:
        return f"has no unit quaternion (its length is {norm:.3f})"
    return None


class TransformBuffer:
    """The TF tree.

    In queries, `stamp_ns` is on the LiDAR's clock, and 0 selects the latest transforms, as in tf2.
    `offset_ns` is the LiDAR's clock minus the camera's.
    """

    def __init__(self) -> None:
        self.links: dict[str, TransformLink] = {}
        """By child frame, least recently updated first."""
        self.rejected: dict[str, str] = {}
        """By child frame, the reason why its latest transform was ignored."""
        self.revision = 0
        """Incremented by each stored transform."""

    def add_transform(
        self,
        parent: str,
        child: str,
        stamp_ns: int,
        pose: Values,
        static: bool,
        received_ns: int | None = None,
    ) -> None:
        """Store `pose` (x y z qx qy qz qw) of `child` in `parent`.

        `received_ns` is the latest cloud's stamp, which is the reference for link timeouts.
        Raises TransformError, with the tree unchanged, for a transform that tf2 would ignore.
        """
        self.rejected.pop(child, None)
        if reason := _find_rejection_reason(parent, child, pose):
            cause = f"The transform from {parent!r} to {child!r} {reason}, and is ignored"
            if len(self.rejected) < MAX_FRAMES:
                self.rejected[child] = cause
            raise TransformError(cause, "fix its publisher.", "bad_tf")
        link = self.links.pop(child, None)
        if link is None and len(self.links) >= MAX_FRAMES:
            self.links.pop(next((name for name, other in self.links.items() if not other.static), ""), None)
        if link is None or static:
            link = TransformLink(parent, child, static, pose)
        self.links[child] = link
        self.revision += 1
        if not static:
            link.static = False
            link.history.add_sample(stamp_ns, pose, parent, received_ns)
            link.parent, link.latest_pose = link.history.frames[-1], link.history.values[-1]

    def get_frames(self) -> list[str]:
        """Return the sorted names of all frames."""
        return sorted(self.links.keys() | {link.parent for link in self.links.values()})

    def get_path_to_root(self, frame: str, stamp_ns: int = 0, offset_ns: int = 0) -> list[str]:
        """Return `frame` followed by its ancestors at `stamp_ns`. A cycle ends the path."""
        path = [frame]
        while link := self.links.get(path[-1]):
            if (parent := link.get_parent(stamp_ns, offset_ns)) in path:
                break
            path.append(parent)
        return path

    def find_path(
        self, target: str, source: str, stamp_ns: int = 0, offset_ns: int = 0
    ) -> list[list[TransformLink]] | None:
        """Return two lists, the links from `target` and from `source` to their common ancestor, or None."""
        paths = [self.get_path_to_root(frame, stamp_ns, offset_ns) for frame in (target, source)]
        ancestor = next((frame for frame in paths[0] if frame in paths[1]), None)
        if ancestor is None:
            return None
        return [[self.links[frame] for frame in path[: path.index(ancestor)]] for path in paths]

    def is_rigidly_connected(self, target: str, source: str) -> bool:
        """Return whether `target` and `source` are connected by constant links only."""
        path = self.find_path(target, source)
        return path is not None and not any(link.history.is_changing for link in path[0] + path[1])

    def is_update_pending(
        self, target: str, source: str, stamp_ns: int, offset_ns: int, timeout_ns: int
    ) -> bool:
        """Return whether any link on the path was last updated less than `timeout_ns` before `stamp_ns`."""
        path = self.find_path(target, source, stamp_ns, offset_ns) or []
        for history in (link.history for links in path for link in links if link.history.stamps_ns):
            age_ns = stamp_ns + history.get_clock_shift_ns(stamp_ns, offset_ns) - history.stamps_ns[-1]
            if 0 < age_ns < timeout_ns:
                return True
        return False

    def lookup_transform(self, target: str, source: str, stamp_ns: int = 0, offset_ns: int = 0) -> np.ndarray:
        """Return the (4, 4) target_from_source at `stamp_ns`. Raises TransformError if it is unavailable."""
        path = self.find_path(target, source, stamp_ns, offset_ns)
        if path is None:
            raise TransformError(f"TF has no transform from {source!r} to {target!r}")
        poses = [np.eye(4), np.eye(4)]
        for side, links in enumerate(path):
            for link in links:
                poses[side] = link.get_transform(stamp_ns, offset_ns) @ poses[side]
        return rigid.invert(poses[0]) @ poses[1]
