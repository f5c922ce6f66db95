"""The live ROS graph as a recording, so that `doctor` examines a vehicle and a bag in the same way."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rcl_interfaces.srv import GetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import parameter_value_to_python

from depth_completion_ros.cli.options import SourceOptions
from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.camera_settings import (
    PER_CAMERA_SETTINGS,
    derive_camera_names,
    prefix_camera_name,
)
from depth_completion_ros.pipeline.outputs.topics import OUTPUTS, get_output_topic
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.records import BuiltRecord, Record
from depth_completion_ros.recordings.unsupported_types import Sensor, describe_unsupported_type
from depth_completion_ros.ros.reporter import NODE_NAME, parse_status_faults, parse_status_name
from depth_completion_ros.ros.session import open_ros_session
from depth_completion_ros.ros.subscriptions import (
    SILENCE_TIMEOUT_S,
    AdaptiveSubscription,
    find_qos_mismatches,
)
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.faults import Fault

# DDS does not signal the end of discovery. Announcements come in bursts, and are repeated within 3 s.
_DISCOVERY_IDLE_S = 3.5
_FIRST_MESSAGE_TIMEOUT_S = 10.0
_RESPONSE_TIMEOUT_S = 30.0  # for the graph to stabilize, and for each response of a running node
_RETRY_PERIOD_S = 1.0
_POLL_PERIOD_S = 0.05
_SENSOR_TYPES: dict[str, Sensor] = {
    builders.IMAGE: "camera",
    builders.COMPRESSED_IMAGE: "camera",
    builders.CLOUD: "LiDAR",
}


class LiveGraph(Recording):
    """The topics that currently have a publisher. `read_records` subscribes to them for `duration_s`.

    `node_inputs` holds the topics and settings of the running depth completion node, if there is one.
    `note` states which settings are examined.
    """

    live = True

    def __init__(self, duration_s: float) -> None:
        super().__init__(Path("the ROS graph"))
        self._duration_s = duration_s
        self._stop = self._resources.enter_context(open_ros_session())
        self._node = rclpy.create_node("depth_completion_doctor")
        self._resources.callback(self._node.destroy_node)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        self._statuses: dict[str, dict[str, DiagnosticStatus]] = {}  # by node and camera
        self._silence_faults: list[Fault] = []
        self._node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 50)
        self._discover_graph()

    def rediscover(self) -> bool:
        """Repeat discovery if nodes or topics have appeared since the last one. Returns whether they have."""
        if self._stop.is_set() or self._list_entities() <= self._known_entities:
            return False
        self._discover_graph()
        return True

    @property
    def faults(self) -> list[Fault]:
        """The transport's faults, and those that running nodes report."""
        faults = [*self._node_faults, *self._silence_faults]
        for sensor in self._find_missing_sensors():
            data_name = "camera images" if sensor == "camera" else "PointCloud2"
            fix = ". ".join(describe_unsupported_type(self.other_topics, sensor, live=True))
            fix = fix or "start the driver or bag, with the same ROS_DOMAIN_ID as this shell"
            faults.append(Fault("no_publisher", f"no publisher of {data_name} on any topic", fix))
        faults += [fault for topic in self.topics for fault in find_qos_mismatches(self._node, topic)]
        for statuses in self._statuses.values():
            for camera, status in statuses.items():
                for fault in parse_status_faults(status):
                    faults.append(replace(fault, cause=prefix_camera_name(camera, fault.cause)))
        return list({fault.cause: fault for fault in faults}.values())

    def _read_stored(self, names: set[str], since_ns: int) -> Iterator[Record]:
        records: deque[Record] = deque()
        is_recording = False

        def on_message(name: str, message: Any) -> None:
            if is_recording or self.topics[name].type not in _SENSOR_TYPES:
                records.append(BuiltRecord(self.topics[name], time.time_ns(), lambda: message))

        subscriptions, sensors, required = [], [], []
        try:
            for name in names:
                type_name = self.topics[name].type
                latched = self.topics[name].latched or type_name == builders.CAMERA_INFO
                depth = 10 if type_name in _SENSOR_TYPES else 1000  # an IMU sends up to 1000 per second
                subscription = AdaptiveSubscription(
                    self._node, name, [type_name], partial(on_message, name), depth=depth, latched=latched
                )
                subscriptions.append(subscription)
                if type_name in _SENSOR_TYPES:
                    sensors.append(subscription)
                if type_name in _SENSOR_TYPES or latched:
                    required.append(subscription)
            # On a loaded machine, subscriptions take seconds to connect, which must not count as silence.
            self._spin_until(lambda: all(item.message_count for item in subscriptions), _DISCOVERY_IDLE_S)
            remaining_s = _FIRST_MESSAGE_TIMEOUT_S - _DISCOVERY_IDLE_S
            self._spin_until(lambda: all(item.message_count for item in required), remaining_s)
            is_recording = True
            deadline_s = time.monotonic() + self._duration_s
            while time.monotonic() < deadline_s and not self._stop.is_set():
                self._executor.spin_once(_POLL_PERIOD_S)
                while records:
                    yield records.popleft()
            timeout_s = min(self._duration_s, SILENCE_TIMEOUT_S)
            self._silence_faults = [fault for item in sensors if (fault := item.diagnose_silence(timeout_s))]
        finally:
            for subscription in subscriptions:
                subscription.close()

    def _spin_until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Return whether `condition` holds within `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() > deadline_s or self._stop.is_set():
                return False
            next_poll_s = time.monotonic() + _POLL_PERIOD_S
            while time.monotonic() < next_poll_s:
                self._executor.spin_once(_POLL_PERIOD_S)
        return True

    def _discover_graph(self) -> None:
        """Update `topics`, `node_inputs` and `note`."""

        def has_both_sensors() -> bool:
            self._update_topics()
            return not self._find_missing_sensors()

        self._wait_for_stable_graph()
        if not has_both_sensors() and self._spin_until(has_both_sensors, _DISCOVERY_IDLE_S):
            self._wait_for_stable_graph()  # a driver was still starting
        self._spin_until(lambda: self._find_nodes() <= self._statuses.keys(), _RESPONSE_TIMEOUT_S)
        self._known_entities = self._list_entities()
        self.node_inputs = SourceOptions()
        self._node_faults: list[Fault] = []
        self.note = "The default settings are examined, with the options given."
        nodes = sorted(self._find_nodes())  # a replayed bag may contain the status of another node
        try:
            if len(nodes) > 1:
                raise InputError(f"several nodes are running ({', '.join(nodes)})")
            if nodes:
                self._load_node_inputs(nodes[0])
                self.note = f"The settings of {nodes[0]} are examined, with the options given."
            else:
                self.note = f"No running node was found. {self.note}"
        except InputError as error:
            cause = f"The node's settings are unknown, so its faults may differ from this report's: {error}"
            fix = "give its topics and parameters as options, such as --points and --extrinsics"
            self._node_faults = [Fault("node_settings", cause, fix, blocking=False)]
        if nodes:
            self._update_topics()
        self.start_ns = time.time_ns()
        self.end_ns = self.start_ns + round(self._duration_s * 1e9)

    def _wait_for_stable_graph(self) -> None:
        """Wait until no new publisher or node has appeared for `_DISCOVERY_IDLE_S`."""
        node = self._node
        first_seen_s: dict[object, float] = {None: time.monotonic()}

        def is_stable() -> bool:
            topics = [(name, node.count_publishers(name)) for name, _ in node.get_topic_names_and_types()]
            for entity in (*topics, *node.get_node_names_and_namespaces()):
                first_seen_s.setdefault(entity, time.monotonic())
            return time.monotonic() - max(first_seen_s.values()) > _DISCOVERY_IDLE_S

        self._spin_until(is_stable, _RESPONSE_TIMEOUT_S)

    def _list_entities(self) -> set[tuple[str, str]]:
        self._update_topics()
        groups = {"topic": self.topics, "node": self._find_nodes(), "status": self._statuses}
        return {(group, name) for group, names in groups.items() for name in names}

    def _find_missing_sensors(self) -> list[Sensor]:
        present = {_SENSOR_TYPES.get(topic.type) for topic in self.topics.values()}
        return [sensor for sensor in dict.fromkeys(_SENSOR_TYPES.values()) if sensor not in present]

    def _find_nodes(self) -> set[str]:
        """Return the depth completion nodes, identified by their status, their name or their outputs."""
        nodes = set()
        for name, namespace in self._node.get_node_names_and_namespaces():
            node = f"{namespace.rstrip('/')}/{name}"
            publisher_counts = (self._node.count_publishers(f"{node}/{output}") for output in OUTPUTS)
            if node in self._statuses or name == NODE_NAME or all(publisher_counts):
                nodes.add(node)
        return nodes

    def _on_diagnostics(self, message: DiagnosticArray) -> None:
        for status in message.status:
            if names := parse_status_name(status):
                self._statuses.setdefault(names[0], {})[names[1]] = status

    def _update_topics(self) -> None:
        """List every topic that has a publisher, except the depth completion nodes' outputs."""
        self.topics.clear()
        nodes = {*self._statuses, *self._find_nodes()}
        cameras = [(node, camera) for node in nodes for camera in self._statuses.get(node, [""])]
        outputs = {get_output_topic(*camera, name) for camera in cameras for name in OUTPUTS}
        for name, _ in self._node.get_topic_names_and_types():
            for publisher in self._node.get_publishers_info_by_topic(name) if name not in outputs else ():
                self._add_topic(name, publisher.topic_type, 1)

    def _load_node_inputs(self, node: str) -> None:
        """Set `node_inputs` from `node`. Without its parameters, set only the topics, and raise."""
        if node not in self._statuses:
            raise InputError(f"{node} published nothing on /diagnostics in {_RESPONSE_TIMEOUT_S:g} s")
        cameras = {camera: self._parse_topics(status) for camera, status in self._statuses[node].items()}
        shared = next(iter(cameras.values()))
        cameras = {camera: topics for camera, topics in cameras.items() if "image" in topics}
        images = tuple(topics["image"][0] for topics in cameras.values())
        infos = tuple(topics["camera_info"][0] for topics in cameras.values() if "camera_info" in topics)
        self.node_inputs = SourceOptions(
            images=images,
            camera_infos=infos if len(infos) == len(images) else (),
            points=tuple(shared.get("points", ())),
            odometry=next(iter(shared.get("odometry", ())), None),
            twist=next(iter(shared.get("twist", ())), None),
            imu=next(iter(shared.get("imu", ())), None),
        )
        per_camera = [f"{camera}.{name}" for camera in cameras if camera for name in PER_CAMERA_SETTINGS]
        values = self._request_parameters(node, [*Settings.model_fields, *per_camera])
        overrides = {
            # The node derives its camera names before remapping, and the doctor after.
            name: {
                key: values[f"{camera}.{key}"] for key in PER_CAMERA_SETTINGS if f"{camera}.{key}" in values
            }
            for camera, name in zip(cameras, derive_camera_names(images) if images else (), strict=True)
        }
        settings = Settings(**{name: value for name, value in values.items() if "." not in name})
        self.node_inputs = replace(self.node_inputs, settings=settings, overrides=overrides)

    def _parse_topics(self, status: DiagnosticStatus) -> dict[str, list[str]]:
        """Return the node's input topics that still have a publisher, by input name."""
        return {
            entry.key.removeprefix("topic_"): entry.value.split()
            for entry in status.values
            if entry.key.startswith("topic_") and self.topics.keys() >= set(entry.value.split())
        }

    def _request_parameters(self, node: str, names: list[str]) -> dict[str, Any]:
        """Return those of the parameters `names` that are set on `node`."""
        client: Any = self._node.create_client(GetParameters, f"{node}/get_parameters")
        futures: list[Any] = []
        # A service drops its response until it has discovered the client, so the request is repeated.
        for _ in range(round(_RESPONSE_TIMEOUT_S / _RETRY_PERIOD_S)):
            if client.service_is_ready():
                futures.append(client.call_async(GetParameters.Request(names=names)))
            if self._spin_until(lambda: any(future.done() for future in futures), _RETRY_PERIOD_S):
                break
        self._node.destroy_client(client)
        response = next((future.result() for future in futures if future.done()), None)
        if response is None:
            raise InputError(f"{node} did not return its parameters in {_RESPONSE_TIMEOUT_S:g} s")
        if len(response.values) != len(names):
            raise InputError(f"{node} is of another version, with other parameters")
        values = zip(names, map(parameter_value_to_python, response.values), strict=True)
        return {name: value for name, value in values if value is not None}
