"""The recent images and sweeps of one camera and one LiDAR, paired again for any clock offset."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from depth_completion_ros.calibration.alignment.depth_edges import DepthEdges
from depth_completion_ros.calibration.alignment.sample import EdgeSample, ScanSample, compute_motions
from depth_completion_ros.calibration.alignment.thresholds import MAX_TIME_OFFSET_S, TOLERANCE_RAD

_MAX_SAMPLES = 16
_MIN_VIEW_CHANGE_RAD = np.radians(4)  # The apparent motion over the window that makes its scenes different.


@dataclass(frozen=True, eq=False)
class SweepEdges:
    """The depth edges of one sweep, in the camera's frame at `time_s` on the LiDAR's clock."""

    edges: DepthEdges
    camera_twist: np.ndarray
    """(6,), zero without a motion source."""
    has_motion_source: bool
    """Whether all of `camera_twist` is known. An IMU alone gives no linear velocity."""
    time_s: float

    def move_edges(self, edges: DepthEdges, time_s: float) -> DepthEdges:
        """Return `edges` of this sweep in the camera's frame at `time_s`, assuming that they are static."""
        return edges.transform(compute_motions(self.camera_twist, np.array([time_s - self.time_s]))[0])


@dataclass(eq=False)
class _BufferedSweep:
    sweep: SweepEdges
    previous: SweepEdges | None

    @cached_property
    def static_edges(self) -> DepthEdges:
        """The edges that the previous sweep has in the same direction, after ego-motion compensation.

        A time error displaces the others: moving objects, and without a motion source all that passes by.
        """
        return self.find_static_edges(np.eye(4))

    def find_static_edges(self, correction: np.ndarray) -> DepthEdges:
        """Return `static_edges` for the LiDAR's pose left-multiplied by (4, 4) `correction`, at one twist."""
        sweep, previous = self.sweep, self.previous
        edges = sweep.edges.transform(correction)
        if previous is None:
            return edges.select(np.zeros(len(edges.weights), bool))
        twist = (sweep.camera_twist + previous.camera_twist) / 2
        (motion,) = compute_motions(twist, np.array([sweep.time_s - previous.time_s]))
        return edges.select(_match_edges(edges, previous.edges.transform(motion @ correction)))

    def get_edges(self, static_only: bool) -> DepthEdges:
        return self.static_edges if static_only else self.sweep.edges


@dataclass(eq=False)
class _BufferedSample:
    sample: ScanSample
    sweep: _BufferedSweep
    time_offset_s: float
    """The clock correction with which the pipeline has paired the image and the sweep."""
    cache: dict[bool, EdgeSample] = field(default_factory=dict)
    """That pairing with its grid scores, by `static_only`."""


class SampleWindow:
    """Holds the latest samples, and the edges of the sweeps around them."""

    def __init__(self) -> None:
        self._entries: deque[_BufferedSample] = deque(maxlen=_MAX_SAMPLES)
        self._sweeps: deque[_BufferedSweep] = deque()

    @property
    def samples(self) -> list[ScanSample]:
        """The samples as the pipeline has paired them, oldest first."""
        return [entry.sample for entry in self._entries]

    @property
    def has_motion_source(self) -> bool:
        return 2 * sum(entry.sweep.sweep.has_motion_source for entry in self._entries) > len(self._entries)

    @property
    def apparent_rates(self) -> np.ndarray:
        """For each sample, the rate in rad/s at which the motion source moves an edge at the median range."""
        ranges_m = np.concatenate([np.linalg.norm(sample.edges.points, axis=0) for sample in self.samples])
        speeds = np.linalg.norm([sample.camera_twist.reshape(2, 3) for sample in self.samples], axis=2)
        return speeds @ [1 / np.median(ranges_m) if ranges_m.size else 0, 1]

    def add_sweep(self, sweep: SweepEdges) -> None:
        self._sweeps.append(_BufferedSweep(sweep, self._sweeps[-1].sweep if self._sweeps else None))

    def add_sample(self, sample: ScanSample, time_offset_s: float) -> None:
        """Append `sample`, which was paired with the latest sweep under the correction `time_offset_s`."""
        self._entries.append(_BufferedSample(sample, self._sweeps[-1], time_offset_s))
        start_s = self._entries[0].sample.time_s - 2 * MAX_TIME_OFFSET_S
        while len(self._sweeps) > 1 and self._sweeps[0].sweep.time_s < start_s:
            self._sweeps.popleft()

    def truncate(self, sample_count: int) -> None:
        """Keep only the latest `sample_count` samples."""
        while len(self._entries) > sample_count:
            self._entries.popleft()

    def pair_samples(self, time_offset_s: float, static_only: bool) -> list[EdgeSample]:
        """Return each image with the edges that the clock correction `time_offset_s` would give it."""
        return [self._pair_sample(entry, time_offset_s, static_only) for entry in self._entries]

    def _pair_sample(self, entry: _BufferedSample, time_offset_s: float, static_only: bool) -> EdgeSample:
        image = entry.sample.image
        if time_offset_s == entry.time_offset_s:
            sample = EdgeSample(image, entry.sweep.get_edges(static_only), entry.sample.camera_twist)
            return entry.cache.setdefault(static_only, sample)
        time_s = entry.sample.time_s + time_offset_s
        nearest = min(self._sweeps, key=lambda buffered: abs(buffered.sweep.time_s - time_s))
        edges = nearest.sweep.move_edges(nearest.get_edges(static_only), time_s)
        return EdgeSample(image, edges, nearest.sweep.camera_twist)

    def correct_static_samples(self, correction: np.ndarray) -> Iterator[list[EdgeSample]]:
        """Yield the static edges under the (4, 4) `correction`, for each sensor that it may be the error of.

        The twist is in the wrong frame for one sensor: first the camera, then the LiDAR.
        """
        entries, twist = self._entries, np.zeros(6)
        yield [EdgeSample(e.sample.image, e.sweep.static_edges.transform(correction), twist) for e in entries]
        yield [EdgeSample(e.sample.image, e.sweep.find_static_edges(correction), twist) for e in entries]

    def score_time_offsets(self, offsets_s: np.ndarray, matrix: np.ndarray, static_only: bool) -> np.ndarray:
        """Return the (K,) scores of the clock corrections `offsets_s`, with the (3, 4) rotation `matrix`."""
        scores = np.zeros(len(offsets_s))
        sweep_times_s = np.array([buffered.sweep.time_s for buffered in self._sweeps])
        for entry in self._entries:
            gaps_s = entry.sample.time_s + offsets_s[:, None] - sweep_times_s
            nearest = np.abs(gaps_s).argmin(axis=1)
            for index in np.unique(nearest):
                buffered, mask = self._sweeps[index], nearest == index
                twist = buffered.sweep.camera_twist
                sample = EdgeSample(entry.sample.image, buffered.get_edges(static_only), twist)
                durations_s = gaps_s[mask, index] if twist.any() else np.zeros(1)
                scores[mask] += sample.score_edges(matrix[None], durations_s).sum(axis=1)
        return scores

    def has_different_scenes(self) -> bool:
        """Return whether the rig has moved within the window, so that its samples are independent."""
        samples = self.samples
        if self.has_motion_source:
            duration_s = samples[-1].time_s - samples[0].time_s
            return bool(self.apparent_rates.mean() * duration_s > _MIN_VIEW_CHANGE_RAD)
        first, later = self._entries[1].sweep.static_edges, samples[len(samples) // 2 + 1 :]
        return not any(2 * _match_edges(first, sample.edges).sum() > len(first.weights) for sample in later)


def _match_edges(edges: DepthEdges, reference: DepthEdges) -> np.ndarray:
    """Return the (N,) mask of the `edges` that lie within TOLERANCE_RAD of an edge of `reference`."""
    tree = KDTree(_compute_match_coordinates(reference), balanced_tree=False)
    coordinates = _compute_match_coordinates(edges)
    queries = np.array([coordinates, coordinates + 4 * np.eye(4)[0]])
    is_matched, is_chance = np.isfinite(tree.query(queries, p=np.inf, distance_upper_bound=1)[0])
    # Among many edges, some match by chance, and about as many do so after a shift.
    for mask in (edges.is_horizontal, ~edges.is_horizontal):
        if is_matched[mask].sum() < 2 * is_chance[mask].sum() + np.sqrt(mask.sum()):
            is_matched[mask] = False
    return is_matched


def _compute_match_coordinates(edges: DepthEdges) -> np.ndarray:
    """Return (N, 4) coordinates in which each differs by less than 1 between matching `edges`."""
    (x, y, z), is_horizontal = edges.points, edges.is_horizontal
    azimuth, elevation = np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))
    across, along = np.where(is_horizontal, [elevation, azimuth], [azimuth, elevation]) / TOLERANCE_RAD
    direction = np.sign(np.where(is_horizontal, edges.normals[1], edges.normals[0])) + 4 * is_horizontal
    log_range = np.log(np.linalg.norm(edges.points, axis=0) + 1e-3)
    # Successive sweeps hit an edge at different positions along it, and at up to 25% different ranges.
    return np.column_stack([across, along / 4, log_range / 0.25, direction])
