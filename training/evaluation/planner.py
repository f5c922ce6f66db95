"""Metrics of the published, masked depth that matter to a planner. docs/benchmarks.md defines each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from depth_completion_ros.completer import Result
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.inference.postprocessing.thresholds import STRICT_CONFIDENCE
from depth_completion_ros.training.evaluation.obstacles import (
    GroundModel,
    cluster_points,
    count_false_positive_cells,
)
from depth_completion_ros.training.evaluation.scan_coverage import find_outliers, sample_coverage
from depth_completion_ros.training.evaluation.scanned_frame import BEAM_ORIGIN_M, ScannedFrame

CompleteFn = Callable[[Frame], Result]

LINE_COUNTS = (64, 16)
OUTPUT_SCALES = (1.0, 0.5, 0.33, 0.25, 0.1)
# The metrics' keys in the JSON output.
FALSE_POSITIVE_CELLS = "phantom cells a frame"
STRICT_FALSE_POSITIVE_CELLS = "false-positive cells a frame, strict mask"
ENVELOPE_COVERAGE = "scan envelope with depth, %"
KEYPOINT_COVERAGE = "ORB keypoints in the envelope with depth, %"
MISSED_RETURNS = "near returns masked or pushed back, %"
THIN_OBJECT_RECALL = "thin objects right, %"
DROPOUT_MISSES = "objects without returns published as background, %"
LABEL_COVERAGE = "labels kept, %"
DUST_PIXELS = "published pixels for each echo of dust"
OUTLIERS = "published labels over 10% off, %"

_MAX_COSTMAP_DEPTH_M = 20.0
_MAX_OBJECT_DEPTH_M = 30.0
_VEHICLE_HEIGHT_M = 2.0
_MAX_OBJECT_HEIGHT_M = 2.5
_MAX_THIN_WIDTH_M = 1.3
_DUST_FRACTION = 0.02
_DUST_RANGE_M = (1.0, 3.0)


class MetricTerm(NamedTuple):
    """One frame's contribution to a metric, which is the sum of numerators over the sum of denominators."""

    metric: str
    case: str
    numerator: float
    denominator: int


def evaluate_planner(
    complete: CompleteFn, classical: CompleteFn, frames: Iterable[ScannedFrame], seed: int = 0
) -> dict[str, dict[str, float]]:
    """Return the values for `complete` by metric and case, omitting those that no frame has an example of.

    `classical` is the baseline for the output scales. `seed` seeds the dust.
    """
    rng = np.random.default_rng(seed)
    totals: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for frame in frames:
        ground = GroundModel(frame.unproject_to_lidar(frame.sparse))
        for term in (
            *measure_costmap(complete, frame, ground),
            *measure_object_dropout(complete, frame, ground),
            *measure_dust(complete, frame, rng),
            *measure_outliers(complete, classical, frame),
        ):
            totals[term.metric, term.case] += term.numerator, term.denominator
    metrics: dict[str, dict[str, float]] = {}
    for (metric, case), (numerator, denominator) in totals.items():
        if denominator:
            metrics.setdefault(metric, {})[case] = float(numerator / denominator)
    return metrics


def measure_costmap(complete: CompleteFn, frame: ScannedFrame, ground: GroundModel) -> Iterator[MetricTerm]:
    """Measure false positives, missed returns, thin objects and coverage, with the full scan as reference."""
    full_scan = frame.get_scan(64)
    thin_m = _select_thin_objects(frame, project_frame(frame.make_frame(full_scan))[1], ground)
    for line_count in LINE_COUNTS:
        case = f"{line_count} lines"
        result = complete(frame.make_frame(frame.get_scan(line_count)))
        depth_m = result.depth

        for metric, min_confidence in (
            (FALSE_POSITIVE_CELLS, 0),
            (STRICT_FALSE_POSITIVE_CELLS, STRICT_CONFIDENCE),
        ):
            is_counted = (depth_m < _MAX_COSTMAP_DEPTH_M) & (result.confidence >= min_confidence)
            published = frame.unproject_to_lidar(np.where(is_counted, depth_m, 0))
            obstacles = published[ground.is_obstacle(published, _VEHICLE_HEIGHT_M)]
            yield MetricTerm(metric, case, count_false_positive_cells(obstacles, full_scan, ground), 1)

        near_m = np.where(result.visible < _MAX_COSTMAP_DEPTH_M, result.visible, 0)
        is_preserved = (depth_m < 1.02 * near_m)[near_m > 0]
        is_obstacle = ground.is_obstacle(frame.unproject_to_lidar(near_m), _MAX_OBJECT_HEIGHT_M)
        yield _make_percent_term(MISSED_RETURNS, case, ~is_preserved[is_obstacle])

        is_correct = np.abs(depth_m - thin_m) < np.maximum(0.5, 0.05 * thin_m)
        yield _make_percent_term(THIN_OBJECT_RECALL, case, is_correct[thin_m > 0])
        yield _make_percent_term(LABEL_COVERAGE, case, np.isfinite(depth_m[frame.labels > 0]))
        envelope, keypoints = sample_coverage(depth_m, result.image, result.sparse)
        yield _make_percent_term(ENVELOPE_COVERAGE, case, envelope)
        yield _make_percent_term(KEYPOINT_COVERAGE, case, keypoints)


def measure_object_dropout(
    complete: CompleteFn, frame: ScannedFrame, ground: GroundModel
) -> Iterator[MetricTerm]:
    """Remove all returns on people and posts, as low reflectivity does, and count those that are missed."""
    points = frame.unproject_to_lidar(frame.sparse)
    rows, columns = np.nonzero(frame.sparse)
    depth_m, height_m = frame.sparse[rows, columns], ground.compute_height_m(points)
    is_candidate = ground.is_obstacle(points, _VEHICLE_HEIGHT_M) & (depth_m < _MAX_OBJECT_DEPTH_M)
    remaining_m = frame.sparse.copy()
    is_dropped = np.zeros(len(points), bool)
    for cluster in cluster_points(points, is_candidate):
        is_large = len(cluster) > 30 and np.ptp(columns[cluster]) > 12 and np.ptp(height_m[cluster]) > 0.8
        if is_large and _is_thin(points[cluster]):
            pixels = np.column_stack([columns[cluster], rows[cluster]]).astype(np.int32)
            cv2.fillConvexPoly(remaining_m, cv2.convexHull(pixels), (0,))
            is_dropped[cluster] = True
    if not is_dropped.any():
        return
    for line_count in LINE_COUNTS:
        scan = frame._replace(sparse=remaining_m).get_scan(line_count)
        published_m = complete(frame.make_frame(scan)).depth[rows, columns]
        yield _make_percent_term(
            DROPOUT_MISSES, f"{line_count} lines", (published_m > depth_m + 1)[is_dropped]
        )


def measure_dust(complete: CompleteFn, frame: ScannedFrame, rng: np.random.Generator) -> Iterator[MetricTerm]:
    """Add a second, close return to random beams, and count the published pixels for each."""
    min_range_m, max_range_m = _DUST_RANGE_M
    for line_count in LINE_COUNTS:
        scan = frame.get_scan(line_count)
        beams = scan[rng.random(len(scan)) < _DUST_FRACTION] - BEAM_ORIGIN_M
        ranges_m = rng.uniform(min_range_m, max_range_m, (len(beams), 1))
        dust = BEAM_ORIGIN_M + beams * ranges_m / np.linalg.norm(beams, axis=1, keepdims=True)
        is_free = complete(frame.make_frame(scan)).dense > max_range_m + 1
        result = complete(frame.make_frame(np.concatenate([scan, dust])))
        echo_count = np.count_nonzero(is_free & (result.sparse > 0) & (result.sparse < max_range_m))
        pixel_count = np.count_nonzero(is_free & (result.depth < max_range_m))
        yield MetricTerm(DUST_PIXELS, f"{line_count} lines", int(pixel_count), int(echo_count))


def measure_outliers(
    complete: CompleteFn, classical: CompleteFn, frame: ScannedFrame
) -> Iterator[MetricTerm]:
    """Count errors over 10% at each output scale with 64 lines, and at each camera roll with 16 lines."""
    scan = frame.get_scan(64)
    for scale in OUTPUT_SCALES:
        for name, method in (("model", complete), ("classical", classical)):
            depth_m = method(frame.make_frame(scan, scale)).depth
            yield _count_outliers(f"output_scale {scale:g}, {name}", depth_m, frame.labels)
    scan = frame.get_scan(16)
    for roll_deg in (0, 90, 180, 270):
        depth_m = complete(frame.make_frame(scan)).depth
        yield _count_outliers(f"16 lines, camera rolled by {roll_deg} degrees", depth_m, frame.labels)
        frame = frame.roll_camera()


def _select_thin_objects(frame: ScannedFrame, visible_m: np.ndarray, ground: GroundModel) -> np.ndarray:
    """Return the (H, W) `visible_m` with only the returns on people, posts and trunks."""
    points, pixels = frame.unproject_to_lidar(visible_m), np.flatnonzero(visible_m)
    is_candidate = ground.is_obstacle(points, _MAX_OBJECT_HEIGHT_M) & (
        visible_m.take(pixels) < _MAX_OBJECT_DEPTH_M
    )
    mask = np.zeros(visible_m.shape, bool)
    for cluster in cluster_points(points, is_candidate):
        if len(cluster) >= 15 and np.ptp(points[cluster, 2]) > 0.6 and _is_thin(points[cluster]):
            mask.put(pixels[cluster], True)
    return visible_m * mask


def _is_thin(points: np.ndarray) -> bool:
    return bool(np.ptp(points[:, :2], axis=0).max() < _MAX_THIN_WIDTH_M)


def _count_outliers(case: str, depth_m: np.ndarray, labels: np.ndarray) -> MetricTerm:
    """Compare each label with the pixel of `depth_m`, which may be smaller, that contains its center."""
    rows, columns = ((np.argwhere(labels > 0) + 0.5) * np.divide(depth_m.shape, labels.shape)).astype(int).T
    return _make_percent_term(OUTLIERS, case, find_outliers(depth_m[rows, columns], labels[labels > 0]))


def _make_percent_term(metric: str, case: str, mask: np.ndarray) -> MetricTerm:
    return MetricTerm(metric, case, 100.0 * np.count_nonzero(mask), len(mask))
