"""The ego vehicle mask and rolling-shutter compensation."""

import cv2
import numpy as np
import pytest
from sensor_rig import (
    BASE_FROM_LIDAR,
    CAMERA_FROM_LIDAR,
    WALL,
    make_camera_info,
    make_cloud,
    make_image,
    make_periodic_events,
    make_pipeline,
    replay_events,
    to_stamp_ns,
)

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.projection import deskew_points, project_returns
from depth_completion_ros.messages import builders


def sample_box_points(low, high, point_count=1500):
    return np.random.default_rng(0).uniform(low, high, (point_count, 3))


def compute_max_errors_m(ego_points, world_points, twist, duration_s):
    """Yield each frame's maximum error on `ego_points` and on `world_points`. Scans lag images by 80 ms."""

    def make_scan(t):
        points = np.vstack([ego_points, rigid.transform_points(rigid.exp(-twist * (t + 0.08)), world_points)])
        return make_cloud(t + 0.08, points=points)

    events = make_periodic_events(
        lambda t: builders.build_twist(to_stamp_ns(t), "lidar", twist[:3], twist[3:]),
        20,
        -0.2,
        duration_s + 1,
    )
    events += make_periodic_events(make_image, 5, 0, duration_s) + make_periodic_events(
        make_scan, 5, 0, duration_s, 0.1
    )
    for frame in replay_events(make_pipeline(max_time_difference=0.09), events):
        expected = np.vstack(
            [
                ego_points,
                rigid.transform_points(
                    rigid.exp(-twist * (frame.stamp_ns - to_stamp_ns(0)) / 1e9), world_points
                ),
            ]
        )
        errors = np.abs(
            deskew_points(frame.decode().scans[0]) - rigid.transform_points(CAMERA_FROM_LIDAR, expected)
        )
        yield errors[: len(ego_points)].max(), errors[len(ego_points) :].max()


SURROUNDINGS = np.vstack([sample_box_points((-40, -40, -1.8), (40, 40, -1.8), 20_000), 5 * WALL])


@pytest.mark.parametrize("speed_m_s", [10, -10, 30])
def test_roof_returns_are_not_deskewed_from_first_frame(speed_m_s):
    roof, pole = (
        sample_box_points((-2, -0.8, -0.4), (0.8, 0.8, -0.3)),
        sample_box_points((1, 1.6, -1), (1.1, 1.7, 1), 50),
    )
    twist = np.array([speed_m_s, 0, 0, 0, 0, 0.1])
    errors = list(compute_max_errors_m(roof, np.vstack([SURROUNDINGS, pole]), twist, 0.4))
    assert len(errors) == 2 and np.max(errors) < 0.002


@pytest.mark.parametrize(
    "twist", [(1.5, 0, 0, 0, 0, 0), (0, 0, 0, 0, 0, 0.9)], ids=["slow translation", "pure rotation"]
)
def test_ego_mask_includes_hood_and_excludes_near_obstacles(twist):
    hood, curb = (
        sample_box_points((1.5, -0.2, -1), (2.5, 0.2, -0.9)),
        sample_box_points((3.5, -2, -1.8), (3.6, 2, -1.7), 200),
    )
    post = sample_box_points((2.9, 1.2, -1.8), (3, 1.3, 0), 100)
    errors = np.array(
        list(compute_max_errors_m(hood, np.vstack([SURROUNDINGS, curb, post]), np.array(twist), 1.6))
    )
    assert len(errors) == 8 and errors[4:, 0].max() < 1e-5 and errors[:, 1].max() < 0.005


@pytest.mark.parametrize("frame", ["lidar", "odom"])
@pytest.mark.parametrize("readout_s", [0.04, -0.04])
@pytest.mark.parametrize(("k1", "scale"), [(0, 1), (0, 0.5), (-0.3, 1)])
def test_rolling_shutter_projection_matches_row_exposure_times(k1, scale, readout_s, frame):
    size = 1280, 960
    k = np.array([[900.0, 0, 639.5], [0, 900, 479.5], [0, 0, 1]])
    d = np.r_[k1, 0.1 * -k1, 0, 0, 0]
    twist = np.array([15, 0, 0, 0.2, 0.5, 1.0])
    # Each point is put where the ray of a captured pixel was when that pixel's row was read.
    rays = np.c_[np.random.default_rng(0).uniform(-1, 1, (200, 2)) * (0.65, 0.5), np.ones(200)]
    row_fractions = (cv2.projectPoints(rays, np.zeros(3), np.zeros(3), k, d)[0][:, 0, 1] + 0.5) / size[1]
    delays_s = abs(readout_s) * (row_fractions if readout_s > 0 else 1 - row_fractions)
    poses = [rigid.exp(twist * delay_s) @ rigid.invert(CAMERA_FROM_LIDAR) for delay_s in delays_s]
    points = np.array([rigid.transform_points(pose, 8 * ray) for pose, ray in zip(poses, rays, strict=True)])

    def make_tf(t):
        lidar_from_base = rigid.invert(BASE_FROM_LIDAR)
        return builders.build_transforms(
            to_stamp_ns(t), [("odom", "base_link", rigid.exp(twist * t) @ lidar_from_base)]
        )

    pipeline = make_pipeline(readout_time=readout_s, output_scale=scale)
    pipeline.add_camera_info(make_camera_info(0, k, size, d=d))
    (pending,) = replay_events(
        pipeline,
        [
            (0, make_image(0, size=size)),
            (0, make_cloud(0, frame, points)),
            *make_periodic_events(make_tf, 50, -0.2, 0.6),
        ],
    )
    decoded = pending.decode()
    returns, expected = project_returns(decoded)[0], rays @ decoded.camera.matrix.T
    np.testing.assert_allclose(np.c_[returns.columns, returns.rows], expected[:, :2], atol=0.75)
    np.testing.assert_allclose(returns.depth_m, 8, atol=0.005)
