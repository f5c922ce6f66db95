"""Plausibility checks of a scan's unit, the camera's focal length, the axis convention and the overlap."""

import math

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.transforms import TransformBuffer
from depth_completion_ros.pipeline.camera_resolver import CameraView
from depth_completion_ros.pipeline.pending_frame import PendingScan
from depth_completion_ros.settings import Settings

OPTICAL_FROM_BODY = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
_NARROW_FOV_DEG = 2.0
_MIN_NARROW_FOV_RETURNS = 50
_BODY_FRAME_CAUSE = "The camera's frame {!r} is a body frame (x forward, z up), not an optical frame"


def check_optical_frame(transforms: TransformBuffer, frame_id: str) -> None:
    """Raise InputError if TF shows that `frame_id` is a camera's body frame, with an optical child frame."""
    for link in transforms.links.values():
        if link.parent == frame_id and "optical" not in frame_id and not link.history.is_changing:
            pose = link.get_transform(0)
            has_optical_axes = np.allclose(pose[:3, :3], OPTICAL_FROM_BODY[:3, :3].T, atol=0.1)
            if has_optical_axes and np.abs(pose[:3, 3]).max() < 0.15:
                fix = f"set camera_frame to {link.child}, or have the driver stamp its images with that."
                raise InputError(_BODY_FRAME_CAUSE.format(frame_id), fix, "body_frame")


def check_scan_geometry(
    scan: PendingScan, view: CameraView, settings: Settings, last_code: str | None
) -> None:
    """Raise InputError if `scan` is implausible for `view`. `last_code` is its topic's last fault."""
    if settings.cloud_unit == "auto":
        _check_cloud_unit(scan)
    _check_focal_length(scan, view.resolved.camera)
    is_exhaustive = last_code not in ("no_points_in_view", "body_frame")
    _check_overlap(scan, view, not settings.extrinsics, is_exhaustive)


def _check_cloud_unit(scan: PendingScan) -> None:
    """Raise InputError if the ranges are too large to be in meters."""
    points = scan.sweep.coarse_sample
    median_range = _find_excessive_range(points)
    # A cloud in map coordinates is far from its own origin, but near the camera.
    if median_range and _find_excessive_range(rigid.transform_points(scan.camera_from_lidar, points)):
        unit = "mm" if median_range > 4000 else "cm"
        raise InputError(
            f"The cloud on {scan.topic} seems to be in centimeters or millimeters, not meters: its median "
            f"range is {median_range:.0f}",
            f"publish meters, or set cloud_unit to its unit, probably {unit}. If it is in meters, set m.",
            "cloud_unit",
        )


def _find_excessive_range(points: np.ndarray) -> float | None:
    """Return the median range of the (N, 3) `points` if it is implausible in meters, and otherwise None."""
    ranges = np.linalg.norm(points, axis=1)
    if len(ranges) < 16 or ranges.max() < 150:
        return None
    is_valid = ranges < 0.999 * ranges.max()  # some drivers report a missing return at the maximum range
    quartile, median = np.quantile(ranges[is_valid] if is_valid.sum() >= 8 else ranges, (0.25, 0.5))
    # Only narrow or airborne LiDARs have mostly distant returns, and those do not surround the sensor.
    octants = (np.arctan2(points[is_valid, 1], points[is_valid, 0]) // (np.pi / 4)).astype(int) % 8
    sines = points[:, 2] / ranges.clip(1e-9)
    spans_horizon = min((sines > 0.03).mean(), (sines < -0.03).mean()) > 0.1
    is_surrounded = spans_horizon and np.bincount(octants, minlength=8).all()
    return float(median) if quartile > 50 and median > (150 if is_surrounded else 500) else None


def _check_focal_length(scan: PendingScan, camera: Camera) -> None:
    """Raise InputError if the field of view is so narrow that it contains almost no returns."""
    fov_deg = math.degrees(max(camera.width / camera.fx, camera.height / camera.fy))
    if fov_deg > _NARROW_FOV_DEG:
        return
    with np.errstate(invalid="ignore", over="ignore"):
        return_count = _count_in_view(camera, scan.camera_from_lidar, scan.sweep.points)
    if return_count < _MIN_NARROW_FOV_RETURNS:
        raise InputError(
            f"The calibration's focal length gives a field of view of {fov_deg:.1f} degrees, which contains "
            f"only {return_count} returns",
            "check that fx is in pixels, width / (2 tan(fov / 2)), and set camera_info_file to correct it.",
            "focal_length",
        )


def _check_overlap(scan: PendingScan, view: CameraView, is_from_tf: bool, is_exhaustive: bool) -> None:
    """Raise InputError if no return is in view, or if the returns show that the frame is a body frame.

    `is_exhaustive` samples many more points before failing, which is too slow to repeat for every frame.
    """

    camera, points = view.resolved.camera, scan.sweep.coarse_sample
    visible_count = _count_in_view(camera, scan.camera_from_lidar, points)
    for sample_size, min_count in ((1 << 13, 4), (1 << 17, int(is_exhaustive))):
        if visible_count < min_count:
            points = scan.sweep.sample_points(sample_size)
            visible_count = _count_in_view(camera, scan.camera_from_lidar, points)
    # A body frame's z axis is vertical. So is that of an upward camera, which has `optical` in its name.
    is_optical = visible_count and is_from_tf and "optical" in view.image_frame_id
    may_be_body = abs(scan.image_frame_from_lidar[2, 2]) > 0.7 and not is_optical
    pose_if_body = view.resolved.to_output_frame(OPTICAL_FROM_BODY @ scan.image_frame_from_lidar)
    if may_be_body and _count_in_view(camera, pose_if_body, points) > 10 * visible_count:
        if is_from_tf:
            fix = "add a child frame in TF (quaternion -0.5 0.5 -0.5 0.5) and set camera_frame to that."
            raise InputError(_BODY_FRAME_CAUSE.format(view.image_frame_id), fix, "body_frame")
        cause = "extrinsics is given in the camera's body frame (x forward, z up), not its optical frame"
        raise InputError(cause, "give the LiDAR's pose with z forward, x right and y down.", "body_frame")
    lidar_frame_id = scan.sweep.newest_cloud.frame_id
    if not len(points):
        cause = f"No points are in view: the cloud in {lidar_frame_id!r} has no returns"
        raise InputError(cause, "check the LiDAR, its driver and any filter after it.", "no_points_in_view")
    if not visible_count:
        raise InputError(
            f"No points are in view: the whole cloud in {lidar_frame_id!r} falls outside the camera's image",
            f"check that {'TF' if is_from_tf else 'extrinsics'} gives the LiDAR's pose in the camera's "
            "optical frame (z forward), not the inverse, and that their views overlap.",
            "no_points_in_view",
        )


def _count_in_view(camera: Camera, camera_from_lidar: np.ndarray, points: np.ndarray) -> int:
    return int(camera.is_in_view(rigid.transform_points(camera_from_lidar, points)).sum())
