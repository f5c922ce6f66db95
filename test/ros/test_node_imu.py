"""The node deskews with an IMU, and the live `doctor` selects one of several."""

import json
import subprocess
import threading
import time

import numpy as np
import pytest

from depth_completion_ros.geometry import rigid
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import get_stamp_ns

YAW_RATE_RAD_S = 1.5
SCAN_DELAY_S = 0.09


@pytest.mark.parametrize(
    ("remappings", "imu_topic"),
    [({"imu": "/sensors/gyro"}, "/sensors/gyro"), ({"points": "/top/points"}, "/top/imu")],
    ids=["remapped", "beside the LiDAR"],
)
def test_node_deskews_with_best_effort_imu(launch_node, exit_stack, remappings, imu_topic):
    from ros_rig import BEST_EFFORT, BOX_M
    from sensor_msgs.msg import Imu

    from depth_completion_ros.ros.conversion import convert_to_ros

    node, rig = launch_node(remappings, check_alignment=False)
    publisher, stop = node.node.create_publisher(Imu, imu_topic, BEST_EFFORT), threading.Event()

    rng = np.random.default_rng(5)

    def publish_imu():
        while not stop.wait(0.01):
            imu = builders.build_imu(time.time_ns(), "lidar", (0, 0, YAW_RATE_RAD_S))
            publisher.publish(convert_to_ros(imu))

    def rotate_scan(messages):
        """Measure the points SCAN_DELAY_S before the exposure, which shifts them by 16 pixels."""
        rotation = rigid.exp(np.array([0, 0, 0, 0, 0, YAW_RATE_RAD_S * SCAN_DELAY_S]))[:3, :3]
        x, y, z = rotation @ rig.points.T + rng.normal(0, 0.002, (3, 1))
        times_s = np.linspace(-SCAN_DELAY_S - 0.001, -SCAN_DELAY_S, len(x))
        cloud = builders.build_cloud(get_stamp_ns(messages["image"]), "lidar", x=x, y=y, z=z, time=times_s)
        messages["points"] = convert_to_ros(cloud)
        messages["image"].data[0] = time.time_ns() // 10**8 % 256  # a moving camera repeats no image

    def assert_box_is_in_place():
        depth_m = builders.get_pixels(node.wait_for_depth())
        np.testing.assert_allclose(depth_m[80, [34, 65]], BOX_M, rtol=0.02)

    thread = threading.Thread(target=publish_imu)
    thread.start()
    exit_stack.callback(thread.join)
    exit_stack.callback(stop.set)
    rig.modify_messages = rotate_scan
    rig.advertise(points=remappings.get("points", "points")).publish_static_tf().start_streaming()
    node.assert_becomes_true(lambda: node.diagnostics.get("topic_imu") == imu_topic, "the IMU's topic")
    node.retry_assertion(assert_box_is_in_place)


def test_live_doctor_selects_the_imu_that_is_fixed_to_the_lidar(ros, exit_stack, find_executable, tmp_path):
    from ros_rig import BEST_EFFORT, POSE, SensorPublisher, build_transform
    from sensor_msgs.msg import Imu

    from depth_completion_ros.ros.conversion import convert_to_ros

    node = ros.create_node("sensors")
    exit_stack.callback(node.destroy_node)
    publishers = {name: node.create_publisher(Imu, f"/{name}/imu", BEST_EFFORT) for name in ("arm", "mast")}

    def publish_imus(messages):
        for name, publisher in publishers.items():
            imu = builders.build_imu(get_stamp_ns(messages["points"]), name, (0, 0, 0))
            publisher.publish(convert_to_ros(imu))

    rig = SensorPublisher(node)
    exit_stack.callback(rig.stop_streaming)
    rig.modify_messages = publish_imus
    links = build_transform("optical", "lidar", POSE), build_transform("lidar", "mast", [0, 0, 1, 0, 0, 0, 1])
    rig.publish_static_tf(*links).start_streaming()
    command = [find_executable("depth-completion"), "doctor", "--json", "--seconds", "3"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    report = json.loads(result.stdout)
    assert "/mast/imu" in report["topics"] and "/arm/imu" not in report["topics"], report
    assert report["healthy"] and "motion from the IMU" in result.stdout, report
