"""The frame path of one camera. Its faults, waits and counters do not affect other cameras."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from depth_completion_ros.calibration.alignment.result import AlignmentResult
from depth_completion_ros.errors import InputError
from depth_completion_ros.pipeline.alignment import AlignmentMonitor
from depth_completion_ros.pipeline.camera_resolver import CameraResolver
from depth_completion_ros.pipeline.checks.frozen_sensor import FrozenSensorDetector
from depth_completion_ros.pipeline.checks.geometry import check_scan_geometry
from depth_completion_ros.pipeline.diagnostics import DiagnosticsRecorder
from depth_completion_ros.pipeline.extrinsics import ExtrinsicsResolver
from depth_completion_ros.pipeline.motion import twists
from depth_completion_ros.pipeline.motion.ego_mask import EgoVehicleMask
from depth_completion_ros.pipeline.motion.sources import MotionSources
from depth_completion_ros.pipeline.pending_frame import PendingFrame, PendingScan
from depth_completion_ros.pipeline.readiness import ReadinessChecker
from depth_completion_ros.pipeline.sync.buffer import SyncBuffer
from depth_completion_ros.pipeline.sync.camera_rate_matcher import CameraRateMatcher
from depth_completion_ros.pipeline.sync.matcher import Discard, ExternalMatcher, Match, Matcher
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.limits import check_point_count


class CameraPipeline:
    """Runs the steps from match to frame. They return values or raise InputError; this class records both."""

    def __init__(
        self, name: str, image_topic: str, cloud_topics: Sequence[str], motion: MotionSources, live: bool
    ) -> None:
        self.image_topic = image_topic
        self.settings = Settings()
        self.recorder = DiagnosticsRecorder()
        self.matcher = Matcher(SyncBuffer(self.settings, cloud_topics), live)
        self.camera_resolver = CameraResolver(image_topic, motion.transforms)
        self.alignment = AlignmentMonitor(cloud_topics, live)
        self._name = name
        self._time_offset_s = 0.0
        """The clock correction that `matcher.buffer.settings` has in addition to `settings.clock_offset`."""
        self._live = live
        self._motion = motion
        self._readiness = ReadinessChecker(self.camera_resolver, motion, live)
        self._extrinsics = ExtrinsicsResolver(image_topic, cloud_topics, motion.transforms)
        self._frozen_sensors = FrozenSensorDetector(image_topic)
        self._ego_masks = {topic: EgoVehicleMask() for topic in cloud_topics}
        self._fault_codes: dict[str, str | None] = {}
        """By cloud topic, the code with which its latest sweep was rejected, or None if it was accepted."""

    def pop_ready_frames(self, now_ns: int | None, final: bool) -> list[PendingFrame]:
        """Return the frames whose inputs have arrived or timed out at `now_ns`. `final` ends all waits."""
        frames = []
        for item in self.matcher.poll_matches(now_ns, final):
            self._record_sync_faults()
            if isinstance(item, Discard):
                self._count_discards(item)
                continue
            if not self._readiness.accept_match(item, self.matcher.buffer.settings):
                break
            frame, faults = self._build_frame(item)
            rejected = [Discard(fault.code, item.cloud_counts[topic]) for topic, fault in faults.items()]
            self._count_discards(*rejected, *self.matcher.release_match(item.sweeps.keys() - faults.keys()))
            frames += [frame] if frame else []
            if self.alignment.get_time_offset_s(self.settings) != self._time_offset_s:
                self._apply_time_offset()
        self._record_sync_faults()
        return frames

    def _build_frame(self, match: Match) -> tuple[PendingFrame | None, dict[str, Fault]]:
        """Run each step once. Returns the frame, if any scan remains, and the rejected topics' faults."""
        image, settings = match.image, self.matcher.buffer.settings
        scans: dict[str, PendingScan] = {}
        faults: dict[str, Fault] = {}
        try:
            view = self.camera_resolver.resolve_camera(image, settings)
            for subject, text in view.notes.items():
                self.recorder.record_note(subject, text)
            check_point_count(sum(sweep.point_count for sweep in match.sweeps.values()))
            self._frozen_sensors.add_match(match)
            for topic, sweep in match.sweeps.items():
                try:
                    scan = self._extrinsics.resolve_scan(topic, sweep, image.stamp_ns, view, settings)
                    check_scan_geometry(scan, view, settings, self._fault_codes.get(topic))
                    scan = twists.add_twists(self._motion, scan, view, settings)
                    get_twist = partial(twists.estimate_lidar_twist, self._motion, scan, view, settings)
                    self._frozen_sensors.check_lidar(scan, get_twist)
                    scans[topic] = self._ego_masks[topic].add_mask(scan)
                except InputError as error:  # rejects this LiDAR only
                    faults[topic] = Fault.from_error(error)
            self._record_scan_results(scans, faults)
            if scans:
                scan = next(iter(scans.values()))
                get_twist = partial(twists.estimate_camera_twist, self._motion, scan, view, settings)
                self._frozen_sensors.check_camera(image, view.resolved.camera, scans, get_twist)
                scans, alignment_faults = self.alignment.correct_scans(
                    scans, image, view.resolved, self.settings, self._time_offset_s
                )
                for topic, fault in alignment_faults.items():
                    self.recorder.update_check_status("alignment", fault, topic)
                    faults |= {topic: fault} if fault and fault.blocking else {}
        except InputError as error:  # rejects the whole frame
            self.recorder.update_check_status("frame", Fault.from_error(error))
            return None, dict.fromkeys(match.sweeps, Fault.from_error(error)) | faults
        self.recorder.update_check_status("frame", None)
        cloud_count = sum(match.cloud_counts[topic] for topic in scans)
        frame = PendingFrame(self._name, image, view, tuple(scans.values()), cloud_count, match.received_ns)
        return frame if scans else None, faults

    def configure(self, settings: Settings) -> None:
        self.camera_resolver.load_calibration_file(settings.camera_info_file)
        previous, self.settings = self.settings, settings
        self.alignment.reset_if_reconfigured(previous, settings)
        self._apply_time_offset()
        if settings.frame_rate != previous.frame_rate:
            self.reset_matcher(isinstance(self.matcher, ExternalMatcher))

    def reset_matcher(self, external_matching: bool) -> None:
        """Discard the buffered messages. With `external_matching`, message_filters creates the matches."""
        self._count_discards(Discard("reset", len(self.matcher.buffer.sweeps)))
        matcher_type = CameraRateMatcher if self.settings.frame_rate == "camera" else Matcher
        buffer = SyncBuffer(self.settings, list(self.matcher.buffer.lidars))
        self.matcher = (ExternalMatcher if external_matching else matcher_type)(buffer, self._live)
        self.alignment.has_external_matching = external_matching
        self._apply_time_offset()

    def adopt_alignment(self, conclusions: Mapping[str, AlignmentResult]) -> None:
        """Apply the `alignment.conclusions` of an earlier pass with the same settings, from now on."""
        self.alignment.adopt_conclusions(conclusions)
        self._apply_time_offset()

    def _apply_time_offset(self) -> None:
        """Match and deskew with the estimated clock offset, as if it were part of `clock_offset`."""
        self._time_offset_s = self.alignment.get_time_offset_s(self.settings)
        clock_offset = self.settings.clock_offset + self._time_offset_s
        self.matcher.buffer.configure(self.settings.model_copy(update={"clock_offset": clock_offset}))

    def _record_scan_results(self, scans: dict[str, PendingScan], faults: dict[str, Fault]) -> None:
        self._fault_codes |= dict.fromkeys(scans) | {topic: fault.code for topic, fault in faults.items()}
        for topic, scan in scans.items():
            self.recorder.update_check_status("placement", None, topic)
            deskew = twists.describe_deskew(scan, self.settings)
            if isinstance(deskew, str):
                self.recorder.record_note(topic, deskew)
            self.recorder.update_check_status("motion", deskew if isinstance(deskew, Fault) else None, topic)
            if len(scan.sweep.clouds) > 1:
                text = f"Clouds on {topic} are sectors of a sweep, and are joined."
                self.recorder.record_note(f"sectors on {topic}", text)
        for topic, fault in faults.items():
            if fault.code == "no_points_in_view" and None in self._fault_codes.values():
                fault = replace(fault, blocking=False)  # another LiDAR is in view, so this one may face away
            self.recorder.update_check_status("placement", fault, topic)

    def _record_sync_faults(self) -> None:
        for (check, topic), fault in self.matcher.faults.items():
            self.recorder.update_check_status(check, fault, topic)

    def _count_discards(self, *discards: Discard) -> None:
        for cause, cloud_count, image_count in discards:
            self.recorder.count_dropped_clouds(cause, cloud_count)
            self.recorder.skipped.update({cause: image_count} if image_count else {})
