"""Matching of each sweep with its nearest image, and with the sweeps of other LiDARs that share the image."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline import timeouts
from depth_completion_ros.pipeline.sync.buffer import BufferedImage, BufferedSweep, SyncBuffer
from depth_completion_ros.pipeline.sync.clock_offset_monitor import ClockOffsetMonitor
from depth_completion_ros.pipeline.sync.sweeps import Sweep
from depth_completion_ros.utils.faults import Fault


@dataclass(frozen=True, eq=False)
class Match:
    """An image and the sweeps that were matched with it. Both mappings are by cloud topic."""

    image: CameraImage
    sweeps: Mapping[str, Sweep]
    cloud_counts: Mapping[str, int]
    """The number of each sweep's clouds that no earlier match has counted."""
    received_ns: int
    """The arrival time of the last of its messages."""
    age_ns: int
    """How long it has waited. At least MAX_BUFFER_AGE_NS if it cannot wait any longer."""


class Discard(NamedTuple):
    """Messages that form no frame."""

    cause: str
    cloud_count: int = 0
    image_count: int = 0


class Matcher:
    """Matches the messages in `buffer`, with one match for each sweep.

    If `live`, a match is returned as early as possible. Otherwise it waits for the poses that follow it.
    """

    _unpaired_fix = "synchronize the sensors, or raise max_time_difference."

    def __init__(self, buffer: SyncBuffer, live: bool) -> None:
        self.buffer = buffer
        self._live = live
        self._monitors = {topic: ClockOffsetMonitor(topic, buffer) for topic in buffer.lidars}
        self._sweep_age_fault: Fault | None = None
        self._current: tuple[BufferedImage, list[BufferedSweep]]

    @property
    def is_waiting(self) -> bool:
        return bool(self.buffer.sweeps)

    @property
    def faults(self) -> dict[tuple[str, str], Fault | None]:
        """The current result of each synchronization check, by check name and cloud topic."""
        faults = {("sweep age", ""): self._sweep_age_fault}
        for topic, monitor in self._monitors.items():
            faults |= {("clocks", topic): monitor.clock_fault, ("matching", topic): monitor.matching_fault}
        return faults

    def add_image(self, image: CameraImage, received_ns: int | None) -> int:
        """Buffer `image`. Returns the size of the backward time jump that it starts in ns, or 0."""
        return self.buffer.add_image(image, received_ns)

    def add_sweep(self, sweep: Sweep, topic: str, received_ns: int | None) -> int:
        """Buffer `sweep`. Returns the size of the backward time jump that it starts in ns, or 0."""
        jump_ns = self.buffer.add_sweep(sweep, topic, received_ns)
        self._monitors[topic].compare_clocks()
        return jump_ns

    def poll_matches(self, now_ns: int | None, final: bool) -> Iterator[Match | Discard]:
        """Yield the matches that waiting cannot improve, and the discarded messages, oldest first.

        After each match, either call `release_match`, or stop iterating to get the match again in the next
        call. `final` ends all waits.
        """
        buffer = self.buffer
        for entry in list(buffer.sweeps):
            if entry not in buffer.sweeps:
                continue
            is_overdue = final or buffer.is_overdue(entry, now_ns)
            must_flush = is_overdue or entry.must_flush
            image, group = self._find_group(entry)
            if self._monitors[entry.topic].has_clock_error:
                yield self._discard_sweeps([entry], "clock_offset")
            elif image is None:
                if is_overdue and not self._is_sector_of_later_match(entry):
                    yield self._discard_unmatched_sweep(entry)
            elif not (must_flush or self._is_optimal(entry, image, group, now_ns)):
                return  # matches are returned in order
            elif image.used_topics:
                self._monitors[entry.topic].record_match(is_late=True)
                yield self._discard_sweeps(group, "late")
            else:
                age_ns = timeouts.MAX_BUFFER_AGE_NS if must_flush else buffer.get_age_ns(entry, now_ns)
                yield self._build_match(image, group, age_ns)
        if final:
            yield from self._discard_remaining_sweeps()

    def release_match(self, used_topics: Collection[str]) -> list[Discard]:
        """Remove the latest match, of which the sweeps of `used_topics` formed a frame.

        Returns the older sweeps of its LiDARs, which are discarded because output stamps must not decrease.
        """
        sweeps = self.buffer.sweeps
        image, group = self._current
        skipped = []
        for entry in group:
            self._monitors[entry.topic].record_match()
            older = sweeps[: sweeps.index(entry)] if entry in sweeps else []
            for sector in self._get_sectors(entry):
                sweeps.remove(sector)
            skipped += [other for other in older if other.topic == entry.topic and other in sweeps]
        surplus = set(filter(self._is_surplus, skipped))
        self.buffer.mark_image_used(image, used_topics)
        surplus.update(filter(self._is_surplus, skipped))
        return [self._discard_sweeps([old], "surplus" if old in surplus else "unpaired") for old in skipped]

    def flush_before_time_jump(self, start_ns: int) -> None:
        """End the waits of the current time epoch, because time is jumping back to `start_ns`."""
        is_old = False
        for entry in reversed(self.buffer.sweeps):
            is_old = is_old or entry.sweep.stamp_ns > start_ns + timeouts.MIN_FLUSH_JUMP_NS
            entry.must_flush |= is_old

    def _find_group(self, entry: BufferedSweep) -> tuple[BufferedImage | None, list[BufferedSweep]]:
        """Return the image that matches `entry`, if any, and each LiDAR's nearest sweep to that image."""
        buffer, image = self.buffer, entry.nearest_image
        max_gap_s = buffer.settings.max_time_difference
        if image is None or not entry.sweep.is_complete or buffer.get_gap_ns(entry, image) > max_gap_s * 1e9:
            return None, []
        candidates = []
        for other in buffer.sweeps:
            is_better = other.topic != entry.topic or self._is_nearer(other.sweep.stamp_ns, entry, image)
            if (other is entry or is_better) and buffer.is_available(image, other.topic):
                candidates.append(other)
        return image, self._select_nearest_sweeps(candidates, image, max_gap_s)

    def _select_nearest_sweeps(
        self, candidates: list[BufferedSweep], image: BufferedImage, max_gap_s: float
    ) -> list[BufferedSweep]:
        """Return each LiDAR's nearest complete sweep within `max_gap_s` of `image`, in topic order."""
        nearest = {}
        for entry in sorted(candidates, key=lambda entry: -self.buffer.get_gap_ns(entry, image)):
            is_usable = entry.sweep.is_complete and not self._monitors[entry.topic].has_clock_error
            if is_usable and self.buffer.get_gap_ns(entry, image) <= max_gap_s * 1e9:
                nearest[entry.topic] = entry
        return [nearest[topic] for topic in self.buffer.lidars if topic in nearest]

    def _is_nearer(self, stamp_ns: float, entry: BufferedSweep, image: BufferedImage) -> bool:
        """Whether `stamp_ns` is nearer to `image` than `entry` is, by a margin that absorbs jitter."""
        max_gap_ns = self.buffer.get_gap_ns(entry, image) - 0.05 * self.buffer.lidars[entry.topic].period_ns
        return abs(self.buffer.get_exposure_ns(image) - stamp_ns) < max_gap_ns

    def _is_optimal(
        self, entry: BufferedSweep, image: BufferedImage, group: list[BufferedSweep], now_ns: int | None
    ) -> bool:
        """Whether waiting cannot improve the match. Live, sensors are assumed to keep their period."""
        buffer, camera = self.buffer, self.buffer.camera
        age_ns = buffer.get_age_ns(entry, now_ns)
        if not self._live and age_ns <= timeouts.MATCH_NS:
            return False
        newest_exposure_ns = buffer.settings.get_exposure_ns(camera.newest_ns)
        if (camera.time_epoch, newest_exposure_ns) < (entry.time_epoch, entry.sweep.stamp_ns):
            is_next_image_farther = 2.2 * buffer.get_gap_ns(entry, image) <= camera.period_ns
            silence_ns = min(age_ns, timeouts.get_elapsed_ns(image.received_ns, now_ns))
            if not (self._live and (is_next_image_farther or silence_ns > timeouts.MATCH_NS)):
                return False
        absent_topics = buffer.lidars.keys() - {member.topic for member in group}
        is_incomplete = any(self._is_sweep_expected(topic, image) for topic in absent_topics)
        for member in group:
            lidar = buffer.lidars[member.topic]
            if lidar.period_ns and lidar.time_epoch == member.time_epoch:
                is_incomplete |= self._is_nearer(lidar.newest_ns + lidar.period_ns, member, image)
        return not is_incomplete or age_ns > (timeouts.MATCH_NS if self._live else timeouts.SWEEP_NS)

    def _is_sweep_expected(self, topic: str, image: BufferedImage) -> bool:
        """Whether the LiDAR on `topic` is running, and its next sweep could match `image`."""
        lidar = self.buffer.lidars[topic]
        if not lidar.stamps_ns:  # it may still be starting if the others have only just started
            return max(other.message_count for other in self.buffer.lidars.values()) <= 3
        if lidar.time_epoch != image.time_epoch:
            return lidar.time_epoch == image.time_epoch - 1
        min_gap_ns = 0.9 * lidar.period_ns - self.buffer.settings.max_time_difference * 1e9
        gap_ns = self.buffer.get_exposure_ns(image) - lidar.newest_ns
        return min_gap_ns <= gap_ns < timeouts.MAX_NEIGHBOR_GAP_NS

    def _build_match(self, image: BufferedImage, group: list[BufferedSweep], age_ns: int) -> Match:
        self._current = image, group
        sweeps = MappingProxyType({entry.topic: entry.sweep for entry in group})
        cloud_counts = MappingProxyType({entry.topic: len(self._get_sectors(entry)) for entry in group})
        received_ns = max(image.received_ns or 0, *(entry.received_ns or 0 for entry in group))
        return Match(image.image, sweeps, cloud_counts, received_ns, age_ns)

    def _get_sectors(self, entry: BufferedSweep) -> list[BufferedSweep]:
        """Return the buffered sweeps whose newest cloud is part of `entry`, including `entry`."""
        return [other for other in self.buffer.sweeps if other.sweep.newest_cloud in entry.sweep.clouds]

    def _is_sector_of_later_match(self, entry: BufferedSweep) -> bool:
        """Whether a later sweep that has an image contains the cloud of `entry`, and so will count it."""
        later = (other for other in self.buffer.sweeps if entry.sweep.newest_cloud in other.sweep.clouds[1:])
        return any(self._find_group(other)[0] for other in later)

    def _is_surplus(self, entry: BufferedSweep) -> bool:
        return self.buffer.is_surplus(entry)

    def _discard_unmatched_sweep(self, entry: BufferedSweep) -> Discard:
        if self._is_surplus(entry):
            return self._discard_sweeps([entry], "surplus")
        cause = self._monitors[entry.topic].diagnose_unmatched_sweep(entry, self._unpaired_fix)
        return self._discard_sweeps([entry], cause)

    def _discard_remaining_sweeps(self) -> Iterator[Discard]:
        yield from map(self._discard_unmatched_sweep, list(self.buffer.sweeps))
        for monitor in self._monitors.values():
            monitor.compare_first_stamps()

    def _discard_sweeps(self, entries: Sequence[BufferedSweep], cause: str) -> Discard:
        for entry in entries:
            self.buffer.sweeps.remove(entry)
        return Discard(cause, len(entries))


class ExternalMatcher(Matcher):
    """Returns the matches of message_filters (`sync: approximate` or `exact`), and discards other clouds."""

    _unpaired_fix = "set sync to nearest, as exact needs equal stamps and approximate stamps within its slop."

    def __init__(self, buffer: SyncBuffer, live: bool) -> None:
        super().__init__(buffer, live)
        self._groups: dict[BufferedSweep, tuple[BufferedImage, list[BufferedSweep]]] = {}

    def add_external_match(self, image_stamp_ns: int, cloud_stamps_ns: Sequence[int]) -> None:
        """Match the latest buffered messages with these stamps. `cloud_stamps_ns` is in topic order."""
        sweeps = self.buffer.sweeps
        self._groups = {entry: group for entry, group in self._groups.items() if entry in sweeps}
        unmatched = {(new.topic, new.sweep.stamp_ns): new for new in sweeps if new not in self._groups}
        keys = zip(self.buffer.lidars, cloud_stamps_ns, strict=True)
        group = [unmatched[key] for key in keys if key in unmatched]
        image = {buffered.image.stamp_ns: buffered for buffered in self.buffer.images}.get(image_stamp_ns)
        if image and all(entry.sweep.is_complete for entry in group):
            self._groups |= dict.fromkeys(group, (image, group))

    def _find_group(self, entry: BufferedSweep) -> tuple[BufferedImage | None, list[BufferedSweep]]:
        image, group = self._groups.get(entry, (None, []))
        usable = (member for member in group if not self._monitors[member.topic].has_clock_error)
        return image, [member for member in usable if member in self.buffer.sweeps]

    def _is_optimal(self, *args: object, **kwargs: object) -> bool:
        return True

    def _is_surplus(self, entry: BufferedSweep) -> bool:
        return False
