"""Synchronization by message_filters, for `sync: approximate` and `sync: exact`."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.ros.conversion import convert_to_ros

_QUEUE_SIZE = 10
_MAX_STAMP_NS = (2**31 - 1) * 10**9


def import_message_filters(sync: str) -> Any:
    """Return the message_filters module. Raises InputError, naming the `sync` mode, if it is missing."""
    try:
        import message_filters
    except ImportError as error:
        raise InputError(
            f"sync is {sync}, and message_filters cannot be imported ({error}); install it, or use nearest."
        ) from error
    return message_filters


class MessageFiltersSynchronizer:
    """Forwards images and clouds to `pipeline`, followed by each set that message_filters matches."""

    def __init__(self, pipeline: Pipeline, sync: str) -> None:
        self._pipeline = pipeline
        self._sync = sync
        self._filters: dict[str, list[Any]] = {}  # for each camera: the image's, then each cloud topic's
        self._latest_stamps_ns: dict[str, list[int]] = {}
        for camera in pipeline.camera_pipelines:
            self._reset_filters(camera)

    def add_image(self, message: Any, camera: str) -> None:
        self._pipeline.add_image(message, camera=camera)
        settings = self._pipeline.camera_pipelines[camera].settings
        self._signal_filter(camera, 0, message, settings.get_exposure_ns(get_stamp_ns(message)))

    def add_cloud(self, message: Any, topic: str) -> None:
        self._pipeline.add_cloud(message, topic)
        index = 1 + self._pipeline.cloud_topics.index(topic)
        for camera in self._filters:
            self._signal_filter(camera, index, message, get_stamp_ns(message))

    def _reset_filters(self, camera: str) -> None:
        message_filters = import_message_filters(self._sync)
        filters = [message_filters.SimpleFilter() for _ in range(1 + len(self._pipeline.cloud_topics))]
        self._filters[camera] = filters
        self._latest_stamps_ns[camera] = [0] * len(filters)
        if self._sync == "exact":
            matcher = message_filters.TimeSynchronizer(filters, _QUEUE_SIZE)
        else:
            slop_s = self._pipeline.camera_pipelines[camera].settings.max_time_difference
            matcher = message_filters.ApproximateTimeSynchronizer(filters, _QUEUE_SIZE, slop_s)
        matcher.registerCallback(partial(self._on_match, camera))

    def _signal_filter(self, camera: str, index: int, message: Any, stamp_ns: int) -> None:
        if stamp_ns < self._latest_stamps_ns[camera][index]:  # the queues would keep only the later stamps
            self._reset_filters(camera)
        self._latest_stamps_ns[camera][index] = stamp_ns
        header = convert_to_ros(builders.build_header(min(max(stamp_ns, 0), _MAX_STAMP_NS), ""))
        self._filters[camera][index].signalMessage(SimpleNamespace(header=header, message=message))

    def _on_match(self, camera: str, image: Any, *clouds: Any) -> None:
        self._pipeline.add_match(image.message, [cloud.message for cloud in clouds], camera)
