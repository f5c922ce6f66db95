"""Frames that are checked but not yet decoded, so that dropping a superseded frame is cheap."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.geometry.ground import is_inverted
from depth_completion_ros.geometry.moving_objects import compensate_moving_objects, find_moving_objects
from depth_completion_ros.messages.cloud import Cloud
from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline.camera_resolver import CameraView
from depth_completion_ros.pipeline.motion.accumulation import accumulate_scans
from depth_completion_ros.pipeline.sync.sweeps import Sweep


@dataclass(frozen=True, eq=False)
class PendingScan:
    """A sweep with its pose and motion. Fields without a docstring are those of `Scan`."""

    topic: str
    sweep: Sweep
    image_frame_from_lidar: np.ndarray
    """(4, 4) as given by TF or the extrinsics setting: before rectification, baseline and correction."""
    camera_from_lidar: np.ndarray
    exposure_ns: int
    """The image's exposure time on the LiDAR's clock."""
    pairing_error_s: float
    """The absolute time difference between the image and the sweep."""
    seconds_per_radian: float
    twist: np.ndarray | None = None
    """None if deskew is off or there is no motion source."""
    twist_source: str = ""
    """The source of `twist`, or the reason why there is none."""
    has_translation: bool = False
    """Whether the linear part of `twist` is measured. With an IMU alone it is unknown."""
    twist_failure: str = ""
    """Why the other motion sources are unusable, if `twist` is from the IMU in their place."""
    earlier_twists: Mapping[Cloud, np.ndarray] = field(default_factory=dict)
    """The clouds to accumulate, each with the LiDAR's (6,) mean twist from then until the exposure."""
    adjacent_sweep: Sweep | None = None
    """The sweep to compare with, for objects that move with the vehicle."""
    ego_mask: np.ndarray | None = None
    camera_twist: np.ndarray | None = None
    correction: np.ndarray | None = None

    def decode(self, camera: Camera) -> Scan:
        """Decode the points, and accumulate those of the earlier clouds that are in view of `camera`."""
        twist = np.zeros(6) if self.twist is None else self.twist
        scan = self._build_scan(self.sweep.points, self.sweep.get_times_s(self.exposure_ns), twist)
        if self.adjacent_sweep:
            scan = self._compensate_moving_objects(scan, self.adjacent_sweep)
        earlier_scans = [
            self._build_scan(cloud.get_points(), cloud.get_times_s(self.exposure_ns), earlier_twist)
            for cloud, earlier_twist in self.earlier_twists.items()
        ]
        scan = accumulate_scans(scan, earlier_scans, camera) if earlier_scans else scan
        return replace(scan, correction=self.correction)

    def _compensate_moving_objects(self, scan: Scan, adjacent: Sweep) -> Scan:
        reference = self._build_scan(adjacent.points, adjacent.get_times_s(self.exposure_ns), scan.twist)
        if (objects := find_moving_objects(scan, reference)) is None:
            return scan
        sweep = self.sweep
        times_s = sweep.get_measurement_times_s(self.exposure_ns) if sweep.newest_cloud.is_deskewed else None
        return compensate_moving_objects(scan, objects, times_s, is_inverted(sweep.coarse_sample))

    def _build_scan(self, points: np.ndarray, times_s: np.ndarray | float, twist: np.ndarray) -> Scan:
        pose = self.camera_from_lidar
        if np.abs(pose[:3, 3]).max() > 1000:
            # The cloud is in map coordinates, which float32 would round to decimeters.
            origin = -pose[:3, :3].T @ pose[:3, 3]
            points = np.where(points.any(axis=1, keepdims=True), points - origin, 0)
            pose = pose.copy()
            pose[:3, 3] = 0
        return Scan(points, pose, times_s, twist, self.seconds_per_radian, self.ego_mask, self.camera_twist)


@dataclass(frozen=True, eq=False)
class PendingFrame:
    """An image with its camera and at least one scan. Fields without a docstring are those of `Frame`."""

    camera_name: str
    image: CameraImage
    view: CameraView
    scans: tuple[PendingScan, ...]
    cloud_count: int
    """The number of received clouds that this frame accounts for."""
    received_ns: int
    """The arrival time of the last of its messages."""
    odom_from_camera: np.ndarray | None = None
    pose_epoch: int = 0

    @property
    def stamp_ns(self) -> int:
        return self.image.stamp_ns

    @property
    def exposure_offset_ns(self) -> int:
        """The exposure time on the first LiDAR's clock, minus the image's stamp."""
        return self.scans[0].exposure_ns - self.stamp_ns

    @property
    def pairing_error_s(self) -> float:
        """The greatest time difference between the image and one of its sweeps."""
        return max(scan.pairing_error_s for scan in self.scans)

    def decode(self) -> Frame:
        """Decode the image and the scans, on any thread. Raises InputError for a corrupt compressed image."""
        view, camera = self.view, self.view.resolved.camera
        scans = tuple(scan.decode(camera) for scan in self.scans)
        return Frame(
            self.image.decode_rgb(),
            camera,
            scans,
            self.stamp_ns,
            view.output_frame_id,
            view.static_transform,
            self.camera_name,
            self.odom_from_camera,
            self.pose_epoch,
        )
