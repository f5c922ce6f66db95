"""The stamp history of each sensor, and the detection of backward time jumps."""

from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from depth_completion_ros.pipeline import timeouts


@dataclass
class StampHistory:
    """The recent stamps of one topic."""

    time_epoch: int = 0
    stamps_ns: deque[int] = field(default_factory=lambda: deque(maxlen=64))
    """In order of arrival, since the last backward jump."""
    first_ns: int = 0
    newest_ns: int = 0
    received_ns: int | None = None
    message_count: int = 0
    discontinuity_count: int = 0
    """The number of stamp steps over REORDER_TOLERANCE_NS, in either direction."""

    @property
    def period_ns(self) -> float:
        """The median of the recent stamp intervals, or 0 if there is none."""
        intervals_ns = [end - start for start, end in pairwise(list(self.stamps_ns)[-10:]) if end > start]
        return median(intervals_ns or [0])

    def is_backward_jump(self, stamp_ns: int) -> bool:
        if not self.stamps_ns or stamp_ns >= self.newest_ns:
            return False
        is_replayed = stamp_ns in self.stamps_ns or stamp_ns < min(self.stamps_ns)
        return is_replayed or stamp_ns < self.newest_ns - timeouts.REORDER_TOLERANCE_NS


class TimeEpochTracker:
    """Numbers the intervals between backward time jumps, so that no match spans a jump.

    Sensors cross a jump at different times, each with its own latency, so each history has its own epoch.
    """

    def __init__(self) -> None:
        self._time_epoch = self._start_ns = self._jump_ns = 0
        self._leader = StampHistory()
        """The history that jumped first."""

    def add_stamp(self, history: StampHistory, stamp_ns: int, received_ns: int | None) -> int:
        """Append a stamp to `history`. Returns the size of the jump in ns if it starts an epoch, else 0."""
        jump_ns = 0
        history.first_ns = history.first_ns or stamp_ns
        history.discontinuity_count += abs(stamp_ns - history.newest_ns) > timeouts.REORDER_TOLERANCE_NS
        if history.is_backward_jump(stamp_ns):
            if history.time_epoch == self._time_epoch:
                self._time_epoch += 1
                self._leader, self._start_ns = history, stamp_ns
                jump_ns = self._jump_ns = history.newest_ns - stamp_ns
            history.stamps_ns.clear()
        is_near_leader = abs(stamp_ns - self._leader.newest_ns) < timeouts.REORDER_TOLERANCE_NS
        has_timed_out = self._leader.newest_ns - self._start_ns > timeouts.TIME_EPOCH_NS
        is_large_jump = self._jump_ns > timeouts.TIME_EPOCH_NS
        if not history.stamps_ns or has_timed_out or (is_large_jump and is_near_leader):
            history.time_epoch = self._time_epoch
        history.newest_ns = max(history.newest_ns, stamp_ns) if history.stamps_ns else stamp_ns
        history.stamps_ns.append(stamp_ns)
        history.received_ns = received_ns
        history.message_count += 1
        return jump_ns
