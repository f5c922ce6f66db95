"""The pinhole model of the outputs, and the rectification of captured images to it."""

from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cv2
import numpy as np

IDENTITY = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
MIN_DEPTH_M = 0.05
MAX_DEPTH_M = 10_000.0

Intrinsics = tuple[float, float, float, float]
"""fx, fy, cx, cy in pixels. The center of the first pixel is (0, 0)."""


def scale_intrinsics(intrinsics: Intrinsics, scale_x: float, scale_y: float) -> Intrinsics:
    """Return the intrinsics of an image resized by `scale_x` and `scale_y`, with its field of view kept."""
    fx, fy, cx, cy = intrinsics
    return fx * scale_x, fy * scale_y, cx * scale_x + (scale_x - 1) / 2, cy * scale_y + (scale_y - 1) / 2


def build_camera_matrix(intrinsics: Intrinsics) -> np.ndarray:
    """Return the (3, 3) matrix K of `intrinsics`."""
    fx, fy, cx, cy = intrinsics
    return np.array([[fx, 0.0, cx], [0.0, fy, cy], [0.0, 0.0, 1.0]])


@dataclass(frozen=True)
class Lens:
    """The size, intrinsics and distortion of the captured image."""

    width: int
    height: int
    intrinsics: Intrinsics
    distortion: tuple[float, ...] = ()
    """OpenCV's 14 coefficients, or 4 for a fisheye; empty for no distortion."""
    fisheye: bool = False
    output_from_lens: tuple[float, ...] = IDENTITY
    """Row-major rotation from the captured image's axes to the output's."""
    skew: float = 0.0
    """K[0, 1] / K[0, 0]."""

    def compute_max_radius(self) -> float:
        """Return the tangent of the off-axis angle at which the distortion stops being monotonic."""
        angle = np.linspace(0, np.radians(89.5), 4096)
        radius = distorted = np.tan(angle)
        if self.fisheye:
            distorted = angle * np.polyval([*self.distortion[::-1], 1], angle**2)
        elif self.distortion:
            k1, k2, _, _, k3, k4, k5, k6 = self.distortion[:8]
            numerator = np.polyval([k3, k2, k1, 1], radius**2)
            distorted = radius * numerator / np.polyval([k6, k5, k4, 1], radius**2)
        # Fitted rational models often have a pole and a zero that nearly cancel inside the image,
        # so a decrease counts only if it extends over 1 degree (46 samples).
        is_decreasing = np.convolve(np.diff(distorted) <= 0, np.ones(46), "valid") == 46
        return float(radius[np.argmax(is_decreasing) if is_decreasing.any() else -1])


@dataclass(frozen=True)
class Camera:
    """An ideal pinhole camera, in pixels. A consumer has no distortion, rotation or baseline to apply."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    lens: Lens | None = None
    """None if the captured image needs no rectification."""
    readout_s: float = 0.0
    """Rolling shutter time from the captured image's first row to its last. Negative for bottom first."""

    @property
    def intrinsics(self) -> Intrinsics:
        return self.fx, self.fy, self.cx, self.cy

    @property
    def matrix(self) -> np.ndarray:
        return build_camera_matrix(self.intrinsics)

    @property
    def source_width(self) -> int:
        return (self.lens or self).width

    @property
    def source_height(self) -> int:
        return (self.lens or self).height

    def compute_ray_slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return x / z of each column (W,) and y / z of each row (H, 1), in float32."""
        x_slopes = (np.arange(self.width) - self.cx) / self.fx
        y_slopes = (np.arange(self.height) - self.cy) / self.fy
        return x_slopes.astype(np.float32), y_slopes.astype(np.float32)[:, None]

    def rescale(self, scale: float) -> "Camera":
        """Return a camera with the same field of view, and width and height multiplied by `scale`."""
        width, height = max(1, round(self.width * scale)), max(1, round(self.height * scale))
        if (width, height) == (self.width, self.height):
            return self
        intrinsics = scale_intrinsics(self.intrinsics, width / self.width, height / self.height)
        lens = self.lens or Lens(self.width, self.height, self.intrinsics)
        return Camera(width, height, *intrinsics, lens, self.readout_s)

    def to_camera_info_fields(self) -> dict[str, Any]:
        """Return the fields of this camera's ROS 2 CameraInfo, except binning and ROI, which are zero."""
        return {
            "width": self.width,
            "height": self.height,
            "distortion_model": "plumb_bob",
            "d": [0.0] * 5,
            "k": self.matrix.ravel().tolist(),
            "r": list(IDENTITY),
            "p": np.column_stack([self.matrix, np.zeros(3)]).ravel().tolist(),
        }

    def is_in_view(self, points: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the (N, 3) `points`, in m in this frame, that project into the image."""
        x, y, z = points.T
        u, v = self.fx * x + (self.cx + 0.5) * z, self.fy * y + (self.cy + 0.5) * z
        in_range = (z > MIN_DEPTH_M) & (z < MAX_DEPTH_M)
        return in_range & (u >= 0) & (u < self.width * z) & (v >= 0) & (v < self.height * z)

    def get_valid_mask(self) -> np.ndarray | None:
        """Return a read-only (H, W) mask of the pixels inside the captured image, or None if all are."""
        return None if self.lens is None else _get_rectification_map(self).valid_mask

    def get_readout_delays_s(self) -> np.ndarray:
        """Return a coarse (256, 64) float32 map over the image of the readout time after the stamp, in s."""
        return _compute_readout_delays_s(self.width, self.height, self.intrinsics, self.lens, self.readout_s)

    def rectify(self, image: np.ndarray) -> np.ndarray:
        """Resample the captured (Hs, Ws, 3) `image` to (H, W, 3). Pixels outside the valid mask are black."""
        if self.lens is None:
            return image
        size, integer_map, fraction_map, _ = _get_rectification_map(self)
        if size != (self.lens.width, self.lens.height):
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        return cv2.remap(image, integer_map, fraction_map, cv2.INTER_LINEAR)


def unproject_depth(camera: Camera, depth_m: np.ndarray) -> np.ndarray:
    """Return the positive pixels of `depth_m` (H, W) as (N, 3) points in the camera's frame, row by row."""
    rows, columns = np.nonzero(depth_m > 0)
    x_slopes, y_slopes = camera.compute_ray_slopes()
    rays = np.column_stack([x_slopes[columns], y_slopes[rows, 0], np.ones(len(rows))])
    return (rays * depth_m[rows, columns, None]).astype(depth_m.dtype)


# The cache key is the camera's fields: a Camera as key would keep its rectification map alive.
@lru_cache(maxsize=16)
def _compute_readout_delays_s(
    width: int, height: int, intrinsics: Intrinsics, lens: Lens | None, readout_s: float
) -> np.ndarray:
    """Compute the delay map from rows of the captured image, which are curves in the rectified image."""
    columns, rows = 64, 256
    row_fractions = np.repeat((np.arange(rows)[:, None] + 0.5) / rows, columns, axis=1)
    if lens and (lens.distortion or lens.output_from_lens != IDENTITY):
        coarse = Camera(columns, rows, *scale_intrinsics(intrinsics, columns / width, rows / height), lens)
        source_rows = _compute_source_pixels(coarse)[0][..., 1]
        row_fractions = np.where(source_rows < 0, row_fractions, (source_rows + 0.5) / lens.height)
    return (readout_s * (row_fractions - (readout_s < 0))).astype(np.float32)


def _compute_downsample_factor(camera: Camera) -> int:
    """Return the captured image's downsampling factor that prevents aliasing in bilinear sampling."""
    return max(1, min(camera.source_height // camera.height, camera.source_width // camera.width) // 2)


def _compute_source_pixels(camera: Camera) -> tuple[np.ndarray, np.ndarray | None]:
    """Return each output pixel's (H, W, 2) source coordinates (-64 if invalid), and the valid mask."""
    lens = camera.lens
    assert lens is not None

    def compute_map(model: Any, matrix: np.ndarray, distortion: tuple[float, ...]) -> tuple[Any, Any]:
        coefficients = np.array(distortion or (0.0,) * 4)
        rotation = np.reshape(lens.output_from_lens, (3, 3))
        return model.initUndistortRectifyMap(
            matrix, coefficients, rotation, camera.matrix, (camera.width, camera.height), cv2.CV_32FC1
        )

    model = cv2.fisheye if lens.fisheye else cv2
    u, v = compute_map(model, build_camera_matrix(lens.intrinsics), lens.distortion)
    if lens.skew:
        fx, fy, _, cy = lens.intrinsics
        u += np.float32(lens.skew * fx / fy) * (v - np.float32(cy))
    is_valid = (u >= -0.5) & (u <= lens.width - 0.5) & (v >= -0.5) & (v <= lens.height - 0.5)
    is_valid &= cv2.magnitude(*compute_map(cv2, np.eye(3), ())) <= lens.compute_max_radius()
    # A margin of half a downsampled pixel prevents interpolation with the black border.
    margin = (_compute_downsample_factor(camera) - 1) / 2
    pixels = np.dstack([u.clip(margin, lens.width - 1 - margin), v.clip(margin, lens.height - 1 - margin)])
    pixels[~is_valid] = -64
    is_valid.flags.writeable = False
    return pixels, None if is_valid.all() else is_valid


class _RectificationMap(NamedTuple):
    """OpenCV's fixed-point maps into the captured image, downsampled to `size` (width, height)."""

    size: tuple[int, int]
    integer_map: np.ndarray
    fraction_map: np.ndarray
    valid_mask: np.ndarray | None


# An entry has the lifetime of its camera, so there is no eviction with any number of cameras.
_MAP_CACHE: WeakKeyDictionary[Camera, _RectificationMap] = WeakKeyDictionary()
# A caller may construct an equal camera for every frame, so the latest key has a strong reference.
_LATEST_CAMERA: deque[Camera] = deque(maxlen=1)


def _get_rectification_map(camera: Camera) -> _RectificationMap:
    if (entry := _MAP_CACHE.get(camera)) is None:
        source_size = np.array([camera.source_width, camera.source_height])
        size = source_size // _compute_downsample_factor(camera)
        pixels, valid_mask = _compute_source_pixels(camera)
        pixels = (pixels + 0.5) * (size / source_size).astype(np.float32) - 0.5
        integer_map, fraction_map = cv2.convertMaps(pixels[..., 0], pixels[..., 1], cv2.CV_16SC2)
        entry = _RectificationMap((int(size[0]), int(size[1])), integer_map, fraction_map, valid_mask)
        _MAP_CACHE[camera] = entry
        _LATEST_CAMERA.append(camera)
    return entry
