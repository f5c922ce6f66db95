"""The files of camera-LiDAR calibrators give the camera and the LiDAR pose that their producers use."""

import json

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from depth_completion_ros.calibration.camera_model import resolve_camera_model
from depth_completion_ros.calibration.formats import read_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.rigid import from_pose
from depth_completion_ros.settings import Settings

INTRINSICS = (610.0, 605.0, 402.0, 297.0)
K = [[610.0, 0, 402], [0, 605, 297], [0, 0, 1]]
D = (-0.21, 0.07, 0.003, -0.002)
CAMERA_FROM_LIDAR = np.eye(4)
CAMERA_FROM_LIDAR[:3] = np.c_[Rotation.from_rotvec([1.1, -1.3, 1.2]).as_matrix(), [0.15, -0.4, -0.25]]
LIDAR_FROM_CAMERA = np.linalg.inv(CAMERA_FROM_LIDAR)
CAMERA_POSE = [*LIDAR_FROM_CAMERA[:3, 3], *Rotation.from_matrix(LIDAR_FROM_CAMERA[:3, :3]).as_quat()]


def name_values(names, values):
    return dict(zip(names.split(), values, strict=True))


def build_direct_visual(model="plumb_bob", result_key="T_lidar_camera", pose=CAMERA_POSE):
    camera = {"camera_model": model, "intrinsics": INTRINSICS, "distortion_coeffs": D}
    return {"camera": camera, "meta": {}, "results": {"init_T_lidar_camera": [0] * 6 + [1], result_key: pose}}


def build_fast_livo(model="Pinhole", distortion_names="cam_d0 cam_d1 cam_d2 cam_d3"):
    camera = {"cam_model": model, "cam_width": 800, "cam_height": 600, "scale": 0.25}
    return camera | name_values("cam_fx cam_fy cam_cx cam_cy", INTRINSICS) | name_values(distortion_names, D)


def build_camodocal(model, projection, **sections):
    size = {"image_width": 800, "image_height": 600}
    return {"model_type": model, **size, "projection_parameters": projection, **sections}


def build_opencalib(source, target, **parameters):
    return {
        f"{source}-calibration": {"sensor_name": source, "target_sensor_name": target, "param": parameters}
    }


FAST_LIVO_POSE = {"Rcl": CAMERA_FROM_LIDAR[:3, :3].ravel().tolist(), "Pcl": CAMERA_FROM_LIDAR[:3, 3].tolist()}
OPENCALIB_CAMERA = build_opencalib(
    "front", "front", img_dist_w=800, img_dist_h=600, cam_K={"data": K}, cam_dist={"data": [D]}
)
OPENCALIB_POSE = {"sensor_calib": {"rows": 4, "cols": 4, "data": CAMERA_FROM_LIDAR.tolist()}}
OPENCALIB_RESULT = (
    "Extrinsic:\nR:\n1 0 0\n0 1 0\n0 0 1\nt: 0 0 0\n************* json format *************\n"
    f"Extrinsic:\n{str(CAMERA_FROM_LIDAR.tolist())[1:-1]}\n\nIntrinsic:\n{str(K)[1:-1]}\n\n"
    f"Distortion:\n{list(D)}"
)
# The content, whether the lens is a fisheye, and whether there is a LiDAR pose.
FILES = {
    "direct_visual": (build_direct_visual(), False, True),
    "direct_visual_fisheye": (build_direct_visual("fisheye"), True, True),
    "fast_livo": (build_fast_livo(), False, False),
    "fast_livo_fisheye": (build_fast_livo("EquidistantCamera", "k1 k2 k3 k4"), True, False),
    "fast_livo_ros2": ({"/**": {"ros__parameters": build_fast_livo()}}, False, False),
    "fast_livo_config": (build_fast_livo() | {"extrin_calib": FAST_LIVO_POSE}, False, True),
    "fast_calib": (yaml.safe_dump(build_fast_livo() | FAST_LIVO_POSE), False, True),
    "opencalib_intrinsic": (OPENCALIB_CAMERA, False, False),
    "opencalib_extrinsic": (build_opencalib("roof_lidar", "front", **OPENCALIB_POSE), False, True),
    "opencalib_result": (OPENCALIB_RESULT, False, True),
    "camodocal": (
        build_camodocal(
            "PINHOLE",
            name_values("fx fy cx cy", INTRINSICS),
            distortion_parameters=name_values("k1 k2 p1 p2", D),
        ),
        False,
        False,
    ),
    "camodocal_fisheye": (
        build_camodocal("KANNALA_BRANDT", name_values("k2 k3 k4 k5 mu mv u0 v0", D + INTRINSICS)),
        True,
        False,
    ),
}


def read_content(directory, content):
    (directory / "front-intrinsic.json").write_text(json.dumps(OPENCALIB_CAMERA))
    (directory / "file").write_text(content if isinstance(content, str) else json.dumps(content))
    return read_calibration(directory / "file")


@pytest.mark.parametrize("name", FILES)
def test_read_calibration_returns_lens_and_lidar_pose(tmp_path, name):
    content, is_fisheye, has_pose = FILES[name]
    calibration = read_content(tmp_path, content)
    lens = resolve_camera_model(calibration, 800, 600, Settings()).camera.lens
    assert (lens.intrinsics, lens.distortion[:4], lens.fisheye) == (INTRINSICS, D, is_fisheye)
    assert not any(lens.distortion[4:]) and bool(calibration.lidar_pose) == has_pose
    if has_pose:
        assert np.allclose(from_pose(calibration.lidar_pose), CAMERA_FROM_LIDAR)


def test_long_tangential_coefficient_is_not_read_as_kitti_projection(tmp_path):
    distortion = name_values("k1 k2 p1 p2", (0.1, 0.2, 1 / 3000, -1 / 7000))
    projection = name_values("fx fy cx cy", INTRINSICS)
    content = yaml.safe_dump(build_camodocal("PINHOLE", projection, distortion_parameters=distortion))
    assert read_content(tmp_path, content).d[:4] == tuple(distortion.values())


def test_camodocal_rational_coefficients_are_in_opencv_order(tmp_path):
    distortion = name_values("k1 k2 k3 k4 k5 k6 p1 p2", (1, 2, 5, 6, 7, 8, 3, 4))
    projection = name_values("fx fy cx cy", INTRINSICS)
    content = build_camodocal("PINHOLE_FULL", projection, distortion_parameters=distortion)
    assert read_content(tmp_path, content).d == tuple(range(1, 9))


def test_sustech_points_pose_includes_rectification_and_baseline(tmp_path):
    rectification, projection = from_pose([0, 0, 0, 0, 0.6, 0, 0.8]), np.c_[K, [-150, 2, 0.01]]
    matrices = {"intrinsic": projection, "rect": rectification, "extrinsic": CAMERA_FROM_LIDAR}
    calibration = read_content(tmp_path, {key: matrix.ravel().tolist() for key, matrix in matrices.items()})
    actual = calibration.get_matrices()[0] @ from_pose(calibration.lidar_pose)[:3]
    assert np.allclose(actual, projection @ rectification @ CAMERA_FROM_LIDAR)
    assert resolve_camera_model(calibration, 800, 600, Settings()).camera.lens is None


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (build_camodocal("MEI", {"gamma1": 900}), r"unified \(MEI\) fisheye model, which is not supported"),
        (build_direct_visual("omnidir"), r"unified \(MEI\)"),
        ({"cam0": {"camera_model": "omni"}}, r"unified \(MEI\)"),
        (build_direct_visual("equirectangular"), "camera_model is 'equirectangular'"),
        (build_direct_visual(result_key="init_T_lidar_camera_auto"), "no results.T_lidar_camera"),
        (build_direct_visual(pose=[0, 0, 0, 1, 0.2, 0.1, 0.3]), "no unit quaternion"),
        (build_fast_livo("ATAN"), "cam_model is 'ATAN'"),
        (build_fast_livo(distortion_names="cam_d0 cam_d1 cam_d2 d3"), "no cam_d3"),
        (build_fast_livo() | {"Rcl": FAST_LIVO_POSE["Rcl"]}, "no Pcl"),
        (FAST_LIVO_POSE, "no intrinsics"),
        (build_opencalib("roof_lidar", "rear", **OPENCALIB_POSE), "rear-intrinsic.json"),
        (build_opencalib("front_camera", "roof_lidar", **OPENCALIB_POSE), "from 'front_camera' to"),
    ],
)
def test_read_calibration_names_unsupported_or_missing_entry(tmp_path, content, expected):
    with pytest.raises(InputError, match=expected):
        read_content(tmp_path, content)
