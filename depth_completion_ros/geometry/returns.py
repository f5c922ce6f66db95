"""LiDAR returns projected to the pixels of an image."""

import math
from typing import NamedTuple

import numpy as np


class Returns(NamedTuple):
    """A sparse depth map in coordinate format. Several returns may have the same pixel."""

    rows: np.ndarray
    """(N,) int32."""
    columns: np.ndarray
    """(N,) int32."""
    depth_m: np.ndarray
    """(N,) float32, along the optical axis."""
    size: tuple[int, int]
    """The image's height and width."""

    @classmethod
    def from_depth_map(cls, depth_map: np.ndarray) -> "Returns":
        """Collect the pixels of `depth_map` (H, W), float32 in m, except 0, NaN and infinity (REP 118)."""
        indices = np.flatnonzero(depth_map != 0).astype(np.int32)
        depth_m = depth_map.take(indices)
        rows = indices // np.int32(depth_map.shape[1])
        returns = cls(rows, indices - rows * np.int32(depth_map.shape[1]), depth_m, depth_map.shape[:2])
        return returns.select(np.isfinite(depth_m))

    @property
    def pixel_indices(self) -> np.ndarray:
        """(N,) indices into the flattened image."""
        return self.rows.astype(np.intp) * self.size[1] + self.columns

    @property
    def spacing(self) -> float:
        """The distance in pixels between returns, assuming uniform density in their bounding box."""
        return math.sqrt((np.ptp(self.rows) + 1.0) * (np.ptp(self.columns) + 1.0) / len(self.rows))

    def select(self, mask: np.ndarray) -> "Returns":
        """Return the subset for which the (N,) `mask` is true."""
        if mask.all():
            return self
        return Returns(self.rows[mask], self.columns[mask], self.depth_m[mask], self.size)

    def to_depth_map(self) -> np.ndarray:
        """Return an (H, W) float32 map of each pixel's minimum depth in m, with 0 for no return."""
        depth_map = np.zeros(self.size, np.float32)
        write_min_depth(depth_map, self.pixel_indices, self.depth_m)
        return depth_map

    def rotate(self, quarter_turns: int) -> "Returns":
        """Return these returns in the coordinates of `np.rot90(image, quarter_turns)`."""
        rows, columns, depth_m, (height, width) = self
        for _ in range(quarter_turns):
            rows, columns = np.int32(width - 1) - columns, rows
            height, width = width, height
        return Returns(rows, columns, depth_m, (height, width))


def write_min_depth(depth_map: np.ndarray, pixel_indices: np.ndarray, depth_m: np.ndarray) -> None:
    """Write `depth_m` (N,) to the flat `pixel_indices` (N,) of the contiguous `depth_map` (H, W), in place.

    A pixel that occurs more than once gets the minimum of its depths.
    """
    flat_map = depth_map.reshape(-1)
    flat_map[pixel_indices] = depth_m
    overwritten = np.flatnonzero(flat_map[pixel_indices] > depth_m)
    np.minimum.at(flat_map, pixel_indices[overwritten], depth_m[overwritten])
