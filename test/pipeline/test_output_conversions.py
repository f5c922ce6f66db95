import numpy as np

from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.pipeline.outputs.topics import build_colored_points, convert_to_millimeters


def test_convert_to_millimeters_follows_rep_118():
    depth_m = np.array([[np.nan, 0.0014, 1.2346, 65.535, 65.54, 300, np.inf]], np.float32)
    assert convert_to_millimeters(depth_m).tolist() == [[0, 1, 1235, 65535, 0, 0, 0]]


def test_colored_points_are_empty_for_fully_masked_depth():
    depth_m = np.full((4, 5), np.nan, np.float32)
    assert build_colored_points(depth_m, np.zeros((4, 5, 3), np.uint8), Camera(5, 4, 9, 9, 2, 2)).shape == (
        0,
        4,
    )
