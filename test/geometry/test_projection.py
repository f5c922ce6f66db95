import cv2
import numpy as np
import pytest
from box_world import CAMERA, generate_street, simulate_frame

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera, Lens
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.geometry.projection import deskew_points, project_frame

TWIST = np.array([25.0, 1, -0.5, 0.1, -0.2, 0.9])
CAMERA_FROM_LIDAR = rigid.from_pose([0.2, -0.5, -0.4, 0.5, -0.5, 0.5, 0.5])


def make_frame(*scans, camera=CAMERA):
    return Frame(np.zeros((camera.height, camera.width, 3), np.uint8), camera, scans)


@pytest.mark.parametrize("columns", [3, 4, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_project_frame_matches_opencv(columns, dtype):
    points = np.random.default_rng(0).uniform(-30, 30, (4000, columns)).astype(dtype)[:, :3]
    sparse, _ = project_frame(make_frame(Scan(points, CAMERA_FROM_LIDAR)))
    in_camera = rigid.transform_points(CAMERA_FROM_LIDAR, points)
    in_camera = in_camera[CAMERA.is_in_view(in_camera)]
    pixels = cv2.projectPoints(in_camera, np.zeros(3), np.zeros(3), CAMERA.matrix, None)[0][:, 0]
    u, v = np.rint(pixels).astype(int).T
    expected = np.full(sparse.shape, np.inf)
    np.minimum.at(expected, (v, u), in_camera[:, 2])
    assert len(u) > 200
    np.testing.assert_allclose(sparse, np.where(np.isinf(expected), 0, expected), rtol=1e-5)


def test_project_frame_ignores_invalid_points_and_keeps_nearest():
    forward_offset = rigid.from_pose([0, 0, 2, 0, 0, 0, 1])  # a zero return would project to the image center
    rows = [[0, 0, 0], [np.nan] * 3, [np.inf, 0, 1], [0, 0, np.inf], [1e30, 1e30, 1e30], [0, 0, -5]]
    rows += [[1, 1, 8], [1, 1, 8], [2, 2, 18]]
    frame = make_frame(Scan(np.array(rows, np.float32), forward_offset))
    for depth in project_frame(frame):
        assert depth[depth != 0].tolist() == [10]


def test_project_frame_is_empty_without_points():
    for frame in (make_frame(), make_frame(Scan(np.empty((0, 3), np.float32), CAMERA_FROM_LIDAR))):
        assert not np.any(project_frame(frame))


def test_deskew_matches_exact_motion():
    rng = np.random.default_rng(1)
    at_exposure, times = rng.uniform(-40, 40, (500, 3)), rng.uniform(-0.1, 0.1, 500)
    measured = [
        rigid.transform_points(rigid.exp(-TWIST * t), point)
        for point, t in zip(at_exposure, times, strict=True)
    ]
    deskewed = deskew_points(Scan(np.array(measured), CAMERA_FROM_LIDAR, times, TWIST))
    np.testing.assert_allclose(deskewed, rigid.transform_points(CAMERA_FROM_LIDAR, at_exposure), atol=0.01)


def test_deskew_by_azimuth_matches_explicit_times():
    points = np.random.default_rng(2).uniform(-40, 40, (500, 3)).astype(np.float32)
    by_azimuth = Scan(points, CAMERA_FROM_LIDAR, 0.01, TWIST, seconds_per_radian=-0.016)
    explicit = Scan(points, CAMERA_FROM_LIDAR, by_azimuth.compute_point_times_s(), TWIST)
    np.testing.assert_allclose(deskew_points(by_azimuth), deskew_points(explicit), atol=1e-4)


@pytest.mark.parametrize("yaw_rate", [0.0, 1.0, -4.0])
def test_moving_scans_project_like_their_deskewed_points(yaw_rate):
    scans = []
    for origin, time_s in (((0, -0.6, -0.8), -0.08), ((0.6, 0, 0), 0.05)):
        (scan,) = simulate_frame(generate_street(0), np.array(origin), 32).scans
        scans.append(
            Scan(scan.points, scan.camera_from_lidar, time_s, np.array([20, 0, 0, 0, yaw_rate / 4, yaw_rate]))
        )
    frame = make_frame(*scans)
    sparse, visible = project_frame(frame)
    assert np.count_nonzero(sparse != visible) > 100
    static_scan = Scan(np.concatenate([deskew_points(scan) for scan in scans]), np.eye(4))
    np.testing.assert_array_equal(project_frame(make_frame(static_scan))[0], sparse)


@pytest.mark.parametrize("scale", [1.0, 0.5, 0.2])
def test_rectified_image_is_black_exactly_outside_valid_mask(scale):
    lens = Lens(640, 480, (400.0, 400.0, 320.0, 240.0), (0.2, *[0.0] * 13))
    camera = Camera(640, 480, 380.0, 380.0, 320.0, 240.0, lens).rescale(scale)
    noise = np.random.default_rng(3).integers(50, 256, (48, 64, 3), np.uint8)
    image = cv2.resize(noise, (640, 480))
    rectified = camera.rectify(image)
    assert 0.5 < camera.get_valid_mask().mean() < 1
    np.testing.assert_array_equal(rectified.min(axis=2) >= 49, camera.get_valid_mask())


def test_valid_mask_ends_where_distortion_is_not_monotonic():
    lens = Lens(640, 480, (400.0, 400.0, 320.0, 240.0), (-0.3, *[0.0] * 13))  # Monotonic to radius 1.054.
    camera = Camera(640, 480, 200.0, 200.0, 320.0, 240.0, lens)
    assert camera.get_valid_mask()[240, 320 + 205] and not camera.get_valid_mask()[240, 320 + 215 :].any()


def test_rectify_does_not_alias_at_small_output_scale():
    stripes = np.zeros((480, 640, 3), np.uint8)
    stripes[:, ::3] = 255
    assert Camera(640, 480, 400.0, 400.0, 320.0, 240.0).rescale(0.1).rectify(stripes).std() < 15
