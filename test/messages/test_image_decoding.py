import dataclasses
import struct
import tracemalloc
import zlib
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from sensor_rig import make_image

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages.image import CameraImage

_rows, _columns = np.mgrid[:24, :32]
RGB = np.dstack([200 + _columns, 90 + 2 * _rows, 30 + _columns + _rows]).astype(np.uint8)
MONO = (30 + 6 * _columns).astype(np.uint8)  # a narrow 16-bit range would be detected as thermal
GRAY = np.dstack([MONO] * 3)
_YUV = 16 + (RGB @ np.array([[0.257, 0.504, 0.098], [-0.148, -0.291, 0.439], [0.439, -0.368, -0.071]]).T)
Y, U, V = np.moveaxis(np.rint(_YUV + np.array([0, 112, 112])).astype(np.uint8), 2, 0)


def make_bayer_mosaic(pattern):
    channel = np.tile(np.reshape(["rgb".index(letter) for letter in pattern], (2, 2)), (12, 16))
    return np.take_along_axis(RGB, channel[..., None], 2)


def stack_yuv_planes(*chroma):
    return np.vstack([Y, np.dstack(chroma).reshape(-1, 32)])


ALPHA = np.full_like(Y, 255)
EIGHT_BIT = {"rgb": RGB, "bgr": RGB[..., ::-1], "rgba": np.dstack([RGB, ALPHA]), "mono": MONO}
EIGHT_BIT |= {"bgra": np.dstack([RGB[..., ::-1], ALPHA])}
EIGHT_BIT |= {f"bayer_{pattern}": make_bayer_mosaic(pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")}
ENCODED = {f"{name}8": pixels for name, pixels in EIGHT_BIT.items()}
ENCODED |= {f"{name}16": pixels.astype(np.uint16) * 257 for name, pixels in EIGHT_BIT.items()}
ENCODED |= {"8UC3": ENCODED["bgr8"], "8UC1": ENCODED["mono8"], "16UC1": ENCODED["mono16"]}
ENCODED |= dict.fromkeys(("uyvy", "yuv422"), np.dstack([U[:, ::2], Y[:, ::2], V[:, ::2], Y[:, 1::2]]))
ENCODED |= dict.fromkeys(("yuyv", "yuv422_yuy2"), np.dstack([Y[:, ::2], U[:, ::2], Y[:, 1::2], V[:, ::2]]))
ENCODED |= {
    "nv12": stack_yuv_planes(U[::2, ::2], V[::2, ::2]),
    "nv21": stack_yuv_planes(V[::2, ::2], U[::2, ::2]),
}
ENCODED |= {"nv16": stack_yuv_planes(U[:, ::2], V[:, ::2])}


def build_raw_message(encoding, pixels, padding=0, big_endian=False):
    rows = pixels.astype(pixels.dtype.newbyteorder(">" if big_endian else "<"), order="C").reshape(
        len(pixels), -1
    )
    data = np.pad(rows.view(np.uint8), ((0, 0), (0, padding)), constant_values=255)
    fields = {"encoding": encoding, "is_bigendian": big_endian, "step": data.shape[1], "data": data.ravel()}
    return dataclasses.replace(make_image(0, size=(32, 24)), **fields)


def build_compressed_message(data, name="jpg"):
    return SimpleNamespace(header=make_image(0).header, format=name, data=bytes(data))


def assert_decodes_to(message, expected, tolerance):
    decoded = CameraImage(message).decode_rgb()
    assert decoded.dtype == np.uint8 and decoded.shape == expected.shape and decoded.flags.c_contiguous
    assert np.abs(decoded.astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize(("padding", "big_endian"), [(0, False), (5, False), (16, True)])
@pytest.mark.parametrize("encoding", ENCODED)
def test_raw_image_decodes_to_rgb_for_every_encoding(encoding, padding, big_endian):
    expected = GRAY if "mono" in encoding or "UC1" in encoding else RGB
    is_lossless = not encoding.startswith(("bayer", "u", "y", "nv"))
    assert_decodes_to(
        build_raw_message(encoding, ENCODED[encoding], padding, big_endian), expected, 0 if is_lossless else 4
    )


def test_nv24_image_decodes_to_rgb():
    assert_decodes_to(build_raw_message("nv24", stack_yuv_planes(U, V)), RGB, 2)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_mono16_is_scaled_by_effective_bit_depth(bits):
    assert_decodes_to(build_raw_message("mono16", MONO.astype(np.uint16) << (bits - 8)), GRAY, 0)


@pytest.mark.parametrize(
    ("suffix", "pixels", "name", "expected", "tolerance"),
    [
        (".jpg", RGB[..., ::-1], "rgb8; jpeg compressed bgr8", RGB, 8),
        (".jpg", RGB[..., ::-1], "jpg", RGB, 8),
        (".png", RGB, "rgb8; png compressed rgb8", RGB, 0),
        (".png", ENCODED["bgra8"], "png", RGB, 0),
        (".png", ENCODED["mono16"], "mono16; png compressed ", GRAY, 0),
        (".png", ENCODED["bayer_grbg8"], "bayer_grbg8; png compressed ", RGB, 4),
        (".tiff", ENCODED["bgr16"], "tiff", RGB, 0),
        (".tiff", ENCODED["rgb8"], "rgb8; tiff compressed ", RGB, 0),
        (".tiff", ENCODED["rgba16"], "rgba16; tiff compressed ", RGB, 0),
        (".tiff", ENCODED["bgr8"], "bgr8; tiff compressed ", RGB, 0),
        (".png", ENCODED["bgr8"], "rgb8; png compressed bgr8", RGB, 0),
        (".png", ENCODED["mono8"], "bayer_rggb8; jpeg compressed mono8", GRAY, 0),
    ],
)
def test_compressed_image_decodes_to_rgb_for_every_format(suffix, pixels, name, expected, tolerance):
    assert_decodes_to(build_compressed_message(cv2.imencode(suffix, pixels)[1], name), expected, tolerance)


@pytest.mark.parametrize("side", [8001, 12_000, 60_000])
def test_oversized_image_is_rejected_before_decoding(side):
    png = bytearray(cv2.imencode(".png", RGB)[1])
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = bytearray(cv2.imencode(".jpg", RGB)[1])
    size_offset = jpeg.index(b"\xff\xc0") + 5
    jpeg[size_offset : size_offset + 4] = struct.pack(">HH", side, side)
    tracemalloc.start()
    for message in (
        build_compressed_message(png),
        build_compressed_message(jpeg),
        dataclasses.replace(make_image(0), width=side, height=side),
    ):
        with pytest.raises(InputError, match="64 megapixels"):
            CameraImage(message)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_compressed_image_is_rejected(suffix):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    data = cv2.imencode(suffix, noise)[1]
    for length in range(0, len(data) - 20, 97):
        with pytest.raises(InputError, match="compressed image"):
            CameraImage(build_compressed_message(data[:length])).decode_rgb()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".webp", ".bmp"])
def test_corrupt_compressed_image_is_decoded_or_rejected(suffix):
    rng = np.random.default_rng(1)
    for _ in range(200):
        data = cv2.imencode(suffix, RGB)[1].ravel()
        data[rng.integers(len(data)) if rng.random() < 0.5 else rng.integers(32)] = rng.integers(256)
        try:
            camera_image = CameraImage(build_compressed_message(data))
            assert camera_image.decode_rgb().shape == (camera_image.height, camera_image.width, 3)
        except InputError as error:
            assert "; " in str(error)


def test_image_with_fuzzed_layout_is_decoded_as_declared_or_rejected():
    rng = np.random.default_rng(2)
    rejected_count = 0
    for _ in range(3000):
        encoding = rng.choice(list(ENCODED))
        message = build_raw_message(encoding, ENCODED[encoding], rng.choice([0, 3]))
        expected = CameraImage(message).decode_rgb()
        name = rng.choice(["data", "width", "height", "step", "encoding"])
        wrong_value = int(rng.choice([0, 1, 2**32 - 1, rng.integers(40), rng.integers(5000)]))
        wrong_values = {
            "data": message.data[:wrong_value],
            "encoding": rng.choice([*ENCODED, "nv24", "32FC1", "", "h264"]),
        }
        setattr(message, name, wrong_values.get(name, wrong_value))
        try:
            decoded = CameraImage(message).decode_rgb()
        except InputError as error:
            assert "; " in str(error) and "\n" not in str(error)
            rejected_count += 1
            continue
        assert decoded.shape == (message.height, message.width, 3) and decoded.dtype == np.uint8
        if name in ("data", "height", "step"):
            np.testing.assert_array_equal(decoded, expected)
    assert 1500 < rejected_count < 3000


@pytest.mark.parametrize(("min_value", "span"), [(28500, 1500), (7200, 600)])
def test_thermal_image_is_stretched_to_full_range(min_value, span):
    ramp = np.tile(np.linspace(0, 1, 32), (24, 1))
    pixels = (min_value + span * ramp).astype(np.uint16)
    pixels[0, 0] = 0  # a dead pixel
    gray = CameraImage(build_raw_message("mono16", pixels)).decode_rgb()[..., 0]
    assert np.abs(gray - 255 * ramp).max() <= 1
