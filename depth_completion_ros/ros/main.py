"""The `depth_completion_node` process."""

import os
import signal
import sys
import threading
import time
from typing import NoReturn

from depth_completion_ros.errors import InputError
from depth_completion_ros.ros.session import open_ros_session
from depth_completion_ros.utils.text import escape_control_characters

_STOP_TIMEOUT_S = 1.2
_SHUTDOWN_TIMEOUT_S = 3.0  # added once shutdown has begun; `ros2 launch` escalates to SIGTERM after 5 s


def _exit_immediately(status: int) -> NoReturn:
    """Skip interpreter teardown: an inference may be running, and unloading torch takes up to a second."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _enforce_stop_timeout(stop: threading.Event, shutdown_started: threading.Event) -> None:
    """Exit shortly after `stop` is set, even while the main thread is loading a model."""
    stop.wait()
    time.sleep(_STOP_TIMEOUT_S)
    if shutdown_started.is_set():  # if it is interrupted, DDS leaks its shared memory
        time.sleep(_SHUTDOWN_TIMEOUT_S)
    _exit_immediately(0)


def _run_node() -> None:
    # Importing torch takes seconds, so these imports follow the installation of the signal handlers.
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.impl.implementation_singleton import rclpy_implementation

    from depth_completion_ros.ros.node import DepthCompletionNode
    from depth_completion_ros.ros.reporter import forward_library_log

    with open_ros_session(sys.argv) as stop:
        shutdown_started = threading.Event()
        threading.Thread(target=_enforce_stop_timeout, args=(stop, shutdown_started), daemon=True).start()
        node = DepthCompletionNode()
        forward_library_log(node)
        try:
            node.start()
            executor = SingleThreadedExecutor()
            executor.add_node(node)
            while not stop.is_set():
                try:
                    executor.spin_once()  # the node's monitor timer ends each wait within 0.2 s
                except (rclpy_implementation.RCLError, UnicodeDecodeError) as error:
                    # rclpy raises for an invalid lifecycle transition, and for a string that is not UTF-8.
                    node.get_logger().warning(
                        f"ignored a request or message: {error}", throttle_duration_sec=5
                    )
        finally:
            shutdown_started.set()
            node.destroy_node()


def main() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # outside the ROS session, nothing needs cleanup
        signal.signal(signal_number, lambda *_: _exit_immediately(0))
    try:
        _run_node()
    except InputError as error:
        print(escape_control_characters(f"error: {error}"), file=sys.stderr)
        _exit_immediately(1)
    _exit_immediately(0)


if __name__ == "__main__":
    main()
