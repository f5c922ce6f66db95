"""Recordings, replayed over DDS into the node: `demo`, `play`, the launch files, and real KITTI data."""

import json
import shutil
import signal
import subprocess
import sys
import threading

import cv2
import numpy as np
import pytest

pytest.importorskip("rclpy")

from ros_rig import POSE, NodeProbe, SensorPublisher, assert_shows_scene

from depth_completion_ros.cli.demo.street_bag import write_drive
from depth_completion_ros.cli.live.node_process import LoggedProcess, get_remappings
from depth_completion_ros.io.depth_png import read_depth_png
from depth_completion_ros.io.visualization import draw_overlay
from depth_completion_ros.messages.builders import get_pixels
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.topics import find_topics


@pytest.fixture(scope="module")
def street_drive(tmp_path_factory):
    from depth_completion_ros.training.simulator.drive import generate_drive

    drive = generate_drive(frames=3, size=(96, 320))
    bag = tmp_path_factory.mktemp("street") / "a bag"
    write_drive(drive, bag)
    return drive, bag


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


def start_player(exit_stack, find_executable, *arguments):
    player = subprocess.Popen([find_executable("depth-completion"), "play", *map(str, arguments)])
    exit_stack.enter_context(player)
    exit_stack.callback(player.terminate)
    return player


def read_remappings(bag):
    with open_recording(bag) as recording:
        return get_remappings(find_topics(recording))


def test_demo_saves_accurate_depth_and_keeps_earlier_output(find_executable, street_drive, tmp_path):
    drive, bag = street_drive
    command = [
        find_executable("depth-completion"),
        "demo",
        bag,
        "--out",
        tmp_path,
        "--json",
        "--model",
        "classical",
    ]
    result = run_command(*command)
    assert result.returncode == 0, result.stderr
    depths = sorted((tmp_path / "depth").iterdir())
    assert len(depths) == json.loads(result.stdout)["frames"] > 0
    depth_m, ground_truth_m = read_depth_png(depths[-1]), drive.frames[-1].depth_m
    is_valid = (depth_m > 0) & (ground_truth_m > 0)
    assert (
        is_valid.mean() > 0.4 and np.median(np.abs(depth_m[is_valid] / ground_truth_m[is_valid] - 1)) < 0.02
    )
    assert cv2.imread(str(tmp_path / "pictures" / depths[-1].name)).shape == (192, 320, 3)

    second_result = run_command(*command)
    assert (
        second_result.returncode == 1
        and "--overwrite" in second_result.stderr
        and len(second_result.stderr.splitlines()) == 1
    )


def test_play_loops_until_it_is_stopped(launch_node, exit_stack, find_executable, street_drive):
    drive, bag = street_drive
    node, _ = launch_node(remappings=read_remappings(bag), use_sim_time=True)
    player = start_player(exit_stack, find_executable, bag, "--loop", "--rate", 0.5, "--clock", "--wait")

    def has_looped_three_times():
        stamps = [get_stamp_ns(depth) for depth in node.depths.copy()]
        return len(set(stamps)) == len(drive.frames) and stamps.count(max(stamps)) >= 3

    node.assert_becomes_true(has_looped_three_times, "third loop")
    player.send_signal(signal.SIGINT)
    assert player.wait(30) == 0


@pytest.mark.parametrize(
    ("arguments", "expected_text"), [(["absent"], "does not exist"), ([".", "--rate", "0"], "--rate")]
)
def test_play_rejects_invalid_arguments_in_one_line(find_executable, arguments, expected_text):
    result = run_command(find_executable("depth-completion"), "play", *arguments)
    assert result.returncode == 1 and expected_text in result.stderr and len(result.stderr.splitlines()) == 1


def project_kitti_scan(drive, frame):
    """Return the (H, W) sparse depth in m of scan `frame`, computed from KITTI's calibration files."""
    values = {}
    for name in ("calib_cam_to_cam.txt", "calib_velo_to_cam.txt"):
        for line in (drive.parent / name).read_text().splitlines()[1:]:
            values[line.split(":")[0]] = np.array(line.split()[1:], float)
    scan = np.fromfile(drive / "velodyne_points" / "data" / f"{frame:010d}.bin", np.float32).reshape(-1, 4)
    points = (scan[:, :3] @ values["R"].reshape(3, 3).T + values["T"]) @ values["R_rect_00"].reshape(3, 3).T
    uvz = np.c_[points, np.ones(len(points))] @ values["P_rect_02"].reshape(3, 4).T
    uvz = uvz[uvz[:, 2] > 0.1]
    u, v = np.rint(uvz[:, :2] / uvz[:, 2:]).astype(int).T
    width, height = values["S_rect_02"].astype(int)
    inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
    sparse = np.zeros((height, width), np.float32)
    sparse[v[inside], u[inside]] = uvz[inside, 2]
    return sparse


@pytest.mark.parametrize("converter", ["kitti2bag", "convert", "kitti2mcap"])
def test_kitti_bags_need_no_calibration_options(
    launch_node, exit_stack, find_executable, shared_data, tmp_path, converter
):
    drive = next((shared_data / "kitti_raw").glob("*/*_drive_*"))
    bag = shared_data / "bags" / "kitti2bag_0001_frames_5_to_7.bag"
    if converter == "convert":
        run_command(
            find_executable("depth-completion"), "convert", drive, bag := tmp_path / "bag", check=True
        )
    elif converter == "kitti2mcap":
        tool = shutil.which("kitti2mcap") or pytest.skip("needs kitti2mcap from PyPI on the PATH")
        drive_options = ["--date", "2011_09_26", "--drive", "0001", "--kitti-dir", shared_data / "kitti_raw"]
        run_command(tool, *drive_options, "--output", bag := tmp_path / "drive.mcap", check=True)

    node, _ = launch_node(remappings=read_remappings(bag), deskew=False)
    overlays, color_images = node.record_output("~/overlay"), node.record_output("~/color/image")
    start_player(exit_stack, find_executable, bag, "--loop", "--wait", "--rate", 0.3)
    image = cv2.imread(str(next((drive / "image_02" / "data").glob("0000000006.*"))))[..., ::-1]

    def find_frame_6_overlay():
        stamps = [
            get_stamp_ns(message)
            for message in color_images.copy()
            if np.array_equal(get_pixels(message)[0], image[0])
        ]
        return next((message for message in overlays.copy() if get_stamp_ns(message) in stamps), None)

    node.assert_becomes_true(lambda: find_frame_6_overlay() and node.depths, "frame 6")
    drawn = (get_pixels(find_frame_6_overlay()) != image).any(2)
    expected = (draw_overlay(image, project_kitti_scan(drive, 6)) != image).any(2)
    print(f"{converter}: {np.count_nonzero(drawn != expected)} of {expected.sum()} pixels differ")
    assert np.count_nonzero(drawn != expected) < 0.02 * expected.sum()
    assert np.isfinite(get_pixels(node.depths[-1])).mean() > 0.5


def test_node_benchmark_times_each_frame():
    code = (
        "import json; from depth_completion_ros.cli.bench import node_timing, scenes;"
        "frame = scenes.generate_benchmark_frame(64, 48, 20000);"
        "print(json.dumps(node_timing.measure_node([frame], 'classical', 'cpu', frame_count=4)))"
    )
    result = run_command(sys.executable, "-c", code)
    assert result.returncode == 0, result.stderr
    times_ms = json.loads(result.stdout)
    assert len(times_ms["publish to receive"]) == len(times_ms["own work"]) == 4
    pairs = zip(times_ms["completer"], times_ms["publish to receive"], strict=True)
    assert all(0 < completer_ms < latency_ms for completer_ms, latency_ms in pairs)


@pytest.fixture
def run_launch_file(ros, exit_stack):
    """A function that runs `ros2 launch` with a file and arguments, and returns a `NodeProbe`."""
    if not shutil.which("ros2") or run_command("ros2", "pkg", "prefix", "depth_completion_ros").returncode:
        pytest.skip("needs `ros2 launch`, and a sourced workspace with this package")

    def start_launch(file, *arguments):
        command = ["ros2", "launch", "--noninteractive", "depth_completion_ros", file, *arguments]
        process = exit_stack.enter_context(LoggedProcess(command, print))
        return exit_stack.enter_context(NodeProbe(process, threading.Event()))

    return start_launch


def test_vehicle_launch_file_publishes_depth(run_launch_file, exit_stack):
    topics = {"image": "/front/image_raw", "points": "/roof/points"}
    arguments = [f"{name}:={topic}" for name, topic in topics.items()]
    node = run_launch_file(
        "depth_completion.launch.py", *arguments, f"extrinsics:={POSE}", "model:=classical"
    )
    exit_stack.callback(
        SensorPublisher(node.node)
        .advertise(**topics, camera_info="/front/camera_info")
        .start_streaming()
        .stop_streaming
    )
    assert_shows_scene(node.wait_for_depth())
    assert "no parameter" not in node.log
    assert node.process.stop() == 0 and "finished cleanly" in node.log


def test_kitti_launch_file_publishes_scaled_depth(run_launch_file, street_drive):
    node = run_launch_file(
        "kitti.launch.py", f"bag:={street_drive[1]}", "model:=classical", "output_scale:=0.5"
    )
    node.assert_becomes_true(lambda: len(node.depths) > 6, "depth")
    assert node.depths[-1].width == 160
    assert np.isfinite(get_pixels(node.depths[-1])).mean() > 0.4
    assert node.process.stop() == 0 and node.log.count("finished cleanly") == 2
