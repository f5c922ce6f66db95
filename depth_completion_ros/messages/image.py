"""Image and CompressedImage to RGB."""

import io
import re
import warnings
from typing import Any

import cv2
import numpy as np
from PIL import Image

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages.fields import get_bytes, get_frame_id, get_stamp_ns
from depth_completion_ros.utils.limits import MAX_PIXELS, check_image_size

Image.init()  # imports the format plugins now, so that no worker thread imports them

# By layout: the channel count and OpenCV's conversion. OpenCV names a Bayer pattern by its second row.
_LAYOUTS: dict[str, tuple[int, int | None]] = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2RGB),
}
# By encoding: the channel count, the bytes per channel and the conversion.
_ENCODINGS: dict[str, tuple[int, int, int | None]] = {
    f"{layout}{8 * size}": (channels, size, conversion)
    for layout, (channels, conversion) in _LAYOUTS.items()
    for size in (1, 2)
}
_ENCODINGS |= {
    f"{8 * size}uc{_LAYOUTS[layout][0]}": _ENCODINGS[f"{layout}{8 * size}"]
    for layout in ("mono", "bgr", "bgra")
    for size in (1, 2)
}
_ENCODINGS |= dict.fromkeys(("yuv422", "uyvy"), (2, 1, cv2.COLOR_YUV2RGB_UYVY))
_ENCODINGS |= dict.fromkeys(("yuv422_yuy2", "yuyv", "yuy2"), (2, 1, cv2.COLOR_YUV2RGB_YUY2))
_ENCODINGS |= {"nv12": (1, 1, cv2.COLOR_YUV2RGB_NV12), "nv21": (1, 1, cv2.COLOR_YUV2RGB_NV21)}
_ENCODINGS |= dict.fromkeys(("nv16", "nv24"), (1, 1, None))
_ROW_FACTORS = {"nv12": 1.5, "nv21": 1.5, "nv16": 2, "nv24": 3}  # buffer rows per image row, with chroma
_ENCODING_LIST = (
    "rgb, bgr, rgba, bgra, mono or Bayer in 8 or 16 bits, or uyvy, yuyv, nv12, nv21, nv16 or nv24"
)
_RGB_FROM_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])  # BT.601, as OpenCV


def read_compressed_size(data: bytes | np.ndarray) -> tuple[int, int]:
    """Return (width, height) from the header of the encoded image `data`, checked against the size limit."""
    return _read_header_size(io.BytesIO(np.frombuffer(data, np.uint8).data))


def _read_header_size(file: io.BytesIO) -> tuple[int, int]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            size = Image.open(file, formats=("JPEG", "PNG", "TIFF", "WEBP", "BMP")).size
    except Image.DecompressionBombError as error:
        cause = f"The image exceeds the limit of {MAX_PIXELS // 10**6} megapixels"
        raise InputError(cause, "lower the camera's resolution.") from error
    except (OSError, ValueError) as error:
        cause = "The compressed image is not a readable JPEG, PNG, TIFF, WebP or BMP"
        raise InputError(cause, "use the raw image topic.") from error
    check_image_size(*size)
    return size


def decode_compressed(data: bytes | np.ndarray, format_name: str = "") -> np.ndarray:
    """Decode an image file's `data` to (H, W, 3) uint8 RGB. `format_name` is `CompressedImage.format`."""
    file = io.BytesIO(np.frombuffer(data, np.uint8).data)
    width, height = _read_header_size(file)
    # OpenCV 4 pads a truncated JPEG with gray, so check for the end-of-image marker.
    is_truncated = bytes(data[:2]) == b"\xff\xd8" and b"\xff\xd9" not in file.read()
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if is_truncated or pixels is None or pixels.shape[:2] != (height, width) or pixels.dtype.kind != "u":
        raise InputError("The compressed image is truncated or corrupt", "check the camera and its link.")
    return _convert_to_rgb(pixels, _LAYOUTS[_infer_stored_layout(format_name, pixels)][1])


def _infer_stored_layout(format_name: str, pixels: np.ndarray) -> str:
    """Parse compressed_image_transport's "SOURCE; CODEC compressed STORED". STORED is optional."""
    stored_format = format_name.partition("compressed")[2].strip()
    if pixels.ndim == 2:
        bayer = re.match(r"bayer_(rggb|bggr|gbrg|grbg)", stored_format or format_name)
        return bayer[0] if bayer and min(pixels.shape) > 2 else "mono"
    if not stored_format and "; tiff" in format_name:  # TIFF keeps the source's channel order
        stored_format = format_name
    return "rgb" if stored_format.startswith("rgb") else "bgr"


def _convert_to_rgb(pixels: np.ndarray, conversion: int | None) -> np.ndarray:
    if pixels.itemsize == 2:
        pixels = _convert_to_uint8(pixels.astype(np.uint16, copy=False), conversion == cv2.COLOR_GRAY2RGB)
    return np.ascontiguousarray(pixels) if conversion is None else cv2.cvtColor(pixels, conversion)


def _convert_to_uint8(pixels: np.ndarray, may_be_thermal: bool) -> np.ndarray:
    # 10, 12 and 14-bit sensors fill only the low bits. The alpha channel does not indicate the bit depth.
    color = pixels[..., :3] if pixels.ndim == 3 else pixels
    bit_depth = max(8, -(-int(color.max()).bit_length() // 2) * 2)
    if may_be_thermal and bit_depth > 8:
        # Thermal values span a narrow range far above 0, whereas those of a dark scene start near 0.
        step = max(1, min(pixels.shape[:2]) // 128)
        low, high = np.percentile(pixels[::step, ::step], (0.5, 99.5))
        if 0 < high - low < min(low, 2**bit_depth / 5):
            gain = 255 / max(high - low, 255)  # a gain above 1 would only amplify noise
            return cv2.convertScaleAbs(np.maximum(pixels, np.uint16(low)), alpha=gain, beta=-gain * low)
    return (pixels >> (bit_depth - 8)).astype(np.uint8)


class CameraImage:
    """An Image or CompressedImage `message` with a validated layout. Construction decodes no pixels."""

    def __init__(self, message: Any) -> None:
        self.stamp_ns, self.frame_id = get_stamp_ns(message), get_frame_id(message)
        self._data = get_bytes(message)
        self.nbytes = len(self._data)
        self._pixels: np.ndarray | None = None
        if hasattr(message, "format"):
            self._encoding = message.format.lower()
            if "compresseddepth" in self._encoding:
                raise InputError("The image is compressed depth", "give the camera's color or mono topic.")
            if re.search(r"26[45]|hevc", self._encoding):
                raise InputError("The image is live video", "decode it with image_transport's republish.")
            self.width, self.height = read_compressed_size(self._data)
        else:
            self._encoding = message.encoding.lower()
            self.width, self.height = int(message.width), int(message.height)
            check_image_size(self.width, self.height)
            self._pixels = self._get_pixel_view(int(message.step), bool(message.is_bigendian))

    def _get_pixel_view(self, declared_step: int, big_endian: bool) -> np.ndarray:
        encoding, width, height = self._encoding, self.width, self.height
        if encoding not in _ENCODINGS:
            raise InputError(
                f"The image encoding {encoding[:40]!r} is not supported", f"use {_ENCODING_LIST}."
            )
        channels, size, _ = _ENCODINGS[encoding]
        row_count = height * _ROW_FACTORS.get(encoding, 1)
        has_shared_chroma = channels == 2 or encoding in ("nv12", "nv21", "nv16")
        is_tiny_mosaic = encoding.startswith("bayer") and min(width, height) < 3
        if (has_shared_chroma and width % 2) or row_count % 1 or is_tiny_mosaic:
            raise InputError(f"An image in {encoding} cannot be {width}x{height}", "fix the publisher.")
        row_count, row_bytes = int(row_count), width * channels * size
        # Drivers leave step unset, or include the chroma plane in it. Tightly packed data is unambiguous.
        is_packed = declared_step in (0, self.nbytes / height) and row_count * row_bytes == self.nbytes
        step = row_bytes if is_packed else declared_step
        if step < row_bytes or self.nbytes not in (row_count * step, (row_count - 1) * step + row_bytes):
            raise InputError(
                f"The image has {self.nbytes} bytes, which does not fit {width}x{height} {encoding} with "
                f"step {declared_step}",
                "fix the publisher's sizes or encoding.",
            )
        dtype = np.dtype(f"{'>' if big_endian else '<'}u{size}")
        if encoding == "nv24":
            row_count, width = self.nbytes // step, step
            if row_count != 3 * height:
                raise InputError("The nv24 image's last row is truncated", "fix the publisher's sizes.")
        return np.ndarray((row_count, width, channels), dtype, self._data, 0, (step, channels * size, size))

    @property
    def fingerprint(self) -> int:
        """A hash of a few thousand bytes, sampled at a prime stride to avoid aliasing with the row length."""
        return hash(self._data[:: 251 if self.nbytes > 1 << 20 else 13].tobytes())

    def decode_rgb(self) -> np.ndarray:
        """Return (H, W, 3) uint8 RGB. For unpadded rgb8, the result is a view of the message's data."""
        if self._pixels is None:
            return decode_compressed(self._data, self._encoding)
        if self._encoding not in ("nv16", "nv24"):
            return _convert_to_rgb(self._pixels, _ENCODINGS[self._encoding][2])
        luma, chroma = self._pixels[: self.height, : self.width], self._pixels[self.height :]
        chroma = chroma.reshape(self.height, -1, 2)
        chroma = chroma.repeat(2, axis=1) if self._encoding == "nv16" else chroma[:, : self.width]
        matrix = np.column_stack([_RGB_FROM_YUV, -_RGB_FROM_YUV @ [16, 128, 128]])
        return cv2.transform(np.dstack([luma, chroma]), matrix)
