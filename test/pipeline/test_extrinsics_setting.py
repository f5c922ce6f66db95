"""The extrinsics setting has one pose for each LiDAR, whether it is given as poses or as matrices."""

import numpy as np
import pytest

from depth_completion_ros.geometry import rigid
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.limits import MAX_LIDARS


@pytest.mark.parametrize("lidar_count", range(1, MAX_LIDARS + 1))
def test_matrices_and_poses_give_one_pose_for_each_lidar(lidar_count):
    matrices = [rigid.exp(twist) for twist in np.random.default_rng(3).normal(size=(lidar_count, 6))]
    poses = Settings(extrinsics=np.ravel(matrices).tolist()).extrinsics
    settings = Settings(extrinsics=poses)
    assert len(poses) == 7 * lidar_count and settings.extrinsics == poses
    for index, matrix in enumerate(matrices):
        np.testing.assert_allclose(rigid.from_pose(settings.get_extrinsics(index)), matrix, atol=1e-9)
