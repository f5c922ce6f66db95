"""`calibrate`, and `doctor` on wrong extrinsics: output files and exit codes for a bag."""

import ast
import json

import cv2
import numpy as np
import pytest
import yaml
from edge_rig import (
    CAMERA,
    CAMERA_FROM_LIDAR,
    FORWARD_TWIST,
    PERIOD_S,
    build_frame_messages,
    compute_rotation_error_deg,
    render_image,
    rotate_extrinsics,
    to_stamp_ns,
)

from depth_completion_ros.calibration.alignment.result import format_pose, to_rounded_pose
from depth_completion_ros.cli.calibrate.output import find_link_to_replace
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.transforms import TransformBuffer
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.writer import BagWriter
from depth_completion_ros.settings import Settings

GUESS = rotate_extrinsics(pitch=3, yaw=-3, roll=2.6)
GUESS[:3, 3] = CAMERA_FROM_LIDAR[:3, 3] + [0.12, -0.1, 0.125]


def write_bag(path, twists=(FORWARD_TWIST,), frame_count=12, **options):
    """Write `frame_count` frames for each of `twists`, with a gap of 1 s between the segments."""
    with BagWriter(path) as bag:
        for segment, twist in enumerate(twists):
            for index in range(frame_count):
                start_s = segment * (frame_count * PERIOD_S + 1)
                motion, image, cloud = build_frame_messages(index, twist, start_s=start_s, **options)
                info = builders.build_camera_info(0, "camera_optical", **CAMERA.to_camera_info_fields())
                messages = {
                    "/twist": motion,
                    "/camera/camera_info": info,
                    "/camera/image_raw": image,
                    "/points": cloud,
                }
                for topic, message in messages.items():
                    bag.write(topic, to_stamp_ns(start_s + index * PERIOD_S), message)
    return path


def test_calibrate_recovers_rotation_translation_and_clock_from_rough_guess(cli, tmp_path):
    bag = write_bag(tmp_path / "bag", (FORWARD_TWIST, (1, 0, 0, 0, 0, 0.25)), stamp_delay_s=0.05)
    out = tmp_path / "out"
    report = json.loads(cli("calibrate", bag, "--extrinsics", format_pose(GUESS), "--out", out, "--json").out)
    settings = Settings(**yaml.safe_load((out / "parameters.yaml").read_text())["/**"]["ros__parameters"])
    estimated = rigid.from_pose(settings.extrinsics)
    assert compute_rotation_error_deg(estimated) < 0.2
    assert np.linalg.norm(estimated[:3, 3] - CAMERA_FROM_LIDAR[:3, 3]) < 0.05
    assert settings.clock_offset == pytest.approx(-0.05, abs=0.01)
    assert all(report["quantities"][name]["known"] for name in ("pitch", "yaw", "x", "clock"))

    argument_list = ast.parse((out / "static_transform.launch.py").read_text()).body[3].value
    arguments = ast.literal_eval(argument_list)[1::2]
    assert arguments[7:] == ["lidar", "camera_optical"]
    assert np.allclose(rigid.from_pose(arguments[:7]) @ estimated, np.eye(4), atol=1e-3)
    before, after = (cv2.imread(str(out / name)) for name in ("before.png", "after.png"))
    assert before.shape == after.shape == (CAMERA.height, CAMERA.width, 3)
    assert (before != after).any()
    assert "--overwrite" in cli("calibrate", bag, "--out", out, code=1).error


def test_calibrate_reports_clock_and_z_unobservable_at_constant_speed(cli, tmp_path):
    bag = write_bag(tmp_path / "bag", stamp_delay_s=0.05)
    options = "--extrinsics", format_pose(GUESS), "--out", tmp_path / "out"
    lines = {line.split()[0]: line for line in cli("calibrate", bag, *options).out.splitlines()}
    assert "not observable; unchanged" in lines["clock"]
    assert "not observable" in lines["z"]
    assert lines["clock_offset:"] == "clock_offset: 0.0"
    assert compute_rotation_error_deg(rigid.from_pose(lines["extrinsics:"].split()[1:])) < 0.2


@pytest.mark.parametrize(
    ("frame_count", "expected_message"), [(8, "calibration failed"), (3, "6 are needed")]
)
def test_calibrate_writes_no_files_for_unusable_recording(cli, tmp_path, frame_count, expected_message):
    bag = write_bag(tmp_path / "bag", frame_count=frame_count, image=lambda *args: render_image(*args) * 0)
    assert (
        expected_message
        in cli("calibrate", bag, "--extrinsics", format_pose(GUESS), "--out", tmp_path / "out", code=1).error
    )
    assert not (tmp_path / "out").exists()


def test_calibrate_writes_no_files_if_no_value_is_observable(cli, tmp_path):
    # Without a motion source, a clock offset could explain any part of the pose of this turning rig.
    bag = write_bag(tmp_path / "bag", ((3, 0, 0, 0.1, 0.05, 0.2),), frame_count=6)
    options = "--extrinsics", format_pose(GUESS), "--no-deskew", "--out", tmp_path / "out"
    assert "determines no angle" in cli("calibrate", bag, *options, code=1).error
    assert not (tmp_path / "out").exists()


def test_calibrate_margins_cover_true_error_for_large_clock_offset(cli, tmp_path):
    bag = write_bag(tmp_path / "bag", stamp_delay_s=0.37)
    options = "--extrinsics", format_pose(GUESS), "--out", tmp_path / "out", "--json"
    quantities = json.loads(cli("calibrate", bag, *options).out)["quantities"]
    rotation_deg = np.degrees(rigid.log(CAMERA_FROM_LIDAR @ rigid.invert(GUESS))[3:])
    expected = [*rotation_deg, *100 * (CAMERA_FROM_LIDAR - GUESS)[:3, 3], -370]
    for quantity, true_change in zip(quantities.values(), expected, strict=True):
        assert abs(quantity["change"] - true_change) < (quantity["margin"] or np.inf)
    assert quantities["clock"]["change"] == pytest.approx(-370, abs=50)


def test_doctor_rejects_wrong_extrinsics_and_accepts_calibrated_ones(cli, tmp_path):
    bag, wrong_pose = write_bag(tmp_path / "bag"), format_pose(rotate_extrinsics(roll=180))
    doctor = "doctor", bag, "--overlay", tmp_path / "overlay.png", "--overwrite", "--extrinsics"
    assert "upside down" in cli(*doctor, wrong_pose, code=1).out
    report = json.loads(
        cli("calibrate", bag, "--extrinsics", wrong_pose, "--out", tmp_path / "out", "--json").out
    )
    assert "/points aligned" in cli(*doctor, " ".join(map(str, report["extrinsics"]))).out


@pytest.mark.parametrize(
    ("links", "expected_link"),
    [
        ([], ("lidar", "camera")),
        ([("base", "lidar"), ("base", "body"), ("body", "camera")], ("body", "camera")),
        ([("lidar", "camera")], ("lidar", "camera")),
        ([("camera", "plate"), ("plate", "lidar")], ("plate", "lidar")),
        ([("base", "lidar"), ("body", "camera")], ("lidar", "body")),
    ],
)
def test_replaced_link_keeps_tf_a_tree(links, expected_link):
    transforms = TransformBuffer()
    for parent, child in links:
        transforms.add_transform(parent, child, 0, to_rounded_pose(GUESS), True)
    parent, child, transform = find_link_to_replace(transforms, "camera", "lidar", CAMERA_FROM_LIDAR, 0)
    transforms.add_transform(parent, child, 0, to_rounded_pose(transform), True)
    assert (parent, child) == expected_link
    assert np.allclose(transforms.lookup_transform("camera", "lidar", 0), CAMERA_FROM_LIDAR, atol=1e-3)
