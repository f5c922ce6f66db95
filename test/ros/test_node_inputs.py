"""The node's subscriptions find TF in a robot's namespace, and read Livox's own message."""

import struct
import time

import numpy as np
import pytest


@pytest.fixture
def create_subscriptions(ros, exit_stack):
    """A function of the parameters that returns a node in /fleet/robot, its messages, and `spin_until`."""
    from rclpy.executors import SingleThreadedExecutor

    from depth_completion_ros.pipeline.pipeline import Pipeline
    from depth_completion_ros.ros.inputs import InputSubscriptions
    from depth_completion_ros.ros.parameters import Parameters

    def create_node(**parameters):
        node, values = ros.create_node("inputs", namespace="/fleet/robot"), Parameters(**parameters)
        exit_stack.callback(node.destroy_node)
        images = [node.resolve_topic_name(name) for name in values.image_topics]
        pipeline, executor = Pipeline(image_topics=images, live=True), SingleThreadedExecutor()
        executor.add_node(node)
        received = {"clouds": [], "links": set()}
        pipeline.add_cloud = lambda message, topic: received["clouds"].append(message)
        pipeline.add_tf = lambda message, static: received["links"].add(
            (message.transforms[0].child_frame_id, static)
        )
        inputs = InputSubscriptions(node, pipeline, values, lambda: None)

        def spin_until(condition, on_iteration=lambda: None):
            deadline_s = time.monotonic() + 60
            while not condition():
                assert time.monotonic() < deadline_s, received
                inputs.refresh()
                on_iteration()
                executor.spin_once(0.05)

        return node, received, spin_until

    return create_node


def test_tf_is_read_only_from_node_and_sensor_namespaces(create_subscriptions):
    from ros_rig import LATCHED, POSE, TFMessage, build_transform

    node, received, spin_until = create_subscriptions(image_topics=["/car/camera/image"])
    expected_topics = ["/tf_static", "/fleet/robot/tf_static", "/fleet/tf_static", "/car/tf_static"]
    for topic in ("/fleet/other/tf_static", *expected_topics):
        node.create_publisher(TFMessage, topic, LATCHED).publish(
            TFMessage(transforms=[build_transform("a", topic, POSE)])
        )
    spin_until(lambda: len(received["links"]) >= len(expected_topics))
    assert received["links"] == {(topic, True) for topic in expected_topics}
    assert not node.count_subscribers("/fleet/other/tf_static")


def test_livox_message_is_converted_to_cloud(ros, exit_stack, create_subscriptions, monkeypatch):
    from std_msgs.msg import String

    from depth_completion_ros.messages.cloud import Cloud
    from depth_completion_ros.recordings import decoders

    # Livox's package is not find_executable, so its bytes are published under another type's name.
    monkeypatch.setattr(decoders, "LIVOX", decoders.LIVOX._replace(stored_types="std_msgs/msg/String"))
    data = b"\0\1\0\0" + struct.pack("<iII4sQIxxxxI", 7, 5, 4, b"mid", 0, 2, 2)
    data += struct.pack("<I3f4xI3f3x", 0, 1, 2, 3, 10**7, 4, 5, 6)
    _, received, spin_until = create_subscriptions()
    context = ros.Context()  # one participant cannot have two types on a topic
    context.init(args=[], initialize_logging=False)
    exit_stack.callback(context.try_shutdown)
    driver = ros.create_node("driver", context=context)
    exit_stack.callback(driver.destroy_node)
    publisher = driver.create_publisher(String, "/fleet/robot/points", 10)
    spin_until(lambda: received["clouds"], lambda: publisher.publish(data))
    cloud = Cloud(received["clouds"][0])
    assert (cloud.stamp_ns, cloud.frame_id) == (7 * 10**9 + 5, "mid")
    assert np.array_equal(cloud.get_points(), [[1, 2, 3], [4, 5, 6]])
