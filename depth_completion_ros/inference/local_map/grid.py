"""The cell grid: a coarse, upright pinhole view in which the local map is built and rendered."""

# mypy: allow-untyped-defs

import math
from typing import NamedTuple

import cv2
import numpy as np

from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.returns import Returns
from depth_completion_ros.utils.jit import jit_compile

CELL_COUNT = 29_000
"""Cells inside the image, at any resolution. A cell of a KITTI image is 4x4 pixels."""
LOG_INTENSITY = np.log(np.arange(256, dtype=np.float32) + 24)
"""By 8-bit value. An exposure change is an offset in this space, and the constant limits noise in shadows."""


class CellGrid(NamedTuple):
    """Columns run from the scene's top to its bottom at any camera roll. Cell centers are integers."""

    cell_from_pixel: np.ndarray
    """(2, 3) affine map from a pixel's (column, row, 1) to (column, row) in the grid."""
    projection: np.ndarray
    """(3, 3) map from a point in the camera's frame to depth * (column, row, 1)."""
    shape: tuple[int, int]
    up: np.ndarray
    """(3,) in the camera's frame: the direction of the LiDAR's z axis that points toward the first row."""

    @property
    def cells_per_radian(self) -> float:
        return math.hypot(*self.projection[0, :2])

    def compute_elevations(self) -> np.ndarray:
        """Return (*shape) float32: the sine of each cell's elevation above the plane normal to `up`."""
        rows, columns = (np.arange(count, dtype=np.float32) for count in self.shape)
        unprojection = np.linalg.inv(self.projection).astype(np.float32)
        x, y = (a * columns + c + b * rows[:, None] for a, b, c in unprojection[:2])
        up = self.up.astype(np.float32)
        return (up[0] * x + up[1] * y + up[2]) / np.sqrt(x * x + y * y + 1)

    def sample_map(self, values: np.ndarray) -> np.ndarray:
        """Return the (H, W) `values` at the cell centers, and 0 for cells outside the image."""
        return cv2.warpAffine(values, self.cell_from_pixel, self.shape[::-1], flags=cv2.INTER_NEAREST)

    def sample_colors(self, image: np.ndarray) -> np.ndarray:
        """Return (*shape, 3) float32: each cell's mean `LOG_INTENSITY` in the (H, W, 3) uint8 `image`."""
        colors = np.empty((*self.shape, 3), np.float32)
        pixel_from_cell = cv2.invertAffineTransform(self.cell_from_pixel)
        _average_colors(make_kernel_image(image), pixel_from_cell, LOG_INTENSITY, colors)
        return colors

    def rasterize_returns(self, returns: Returns) -> np.ndarray:
        """Return each cell's maximum inverse depth among `returns`, as float32 in 1/m, and 0 for none."""
        columns, rows = (
            (a * returns.columns + b * returns.rows + (offset + 0.5)).astype(np.intp)
            for a, b, offset in self.cell_from_pixel
        )
        inverse_depth = np.zeros(self.shape, np.float32)
        np.maximum.at(inverse_depth.reshape(-1), rows * self.shape[1] + columns, 1 / returns.depth_m)
        return inverse_depth


def build_cell_grid(camera: Camera, lidar_up: np.ndarray, quarter_turns: int) -> CellGrid:
    """Return the grid that covers the image of `camera`.

    `quarter_turns` is the `np.rot90` count that makes the image upright. `lidar_up` (3,), the LiDAR's z axis
    in the camera's frame, refines that roll unless it is near the optical axis. Its sign is ignored.
    """
    roll = quarter_turns * math.pi / 2
    if math.hypot(lidar_up[0], lidar_up[1]) > 0.3:
        roll += math.remainder(math.atan2(lidar_up[0], -lidar_up[1]) - roll, math.pi)
    cell_px = max(1.0, math.sqrt(camera.width * camera.height / CELL_COUNT))
    linear = np.array([[math.cos(roll), math.sin(roll)], [-math.sin(roll), math.cos(roll)]]) / cell_px
    size = np.array([camera.width, camera.height])
    counts = np.ceil(np.abs(linear) @ size - 1e-6)
    cell_from_pixel = np.column_stack([linear, (counts - 1) / 2 - linear @ (size - 1) / 2])
    projection = np.vstack([cell_from_pixel, [0, 0, 1]]) @ camera.matrix
    up = -lidar_up if linear[1] @ lidar_up[:2] > 0 else lidar_up
    return CellGrid(cell_from_pixel, projection, (int(counts[1]), int(counts[0])), up)


def make_kernel_image(image: np.ndarray) -> np.ndarray:
    """Return `image` as a contiguous read-only array, so that a kernel is compiled for one type only."""
    view = np.ascontiguousarray(image).view()
    view.flags.writeable = False
    return view


@jit_compile
def _average_colors(image, pixel_from_cell, log_intensity, colors):
    """Fill `colors` from 2x2 samples in each cell, clamped to the image."""
    height, width = image.shape[:2]
    (xx, xy, x0), (yx, yy, y0) = pixel_from_cell[0], pixel_from_cell[1]
    for row in range(colors.shape[0]):
        for column in range(colors.shape[1]):
            red = green = blue = 0
            for v in (row - 0.25, row + 0.25):
                for u in (column - 0.25, column + 0.25):
                    x = min(max(int(xx * u + xy * v + x0 + 0.5), 0), width - 1)
                    y = min(max(int(yx * u + yy * v + y0 + 0.5), 0), height - 1)
                    red += image[y, x, 0]
                    green += image[y, x, 1]
                    blue += image[y, x, 2]
            colors[row, column, 0] = log_intensity[(red + 2) >> 2]
            colors[row, column, 1] = log_intensity[(green + 2) >> 2]
            colors[row, column, 2] = log_intensity[(blue + 2) >> 2]
