"""Edge strength maps of an image, normalized by the local contrast."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from depth_completion_ros.geometry.camera import Camera, Intrinsics

PANORAMA_STEP_RAD = np.radians(0.3)
_TARGET_FOCAL_PX, _TARGET_PIXEL_COUNT = 400, 250_000
_NOISE_GRADIENT = 12.0  # The Sobel response to 3 gray levels, the size of noise and compression artifacts.


class Panorama(NamedTuple):
    """Edge strength on a cylinder around the camera's y axis, where a yaw is a shift along the rows."""

    strength: np.ndarray
    """(2, rows, columns) float32."""
    left: float
    """The first column's azimuth, in units of PANORAMA_STEP_RAD."""
    top: float
    """The first row's y / hypot(x, z), in the same units."""


class ImageEdges:
    """The edge maps of `image`, (Hs, Ws, 3) RGB or (Hs, Ws) gray as captured by `camera`.

    `strength` is (2, h, w), for gradients along x and along y, in the downsampled `self.camera`. Its local
    mean is 0, so that textured regions score no higher than uniform ones or the area outside the image.
    """

    def __init__(self, image: np.ndarray, camera: Camera) -> None:
        pixel_ratio = camera.width * camera.height / _TARGET_PIXEL_COUNT
        factor = max(1, round(camera.fx / _TARGET_FOCAL_PX), round(pixel_ratio**0.5))
        self.camera = camera.rescale(1 / factor)
        width, height = self.camera.width, self.camera.height
        gray = camera.rectify(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image)
        if factor > 2:  # INTER_AREA is fast only for exact multiples, so a box filter does the antialiasing.
            gray = cv2.blur(gray, (factor - 1 | 1,) * 2)
        gray = cv2.resize(gray, (width, height), interpolation=cv2.INTER_LINEAR)
        thumbnail_size = max(width // 3, 2), max(height // 3, 2)
        self.thumbnail = cv2.resize(cv2.blur(gray, (3, 3)), thumbnail_size).astype(np.float32)
        self.is_blank = bool(np.ptp(self.thumbnail) < 4)
        gradients = [np.abs(cv2.Sobel(gray, cv2.CV_32F, *order)) for order in ((1, 0), (0, 1))]
        self.strength = np.stack([_compute_strength(gradients, axis, self.camera.fx) for axis in (0, 1)])
        self.strength *= _compute_border_weights(camera, width, height)

    @cached_property
    def panorama(self) -> Panorama:
        left, top, maps = _compute_cylinder_maps(self.camera.intrinsics, self.strength.shape[1:])
        sigma = PANORAMA_STEP_RAD * self.camera.fx * 0.7
        kernel_size = (2 * round(1.5 * sigma) + 1,) * 2
        planes = (cv2.GaussianBlur(plane, kernel_size, sigma) for plane in self.strength)
        resampled = [cv2.remap(plane, maps[0], maps[1], cv2.INTER_LINEAR) for plane in planes]
        return Panorama(np.stack(resampled), left, top)


def _compute_strength(gradients: list[np.ndarray], axis: int, focal_px: float) -> np.ndarray:
    """Return the contrast-normalized, high-pass-filtered `gradients[axis]`, where 0 is x and 1 is y."""
    pixels_per_degree = np.radians(focal_px)
    window = 2 * max(round(0.8 * pixels_per_degree), 3) + 1
    gradient = cv2.addWeighted(gradients[axis], 1, gradients[1 - axis], -0.5, 0)
    gradient = cv2.threshold(gradient, 0, 0, cv2.THRESH_TOZERO)[1]
    # A weak edge on a uniform wall is more informative than a strong one in foliage.
    local_mean = cv2.blur(gradient, (window, window)) + np.float32(_NOISE_GRADIENT)
    contrast = cv2.sqrt(gradient / local_mean + np.float32(0.2))
    smoothed = cv2.GaussianBlur(contrast, (5, 5), max(0.14 * pixels_per_degree, 0.6))
    return smoothed - cv2.blur(smoothed, (1, window) if axis else (window, 1))


@lru_cache(maxsize=16)
def _compute_border_weights(camera: Camera, width: int, height: int) -> np.ndarray:
    """Return (height, width) float32 weights that are 0 at the borders of the image and of its valid mask."""
    mask: np.ndarray = np.ones((height, width), np.uint8)
    if (valid_mask := camera.get_valid_mask()) is not None:
        mask = cv2.erode(cv2.resize(valid_mask.view(np.uint8), (width, height)), np.ones((19, 19), np.uint8))
    mask[:2] = mask[-2:] = mask[:, :2] = mask[:, -2:] = 0
    return cv2.blur(mask.astype(np.float32), (3, 3))


@lru_cache(maxsize=16)
def _compute_cylinder_maps(intrinsics: Intrinsics, size: tuple[int, ...]) -> tuple[float, float, tuple]:
    """Return `Panorama.left`, `Panorama.top` and the `cv2.remap` maps from the image to the panorama."""
    fx, fy, cx, cy = intrinsics
    height, width = size
    left, right = np.arctan([-cx / fx, (width - cx) / fx])
    top, bottom = np.clip([-cy / fy, (height - cy) / fy], [-1, 0.01], [-0.01, 1])
    azimuth, slope = np.arange(left, right, PANORAMA_STEP_RAD), np.arange(top, bottom, PANORAMA_STEP_RAD)
    u, v = np.broadcast_arrays(cx + fx * np.tan(azimuth), cy + fy * slope[:, None] / np.cos(azimuth))
    maps = cv2.convertMaps(u.astype(np.float32), v.astype(np.float32), cv2.CV_16SC2)
    return left / PANORAMA_STEP_RAD, top / PANORAMA_STEP_RAD, maps
