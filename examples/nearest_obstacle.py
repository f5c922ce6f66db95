#!/usr/bin/env python3
"""An example consumer: logs the nearest obstacle's distance, from the depth image and from the points.

    python3 nearest_obstacle.py

It requires only ROS, not torch.
"""

import message_filters
import numpy as np
import rclpy
from cv_bridge import CvBridge
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from sensor_msgs_py import point_cloud2

HALF_WIDTH_M = 1.0  # of the corridor ahead of the camera
HALF_HEIGHT_M = 0.5


def compute_min_distance(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> float:
    """Return the minimum `z` inside the corridor. Coordinates are in m: `x` right, `y` down, `z` forward."""
    in_corridor = (np.abs(x) < HALF_WIDTH_M) & (np.abs(y) < HALF_HEIGHT_M)  # false for NaN, the masked pixels
    return float(z[in_corridor].min(initial=np.inf))


class NearestObstacleNode(Node):
    def __init__(self) -> None:
        super().__init__("nearest_obstacle")
        self._bridge = CvBridge()
        topics = ((Image, "depth/image"), (CameraInfo, "depth/camera_info"), (PointCloud2, "points"))
        subscribers = [
            message_filters.Subscriber(self, message_class, f"depth_completion/{name}")
            for message_class, name in topics
        ]
        # A frame's outputs all carry one stamp, so exact matching is sufficient.
        self._synchronizer = message_filters.TimeSynchronizer(subscribers, 10)
        self._synchronizer.registerCallback(self._on_frame)

    def _on_frame(self, image: Image, info: CameraInfo, cloud: PointCloud2) -> None:
        depth_m = self._bridge.imgmsg_to_cv2(image)
        fx, _, cx, _, fy, cy = info.k[:6]
        v, u = np.indices(depth_m.shape)
        image_distance_m = compute_min_distance((u - cx) / fx * depth_m, (v - cy) / fy * depth_m, depth_m)

        points = point_cloud2.read_points(cloud, field_names=["x", "y", "z"])
        cloud_distance_m = compute_min_distance(points["x"], points["y"], points["z"])
        self.get_logger().info(
            f"nearest ahead: {image_distance_m:.2f} m (image), {cloud_distance_m:.2f} m (points)"
        )


def main() -> None:
    rclpy.init()
    try:
        rclpy.spin(NearestObstacleNode())
    except (KeyboardInterrupt, ExternalShutdownException):
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
