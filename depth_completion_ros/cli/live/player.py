"""Replay of a recording onto topics."""

import threading
import time
from collections.abc import Callable, Collection

from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rosgraph_msgs.msg import Clock

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.records import Record
from depth_completion_ros.ros.conversion import convert_to_ros, get_message_class

_LOOP_DELAY_S = 0.1
_DISCOVERY_DELAY_S = 0.7  # a subscriber may discover a publisher later than the publisher discovers it
_MAX_LAG_S = 0.25  # beyond this lag, the schedule shifts, which avoids a burst of messages
_CLOCK_PERIOD_S = 0.01


class RecordingPlayer:
    """Publishes the serialized messages of `topics` reliably, until `stop` is set. `clock` adds /clock."""

    def __init__(
        self, recording: Recording, stop: threading.Event, topics: Collection[str], clock: bool = False
    ) -> None:
        self.corrupt_message_count = 0
        self._recording = recording
        self._stop = stop
        self._node = Node("depth_completion_player")
        self._publishers = {}
        for name in topics:
            topic = recording.topics[name]
            durability = DurabilityPolicy.TRANSIENT_LOCAL if topic.latched else DurabilityPolicy.VOLATILE
            qos = QoSProfile(depth=100 if topic.latched else 10, durability=durability)
            self._publishers[name] = self._node.create_publisher(get_message_class(topic.type), name, qos)
        self._clock_publisher = self._node.create_publisher(Clock, "/clock", 1) if clock else None

    def has_subscribers(self, topics: Collection[str]) -> bool:
        return all(self._publishers[name].get_subscription_count() for name in topics)

    def wait_for_subscribers(self, topics: Collection[str]) -> None:
        """Return `_DISCOVERY_DELAY_S` after each of `topics` has a subscriber, or when stopped."""
        while not (self.has_subscribers(topics) or self._stop.is_set()):
            self._stop.wait(0.05)
        self._stop.wait(_DISCOVERY_DELAY_S)

    def play_once(self, rate: float, on_record: Callable[[Record], None]) -> None:
        """Replay at `rate` times the recorded speed. `on_record` runs before each message, and may block."""
        origin_s = None  # the monotonic time that corresponds to the recording's start
        for record in self._recording.read_records(self._publishers):
            on_record(record)
            try:
                data = record.get_cdr()
            except InputError:
                self.corrupt_message_count += 1
                continue
            elapsed_s = (record.time_ns - self._recording.start_ns) * 1e-9 / rate
            if origin_s is None or time.monotonic() - origin_s - elapsed_s > _MAX_LAG_S:
                origin_s = time.monotonic() - elapsed_s
            while (delay_s := origin_s + elapsed_s - time.monotonic()) > 0 and not self._stop.is_set():
                self._publish_clock(record.time_ns - round(delay_s * rate * 1e9))
                self._stop.wait(min(delay_s, _CLOCK_PERIOD_S) if self._clock_publisher else delay_s)
            if self._stop.is_set():
                return
            self._publish_clock(record.time_ns)
            self._publishers[record.topic.name].publish(bytes(data))
        self._stop.wait(_LOOP_DELAY_S)

    def wait_for_acknowledgments(self) -> None:
        """Wait up to 0.5 s for each topic: unacknowledged messages are lost with their publisher."""
        for publisher in self._publishers.values():
            if not self._stop.is_set():
                publisher.wait_for_all_acked(Duration(seconds=0.5))

    def _publish_clock(self, time_ns: int) -> None:
        if self._clock_publisher:
            stamp = convert_to_ros(builders.build_header(time_ns, "").stamp)
            self._clock_publisher.publish(Clock(clock=stamp))
