"""Reading and writing image files."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.messages.image import decode_compressed, read_compressed_size
from depth_completion_ros.utils.limits import MAX_IMAGE_FILE_BYTES, check_byte_count


def read_image_bytes(path: Path) -> np.ndarray:
    """Read an image file as (N,) uint8, still encoded. Raises InputError if it is unreadable or too large."""
    try:
        check_byte_count(path.stat().st_size, MAX_IMAGE_FILE_BYTES, path)
        return np.fromfile(path, np.uint8)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _decode_file(path: Path, decode: Callable[[np.ndarray], np.ndarray | None]) -> np.ndarray:
    data = read_image_bytes(path)
    try:
        read_compressed_size(data)  # checks the pixel limits
        image = decode(data)
    except InputError as error:  # its fix applies to a camera topic, not to a file
        raise InputError(f"cannot read {path}: {error.cause}") from error
    if image is None:
        raise InputError(f"cannot read {path}: the image is truncated or corrupt")
    return image


def read_image_file(path: Path, flags: int) -> np.ndarray:
    """Decode `path` with OpenCV's imread `flags`. Returns (H, W) or (H, W, C), in BGR order."""
    return _decode_file(path, lambda data: cv2.imdecode(data, flags))


def write_image_file(path: Path, image: np.ndarray) -> None:
    """Write an (H, W) or (H, W, 3) BGR `image` atomically, in the format of `path`'s suffix."""
    if not cv2.haveImageWriter(f"image{path.suffix}"):
        raise InputError(f"{path} has no image suffix: end the name in .png or .jpg")
    is_encoded, data = cv2.imencode(path.suffix, image)
    if not is_encoded:
        raise OSError(None, f"cannot encode {image.shape[1]}x{image.shape[0]} pixels", str(path))
    write_atomically(path, data.tobytes())


def read_rgb(path: Path | str) -> np.ndarray:
    """Read `path` as (H, W, 3) uint8 RGB. The EXIF orientation is ignored."""
    return _decode_file(Path(path), decode_compressed)


def write_rgb(path: Path | str, image: np.ndarray) -> None:
    """Write an (H, W, 3) uint8 RGB `image` to `path`, atomically."""
    write_image_file(Path(path), cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
