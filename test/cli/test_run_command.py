"""`run` and `complete` on a simulated drive."""

import csv
import json
import signal
import subprocess
import sys
import time
import tracemalloc

import cv2
import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from depth_completion_ros import DepthCompleter
from depth_completion_ros.cli.run.command import run_recording
from depth_completion_ros.cli.run.result_writer import OutputOptions, ResultWriter
from depth_completion_ros.io.depth_png import read_depth_png, write_depth_png
from depth_completion_ros.io.image_files import read_rgb, write_rgb
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings import open_recording

CLASSICAL = ("--model", "classical", "--device", "cpu")


def read_depth_maps(directory):
    return [read_depth_png(path) for path in sorted(directory.glob("*.png"))]


def compute_median_relative_error(depth_m, ground_truth_m):
    valid = (depth_m > 0) & (ground_truth_m > 0)
    return np.median(np.abs(depth_m[valid] / ground_truth_m[valid] - 1))


def count_video_frames(path):
    video = cv2.VideoCapture(str(path))
    return sum(1 for _ in iter(lambda: video.read()[0], False))


def write_calibration_options(street, directory):
    height, width = street.frames[0].depth_m.shape
    matrix = {"rows": 3, "cols": 3, "data": street.intrinsics.ravel().tolist()}
    path = directory / "camera.yaml"
    size = {"image_width": width, "image_height": height}
    path.write_text(yaml.safe_dump({**size, "camera_matrix": matrix, "distortion_coefficients": [0] * 5}))
    pose = [
        *street.camera_from_lidar[:3, 3],
        *Rotation.from_matrix(street.camera_from_lidar[:3, :3]).as_quat(),
    ]
    return "--calibration", path, "--extrinsics", ", ".join(map(str, pose))


@pytest.fixture
def complete_scan(cli, street, tmp_path):
    """A function that runs `complete` on the expected_m image and (N, 3) `points`, into depth.npy."""

    def run_complete(points, *options, code=0):
        write_rgb(tmp_path / "image.png", street.frames[0].image)
        np.save(tmp_path / "scan.npy", points)
        files = (tmp_path / "image.png", tmp_path / "scan.npy", "--out", tmp_path / "depth.npy")
        return cli(
            "complete", *files, *write_calibration_options(street, tmp_path), *options, *CLASSICAL, code=code
        )

    return run_complete


def test_run_writes_every_frame_to_every_output(cli, street, street_bag, tmp_path):
    out = tmp_path / "out [red]"
    result = cli("run", street_bag(), "--out", out, "--save-sparse", "--video", "--bag", "--json", *CLASSICAL)
    summary = json.loads(result.out)
    assert (summary["frames"], summary["clouds"], summary["drops"]) == (4, 4, {})
    for frame, depth_m, sparse_m in zip(
        street.frames[:4], read_depth_maps(out / "depth"), read_depth_maps(out / "sparse"), strict=True
    ):
        assert (
            compute_median_relative_error(depth_m, frame.depth_m) < 0.02
            and compute_median_relative_error(sparse_m, frame.depth_m) < 0.01
        )
        assert np.count_nonzero(depth_m) > 3 * np.count_nonzero(sparse_m)
        assert not depth_m[0].any()
    assert len(list(out.glob("preview/*.jpg"))) == count_video_frames(out / "preview.mp4") == 4

    rows = list(csv.DictReader((out / "frames.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == [f"{index:010d}" for index in range(4)]
    with open_recording(out / "bag") as bag:
        images = [record.get_message() for record in bag.read_records(["/depth_completion/depth/image"])]
        assert bag.topics["/tf_static"].latched
        assert bag.topics["/depth_completion/depth/camera_info"].message_count == 4
    for row, image, png_depth_m in zip(rows, images, read_depth_maps(out / "depth"), strict=True):
        assert image.header.stamp.sec * 10**9 + image.header.stamp.nanosec == int(row["stamp_ns"])
        assert (image.encoding, image.header.frame_id) == ("32FC1", "camera")
        assert np.allclose(np.nan_to_num(image.data.view(np.float32)), png_depth_m.ravel(), atol=1 / 500)


def test_run_with_calibration_options_matches_calibration_topics(cli, street, street_bag, tmp_path):
    cli("run", street_bag(), "--out", tmp_path / "a", "--no-deskew", *CLASSICAL)
    uncalibrated_bag = street_bag(
        lambda index, messages: [messages.pop("/tf_static"), messages.pop("/camera/camera_info")], name="bare"
    )
    cli(
        "run",
        uncalibrated_bag,
        "--out",
        tmp_path / "b",
        "--no-deskew",
        *write_calibration_options(street, tmp_path),
        *CLASSICAL,
    )
    for expected_m, actual_m in zip(
        read_depth_maps(tmp_path / "a/depth"), read_depth_maps(tmp_path / "b/depth"), strict=True
    ):
        assert np.mean(np.abs(expected_m - actual_m) < 0.01) > 0.99


def test_run_with_late_calibration_and_tf_completes_all_frames(cli, street_bag, tmp_path):
    def delay_calibration(index, messages):
        if index < 39:
            del messages["/tf_static"], messages["/camera/camera_info"]

    bag = street_bag(delay_calibration, frames=40)
    result = cli("run", bag, "--out", tmp_path / "out", "--output-scale", 0.25, "--json", *CLASSICAL)
    assert json.loads(result.out)["frames"] == 40


def test_run_with_two_lidars_merges_them_by_default(cli, street, street_bag, tmp_path):
    def split_cloud(index, messages):
        stamp = messages.pop("/points").header.stamp
        stamp_ns = stamp.sec * 10**9 + stamp.nanosec
        frame = street.frames[index]
        links = [("lidar", side, np.eye(4)) for side in ("left", "right")]
        messages["/tf_static"].transforms += builders.build_transforms(stamp_ns, links).transforms
        for side, mask in (("left", frame.points[:, 1] > 0), ("right", frame.points[:, 1] <= 0)):
            x, y, z = frame.points[mask].T
            messages[f"/{side}/points"] = builders.build_cloud(stamp_ns, side, x=x, y=y, z=z)

    for name, bag in (("one", street_bag()), ("two", street_bag(split_cloud, name="split"))):
        cli("run", bag, "--out", tmp_path / name, "--save-sparse", "--no-deskew", *CLASSICAL)
    assert np.array_equal(read_depth_maps(tmp_path / "one/sparse"), read_depth_maps(tmp_path / "two/sparse"))


def test_run_applies_output_scale_and_deskew_options(cli, street, street_bag, tmp_path):
    bag = street_bag(frames=2)
    ground_truth_m = street.frames[0].depth_m
    cli("run", bag, "--out", tmp_path / "half", "--output-scale", 0.5, "--dense", "--no-previews", *CLASSICAL)
    half_scale_m = read_depth_maps(tmp_path / "half/depth")[0]
    assert half_scale_m.all() and not (tmp_path / "half/preview").exists()
    assert (
        compute_median_relative_error(
            half_scale_m[36:], cv2.resize(ground_truth_m, (240, 72), interpolation=cv2.INTER_AREA)[36:]
        )
        < 0.02
    )
    errors = []
    for flag in ("--deskew", "--no-deskew"):
        cli("run", bag, "--out", tmp_path / flag[2:], flag, "--save-sparse", *CLASSICAL)
        errors.append(
            compute_median_relative_error(read_depth_maps(tmp_path / flag[2:] / "sparse")[0], ground_truth_m)
        )
    assert errors[0] < errors[1]


def test_run_counts_and_skips_corrupt_messages(cli, street, street_bag, tmp_path):
    def corrupt_messages(index, messages):
        image = messages.pop("/camera/image_raw")
        data = cv2.imencode(".png", street.frames[index].image)[1].ravel()
        messages["/camera/image_raw/compressed"] = builders.TYPESTORE.types[builders.COMPRESSED_IMAGE](
            image.header, "png", data[:2000] if index == 1 else data
        )
        if index == 2:
            messages["/points"].data = messages["/points"].data[:100]

    result = cli("run", street_bag(corrupt_messages), "--out", tmp_path / "out", *CLASSICAL)
    assert "Wrote 2 frame(s)" in result.out and "1 bad_cloud" in result.out and "1 bad_image" in result.out
    assert (
        compute_median_relative_error(read_depth_maps(tmp_path / "out/depth")[1], street.frames[3].depth_m)
        < 0.02
    )


def test_run_replaces_output_only_with_overwrite_and_on_success(cli, street_bag, tmp_path):
    out = tmp_path / "out"
    bag = street_bag()
    cli("run", bag, "--out", out, "--bag", *CLASSICAL)
    (out / "depth" / "notes.txt").write_text("mine")
    expected_paths = sorted(out.rglob("*"))
    assert "--overwrite" in cli("run", bag, "--out", out, *CLASSICAL, code=1).error
    assert (
        "absent.safetensors"
        in cli("run", bag, "--out", out, "--overwrite", "--model", "absent.safetensors", code=1).error
    )
    no_tf = street_bag(lambda index, messages: messages.pop("/tf_static"), name="no_tf")
    cli("run", no_tf, "--out", out, "--overwrite", *CLASSICAL, code=1)
    assert sorted(out.rglob("*")) == expected_paths

    cli("run", street_bag(frames=2, name="short"), "--out", out, "--overwrite", "--bag", *CLASSICAL)
    assert sorted(path.name for path in (out / "depth").iterdir()) == [
        "0000000000.png",
        "0000000001.png",
        "notes.txt",
    ]


def test_run_with_overwrite_never_deletes_source(cli, street_bag, tmp_path):
    bag = street_bag(name="bag")
    assert "source" in cli("run", bag, "--out", tmp_path, "--bag", "--overwrite", *CLASSICAL, code=1).error
    cli("run", bag, "--out", tmp_path, *CLASSICAL)
    cli("run", bag, "--out", tmp_path, "--overwrite", *CLASSICAL)
    assert (bag / "bag.db3").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_leaves_readable_output(street_bag, tmp_path, signal_number):
    out = tmp_path / "out"
    arguments = ["run", street_bag(frames=150), "--out", out, "--video", "--bag", "--json", *CLASSICAL]
    with subprocess.Popen(
        [sys.executable, "-m", "depth_completion_ros", *arguments], stdout=subprocess.PIPE
    ) as run:
        while not (out / "depth" / "0000000001.png").exists() and run.poll() is None:
            time.sleep(0.005)
        run.send_signal(signal_number)
        summary = json.loads(run.communicate(timeout=60)[0])
    assert run.returncode == 130 and summary["interrupted"] and 2 <= summary["frames"] < 150
    with open_recording(out / "bag") as bag:
        bag_frame_count = len(list(bag.read_records(["/depth_completion/depth/image"])))
    assert (
        len(read_depth_maps(out / "depth"))
        == count_video_frames(out / "preview.mp4")
        == bag_frame_count
        == summary["frames"]
    )


def test_interrupted_overwrite_keeps_earlier_output(cli, street_bag, tmp_path, monkeypatch):
    def submit_and_interrupt(*arguments, submit_result=ResultWriter.submit_result):
        submit_result(*arguments)
        signal.raise_signal(signal.SIGINT)

    out = tmp_path / "out"
    arguments = ("run", street_bag(), "--out", out, "--overwrite", *CLASSICAL)
    cli(*arguments, "--output-scale", 0.25)
    expected = read_depth_maps(out / "depth")
    monkeypatch.setattr(ResultWriter, "submit_result", submit_and_interrupt)
    result = cli(*arguments, code=130)
    assert "earlier output is kept" in result.err and "Wrote 0 frame(s)" in result.out
    assert np.array_equal(read_depth_maps(out / "depth"), expected)


def test_run_memory_is_independent_of_bag_length(street_bag, tmp_path):
    completer = DepthCompleter("classical", "cpu")
    peak_bytes = []
    for frame_count in (50, 150):
        bag = street_bag(frames=frame_count, name=f"bag{frame_count}")
        tracemalloc.start()
        run_recording(bag, completer, OutputOptions(tmp_path / f"out{frame_count}", previews=False))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < 25e6  # the extra hundred frames are 110 MB


def test_complete_accepts_scan_or_sparse_png(cli, street, tmp_path):
    frame = street.frames[0]
    image = tmp_path / "image.png"
    write_rgb(image, frame.image)
    np.column_stack([frame.points, frame.intensity]).astype(np.float32).tofile(tmp_path / "scan.bin")
    scan = ("complete", image, tmp_path / "scan.bin", "--out", tmp_path / "a.npy", *CLASSICAL)
    assert "--calibration" in cli(*scan, code=1).error
    cli(*scan, *write_calibration_options(street, tmp_path))
    assert compute_median_relative_error(np.load(tmp_path / "a.npy"), frame.depth_m) < 0.02
    assert "exists already" in cli(*scan, *write_calibration_options(street, tmp_path), code=1).error

    sparse = frame.depth_m * (np.random.default_rng(0).random(frame.depth_m.shape) < 0.05)
    write_depth_png(tmp_path / "sparse.png", sparse)
    cli("complete", image, tmp_path / "sparse.png", "--out", tmp_path / "b.png", *CLASSICAL)
    assert compute_median_relative_error(read_depth_png(tmp_path / "b.png"), frame.depth_m) < 0.03
    assert read_rgb(tmp_path / "b_preview.jpg").shape == (288, 480, 3)

    options_by_file = {"sparse.png": (), "scan.bin": write_calibration_options(street, tmp_path)}
    for name, options in options_by_file.items():
        half_scale = ("--out", tmp_path / "half.npy", "--overwrite", "--output-scale", 0.5)
        cli("complete", image, tmp_path / name, *half_scale, *options, *CLASSICAL)
        ground_truth_m = cv2.resize(frame.depth_m, (240, 72), interpolation=cv2.INTER_AREA)
        assert compute_median_relative_error(np.load(tmp_path / "half.npy"), ground_truth_m) < 0.03

    write_depth_png(tmp_path / "small.png", sparse[:100])
    result = cli("complete", image, tmp_path / "small.png", "--out", tmp_path / "c.png", *CLASSICAL, code=1)
    assert "100" in result.error and "144" in result.error


@pytest.mark.parametrize(("unit", "scale"), [("cm", 100), ("mm", 1000)])
def test_complete_with_wrong_unit_fails_until_unit_is_given(
    cli, street, complete_scan, tmp_path, unit, scale
):
    frame = street.frames[0]
    assert "cloud_unit" in complete_scan(frame.points * scale, code=1).error
    assert not (tmp_path / "depth.npy").exists()
    complete_scan(frame.points * scale, "--cloud-unit", unit)
    assert compute_median_relative_error(np.load(tmp_path / "depth.npy"), frame.depth_m) < 0.02


def test_complete_applies_field_of_view_checks(street, complete_scan, tmp_path):
    points = street.frames[0].points
    assert "No points are in view" in complete_scan(-np.abs(points), code=1).error
    assert "No points are in view" in complete_scan(np.full_like(points, np.nan), code=1).error
    assert "body frame" in complete_scan(points, "--extrinsics", "0 0 0 0 0 0 1", code=1).error
    assert "pass --extrinsics" in complete_scan(points, "--extrinsics", "", code=1).error
    assert not (tmp_path / "depth.npy").exists()


def test_complete_with_empty_sparse_png_fails(cli, tmp_path):
    write_rgb(tmp_path / "image.png", np.zeros((64, 96, 3), np.uint8))
    write_depth_png(tmp_path / "sparse.png", np.zeros((64, 96)))
    arguments = (tmp_path / "image.png", tmp_path / "sparse.png", "--out", tmp_path / "depth.png")
    assert "no points in view" in cli("complete", *arguments, *CLASSICAL, code=1).error
    assert not (tmp_path / "depth.png").exists()
