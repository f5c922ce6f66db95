"""`doctor` reports each fault of a bag with its fix, and `run` rejects the bag with the same cause."""

import json

import numpy as np
import pytest
import torch

from depth_completion_ros.geometry.rigid import from_pose
from depth_completion_ros.io.image_files import read_rgb
from depth_completion_ros.messages import builders


def shift_clock(index, messages):
    messages["/points"].header.stamp.sec -= 37


def set_zero_stamp(index, messages):
    messages["/points"].header.stamp.sec = messages["/points"].header.stamp.nanosec = 0


def clear_calibration(index, messages):
    messages["/camera/camera_info"].k[:] = messages["/camera/camera_info"].p[:] = 0


def resize_calibration(index, messages):
    messages["/camera/camera_info"].width, messages["/camera/camera_info"].height = 1920, 1080


def make_rotation_edit(*quaternion):
    link = ("lidar", "camera", from_pose([0, 0, 0, *quaternion]))
    return lambda index, messages: messages.update({"/tf_static": builders.build_transforms(1, [link])})


def move_points_behind_camera(index, messages):
    rows = messages["/points"].data.view(np.float32).reshape(-1, 4)
    rows[:, 0] = -np.abs(rows[:, 0])


FAULT_CASES = {
    "clock_offset": (shift_clock, "37"),
    "zero_stamp": (set_zero_stamp, "zero stamps"),
    "missing_tf": (lambda index, messages: messages.pop("/tf_static"), "extrinsics"),
    "body_frame": (make_rotation_edit(0, 0, 0, 1), "optical"),
    "uncalibrated": (clear_calibration, "camera_calibration"),
    "calibration_size": (resize_calibration, "1920x1080"),
    "no_points_in_view": (move_points_behind_camera, "view"),
    "topics": (lambda index, messages: messages.pop("/points"), "no LiDAR topic"),
}


@pytest.mark.parametrize("code", FAULT_CASES)
def test_doctor_and_run_report_fault_with_fix(cli, street_bag, tmp_path, code):
    edit, expected_text = FAULT_CASES[code]
    bag = street_bag(edit)
    report = json.loads(cli("doctor", bag, "--overlay", tmp_path / "o.png", "--json", code=1).out)
    (fault,) = (fault for fault in report["faults"] if fault["blocking"])
    assert fault["code"] == code and fault["fix"] and not report["healthy"]
    assert expected_text in f"{fault['cause']} {fault['fix']}"

    error = cli("run", bag, "--out", tmp_path / "out", "--model", "classical", code=1).error
    assert error.startswith("error: ") and expected_text in error
    assert not (tmp_path / "out").exists()


def test_doctor_on_valid_bag_writes_numbered_overlay(cli, street, street_bag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bag = street_bag()
    output = cli("doctor", bag).out  # four frames are too few for the alignment check
    assert "cannot tell whether the camera and the LiDAR agree" in output and "can be made" not in output
    changed_mask = (read_rgb("overlay.png") != street.frames[3].image).any(axis=2)
    assert 0.02 < changed_mask.mean() < 0.6
    report = json.loads(cli("doctor", bag, "--seconds", 0.15, "--json").out)
    assert (report["frames"], report["faults"], report["overlay"]) == (2, [], "overlay_2.png")
    assert "exists already" in cli("doctor", bag, "--overlay", "overlay.png", code=1).error


def test_doctor_without_motion_source_warns(cli, street_bag, tmp_path):
    bag = street_bag(lambda index, messages: messages.pop("/twist"))
    assert "no motion source" in cli("doctor", bag, "--overlay", tmp_path / "o.png").out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_doctor_without_gpu_reports_no_gpu(cli, street_bag, tmp_path):
    result = cli(
        "doctor", street_bag(), "--overlay", tmp_path / "o.png", "--device", "cuda", "--json", code=1
    )
    assert [fault["code"] for fault in json.loads(result.out)["faults"]] == ["no_gpu"]
