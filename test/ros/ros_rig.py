"""A camera and a LiDAR in front of a known scene, and a probe on the node's outputs and services."""

import threading
import time
from collections import defaultdict, deque
from contextlib import suppress

import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import TransformStamped
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from rclpy.publisher import PublisherEventCallbacks
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from tf2_msgs.msg import TFMessage

from depth_completion_ros.cli.live.client import NodeClient
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.builders import get_pixels
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.ros.conversion import convert_to_ros

TIMEOUT_S = 90
CAMERA = Camera(160, 120, 120.0, 120.0, 79.5, 59.5)
WALL_M = 12.0
BOX_M = 5.0
# The LiDAR (x forward, z up) in the optical frame: 10 cm to the right of the camera, and 20 cm behind it.
POSE = [0.1, 0.0, -0.2, 0.5, -0.5, 0.5, 0.5]
ROTATION = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])
RELIABLE = QoSProfile(depth=10)
BEST_EFFORT = QoSProfile(depth=10, reliability=ReliabilityPolicy.BEST_EFFORT)
LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
BOX = np.s_[60:100, 30:70]


def build_ros_header(stamp_ns, frame_id):
    return convert_to_ros(builders.build_header(stamp_ns, frame_id))


def build_scene(wall_m=WALL_M):
    """Return the (H, W, 3) image and the (N, 3) LiDAR points in m, on every fourth row from row 48."""
    depth_m = np.full((CAMERA.height, CAMERA.width), wall_m)
    image = np.full((*depth_m.shape, 3), (40, 90, 200), np.uint8)
    depth_m[BOX], image[BOX] = BOX_M, (220, 30, 10)
    v, u = (grid.ravel() for grid in np.mgrid[48:120:4, 0:160:2])
    rays = np.stack([(u - CAMERA.cx) / CAMERA.fx, (v - CAMERA.cy) / CAMERA.fy, np.ones(len(u))], 1)
    return image, ((rays * depth_m[v, u, None] - POSE[:3]) @ ROTATION).astype(np.float32)


def assert_shows_scene(message, wall_m=WALL_M, tolerance=0.01):
    depth_m = get_pixels(message)
    np.testing.assert_allclose(np.median(depth_m[70:90, 40:60]), BOX_M, rtol=tolerance)
    np.testing.assert_allclose(np.median(depth_m[60:110, 90:150]), wall_m, rtol=tolerance)
    assert np.isnan(depth_m[:20]).all()


def build_transform(parent, child, pose, stamp_ns=0):
    transform = TransformStamped(header=build_ros_header(stamp_ns, parent), child_frame_id=child)
    translation, rotation = transform.transform.translation, transform.transform.rotation
    translation.x, translation.y, translation.z = map(float, pose[:3])
    rotation.x, rotation.y, rotation.z, rotation.w = map(float, pose[3:])
    return transform


def shift_lidar_clock(messages):
    messages["points"].header = build_ros_header(get_stamp_ns(messages["points"]) + 37 * 10**9, "lidar")


class SensorPublisher:
    """Publishes the scene at 10 Hz. `modify_messages` may edit each frame's messages, by topic, first."""

    def __init__(self, node):
        self.node = node
        self.image, self.points = build_scene()
        self.modify_messages = lambda messages: None
        self.publishers = {}
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._thread = None

    def advertise(self, qos=RELIABLE, **topics):
        """(Re)create the three publishers, as a driver does when it starts."""
        message_classes = {"camera_info": CameraInfo, "image": Image, "points": PointCloud2}
        with self._lock:
            for name, interface_class in message_classes.items():
                if name in self.publishers:
                    self.node.destroy_publisher(self.publishers[name])
                # Without handlers, the probe's executor holds nothing that is destroyed from this thread.
                no_callbacks = PublisherEventCallbacks(use_default_callbacks=False)
                self.publishers[name] = self.node.create_publisher(
                    interface_class, topics.get(name, name), qos, event_callbacks=no_callbacks
                )
        return self

    def publish_static_tf(self, *transforms):
        if "tf" not in self.publishers:
            self.publishers["tf"] = self.node.create_publisher(TFMessage, "/tf_static", LATCHED)
        self.publishers["tf"].publish(
            TFMessage(transforms=transforms or [build_transform("optical", "lidar", POSE)])
        )
        return self

    def build_messages(self, stamp_ns):
        return {
            "camera_info": CameraInfo(
                header=build_ros_header(stamp_ns, "optical"), **CAMERA.to_camera_info_fields()
            ),
            "image": convert_to_ros(builders.build_image(stamp_ns, "optical", self.image)),
            "points": convert_to_ros(builders.build_cloud_from_rows(stamp_ns, "lidar", self.points, "xyz")),
        }

    def publish_messages(self, stamp_ns, topics=None):
        messages = self.build_messages(stamp_ns)
        self.modify_messages(messages)
        with self._lock:
            for name, message in messages.items():
                if topics is None or name in topics:
                    self.publishers[name].publish(message)

    def start_streaming(self):
        def publish_periodically():
            while not self._stop.wait(0.1):
                self.publish_messages(time.time_ns())

        if "image" not in self.publishers:
            self.advertise()
        self._stop.clear()
        self._thread = threading.Thread(target=publish_periodically)
        self._thread.start()
        return self

    def stop_streaming(self):
        self._stop.set()
        if self._thread:
            self._thread.join()

    def reset_modifier(self):
        self.modify_messages = lambda messages: None


class NodeProbe(NodeClient):
    def __init__(self, process, stop, record_depth=True):
        super().__init__(process, stop)
        self.messages_by_output = defaultdict(lambda: deque(maxlen=500))
        self.depths = (
            self.record_output("~/depth/image") if record_depth else self.messages_by_output["~/depth/image"]
        )
        self._clients = {}

    def record_output(self, output):
        self.subscribe_to_output(output, lambda message: self.messages_by_output[output].append(message))
        return self.messages_by_output[output]

    @property
    def log(self):
        return "\n".join(self.process.log.copy())

    def assert_becomes_true(self, condition, description):
        assert self.wait_until(condition, TIMEOUT_S), (
            f"timed out waiting for {description}; the status is: {self.diagnostics}"
        )

    def retry_assertion(self, check):
        """Repeat `check` until it passes, since DDS does not signal the end of discovery."""

        def is_passing():
            with suppress(AssertionError):
                check()
                return True

        if not self.wait_until(is_passing, TIMEOUT_S):
            check()

    def wait_for_depth(self):
        """Return the first depth image whose stamp is later than this call."""
        now_ns = time.time_ns()
        self.assert_becomes_true(lambda: self.depths and get_stamp_ns(self.depths[-1]) > now_ns, "depth")
        return self.depths[-1]

    def wait_for_fault(self, *phrases):
        """Wait until one log line, and an error on /diagnostics, contain all `phrases`."""

        def has_all_phrases(text):
            return all(phrase in text for phrase in phrases)

        def is_error(status):
            return status.level == DiagnosticStatus.ERROR and has_all_phrases(status.message)

        self.assert_becomes_true(lambda: is_error(self.status), f"error with {phrases}")
        self.assert_becomes_true(
            lambda: any(map(has_all_phrases, self.log.splitlines())), f"log line with {phrases}"
        )

    def assert_no_depth(self):
        """Assert that five more clouds produce no depth. An earlier frame may still arrive, but only once."""
        now_ns = time.time_ns()
        self.wait_for_next_status()
        cloud_count = int(self.diagnostics["clouds_received"])
        self.assert_becomes_true(
            lambda: int(self.diagnostics["clouds_received"]) >= cloud_count + 5, "clouds"
        )
        stamps = [get_stamp_ns(depth) for depth in self.depths.copy()]
        assert max(stamps, default=0) < now_ns and len(set(stamps)) == len(stamps)

    def wait_for_recovery(self):
        self.assert_becomes_true(lambda: self.status.level != DiagnosticStatus.ERROR, "end of the error")
        assert_shows_scene(self.wait_for_depth())

    def _connect_to_service(self, interface_class, service):
        """A service drops its replies until it has discovered the client, so send no-op requests first."""
        client = self.node.create_client(interface_class, f"/depth_completion/{service}")
        self.assert_becomes_true(client.service_is_ready, service)
        no_op_request = (
            interface_class.Request(transition=Transition(label="none"))
            if interface_class is ChangeState
            else interface_class.Request()
        )
        self.assert_becomes_true(
            lambda: self.wait_until(client.call_async(no_op_request).done, 3), f"connection to {service}"
        )
        return client

    def call_service(self, interface_class, service, request):
        if service not in self._clients:
            self._clients[service] = self._connect_to_service(interface_class, service)
        client = self._clients[service]
        future = client.call_async(request)
        self.assert_becomes_true(future.done, f"reply of {service}")
        return future.result()

    def set_parameter(self, name, value):
        request = SetParameters.Request(parameters=[Parameter(name, value=value).to_parameter_msg()])
        return self.call_service(SetParameters, "set_parameters", request).results[0]

    def change_state(self, label):
        request = ChangeState.Request(transition=Transition(label=label))
        return self.call_service(ChangeState, "change_state", request).success
