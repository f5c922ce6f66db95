"""Unknown camera models are rejected whatever their coefficients, and NaN in K or P marks it as unset."""

import cv2
import numpy as np
import pytest
import yaml
from sensor_rig import K as RIG_K
from sensor_rig import get_blocking_faults, make_camera_info, make_pipeline, process_pair

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.camera_model import resolve_camera_model
from depth_completion_ros.calibration.formats import read_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.settings import Settings

K = [410.0, 0, 300, 0, 420, 250, 0, 0, 1]
P = [390.0, 0, 310, 0, 0, 395, 245, 0, 0, 0, 1, 0]
OPENCV = {"image_width": 640, "image_height": 480, "K": K, "D": [0] * 4}
AUTOWARE = {"ImageSize": [640, 480], "CameraMat": K, "DistCoeff": [0] * 5}
KALIBR = {"camera_model": "pinhole", "intrinsics": [410, 420, 300, 250], "resolution": [640, 480]}


def resolve_camera(model, d=(0.0,) * 5, topic="/image_raw", **settings):
    calibration = CameraCalibration(640, 480, tuple(K), d, p=tuple(P), distortion_model=model)
    return resolve_camera_model(calibration, 640, 480, Settings(**settings), topic).camera


def read_camera(directory, entries):
    (directory / "camera.yaml").write_text(yaml.safe_dump(entries))
    return resolve_camera_model(read_calibration(directory / "camera.yaml"), 640, 480, Settings()).camera


@pytest.mark.parametrize("topic", ["/image_raw", "/image_rect"])
@pytest.mark.parametrize("d", [(), (0.0,) * 5])
@pytest.mark.parametrize("model", ["cylindrical", "double_sphere", "ftheta", "vendor model 7"])
def test_unknown_model_without_distortion_is_rejected(model, d, topic):
    with pytest.raises(InputError, match=f"'{model}' with {len(d)} coefficients is not known"):
        resolve_camera(model, d, topic)
    assert resolve_camera(model, d, topic, distortion_model="plumb_bob").lens is None


@pytest.mark.parametrize("model", ["", "none", "pinhole", "plumb_bob", "Inverse Brown Conrady", "fov"])
def test_pinhole_model_without_distortion_is_accepted(model):
    assert resolve_camera(model).intrinsics == (410, 420, 300, 250)


def test_fisheye_without_coefficients_is_not_read_as_pinhole():
    with pytest.raises(InputError, match="'equidistant' with 0 coefficients"):
        resolve_camera("equidistant", ())
    assert resolve_camera("equidistant", (), distortion_model="equidistant").lens.fisheye


def test_rectified_images_of_unknown_lens_use_p_unless_panoramic():
    assert resolve_camera("double_sphere", (-0.2, 0.6), "/image_rect").fx == 390
    assert resolve_camera("double_sphere", image_kind="rectified").fx == 390
    with pytest.raises(InputError, match="cylindrical"):
        resolve_camera("cylindrical", (0.1,), image_kind="rectified")


@pytest.mark.parametrize(
    ("entries", "expected_name"),
    [
        ({**OPENCV, "distortion_model": "cylindrical"}, "cylindrical"),
        ({**OPENCV, "distortion_model": "plumb_bob", "camera_model": "eucm"}, "eucm"),
        ({**OPENCV, "distortion_model": "plumb_bob", "camera_model": "fisheye"}, "fisheye"),
        ({**OPENCV, "projectionType": "vendor7"}, "vendor7"),
        ({**OPENCV, "model": "Panorama"}, "Panorama"),
        ({**OPENCV, "xi": 1.3}, "omnidirectional"),
        ({**AUTOWARE, "DistModel": "spherical"}, "spherical"),
        ({"cam0": {**KALIBR, "distortion_model": "lut", "distortion_coeffs": [0] * 4}}, "lut"),
    ],
)
def test_unknown_model_in_file_is_rejected(tmp_path, entries, expected_name):
    with pytest.raises(InputError, match=f"{expected_name}.* is not known"):
        read_camera(tmp_path, entries)


def test_known_model_in_file_is_read_from_any_model_key(tmp_path):
    assert read_camera(tmp_path, {**OPENCV, "camera_model": "fisheye"}).lens.fisheye
    entries = {**OPENCV, "camera_model": "Pinhole", "model": "Blackfly S", "D": [0.1, 0, 0, 0, 0]}
    assert read_camera(tmp_path, entries).lens.distortion[0] == 0.1


@pytest.mark.parametrize("suffix", ["yaml", "xml", "json"])
@pytest.mark.parametrize(("invalid_name", "expected_fx"), [("K", 390), ("P", 410)])
def test_matrix_with_nan_in_file_is_replaced_by_the_other(tmp_path, suffix, invalid_name, expected_fx):
    matrices = {"K": np.reshape(K, (3, 3)), "P": np.reshape(P, (3, 4)), "D": np.zeros((1, 5))}
    matrices[invalid_name][0, 2] = np.nan
    file = cv2.FileStorage(str(tmp_path / f"camera.{suffix}"), cv2.FILE_STORAGE_WRITE)
    for name, matrix in matrices.items():
        file.write(name, matrix)
    file.release()
    calibration = read_calibration(tmp_path / f"camera.{suffix}")
    assert resolve_camera_model(calibration, 640, 480, Settings()).camera.fx == expected_fx


@pytest.mark.parametrize("image_topic", ["image_raw", "image_rect"])
@pytest.mark.parametrize(
    "matrices", [{"k": RIG_K * np.nan, "p": np.c_[RIG_K, np.zeros(3)]}, {"p": np.full((3, 4), np.nan)}]
)
def test_matrix_with_nan_in_camera_info_is_replaced_by_the_other(matrices, image_topic):
    pipeline = make_pipeline(image_topic=image_topic)
    pipeline.add_camera_info(make_camera_info(**matrices))
    (frame,) = process_pair(pipeline)
    assert frame.decode().camera.intrinsics == (50, 50, 31.5, 23.5) and not get_blocking_faults(pipeline)
