"""Messages to frames, for the node and for every command.

`Pipeline` parses the messages and distributes them to one `CameraPipeline` for each camera. The caller
decodes and completes each frame on a thread of its choice.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from depth_completion_ros.calibration.formats import apply_file_extrinsics
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.geometry.time_series import HISTORY_NS
from depth_completion_ros.geometry.transforms import TransformBuffer
from depth_completion_ros.messages.cloud import Cloud
from depth_completion_ros.messages.fields import get_stamp_ns, get_transform_values
from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline.camera_pipeline import CameraPipeline
from depth_completion_ros.pipeline.camera_settings import (
    CameraOverrides,
    derive_camera_names,
    prefix_camera_name,
    resolve_camera_settings,
)
from depth_completion_ros.pipeline.diagnostics import DiagnosticsRecorder, LogEvent
from depth_completion_ros.pipeline.motion.sources import MotionSources
from depth_completion_ros.pipeline.motion.trajectory import RigTrajectory
from depth_completion_ros.pipeline.motion.upstream_deskew import UpstreamDeskewDetector
from depth_completion_ros.pipeline.pending_frame import PendingFrame
from depth_completion_ros.pipeline.sync.matcher import ExternalMatcher
from depth_completion_ros.pipeline.sync.sweeps import SweepAssembler
from depth_completion_ros.pipeline.timeouts import MAX_BUFFER_AGE_NS
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.limits import MAX_LIDARS

if TYPE_CHECKING:
    from depth_completion_ros.completer import DepthCompleter, Result

_Parsed = TypeVar("_Parsed", CameraImage, Cloud)
_MAX_SENSOR_SILENCE_NS = HISTORY_NS - MAX_BUFFER_AGE_NS - 1_000_000_000


class Pipeline:
    """Builds frames from messages. Call it from one thread. Invalid messages are counted, and never raise.

    The cameras share the clouds, TF and motion. For each camera, every received cloud is in a frame, counted
    as dropped, or still buffered. `camera` arguments are names from `camera_names`, which defaults to
    `derive_camera_names(image_topics)`. `received_ns` and `now_ns` are a recording's log time. If `live`,
    they default to the monotonic clock, and frames are returned as early as possible.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        overrides: CameraOverrides | None = None,
        *,
        image_topics: Sequence[str] = ("image",),
        camera_names: Sequence[str] = (),
        cloud_topics: Sequence[str] = ("points",),
        live: bool = False,
    ) -> None:
        if not 1 <= len(set(cloud_topics)) == len(cloud_topics) <= MAX_LIDARS:
            cause = f"{len(cloud_topics)} LiDAR topics are given"
            raise InputError(cause, f"give 1 to {MAX_LIDARS} distinct ones.")
        self.cloud_topics = tuple(cloud_topics)
        self.transforms = TransformBuffer()
        self._live = live
        self._motion = MotionSources(self.transforms)
        self._trajectory = RigTrajectory(self._motion, self.cloud_topics)
        self._deskew_detectors = {
            topic: UpstreamDeskewDetector(topic, self._motion) for topic in cloud_topics
        }
        self._assemblers = {topic: SweepAssembler() for topic in cloud_topics}
        camera_names = camera_names or derive_camera_names(image_topics)
        self.camera_pipelines = {
            name: CameraPipeline(name, topic, cloud_topics, self._motion, live)
            for name, topic in zip(camera_names, image_topics, strict=True)
        }
        self._now_ns: int | None = None
        self._cloud_stamp_ns: int | None = None
        """The latest cloud's stamp, which is the arrival time of TF and motion on the LiDAR's clock."""
        self._flushed_frames: list[PendingFrame] = []
        self._silence_starts_ns: dict[object, int] = {}
        """By motion source, the stamp of its first message after the latest image or cloud."""
        self.configure(settings or Settings(), overrides)

    @property
    def recorders(self) -> list[DiagnosticsRecorder]:
        return [camera.recorder for camera in self.camera_pipelines.values()]

    @property
    def is_waiting(self) -> bool:
        """Whether a timeout alone could change the result of `pop_ready_frames`."""
        return any(camera.matcher.is_waiting for camera in self.camera_pipelines.values())

    def pop_ready_frames(self, now_ns: int | None = None, final: bool = False) -> list[PendingFrame]:
        """Return the frames that are ready, oldest first for each camera. Live, also call it from a timer.

        `final` ends all waits, for the end of a recording.
        """
        self._update_clock(now_ns)
        frames, self._flushed_frames = self._flushed_frames, []
        for camera in self.camera_pipelines.values():
            for frame in camera.pop_ready_frames(self._now_ns, final):
                frames.append(self._trajectory.add_pose(frame, camera.settings))
        return frames

    def add_image(self, message: Any, received_ns: int | None = None, camera: str = "") -> None:
        """Add an Image or a CompressedImage."""
        self._silence_starts_ns.clear()
        target = self.camera_pipelines[camera]
        image = _parse_message(CameraImage, message, target.image_topic, "image", [target.recorder])
        if isinstance(image, Fault):
            target.recorder.skipped[image.code] += 1
            return
        target.camera_resolver.add_image_stamp(image.stamp_ns)
        if jump_ns := target.matcher.add_image(image, self._update_clock(received_ns)):
            exposure_ns = target.settings.get_exposure_ns(image.stamp_ns)
            self._handle_time_jump(jump_ns, exposure_ns, [target.recorder])

    def add_cloud(self, message: Any, topic: str | None = None, received_ns: int | None = None) -> None:
        """Add a PointCloud2 from `topic`, which defaults to the first cloud topic."""
        self._silence_starts_ns.clear()
        topic = topic or self.cloud_topics[0]
        parse_cloud = partial(Cloud, unit_m=self.settings.cloud_unit_m)
        cloud = _parse_message(parse_cloud, message, topic, "cloud", self.recorders)
        if isinstance(cloud, Fault):
            for recorder in self.recorders:
                recorder.count_dropped_clouds(cloud.code)
            return
        self._cloud_stamp_ns = cloud.stamp_ns
        assembler = self._assemblers[topic]
        sweep = assembler.add_cloud(cloud, self.settings.join_sweeps, self.settings.gather_scans)
        cloud = sweep.newest_cloud
        cloud.deskew_state = self._deskew_detectors[topic].classify_cloud(cloud, self.settings)
        received_ns = self._update_clock(received_ns)
        matchers = (camera.matcher for camera in self.camera_pipelines.values())
        if jump_ns := max(matcher.add_sweep(sweep, topic, received_ns) for matcher in matchers):
            self._handle_time_jump(jump_ns, cloud.stamp_ns, self.recorders)

    def add_match(self, image: Any, clouds: Sequence[Any], camera: str = "") -> None:
        """Add an external match of messages that are already added: `clouds` has one for each topic."""
        matcher = self.camera_pipelines[camera].matcher
        assert isinstance(matcher, ExternalMatcher)
        matcher.add_external_match(get_stamp_ns(image), [get_stamp_ns(cloud) for cloud in clouds])

    def add_camera_info(self, message: Any, camera: str = "") -> None:
        self.camera_pipelines[camera].recorder.received["camera_info"] += 1
        self.camera_pipelines[camera].camera_resolver.add_camera_info(message)

    def add_tf(self, message: Any, static: bool = False) -> None:
        """Add a TFMessage. `static` says that it is from /tf_static."""
        for transform in message.transforms:
            parent, child = transform.header.frame_id.lstrip("/"), transform.child_frame_id.lstrip("/")
            stamp_ns = get_stamp_ns(transform)
            link = self.transforms.links.get(child)
            if link and link.history.is_changing and link.history.is_backward_jump(stamp_ns):
                self._flush_before_time_jump(stamp_ns)
            elif link and link.history.is_changing:
                self._flush_before_motion_expires(child, stamp_ns)
            fault = None
            try:
                pose = get_transform_values(transform)
                self.transforms.add_transform(parent, child, stamp_ns, pose, static, self._cloud_stamp_ns)
            except InputError as error:
                fault = Fault(error.code, error.cause, error.fix, blocking=False)
            for recorder in self.recorders:
                recorder.update_check_status("tf", fault, child)
                recorder.skipped.update([fault.code] if fault else [])

    def add_motion(self, message: Any) -> None:
        """Add an Odometry, a TwistStamped, a TwistWithCovarianceStamped or an Imu."""
        if self._motion.is_backward_jump(message):
            self._flush_before_time_jump(get_stamp_ns(message))
        self._flush_before_motion_expires(type(message), get_stamp_ns(message))
        self._motion.add_message(message, self._cloud_stamp_ns)

    def configure(self, settings: Settings, overrides: CameraOverrides | None = None) -> None:
        """Apply `settings` and `overrides`. Raises InputError, and changes nothing, if they are invalid."""
        lidar_count = len(self.cloud_topics)
        by_camera = resolve_camera_settings(list(self.camera_pipelines), settings, overrides or {})
        for name, camera in self.camera_pipelines.items():
            if (value_count := len(by_camera[name].extrinsics)) not in (0, 7 * lidar_count):
                cause = f"extrinsics has {value_count} numbers for {lidar_count} LiDAR topics"
                raise InputError(prefix_camera_name(name, cause), "give seven for each, in topic order.")
            by_camera[name] = apply_file_extrinsics(by_camera[name], camera.image_topic, lidar_count)
        self.settings = settings
        for name, camera in self.camera_pipelines.items():
            if camera.settings != by_camera[name]:
                self._trajectory.reset()
            camera.configure(by_camera[name])

    def reset(self, external_matching: bool = False) -> None:
        """Clear all time-dependent state. With `external_matching`, only `add_match` creates matches."""
        for frame in self._flushed_frames:
            self.camera_pipelines[frame.camera_name].recorder.count_dropped_clouds("reset", frame.cloud_count)
        self._flushed_frames = []
        self._assemblers = {topic: SweepAssembler() for topic in self.cloud_topics}
        self._motion.clear()
        self._trajectory.reset()
        for camera in self.camera_pipelines.values():
            camera.reset_matcher(external_matching)

    def take_events(self) -> list[LogEvent]:
        """Remove and return the log events. One that all cameras share appears once, without a name."""
        by_camera = {name: camera.recorder.take_events() for name, camera in self.camera_pipelines.items()}
        first, *others = by_camera.values()
        shared = [event for event in first if all(event in events for events in others)]
        return shared + [
            LogEvent(event.level, prefix_camera_name(name, event.text))
            for name, events in by_camera.items()
            for event in events
            if event not in shared
        ]

    def _update_clock(self, time_ns: int | None) -> int | None:
        """Set the current time to `time_ns` or its live default, and return that value."""
        if time_ns is None and self._live:
            time_ns = time.monotonic_ns()
        self._now_ns = self._now_ns if time_ns is None else time_ns
        return time_ns

    def _handle_time_jump(self, jump_ns: int, start_ns: int, recorders: list[DiagnosticsRecorder]) -> None:
        for recorder in recorders:
            recorder.log_throttled("jump", f"Time jumped back by {jump_ns / 1e9:.2f} s; matching restarts.")
        self._flush_before_time_jump(start_ns)
        self._motion.clear_before_time_jump(start_ns, jump_ns)

    def _flush_before_motion_expires(self, source: object, stamp_ns: int) -> None:
        """Build the frames of a recording whose sensors are silent, before their motion expires."""
        if self._live or not self.is_waiting:
            return
        if stamp_ns - self._silence_starts_ns.setdefault(source, stamp_ns) > _MAX_SENSOR_SILENCE_NS:
            self._flushed_frames = self.pop_ready_frames(final=True)

    def _flush_before_time_jump(self, start_ns: int) -> None:
        """Build the frames of the ending time epoch while its poses exist. Time restarts at `start_ns`."""
        for camera in self.camera_pipelines.values():
            camera.matcher.flush_before_time_jump(start_ns)
        self._flushed_frames = self.pop_ready_frames(self._now_ns)
        self._trajectory.reset()


def _parse_message(
    parse: Callable[[Any], _Parsed], message: Any, topic: str, kind: str, recorders: list[DiagnosticsRecorder]
) -> _Parsed | Fault:
    """Return `parse(message)` or its fault, and record the message and the result in `recorders`."""
    result: _Parsed | Fault
    try:
        result = parse(message)
        if not get_stamp_ns(message):
            fix = "have the driver fill header.stamp, and with use_sim_time check that /clock is published."
            result = Fault("zero_stamp", f"Messages on {topic} have zero stamps, and cannot be matched", fix)
    except InputError as error:
        result = Fault.from_error(error, f"bad_{kind}")
    for recorder in recorders:
        recorder.received[kind] += 1
        recorder.update_check_status("reading", result if isinstance(result, Fault) else None, topic)
    return result


def try_complete_frame(completer: "DepthCompleter", frame: Frame) -> "Result | Fault":
    """Return the result for `frame`, or its fault. Resets `completer` if inference fails."""
    from depth_completion_ros.completer import InferenceError  # loads torch; the caller already has

    try:
        return completer.complete_frame(frame)
    except InputError as error:
        return Fault.from_error(error)
    except InferenceError as error:
        completer.reset()
        fix = "inference is retried on the next frame; if it persists, free GPU memory or lower output_scale"
        return Fault("inference_failed", str(error), fix)
