"""Derivation of the output camera model from a calibration, the image size and the settings.

The outputs always have the axes of the optical frame, so that a consumer needs only K: the rectification map
applies or inverts R, and a stereo baseline becomes a separate frame.
"""

import math
import re
from dataclasses import dataclass

import numpy as np

from depth_completion_ros.calibration import kitti
from depth_completion_ros.calibration.camera_info import CalibrationError, CameraCalibration
from depth_completion_ros.calibration.image_size import adjust_to_image_size, rectify_roi
from depth_completion_ros.calibration.lens_models import resolve_distortion, validate_rectified_model
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.camera import IDENTITY, Camera, Intrinsics, Lens
from depth_completion_ros.settings import Settings

_RECTIFIED_TOPIC = re.compile(r"(?<![a-z])(?<!un_)(rect|rectified|undistort|undistorted)(?![a-z])")
_MIN_FOV_DEG, _MAX_FOV_DEG = 0.5, 165.0  # Of a pinhole model. The widest fisheye's focal length gives 145.
_MAX_BASELINE_M = 10.0


@dataclass(frozen=True)
class ResolvedCamera:
    """The output camera, and its position relative to the images' frame."""

    camera: Camera
    position_m: tuple[float, float, float]
    """The camera's position in the images' frame. Zero without a stereo baseline."""
    is_kitti: bool
    description: str
    """How the calibration was interpreted, for the log."""
    residual_baseline_m: tuple[float, ...] = (0.0, 0.0, 0.0)
    """The part of KITTI's baseline, a few millimeters, that its converters omit from TF."""

    def to_output_frame(self, frame_from_source: np.ndarray) -> np.ndarray:
        """Convert a (4, 4) transform into the images' frame to one into the output camera's frame."""
        transform = frame_from_source.copy()
        transform[:3, 3] += np.subtract(self.residual_baseline_m, self.position_m)
        return transform

    def to_image_frame(self, camera_from_source: np.ndarray) -> np.ndarray:
        """Invert `to_output_frame`: return the (4, 4) transform as TF and `extrinsics` store it."""
        return np.linalg.solve(self.to_output_frame(np.eye(4)), camera_from_source)


def resolve_camera_model(
    calibration: CameraCalibration,
    width: int,
    height: int,
    settings: Settings,
    topic: str = "",
    baseline_in_tf: bool = False,
) -> ResolvedCamera:
    """Return the output camera for `width` x `height` images on `topic`, whose name may mark them rectified.

    `baseline_in_tf` is whether TF includes P's baseline. Raises InputError for an invalid calibration.
    """
    raw, rectified, rotation, baseline = _decompose_calibration(calibration)
    is_swapped = (calibration.height, calibration.width) == (width, height) and width != height
    is_kitti = kitti.is_rectified_camera(rectified[0], width, height)
    is_kitti |= is_swapped and calibration.p[11] != 0
    # kitti2bag swaps width and height. It and kitti2mcap publish an R and a baseline that their TF includes.
    is_converted = is_kitti and (is_swapped or rotation is not None)
    notes = ["a converted KITTI recording, whose TF includes R and the baseline"] if is_converted else []
    _validate_focal_lengths(raw, calibration.width or width, calibration.height or height)
    kind = settings.image_kind
    if kind == "auto" and _RECTIFIED_TOPIC.search(topic.lower()):
        kind = "rectified"
    if kind == "rectified":
        validate_rectified_model(calibration, settings)
        calibration = rectify_roi(calibration, width, height)
    elif kind == "auto":
        kind = "rectified" if is_converted else "raw"
    if not (is_converted and is_swapped):
        (raw, rectified), size_notes = adjust_to_image_size(
            calibration, [raw, rectified], width, height, settings.calibration_size
        )
        notes += size_notes

    distortion, fisheye = resolve_distortion(calibration, settings) if kind == "raw" else ((), False)
    model = "equidistant" if fisheye else "rational_polynomial" if any(distortion[5:]) else "plumb_bob"
    lens_note = f", undistorted as {model}" if distortion else ", without distortion" if kind == "raw" else ""
    notes.append(f"{kind} images{lens_note} (image_kind)")

    is_baseline_redundant = settings.baseline == "auto" and (is_converted or baseline_in_tf)
    apply_baseline = baseline.any() and settings.baseline != "ignore" and not is_baseline_redundant
    axes = settings.frame_axes
    if axes == "auto":  # In ROS, a baseline is expressed in the left camera's rectified frame.
        axes = "rectified" if is_converted or apply_baseline else "raw"
    output_from_lens = None
    if rotation is not None:
        notes.append(f"the optical frame has the {axes} camera's axes (frame_axes)")
        if axes != kind:
            output_from_lens = tuple((rotation if kind == "raw" else rotation.T).ravel().tolist())
    position, baseline_m = np.zeros(3), np.linalg.norm(baseline)
    if apply_baseline:
        if baseline_m > _MAX_BASELINE_M and settings.baseline == "auto":
            cause = f"The calibration's P gives a stereo baseline of {baseline_m:.0f} m"
            raise CalibrationError(cause, "write its fourth column as -fx times meters, or set baseline.")
        position = -(baseline if rotation is None or axes == "rectified" else rotation.T @ baseline)
    if baseline.any():
        status = "applied" if apply_baseline else "left to TF"
        notes.append(f"P's baseline of {baseline_m:.3f} m is {status} (baseline)")

    source = raw if kind == "raw" else rectified
    skew = calibration.k[1] / calibration.k[0] if kind == "raw" and calibration.k[0] > 1 else 0.0
    lens = None
    if distortion or skew or output_from_lens:
        lens = Lens(width, height, source, distortion, fisheye, output_from_lens or IDENTITY, skew)
    if kind == "rectified" or lens:
        _validate_projection(raw, rectified)
    camera = Camera(width, height, *(rectified if lens else source), lens, settings.readout_time)
    camera = camera.rescale(settings.output_scale)
    if settings.readout_time:
        notes.append(f"a rolling shutter of {settings.readout_time * 1e3:g} ms (readout_time)")
    intrinsics_note = "fx {:.1f}, fy {:.1f}, cx {:.1f}, cy {:.1f}".format(*camera.intrinsics)
    notes.append(f"output {camera.width}x{camera.height} with {intrinsics_note}")
    x, y, z = (position + 0.0).tolist()
    residual = np.zeros(3)
    if is_converted and settings.baseline == "auto":  # The converters' TF includes only P[0, 3] / fx.
        residual = baseline - [calibration.p[3] / rectified[0], 0, 0]
    return ResolvedCamera(camera, (x, y, z), is_kitti, f"Calibration: {'; '.join(notes)}.", tuple(residual))


def get_baseline(calibration: CameraCalibration) -> np.ndarray:
    """Return the (3,) position in m of the stereo pair's first camera, in this camera's frame."""
    return _decompose_calibration(calibration)[3]


def _decompose_calibration(
    calibration: CameraCalibration,
) -> tuple[Intrinsics, Intrinsics, np.ndarray | None, np.ndarray]:
    """Return the intrinsics of K and of P (each the other's default), R unless identity, and the baseline."""
    k, r, p = calibration.get_matrices()
    if not np.abs([*calibration.k, *calibration.p, *calibration.r, *calibration.d]).max() < 1e9:
        raise CalibrationError("The camera's calibration has values that are not finite")
    has_k, has_p = (min(matrix[0, 0], matrix[1, 1]) > 1 for matrix in (k, p))
    if not (has_k or has_p):
        raise CalibrationError("The camera is uncalibrated: K and P give no focal length")
    k = k if has_k else p[:, :3]
    p = p if has_p else np.column_stack([k, np.zeros(3)])
    if max(np.abs(np.tril(matrix[:, :3], -1)).max() for matrix in (k, p)) > 1e-6:
        cause = "The calibration's K or P is no camera matrix: it is transposed, or includes a rotation"
        raise CalibrationError(cause, "write K as fx 0 cx, 0 fy cy, 0 0 1, and P likewise.")
    rotation = None
    if r.any() and not np.allclose(r, np.eye(3), rtol=0, atol=1e-7):
        u, singular_values, vt = np.linalg.svd(r)
        if np.abs(singular_values - 1).max() > 0.01 or np.linalg.det(r) < 0:
            raise CalibrationError("The calibration's R is not a rotation")
        rotation = u @ vt
    raw, rectified = ((float(m[0, 0]), float(m[1, 1]), float(m[0, 2]), float(m[1, 2])) for m in (k, p))
    fx, fy, cx, cy = rectified
    baseline = np.array([(p[0, 3] - cx * p[2, 3]) / fx, (p[1, 3] - cy * p[2, 3]) / fy, p[2, 3]])
    return raw, rectified, rotation, baseline if np.abs(baseline).max() > 1e-5 else np.zeros(3)


def _validate_focal_lengths(intrinsics: Intrinsics, width: int, height: int) -> None:
    """Raise InputError for an implausible fx or fy, such as a value in millimeters."""
    fx, fy, _, _ = intrinsics
    fov_deg = 2 * math.degrees(math.atan(max(width / fx, height / fy) / 2))
    fix = "give fx and fy in pixels, as width / (2 tan(fov / 2)), in the driver or as camera_info_file."
    if not _MIN_FOV_DEG < fov_deg < _MAX_FOV_DEG:
        cause = f"The focal length of {fx:g} pixels gives a field of view of {fov_deg:.3g} degrees"
        raise InputError(cause, fix, "focal_length")
    if not 1 / 4.5 < fx / fy < 4.5:
        cause = f"The calibration's focal lengths, {fx:g} and {fy:g} pixels, cannot be those of one lens"
        raise InputError(cause, fix, "focal_length")


def _validate_projection(raw: Intrinsics, rectified: Intrinsics) -> None:
    """Raise InputError if all of `rectified` is scaled from `raw`, as when K was resized and P was not."""
    ratios = np.divide(rectified, np.maximum(raw, 1e-9))
    if not 0.05 < ratios[0] < 5 or ratios.min() > 1.4 or ratios.max() < 0.7:
        raise CalibrationError(
            f"The calibration's K and P are not of one camera: their fx are {raw[0]:.0f} and "
            f"{rectified[0]:.0f}, and their cx {raw[2]:.0f} and {rectified[2]:.0f}"
        )
