"""Fixtures that start the installed node as a process, and communicate with it over DDS."""

import os
import shutil
import sysconfig
import threading
from contextlib import ExitStack
from functools import partial

import pytest

from depth_completion_ros.cli.live.node_process import start_node
from depth_completion_ros.ros.session import use_large_message_profile


@pytest.fixture(scope="session")
def ros():
    """The initialized rclpy module."""
    rclpy = pytest.importorskip("rclpy", reason="needs ROS 2: `make venv` installs it")
    use_large_message_profile()
    rclpy.init(args=[], signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
    yield rclpy
    rclpy.try_shutdown()


@pytest.fixture(scope="session")
def find_executable():
    """A function that returns the path of an installed console script."""

    def find_path(name):
        path = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
        assert path, f"{name} is not installed: run `make venv`, or source the workspace"
        return path

    return find_path


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


def start_node_with_probe(
    exit_stack,
    find_executable,
    remappings=None,
    command=None,
    wait_for_active=True,
    record_depth=True,
    **parameters,
):
    """Start the node with `parameters`. Returns its `NodeProbe`, and an idle `SensorPublisher`."""
    from ros_rig import NodeProbe, SensorPublisher

    command = command or [find_executable("depth_completion_node")]
    process = start_node({"model": "classical", **parameters}, remappings, command=command, on_line=print)
    exit_stack.enter_context(process)
    node = exit_stack.enter_context(NodeProbe(process, threading.Event(), record_depth))
    rig = SensorPublisher(node.node)
    exit_stack.callback(rig.stop_streaming)
    if wait_for_active:
        node.assert_becomes_true(lambda: node.diagnostics.get("state") == "active", "activation")
    return node, rig


@pytest.fixture
def launch_node(ros, find_executable, exit_stack):
    """`start_node_with_probe`, with cleanup at the end of the test."""
    return partial(start_node_with_probe, exit_stack, find_executable)


@pytest.fixture(scope="class")
def streaming_node(ros, find_executable):
    """The probe and the sensors of a node that publishes depth, shared by the tests of a class."""
    with ExitStack() as stack:
        node, rig = start_node_with_probe(stack, find_executable)
        rig.publish_static_tf().start_streaming()
        node.wait_for_depth()
        yield node, rig
