"""`doctor` on the live graph: it uses a running node's settings, or reports that it cannot."""

import json
import subprocess
import sys
import textwrap

import cv2
import pytest

pytest.importorskip("rclpy")

from ros_rig import BEST_EFFORT, CAMERA, POSE, RELIABLE, shift_lidar_clock
from sensor_msgs.msg import Image

NODE_SETTINGS_NOTE = "The settings of /depth_completion are examined"


def build_patched_command(code, entry):
    """Return a command line that runs `code`, and then the console script's function `entry`."""
    entry_call = f"from depth_completion_ros import entry\nentry.{entry}()"
    return [sys.executable, "-c", f"{textwrap.dedent(code)}\n{entry_call}"]


@pytest.fixture
def run_doctor(find_executable, tmp_path):
    def run_command(*options, patch=None):
        command = build_patched_command(patch, "command") if patch else [find_executable("depth-completion")]
        command += ["doctor", "--json", "--seconds", "3", *options]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert result.stdout and "Traceback" not in result.stderr, result.stderr
        assert result.returncode == (not json.loads(result.stdout)["healthy"])
        return result.returncode, result.stdout

    return run_command


def test_doctor_uses_node_settings_and_reports_faults(launch_node, run_doctor, tmp_path):
    node, rig = launch_node(extrinsics=POSE)
    rig.advertise(BEST_EFFORT).start_streaming()
    node.wait_for_depth()
    status, report = run_doctor()
    assert status == 0 and NODE_SETTINGS_NOTE in report, report
    assert len(list(tmp_path.rglob("*.png"))) == 1

    rig.modify_messages = shift_lidar_clock
    node.node.create_subscription(Image, "/image", lambda _: None, RELIABLE)
    status, report = run_doctor("--overwrite")
    assert status == 1 and "clocks differ" in report and "mismatched QoS on /image" in report, report


def test_doctor_option_with_default_value_overrides_node_setting(launch_node, run_doctor, tmp_path):
    node, rig = launch_node(extrinsics=POSE, output_scale=0.5)
    rig.start_streaming()
    node.wait_for_depth()
    for options, expected_width in (((), CAMERA.width // 2), (("--output-scale", "1"), CAMERA.width)):
        _, report = run_doctor("--overwrite", *options)
        assert NODE_SETTINGS_NOTE in report, report
        assert cv2.imread(str(tmp_path / "overlay.png")).shape[1] == expected_width


LATE_NODE_PATCH = """
    import os, time
    from rclpy.service import Service

    while not os.path.exists({flag_path!r}):
        time.sleep(0.05)
    replies = []

    def send_response(service, response, header, send=Service.send_response):
        replies.append(response)
        if len(replies) > 1:
            send(service, response, header)

    Service.send_response = send_response
"""
LATE_DISCOVERY_PATCH = """
    from pathlib import Path
    from depth_completion_ros.cli.doctor import examination

    def examine(live, *arguments, examine=examination.examine):
        if not Path("start_flag").exists():
            assert live.note.startswith("No running node was found")
            Path("start_flag").touch()
            assert live._spin_until(lambda: live._statuses, 200)
        return examine(live, *arguments)

    examination.examine = examine
"""


def test_doctor_uses_settings_of_late_node_that_drops_a_response(launch_node, run_doctor, tmp_path):
    code = LATE_NODE_PATCH.format(flag_path=str(tmp_path / "start_flag"))
    _, rig = launch_node(extrinsics=POSE, command=build_patched_command(code, "node"), wait_for_active=False)
    rig.start_streaming()
    status, report = run_doctor(patch=LATE_DISCOVERY_PATCH)
    assert status == 0 and NODE_SETTINGS_NOTE in report, report


UNRESPONSIVE_NODE_PATCH = """
    from rclpy.service import Service

    Service.send_response = lambda *_: None
"""
SHORT_TIMEOUT_PATCH = """
    from depth_completion_ros.cli.doctor import live_graph

    def request_parameters(*arguments, original=live_graph.LiveGraph._request_parameters):
        live_graph._RESPONSE_TIMEOUT_S = 2
        return original(*arguments)

    live_graph.LiveGraph._request_parameters = request_parameters
"""


def test_doctor_reports_unresponsive_node(launch_node, run_doctor):
    _, rig = launch_node(extrinsics=POSE, command=build_patched_command(UNRESPONSIVE_NODE_PATCH, "node"))
    rig.start_streaming()
    _, report = run_doctor(patch=SHORT_TIMEOUT_PATCH)
    assert "settings are unknown" in report and "/depth_completion did not return its parameters" in report
    assert "The default settings are examined" in report
