"""One camera's publishers. An output is computed only while it has a subscriber."""

from typing import Any

from rclpy.node import Node
from rclpy.publisher import PublisherEventCallbacks
from rclpy.qos import DurabilityPolicy, QoSProfile
from tf2_msgs.msg import TFMessage

from depth_completion_ros.pipeline.outputs import topics
from depth_completion_ros.ros.conversion import convert_to_ros, get_message_class

# Reliable is compatible with every subscriber. With a short history, a slow one skips frames and cannot lag.
_OUTPUT_QOS = QoSProfile(depth=2)
_STATIC_TF_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class OutputPublishers:
    def __init__(self, node: Node, camera: str) -> None:
        self._node = node
        # The node reports QoS mismatches itself, and rclpy's event handlers slow every executor iteration.
        no_callbacks = PublisherEventCallbacks(use_default_callbacks=False)
        self._publishers = {
            name: node.create_publisher(
                get_message_class(output.message_type),
                topics.get_output_topic("~", camera, name),
                _OUTPUT_QOS,
                event_callbacks=no_callbacks,
            )
            for name, output in topics.OUTPUTS.items()
        }
        self.topics = [publisher.topic_name for publisher in self._publishers.values()]
        self._published_transform: Any = None
        self._tf_publisher: Any = None

    @property
    def has_subscribers(self) -> bool:
        return any(publisher.get_subscription_count() for publisher in self._publishers.values())

    def publish_frame(self, completed: topics.CompletedFrame) -> None:
        """Publish each subscribed output, and the output frame's static transform when it changes."""
        frame = completed.frame
        if frame.static_transform and (frame.static_transform, frame.frame_id) != self._published_transform:
            if self._tf_publisher is None:
                self._tf_publisher = self._node.create_publisher(TFMessage, "/tf_static", _STATIC_TF_QOS)
            self._tf_publisher.publish(convert_to_ros(topics.build_static_transform_message(frame)))
            self._published_transform = frame.static_transform, frame.frame_id
        for name, publisher in self._publishers.items():
            if publisher.get_subscription_count():
                publisher.publish(convert_to_ros(topics.OUTPUTS[name].build_message(completed)))

    def close(self) -> None:
        for publisher in filter(None, (*self._publishers.values(), self._tf_publisher)):
            self._node.destroy_publisher(publisher)
