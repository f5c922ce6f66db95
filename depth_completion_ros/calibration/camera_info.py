"""The uninterpreted calibration of a camera, from a CameraInfo message or a file."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from depth_completion_ros.errors import InputError

_CALIBRATE_FIX = "run camera_calibration, and give its file to the driver or as camera_info_file."


class CalibrationError(InputError):
    """A calibration is invalid. Its fault code is `uncalibrated`."""

    def __init__(self, cause: str, fix: str = _CALIBRATE_FIX) -> None:
        super().__init__(cause, fix, "uncalibrated")


@dataclass(frozen=True)
class CameraCalibration:
    """The fields of CameraInfo, with row-major matrices. `resolve_camera_model` interprets them."""

    width: int
    height: int
    k: tuple[float, ...] = (0.0,) * 9
    d: tuple[float, ...] = ()
    r: tuple[float, ...] = (0.0,) * 9
    p: tuple[float, ...] = (0.0,) * 12
    distortion_model: str = ""
    binning: tuple[int, int] = (1, 1)
    roi: tuple[int, int, int, int] = (0, 0, 0, 0)
    """x, y, width and height, in unbinned pixels."""
    rectify_roi: bool = False
    is_distortion_missing: bool = False
    """True if the file has no distortion entry, as opposed to coefficients of zero."""
    lidar_pose: tuple[float, ...] = ()
    """x y z qx qy qz qw of the LiDAR in the camera's optical frame, if the file has it."""

    def __post_init__(self) -> None:
        """If only one of K and P has NaN, replace it by zeros, which mark a matrix as unset."""
        invalid_names = [name for name in ("k", "p") if any(map(math.isnan, getattr(self, name)))]
        if len(invalid_names) == 1:
            object.__setattr__(self, invalid_names[0], (0.0,) * len(getattr(self, invalid_names[0])))

    @classmethod
    def from_message(cls, message: Any) -> "CameraCalibration":
        """Convert a CameraInfo `message` of ROS 2, or of ROS 1, whose matrix fields are uppercase."""
        names = "kdrp" if hasattr(message, "k") else "KDRP"
        k, d, r, p = (tuple(map(float, getattr(message, name))) for name in names)
        binning = max(1, message.binning_x), max(1, message.binning_y)
        roi = message.roi.x_offset, message.roi.y_offset, message.roi.width, message.roi.height
        rectify = bool(getattr(message.roi, "do_rectify", False))
        return cls(message.width, message.height, k, d, r, p, message.distortion_model, binning, roi, rectify)

    def get_matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return K (3, 3), R (3, 3) and P (3, 4)."""
        return np.reshape(self.k, (3, 3)), np.reshape(self.r, (3, 3)), np.reshape(self.p, (3, 4))
