"""`run` and `label` check the alignment before they write, and `doctor` states what it has verified."""

import json

import edge_rig
import numpy as np
import pytest

from depth_completion_ros.calibration.alignment.result import AlignmentResult, format_pose
from depth_completion_ros.cli.alignment_pass import list_windows, merge_results, widen_range
from depth_completion_ros.cli.source import FrameSource, TimeRange
from depth_completion_ros.io.depth_png import read_depth_png
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.writer import BagWriter

OPTIONS = ("--model", "classical", "--device", "cpu", "--no-previews", "--save-sparse")
UPSIDE_DOWN = format_pose(edge_rig.rotate_extrinsics(roll=180))
FRAME_COUNT = 20
SECOND_NS = 10**9


@pytest.fixture
def write_bag(tmp_path):
    """A function that writes a drive. From `flip_index` on, the images of the last camera are upside down."""

    def write_drive(name="drive", cameras=("front",), flip_index=None, frame_count=FRAME_COUNT):
        with BagWriter(tmp_path / name) as bag:
            transforms = edge_rig.build_static_transform_message(edge_rig.CAMERA_FROM_LIDAR)
            bag.write("/tf_static", edge_rig.to_stamp_ns(0), transforms)
            for index in range(frame_count):
                start_s = index // FRAME_COUNT * FRAME_COUNT * edge_rig.PERIOD_S
                twist, image, cloud = edge_rig.build_frame_messages(index % FRAME_COUNT, start_s=start_s)
                time_ns = edge_rig.to_stamp_ns(index * edge_rig.PERIOD_S)
                fields = edge_rig.CAMERA.to_camera_info_fields()
                info = builders.build_camera_info(time_ns, "camera_optical", **fields)
                messages = {"/twist": twist, "/points": cloud}
                for camera in cameras:
                    messages |= {f"/{camera}/camera_info": info, f"/{camera}/image": image}
                if flip_index is not None and index >= flip_index:
                    pixels = np.roll(builders.get_pixels(image)[::-1, ::-1], -20, axis=0)  # about the center
                    messages[f"/{cameras[-1]}/image"] = builders.build_image(
                        time_ns, "camera_optical", pixels
                    )
                for topic, message in messages.items():
                    bag.write(topic, time_ns, message)
        return tmp_path / name

    return write_drive


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_run_corrects_the_first_frame(cli, write_bag, tmp_path):
    def read_first_sparse_map(*options):
        cli("run", bag, "--out", tmp_path / "out", "--overwrite", "--end", 0.1, *OPTIONS, *options)
        return read_depth_png(tmp_path / "out/sparse/0000000000.png")

    def get_top_row(sparse_m):
        return np.mean(np.nonzero(sparse_m[:, 150:250].any(axis=1))[0][0])

    bag, rotated = write_bag(), ("--extrinsics", format_pose(edge_rig.rotate_extrinsics(pitch=-1.8)))
    expected_row = get_top_row(read_first_sparse_map("--no-check-alignment"))
    assert abs(get_top_row(read_first_sparse_map(*rotated, "--no-check-alignment")) - expected_row) > 7
    assert abs(get_top_row(read_first_sparse_map(*rotated)) - expected_row) <= 1


@pytest.mark.parametrize("time_range", [(), ("--start", 3.3)], ids=["whole", "too short for a result"])
@pytest.mark.parametrize("command", [("run", *OPTIONS), ("label",)], ids=["run", "label"])
def test_refuted_geometry_writes_nothing(cli, write_bag, tmp_path, command, time_range):
    if command[0] == "label":
        pytest.importorskip("small_gicp")
    options = "--out", tmp_path / "out", "--extrinsics", UPSIDE_DOWN, *time_range
    error = cli(*command, write_bag(), *options, code=1).error
    assert "do not lie on the image" in error and "nothing is written" in error
    assert not (tmp_path / "out").exists()


def test_refuted_camera_keeps_earlier_output_of_all_cameras(cli, write_bag, tmp_path):
    bag = write_bag(cameras=("front", "rear"), flip_index=0)
    arguments = "run", bag, "--out", tmp_path / "out", "--image", "/front/image", "--image", "/rear/image"
    cli(*arguments, *OPTIONS, "--end", 0.3, "--no-stop-if-misaligned")
    earlier_files = read_files(tmp_path / "out")
    error = cli(*arguments, *OPTIONS, "--overwrite", code=1).error
    assert "rear" in error and "front" not in error and "--image" in error
    assert len(earlier_files) > 8 and read_files(tmp_path / "out") == earlier_files


def test_geometry_refuted_after_the_first_pass_removes_written_frames(cli, write_bag, tmp_path):
    bag, output_directory = write_bag(flip_index=FRAME_COUNT, frame_count=4 * FRAME_COUNT), tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "notes.txt").write_text("a user's file")
    result = cli("run", bag, "--out", output_directory, "--bag", *OPTIONS, code=1)
    assert "Calibration:" in result.err, "only the second pass logs"
    assert "--end" in result.error and list(output_directory.iterdir()) == [output_directory / "notes.txt"]


def test_first_pass_is_skipped_without_check_alignment(cli, write_bag, tmp_path, monkeypatch):
    monkeypatch.delattr(FrameSource, "estimate_alignment")
    cli("run", write_bag(frame_count=2), "--out", tmp_path / "out", "--no-check-alignment", *OPTIONS)


@pytest.mark.parametrize(
    ("options", "expected_agreement"),
    [
        ((), True),
        (("--no-check-alignment",), None),
        (("--extrinsics", UPSIDE_DOWN, "--no-stop-if-misaligned"), False),
    ],
)
def test_doctor_confirms_depth_only_if_sensors_agree(cli, write_bag, tmp_path, options, expected_agreement):
    arguments = "doctor", write_bag(), "--overlay", tmp_path / "o.png", "--overwrite", *options
    assert json.loads(cli(*arguments, "--json").out)["sensors_agree"] is expected_agreement
    assert ("Depth can be made" in cli(*arguments).out) == bool(expected_agreement)


@pytest.mark.parametrize("duration_s", [5, 60, 61, 3600])
def test_windows_are_ordered_and_bounded(duration_s):
    time_range = TimeRange(7 * SECOND_NS, (7 + duration_s) * SECOND_NS)
    windows = list_windows(time_range)
    bounds_ns = [time_ns for window in windows for time_ns in window]
    assert bounds_ns == sorted(bounds_ns) and bounds_ns[0] == time_range.start_ns
    assert 0.8 * time_range.end_ns < bounds_ns[-1] <= time_range.end_ns
    assert sum(end_ns - start_ns for start_ns, end_ns in windows) == min(duration_s, 60) * SECOND_NS


@pytest.mark.parametrize(
    ("range_s", "expected_s"),
    [((1, 2), (0, 10)), ((20, 22), (16, 26)), ((49, 50), (40, 50)), ((3, 15), (3, 15))],
)
def test_short_range_is_widened_within_the_recording(range_s, expected_s):
    actual = widen_range(TimeRange(*(s * SECOND_NS for s in range_s)), TimeRange(0, 50 * SECOND_NS))
    assert actual == tuple(s * SECOND_NS for s in expected_s)


def test_later_rotation_is_not_applied_to_an_aligned_start():
    unknown, aligned = AlignmentResult(), AlignmentResult("aligned")
    rotated = AlignmentResult("corrected", np.array([0.02, 0, 0, 0]), is_settled=True)
    delayed = AlignmentResult("corrected", np.array([0, 0, 0, 0.15]), is_settled=True)
    assert merge_results(unknown, rotated) is rotated and merge_results(rotated, unknown) is rotated
    assert merge_results(aligned, rotated) is aligned and merge_results(aligned, delayed) is delayed
