"""A subscription that adapts to its publishers' QoS and message type, and diagnoses a silent topic."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSCompatibility, QoSProfile, ReliabilityPolicy, qos_check_compatible
from rclpy.subscription import SubscriptionEventCallbacks
from rclpy.utilities import get_rmw_implementation_identifier

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages.builders import CLOUD
from depth_completion_ros.recordings import decoders
from depth_completion_ros.recordings.decoders.livox import read_livox
from depth_completion_ros.recordings.unsupported_types import get_decoder_advice
from depth_completion_ros.ros.conversion import convert_to_ros, get_message_class
from depth_completion_ros.utils.faults import Fault

SILENT_TOPIC_TEXT = "has a publisher, but no message has arrived"
SILENCE_TIMEOUT_S = 3.0  # discovery, or a gap between messages, may take this long
_RELIABLE = ReliabilityPolicy.RELIABLE
_BEST_EFFORT = ReliabilityPolicy.BEST_EFFORT


def get_large_message_advice() -> str:
    """Describe how the active middleware loses images and clouds, and the setting that prevents it."""
    middleware = get_rmw_implementation_identifier()
    if "cyclone" in middleware:
        return "Cyclone DDS loses large messages unless net.core.rmem_max and its socket buffer are 10 MB"
    if "zenoh" in middleware:
        return "Zenoh needs a router (rmw_zenohd), and drops large messages when a link is congested"
    return "best effort loses large messages unless the publisher uses config/fastdds.xml"


def find_qos_mismatches(node: Node, topic: str) -> list[Fault]:
    """Return a fault for each node whose subscriptions to `topic` are all incompatible with a publisher."""
    causes = set()
    subscribers = node.get_subscriptions_info_by_topic(topic)
    for publisher in node.get_publishers_info_by_topic(topic) if subscribers else ():
        for name in {subscriber.node_name for subscriber in subscribers}:
            profiles = (subscriber.qos_profile for subscriber in subscribers if subscriber.node_name == name)
            results = [qos_check_compatible(publisher.qos_profile, profile) for profile in profiles]
            if all(level == QoSCompatibility.ERROR for level, _ in results):
                reason = results[0][1].replace("ERROR: ", "").strip("; ")
                causes.add(f"{name} receives nothing from {publisher.node_name} ({reason})")
    fix = "subscribe with the publisher's reliability and durability, and without a deadline"
    return [
        Fault("qos_mismatch", f"mismatched QoS on {topic}: {cause}", fix, blocking=False)
        for cause in sorted(causes)
    ]


class _SubscriptionKey(NamedTuple):
    topic: str
    type_name: str
    reliability: ReliabilityPolicy
    durability: DurabilityPolicy = DurabilityPolicy.VOLATILE


class _PolledCallbackGroup(MutuallyExclusiveCallbackGroup):
    """Keeps its subscriptions out of the executor's wait set, so that their messages stay queued."""

    def can_execute(self, entity: Any) -> bool:
        return False


class AdaptiveSubscription:
    """One input topic. `refresh` resubscribes when its publishers have changed.

    `name` is unresolved, so remapping applies. `type_names` are the accepted types, such as
    'sensor_msgs/msg/Image'. `qos` is auto, reliable or best_effort. With `latched`, transient-local messages
    from before the subscription are received too. Of the resolved `candidate_topics`, the first that has a
    publisher is used. If `polled`, messages do not wake the executor, and `take_messages` delivers them.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        type_names: Sequence[str],
        callback: Callable[[Any], None],
        *,
        depth: int = 10,
        qos: str = "auto",
        latched: bool = False,
        polled: bool = False,
        candidate_topics: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.resolved_name = node.resolve_topic_name(name)
        self.message_count = 0
        self._node = node
        self._type_names = list(type_names)
        self._callback = callback
        self._depth = depth
        self._qos = qos
        self._latched = latched
        self._callback_group = _PolledCallbackGroup() if polled else None
        self._candidate_topics = candidate_topics or [self.resolved_name]
        self._subscriptions: dict[_SubscriptionKey, Any] = {}
        self._offered_qos: list[QoSProfile] = []
        self._last_activity_s = time.monotonic()
        self.refresh()

    @property
    def topic(self) -> str:
        return self._key.topic

    @property
    def description(self) -> str:
        type_name = self._key.type_name.rpartition("/")[2]
        return f"{self.topic} ({type_name}, {self._key.reliability.name.lower()})"

    def refresh(self) -> None:
        """Match the current publishers. A subscription that still matches is kept, with its queue."""
        topic, publishers = self._find_publishers()
        if publishers and not self._offered_qos:
            self._last_activity_s = time.monotonic()  # a new publisher restarts the silence timeout
        self._offered_qos = [publisher.qos_profile for publisher in publishers]
        offered_types = {publisher.topic_type for publisher in publishers}
        type_name = next(name for name in self._type_names if name in offered_types or not publishers)
        # Start reliable, so that a bag's first messages are not lost while resubscribing.
        is_reliable = all(qos.reliability != _BEST_EFFORT for qos in self._offered_qos)
        if self._qos != "auto":
            is_reliable = self._qos == "reliable"
        self._key = _SubscriptionKey(topic, type_name, _RELIABLE if is_reliable else _BEST_EFFORT)
        keys = {self._key}
        # A volatile subscription matches every publisher. Latched messages need a second, reliable one.
        transient_local = DurabilityPolicy.TRANSIENT_LOCAL
        if self._latched and any(qos.durability == transient_local for qos in self._offered_qos):
            keys.add(_SubscriptionKey(topic, type_name, _RELIABLE, transient_local))
        for key in self._subscriptions.keys() - keys:
            self._node.destroy_subscription(self._subscriptions.pop(key))
        for key in keys - self._subscriptions.keys():
            self._subscriptions[key] = self._subscribe(key)

    def take_messages(self) -> None:
        """Pass the queued messages, at most `depth`, to the callback."""
        for subscription in self._subscriptions.values():
            with subscription.handle:
                for _ in range(self._depth):
                    if not (taken := subscription.handle.take_message(subscription.msg_type, False)):
                        break
                    self._on_message(taken[0])

    def close(self) -> None:
        while self._subscriptions:
            self._node.destroy_subscription(self._subscriptions.popitem()[1])

    def diagnose_silence(self, timeout_s: float = SILENCE_TIMEOUT_S) -> Fault | None:
        """Return the probable cause if no message has arrived for `timeout_s`, and otherwise None."""
        if time.monotonic() - self._last_activity_s < timeout_s:
            return None
        if not self._offered_qos:
            return self._diagnose_missing_publisher()
        fix = "check that the sensor or bag is running"
        if self._key.reliability == _BEST_EFFORT:
            fix += f"; {get_large_message_advice()}"
        elif all(qos.reliability == _BEST_EFFORT for qos in self._offered_qos):
            cause = f"mismatched QoS on {self.topic}: its publisher is best effort, and qos is reliable"
            return Fault("qos_mismatch", cause, "set qos to auto")
        return Fault("silent_input", f"{self.topic} {SILENT_TOPIC_TEXT} for over {timeout_s:g} s", fix)

    def _diagnose_missing_publisher(self) -> Fault:
        expected_types = " or ".join(name.rpartition("/")[2] for name in self._type_names)
        cause = f"no publisher on {self.topic}"
        if publishers := self._node.get_publishers_info_by_topic(self.topic):
            cause = f"{self.topic} carries {publishers[0].topic_type}, not {expected_types}"
            if advice := get_decoder_advice(publishers[0].topic_type, live=True):
                return Fault("no_publisher", cause, advice.text)
        output_prefix = self._node.resolve_topic_name("~") + "/"
        alternatives = [
            topic
            for topic, type_names in sorted(self._node.get_topic_names_and_types())
            if set(self._type_names) & set(type_names)
            and not topic.startswith(output_prefix)
            and self._node.count_publishers(topic)
        ]
        fix = f"start a driver or bag that publishes {expected_types}, with the same ROS_DOMAIN_ID"
        if alternatives:
            fix = f"remap {self.name} to one of {', '.join(alternatives[:6])}"
        return Fault("no_publisher", cause, fix)

    def _find_publishers(self) -> tuple[str, list[Any]]:
        """Return the first candidate topic that has publishers of an accepted type, and those publishers."""
        for topic in self._candidate_topics:
            publishers = self._node.get_publishers_info_by_topic(topic)
            for type_name in {publisher.topic_type for publisher in publishers}.difference(self._type_names):
                if CLOUD in self._type_names and decoders.find_format(type_name) is decoders.LIVOX:
                    with suppress(ImportError, AttributeError):  # accepted only if its package is installed
                        get_message_class(type_name)
                        self._type_names.append(type_name)
            if publishers := [info for info in publishers if info.topic_type in self._type_names]:
                return topic, publishers
        return self._candidate_topics[0], []

    def _subscribe(self, key: _SubscriptionKey) -> Any:
        return self._node.create_subscription(
            get_message_class(key.type_name),
            self.name if key.topic == self.resolved_name else key.topic,  # avoids remapping twice
            self._on_message,
            QoSProfile(depth=self._depth, reliability=key.reliability, durability=key.durability),
            callback_group=self._callback_group,
            raw=CLOUD in self._type_names and key.type_name != CLOUD,  # rclpy deserializes Livox slowly
            # rclpy would warn of a QoS mismatch that the next refresh resolves.
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
        )

    def _on_message(self, message: Any) -> None:
        if isinstance(message, bytes):
            try:
                message = convert_to_ros(read_livox(message))
            except InputError as error:
                self._node.get_logger().warning(f"{self.topic}: {error}", throttle_duration_sec=5)
                return
        self.message_count += 1
        self._last_activity_s = time.monotonic()
        self._callback(message)
