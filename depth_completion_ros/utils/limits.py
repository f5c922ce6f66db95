"""Input size limits. An input that exceeds one is rejected before it is decoded."""

from depth_completion_ros.errors import InputError

MAX_PIXELS = 64_000_000
MAX_SIDE = 32_766  # OpenCV's remap addresses pixels with 16 bits
MAX_POINTS = 20_000_000  # per frame, all LiDARs together
MIN_WORKING_SCALE = 0.05
MAX_LIDARS = 8
MAX_CAMERAS = 12
MAX_TEXT_BYTES = 1 << 20  # YAML and calibration files
MAX_IMAGE_FILE_BYTES = 9 * MAX_PIXELS  # uncompressed 16-bit RGBA, plus metadata
MAX_SCAN_FILE_BYTES = 128 * MAX_POINTS
TUNING_TIMEOUT_S = 1800.0  # default total for all the trials of `tune`


def check_image_size(width: int, height: int) -> None:
    """Raise InputError if `width` x `height` is empty or exceeds MAX_PIXELS or MAX_SIDE."""
    if width <= 0 or height <= 0:
        raise InputError(f"The image is empty ({width}x{height})", "check the camera driver.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"The image is {width}x{height}, past the limit of {MAX_PIXELS // 10**6} megapixels "
            f"and {MAX_SIDE} pixels a side",
            "lower the camera's resolution.",
        )


def check_point_count(point_count: int) -> None:
    """Raise InputError if `point_count` exceeds MAX_POINTS."""
    if point_count > MAX_POINTS:
        raise InputError(
            f"The cloud has {point_count:,} points, past the limit of {MAX_POINTS // 10**6} million",
            "send single scans, or downsample the cloud.",
            "bad_cloud",
        )


def check_byte_count(byte_count: int, max_bytes: int, name: object) -> None:
    """Raise InputError if `byte_count`, the size of the file or data `name`, exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise InputError(f"{name} has {byte_count:,} bytes, past the limit of {max_bytes // 10**6} MB")
