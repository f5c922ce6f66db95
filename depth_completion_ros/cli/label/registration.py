"""LiDAR odometry: GICP registration of each frame against a local map of the preceding scans."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import small_gicp

from depth_completion_ros.cli.label.accumulation import PosedFrame
from depth_completion_ros.cli.source import RecordedFrame
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.frame import Frame, is_return
from depth_completion_ros.geometry.projection import deskew_points

_MAP_SCAN_COUNT = 4
_MAX_GAP_S = 1.0
_VOXELS_PER_MEDIAN_RANGE = 40  # Gives 25 cm in a street, and a few centimeters in a room.
_MIN_POINTS = 100
_MIN_INLIER_FRACTION = 0.4
_THREAD_COUNT = max(1, min(8, (os.cpu_count() or 1) - 1))


def register_frames(frames: Iterable[RecordedFrame], estimate_motion: bool) -> Iterator[PosedFrame]:
    """Yield `frames` with their poses. A gap or a registration failure starts a new segment.

    With `estimate_motion`, frames without a measured translation are deskewed with the velocity from
    registration. The first frame of a segment gets it from the second, so the output lags by one frame.
    """
    segment = None
    for recorded in frames:
        previous = segment.extend(recorded, estimate_motion) if segment else None
        if segment:
            yield previous or segment.latest
        if previous is None:
            segment = _Segment(recorded, segment.latest.segment_index + 1 if segment else 0)
    if segment:
        yield segment.latest


def _extract_points(frame: Frame) -> np.ndarray:
    """Return the (N, 3) deskewed returns of all scans of `frame`, in the camera's frame."""
    points = np.concatenate([deskew_points(scan)[is_return(scan.points)] for scan in frame.scans])
    return points[(np.abs(points) < 1000).all(axis=1)]


def _apply_twist(frame: Frame, camera_twist: np.ndarray) -> Frame:
    """Return `frame` with the twist of each scan derived from the (6,) `camera_twist`."""
    scans = (
        replace(scan, twist=rigid.transform_twist(rigid.invert(scan.camera_from_lidar), camera_twist))
        for scan in frame.scans
    )
    return replace(frame, scans=tuple(scans))


class _Segment:
    """The odometry state of consecutive registered frames. The world frame is the camera frame of `first`."""

    def __init__(self, first: RecordedFrame, index: int) -> None:
        points = _extract_points(first.frame)
        self.latest = PosedFrame(first.frame, first.name, points, np.eye(4), index)
        self._camera_twist: np.ndarray | None = None  # Between the latest two frames.
        median_range_m = np.median(np.linalg.norm(points, axis=1)) if len(points) else 0
        self._voxel_m = float(np.clip(median_range_m / _VOXELS_PER_MEDIAN_RANGE, 0.03, 0.3))
        self._local_map = self._downsample_scan(self.latest)

    def extend(self, recorded: RecordedFrame, estimate_motion: bool) -> PosedFrame | None:
        """Register `recorded` as the new `latest`, and return the previous one. Returns None on failure."""
        frame = recorded.frame
        interval_s = (frame.stamp_ns - self.latest.frame.stamp_ns) / 1e9
        if not 0 < interval_s <= _MAX_GAP_S:
            return None
        twist = self._camera_twist
        scan = next((scan for scan in frame.scans if np.any(scan.twist)), None)
        measured = rigid.transform_twist(scan.camera_from_lidar, scan.twist) if scan else np.zeros(6)
        if scan and any(pending.has_translation for pending in recorded.pending.scans):
            twist = measured
        elif estimate_motion and twist is not None:
            twist = np.r_[twist[:3], measured[3:]] if scan else twist  # an IMU measures only the rotation
            frame = _apply_twist(frame, twist)
        points = _extract_points(frame)
        if twist is not None:
            motion = self._register_points(points, rigid.exp(twist * interval_s), (6, 2))
        else:
            motion = self._register_points(points, rigid.exp(measured * interval_s), (16, 6, 2))
        if twist is None and motion is not None and estimate_motion:
            twist = rigid.log(motion) / interval_s
            frame, first_frame = _apply_twist(frame, twist), _apply_twist(self.latest.frame, twist)
            self.latest = replace(self.latest, frame=first_frame, points=_extract_points(first_frame))
            self._local_map = self._downsample_scan(self.latest)
            points = _extract_points(frame)
            motion = self._register_points(points, motion, (2,))
        if motion is None:
            return None
        self._camera_twist = rigid.log(motion) / interval_s
        previous = self.latest
        pose = previous.world_from_camera @ motion
        self.latest = PosedFrame(frame, recorded.name, points, pose, previous.segment_index)
        self._local_map = (self._local_map + self._downsample_scan(self.latest))[-_MAP_SCAN_COUNT:]
        return previous

    def _downsample_scan(self, posed: PosedFrame) -> list[np.ndarray]:
        """Return a list of the voxel-filtered (N, 3) world points of `posed`, empty below _MIN_POINTS."""
        if len(posed.points) < _MIN_POINTS:
            return []
        cloud = small_gicp.voxelgrid_sampling(posed.points.astype(float), self._voxel_m)
        return [rigid.transform_points(posed.world_from_camera, cloud.points()[:, :3])]

    def _register_points(
        self, points: np.ndarray, guess: np.ndarray, radii: tuple[int, ...]
    ) -> np.ndarray | None:
        """Return the (4, 4) transform of the (N, 3) `points` into the latest frame, or None without overlap.

        GICP starts at `guess`, and runs once for each correspondence distance of `radii`, in voxels.
        """
        if not self._local_map or len(points) < _MIN_POINTS:
            return None
        latest_from_world = rigid.invert(self.latest.world_from_camera)
        map_points = rigid.transform_points(latest_from_world, np.vstack(self._local_map))
        target, tree = small_gicp.preprocess_points(map_points, self._voxel_m, 15, _THREAD_COUNT)
        source, _ = small_gicp.preprocess_points(points.astype(float), self._voxel_m, 15, _THREAD_COUNT)
        align = partial(small_gicp.align, num_threads=_THREAD_COUNT, rotation_epsilon=1e-4)
        for radius in radii:
            result = align(target, source, tree, guess, max_correspondence_distance=radius * self._voxel_m)
            guess = result.T_target_source
        has_overlap = result.num_inliers >= _MIN_INLIER_FRACTION * source.size()
        return guess if has_overlap and np.isfinite(guess).all() else None
