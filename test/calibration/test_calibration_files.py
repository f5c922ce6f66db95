import numpy as np
import pytest

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.formats import read_calibration
from depth_completion_ros.calibration.kitti_files import read_kitti_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.yaml_files import parse_yaml, read_yaml

CANONICAL_YAML = """image_width: 640
image_height: 480
camera_matrix:
  rows: 3
  cols: 3
  data: [500.0, 0.0, 320.0, 0.0, 510.0, 240.0, 0.0, 0.0, 1.0]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.25, 0.1, 0.001, 0.0, 0.0]
"""
EXPECTED = CameraCalibration(
    640, 480, (500, 0, 320, 0, 510, 240, 0, 0, 1), (-0.25, 0.1, 0.001, 0, 0), distortion_model="plumb_bob"
)
YAML_VARIANTS = {
    "clean": CANONICAL_YAML,
    "CRLF": CANONICAL_YAML.replace("\n", "\r\n"),
    "BOM": "\ufeff" + CANONICAL_YAML,
    "short numbers": CANONICAL_YAML.replace("0.001", "1e-3")
    .replace("-0.25", "-.25")
    .replace("500.0", "5.E2"),
    "OpenCV": "%YAML:1.0\n---\n" + CANONICAL_YAML.replace(":\n  rows", ": !!opencv-matrix\n  dt: d\n  rows"),
    "old OpenCV on Windows": ("\ufeff%YAML:1.0\n" + CANONICAL_YAML).replace("\n", "\r\n"),
    "a comment above the header": "# front camera\n%YAML:1.0\n---\n" + CANONICAL_YAML,
    "topic echo": "height: 480\nwidth: 640\ndistortion_model: plumb_bob\nd: [-0.25, 0.1, 0.001, 0, 0]\n"
    "k:\n- 500\n- 0\n- 320\n- 0\n- 510\n- 240\n- 0\n- 0\n- 1\nroi: {x_offset: 0, width: 0}\n---\n",
}


def write_file(directory, text, name="camera.yaml"):
    (directory / name).write_bytes(text.encode())
    return directory / name


@pytest.mark.parametrize("variant", YAML_VARIANTS)
def test_read_calibration_accepts_yaml_variants(tmp_path, variant):
    assert read_calibration(write_file(tmp_path, YAML_VARIANTS[variant])) == EXPECTED


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is not a calibration"),
        ("a: [1", "not valid YAML at line"),
        ("name: front", "no camera_matrix"),
        (CANONICAL_YAML + "image_width: 1280", "line 12: the key 'image_width' is given twice"),
        (CANONICAL_YAML + "---\n" + CANONICAL_YAML, "2 YAML documents"),
        (CANONICAL_YAML.replace("500.0", "500,5"), "10 numbers; give 9"),
        (CANONICAL_YAML.replace("-0.25", "-0,25"), "6 numbers, but its rows and cols make 5"),
        (CANONICAL_YAML.replace("500.0", "fx"), "not a number"),
        (CANONICAL_YAML.replace("640", "-640"), "whole number"),
        (CANONICAL_YAML.replace("distortion_coefficients", "lens"), "no distortion_coefficients"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=range(12),
)
def test_read_calibration_reports_cause_for_invalid_yaml(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_calibration(write_file(tmp_path, text))


def test_parse_yaml_reads_exponent_notation_as_float():
    assert parse_yaml("{rate: 1e-3, big: 2E5, name: e5, count: 7, id: 1e3x}") == {
        "rate": 0.001,
        "big": 2e5,
        "name": "e5",
        "count": 7,
        "id": "1e3x",
    }


def test_read_yaml_reports_path_of_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.yaml"):
        read_yaml(tmp_path / "absent.yaml")


P = "700 0 600 45 0 700 180 0.2 0 0 1 0.003"
R_RECT = "0.99995 0.01 0 -0.01 0.99995 0 0 0 1"
OBJECT_FORMAT = f"P2: {P}\nR0_rect: {R_RECT}\nTr_velo_to_cam: 0 -1 0 0.01 0 0 -1 -0.07 1 0 0 -0.27\n"


@pytest.mark.parametrize(
    "reformat", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").replace(" ", "\t")]
)
def test_kitti_raw_and_object_formats_project_like_devkit(tmp_path, reformat):
    cameras = f"calib_time: 09-Jan-2012 13:57:47\nR_rect_00: {R_RECT}\nS_rect_02: 1.2e3 370\nP_rect_02: {P}\n"
    write_file(tmp_path, reformat(cameras), "calib_cam_to_cam.txt")
    write_file(tmp_path, reformat("R: 0 -1 0 0 0 -1 1 0 0\nT: 1e-2 -0.07 -0.27\n"), "calib_velo_to_cam.txt")
    in_camera0 = np.array([-2 + 0.01, -1 - 0.07, 10 - 0.27])
    rectified = np.array(R_RECT.split(), float).reshape(3, 3) @ in_camera0
    expected = np.array(P.split(), float).reshape(3, 4) @ [*rectified, 1]
    for path in (
        tmp_path,
        tmp_path / "calib_velo_to_cam.txt",
        write_file(tmp_path, reformat(OBJECT_FORMAT), "000001.txt"),
    ):
        calibration = read_kitti_calibration(path)
        point = calibration.camera_from_lidar[:3] @ [10, 2, 1, 1]
        np.testing.assert_allclose(calibration.create_camera(1200, 370).matrix @ point, expected)
    with pytest.raises(InputError, match="1216x352, but the calibration is for 1200x370"):
        read_kitti_calibration(tmp_path).create_camera(1216, 352)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (OBJECT_FORMAT.replace("R0_rect", "R1"), "no R0_rect line"),
        (OBJECT_FORMAT.replace("0.2", "0,2"), "P2 must be 12 numbers"),
        (OBJECT_FORMAT.replace("0.2", "nan"), "P2 must be 12 numbers"),
        (OBJECT_FORMAT + "P2: 1", "P2 twice"),
        (OBJECT_FORMAT.replace("-1", "0"), "is not a rotation"),
    ],
)
def test_read_kitti_calibration_reports_cause_for_corrupt_file(tmp_path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_kitti_calibration(write_file(tmp_path, text, "000001.txt"))
