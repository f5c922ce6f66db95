"""Constants of KITTI's sensors, which are identified by their calibration, not by topic or frame names."""

import math

SECONDS_PER_RADIAN = -0.1035 / (2 * math.pi)
"""The HDL-64 rotates clockwise at 9.66 Hz, and its azimuth is 0 at the scan's stamp."""

LASER_HEIGHT_M = 0.18
"""The height of the HDL-64's beam origins above the origin of its scans."""

MAX_IMAGE_DELAY_NS = 30_000_000
"""The cameras are triggered at the scan's stamp, and the image stamps are later by at most this delay."""

FOCAL_LENGTHS_PX = (721.5377, 707.0493, 718.3351, 707.0912, 718.856)
"""The rectified focal length of each recording date."""


def is_rectified_camera(focal_length_px: float, width: int, height: int) -> bool:
    """Return whether `focal_length_px`, `width` and `height` match an uncropped rectified KITTI camera."""
    is_known = any(abs(focal_length_px - expected) < 1e-3 for expected in FOCAL_LENGTHS_PX)
    return is_known and 1224 <= width <= 1242 and 370 <= height <= 376
