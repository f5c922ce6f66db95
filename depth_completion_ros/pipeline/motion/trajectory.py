"""The poses of a rig's cameras in one continuous fixed frame, for the local map.

The pose of one LiDAR, the reference, is integrated from the motion source. Each camera's pose follows from
its extrinsics, so scans are consistent with each other whatever the cameras' calibration errors are.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.transforms import TransformError
from depth_completion_ros.pipeline.camera_resolver import CameraView
from depth_completion_ros.pipeline.motion.sources import MotionSources, is_world_frame
from depth_completion_ros.pipeline.pending_frame import PendingFrame
from depth_completion_ros.settings import Settings

_STEP_NS = 100_000_000
_SETTLING_NS = 150_000_000
"""Stored poses lag the exposure by this much, so that errors of extrapolated motion do not accumulate."""
_MAX_FRAME_GAP_NS = 2_000_000_000
_MAX_STORED_POSES = 50
_MAX_CORRECTION_CHANGE_RAD = math.radians(0.25)
_MAX_OFFSET_CHANGE_NS = 20_000_000


class _CameraState(NamedTuple):
    """The geometry of a camera's first frame in an epoch, and the stamp of its latest frame."""

    view: CameraView
    extrinsics: np.ndarray
    """(4, 4) from the reference LiDAR to the image's frame."""
    offset_ns: int
    corrections: dict[str, np.ndarray]
    """By cloud topic, the (4, 4) alignment correction."""
    stamp_ns: int


@dataclass
class _Epoch:
    """A run of comparable poses. `topic` and `frame_id` are those of the reference LiDAR."""

    topic: str
    frame_id: str
    poses: deque[tuple[int, np.ndarray]] = field(default_factory=lambda: deque(maxlen=_MAX_STORED_POSES))
    """The stamps and the (4, 4) odom_from_reference, _STEP_NS apart."""
    cameras: dict[str, _CameraState] = field(default_factory=dict)


class RigTrajectory:
    """Adds poses to the frames of all cameras. `cloud_topics` gives the order of the extrinsics setting."""

    def __init__(self, motion: MotionSources, cloud_topics: Sequence[str]) -> None:
        self._motion = motion
        self._cloud_topics = cloud_topics
        self._epoch: _Epoch | None = None
        self._epoch_count = 0

    def reset(self) -> None:
        """Start a new epoch at the next frame."""
        self._epoch = None

    def add_pose(self, frame: PendingFrame, settings: Settings) -> PendingFrame:
        """Return `frame` with `pose_epoch`, and with `odom_from_camera` if it is enabled and known."""
        if not settings.local_map:
            return frame
        scan = frame.scans[0]
        pose = self._estimate_pose(self._epoch, frame, settings) if self._epoch else None
        if pose is None:
            epoch = _Epoch(scan.topic, scan.sweep.newest_cloud.frame_id)
            pose = self._estimate_pose(epoch, frame, settings)
            self._epoch = None if pose is None else epoch
            self._epoch_count += 1
        return replace(frame, odom_from_camera=pose, pose_epoch=self._epoch_count)

    def _estimate_pose(self, epoch: _Epoch, frame: PendingFrame, settings: Settings) -> np.ndarray | None:
        """Return the (4, 4) odom_from_camera, or None if `frame` does not continue `epoch`."""
        scan = frame.scans[0]
        exposure_ns, offset_ns = scan.exposure_ns, frame.exposure_offset_ns
        extrinsics = self._find_extrinsics(epoch, frame, settings)
        if extrinsics is None or not self._update_camera_state(epoch, frame, extrinsics):
            return None
        camera_from_image_frame = scan.camera_from_lidar @ rigid.invert(scan.image_frame_from_lidar)
        reference_from_camera = rigid.invert(camera_from_image_frame @ extrinsics)
        reference_from = {epoch.frame_id: np.eye(4)}
        if settings.extrinsics:  # TF may contain only one of the two sensors
            reference_from.setdefault(frame.view.image_frame_id, rigid.invert(extrinsics))
        if not epoch.poses:  # the origin is at the camera, because a cloud may be in map coordinates
            epoch.poses.append((exposure_ns, rigid.from_pose([*-reference_from_camera[:3, 3], 0, 0, 0, 1])))
        if is_world_frame(epoch.frame_id):  # the reference does not move, so a jump shows in the camera only
            interval_ns = min(epoch.poses[-1][0], exposure_ns), exposure_ns
            camera_from = {frame.view.image_frame_id: np.eye(4)}
            if not self._motion.estimate_twist(camera_from, offset_ns, *interval_ns).is_continuous:
                return None
        pose = self._integrate_motion(epoch, reference_from, offset_ns, exposure_ns)
        return None if pose is None else pose @ reference_from_camera

    def _find_extrinsics(self, epoch: _Epoch, frame: PendingFrame, settings: Settings) -> np.ndarray | None:
        """Return the (4, 4) transform from the reference LiDAR to the image's frame, or None if unknown."""
        if scan := next((scan for scan in frame.scans if scan.topic == epoch.topic), None):
            return scan.image_frame_from_lidar if scan.sweep.newest_cloud.frame_id == epoch.frame_id else None
        if settings.extrinsics:
            return rigid.from_pose(settings.get_extrinsics(self._cloud_topics.index(epoch.topic)))
        exposure_ns = frame.scans[0].exposure_ns
        query = frame.view.image_frame_id, epoch.frame_id, exposure_ns, frame.exposure_offset_ns
        try:
            return self._motion.transforms.lookup_transform(*query)
        except TransformError:
            return None

    def _update_camera_state(self, epoch: _Epoch, frame: PendingFrame, extrinsics: np.ndarray) -> bool:
        """Record `frame`, and return whether its geometry and its time continue those of its camera."""
        offset_ns = frame.exposure_offset_ns
        initial_state = _CameraState(frame.view, extrinsics, offset_ns, {}, frame.stamp_ns)
        state = epoch.cameras.get(frame.camera_name, initial_state)
        epoch.cameras[frame.camera_name] = state._replace(stamp_ns=frame.stamp_ns)
        for scan in frame.scans:
            correction = np.eye(4) if scan.correction is None else scan.correction
            change = correction @ rigid.invert(state.corrections.setdefault(scan.topic, correction))
            if rigid.get_rotation_angle(change) > _MAX_CORRECTION_CHANGE_RAD:
                return False
        path = self._motion.transforms.find_path(frame.view.image_frame_id, epoch.frame_id) or []
        is_static = all(link.static for links in path for link in links)
        return (
            frame.view == state.view
            and frame.stamp_ns >= state.stamp_ns
            and abs(offset_ns - state.offset_ns) <= _MAX_OFFSET_CHANGE_NS
            and not (is_static and np.abs(extrinsics - state.extrinsics).max() > 1e-3)
        )

    def _integrate_motion(
        self, epoch: _Epoch, reference_from: Mapping[str, np.ndarray], offset_ns: int, stamp_ns: int
    ) -> np.ndarray | None:
        """Return the (4, 4) odom_from_reference at `stamp_ns`, or None after a gap or a jump."""

        def advance_pose(start: tuple[int, np.ndarray], end_ns: int) -> np.ndarray | None:
            start_ns, pose = start
            first_ns, last_ns = sorted((start_ns, end_ns))
            estimate = self._motion.estimate_twist(reference_from, offset_ns, first_ns, last_ns, True)
            if estimate.twist is None or not estimate.is_continuous:
                return None
            return pose @ rigid.exp(estimate.twist * (end_ns - start_ns) / 1e9)

        poses, settled_ns = epoch.poses, stamp_ns - _SETTLING_NS
        if not poses[0][0] - _MAX_FRAME_GAP_NS < stamp_ns < poses[-1][0] + _MAX_FRAME_GAP_NS:
            return None
        while (next_ns := poses[-1][0] + _STEP_NS) <= settled_ns:
            if (next_pose := advance_pose(poses[-1], next_ns)) is None:
                return None
            poses.append((next_ns, next_pose))
        start = next((entry for entry in reversed(poses) if entry[0] <= settled_ns), poses[0])
        return advance_pose(start, stamp_ns)
