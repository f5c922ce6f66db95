"""Assembly of clouds into sweeps. Most clouds are a full sweep; simulators and some drivers send sectors."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from depth_completion_ros.messages.cloud import Cloud

_MAX_REVOLUTION_NS = 250_000_000
_MAX_SECTORS = 128
_MAX_SCAN_AGE_NS = 1_000_000_000
_MIN_ADJACENT_INTERVAL_NS, _MAX_ADJACENT_INTERVAL_NS = 80_000_000, 350_000_000
_MAX_VOTES = 3
"""The number of consecutive pairs of clouds that it takes to reclassify a LiDAR as sending sectors or not."""


@dataclass(eq=False)
class Sweep:
    """The clouds that cover a LiDAR's field of view once. All cameras share it, so it is decoded once."""

    clouds: tuple[Cloud, ...]
    """Newest first. The newest defines the sweep's stamp and frame."""
    earlier_clouds: tuple[Cloud, ...] = ()
    """The preceding scans to accumulate for `gather_scans`."""
    is_complete: bool = True
    """False during the first revolution of a LiDAR that sends sectors."""
    superseded_azimuths: Mapping[Cloud, np.ndarray] = field(default_factory=dict)
    """For each cloud that overlaps newer ones, (360,) bool by degree: where its points are omitted."""
    adjacent_sweep: "Sweep | None" = None
    """A recent sweep of other clouds, or else the next one once it has arrived, without a link itself."""

    @property
    def newest_cloud(self) -> Cloud:
        return self.clouds[0]

    @property
    def stamp_ns(self) -> int:
        return self.newest_cloud.stamp_ns

    @property
    def point_count(self) -> int:
        return sum(cloud.point_count for cloud in (*self.clouds, *self.earlier_clouds))

    @property
    def span_ns(self) -> tuple[int, int]:
        """The measurement times of the first and the last point."""
        return self.clouds[-1].span_ns[0], self.newest_cloud.span_ns[1]

    @cached_property
    def coarse_sample(self) -> np.ndarray:
        """(n, 3) in m: a small sample of the returns."""
        return np.vstack([cloud.coarse_sample[0][:: len(self.clouds)] for cloud in self.clouds])

    def sample_points(self, max_count: int) -> np.ndarray:
        """Return (n, 3) in m: up to `max_count` returns from the whole sweep."""
        return np.vstack([cloud.sample_points(max_count // len(self.clouds))[0] for cloud in self.clouds])

    @cached_property
    def points(self) -> np.ndarray:
        """(N, 3) in m, including invalid returns."""
        if len(self.clouds) == 1:
            return self.newest_cloud.get_points()
        return np.vstack([cloud.get_points()[self._selections[cloud]] for cloud in self.clouds])

    def get_times_s(self, reference_ns: int) -> np.ndarray | float:
        """Return the times of `points` in s after `reference_ns`: (N,) float32, or a scalar for all."""
        return self._times_s + (self.stamp_ns - reference_ns) / 1e9

    def get_measurement_times_s(self, reference_ns: int) -> np.ndarray | float:
        """As `get_times_s`, which differs only for clouds that are already deskewed."""
        return self._join_times([cloud.get_measurement_times_s(reference_ns) for cloud in self.clouds])

    def copy_without_links(self) -> "Sweep":
        """Return a sweep of the same points that keeps no other sweep in memory."""
        return Sweep(self.clouds, superseded_azimuths=self.superseded_azimuths)

    @cached_property
    def _times_s(self) -> np.ndarray | float:
        return self._join_times([cloud.get_times_s(self.stamp_ns) for cloud in self.clouds])

    def _join_times(self, times_s: Sequence[np.ndarray | float]) -> np.ndarray | float:
        if len(self.clouds) == 1:
            return times_s[0]
        pairs = zip(self.clouds, times_s, strict=True)
        parts = [np.broadcast_to(part, cloud.point_count)[self._selections[cloud]] for cloud, part in pairs]
        return np.concatenate(parts, dtype=np.float32)

    @cached_property
    def _selections(self) -> dict[Cloud, np.ndarray | slice]:
        """For each cloud, the index of its points that are part of this sweep."""
        selections: dict[Cloud, np.ndarray | slice] = dict.fromkeys(self.clouds, slice(None))
        for cloud, is_superseded in self.superseded_azimuths.items():
            x, y, _ = cloud.get_points().T
            degrees = np.floor(np.degrees(np.nan_to_num(np.arctan2(y, x)))).astype(int)
            selections[cloud] = ~is_superseded[degrees % 360]
        return selections


class ScanSector:
    """The azimuth distribution of the returns of `cloud`, in 360 bins of one degree."""

    def __init__(self, cloud: Cloud) -> None:
        x, y, _ = cloud.coarse_sample[0].T
        azimuths_deg = np.sort(np.degrees(np.arctan2(y, x)) % 360)
        self.cloud = cloud
        self.fractions = np.bincount(azimuths_deg.astype(int) % 360, minlength=360) / max(len(x), 1)
        # The coverage is dilated in proportion to the azimuth spacing of the returns.
        gaps_deg = np.sort(np.diff(azimuths_deg))
        radius_deg = int(np.clip(2 * gaps_deg[len(gaps_deg) * 9 // 10], 1, 30)) if len(gaps_deg) else 30
        self.radius_deg = radius_deg
        self.coverage = _dilate_azimuths(self.fractions, radius_deg)
        self.gap_start_deg, self.gap_width_deg = 0.0, 360.0
        """The widest range of azimuths without a return."""
        if len(x):
            widths_deg = np.diff(azimuths_deg, append=azimuths_deg[0] + 360)
            self.gap_start_deg, self.gap_width_deg = azimuths_deg[widths_deg.argmax()], widths_deg.max()

    def continues_sector(self, previous: "ScanSector") -> bool:
        """Whether this cloud continues `previous`, instead of repeating it with or without lost packets."""
        if max(self.fractions[previous.coverage].sum(), previous.fractions[self.coverage].sum()) < 0.25:
            return True
        # Sectors of over half a revolution overlap, but one still starts where the other ends.
        tolerance_deg = 3 + max(self.radius_deg, previous.radius_deg)
        return min(self.gap_width_deg, previous.gap_width_deg) > 2 * tolerance_deg and any(
            abs((a.gap_start_deg + a.gap_width_deg - b.gap_start_deg + 180) % 360 - 180) < tolerance_deg
            for a, b in ((self, previous), (previous, self))
        )


def _dilate_azimuths(bins: np.ndarray, radius_deg: int) -> np.ndarray:
    """Return (360,) bool: the degrees within `radius_deg` of a nonzero element of the (360,) `bins`."""
    padded = np.concatenate([bins[-radius_deg:], bins, bins[:radius_deg]])
    return np.convolve(padded, np.ones(2 * radius_deg + 1), "valid") > 0


class SweepAssembler:
    """Builds a sweep for each cloud of one LiDAR: the cloud alone, or with the sectors that precede it."""

    def __init__(self) -> None:
        self._sectors: deque[ScanSector] = deque(maxlen=_MAX_SECTORS)
        """Newest first, since the last discontinuity in the stamps."""
        self._first_ns = 0
        self._last_sweep: Sweep | None = None
        self._recent_sweeps: deque[Sweep] = deque(maxlen=2 * _MAX_SECTORS)
        """Newest first, within _MAX_ADJACENT_INTERVAL_NS."""
        self._sector_votes = 0
        """Positive if recent clouds have continued their predecessors, and negative if they repeated them."""

    def add_cloud(self, cloud: Cloud, join_sectors: bool, scan_count: int) -> Sweep:
        """Return the sweep that ends with `cloud`. `scan_count` is the gather_scans setting."""
        previous, sectors = self._last_sweep, self._sectors
        is_consecutive = previous and 0 < cloud.stamp_ns - previous.stamp_ns < _MAX_SCAN_AGE_NS
        if previous and is_consecutive and cloud.frame_id == previous.newest_cloud.frame_id:
            cloud = cloud.refine_clock(previous.newest_cloud)
        else:
            previous = None
            sectors.clear()
            self._recent_sweeps.clear()
        while sectors and cloud.stamp_ns - sectors[-1].cloud.stamp_ns > _MAX_REVOLUTION_NS:
            sectors.pop()
        self._first_ns = self._first_ns if sectors else cloud.stamp_ns
        sector = ScanSector(cloud)
        if sectors and sector.coverage.any() and sectors[0].coverage.any():
            votes = self._sector_votes + (1 if sector.continues_sector(sectors[0]) else -1)
            self._sector_votes = min(max(votes, -_MAX_VOTES), _MAX_VOTES)
        is_joinable = join_sectors and self._sector_votes >= 0
        others, is_complete = self._find_other_sectors(sector) if is_joinable else ([], True)
        sectors.appendleft(sector)
        if previous and others:
            if previous.stamp_ns == self._first_ns:  # only the second cloud shows that the first is a sector
                previous.is_complete = False
            is_complete = is_complete or cloud.stamp_ns - self._first_ns > _MAX_REVOLUTION_NS
            clouds = cloud, *(other.cloud for other in others)
            self._last_sweep = Sweep(clouds, (), is_complete, _find_superseded_azimuths([sector, *others]))
        else:
            earlier = (previous.newest_cloud, *previous.earlier_clouds)[: scan_count - 1] if previous else ()
            recent = (other for other in earlier if cloud.stamp_ns - other.stamp_ns < _MAX_SCAN_AGE_NS)
            self._last_sweep = Sweep((cloud,), tuple(recent))
        self._link_adjacent_sweep(self._last_sweep)
        return self._last_sweep

    def _link_adjacent_sweep(self, sweep: Sweep) -> None:
        recent = self._recent_sweeps
        while recent and sweep.stamp_ns - recent[-1].stamp_ns > _MAX_ADJACENT_INTERVAL_NS:
            recent.pop()
        latest_ns = min(sweep.stamp_ns - _MIN_ADJACENT_INTERVAL_NS, sweep.clouds[-1].stamp_ns - 1)
        if earlier := next((other for other in recent if other.stamp_ns <= latest_ns), None):
            sweep.adjacent_sweep = earlier.copy_without_links()
            earlier.adjacent_sweep = earlier.adjacent_sweep or sweep.copy_without_links()
        recent.appendleft(sweep)

    def _find_other_sectors(self, newest: ScanSector) -> tuple[list[ScanSector], bool]:
        """Return the recent sectors that cover other azimuths, and whether they complete a revolution."""
        is_joining = self._last_sweep is not None and len(self._last_sweep.clouds) > 1
        if not (is_joining or newest.coverage.any()):
            return [], True  # an empty cloud must not be replaced by old returns
        coverage = newest.coverage.copy()
        others: list[ScanSector] = []
        is_complete: object = False
        for older in self._sectors:
            min_fraction = 0.05 if others else 0.15  # hysteresis: the first sector must add more returns
            if is_complete := older.coverage.any() and older.fractions[~coverage].sum() < min_fraction:
                break
            coverage |= older.coverage
            others.append(older)
            if is_complete := coverage.all():
                break
        has_returns = any(other.coverage.any() for other in others)
        return others if is_joining or has_returns else [], bool(is_complete)


def _find_superseded_azimuths(sectors: Sequence[ScanSector]) -> dict[Cloud, np.ndarray]:
    """Return `Sweep.superseded_azimuths` for `sectors`, which are newest first."""
    superseded, coverage = {}, sectors[0].coverage
    for sector in sectors[1:]:
        if sector.fractions[coverage].sum() > 0.15:
            # The erosion undoes the dilation of the coverage, so that no gap opens at its boundary.
            superseded[sector.cloud] = ~_dilate_azimuths(~coverage, sectors[0].radius_deg + 1)
        coverage = coverage | sector.coverage
    return superseded
