"""`LocalMap`: the surfels of recent frames of all cameras of a rig, and the conditions that reset them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.inference.local_map import surfels
from depth_completion_ros.inference.local_map.creation import create_surfels
from depth_completion_ros.inference.local_map.observation import Observation
from depth_completion_ros.inference.local_map.rendering import render_surfels

MAX_SURFELS = 400_000
"""30 MB. The oldest surfels are dropped first."""
MAX_UNSEEN_M = 15.0
"""The travel for which a surfel is kept out of view, on its way to another camera of the rig."""
MAX_CAMERAS = 32
MAX_FRAME_GAP_S = 2.0
MAX_SPEED_M_S = 70.0
MAX_ANGULAR_SPEED_RAD_S = 6.0
STAMP_TOLERANCE_S = 0.01
MIN_AGREEMENT = 0.3
"""If a smaller fraction of the map agrees with the newest scan, the poses are wrong."""
MIN_GAIN_SAMPLES = 12
KEYFRAME_DISTANCE_M, KEYFRAME_ANGLE_RAD, KEYFRAME_INTERVAL_S = 0.2, math.radians(1), 1.0
"""A camera adds surfels once it has moved, rotated or waited this much since it last did."""


class StampedPose(NamedTuple):
    stamp_ns: int
    odom_from_camera: np.ndarray

    def measure_motion(self, earlier: "StampedPose") -> tuple[float, float, float]:
        """Return the time in s, the distance in m and the rotation angle in rad since `earlier`."""
        motion = rigid.invert(earlier.odom_from_camera) @ self.odom_from_camera
        distance_m = float(np.linalg.norm(motion[:3, 3]))
        return (self.stamp_ns - earlier.stamp_ns) / 1e9, distance_m, rigid.get_rotation_angle(motion)


@dataclass
class _CameraMapState:
    index: int
    camera_hash: int
    """Only the hash, since a reference would keep a replaced camera's remap tables alive."""
    pose: StampedPose
    odometer_m: float
    keyframe_pose: StampedPose | None = None
    log_gains: np.ndarray = field(default_factory=lambda: np.zeros((MAX_CAMERAS, 3), np.float32))
    """By camera index, the offset from stored colors to this camera's exposure and white balance."""

    def update_gains(self, color_differences: np.ndarray, camera_indices: np.ndarray) -> None:
        """Fit `log_gains` to the (n, 3) `color_differences` of surfels from the (n,) `camera_indices`."""
        counts = np.bincount(camera_indices, minlength=1)
        fitted = {
            index: np.median(color_differences[camera_indices == index], axis=0)
            for index in np.flatnonzero(counts >= MIN_GAIN_SAMPLES)
        }
        if fitted:
            # A change of this camera's exposure also applies to the cameras without samples.
            self.log_gains += fitted[counts.argmax()] - self.log_gains[counts.argmax()]
            self.log_gains[list(fitted)] = list(fitted.values())


class LocalMap:
    """A bounded map of the surfaces that the LiDAR measured in view of a camera. Not thread-safe."""

    def __init__(self) -> None:
        self.reset()

    def __len__(self) -> int:
        return len(self._surfels)

    def reset(self) -> None:
        """Remove all surfels and the state of all cameras."""
        self._buffer = self._surfels = np.empty((0, surfels.FIELD_COUNT), np.float32)
        """The surfels are the first rows of the buffer, in the frame of `_pose`."""
        self._pose: StampedPose | None = None
        self._pose_epoch = 0
        self._odometer_m = 0.0
        self._cameras: dict[tuple[str | None, str], _CameraMapState] = {}

    def update(self, frame: Frame, observation: Observation) -> np.ndarray:
        """Add `observation` of `frame`, which must have a pose, and return the map's view outside its scan.

        The result is inverse depth in 1/m in the observation's grid, and 0 for none.
        """
        camera = self._move_to_frame(frame)
        agreement, color_differences, camera_indices = surfels.compare_surfels(self._surfels, observation)
        if agreement < MIN_AGREEMENT:
            self._surfels = self._buffer[:0]
        else:
            camera.update_gains(color_differences, camera_indices)
        is_keyframe = not len(self) or _is_keyframe(camera)
        max_unseen_m = MAX_UNSEEN_M if len(self._cameras) > 1 else 0.0
        self._surfels = surfels.prune_surfels(self._surfels, observation, is_keyframe, max_unseen_m)
        inverse_depth = render_surfels(self._surfels, observation, camera.log_gains)
        if is_keyframe:
            camera.keyframe_pose = camera.pose
            log_gain = camera.log_gains[camera.index]
            self._append_surfels(create_surfels(observation, camera.index, log_gain, frame.scans))
        return inverse_depth

    def _move_to_frame(self, frame: Frame) -> _CameraMapState:
        """Transform the map to the pose and time of `frame`, or reset it. Returns the frame's camera."""
        pose = StampedPose(frame.stamp_ns, np.array(frame.odom_from_camera, float))
        key = frame.camera_name, frame.frame_id
        if not self._is_continuous(frame, pose, self._cameras.get(key)):
            self.reset()
        camera = self._cameras.setdefault(
            key, _CameraMapState(len(self._cameras), hash(frame.camera), pose, self._odometer_m)
        )
        # Every camera travels the rig's path, so their distances are not summed.
        camera.odometer_m += pose.measure_motion(camera.pose)[1]
        travel_m = max(0.0, camera.odometer_m - self._odometer_m)
        previous = self._pose or pose
        transform = rigid.invert(pose.odom_from_camera) @ previous.odom_from_camera
        elapsed_s = (pose.stamp_ns - previous.stamp_ns) / 1e9
        self._surfels = surfels.move_surfels(self._surfels, transform, elapsed_s, travel_m)
        self._odometer_m = camera.odometer_m = self._odometer_m + travel_m
        self._pose = camera.pose = pose
        self._pose_epoch = frame.pose_epoch
        return camera

    def _is_continuous(self, frame: Frame, pose: StampedPose, camera: _CameraMapState | None) -> bool:
        """Return whether the map is valid for `frame`, whose camera has the state `camera`, if any."""
        if self._pose is None or frame.pose_epoch != self._pose_epoch:
            return False
        # The frames of different cameras may be out of order.
        if abs(pose.stamp_ns - self._pose.stamp_ns) > MAX_FRAME_GAP_S * 1e9:
            return False
        if camera is None:
            return len(self._cameras) < MAX_CAMERAS
        elapsed_s, distance_m, angle_rad = pose.measure_motion(camera.pose)
        return (
            camera.camera_hash == hash(frame.camera)
            and elapsed_s >= 0
            and distance_m <= MAX_SPEED_M_S * (elapsed_s + STAMP_TOLERANCE_S)
            and angle_rad <= MAX_ANGULAR_SPEED_RAD_S * (elapsed_s + STAMP_TOLERANCE_S)
        )

    def _append_surfels(self, added: np.ndarray) -> None:
        kept = self._surfels[max(0, len(self) + len(added) - MAX_SURFELS) :]
        if not len(self._buffer):
            self._buffer = np.empty((MAX_SURFELS, surfels.FIELD_COUNT), np.float32)
        if len(kept) < len(self):
            self._buffer[: len(kept)] = kept
        self._surfels = self._buffer[: len(kept) + len(added)]
        self._surfels[len(kept) :] = added


def _is_keyframe(camera: _CameraMapState) -> bool:
    if camera.keyframe_pose is None:
        return True
    elapsed_s, distance_m, angle_rad = camera.pose.measure_motion(camera.keyframe_pose)
    return (
        elapsed_s >= KEYFRAME_INTERVAL_S
        or distance_m >= KEYFRAME_DISTANCE_M
        or angle_rad >= KEYFRAME_ANGLE_RAD
    )
