"""Depth maps in KITTI's format: 16-bit PNGs of meters x 256, with 0 for no depth."""

from pathlib import Path

import cv2
import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.image_files import read_image_file, write_image_file

UNITS_PER_METER = 256.0
MAX_DEPTH_M = 65535 / UNITS_PER_METER


def encode_depth(depth_m: np.ndarray) -> np.ndarray:
    """Convert (H, W) depth in meters to (H, W) uint16. NaN and out-of-range values become 0."""
    with np.errstate(over="ignore"):
        units = np.rint(depth_m * np.float32(UNITS_PER_METER))
    return np.where((units > 0) & (units <= 65535), units, 0).astype(np.uint16)


def write_depth_png(path: Path | str, depth_m: np.ndarray) -> None:
    """Write (H, W) depth in meters to `path`, atomically."""
    write_image_file(Path(path), encode_depth(depth_m))


def read_depth_png(path: Path | str, units_per_meter: float = UNITS_PER_METER) -> np.ndarray:
    """Read a PNG with `units_per_meter` as (H, W) float32 depth in meters, with 0 for no depth."""
    units = read_image_file(Path(path), cv2.IMREAD_UNCHANGED)
    if units.dtype != np.uint16 or units.ndim != 2:
        channel_count = 1 if units.ndim == 2 else units.shape[2]
        raise InputError(
            f"{path} is not a depth map: it has {channel_count} channel(s) of {units.dtype}, "
            f"and a depth PNG has one of uint16 (meters x {units_per_meter:g})"
        )
    return units.astype(np.float32) / np.float32(units_per_meter)
