"""All calibration formats yield the same camera, and missing entries are errors instead of zeros."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.camera_model import resolve_camera_model
from depth_completion_ros.calibration.formats import read_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.rigid import from_pose
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.settings import Settings

K = np.array([[500.0, 0, 320], [0, 510, 240], [0, 0, 1]])
D = np.array([[-0.25, 0.1, 0.001, 0.002, 0.0]])
CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3], [0, 0, 0, 1]])
KITTI = (
    "P2: 500 0 320 50 0 510 240 0 0 0 1 0\nP3: 500 0 320 -200 0 510 240 0 0 0 1 0\n"
    "R0_rect: 1 0 0 0 1 0 0 0 1\nTr_velo_to_cam: 0 -1 0 0 0 0 -1 -0.2 1 0 0 -0.3\nTr_imu_to_velo:\n"
)


def write_opencv_file(path, **entries):
    file = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for name, value in entries.items():
        file.write(name, value)
    file.release()
    return path


def write_file(directory, content):
    (directory / "file").write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    return directory / "file"


def make_kalibr_camera(topic="/cam0/image_raw", **overrides):
    lens = {"distortion_model": "radtan", "distortion_coeffs": D[0, :4].tolist()}
    camera = {"camera_model": "pinhole", "intrinsics": [500, 510, 320, 240], "resolution": [640, 480]}
    return {**camera, **lens, "rostopic": topic, "T_cam_imu": CAMERA_FROM_LIDAR.tolist(), **overrides}


def assert_expected_lens(calibration):
    lens = resolve_camera_model(calibration, 640, 480, Settings()).camera.lens
    assert lens.intrinsics == (500, 510, 320, 240) and lens.distortion[:5] == tuple(D[0]) and not lens.fisheye


@pytest.mark.parametrize("suffix", ["yaml", "xml", "json"])
@pytest.mark.parametrize("names", ["cameraMatrix distCoeffs", "K D", "mtx dist", "camera_matrix dist_coefs"])
def test_opencv_file_is_read_with_common_key_names(tmp_path, suffix, names):
    entries = dict(zip(names.split(), (K, D), strict=True), image_width=640, imageHeight=480)
    assert_expected_lens(read_calibration(write_opencv_file(tmp_path / f"camera.{suffix}", **entries)))


def test_autoware_extrinsics_are_inverted_to_lidar_pose(tmp_path):
    entries = {"CameraMat": K, "DistCoeff": D, "ImageSize": np.array([640, 480])}
    path = write_opencv_file(
        tmp_path / "a.yaml", CameraExtrinsicMat=np.linalg.inv(CAMERA_FROM_LIDAR), **entries
    )
    assert_expected_lens(read_calibration(path))
    assert np.allclose(from_pose(read_calibration(path).lidar_pose), CAMERA_FROM_LIDAR)
    assert not read_calibration(write_opencv_file(path, CameraExtrinsicMat=np.eye(4), **entries)).lidar_pose


def test_kalibr_camera_is_selected_by_topic_and_has_no_lidar_pose(tmp_path):
    other = make_kalibr_camera("/cam1/image", intrinsics=[9, 9, 9, 9], distortion_model="equidistant")
    path = write_file(tmp_path, {"cam0": other, "cam1": make_kalibr_camera("/cam1/image_raw")})
    for calibration in (
        read_calibration(path, "/cam1/image_raw/compressed"),
        read_calibration(f"{path}#cam1"),
    ):
        assert_expected_lens(calibration)
        assert not calibration.lidar_pose
    with pytest.raises(InputError, match="name one of cam0, cam1"):
        read_calibration(path, "/front/image")


@pytest.mark.parametrize(
    "reformat", [str, str.lower, str.upper, lambda text: text.replace(" ", ", ").replace(":,", " =")]
)
def test_kitti_file_is_read_with_any_case_and_separators(tmp_path, reformat):
    path = write_file(tmp_path, reformat(KITTI))
    left = read_calibration(path, "/camera/image")
    assert np.allclose(left.k, K.ravel()) and np.allclose(from_pose(left.lidar_pose), CAMERA_FROM_LIDAR)
    assert read_calibration(f"{path}#3") == read_calibration(path, "/kitti/camera_color_right/image_raw")
    assert read_calibration(f"{path}#3").lidar_pose[0] == pytest.approx(-0.4)


def test_extrinsics_setting_overrides_lidar_pose_of_file(tmp_path):
    file, extrinsics = str(write_file(tmp_path, KITTI)), (1, 2, 3, 0, 0, 0, 1)
    (camera_pipeline,) = Pipeline(Settings(camera_info_file=file)).camera_pipelines.values()
    assert np.allclose(from_pose(camera_pipeline.settings.extrinsics), CAMERA_FROM_LIDAR)
    (camera_pipeline,) = Pipeline(
        Settings(camera_info_file=file, extrinsics=extrinsics)
    ).camera_pipelines.values()
    assert camera_pipeline.settings.extrinsics == extrinsics
    with pytest.raises(InputError, match="pose of one LiDAR, and there are 2"):
        Pipeline(Settings(camera_info_file=file), cloud_topics=("a", "b"))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ({"K": K.tolist()}, "does not give the lens's distortion"),
        ({"K": K.tolist(), "lens_numbers": D.tolist()}, "does not give the lens's distortion"),
        ({"K": K.tolist(), "D": []}, "D is empty"),
        ({"K": K.tolist(), "D": [0.1, float("nan"), 0, 0, 0]}, "D has a value that is not a number"),
        ({"K": K.tolist(), "D": D.tolist(), "dist": [0] * 5}, "different distortions"),
        ({"K": None, "P": [1] * 12}, "K is empty"),
        ({"K": K.tolist(), "D": D.tolist(), "image_width": 640}, "no image_height"),
        ({"CameraMat": K.tolist(), "ImageSize": [640, 480]}, "no DistCoeff"),
        ({"cam0": make_kalibr_camera(distortion_coeffs=None)}, "distortion_coeffs is empty"),
        ({"cam0": make_kalibr_camera(camera_model="omni")}, "pinhole-equi"),
        (KITTI.replace("R0_rect: 1 0 0 0 1 0 0 0 1", "R0_rect:" + " 0" * 9), "R0_rect is not a rotation"),
    ],
)
def test_missing_or_invalid_entry_is_reported(tmp_path, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_camera_model(read_calibration(write_file(tmp_path, content)), 640, 480, Settings())


def test_extrinsics_setting_accepts_only_rigid_matrices():
    for extrinsics in (str(CAMERA_FROM_LIDAR), CAMERA_FROM_LIDAR[:3].ravel().tolist()):
        assert np.allclose(from_pose(Settings(extrinsics=extrinsics).extrinsics), CAMERA_FROM_LIDAR)
    assert len(Settings(extrinsics=str([CAMERA_FROM_LIDAR.tolist()] * 3)).extrinsics) == 21
    for invalid, expected_message in (
        (CAMERA_FROM_LIDAR.T, "last row"),
        (np.diag([1, 1, -1, 1]), "no rotation"),
    ):
        with pytest.raises(InputError, match=expected_message):
            Settings(extrinsics=str(invalid))


def test_rectified_roi_is_bounded_by_undistorted_corners():
    # Without a P of its own, barrel distortion moves the corners of this ROI outwards by 2.6%.
    calibration = CameraCalibration(640, 480, tuple(K.ravel()), (-0.25, 0, 0, 0, 0), roi=(200, 140, 240, 200))
    calibration = replace(calibration, rectify_roi=True)
    for size, center in (((246, 204), (123, 102)), ((240, 200), (120, 100))):
        camera = resolve_camera_model(calibration, *size, Settings(), "/image_rect").camera
        assert (camera.cx, camera.cy) == center
