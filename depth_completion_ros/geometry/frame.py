"""The input of depth completion: one image, its camera model and its LiDAR scans."""

from dataclasses import dataclass, field

import numpy as np

from depth_completion_ros.geometry.camera import Camera

EGO_MASK_RADIUS_M = 3.2
EGO_MASK_VOXEL_M = 0.1


@dataclass(frozen=True, eq=False)
class Scan:
    """One LiDAR's points, each in the LiDAR's frame at its own measurement time."""

    points: np.ndarray
    """(N, 3) in m. May be a read-only view. Rows that are NaN or all zero are ignored."""
    camera_from_lidar: np.ndarray
    """(4, 4) transform into the frame of `Frame.camera` at the exposure time."""
    time_s: np.ndarray | float = 0.0
    """(N,) or scalar: each point's measurement time minus the exposure time."""
    twist: np.ndarray = field(default_factory=lambda: np.zeros(6))
    """(6,) velocity of the LiDAR in its own frame: vx vy vz in m/s, then wx wy wz in rad/s."""
    seconds_per_radian: float = 0.0
    """Added to `time_s` per radian of azimuth, for a spinning LiDAR without per-point times."""
    ego_mask: np.ndarray | None = None
    """Cubic bool voxel grid, to EGO_MASK_RADIUS_M from the LiDAR, of points that move with the vehicle."""
    camera_twist: np.ndarray | None = None
    """(6,) velocity of the camera in its own frame, for a rolling shutter. None derives it from `twist`."""
    correction: np.ndarray | None = None
    """(4, 4) alignment correction by which `camera_from_lidar` has already been left-multiplied."""

    def compute_point_times_s(self) -> np.ndarray:
        """Return (N,) float32 point times relative to the exposure, including the azimuth term."""
        times_s = np.broadcast_to(np.asarray(self.time_s, np.float32), len(self.points))
        if not self.seconds_per_radian:
            return times_s
        azimuth = np.arctan2(self.points[:, 1], self.points[:, 0], dtype=np.float32)
        return times_s + np.float32(self.seconds_per_radian) * azimuth


@dataclass(frozen=True)
class StaticTransform:
    """A static translation that must be published for the output frame to exist in TF."""

    parent_frame_id: str
    translation_m: tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Frame:
    """One image with the scans to project into it."""

    image: np.ndarray
    """(Hs, Ws, 3) uint8 RGB as captured. May be a read-only view of the message."""
    camera: Camera
    scans: tuple[Scan, ...]
    stamp_ns: int = 0
    """The image's header stamp."""
    frame_id: str = ""
    """The optical frame of the outputs: the image's, unless `static_transform` is set."""
    static_transform: StaticTransform | None = None
    """Set for a stereo camera that is offset by its baseline from its images' frame_id."""
    camera_name: str | None = None
    """The camera's name in its rig, which is empty for a single camera. None if it is not from a rig."""
    odom_from_camera: np.ndarray | None = None
    """(4, 4) pose of `camera` at the exposure, in a continuous fixed frame that the rig's cameras share.

    None if the local_map setting is false, or if no motion source gives translation.
    """
    pose_epoch: int = 0
    """Poses are comparable only between frames with the same value."""

    @property
    def point_count(self) -> int:
        return sum(len(scan.points) for scan in self.scans)

    @property
    def lidar_up(self) -> np.ndarray:
        """(3,) z axis of the first scan in the camera's frame, or zeros if there is no scan."""
        return self.scans[0].camera_from_lidar[:3, 2] if self.scans else np.zeros(3)


def is_return(points: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the (N, 3) `points` that are measurements, not NaN or zero placeholders."""
    return np.isfinite(points).all(axis=1) & points.any(axis=1)
