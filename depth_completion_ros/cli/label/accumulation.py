"""Accumulation of neighboring scans into the depth labels of one frame. Every label is a measured return."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from depth_completion_ros.cli.label.visibility import DepthBounds, compute_depth_bounds
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera, unproject_depth
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.geometry.projection import project_frame

_ABSOLUTE_TOLERANCE_M, _RELATIVE_TOLERANCE = 0.05, 0.01  # Range noise and residual registration error.
_OCCLUSION_RATIO = 1.1  # A label that is farther than an adjacent one by this factor is occluded.
# A point is dynamic if this fraction of the neighbors observed free space there. Thin objects give less.
_MIN_DYNAMIC_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class PosedFrame:
    """A frame with a (4, 4) pose relative to the other frames of its segment."""

    frame: Frame
    name: str
    points: np.ndarray
    """(N, 3) returns in all directions, in m in the camera's frame at the exposure time."""
    world_from_camera: np.ndarray
    segment_index: int
    """Incremented at each registration failure or gap in the recording."""

    @cached_property
    def visible_depth_m(self) -> np.ndarray:
        """(H, W) map of the returns that are not occluded, which is the network's input in the node."""
        return project_frame(self.frame)[1]

    @cached_property
    def bounds(self) -> DepthBounds:
        return compute_depth_bounds(self.visible_depth_m, self.frame.camera, self.frame.lidar_up)

    def transform_from(self, source: "PosedFrame", points: np.ndarray) -> np.ndarray:
        """Transform the (N, 3) `points` from the camera frame of `source` to this one's."""
        transform = rigid.invert(self.world_from_camera) @ source.world_from_camera
        return rigid.transform_points(transform.astype(np.float32), points)


def accumulate_labels(target: PosedFrame, neighbors: Sequence[PosedFrame]) -> np.ndarray:
    """Return (H, W) labels in m, 0 for none: the returns of `target`, and the consistent ones of `neighbors`.

    `neighbors` must not be empty.
    """
    camera, own_depth_m, bounds = target.frame.camera, target.visible_depth_m, target.bounds
    clouds = (target.transform_from(neighbor, neighbor.points) for neighbor in neighbors)
    points = np.concatenate([cloud[camera.is_in_view(cloud)] for cloud in clouds])

    # Only the nearest point of a pixel is a candidate, so that rejecting it does not expose the background.
    pixels = _compute_pixel_indices(camera, points)
    z_buffer = np.where(own_depth_m > 0, own_depth_m, np.float32(np.inf))
    np.minimum.at(z_buffer.reshape(-1), pixels, points[:, 2])
    is_nearest = points[:, 2] == z_buffer.take(pixels)
    points, pixels = points[is_nearest], pixels[is_nearest]
    depth_m = points[:, 2]

    tolerance_m = _compute_tolerance_m(depth_m)
    is_valid = depth_m >= bounds.near_m.take(pixels) - tolerance_m
    is_valid &= depth_m <= bounds.far_m.take(pixels) + tolerance_m
    # The bounds miss background points in the gaps of a surface that the target's scan samples sparsely.
    adjacent_min_m = cv2.erode(z_buffer, np.ones((3, 3), np.uint8)).take(pixels)
    is_valid &= depth_m <= _OCCLUSION_RATIO * adjacent_min_m + 2 * _ABSOLUTE_TOLERANCE_M
    free_fractions = _compute_free_space_fractions(points, target, neighbors)
    # Object boundaries are unresolved within one line spacing of dynamic points and of unscanned regions.
    is_uncertain = ~bounds.is_scanned
    own_fractions = _compute_free_space_fractions(unproject_depth(camera, own_depth_m), target, neighbors)
    is_uncertain[own_depth_m > 0] = own_fractions >= _MIN_DYNAMIC_FRACTION
    is_uncertain.put(pixels[free_fractions >= _MIN_DYNAMIC_FRACTION], True)
    distances_px = cv2.distanceTransform((~is_uncertain).view(np.uint8), cv2.DIST_L2, 5)
    is_valid &= (free_fractions == 0) & (distances_px > bounds.spacing_px).take(pixels)
    labels = own_depth_m.copy()
    labels.put(pixels[is_valid], depth_m[is_valid])
    return labels


def _compute_pixel_indices(camera: Camera, points: np.ndarray) -> np.ndarray:
    """Return the (N,) flat pixel indices of (N, 3) `points` that are in the view of `camera`."""
    x, y, z = points.T
    u = (camera.fx * x / z + (camera.cx + 0.5)).astype(np.intp).clip(0, camera.width - 1)
    v = (camera.fy * y / z + (camera.cy + 0.5)).astype(np.intp).clip(0, camera.height - 1)
    return v * camera.width + u


def _compute_tolerance_m(depth_m: np.ndarray) -> np.ndarray:
    return _ABSOLUTE_TOLERANCE_M + _RELATIVE_TOLERANCE * depth_m


def _compute_free_space_fractions(
    points: np.ndarray, target: PosedFrame, neighbors: Sequence[PosedFrame]
) -> np.ndarray:
    """Return the (N,) fraction of `neighbors` that observed free space at the (N, 3) `points` of `target`."""
    counts = np.zeros(len(points))
    for neighbor in neighbors:
        transformed = neighbor.transform_from(target, points)
        in_view = neighbor.frame.camera.is_in_view(transformed)
        pixels = _compute_pixel_indices(neighbor.frame.camera, transformed[in_view])
        depth_m = transformed[in_view, 2]
        is_in_front = depth_m + 3 * _compute_tolerance_m(depth_m) < neighbor.bounds.near_m.take(pixels)
        counts[in_view] += neighbor.bounds.is_scanned.take(pixels) & is_in_front
    return counts / len(neighbors)
