"""A KITTI depth completion frame whose sparse input is unprojected into a scan."""

from typing import NamedTuple

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera, unproject_depth
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.training.datasets import DepthSample
from depth_completion_ros.training.datasets.kitti_lines import LASER_HEIGHT_M, get_kitti_rig, select_lines

BEAM_ORIGIN_M = np.array([0, 0, LASER_HEIGHT_M])


class ScannedFrame(NamedTuple):
    """The node's input for one frame, with labels. The LiDAR frame has x forward and z up."""

    image: np.ndarray
    camera: Camera
    camera_from_lidar: np.ndarray
    sparse: np.ndarray
    """(H, W) meters: the full scan, 0 where there is no return."""
    labels: np.ndarray
    """(H, W) meters, 0 where there is no label."""

    @staticmethod
    def from_kitti_sample(sample: DepthSample) -> "ScannedFrame":
        """Convert a whole frame or its bottom-center crop, with the calibration of its recording date."""
        rig = get_kitti_rig(sample.name, *sample.sparse.shape)
        return ScannedFrame(sample.image, rig.camera, rig.camera_from_lidar, sample.sparse, sample.target)

    def unproject_to_lidar(self, depth_m: np.ndarray) -> np.ndarray:
        """Return the positive pixels of the (H, W) `depth_m` as (N, 3) points in the LiDAR frame."""
        points = unproject_depth(self.camera, depth_m.astype(float))
        return rigid.transform_points(rigid.invert(self.camera_from_lidar), points)

    def get_scan(self, line_count: int) -> np.ndarray:
        """Return the (N, 3) points of `line_count` of the 64 lines."""
        points = self.unproject_to_lidar(self.sparse)
        return points[select_lines((points - BEAM_ORIGIN_M).T, (0, 0, 1), line_count)]

    def make_frame(self, points: np.ndarray, output_scale: float = 1.0) -> Frame:
        """Combine the image with the (N, 3) `points` in the LiDAR frame."""
        scan = Scan(points.astype(np.float32), self.camera_from_lidar)
        return Frame(self.image, self.camera.rescale(output_scale), (scan,))

    def roll_camera(self) -> "ScannedFrame":
        """Return the same scene for a camera rolled by 90 degrees, whose image is `np.rot90` of this one."""
        old = self.camera
        camera = Camera(old.height, old.width, old.fy, old.fx, old.cy, old.width - 1 - old.cx)
        roll = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
        image, sparse, labels = (np.rot90(array).copy() for array in (self.image, self.sparse, self.labels))
        return ScannedFrame(image, camera, roll @ self.camera_from_lidar, sparse, labels)
