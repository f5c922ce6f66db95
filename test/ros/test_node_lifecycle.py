"""Synchronization, time jumps, the lifecycle, parameters and process exit."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rcl_interfaces.srv import DescribeParameters
from ros_rig import POSE, assert_shows_scene, build_ros_header, build_transform, get_pixels
from rosgraph_msgs.msg import Clock
from tf2_msgs.msg import TFMessage

from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.ros.parameters import FIELDS

NS_PER_MS = 10**6


def wait_for_discovery(node, rig):
    """Stream until depth arrives, so that nothing sent afterwards is lost to discovery."""
    rig.start_streaming()
    node.wait_for_depth()
    rig.stop_streaming()
    assert node.wait_until_idle()
    node.depths.clear()


def publish_sequence(node, rig, start_ns, before_cloud=lambda stamp_ns: None):
    """Publish 1 s of a 30 Hz camera and a 10 Hz LiDAR. Returns the depth and nearest image stamps."""
    images = [start_ns + index * 100 * NS_PER_MS // 3 for index in range(32)]
    clouds = [
        start_ns + (index * 100 + phase) * NS_PER_MS for index, phase in enumerate([5, 25, 12, 28, 19] * 2)
    ]
    node.depths.clear()
    # A cloud follows the image after it. Sent before, a stall of 0.25 s would look like a stopped camera.
    unsent = list(clouds)
    for image_ns in images:
        rig.publish_messages(image_ns, topics=("camera_info", "image"))
        time.sleep(0.01)
        if unsent and unsent[0] < image_ns:
            before_cloud(unsent[0])
            rig.publish_messages(unsent.pop(0), topics=("points",))
            # Wait for each depth, so that a busy machine drops nothing.
            node.assert_becomes_true(lambda: len(node.depths) + len(unsent) >= len(clouds), "depth")
    nearest = [min(images, key=lambda image_ns: abs(image_ns - cloud_ns)) for cloud_ns in clouds]
    return [get_stamp_ns(depth) for depth in node.depths], nearest


def test_nearest_image_is_matched_across_time_jumps_under_sim_time(launch_node):
    node, rig = launch_node(use_sim_time=True)
    clock = rig.node.create_publisher(Clock, "/clock", 1)
    poses = rig.node.create_publisher(TFMessage, "/tf", 10)
    wait_for_discovery(node, rig.publish_static_tf())

    def publish_clock_and_pose(stamp_ns):
        clock.publish(Clock(clock=build_ros_header(stamp_ns, "").stamp))
        poses.publish(
            TFMessage(transforms=[build_transform("odom", "optical", [0, 0, 0, 0, 0, 0, 1], stamp_ns)])
        )

    for start_s in (1000, 1000, 1000, 90_000):  # three loops, then a forward jump
        published, nearest = publish_sequence(node, rig, start_s * 1000 * NS_PER_MS, publish_clock_and_pose)
        assert published == nearest
    assert_shows_scene(node.depths[-1])

    node.wait_for_fault("no message")  # paused: sim time is constant, and the node still reports
    rig.start_streaming()
    node.wait_for_recovery()


@pytest.mark.parametrize("sync", ["approximate", "exact"])
def test_message_filters_match_across_time_jumps(launch_node, sync):
    pytest.importorskip("message_filters", reason="needs message_filters from a ROS 2 installation")
    node, rig = launch_node(extrinsics=POSE, sync=sync, max_time_difference=0.02)
    wait_for_discovery(node, rig)
    for _ in range(3):
        node.depths.clear()
        for index in range(12):
            stamp_ns = 10**12 + index * 100 * NS_PER_MS
            rig.publish_messages(
                stamp_ns + (5 * NS_PER_MS if sync == "approximate" else 0), topics=["points"]
            )
            for image_index in range(3):
                rig.publish_messages(stamp_ns + image_index * 33 * NS_PER_MS, topics=["camera_info", "image"])
            node.assert_becomes_true(lambda index=index: len(node.depths) == index + 1, "depth")
            assert get_stamp_ns(node.depths[-1]) == stamp_ns
    assert_shows_scene(node.depths[-1])
    assert node.wait_until_idle()


def test_newest_frame_is_published_under_overload_with_stalled_subscriber(launch_node, exit_stack):
    node, rig = launch_node(extrinsics=POSE)
    code = (
        "import rclpy, time; from sensor_msgs.msg import PointCloud2;"
        "rclpy.init(); n = rclpy.create_node('slow');"
        "n.create_subscription(PointCloud2, '/depth_completion/points', lambda _: None, 1); time.sleep(600)"
    )
    stalled_subscriber = exit_stack.enter_context(subprocess.Popen([sys.executable, "-c", code]))
    exit_stack.callback(stalled_subscriber.kill)
    node.assert_becomes_true(lambda: node.node.count_subscribers("/depth_completion/points"), "subscriber")
    wait_for_discovery(node, rig)
    stalled_subscriber.send_signal(signal.SIGSTOP)

    assert node.set_parameter(
        "output_scale", 0.9
    ).successful  # the first frame of a new size is slow on any machine
    for _ in range(300):
        rig.publish_messages(last_ns := time.time_ns())
    node.assert_becomes_true(
        lambda: node.depths and get_stamp_ns(node.depths[-1]) == last_ns, "depth of the newest frame"
    )
    assert node.wait_until_idle()
    assert int(node.diagnostics["dropped_superseded"]) > 0
    stamps = [get_stamp_ns(depth) for depth in node.depths]
    assert stamps == sorted(stamps)
    assert node.set_parameter("output_scale", 1).successful
    rig.start_streaming()
    for _ in range(10):
        assert_shows_scene(node.wait_for_depth())


def test_lifecycle_transitions_start_and_stop_depth(launch_node):
    node, rig = launch_node(autostart=False, wait_for_active=False)
    rig.publish_static_tf().start_streaming()
    node.assert_becomes_true(lambda: node.diagnostics.get("state") == "unconfigured", "status")
    assert not node.change_state("activate")
    assert node.change_state("configure") and not node.node.count_subscribers("/points")
    assert "clean up" in node.set_parameter("model", "default").reason
    for _ in range(2):
        assert node.change_state("activate")
        assert_shows_scene(node.wait_for_depth())
        assert node.change_state("deactivate")
        now_ns = time.time_ns()
        assert node.wait_until_idle() and node.diagnostics["state"] == "inactive"
        assert get_stamp_ns(node.depths[-1]) < now_ns
    assert node.change_state("cleanup") and node.set_parameter("device", "cpu").successful
    assert node.change_state("configure") and node.change_state("activate")
    assert_shows_scene(node.wait_for_depth())
    assert node.change_state("shutdown")
    assert node.process.stop() == 0 and "Traceback" not in node.log


def test_parameter_changes_are_validated_and_applied(launch_node):
    node, rig = launch_node(extrinsics=" ".join(map(str, POSE)), min_confidense=0.5)
    rig.start_streaming()
    node.assert_becomes_true(lambda: "did you mean min_confidence?" in node.log, "misspelling warning")

    request = DescribeParameters.Request(names=list(FIELDS))
    descriptors = {
        d.name: d for d in node.call_service(DescribeParameters, "describe_parameters", request).descriptors
    }
    assert all(descriptors[name].description for name in FIELDS)
    assert descriptors["min_confidence"].floating_point_range[0].to_value == 1

    for name, value, reason in [
        ("min_confidence", 1.5, "1.5"),
        ("min_confidence", 2, "from 0 to 1"),
        ("support_radius", float("nan"), "nan"),
        ("working_scale", 0.01, "0.05 to 1"),
        ("gather_scans", 2.5, "whole number from 1 to 8"),
        ("deskew", "no", "true or false"),
        ("sync", "fast", "nearest, approximate, exact"),
        ("extrinsics", [1.0, 2.0], "seven"),
        ("camera_info_file", "absent.yaml", "absent.yaml"),
        ("autostart", False, "read-only"),
    ]:
        result = node.set_parameter(name, value)
        assert not result.successful and reason in result.reason, (name, result.reason)

    valid_count = np.isfinite(get_pixels(node.wait_for_depth())).sum()
    assert node.set_parameter("min_confidence", 1).successful
    assert np.isfinite(get_pixels(node.wait_for_depth())).sum() < valid_count
    assert node.set_parameter("working_scale", 0.5).successful
    assert get_pixels(node.wait_for_depth()).shape == (120, 160)
    assert node.set_parameter("output_scale", 0.5).successful
    assert get_pixels(node.wait_for_depth()).shape == (60, 80)


@pytest.mark.parametrize(
    ("argument", "expected_text"),
    [
        ("model:=absent.safetensors", "absent.safetensors"),
        ("min_confidence:=7", "from 0 to 1"),
        ("extrinsics:=[0.1, 0, 0, 0, 0, 0, 1]", "decimal point"),
    ],
)
def test_invalid_parameter_at_startup_exits_with_one_line_error(find_executable, argument, expected_text):
    command = [find_executable("depth_completion_node"), "--ros-args", "-p", argument]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert expected_text in result.stderr.splitlines()[-1]
