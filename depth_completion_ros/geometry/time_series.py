"""A buffer of timestamped poses or twists, with interpolation."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from depth_completion_ros.geometry import rigid

HISTORY_NS = 10_000_000_000
MAX_SAMPLES = 5_000
MAX_EXTRAPOLATION_NS = 250_000_000
MAX_GAP_NS = 1_100_000_000
"""The longest interval that yields a velocity. A stamp that is older by more may indicate a time jump."""
_TYPICAL_CLOUD_LATENCY_NS = 100_000_000

Values = tuple[float, ...]


@dataclass
class TimeSeriesBuffer:
    """Samples of one quantity over the last HISTORY_NS, sorted by stamp."""

    stamps_ns: list[int] = field(default_factory=list)
    values: list[Values] = field(default_factory=list)
    frames: list[str] = field(default_factory=list)
    """The reference frame of each sample."""
    is_changing: bool = False
    """Whether the value has changed within HISTORY_NS."""
    received_ns: int | None = None
    """The latest cloud's stamp when the latest sample arrived. None if no cloud had arrived."""
    _lead_ns: int | None = None
    """The stamp of the first sample after the latest cloud, minus that cloud's stamp."""
    _last_change_ns: int = 0

    def is_backward_jump(self, stamp_ns: int) -> bool:
        """Return whether `stamp_ns` precedes the latest sample by more than MAX_GAP_NS."""
        return bool(self.stamps_ns) and stamp_ns < self.stamps_ns[-1] - MAX_GAP_NS

    def add_sample(
        self, stamp_ns: int, value: Values, frame: str = "", received_ns: int | None = None
    ) -> None:
        """Insert `value`, expressed in `frame`. `received_ns` is the latest cloud's stamp, if any."""
        has_changed = bool(self.values) and (value, frame) != (self.values[-1], self.frames[-1])
        # A sample between two others is out of order, not a time jump, unless the sensors jump back too.
        if self.is_backward_jump(stamp_ns) and self.stamps_ns[self.find_index(stamp_ns)] >= stamp_ns:
            self.clear()
        if has_changed or not self.values:
            self._last_change_ns = stamp_ns
        self.is_changing = has_changed or (self.is_changing and stamp_ns - self._last_change_ns < HISTORY_NS)
        if received_ns is not None and received_ns != self.received_ns:
            self.received_ns = received_ns
            self._lead_ns = stamp_ns - received_ns
        slot = slice(bisect_left(self.stamps_ns, stamp_ns), bisect_right(self.stamps_ns, stamp_ns))
        self.stamps_ns[slot], self.values[slot], self.frames[slot] = [stamp_ns], [value], [frame]
        expired = max(bisect_left(self.stamps_ns, stamp_ns - HISTORY_NS), len(self.values) - MAX_SAMPLES)
        del self.stamps_ns[:expired], self.values[:expired], self.frames[:expired]

    def clear(self) -> None:
        del self.stamps_ns[:], self.values[:], self.frames[:]

    def find_index(self, stamp_ns: int) -> int:
        """Return the index of the last sample at or before `stamp_ns`, or 0 if there is none."""
        return max(bisect_right(self.stamps_ns, stamp_ns) - 1, 0)

    def get_clock_shift_ns(self, stamp_ns: int, offset_ns: int) -> int:
        """Return the shift, 0 or -`offset_ns`, from `stamp_ns` on the LiDAR's clock to the samples' clock.

        `offset_ns` is the LiDAR's clock minus the camera's. The samples use whichever clock is closer to
        their stamps on arrival. A small offset is indistinguishable from latency, and gives 0.
        """
        if abs(offset_ns) <= MAX_EXTRAPOLATION_NS or not self.stamps_ns:
            return 0
        lead_ns = self.stamps_ns[-1] - stamp_ns if self._lead_ns is None else self._lead_ns
        lead_ns -= _TYPICAL_CLOUD_LATENCY_NS
        return -offset_ns if abs(lead_ns + offset_ns) < abs(lead_ns) else 0

    @property
    def timeout_ns(self) -> int | None:
        """The longest gap between samples that is consistent with their rate. None below 3 samples."""
        if len(self.stamps_ns) < 3:
            return None
        max_interval_ns = max(end - start for start, end in pairwise(self.stamps_ns[-16:]))
        return max(MAX_EXTRAPOLATION_NS, 3 * max_interval_ns)

    def has_gap(self, start_ns: int, end_ns: int) -> bool:
        """Return whether samples are missing between `start_ns` and `end_ns`, given the median rate."""
        if not all(map(self.find_interpolation_samples, (start_ns, end_ns))):
            return True
        first, last = self.find_index(start_ns), bisect_left(self.stamps_ns, end_ns)
        intervals_ns = np.diff(self.stamps_ns[first : last + 1])
        if intervals_ns.max(initial=0) <= MAX_EXTRAPOLATION_NS:
            return False
        period_ns = np.median(np.diff(self.stamps_ns[max(first - 8, 0) : last + 1]))
        return bool(intervals_ns.max() > min(3 * period_ns, MAX_GAP_NS))

    def find_interpolation_samples(
        self, stamp_ns: int, max_gap_ns: int = MAX_GAP_NS
    ) -> tuple[Values, Values, float] | None:
        """Return two samples at most `max_gap_ns` apart, and the weight of the second at `stamp_ns`.

        A weight outside [0, 1] extrapolates. Returns None if that would exceed MAX_EXTRAPOLATION_NS.
        """
        stamps = self.stamps_ns
        if not stamps:
            return None
        index = bisect_left(stamps, stamp_ns)
        first, second = max(index - 1, 0), min(index, len(stamps) - 1)
        if first == second or stamps[second] - stamps[first] > max_gap_ns:
            first = min(first, second, key=lambda i: abs(stamps[i] - stamp_ns))
            if abs(stamps[first] - stamp_ns) > MAX_EXTRAPOLATION_NS:
                return None
            # The base interval is at least as long as the extrapolation, so that noise is not amplified.
            second = bisect_left(stamps, 2 * stamps[first] - stamp_ns) - (stamp_ns > stamps[first])
            second = min(max(second, 0), len(stamps) - 1)
            if first == second or abs(stamps[second] - stamps[first]) > max_gap_ns:
                return self.values[first], self.values[first], 0.0
        if self.frames[first] != self.frames[second]:
            previous_value = self.values[self.find_index(stamp_ns)]
            return previous_value, previous_value, 0.0
        weight = (stamp_ns - stamps[first]) / (stamps[second] - stamps[first])
        return self.values[first], self.values[second], weight

    def interpolate_pose(self, stamp_ns: int) -> np.ndarray | None:
        """Return the (4, 4) pose at `stamp_ns` from samples of x y z qx qy qz qw, or None if out of range."""
        samples = self.find_interpolation_samples(stamp_ns)
        return None if samples is None else rigid.interpolate_poses(*samples)
