"""Consistency of depth, rectified image and CameraInfo, for markers projected with OpenCV's lens model."""

import dataclasses

import cv2
import numpy as np
import pytest
from sensor_rig import (
    CAMERA_FROM_LIDAR,
    make_camera_info,
    make_cloud,
    make_pipeline,
    make_static_transforms,
    process_pair,
    to_stamp_ns,
)

from depth_completion_ros.calibration.formats import read_calibration
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.messages import builders

SIZE = (640, 480)
K = np.array([[420.0, 0, 310], [0, 415, 250], [0, 0, 1]])
P = np.array([[380.0, 0, 325, 0], [0, 380, 238, 0], [0, 0, 1, 0]])
STEREO_P = P + np.array([[0, 0, 0, -380 * 0.2], [0] * 4, [0] * 4])
R = cv2.Rodrigues(np.array([0.02, -0.03, 0.015]))[0]
D = [-0.28, 0.07, 0.001, -0.002, 0.0]
RATIONAL = [-0.09, -0.12, 0.001, 0.0, 0.007, 0.31, -0.25, 0.0]
FISHEYE = [-0.05, -0.07, 0.09, -0.05]
_x, _y = np.meshgrid(np.linspace(-0.4, 0.4, 4), np.linspace(-0.2, 0.2, 3))
MARKERS = np.column_stack([_x.ravel(), _y.ravel(), np.ones(12)]) * np.linspace(3, 14, 12)[:, None]


def project_points(points, k, d=(), fisheye=False):
    if fisheye:
        return cv2.fisheye.projectPoints(points[None], np.zeros(3), np.zeros(3), k, np.array(d))[0][0]
    return cv2.projectPoints(points, np.zeros(3), np.zeros(3), np.array(k[:, :3]), np.array(d, float))[0][
        :, 0
    ]


def assert_outputs_consistent(camera_info, pixels, size=SIZE, links=(), shift=0, **settings):
    """Assert that depth and image agree for MARKERS, in the image's frame, drawn at the (N, 2) `pixels`."""
    column_profiles = np.exp(-((np.arange(size[0]) - pixels[:, :1]) ** 2) / 18)
    row_profiles = np.exp(-((np.arange(size[1]) - pixels[:, 1:]) ** 2) / 18)
    image = builders.build_image(
        to_stamp_ns(0), "camera", np.rint(250 * row_profiles.T @ column_profiles).astype(np.uint8)
    )
    pipeline = make_pipeline(**settings)
    pipeline.add_camera_info(camera_info)
    pipeline.add_tf(make_static_transforms(*links), static=True)
    (pending,) = process_pair(
        pipeline,
        0,
        image,
        make_cloud(0, points=rigid.transform_points(rigid.invert(CAMERA_FROM_LIDAR), MARKERS)),
    )
    frame = pending.decode()
    published, rectified = frame.camera.to_camera_info_fields(), frame.camera.rectify(frame.image)[..., 0]
    sparse, _ = project_frame(frame)
    assert sparse.shape == rectified.shape == (published["height"], published["width"])
    k = np.reshape(published["k"], (3, 3))
    np.testing.assert_array_equal(np.reshape(published["p"], (3, 4)), np.c_[k, np.zeros(3)])
    assert not any(published["d"]) and published["r"] == np.eye(3).ravel().tolist()
    assert (frame.frame_id == "camera") == (frame.static_transform is None)
    markers = MARKERS + shift - (frame.static_transform.translation_m if frame.static_transform else 0)
    assert np.count_nonzero(sparse) == len(markers)
    for (u, v), depth_m in zip(project_points(markers, k), markers[:, 2], strict=True):
        assert sparse[round(v), round(u)] == pytest.approx(depth_m, abs=1e-4)
        left, top = round(u) - 14, round(v) - 14
        moments = cv2.moments(rectified[top : top + 29, left : left + 29])
        assert (
            np.hypot(left + moments["m10"] / moments["m00"] - u, top + moments["m01"] / moments["m00"] - v)
            < 0.2
        )
    return frame


@pytest.mark.parametrize("scale", [1.0, 0.5, 0.33])
@pytest.mark.parametrize(
    ("model", "d"),
    [
        ("plumb_bob", D),
        ("plumb_bob", [0.0] * 5),
        ("radtan", D[:4]),
        ("Brown Conrady", D),
        ("rational_polynomial", RATIONAL),
        ("rational_polynomial", [*RATIONAL, 0.002, 0, -0.002, 0, 0.01, -0.01]),
        ("equidistant", FISHEYE),
        ("equidistant", [0.0] * 4),
    ],
)
def test_raw_camera_is_rectified_for_each_distortion_model(model, d, scale):
    pixels = project_points(MARKERS, K, d, model == "equidistant")
    assert_outputs_consistent(
        make_camera_info(0, K, SIZE, d=d, r=R, p=P, distortion_model=model), pixels, output_scale=scale
    )


def test_skewed_camera_is_rectified():
    skewed = K + np.array([[0, 4.0, 0], [0] * 3, [0] * 3])
    assert_outputs_consistent(make_camera_info(0, skewed, SIZE), (MARKERS @ skewed.T)[:, :2] / MARKERS[:, 2:])


def test_zero_matrices_and_size_use_defaults():
    assert_outputs_consistent(
        make_camera_info(0, K, SIZE, d=D, r=R * 0, p=P * 0), project_points(MARKERS, K, D)
    )
    assert_outputs_consistent(
        make_camera_info(0, K * 0, SIZE, d=[], r=R * 0, p=P), project_points(MARKERS, P)
    )
    assert_outputs_consistent(make_camera_info(0, K, (0, 0), d=D), project_points(MARKERS, K, D))


@pytest.mark.parametrize(
    "options", [{"image_topic": "/cam/image_rect_color/compressed"}, {"image_kind": "rectified"}]
)
def test_rectified_images_are_not_undistorted_again(options):
    assert (
        assert_outputs_consistent(
            make_camera_info(0, K, SIZE, d=D, p=P), project_points(MARKERS, P), **options
        ).camera.lens
        is None
    )
    assert_outputs_consistent(
        make_camera_info(0, K, SIZE, d=D, r=R, p=P), project_points(MARKERS @ R.T, P), **options
    )
    assert_outputs_consistent(
        make_camera_info(0, K, SIZE, d=D, r=R, p=P),
        project_points(MARKERS, P),
        frame_axes="rectified",
        **options,
    )


@pytest.mark.parametrize("topic", ["/direct/image", "/cam/image_unrectified"])
def test_topic_without_rectified_name_is_treated_as_raw(topic):
    assert_outputs_consistent(
        make_camera_info(0, K, SIZE, d=D, p=P), project_points(MARKERS, K, D), image_topic=topic
    )


def test_right_camera_in_left_frame_gets_static_transform():
    stereo, from_right = make_camera_info(0, K, SIZE, d=D, r=R, p=STEREO_P), MARKERS - [0.2, 0, 0]
    frame = assert_outputs_consistent(stereo, project_points(from_right @ R, K, D))
    assert frame.frame_id == "camera_right_optical" and frame.static_transform.parent_frame_id == "camera"
    np.testing.assert_allclose(frame.static_transform.translation_m, [0.2, 0, 0])
    assert_outputs_consistent(stereo, project_points(from_right, P), image_kind="rectified")
    assert_outputs_consistent(
        stereo, project_points(MARKERS @ R.T - [0.2, 0, 0], P), image_kind="rectified", frame_axes="raw"
    )


def test_right_camera_in_own_frame_applies_baseline_only_on_request():
    stereo = make_camera_info(0, K, SIZE, d=D, p=STEREO_P)
    left = ("camera", "left", rigid.from_pose([-0.2, 0, 0, 0, 0, 0, 1]))
    assert (
        assert_outputs_consistent(stereo, project_points(MARKERS, K, D), links=[left]).static_transform
        is None
    )
    assert (
        assert_outputs_consistent(stereo, project_points(MARKERS, K, D), baseline="ignore").static_transform
        is None
    )
    assert assert_outputs_consistent(
        stereo, project_points(MARKERS - [0.2, 0, 0], K, D), links=[left], baseline="apply"
    ).static_transform


def test_intrinsics_follow_binning_roi_and_resizing():
    full, pixels = make_camera_info(0, K, SIZE, d=D, p=P), project_points(MARKERS, K, D)
    roi = dataclasses.replace(full.roi, x_offset=60, y_offset=40, width=520, height=400)
    binned = dataclasses.replace(full, binning_x=2, binning_y=2)
    assert_outputs_consistent(binned, (pixels - 0.5) / 2, (320, 240))
    assert_outputs_consistent(binned, pixels)  # already binned
    assert_outputs_consistent(dataclasses.replace(full, roi=roi), pixels - [60, 40], (520, 400))
    assert_outputs_consistent(dataclasses.replace(binned, roi=roi), (pixels - [60.5, 40.5]) / 2, (260, 200))
    assert_outputs_consistent(full, (pixels - 0.5) / 2, (320, 240), calibration_size="resized")
    assert_outputs_consistent(full, pixels, (640, 440), calibration_size="cropped")


def test_distortion_model_setting_overrides_camera_info():
    assert_outputs_consistent(
        make_camera_info(0, K, SIZE, d=FISHEYE),
        project_points(MARKERS, K, FISHEYE, True),
        distortion_model="equidistant",
    )


@pytest.mark.parametrize("converter", ["kitti2bag", "kitti2mcap", "an ordinary stereo driver"])
def test_kitti_converter_is_detected_from_camera_info(converter):
    p = np.array([[721.5377, 0, 609.5593, 44.857], [0, 721.5377, 172.854, 0.216], [0, 0, 1, 0.0027]])
    size = (1242, 375)
    camera_info = {
        "kitti2bag": make_camera_info(0, [960, 0, 696, 0, 957, 224, 0, 0, 1], size[::-1], d=D, r=R, p=p),
        "kitti2mcap": make_camera_info(0, p[:, :3], size, r=R, p=p),
    }.get(converter)
    baseline = np.linalg.solve(p[:, :3], p[:, 3])
    if camera_info is None:
        assert_outputs_consistent(
            make_camera_info(0, p[:, :3], size, p=p), project_points(MARKERS + baseline, p), size
        )
    else:
        residual = baseline - [p[0, 3] / p[0, 0], 0, 0]
        assert (
            assert_outputs_consistent(
                camera_info, project_points(MARKERS + residual, p), size, shift=residual
            ).static_transform
            is None
        )


def test_real_calibration_files_give_consistent_outputs(shared_data):
    files = sorted((shared_data / "camera_info").glob("*.yaml"))
    assert len(files) == 5
    for path in files:
        calibration = read_calibration(path)
        k, r, p = (
            np.reshape(calibration.k, (3, 3)),
            np.reshape(calibration.r, (3, 3)),
            np.reshape(calibration.p, (3, 4)),
        )
        markers = (MARKERS + np.array([p[0, 3] / p[0, 0], 0, 0])) @ r if p[0, 3] else MARKERS
        pixels = project_points(markers, k, calibration.d, calibration.distortion_model == "equidistant")
        assert_outputs_consistent(
            make_camera_info(), pixels, (calibration.width, calibration.height), camera_info_file=str(path)
        )
