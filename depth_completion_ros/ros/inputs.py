"""The node's subscriptions, connected to the pipeline."""

from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from rclpy.node import Node

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.ros.parameters import Parameters
from depth_completion_ros.ros.subscriptions import AdaptiveSubscription
from depth_completion_ros.ros.synchronizer import MessageFiltersSynchronizer

_IMU_QUEUE_DEPTH = 1000  # one second of the fastest IMUs


def resolve_camera_info_topics(node: Node, parameters: Parameters) -> list[tuple[str, list[str]]]:
    """Return each camera's CameraInfo subscription name and its resolved candidate topics, if any.

    Raises InputError if several cameras would share one topic.
    """
    if parameters.camera_info_topics:
        return [(name, []) for name in parameters.camera_info_topics]
    # By image_transport's convention, camera_info is in the namespace of the image topic.
    images = [node.resolve_topic_name(name).removesuffix("/compressed") for name in parameters.image_topics]
    siblings = [image.rpartition("/")[0] + "/camera_info" for image in images]
    if len(siblings) == 1:
        resolved = node.resolve_topic_name("camera_info")
        is_remapped = resolved != node.resolve_topic_name("camera_info", only_expand=True)
        return [("camera_info", [resolved] if is_remapped else [*siblings, resolved])]
    cameras = zip(siblings, parameters.camera_settings.values(), strict=True)
    required = [topic for topic, settings in cameras if not settings.camera_info_file]
    if len(set(required)) < len(required):
        cause = f"several cameras would share {max(required, key=required.count)}"
        raise InputError(cause, "list one topic for each camera in camera_info_topics.")
    return [(topic, []) for topic in siblings]


def _list_imu_candidates(node: Node, cloud_topic: str) -> list[str]:
    """Return the remapped `imu` topic, or else the conventional ones, in descending order of preference."""
    resolved = node.resolve_topic_name("imu")
    if resolved != node.resolve_topic_name("imu", only_expand=True):
        return [resolved]
    return [resolved, cloud_topic.rpartition("/")[0] + "/imu", node.resolve_topic_name("imu/data")]


class InputSubscriptions:
    """Subscribes once to each input topic, adds each message to `pipeline`, and then calls `on_message`."""

    def __init__(
        self, node: Node, pipeline: Pipeline, parameters: Parameters, on_message: Callable[[], None]
    ) -> None:
        self._node = node
        self._pipeline = pipeline
        self._on_message = on_message
        self._subscriptions: list[AdaptiveSubscription] = []
        self._images: dict[str, AdaptiveSubscription] = {}
        self._camera_infos: dict[str, AdaptiveSubscription] = {}
        self._tf_topics: set[str] = set()
        sync, qos = parameters.sync, parameters.qos
        sink = pipeline if sync == "nearest" else MessageFiltersSynchronizer(pipeline, sync)
        info_topics = resolve_camera_info_topics(node, parameters)
        for index, (camera, camera_pipeline) in enumerate(pipeline.camera_pipelines.items()):
            self._images[camera] = self._subscribe(
                parameters.image_topics[index],
                [builders.IMAGE, builders.COMPRESSED_IMAGE],
                partial(sink.add_image, camera=camera),
                qos=qos,
                candidate_topics=[camera_pipeline.image_topic, f"{camera_pipeline.image_topic}/compressed"],
            )
            name, candidates = info_topics[index]
            add_info = partial(pipeline.add_camera_info, camera=camera)
            self._camera_infos[camera] = self._subscribe(
                name, [builders.CAMERA_INFO], add_info, latched=True, candidate_topics=candidates
            )
        self._clouds = [
            self._subscribe(name, [builders.CLOUD], partial(sink.add_cloud, topic=topic), qos=qos)
            for name, topic in zip(parameters.points_topics, pipeline.cloud_topics, strict=True)
        ]
        twist_types = [builders.TWIST, builders.TWIST_WITH_COVARIANCE]
        self._odometry = self._subscribe("odometry", [builders.ODOMETRY], pipeline.add_motion, depth=100)
        self._twist = self._subscribe("twist", twist_types, pipeline.add_motion, depth=100)
        # Waking rclpy's executor costs several times more than reading a message, so the IMU is polled.
        self._imu = AdaptiveSubscription(
            node,
            "imu",
            [builders.IMU],
            pipeline.add_motion,
            depth=_IMU_QUEUE_DEPTH,
            qos="best_effort",
            polled=True,
            candidate_topics=_list_imu_candidates(node, pipeline.cloud_topics[0]),
        )
        self._subscriptions.append(self._imu)
        for namespace in ("", node.get_namespace().rstrip("/")):
            self._subscribe_to_tf(f"{namespace}/tf")
            self._subscribe_to_tf(f"{namespace}/tf_static")

    @property
    def description(self) -> str:
        sensors = (*self._images.values(), *self._camera_infos.values(), *self._clouds)
        return ", ".join(subscription.description for subscription in sensors)

    def take_imu_messages(self) -> None:
        """Add the queued Imu messages to the pipeline. Call it before `Pipeline.pop_ready_frames`."""
        self._imu.take_messages()

    def refresh(self) -> None:
        """Adapt to the current publishers, and record a fault for each required topic that is silent."""
        self.take_imu_messages()
        self._discover_tf_topics()
        for subscription in self._subscriptions:
            previous_description = subscription.description
            subscription.refresh()
            if subscription.description != previous_description:
                self._node.get_logger().info(f"{subscription.name}: subscribed to {subscription.description}")
        cloud_faults = {cloud: cloud.diagnose_silence() for cloud in self._clouds}
        for camera, camera_pipeline in self._pipeline.camera_pipelines.items():
            image, info, recorder = self._images[camera], self._camera_infos[camera], camera_pipeline.recorder
            # One CameraInfo message, or a file, is sufficient.
            is_calibrated = recorder.received["camera_info"] or camera_pipeline.settings.camera_info_file
            info_fault = None if is_calibrated else info.diagnose_silence()
            faults = {image: image.diagnose_silence(), **cloud_faults, info: info_fault}
            for subscription, fault in faults.items():
                recorder.update_check_status("silence", fault, subscription.resolved_name)

    def get_active_topics(self, camera: str) -> dict[str, str]:
        """Return the `topic_*` entries of /diagnostics: `camera`'s inputs that have received a message."""
        subscriptions = {
            "topic_image": [self._images[camera]],
            "topic_camera_info": [self._camera_infos[camera]],
            "topic_odometry": [self._odometry],
            "topic_twist": [self._twist],
            "topic_imu": [self._imu],
            "topic_points": self._clouds,
        }
        return {
            key: topics
            for key, group in subscriptions.items()
            if (topics := " ".join(item.topic for item in group if item.message_count))
        }

    def close(self) -> None:
        for subscription in self._subscriptions:
            subscription.close()

    def _discover_tf_topics(self) -> None:
        """A robot in a fleet publishes TF in the namespace of its node or of its sensors."""
        sensor_topics = (subscription.topic for subscription in (*self._images.values(), *self._clouds))
        names = map(PurePosixPath, (self._node.get_fully_qualified_name(), *sensor_topics))
        for namespace in {parent for name in names for parent in name.parents}:
            for topic in {str(namespace / "tf"), str(namespace / "tf_static")} - self._tf_topics:
                if self._node.count_publishers(topic):
                    self._subscribe_to_tf(topic)

    def _subscribe_to_tf(self, name: str) -> None:
        """If the user has remapped /tf or /tf_static, its namespaced variants are skipped."""
        root_name = "/" + name.rpartition("/")[2]
        is_remapped = self._node.resolve_topic_name(root_name) != root_name
        if name not in self._tf_topics and (name == root_name or not is_remapped):
            is_static = root_name == "/tf_static"
            add_tf = partial(self._pipeline.add_tf, static=is_static)
            self._subscribe(name, [builders.TF], add_tf, depth=100, latched=is_static)
        self._tf_topics.add(name)

    def _subscribe(
        self, name: str, type_names: list[str], add_message: Callable[[Any], None], **options: Any
    ) -> AdaptiveSubscription:
        def handle_message(message: Any) -> None:
            add_message(message)
            self._on_message()

        self._subscriptions.append(
            AdaptiveSubscription(self._node, name, type_names, handle_message, **options)
        )
        return self._subscriptions[-1]
