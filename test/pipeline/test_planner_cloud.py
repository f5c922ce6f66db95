from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import cKDTree
from sensor_rig import make_pipeline, process_pair

from depth_completion_ros import DepthCompleter
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.inference.postprocessing.thresholds import (
    DECIDED_CONFIDENCE,
    MAP_CONFIDENCE,
    STRICT_CONFIDENCE,
)
from depth_completion_ros.pipeline.outputs.planner_cloud import build_planner_cloud
from depth_completion_ros.pipeline.outputs.topics import OUTPUTS, CompletedFrame

CAMERA = Camera(320, 240, 800.0, 800.0, 159.5, 119.5)
CAMERA_FROM_LIDAR = rigid.from_pose([0.1, -0.2, -0.5, 0.5, -0.5, 0.5, 0.5])
RETURNS = np.random.default_rng(0).uniform(-25, 25, (3000, 3)).astype(np.float32)
WALL_DEPTH_M = np.full((240, 320), 9.55, np.float32)  # 10.05 m ahead of the LiDAR


def build_split_cloud(*scans, depth_m=WALL_DEPTH_M, voxel_m=0.1, range_m=20.0):
    frame = Frame(np.zeros((240, 320, 3), np.uint8), CAMERA, scans)
    rows = build_planner_cloud(frame, depth_m, scans[0].camera_from_lidar, voxel_m, range_m)
    assert rows.dtype == np.float32 and np.isfinite(rows).all()
    return rows[rows[:, 3] == 1, :3], rows[rows[:, 3] == 0, :3]


def assert_same_points(actual, expected):
    assert len(actual) == len(expected) and cKDTree(actual).query(expected)[0].max() < 1e-3


@pytest.mark.parametrize("error_rad", [0, 0.05, 3])
def test_measured_points_are_independent_of_extrinsics(error_rad):
    camera_from_lidar = rigid.exp(np.array([0.3, 0, 0, 0.01, 1, 0]) * error_rad) @ CAMERA_FROM_LIDAR
    invalid_returns = np.array([[0, 0, 0], [np.nan, 1, 1], [np.inf, 0, 0]], np.float32)
    measured, _ = build_split_cloud(Scan(np.vstack([invalid_returns, RETURNS]), camera_from_lidar))
    assert_same_points(measured, RETURNS[np.linalg.norm(RETURNS, axis=1) <= 20])


@pytest.mark.parametrize("voxel_m", [0.1, 0.4])
def test_planner_cloud_has_one_point_per_voxel_and_prefers_returns(voxel_m):
    wall_return = np.array([[10.02, 0.03, 0.03]], np.float32)
    measured, completed = build_split_cloud(Scan(wall_return, CAMERA_FROM_LIDAR), voxel_m=voxel_m)
    assert_same_points(measured, wall_return)
    np.testing.assert_allclose(completed[:, 0], 10.05, atol=1e-4)
    voxels = np.floor(np.vstack([measured, completed]) / np.float32(voxel_m))
    assert len(np.unique(voxels, axis=0)) == len(voxels) == np.prod(np.ptp(voxels, axis=0) + 1)
    np.testing.assert_allclose(np.ptp(completed[:, 1:], axis=0), [3.82, 2.86], atol=1.5 * voxel_m)


def test_all_scans_are_deskewed_into_first_lidar_frame():
    first = Scan(np.float32([[-5, 0, 0]]), CAMERA_FROM_LIDAR, -0.1, np.array([10.0, 0, 0, 0, 0, 0]))
    second = Scan(np.float32([[1, 0, 0]]), CAMERA_FROM_LIDAR @ rigid.from_pose([0, 2, 0, 0, 0, 1, 0]))
    assert_same_points(build_split_cloud(first, second)[0], [[-6, 0, 0], [-1, 2, 0]])


def test_masked_or_out_of_range_depth_gives_empty_cloud():
    distant_scan = Scan(np.float32([[50, 0, 0]]), CAMERA_FROM_LIDAR)
    assert not np.vstack(
        [
            *build_split_cloud(distant_scan, depth_m=WALL_DEPTH_M * np.nan),
            *build_split_cloud(distant_scan, range_m=10.0),
        ]
    ).size


def test_planner_topic_takes_only_strict_pixels():
    (pending,) = process_pair(make_pipeline())
    frame = pending.decode()
    result = DepthCompleter("classical", "cpu").complete_frame(frame)
    completed_counts = []
    for confidence in (MAP_CONFIDENCE, DECIDED_CONFIDENCE, STRICT_CONFIDENCE):
        result = replace(
            result, depth=np.full_like(result.depth, 3), confidence=np.full_like(result.depth, confidence)
        )
        cloud = OUTPUTS["planner_points"].build_message(CompletedFrame(pending, frame, result, result.depth))
        completed_counts.append(np.sum(np.frombuffer(cloud.data, np.float32)[3::4] == 0))
    assert completed_counts[:2] == [0, 0] and completed_counts[2] > 100
