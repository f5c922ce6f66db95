"""Each fault over real DDS: it is reported with its fix, no depth is published, and the node recovers."""

import re
import sys
import textwrap

import numpy as np
import pytest

pytest.importorskip("rclpy")

from diagnostic_msgs.msg import DiagnosticStatus
from ros_rig import (
    BEST_EFFORT,
    LATCHED,
    POSE,
    RELIABLE,
    assert_shows_scene,
    build_ros_header,
    build_scene,
    build_transform,
    shift_lidar_clock,
)
from sensor_msgs.msg import Image

from depth_completion_ros.geometry.camera import Camera


def build_field_modifier(topics, **fields):
    """Return a modifier that sets `fields` on the messages of the space-separated `topics`."""

    def set_fields(messages):
        for topic in topics.split():
            for name, value in fields.items():
                target = messages[topic].header if name in ("stamp", "frame_id") else messages[topic]
                setattr(target, name, value)

    return set_fields


def move_points_behind_camera(messages):
    np.frombuffer(messages["points"].data, np.float32)[::3] *= -1


INVALID_INPUTS = {
    "zero stamps": (
        build_field_modifier("points", stamp=build_ros_header(0, "").stamp),
        ["/points", "zero stamps", "header.stamp"],
    ),
    "uncalibrated": (
        build_field_modifier("camera_info", k=[0.0] * 9, p=[0.0] * 12),
        ["uncalibrated", "camera_calibration"],
    ),
    "size mismatch": (
        build_field_modifier("camera_info", **Camera(640, 400, 480, 480, 320, 200).to_camera_info_fields()),
        ["640x400", "160x120", "calibration_size"],
    ),
    "no points in view": (move_points_behind_camera, ["No points are in view", "optical frame"]),
    "unknown encoding": (build_field_modifier("image", encoding="rgb9"), ["rgb9"]),
    "oversized cloud": (build_field_modifier("points", width=30_000_000), ["limit"]),
}


class TestFaultsOnSharedNode:
    @pytest.mark.parametrize("fault", INVALID_INPUTS)
    def test_invalid_messages_are_reported_until_recovery(self, streaming_node, fault):
        node, rig = streaming_node
        rig.modify_messages, phrases = INVALID_INPUTS[fault]
        node.wait_for_fault(*phrases)
        node.assert_no_depth()
        rig.reset_modifier()
        node.wait_for_recovery()


def test_idle_node_completes_first_frame_and_validates_later_ones(launch_node):
    node, rig = launch_node(extrinsics=POSE, record_depth=False)
    rig.start_streaming()
    node.assert_becomes_true(lambda: int(node.diagnostics.get("dropped_idle", 0)) > 3, "idle frames")
    rig.modify_messages = move_points_behind_camera
    node.wait_for_fault("No points are in view")
    rig.reset_modifier()
    assert node.diagnostics["frames_published"] == "1"
    node.record_output("~/depth/image")
    node.wait_for_recovery()


def test_clock_difference_is_reported_until_clock_offset_is_set(launch_node):
    node, rig = launch_node(extrinsics=POSE)
    rig.modify_messages = shift_lidar_clock
    rig.start_streaming()
    node.wait_for_fault("clocks differ by 3", "ahead", "clock_offset")
    # The first estimates may come from a backlog.
    node.assert_becomes_true(
        lambda: re.search(r"differ by (36\.[7-9]|37\.[0-2])", node.status.message), "lead of 37 s"
    )
    assert not node.depths
    assert node.set_parameter("clock_offset", 37).successful
    node.wait_for_recovery()


def test_missing_tf_and_body_frame_are_reported_until_camera_frame_is_set(launch_node):
    node, rig = launch_node()
    rig.modify_messages = build_field_modifier("image camera_info", frame_id="camera_link")
    rig.start_streaming()
    node.wait_for_fault("camera_link", "lidar", "/tf_static", "extrinsics")
    rig.publish_static_tf(
        build_transform("camera_link", "optical", [0, 0, 0, -0.5, 0.5, -0.5, 0.5]),
        build_transform("camera_link", "lidar", [-0.2, -0.1, 0, 0, 0, 0, 1]),
    )
    node.wait_for_fault("body frame", "set camera_frame to optical")
    assert not node.depths
    assert node.set_parameter("camera_frame", "optical").successful
    node.wait_for_recovery()
    assert node.depths[-1].header.frame_id == "optical"


def test_missing_publisher_and_dropout_are_reported_until_recovery(launch_node):
    node, rig = launch_node(extrinsics=POSE)
    rig.advertise(points="/roof/scan").start_streaming()
    node.wait_for_fault("no publisher on /points", "remap points", "/roof/scan")
    rig.advertise()
    node.wait_for_recovery()

    rig.modify_messages = lambda messages: messages.pop("image")
    node.wait_for_fault("/image has a publisher", "no message")
    node.assert_no_depth()
    rig.reset_modifier()
    node.wait_for_recovery()
    node.assert_becomes_true(
        lambda: "Recovered from no publisher on /points" in node.log, "recovery log line"
    )


def test_one_topic_recovers_while_another_has_the_same_fault(launch_node):
    node, rig = launch_node(extrinsics=POSE)
    node.wait_for_fault("no publisher on /points")
    node.wait_for_fault("no publisher on /image")
    rig.advertise(image="/elsewhere")
    node.assert_becomes_true(
        lambda: "Recovered from no publisher on /points" in node.log, "recovery log line"
    )
    assert "Recovered from no publisher on /image" not in node.log


def test_subscription_qos_matches_restarted_publishers(launch_node):
    node, rig = launch_node(extrinsics=POSE, qos="reliable")

    def get_requested_reliabilities():
        return [s.qos_profile.reliability for s in node.node.get_subscriptions_info_by_topic("/points")]

    rig.advertise(BEST_EFFORT).start_streaming()
    node.wait_for_fault("mismatched QoS on /points", "best effort", "set qos to auto")
    assert not node.depths
    assert node.set_parameter("qos", "auto").successful
    node.wait_for_recovery()
    for qos in (RELIABLE, BEST_EFFORT):
        rig.advertise(qos)
        node.assert_becomes_true(
            lambda qos=qos: get_requested_reliabilities() == [qos.reliability], "change of QoS"
        )
        assert_shows_scene(node.wait_for_depth())

    node.node.create_subscription(Image, "/depth_completion/preview", lambda _: None, LATCHED)
    node.assert_becomes_true(
        lambda: "mismatched QoS on /depth_completion/preview" in node.status.message, "QoS fault"
    )
    node.assert_becomes_true(lambda: node.status.level == DiagnosticStatus.WARN, "warning level")


def test_missing_gpu_is_reported_until_device_is_cpu(launch_node, find_executable, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    node, rig = launch_node(extrinsics=POSE, device="cuda", wait_for_active=False)
    rig.start_streaming()
    node.wait_for_fault("cuda", "cpu")
    assert node.diagnostics["state"] == "unconfigured" and not node.depths
    assert node.set_parameter("device", "cpu").successful
    node.wait_for_recovery()


# The real node, but its completer fails for a wall at 50 m, and has a bug for one at 30 m.
FAILING_NODE_SCRIPT = """
    import logging
    from depth_completion_ros.completer import DepthCompleter, InferenceError
    from depth_completion_ros.ros.main import main
    from depth_completion_ros.inference.backends import selector

    def complete_frame(completer, frame, complete_frame=DepthCompleter.complete_frame):
        if frame.scans[0].points.max() > 45:
            logging.getLogger(selector.__name__).warning("Falling back")
            DepthCompleter.description = "the fallback backend"
            raise InferenceError("inference failed on cpu: out of memory")
        if frame.scans[0].points.max() > 25:
            raise KeyError("unforeseen")
        return complete_frame(completer, frame)

    DepthCompleter.complete_frame = complete_frame
    main()
"""


def test_failed_inference_is_reported_until_recovery(launch_node):
    node, rig = launch_node(
        extrinsics=POSE, device="cpu", command=[sys.executable, "-c", textwrap.dedent(FAILING_NODE_SCRIPT)]
    )
    rig.start_streaming()
    node.wait_for_depth()
    for wall_m, phrase in ((50.0, "out of memory"), (30.0, "unforeseen")):
        rig.image, rig.points = build_scene(wall_m)
        node.wait_for_fault("inference failed", phrase)
        node.assert_no_depth()
        min_count = int(node.diagnostics["dropped_inference_failed"]) + 3
        node.assert_becomes_true(
            lambda n=min_count: int(node.diagnostics["dropped_inference_failed"]) >= n, "count of failures"
        )
        rig.image, rig.points = build_scene(wall_m=20.0)  # earlier depth must not be republished
        assert_shows_scene(node.wait_for_depth(), wall_m=20.0)
        rig.image, rig.points = build_scene()
        node.wait_for_recovery()
    assert "[WARN] Falling back" in node.log and "model classical on the fallback backend" in node.log
    assert node.diagnostics["device"] == "the fallback backend"
