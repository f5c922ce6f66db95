"""Selection of the Imu topic that measures the LiDAR's rotation."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import chain, islice
from os.path import commonpath
from typing import Any

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.transforms import TransformBuffer
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import get_frame_id, get_stamp_ns, get_transform_values
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.records import Record

_ACCELEROMETER_TOPIC = re.compile(r"(^|[/_])accel(erometer)?([/_]|$)", re.I)  # such as a RealSense's
_RAW_TOPIC = re.compile(r"(^|[/_])(raw|uncalibrated)([/_]|$)", re.I)  # before bias correction
_SURVEY_DURATION_NS = 2 * 10**9
_MAX_STATIC_TF_MESSAGES = 16


def select_best_imu(
    recording: Recording, imus: Sequence[str], lidar: str, image: str, tf_topics: Sequence[str]
) -> tuple[str | None, list[str]]:
    """Return the best of the topics `imus`, or None, and a note on the skipped ones.

    The best IMU is rigidly connected to the frame of the topic `lidar`, or else of `image`, by `tf_topics`.
    Among those, one in the LiDAR's namespace is preferred, because it shares the LiDAR's clock.
    """
    imus = [name for name in imus if not _ACCELEROMETER_TOPIC.search(name)]
    if len(imus) < 2:
        return next(iter(imus), None), []
    messages, transforms = _survey_topics(recording, [*imus, lidar, image], tf_topics)
    frames = {name: get_frame_id(message) for name, message in messages.items()}

    def is_connected(imu: str, sensor: str) -> bool:
        return {imu, sensor} <= frames.keys() and transforms.is_rigidly_connected(frames[imu], frames[sensor])

    def rank_imu(imu: str) -> tuple[float, ...]:
        return (
            imu in messages and messages[imu].angular_velocity_covariance[0] != -1,  # -1: not measured
            is_connected(imu, lidar),
            is_connected(imu, image),
            len(commonpath([imu, lidar])),
            not _RAW_TOPIC.search(imu),
            SequenceMatcher(None, imu, lidar).ratio(),
        )

    best = max(imus, key=rank_imu)
    skipped = ", ".join(name for name in imus if name != best)
    return best, [f"Skipped {skipped} in favor of {best}. --imu chooses another IMU."]


def _survey_topics(
    recording: Recording, sensors: Sequence[str], tf_topics: Sequence[str]
) -> tuple[dict[str, Any], TransformBuffer]:
    """Return the first message of each of `sensors` that has one, and the TF tree at the start."""
    messages: dict[str, Any] = {}
    transforms = TransformBuffer()
    for record in _read_initial_records(recording, sensors, tf_topics):
        with suppress(InputError):  # the pipeline reports corrupt messages and invalid transforms
            if record.topic.type != builders.TF:
                messages[record.topic.name] = messages.get(record.topic.name) or record.get_message()
                continue
            for stamped in record.get_message().transforms:
                link = get_frame_id(stamped), stamped.child_frame_id.lstrip("/")
                pose = get_transform_values(stamped)
                transforms.add_transform(*link, get_stamp_ns(stamped), pose, record.topic.latched)
    return messages, transforms


def _read_initial_records(
    recording: Recording, sensors: Sequence[str], tf_topics: Sequence[str]
) -> Iterator[Record]:
    if recording.live:  # each read subscribes anew, which takes seconds
        missing_names = set(sensors)
        for record in recording.read_records([*sensors, *tf_topics]):
            yield record
            missing_names.discard(record.topic.name)
            if not missing_names:
                return
        return
    yield from chain.from_iterable(islice(recording.read_records([name]), 1) for name in sensors)
    for name in tf_topics:
        is_static = recording.topics[name].latched
        end_ns = None
        for record in islice(recording.read_records([name]), _MAX_STATIC_TF_MESSAGES if is_static else None):
            end_ns = end_ns or record.time_ns + _SURVEY_DURATION_NS
            if record.time_ns > end_ns and not is_static:
                break
            yield record
