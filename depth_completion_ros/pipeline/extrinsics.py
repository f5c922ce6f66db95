"""The pose of each LiDAR relative to the camera, from the extrinsics setting or from TF."""

from collections.abc import Sequence

import numpy as np

from depth_completion_ros.calibration import kitti
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.transforms import TransformBuffer, TransformError
from depth_completion_ros.pipeline.camera_resolver import CameraView
from depth_completion_ros.pipeline.checks.geometry import check_optical_frame
from depth_completion_ros.pipeline.pending_frame import PendingScan
from depth_completion_ros.pipeline.sync.sweeps import Sweep
from depth_completion_ros.settings import Settings


class ExtrinsicsResolver:
    def __init__(self, image_topic: str, cloud_topics: Sequence[str], transforms: TransformBuffer) -> None:
        self._image_topic = image_topic
        self._cloud_topics = cloud_topics
        self._transforms = transforms

    def resolve_scan(
        self, topic: str, sweep: Sweep, image_stamp_ns: int, view: CameraView, settings: Settings
    ) -> PendingScan:
        """Return `sweep` with its exposure time and its pose then. Raises InputError if there is no pose."""
        cloud = sweep.newest_cloud
        image_frame_id, is_kitti = view.image_frame_id, view.resolved.is_kitti
        exposure_ns = settings.get_exposure_ns(image_stamp_ns)
        gap_ns = exposure_ns - cloud.stamp_ns
        if is_kitti and not settings.clock_offset and 0 < gap_ns < kitti.MAX_IMAGE_DELAY_NS:
            exposure_ns = cloud.stamp_ns  # KITTI's LiDAR triggers the camera, whose stamps are late
        if settings.extrinsics:
            pose = rigid.from_pose(settings.get_extrinsics(self._cloud_topics.index(topic)))
        elif image_frame_id and cloud.frame_id:
            pose = self._lookup_pose(image_frame_id, cloud.frame_id, exposure_ns, settings.clock_offset_ns)
            check_optical_frame(self._transforms, image_frame_id)
        else:
            cause = f"Messages on {topic if image_frame_id else self._image_topic} have no frame_id for TF"
            raise InputError(cause, "set the frame in the driver, or set extrinsics.", "missing_tf")
        camera_from_lidar = view.resolved.to_output_frame(pose)
        has_azimuth_times = is_kitti and cloud.clock is None and not cloud.is_deskewed
        seconds_per_radian = kitti.SECONDS_PER_RADIAN if has_azimuth_times else 0.0
        gap_s = abs(gap_ns) / 1e9
        return PendingScan(topic, sweep, pose, camera_from_lidar, exposure_ns, gap_s, seconds_per_radian)

    def _lookup_pose(self, target: str, source: str, stamp_ns: int, offset_ns: int) -> np.ndarray:
        """Return (4, 4) target_from_source. Raises InputError with the probable reason if TF has none."""
        transforms = self._transforms
        try:
            return transforms.lookup_transform(target, source, stamp_ns, offset_ns)
        except TransformError as error:
            cause, fix = str(error), "keep publishing it, or put it on /tf_static if it never moves."
            if not transforms.find_path(target, source):
                frames = transforms.get_frames()
                names = ", ".join(map(repr, frames[:12])) + (", ..." if len(frames) > 12 else "")
                cause += f" (it has {names})" if frames else " (nothing has arrived on /tf or /tf_static)"
                fix = "publish it, with static_transform_publisher or a URDF, or set extrinsics."
                roots = (transforms.get_path_to_root(frame)[-1] for frame in (target, source))
                if reason := next(filter(None, map(transforms.rejected.get, roots)), None):
                    cause, fix = f"{error}. {reason}", "fix its publisher."
            raise InputError(cause, fix, "missing_tf") from error
