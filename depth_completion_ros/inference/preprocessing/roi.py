"""The inference ROI: the crop, scale and rotation from the output image to the network's input."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from depth_completion_ros.geometry.returns import Returns
from depth_completion_ros.inference.preprocessing.orientation import estimate_quarter_turns

TARGET_DENSITY = 0.06
"""Returns per inference pixel, about as in training."""
MIN_PIXELS = 470_000
"""An ROI is not downsampled below this area, since the image still locates depth edges between rings."""
MAX_PIXELS = 3_000_000
HYSTERESIS_OCTAVES = 0.4
"""A camera keeps its scale until the ideal scale differs by this much."""
MIN_MARGIN_PX = 2
"""Inference pixels by which the ROI extends past the outermost returns."""
SIZE_MULTIPLE = 32
"""Networks pad their input to a multiple of this, so rounding the ROI up to it is free."""
_ROTATE_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


@dataclass(frozen=True)
class InferenceRoi:
    """A rectangle of the output image, which is downsampled to `size` and then rotated."""

    rows: slice
    columns: slice
    size: tuple[int, int]
    """Height and width after downsampling, before the rotation."""
    quarter_turns: int
    """As `np.rot90` counts them."""
    auto_octaves: float
    """-log2 of the automatic scale, whether or not a fixed scale overrides it."""

    def downsample_image(self, image: np.ndarray) -> np.ndarray:
        """Crop the output-sized `image` to the ROI and downsample it to `size`, without rotating it."""
        image = image[self.rows, self.columns]
        # Halving averages four pixels, so it does not alias, and it is far faster than area interpolation.
        while image.shape[:2] != self.size:
            height, width = (max(math.ceil(image.shape[axis] / 2), self.size[axis]) for axis in (0, 1))
            image = cv2.resize(image, (width, height))
        return image

    def transform_returns(self, returns: Returns) -> Returns:
        """Map `returns`, which must lie inside the ROI, to the pixels of the network's input."""
        rows, columns = (
            ((indices - span.start + 0.5) * (length / (span.stop - span.start))).astype(np.int32)
            for indices, span, length in zip(returns[:2], (self.rows, self.columns), self.size, strict=True)
        )
        return Returns(rows, columns, returns.depth_m, self.size).rotate(self.quarter_turns)


def rotate_image(image: np.ndarray, quarter_turns: int) -> np.ndarray:
    """Rotate `image` like `np.rot90`, into a contiguous array unless the rotation is the identity."""
    return cv2.rotate(image, _ROTATE_CODES[quarter_turns % 4]) if quarter_turns else image


def select_roi(
    returns: Returns, scale: float, crop: bool, lidar_up: np.ndarray | None, previous: InferenceRoi | None
) -> InferenceRoi:
    """Select the ROI from the density and extent of `returns`, so that cost follows the LiDAR's resolution.

    `scale` is inference pixels per output pixel, or 0 for automatic. Without `crop`, the ROI is the whole
    image. `lidar_up` (3,) is the LiDAR's z axis in the camera frame, if known. `previous` is the same
    camera's last ROI, which gives the scale and the rotation their hysteresis.
    """
    bounds = [(int(x.min()), int(x.max()) + 1) for x in (returns.rows, returns.columns)]
    scanned_area = math.prod(end - start for start, end in bounds)
    ideal = math.log(scanned_area / max(len(returns.rows) / TARGET_DENSITY, MIN_PIXELS), 4)
    ideal = max(0, ideal, math.log((scanned_area if crop else math.prod(returns.size)) / MAX_PIXELS, 4))
    # A GPU is tuned per size, so its scales are quantized coarsely, and every run selects the same one.
    step = 1 / 8 if crop else 1 / 2
    octaves = step * round(ideal / step)
    if previous and abs(ideal - previous.auto_octaves) < HYSTERESIS_OCTAVES:
        octaves = previous.auto_octaves
    turns = estimate_quarter_turns(returns, lidar_up, previous.quarter_turns if previous else None)
    bounds = bounds if crop else [(0, length) for length in returns.size]
    scale = scale or 0.5**octaves
    rows, height = _fit_span(*bounds[0], returns.size[0], scale, is_flipped=turns in (2, 3))
    columns, width = _fit_span(*bounds[1], returns.size[1], scale, is_flipped=turns in (1, 2))
    return InferenceRoi(rows, columns, (height, width), turns, octaves)


def _fit_span(start: int, end: int, image_length: int, scale: float, is_flipped: bool) -> tuple[slice, int]:
    """Return the ROI's slice around `start:end` along one axis, and its length after downsampling."""
    padded_length = SIZE_MULTIPLE * math.ceil(((end - start) * scale + 2 * MIN_MARGIN_PX) / SIZE_MULTIPLE)
    length = min(image_length, round(padded_length / scale))
    # An odd margin pixel goes to the same side of the canonical image for every camera orientation.
    first = min(max(0, (start + end - length + is_flipped) // 2), image_length - length)
    return slice(first, first + length), min(padded_length, max(1, round(length * scale)))
