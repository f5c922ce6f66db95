"""Ground segmentation and obstacle clustering. Points are (N, 3) meters, with x forward and z up."""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import minimum_filter
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from depth_completion_ros.errors import InputError

MIN_OBSTACLE_HEIGHT_M = 0.3
_GRID_RADIUS_M = 50.0
_GRID_CELL_M = 0.5
_GRID_SIZE = 200
_ROAD_BELOW_LIDAR_M = 1.0
_MAX_ROAD_RANGE_M = 25.0
_RANSAC_ITERATIONS = 100
_PLANE_TOLERANCE_M = 0.08
_MAX_SLOPE = 0.15
# Limits of the ground's offset from its plane. Lower returns are reflections, and higher ones are objects.
_MAX_BELOW_PLANE_M = 0.6
_MAX_ABOVE_PLANE_M = 0.7
_CLUSTER_RADIUS_M = 0.3
_COSTMAP_CELL_M = 0.2
_MIN_SUPPORT_HEIGHT_M = 0.15
_SUPPORT_RADIUS_M = 0.5


class GroundModel:
    """A plane fitted to the road, corrected for curbs and camber by the lowest nearby returns."""

    def __init__(self, scan: np.ndarray) -> None:
        scan = scan[np.abs(scan[:, :2]).max(axis=1) < _GRID_RADIUS_M - 1]
        self._plane = _fit_plane(scan[(scan[:, 2] < -_ROAD_BELOW_LIDAR_M) & (scan[:, 0] < _MAX_ROAD_RANGE_M)])
        scan = scan[_compute_plane_height(self._plane, scan) > -_MAX_BELOW_PLANE_M]
        min_height_m = np.full((_GRID_SIZE, _GRID_SIZE), np.inf)
        np.minimum.at(min_height_m, _compute_grid_cells(scan), _compute_plane_height(self._plane, scan))
        min_height_m = minimum_filter(min_height_m, 5)
        self._offset_m = np.where(min_height_m > _MAX_ABOVE_PLANE_M, 0, min_height_m)

    def compute_height_m(self, points: np.ndarray) -> np.ndarray:
        """Return the (N,) heights of `points` above the ground."""
        return _compute_plane_height(self._plane, points) - self._offset_m[_compute_grid_cells(points)]

    def is_obstacle(self, points: np.ndarray, max_height_m: float) -> np.ndarray:
        """Return the (N,) bool mask of the `points` that a costmap marks as obstacles."""
        height_m = self.compute_height_m(points)
        return (height_m > MIN_OBSTACLE_HEIGHT_M) & (height_m < max_height_m)


def count_false_positive_cells(obstacles: np.ndarray, scan: np.ndarray, ground: GroundModel) -> int:
    """Count the costmap cells with `obstacles` points that are far from any non-ground point of `scan`."""
    support = KDTree(scan[ground.compute_height_m(scan) > _MIN_SUPPORT_HEIGHT_M, :2])
    unsupported = obstacles[support.query(obstacles[:, :2])[0] > _SUPPORT_RADIUS_M]
    return len(np.unique(np.floor(unsupported[:, :2] / _COSTMAP_CELL_M), axis=0))


def cluster_points(points: np.ndarray, mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of each connected component, in x and y, of the points in the (N,) bool `mask`."""
    indices = np.flatnonzero(mask)
    pairs = KDTree(points[indices, :2]).query_pairs(_CLUSTER_RADIUS_M, output_type="ndarray")
    adjacency = coo_matrix((np.ones(len(pairs), bool), pairs.T), shape=(len(indices),) * 2)
    cluster_count, labels = connected_components(adjacency, directed=False)
    return (indices[labels == label] for label in range(cluster_count))


def _fit_plane(road: np.ndarray) -> np.ndarray:
    """Fit z = ax + by + c to the `road` points by RANSAC, and return (a, b, c)."""
    rng = np.random.default_rng(0)
    samples = [road[rng.choice(len(road), 3)] for _ in range(_RANSAC_ITERATIONS if len(road) else 0)]
    planes = [np.linalg.lstsq(np.c_[s[:, :2], np.ones(3)], s[:, 2], rcond=None)[0] for s in samples]
    planes = [plane for plane in planes if np.abs(plane[:2]).max() < _MAX_SLOPE]
    if not planes:
        raise InputError("a scan shows no ground, so its obstacles cannot be segmented: remove that frame")
    return max(
        planes, key=lambda plane: np.sum(np.abs(_compute_plane_height(plane, road)) < _PLANE_TOLERANCE_M)
    )


def _compute_plane_height(plane: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points[:, 2] - points[:, :2] @ plane[:2] - plane[2]


def _compute_grid_cells(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cells = ((points[:, :2] + _GRID_RADIUS_M) / _GRID_CELL_M).astype(int).clip(0, _GRID_SIZE - 1)
    return cells[:, 0], cells[:, 1]
