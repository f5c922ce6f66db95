"""Diagnosis of unmatched clouds: a clock offset, unsynchronized triggers, or driver latency."""

from collections import deque
from statistics import median

from depth_completion_ros.pipeline import timeouts
from depth_completion_ros.pipeline.sync.buffer import BufferedSweep, SyncBuffer
from depth_completion_ros.utils.faults import Fault

_WARNING_OFFSET_S = 0.3
_WINDOW_SIZE = 9  # offset samples
_MAX_UNMATCHED_COUNT = 20  # consecutive clouds


class ClockOffsetMonitor:
    """Compares the stamps on the cloud topic `topic` with the camera's. Its results are the two faults."""

    def __init__(self, topic: str, buffer: SyncBuffer) -> None:
        self.clock_fault: Fault | None = None
        self.matching_fault: Fault | None = None
        self._topic = topic
        self._buffer = buffer
        self._offsets_s: deque[float] = deque(maxlen=_WINDOW_SIZE)
        """LiDAR stamp minus camera stamp, for messages that arrived at the same time."""
        self._image_count_at_sample = self._image_count_at_drop = 0
        self._discontinuity_count = self._agreement_count = 0
        self._unmatched_count = _MAX_UNMATCHED_COUNT  # before the first match, one unmatched cloud is a fault
        self._has_overlap = False

    @property
    def has_clock_error(self) -> bool:
        """Whether the clock offset is too large for any match to be valid."""
        return bool(self.clock_fault and self.clock_fault.blocking)

    def compare_clocks(self, min_sample_count: int = 3) -> None:
        """Update `clock_fault`: an error if the last `min_sample_count` offsets all exceed the limit, or
        a warning if the whole window exceeds _WARNING_OFFSET_S."""
        self._sample_offset()
        settings = self._buffer.settings
        # If the clocks have agreed and neither has jumped since, an apparent offset is queueing delay.
        has_agreed = self._agreement_count >= _WINDOW_SIZE
        max_offset_s = timeouts.MAX_BUFFER_AGE_NS / 1e9 if has_agreed else settings.max_clock_difference
        tests = (min_sample_count, max_offset_s, True), (_WINDOW_SIZE, _WARNING_OFFSET_S, False)
        self.clock_fault = None
        for sample_count, limit_s, blocking in tests:
            offsets_s = [offset_s - settings.clock_offset for offset_s in self._offsets_s][-sample_count:]
            if len(offsets_s) == sample_count and (min(offsets_s) > limit_s or max(offsets_s) < -limit_s):
                self.clock_fault = self._build_clock_fault(median(offsets_s), blocking)
                break

    def compare_first_stamps(self) -> None:
        """Detect a clock offset in a recording that is sorted by stamp, where the sensors never overlap."""
        settings, lidar, camera = self._buffer.settings, self._buffer.lidars[self._topic], self._buffer.camera
        offset_s = (lidar.first_ns - settings.get_exposure_ns(camera.first_ns)) / 1e9
        has_offset = lidar.first_ns and camera.first_ns and abs(offset_s) > settings.max_time_difference
        if has_offset and not (self._has_overlap or self.has_clock_error):
            self.clock_fault = self._build_clock_fault(offset_s, blocking=True)

    def record_match(self, is_late: bool = False) -> None:
        """Record that a cloud has an image. `is_late`: that image has already been output."""
        self._unmatched_count = 0
        self._has_overlap = True
        cause = f"Clouds on {self._topic} arrive after their image has been output with the other LiDARs"
        fix = "lower that driver's latency, or merge the clouds."
        self.matching_fault = Fault("late", cause, fix, blocking=False) if is_late else None

    def diagnose_unmatched_sweep(self, entry: BufferedSweep, fix: str) -> str:
        """Return the cause under which to count `entry`. `fix` is the advice for an `unpaired` fault."""
        gap_s = self._buffer.get_gap_ns(entry, entry.nearest_image) / 1e9
        is_persistent = self._unmatched_count >= _MAX_UNMATCHED_COUNT
        if is_persistent and gap_s > self._buffer.settings.max_clock_difference:
            self.compare_clocks(min_sample_count=1)  # a short recording may have no more samples
        if self.has_clock_error:
            return "clock_offset"
        has_neighbor = gap_s < timeouts.MAX_NEIGHBOR_GAP_NS / 1e9
        if is_persistent and has_neighbor and self._buffer.camera.message_count > self._image_count_at_drop:
            cause = f"Clouds on {self._topic} match no image: the nearest is {gap_s * 1e3:.1f} ms away"
            self.matching_fault = Fault("unpaired", cause, fix)
            self._has_overlap = True
        self._image_count_at_drop = self._buffer.camera.message_count
        self._unmatched_count += 1
        return "unpaired" if has_neighbor else "no_image"

    def _sample_offset(self) -> None:
        lidar, camera = self._buffer.lidars[self._topic], self._buffer.camera
        if self._discontinuity_count != lidar.discontinuity_count + camera.discontinuity_count:
            self._discontinuity_count = lidar.discontinuity_count + camera.discontinuity_count
            self._agreement_count = 0
        has_new_image = camera.message_count > self._image_count_at_sample
        self._image_count_at_sample = camera.message_count
        arrival_gap_ns = timeouts.get_elapsed_ns(camera.received_ns, lidar.received_ns)
        has_paused = abs(arrival_gap_ns) > timeouts.REORDER_TOLERANCE_NS  # stamps can pause too
        if has_new_image and lidar.time_epoch == camera.time_epoch and not has_paused:
            offset_s = (lidar.stamps_ns[-1] - camera.stamps_ns[-1] - arrival_gap_ns) / 1e9
            self._offsets_s.append(offset_s)
            self._agreement_count += abs(offset_s - self._buffer.settings.clock_offset) < _WARNING_OFFSET_S

    def _build_clock_fault(self, offset_s: float, blocking: bool) -> Fault:
        """`offset_s` is the residual after subtracting the clock_offset setting."""
        cause = (
            f"The clocks {'differ' if blocking else 'may differ'} by {abs(offset_s):.2f} s: stamps on "
            f"{self._topic} are {'ahead of' if offset_s > 0 else 'behind'} the camera's"
        )
        fix = (
            "put both sensors on one clock (PTP, or the driver's ROS time), "
            f"or set clock_offset to {offset_s + self._buffer.settings.clock_offset:.2f}."
        )
        if blocking and abs(offset_s) < timeouts.MAX_BUFFER_AGE_NS / 1e9:
            fix += " If one of them only arrives late, raise max_clock_difference."
        return Fault("clock_offset", cause, fix, blocking)
