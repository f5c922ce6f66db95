"""Adjustment of calibrated intrinsics to the actual image size: ROI, binning, resizing and cropping."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.camera import Intrinsics, scale_intrinsics

_CROPPED_FIX = "or set calibration_size to cropped if the image is cropped off-center."


def adjust_to_image_size(
    calibration: CameraCalibration, intrinsics: list[Intrinsics], width: int, height: int, size_mode: str
) -> tuple[list[Intrinsics], list[str]]:
    """Return `intrinsics` (raw first) for a `width` x `height` image, and notes on the adjustment.

    ROI and binning are applied only if they explain the size, since some drivers report values that the
    calibration already includes. `size_mode` is the `calibration_size` setting.
    Raises InputError on a mismatch.
    """
    _, _, cx, cy = intrinsics[0]
    full_roi = (0, 0, calibration.width, calibration.height)
    if not all(full_roi[2:]):  # Without a stated size, the principal point validates the image size.
        if abs(cx / width - 0.5) < 0.15 and abs(cy / height - 0.5) < 0.15:
            return intrinsics, ["no size is stated, and the principal point fits the image"]
        full_roi = (0, 0, round(2 * cx), round(2 * cy))
    roi = calibration.roi if all(calibration.roi[2:]) else full_roi

    def crop_and_scale(region: tuple[int, ...], scale_x: float, scale_y: float) -> list[Intrinsics]:
        cropped = [(fx, fy, cx - region[0], cy - region[1]) for fx, fy, cx, cy in intrinsics]
        return [scale_intrinsics(values, scale_x, scale_y) for values in cropped]

    fractions = cx / max(full_roi[2], 1), cy / max(full_roi[3], 1)
    if (max(fractions) < 0.35 or min(fractions) > 0.7) and size_mode != "cropped":
        cause = f"The calibration states {full_roi[2]}x{full_roi[3]}, but its principal point "
        cause += f"({cx:.0f}, {cy:.0f}) is that of another size, near {2 * cx:.0f}x{2 * cy:.0f}"
        raise InputError(cause, f"calibrate at this size, {_CROPPED_FIX}", "calibration_size")
    if not (min(fractions) > 0 and max(fractions) < 1) and size_mode != "cropped":
        cause = f"The calibration's principal point ({cx:.0f}, {cy:.0f}) is outside its image"
        raise InputError(cause, f"calibrate the camera, {_CROPPED_FIX}", "calibration_size")

    # An image of the calibration's own size cannot also be a binned part of it.
    for region, binning in ((full_roi, (1, 1)), (roi, calibration.binning), (roi, (1, 1))):
        if abs(region[2] / binning[0] - width) < 1 and abs(region[3] / binning[1] - height) < 1:
            notes = [f"ROI at {region[0]}, {region[1]}"] if region != full_roi else []
            if calibration.binning != (1, 1):
                status = "applied" if binning != (1, 1) else "already in the calibration"
                notes.append("binning {}x{} is {}".format(*calibration.binning, status))
            return crop_and_scale(region, 1 / binning[0], 1 / binning[1]), notes
    if size_mode == "resized":
        return crop_and_scale(roi, width / roi[2], height / roi[3]), [f"resized from {roi[2]}x{roi[3]}"]
    if size_mode == "cropped":
        return crop_and_scale(roi, 1, 1), [f"cropped from {roi[2]}x{roi[3]} at the bottom and right"]
    stated_size = f"{calibration.width}x{calibration.height}"
    if roi != full_roi or calibration.binning != (1, 1):
        stated_size += " with a {}x{} ROI and {}x{} binning".format(*roi[2:], *calibration.binning)
    cause = f"The calibration is of another size ({stated_size}) than the image ({width}x{height})"
    fix = "calibrate at this size, or set calibration_size to resized or cropped if that is all that differs."
    raise InputError(cause, fix, "calibration_size")


def rectify_roi(calibration: CameraCalibration, width: int, height: int) -> CameraCalibration:
    """Return `calibration` with its ROI in rectified coordinates (REP 104), if that is `width` x `height`.

    image_proc keeps the raw ROI's offset and size instead. For its images, `calibration` is unchanged.
    """
    x, y, roi_width, roi_height = calibration.roi
    binning_x, binning_y = calibration.binning
    has_raw_size = (roi_width // binning_x, roi_height // binning_y) == (width, height)
    if not (calibration.rectify_roi and roi_width and roi_height and any(calibration.d)) or has_raw_size:
        return calibration
    corners = np.array([[[0, 0], [1, 0], [1, 1], [0, 1]]], float) * (roi_width, roi_height) + (x, y)
    k, r, p = calibration.get_matrices()
    r = r if r.any() else np.eye(3)
    p = p[:, :3] if p[:, :3].any() else k
    model: Any = cv2.fisheye if calibration.distortion_model == "equidistant" else cv2
    try:
        corners = model.undistortPoints(corners, k, np.array(calibration.d), R=r, P=p)
    except cv2.error:  # The coefficients fit no model. The size check then rejects the image.
        return calibration
    # The rectangle of the four corners, as image_geometry computes it.
    u, v = corners.reshape(4, 2).T
    offset = np.ceil([min(u[0], u[3]), min(v[0], v[1])])
    size = np.floor([max(u[1], u[2]), max(v[2], v[3])]) - offset
    if not np.abs(size / calibration.binning - (width, height)).max() < 1:
        return calibration
    return replace(calibration, roi=(int(offset[0]), int(offset[1]), int(size[0]), int(size[1])))
