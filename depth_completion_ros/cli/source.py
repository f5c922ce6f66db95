"""Converts a recording's messages to frames, through the pipeline that the node uses."""

import copy
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

from depth_completion_ros.calibration.alignment.result import AlignmentResult
from depth_completion_ros.cli.options import SourceOptions
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.pipeline.camera_settings import (
    derive_camera_names,
    prefix_camera_name,
    resolve_camera_settings,
)
from depth_completion_ros.pipeline.pending_frame import PendingFrame
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.recordings import Record, Recording
from depth_completion_ros.recordings.prefetch import prefetch_items
from depth_completion_ros.recordings.records import BuiltRecord
from depth_completion_ros.recordings.topics import TopicSelection, find_topics, require_extrinsics
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.progress import JobMonitor

WORKER_COUNT = max(2, min(8, (os.cpu_count() or 2) // 2))
"""Threads in each of the decoding and encoding pools. OpenCV releases the GIL in both."""
_MAX_STATIC_TF_PUBLISHERS = 16
# Clouds at the bounds of the time range need the images and poses just outside it.
_IMAGE_MARGIN_NS = 8 * 10**8  # includes a clock offset that the alignment check corrects
_MOTION_MARGIN_NS = 10**9

SensorPair = tuple[str, str]
"""A camera's name and a cloud topic."""


class TimeRange(NamedTuple):
    """Inclusive bounds on a recording's log time."""

    start_ns: int
    end_ns: int


class RefutedGeometryError(InputError):
    """The points of a LiDAR do not fit the images of a camera, so that frames already read may be wrong."""


@dataclass(frozen=True)
class RecordedFrame:
    """A decoded frame with its name and time in the recording."""

    frame: Frame
    pending: PendingFrame
    name: str
    """Ten digits that sort in frame order: the recording's frame number, or else the frame index."""
    time_ns: int
    """The log time of the message that completed the frame."""
    transforms: list[Record]
    """The TF messages since the previous frame."""


class FrameSource:
    """The frames of `recording`, for the topics, settings and time range in `inputs`.

    Several image topics raise InputError unless `allow_multiple_cameras` is set.
    """

    def __init__(
        self,
        recording: Recording,
        inputs: SourceOptions,
        monitor: JobMonitor,
        allow_multiple_cameras: bool = False,
    ) -> None:
        if len(inputs.images) > 1 and not allow_multiple_cameras:
            raise InputError("this command takes one camera at a time", "give --image once.")
        self.recording = recording
        self.cameras = _select_topics(recording, inputs)
        self.topics = next(iter(self.cameras.values()))
        """The first camera's topics. All cameras share its LiDAR, TF and motion topics."""
        self.topic_names = list(
            dict.fromkeys(name for topics in self.cameras.values() for name in topics.names)
        )
        self.raise_if_refuted = False
        """Whether reading raises RefutedGeometryError for a camera with `stop_if_misaligned`."""
        self._inputs = inputs
        self._start_pass(_resolve_time_range(recording, inputs), monitor)
        for warning in recording.warnings:
            monitor.log("warning", warning)
        for note in (f"Reading {', '.join(self.topic_names)}", *self.topics.notes):
            monitor.log("info", note)
        if not recording.live:
            for name in self.topics.points:  # imports an optional decoder here, not on a worker thread
                recording.read_first_message(name)

    @property
    def drops(self) -> dict[str, int]:
        """The number of dropped clouds by fault code, summed over the cameras."""
        return dict(sum((recorder.drops for recorder in self.pipeline.recorders), Counter()))

    def read_pending_frames(self, duration_s: float = math.inf) -> Generator[PendingFrame, None, None]:
        """Yield the frames of the first `duration_s` seconds in time order, without decoding them."""
        with closing(self._process_messages(duration_s)) as batches:
            for frames in batches:
                yield from frames

    def get_conclusions(self) -> dict[SensorPair, AlignmentResult]:
        """Return the alignment of each LiDAR with each camera that has `check_alignment`."""
        return {
            (name, topic): result
            for name, camera in self.pipeline.camera_pipelines.items()
            if camera.settings.check_alignment
            for topic, result in camera.alignment.conclusions.items()
        }

    def estimate_alignment(
        self, window: TimeRange, pairs: Collection[SensorPair]
    ) -> dict[SensorPair, AlignmentResult]:
        """Return the alignment of `pairs` in `window`, which a separate pipeline reads until all settle."""
        probe = copy.copy(self)
        probe._start_pass(window, JobMonitor(stop=self._monitor.stop))
        with closing(probe._process_messages(math.inf)) as batches:
            for _ in batches:
                conclusions = probe.get_conclusions()
                if all(conclusions[pair].is_settled for pair in pairs):
                    break
        return {pair: result for pair, result in probe.get_conclusions().items() if pair in pairs}

    def read_frames(self) -> Generator[RecordedFrame, None, None]:
        """Yield decoded frames in time order. Worker threads read and decode WORKER_COUNT frames ahead."""
        counters = {camera: count() for camera in self.cameras}

        def submit_frame(pending: PendingFrame) -> tuple[PendingFrame, Future[RecordedFrame]]:
            index = next(counters[pending.camera_name])
            number = self.recording.get_frame_number(pending.stamp_ns)
            transforms = [self._transforms.popleft() for _ in range(len(self._transforms))]
            metadata = f"{index if number is None else number:010d}", self._time_ns, transforms
            return pending, pool.submit(lambda: RecordedFrame(pending.decode(), pending, *metadata))

        with (
            ThreadPoolExecutor(WORKER_COUNT, "decode") as pool,
            closing(self.read_pending_frames()) as pending_frames,
            closing(prefetch_items(map(submit_frame, pending_frames), WORKER_COUNT)) as submitted,
        ):
            for pending, future in submitted:
                try:
                    yield future.result()
                except InputError as error:
                    self.drop_frame(Fault.from_error(error, "bad_image"), pending)
                if self._monitor.stop.is_set():
                    return

    def drop_frame(self, fault: Fault, pending: PendingFrame) -> None:
        """Count the clouds of `pending` as dropped by `fault`. Logs the first drop of each fault code."""
        recorder = self.pipeline.camera_pipelines[pending.camera_name].recorder
        if not recorder.drops[fault.code]:
            self._monitor.log(
                "warning", prefix_camera_name(pending.camera_name, f"Skipping a frame: {fault}")
            )
        recorder.count_dropped_clouds(fault.code, pending.cloud_count)
        self._last_errors[pending.camera_name] = str(fault)

    def build_no_frames_error(self, camera: str = "") -> InputError:
        """Return the error that explains why `camera` produced no frame."""
        recorder = self.pipeline.camera_pipelines[camera].recorder
        blocking_faults = " ".join(str(fault) for fault in recorder.faults if fault.blocking)
        drops = ", ".join(f"{cloud_count} {code}" for code, cloud_count in recorder.drops.items())
        reason = blocking_faults or self._last_errors[camera] or f"no cloud matched an image ({drops})"
        cause = f"{self.recording.path} gave no frame"
        if self.corrupt_message_count:
            cause += f" ({self.corrupt_message_count} of its messages or chunks are corrupt)"
        return InputError(prefix_camera_name(camera, cause), reason, "no_frames")

    def _start_pass(self, time_range: TimeRange, monitor: JobMonitor) -> None:
        """Create all the state that reading changes."""
        recording = self.recording
        self.pipeline = Pipeline(
            self._inputs.settings.model_copy(update={} if recording.needs_deskew else {"deskew": False}),
            self._inputs.overrides,
            image_topics=[topics.image for topics in self.cameras.values()],
            camera_names=list(self.cameras),
            cloud_topics=self.topics.points,
            live=recording.live,
        )
        self.recorder = self.pipeline.recorders[0]
        self.corrupt_message_count = 0
        self.time_range = time_range
        self._monitor = monitor
        self._time_ns = recording.start_ns
        self._transforms: deque[Record] = deque(maxlen=10_000)
        self._last_errors = dict.fromkeys(self.cameras, "")
        fraction = (time_range.end_ns - time_range.start_ns + 1) / (recording.end_ns - recording.start_ns + 1)
        cloud_count = sum(recording.topics[name].message_count for name in self.topics.points)
        self.expected_cloud_count = math.ceil(fraction * cloud_count)

    def _process_messages(self, duration_s: float) -> Generator[list[PendingFrame], None, None]:
        """Add the messages to the pipeline, and yield the frames, often none, that each completes."""
        with closing(self._read_messages(duration_s)) as messages:
            for record, get_message in messages:
                if self._monitor.stop.is_set():
                    return
                try:
                    message = get_message()
                except InputError as error:
                    if not self.corrupt_message_count:
                        self._monitor.log("warning", f"Skipping a message: {error}")
                    self.corrupt_message_count += 1
                    self._last_errors = dict.fromkeys(self.cameras, str(error))
                    continue
                self._add_message(record, message)
                if record.topic.name != self.topics.imu:  # too frequent to poll the pipeline for
                    yield self._pop_frames(final=False)
        yield self._pop_frames(final=True)

    def _read_messages(self, duration_s: float) -> Generator[tuple[Record, Callable[[], Any]], None, None]:
        """Yield each record with a getter for its message. Messages built from files load in parallel."""
        queue: deque[tuple[Record, Callable[[], Any]]] = deque()
        with ThreadPoolExecutor(WORKER_COUNT, "load") as pool:
            for record in self._read_records(duration_s):
                is_prefetched = isinstance(record, BuiltRecord) and not self.recording.live
                queue.append(
                    (record, pool.submit(record.get_message).result if is_prefetched else record.get_message)
                )
                if len(queue) > (5 * WORKER_COUNT if is_prefetched else 0):
                    yield queue.popleft()
            yield from queue

    def _read_records(self, duration_s: float) -> Iterator[Record]:
        """Yield the selected records, after the first static TF and CameraInfo, which may be logged late."""
        read_records = self.recording.read_records
        if self.recording.live:
            yield from read_records(self.topic_names)
            return
        start_ns, end_ns = self.time_range
        for name in self.topics.tf_static:
            # One message for each publisher, reversed so that a link that changes starts at its first value.
            publisher_count = min(self.recording.topics[name].message_count, _MAX_STATIC_TF_PUBLISHERS)
            records = list(islice(read_records([name]), publisher_count))
            yield from reversed(records)
            yield from (record for record in records if record.time_ns < start_ns - _MOTION_MARGIN_NS)
        for name in filter(None, (topics.camera_info for topics in self.cameras.values())):
            yield from islice(read_records([name]), 1)
        image_topics = {topics.image for topics in self.cameras.values()}
        stop_ns: float = end_ns + _MOTION_MARGIN_NS
        for record in read_records(self.topic_names, max(0, start_ns - _MOTION_MARGIN_NS)):
            if record.time_ns > stop_ns:
                return
            distance_ns = max(start_ns - record.time_ns, record.time_ns - end_ns)
            if record.topic.name in self.topics.points:
                if distance_ns > 0:
                    continue
                stop_ns = min(stop_ns, record.time_ns + duration_s * 1e9)
            if record.topic.name not in image_topics or distance_ns <= _IMAGE_MARGIN_NS:
                yield record

    def _add_message(self, record: Record, message: Any) -> None:
        name = record.topic.name
        self._time_ns = record.time_ns
        received_ns = None if self.recording.live else record.time_ns
        for camera, topics in self.cameras.items():
            if name == topics.image:
                self.pipeline.add_image(message, received_ns, camera)
            elif name == topics.camera_info:
                self.pipeline.add_camera_info(message, camera)
        if name in self.topics.points:
            self.pipeline.add_cloud(message, name, received_ns)
            self._monitor.update_progress(self.recorder.received["cloud"], self.expected_cloud_count)
        elif name in (self.topics.odometry, self.topics.twist, self.topics.imu):
            self.pipeline.add_motion(message)
        elif name in (*self.topics.tf, *self.topics.tf_static):
            self.pipeline.add_tf(message, name in self.topics.tf_static)
            self._transforms.append(record)

    def _pop_frames(self, final: bool) -> list[PendingFrame]:
        frames = self.pipeline.pop_ready_frames(final=final)
        for (camera, topic), result in self.get_conclusions().items() if self.raise_if_refuted else ():
            if (
                result.state == "refuted"
                and self.pipeline.camera_pipelines[camera].settings.stop_if_misaligned
            ):
                raise self._build_refuted_error(camera, topic)
        for event in self.pipeline.take_events():
            self._monitor.log(event.level, event.text)
        return frames

    def _build_refuted_error(self, camera: str, topic: str) -> RefutedGeometryError:
        faults = self.pipeline.camera_pipelines[camera].recorder.faults
        fault = next(fault for fault in faults if fault.code == "misaligned" and f" {topic} " in fault.cause)
        time_s = (self._time_ns - self.recording.start_ns) / 1e9
        cause = f"{fault.cause}. This was found {time_s:.1f} s into the recording, and nothing is written"
        fix = (
            f"{fault.fix} If the geometry changes during the recording, select a part with --start and --end."
        )
        if len(self.cameras) > 1 or len(self.topics.points) > 1:
            fix += " --image and --points select the other sensors."
        return RefutedGeometryError(prefix_camera_name(camera, cause), fix, fault.code)


def _select_topics(recording: Recording, inputs: SourceOptions) -> dict[str, TopicSelection]:
    """Return each camera's topics, by camera name."""
    images = inputs.images or (None,)
    fix = "give --camera-info once for each --image, in the same order."
    if len(inputs.camera_infos) not in (0, len(images)):
        raise InputError(f"{len(inputs.camera_infos)} CameraInfo topic(s) for {len(images)} camera(s)", fix)
    settings = resolve_camera_settings(
        derive_camera_names(inputs.images or [""]), inputs.settings, inputs.overrides
    )
    # Given extrinsics cannot be assigned to detected LiDAR topics, whose order the user does not know.
    all_lidars = not any(camera_settings.extrinsics for camera_settings in settings.values())
    shared_topics = inputs.points, inputs.odometry, inputs.twist, inputs.imu
    cameras = {}
    for camera, image, info in zip(
        settings, images, inputs.camera_infos or [None] * len(images), strict=True
    ):
        need_camera_info = not settings[camera].camera_info_file
        cameras[camera] = find_topics(
            recording, image, info, *shared_topics, need_camera_info=need_camera_info, all_lidars=all_lidars
        )
        require_extrinsics(recording, cameras[camera], settings[camera])
    info_topics = [topics.camera_info for topics in cameras.values() if topics.camera_info]
    if len(set(info_topics)) < len(info_topics) and not inputs.camera_infos:
        raise InputError(f"several cameras would share {max(info_topics, key=info_topics.count)}", fix)
    return cameras


def _resolve_time_range(recording: Recording, inputs: SourceOptions) -> TimeRange:
    duration_s = (recording.end_ns - recording.start_ns) / 1e9
    end_s = math.inf if inputs.end_s is None else inputs.end_s
    if not (inputs.start_s <= duration_s and inputs.start_s <= end_s):
        cause = f"the range from --start to --end is empty: {recording.path} lasts {duration_s:.1f} s"
        raise InputError(cause, "give seconds from its start.")
    end_ns = recording.end_ns if end_s >= duration_s else recording.start_ns + round(end_s * 1e9)
    return TimeRange(recording.start_ns + round(inputs.start_s * 1e9), end_ns)
