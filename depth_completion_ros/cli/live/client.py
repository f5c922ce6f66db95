"""A client of the node's topics, for the demo, the benchmark, the soak test and the tests."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.executors import SingleThreadedExecutor
from sensor_msgs.msg import CameraInfo, Image, PointCloud2

from depth_completion_ros.cli.live.node_process import LoggedProcess, start_node
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.outputs.topics import OUTPUTS, get_output_topic
from depth_completion_ros.ros.conversion import convert_to_ros, get_message_class
from depth_completion_ros.ros.reporter import NODE_NAME, parse_status_name
from depth_completion_ros.ros.session import isolate_ros_domain, open_ros_session

IDENTITY_POSE = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]
_ACTIVATION_TIMEOUT_S = 300


class NodeClient:
    """A ROS node that spins on a thread inside a `with` block, and tracks the status of the node `process`.

    Setting `stop` makes every wait raise KeyboardInterrupt.
    """

    def __init__(self, process: LoggedProcess, stop: threading.Event) -> None:
        self.process = process
        self.stop = stop
        self.status = DiagnosticStatus()
        self.camera_statuses: dict[str, DiagnosticStatus] = {}
        self.node = rclpy.create_node("depth_completion_client")
        self.node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 10)
        self._is_closed = False
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self.node)
        self._thread = threading.Thread(target=self._spin, daemon=True)

    def __enter__(self) -> "NodeClient":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        self._thread.join()
        self._executor.shutdown()
        self.node.destroy_node()

    @property
    def diagnostics(self) -> dict[str, str]:
        """The key-value pairs of the latest status."""
        return {entry.key: entry.value for entry in self.status.values}

    def subscribe_to_output(self, output: str, callback: Callable[[Any], None], camera: str = "") -> None:
        """Subscribe to an `output` such as '~/depth/image'. `callback` runs on the client's thread."""
        name = output.removeprefix("~/")
        topic = get_output_topic(f"/{NODE_NAME}", camera, name)
        self.node.create_subscription(get_message_class(OUTPUTS[name].message_type), topic, callback, 10)

    def wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Return whether `condition` holds within `timeout_s`. Raises InputError if the node exits."""
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            if self.stop.wait(0.01):
                raise KeyboardInterrupt
            self.process.require_running()
            if time.monotonic() > deadline_s:
                return False
        return True

    def wait_until_active(self) -> None:
        """Raises InputError if the node reports an error or times out before it is active."""
        self.wait_until(
            lambda: self.diagnostics.get("state") == "active" or self.status.level == DiagnosticStatus.ERROR,
            _ACTIVATION_TIMEOUT_S,
        )
        if self.diagnostics.get("state") != "active":
            raise InputError(self.status.message or "the node did not respond over DDS on loopback")

    def wait_for_next_status(self, timeout_s: float = 60) -> None:
        previous_status = self.status
        self.wait_until(lambda: self.status is not previous_status, timeout_s)

    def wait_until_idle(self, timeout_s: float = 60) -> bool:
        """Wait for a status, newer than this call, in which every received cloud is published or dropped."""

        def is_idle() -> bool:
            counts = self.diagnostics
            processed_count = int(counts["clouds_published"]) + int(counts["clouds_dropped"])
            return processed_count == int(counts["clouds_received"])

        self.wait_for_next_status(timeout_s)  # this one may predate the call
        self.wait_for_next_status(timeout_s)
        return self.wait_until(is_idle, timeout_s)

    def _spin(self) -> None:
        while not self._is_closed:
            self._executor.spin_once(0.1)

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        for status in message.status:
            if names := parse_status_name(status):
                self.status = self.camera_statuses[names[1]] = status


@contextmanager
def run_isolated_node(parameters: Mapping[str, Any], **options: Any) -> Iterator[NodeClient]:
    """Run the node in a private ROS domain, and yield a client. `options` are those of `start_node`."""
    isolate_ros_domain()
    with (
        start_node(parameters, **options) as process,
        open_ros_session() as stop,
        NodeClient(process, stop) as client,
    ):
        yield client


def build_frame_messages(image: np.ndarray, camera: Camera, points: np.ndarray) -> list[Any]:
    """Return the CameraInfo, Image and PointCloud2 for `FramePublisher`.

    `image` is (H, W, 3) uint8 RGB. `points` is (N, 3) in m, in the optical frame.
    """
    x, y, z = points.T
    return [
        convert_to_ros(builders.build_camera_info(0, "camera_optical", **camera.to_camera_info_fields())),
        convert_to_ros(builders.build_image(0, "camera_optical", image)),
        convert_to_ros(builders.build_cloud(0, "lidar", x=x, y=y, z=z, intensity=np.zeros_like(x))),
    ]


class FramePublisher:
    """Publishes the result of `build_frame_messages` to a node whose extrinsics are IDENTITY_POSE."""

    def __init__(self, client: NodeClient) -> None:
        topics = ((CameraInfo, "camera_info"), (Image, "image"), (PointCloud2, "points"))
        self._publishers = [client.node.create_publisher(*topic, 10) for topic in topics]

    def has_subscribers(self) -> bool:
        return all(publisher.get_subscription_count() for publisher in self._publishers)

    def publish_frame(self, messages: list[Any], stamp_ns: int) -> None:
        for publisher, message in zip(self._publishers, messages, strict=True):
            message.header = convert_to_ros(builders.build_header(stamp_ns, message.header.frame_id))
            publisher.publish(message)
