"""The twists that deskew a scan. Each is (6,): linear velocity in m/s, then angular velocity in rad/s."""

from dataclasses import replace

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.pipeline.camera_resolver import CameraView
from depth_completion_ros.pipeline.motion.sources import MotionSources, TwistEstimate
from depth_completion_ros.pipeline.pending_frame import PendingScan
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.faults import Fault

_NO_MOTION_FIX = "give odometry, a twist or TF from odom, or set deskew to false if the rig stands still."


def add_twists(motion: MotionSources, scan: PendingScan, view: CameraView, settings: Settings) -> PendingScan:
    """Return `scan` with the twists of its sweep, of its earlier clouds and of a rolling-shutter camera.

    Raises InputError if `frame_rate` is camera and the sweep is too old to use without a twist.
    """
    if not settings.deskew:
        return replace(scan, earlier_twists=dict.fromkeys(scan.sweep.earlier_clouds, np.zeros(6)))

    def estimate_until_exposure(first_ns: int, last_ns: int) -> TwistEstimate:
        start_ns, end_ns = min(first_ns, scan.exposure_ns), max(last_ns, scan.exposure_ns)
        return estimate_lidar_twist(motion, scan, view, settings, start_ns, end_ns)

    estimate = estimate_until_exposure(*scan.sweep.span_ns)
    is_stale = settings.frame_rate == "camera" and scan.pairing_error_s > settings.max_time_difference
    if is_stale and not estimate.has_translation:
        reason = "There is no motion source" if estimate.twist is None else "An IMU gives no translation"
        cause = f"{reason}, so sweeps on {scan.topic} cannot be moved to the images' times"
        raise InputError(cause, _NO_MOTION_FIX, "no_motion")
    earlier = {cloud: estimate_until_exposure(*cloud.span_ns).twist for cloud in scan.sweep.earlier_clouds}
    earlier_twists = {cloud: value for cloud, value in earlier.items() if value is not None}
    scan = replace(
        scan,
        twist=estimate.twist,
        twist_source=estimate.source,
        has_translation=estimate.has_translation,
        twist_failure=estimate.failure,
        earlier_twists=earlier_twists,
        adjacent_sweep=scan.sweep.adjacent_sweep if estimate.has_translation else None,
    )
    if settings.readout_time:
        first_row_ns = scan.exposure_ns - settings.clock_offset_ns
        last_row_ns = first_row_ns + round(abs(settings.readout_time) * 1e9)
        estimate = estimate_camera_twist(motion, scan, view, settings, first_row_ns, last_row_ns)
        scan = replace(scan, camera_twist=estimate.twist)
    return scan


def estimate_lidar_twist(
    motion: MotionSources, scan: PendingScan, view: CameraView, settings: Settings, start_ns: int, end_ns: int
) -> TwistEstimate:
    """Estimate the mean twist of the frame of `scan` from `start_ns` to `end_ns` on the LiDAR's clock."""
    lidar_from = {scan.sweep.newest_cloud.frame_id: np.eye(4)}
    if settings.extrinsics:  # TF may contain only one of the two sensors
        lidar_from.setdefault(view.image_frame_id, rigid.invert(scan.image_frame_from_lidar))
    return motion.estimate_twist(lidar_from, settings.clock_offset_ns, start_ns, end_ns)


def estimate_camera_twist(
    motion: MotionSources, scan: PendingScan, view: CameraView, settings: Settings, start_ns: int, end_ns: int
) -> TwistEstimate:
    """Estimate the camera's mean twist from `start_ns` to `end_ns` on the camera's clock.

    It differs from the twist of `scan` if the camera is on a gimbal, or if the cloud is in a fixed frame.
    """
    camera_from = {view.image_frame_id: view.resolved.to_output_frame(np.eye(4))}
    if settings.extrinsics:
        camera_from.setdefault(scan.sweep.newest_cloud.frame_id, scan.camera_from_lidar)
    offset_ns = settings.clock_offset_ns
    return motion.estimate_twist(camera_from, offset_ns, start_ns + offset_ns, end_ns + offset_ns)


def describe_deskew(scan: PendingScan, settings: Settings) -> str | Fault:
    """Return a note on how `scan` is deskewed, or a warning if that is incomplete or doubtful."""
    if not settings.deskew:
        return f"Deskew is off: points on {scan.topic} are projected as measured."
    if scan.twist is None:
        cause = f"There is no motion source, so points on {scan.topic} are not deskewed: {scan.twist_source}"
        return Fault("no_motion", cause, _NO_MOTION_FIX, blocking=False)
    if scan.twist_failure:
        cause = f"Points on {scan.topic} are deskewed for the IMU's rotation only: {scan.twist_failure}"
        return Fault("no_motion", cause, _NO_MOTION_FIX, blocking=False)
    cloud = scan.sweep.newest_cloud
    instant, reason, doubt = cloud.deskew_state
    if doubt:
        return Fault("deskew_doubt", doubt, "set deskewed_to to what their producer does.", blocking=False)
    timing = "no usable point times, so each cloud moves as a whole"
    if cloud.is_deskewed:
        timing = f"clouds are already deskewed to their {instant}, {reason}, so each moves as a whole"
    elif cloud.clock:
        timing = cloud.clock.description
    elif scan.seconds_per_radian:
        timing = "point times from azimuth and exposure at the scan's stamp, as on KITTI"
    return f"Deskew of {scan.topic}: motion from {scan.twist_source}; {timing}."
