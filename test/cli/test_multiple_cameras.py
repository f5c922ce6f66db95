"""`run` and `doctor` on a recording with a lidar_from_front and a rear camera."""

import json

import numpy as np
import pytest

from depth_completion_ros.geometry.rigid import from_pose
from depth_completion_ros.io.depth_png import read_depth_png
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings import open_recording

BOTH_CAMERAS = ("--image", "/camera/image_raw", "--image", "/rear/image_raw")
FAST_OPTIONS = ("--model", "classical", "--save-sparse")


@pytest.fixture
def rig_bag(street, street_bag):
    def add_rear_camera(index, messages):
        stamp = messages["/points"].header.stamp
        stamp_ns = stamp.sec * 10**9 + stamp.nanosec
        lidar_from_front = np.linalg.inv(street.camera_from_lidar)
        links = [
            ("lidar", "camera", lidar_from_front),
            ("lidar", "rear", from_pose([0, 0, 0, 0, 0, 1, 0]) @ lidar_from_front),
        ]
        messages["/tf_static"] = builders.build_transforms(stamp_ns, links)
        if index < 3:
            messages["/rear/camera_info"] = builders.build_camera_info(
                stamp_ns, "rear", 480, 144, street.intrinsics
            )
            messages["/rear/image_raw"] = builders.build_image(stamp_ns, "rear", street.frames[index].image)

    return street_bag(add_rear_camera)


def test_run_with_two_cameras_matches_single_camera_runs(cli, rig_bag, tmp_path):
    out = tmp_path / "both"
    half_scale = ("--set", "rear.output_scale=0.5")
    summary = json.loads(
        cli("run", rig_bag, "--out", out, *BOTH_CAMERAS, *FAST_OPTIONS, *half_scale, "--bag", "--json").out
    )
    assert (summary["frames"], summary["clouds"], sum(summary["drops"].values())) == (7, 4, 1)
    for camera, scale, frame_count in (("camera", 1, 4), ("rear", 0.5, 3)):
        single_output = tmp_path / camera
        cli(
            "run",
            rig_bag,
            "--out",
            single_output,
            "--image",
            f"/{camera}/image_raw",
            "--output-scale",
            scale,
            *FAST_OPTIONS,
        )
        names = sorted(path.relative_to(single_output) for path in single_output.glob("*/*.png"))
        assert (
            len(names) == 2 * frame_count
            and (out / camera / "frames.csv").read_text() == (single_output / "frames.csv").read_text()
        )
        for name in names:
            np.testing.assert_array_equal(
                read_depth_png(out / camera / name), read_depth_png(single_output / name)
            )
    with open_recording(out / "bag") as bag:
        assert bag.topics["/depth_completion/rear/depth/image"].message_count == 3
    assert "earlier output" in cli("run", rig_bag, "--out", out, *BOTH_CAMERAS, *FAST_OPTIONS, code=1).error
    cli("run", rig_bag, "--out", out, *BOTH_CAMERAS, *FAST_OPTIONS, "--bag", "--overwrite")


def test_run_with_failed_camera_writes_other_camera_and_fails(cli, rig_bag, tmp_path):
    unknown_frame = ("--set", "rear.camera_frame=007")
    error = cli(
        "run", rig_bag, "--out", tmp_path / "out", *BOTH_CAMERAS, *FAST_OPTIONS, *unknown_frame, code=1
    ).error
    assert error.startswith("error: rear: ") and "'007'" in error
    assert len(list(tmp_path.glob("out/camera/depth/*.png"))) == 4

    doctor = ("doctor", rig_bag, *BOTH_CAMERAS, "--overlay", tmp_path / "o.png")
    (fault,) = json.loads(cli(*doctor, *unknown_frame, "--json", code=1).out)["faults"]
    assert fault["code"] == "missing_tf" and fault["cause"].startswith("rear: ")
    assert "exists already" in cli(*doctor, code=1).error
    cli(*doctor, "--overwrite")
    assert sorted(path.name for path in tmp_path.glob("o*.png")) == ["o_camera.png", "o_rear.png"]


@pytest.mark.parametrize("failed_camera", ["camera", "rear"])
def test_overwrite_with_failed_camera_keeps_all_earlier_output(cli, rig_bag, tmp_path, failed_camera):
    out = tmp_path / "out"
    arguments = ("run", rig_bag, "--out", out, *BOTH_CAMERAS, *FAST_OPTIONS, "--bag", "--overwrite")
    cli(*arguments, "--output-scale", 0.25)
    expected = {path: path.is_file() and path.read_bytes() for path in out.rglob("*")}
    error = cli(*arguments, "--set", f"{failed_camera}.clock_offset=500", code=1).error
    assert error.startswith(f"error: {failed_camera}: ")
    assert {path: path.is_file() and path.read_bytes() for path in out.rglob("*")} == expected


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("run", *BOTH_CAMERAS, "--camera-info", "/rear/camera_info"), "once for each --image"),
        (("run", *BOTH_CAMERAS[:2], *BOTH_CAMERAS[:2]), "each camera once"),
        (("run", *BOTH_CAMERAS, "--extrinsics", "0 0 0 0 0 0 1"), "set it for each"),
        (("run", *BOTH_CAMERAS, "--set", "rear"), "CAMERA.NAME=VALUE"),
        (("run", *BOTH_CAMERAS, "--set", "rear.speed=2"), "no setting speed"),
        (("label", *BOTH_CAMERAS), "one camera at a time"),
    ],
)
def test_ambiguous_camera_options_are_rejected(cli, rig_bag, tmp_path, arguments, expected_text):
    assert expected_text in cli(*arguments, rig_bag, "--out", tmp_path / "out", code=1).error
