"""Detection of objects that travel in the vehicle's direction, from two consecutive sweeps.

Deskewing assumes a static world, so it displaces a lead vehicle by the distance that the LiDAR travels
between the measurement and the exposure. Such an object shows a face, a surface across the direction of
travel, that approaches more slowly than the static world. It has moved if one sweep sees through the position
where the other sweep would put it if it were static. The ground, walls and guard rails have no face, and a
row of posts is never seen through, so they stay static.

The kernels work in the travel frame: the LiDAR's origin, with x along its velocity. A range image has cells
of y and z, both divided by |x| + |y|, for the forward and then for the rearward directions.
"""

# mypy: allow-untyped-defs

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from depth_completion_ros.geometry.frame import Scan
from depth_completion_ros.utils.jit import jit_compile, jit_inline

_MAX_POINTS = 32_000
_CELLS_PER_UNIT = 100  # about 0.6 degrees
_HALF_ROWS, _HALF_COLUMNS = 60, 70  # up to 30 degrees of elevation, and 67 degrees from the line of travel
_MAX_ROW_GAP, _MAX_COLUMN_GAP = 8, 4  # between adjacent returns; also the padding of the image
_ROW_COUNT = 2 * (_HALF_ROWS + _MAX_ROW_GAP)
_SIDE_COLUMNS = 2 * (_HALF_COLUMNS + _MAX_COLUMN_GAP)
_ROW_STRIDE = 2 * _SIDE_COLUMNS
_MIN_RANGE_M = 1.0
_MIN_TRAVEL_M = 0.25
"""The distance that the LiDAR must travel between the sweeps, to exceed the noise of the ranges."""
# A closing ratio is the speed at which an object approaches, divided by the speed of the LiDAR.
_MIN_CLOSING_RATIO, _MAX_CLOSING_RATIO = -1.0, 0.75
_RATIO_STEP = 1 / 64
_MAX_COMOVING_RATIO = 0.5
"""Below this closing ratio, an object moves with the vehicle, and is never moved away from the LiDAR."""
_MAX_FACE_SLOPE = 1.5  # depth for each unit of height or width
_MAX_BEARING_SLOPE = 1.2  # beyond 50 degrees from the line of travel, range noise makes faces of walls
_MIN_MOVED_CELLS = 3
_MIN_MOVED_FRACTION = 0.4
_BEAM_TIME_TOLERANCE_S = 0.012
_PATH_HALF_WIDTH_M = 0.5
_BOX_MARGIN_M, _BOX_HEADROOM_M = 0.2, 0.8
_MAX_BOX_LENGTH_M = 6.0
_MIN_HEADWAY_S = 0.6
"""No static object is in the space that a moving object reaches within this time."""
_MAX_OBJECTS = 32


class MovingObjects(NamedTuple):
    travel_from_lidar: np.ndarray
    """(3, 3) float32 rotation."""
    faces: np.ndarray
    """(n, 7) in the travel frame: the minimum and the maximum x, y and z in m, then the closing ratio."""


def find_moving_objects(scan: Scan, reference: Scan) -> MovingObjects | None:
    """Return the objects of `scan` that travel in the LiDAR's direction, or None if there are none.

    `reference` is the previous or the next sweep. The times of both are relative to the same exposure.
    """
    _load_kernels()
    speed_m_s = float(np.linalg.norm(scan.twist[:3]))
    if not (len(scan.points) and len(reference.points)):
        return None
    times_s = [_get_middle_time_s(sweep) for sweep in (scan, reference)]
    if not speed_m_s * abs(times_s[0] - times_s[1]) > _MIN_TRAVEL_M:
        return None
    rotation = _build_travel_rotation(*(scan.twist[:3] / speed_m_s).tolist())
    faces = _compare_sweeps((scan, reference), times_s, rotation)
    return MovingObjects(rotation, faces) if len(faces) else None


def compensate_moving_objects(
    scan: Scan, objects: MovingObjects, measurement_times_s: np.ndarray | float | None, is_inverted: bool
) -> Scan:
    """Return `scan` with times that deskew the points of `objects` by their motion relative to the LiDAR.

    `measurement_times_s` (N,) is for a cloud that is already deskewed, whose own times are those of its
    producer's instant. `is_inverted` says that the LiDAR's z axis points down.
    """
    speed_m_s = np.linalg.norm(scan.twist[:3])
    boxes = objects.faces.copy()
    # The roof and the sides lie beyond the face.
    lengths_m = np.minimum(_MAX_BOX_LENGTH_M, _MIN_HEADWAY_S * speed_m_s * (1 - boxes[:, 6]))
    boxes[:, 0] -= np.where(boxes[:, 0] < 0, lengths_m, 0)
    boxes[:, 3] += np.where(boxes[:, 3] > 0, lengths_m, 0)
    boxes[:, :2] -= _BOX_MARGIN_M
    boxes[:, 3:5] += _BOX_MARGIN_M
    boxes[:, 2 if is_inverted else 5] += -_BOX_HEADROOM_M if is_inverted else _BOX_HEADROOM_M
    times_s = _to_array(scan.time_s, len(scan.points))
    measured_s = times_s if measurement_times_s is None else _to_array(measurement_times_s, len(times_s))
    _adjust_times(
        _get_points(scan), times_s, measured_s, scan.seconds_per_radian, objects.travel_from_lidar, boxes
    )
    return replace(scan, time_s=times_s)


@cache
def _load_kernels() -> None:
    """Compile or load the kernels at the first frame, so that this delays no frame once the vehicle moves."""
    scan = Scan(np.ones((4, 3), np.float32), np.eye(4), twist=np.ones(6))
    _compare_sweeps((scan, scan), (0.0, -0.1), np.eye(3, dtype=np.float32))
    compensate_moving_objects(scan, MovingObjects(np.eye(3, dtype=np.float32), np.ones((1, 7))), None, False)


def _compare_sweeps(scans: Sequence[Scan], times_s: Sequence[float], rotation: np.ndarray) -> np.ndarray:
    """Return `MovingObjects.faces` for two `scans`, with their middle `times_s` and travel_from_lidar."""
    twist = (scans[0].twist.reshape(2, 3) @ rotation.T).astype(np.float32).ravel()
    images, static_ranges_m = [], []
    for scan, time_s in zip(scans, times_s, strict=True):
        stride = -(-len(scan.points) // _MAX_POINTS) | 1  # an odd stride aliases with no ring count
        points, point_times_s = _get_points(scan), _to_array(scan.time_s, len(scan.points), stride)
        images.append(_fill_range_image(points, stride, point_times_s, scan.seconds_per_radian, rotation))
        static_ranges_m.append(_render_static_ranges(images[-1][1], twist, time_s))
    return _find_moving_faces(*images[0], *images[1][:2], *static_ranges_m, *times_s, twist)


def _build_travel_rotation(x: float, y: float, z: float) -> np.ndarray:
    """Return (3, 3) float32 travel_from_lidar for the unit velocity `x`, `y`, `z`."""
    if abs(z) > 0.9:  # a cloud in optical axes, whose y points down
        body_from_optical = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], np.float32)
        return _build_travel_rotation(z, -x, -y) @ body_from_optical
    length = math.hypot(x, y)
    rows = (x, y, z), (-y / length, x / length, 0), (-x * z / length, -y * z / length, length)
    return np.array(rows, np.float32)


def _get_middle_time_s(scan: Scan) -> float:
    if isinstance(scan.time_s, np.ndarray):
        return float(scan.time_s[:: len(scan.time_s) // 61 | 1].mean())
    return float(scan.time_s)


def _get_points(scan: Scan) -> tuple[np.ndarray, ...]:
    """Return x, y and z as read-only float32 columns, which have one Numba type for any point step."""
    with np.errstate(over="ignore", invalid="ignore"):
        points = np.require(scan.points, np.float32, "A").view()
    points.flags.writeable = False
    return tuple(points.T)


def _to_array(times_s: np.ndarray | float, count: int, stride: int = 1) -> np.ndarray:
    """Return every `stride`-th of the scalar or (count,) `times_s`, as a new float32 array."""
    if np.ndim(times_s):
        return np.asarray(times_s)[::stride].astype(np.float32)
    return np.full(-(-count // stride), times_s, np.float32)


@jit_inline
def _get_axes(rotation):
    return (
        (rotation[0, 0], rotation[0, 1], rotation[0, 2]),
        (rotation[1, 0], rotation[1, 1], rotation[1, 2]),
        (rotation[2, 0], rotation[2, 1], rotation[2, 2]),
    )


@jit_inline
def _rotate(axes, x, y, z):
    a, b, c = axes
    return a[0] * x + a[1] * y + a[2] * z, b[0] * x + b[1] * y + b[2] * z, c[0] * x + c[1] * y + c[2] * z


@jit_inline
def _get_cell(x, y, z):
    """Return the flat index of the cell of a float32 point, or -1 if it is outside the image."""
    range_m = abs(x) + abs(y)
    scale = np.float32(_CELLS_PER_UNIT) / range_m
    column, row = y * scale, z * scale
    is_inside = (abs(column) < np.float32(_HALF_COLUMNS)) & (abs(row) < np.float32(_HALF_ROWS))
    column += np.float32(_SIDE_COLUMNS / 2) if x > 0 else np.float32(_SIDE_COLUMNS * 1.5)
    cell = np.floor(row + np.float32(_ROW_COUNT / 2)) * np.float32(_ROW_STRIDE) + np.floor(column)
    return np.int32(cell if is_inside & (range_m > np.float32(_MIN_RANGE_M)) else np.float32(-1))


@jit_inline
def _move_static_point(samples, index, twist, time_s):
    """Return the position at `time_s` of the sample with `index` if it is static."""
    x, y, z = samples[index, 0], samples[index, 1], samples[index, 2]
    delay_s = samples[index, 3] - np.float32(time_s)
    mean_x = x + np.float32(0.5) * delay_s * twist[0]
    return (
        x + delay_s * (twist[0] + twist[4] * z - twist[5] * y),
        y + delay_s * (twist[5] * mean_x - twist[3] * z),
        z + delay_s * (twist[3] * y - twist[4] * mean_x),
    )


@jit_compile
def _fill_range_image(points, stride, times_s, seconds_per_radian, rotation):
    """Return each cell's sample index or -1, the (n, 4) samples of x, y, z and time, and their (n,) cells.

    A cell's sample is its nearest among every `stride`-th point. `times_s` already has that stride.
    """
    xs, ys, zs = points
    # The arithmetic has its own loop over contiguous arrays, so that it is vectorized.
    copied, point_cells = np.empty((3, len(times_s)), np.float32), np.empty(len(times_s), np.int32)
    for i in range(len(times_s)):
        copied[0, i], copied[1, i], copied[2, i] = xs[i * stride], ys[i * stride], zs[i * stride]
    axes, ranges_m = _get_axes(rotation), np.empty(len(times_s), np.float32)
    for i in range(len(times_s)):
        x, y, z = _rotate(axes, copied[0, i], copied[1, i], copied[2, i])
        point_cells[i], ranges_m[i] = _get_cell(x, y, z), abs(x) + abs(y)
    indices = np.full(_ROW_COUNT * _ROW_STRIDE, -1, np.int32)
    cells, count = np.empty(len(times_s), np.int32), 0
    for i in range(len(times_s)):  # `indices` holds the nearest point, and then its sample
        cell = point_cells[i]
        if cell >= 0:
            nearest = indices[cell]
            cells[count] = cell
            count += nearest < 0
            indices[cell] = i if (nearest < 0) | (ranges_m[i] < ranges_m[max(nearest, 0)]) else nearest
    samples = np.empty((count, 4), np.float32)
    for index in range(count):
        i = indices[cells[index]]
        x, y, z, time_s = copied[0, i], copied[1, i], copied[2, i], times_s[i]
        if seconds_per_radian:  # this azimuth is within 4 degrees, and much cheaper than atan2
            time_s += seconds_per_radian * math.copysign(1 - x / (abs(x) + abs(y)), y) * (math.pi / 2)
        samples[index, 0], samples[index, 1], samples[index, 2] = _rotate(axes, x, y, z)
        samples[index, 3], indices[cells[index]] = time_s, index
    return indices, samples, cells[:count]


@jit_compile
def _render_static_ranges(samples, twist, time_s):
    """Return each cell's minimum range at `time_s` if all `samples` are static, or infinity."""
    ranges_m = np.full(_ROW_COUNT * _ROW_STRIDE, np.inf, np.float32)
    for index in range(len(samples)):
        x, y, z = _move_static_point(samples, index, twist, time_s)
        cell = _get_cell(x, y, z)
        if cell >= 0:
            ranges_m[cell] = min(ranges_m[cell], abs(x) + abs(y))
    return ranges_m


@jit_compile
def _find_neighbor(indices, cell, direction):
    """Return the index of the next sample from `cell` in `direction` (up, down, left or right), or -1."""
    step, max_gap = (_ROW_STRIDE, _MAX_ROW_GAP) if direction < 2 else (1, _MAX_COLUMN_GAP)
    step = -step if direction % 2 else step
    for distance in range(1, max_gap + 1):
        if indices[cell + distance * step] >= 0:
            return indices[cell + distance * step]
    return -1


@jit_inline
def _is_face_step(samples, index, other, direction):
    """Whether the step between two samples is steep enough for a face, unlike the ground or a side wall."""
    dx, dy = abs(samples[other, 0] - samples[index, 0]), abs(samples[other, 1] - samples[index, 1])
    if direction < 2:
        return max(dx, dy) < _MAX_FACE_SLOPE * abs(samples[other, 2] - samples[index, 2])
    return dx < _MAX_FACE_SLOPE * dy


@jit_compile
def _is_face(indices, samples, index, cell):
    for axis in range(2):
        has_step = False
        for direction in range(2 * axis, 2 * axis + 2):
            other = _find_neighbor(indices, cell, direction)
            if other >= 0 and _is_face_step(samples, index, other, direction):
                has_step = True
                break
        if not has_step:
            return False
    return True


@jit_compile
def _match_sample(samples, index, cell, reference_indices, reference_samples, speed_m_s):
    """Return the reference sample in the direction of `cell` and the closing ratio, which may be NaN."""
    for offset in (0, 1, -1, _ROW_STRIDE, -_ROW_STRIDE):
        other = reference_indices[cell + offset]
        if other >= 0:
            travel_m = speed_m_s * (samples[index, 3] - reference_samples[other, 3])
            if abs(travel_m) > _MIN_TRAVEL_M:
                return other, (reference_samples[other, 0] - samples[index, 0]) / travel_m
    return -1, np.nan


@jit_compile
def _get_min_range_m(ranges_m, cell):
    """Return the minimum range around `cell`, or NaN unless there are returns both above and below it."""
    minimum_m = np.inf
    for offset in range(-2, 3):
        minimum_m = min(minimum_m, ranges_m[cell + offset])
    for step in (_ROW_STRIDE, -_ROW_STRIDE):
        row_m = np.inf
        for distance in range(1, _MAX_ROW_GAP + 1):
            for offset in range(-2, 3):
                row_m = min(row_m, ranges_m[cell + distance * step + offset])
            if row_m < np.inf:
                break
        if row_m == np.inf:
            return np.nan
        minimum_m = min(minimum_m, row_m)
    return minimum_m


@jit_compile
def _test_free_space(samples, index, own_time_s, twist, time_s, ranges_m):
    """Return 1 if the sweep of `ranges_m` sees through a sample, -1 if it does not, and 0 if that is unknown.

    `time_s` is the middle of that sweep, and `own_time_s` is the middle of the sample's sweep.
    """
    x, y, z = _move_static_point(samples, index, twist, time_s)
    cell, range_m = _get_cell(x, y, z), abs(x) + abs(y)
    # The position must also have been in the image when the other sweep's beams passed it.
    nearest_x = abs(x) - twist[0] * (abs(samples[index, 3] - own_time_s) + _BEAM_TIME_TOLERANCE_S)
    is_observed = cell >= 0 and nearest_x > 0 and _get_cell(np.float32(nearest_x), y, z) >= 0
    minimum_m = _get_min_range_m(ranges_m, cell) if is_observed else np.nan
    if math.isnan(minimum_m):  # nothing static can be in the vehicle's path and already too near to be seen
        return 1 if abs(y) < _PATH_HALF_WIDTH_M and abs(x) < _MIN_HEADWAY_S * twist[0] else 0
    margin_m = 0.1 + 0.15 * abs(x - samples[index, 0]) + 0.002 * range_m
    return 1 if minimum_m > range_m + margin_m else -1


@jit_compile
def _collect_face(indices, samples, cells, seed, is_visited, members):
    """Write the connected face samples around `seed` to `members` by a flood fill, and return their count."""
    members[0], count, position = seed, 1, 0
    while position < count:
        index = members[position]
        position += 1
        for direction in range(4):
            other = _find_neighbor(indices, cells[index], direction)
            if other < 0 or is_visited[other] or not _is_face_step(samples, index, other, direction):
                continue
            if abs(samples[other, 0] - samples[index, 0]) < 0.5:
                is_visited[other] = True
                if _is_face(indices, samples, other, cells[other]):
                    members[count] = other
                    count += 1
    return count


@jit_inline
def _write_bounds(samples, members, count, bounds):
    """Write the minimum and the maximum x, y and z of `count` `members`, each widened by its cell's size."""
    for axis in range(3):
        bounds[axis], bounds[3 + axis] = np.inf, -np.inf
        for position in range(count):
            value_m = samples[members[position], axis]
            cell_size_m = abs(samples[members[position], 0]) / _CELLS_PER_UNIT
            bounds[axis] = min(bounds[axis], value_m - cell_size_m)
            bounds[3 + axis] = max(bounds[3 + axis], value_m + cell_size_m)


@jit_inline
def _find_median_bin(histogram, count):
    """Return the bin of the median of `count` values. np.median would double the compilation time."""
    index, cumulative_count = 0, histogram[0]
    while 2 * cumulative_count < count:
        index += 1
        cumulative_count += histogram[index]
    return index


@jit_compile
def _find_moving_faces(
    indices,
    samples,
    cells,
    reference_indices,
    reference_samples,
    ranges_m,
    reference_ranges_m,
    time_s,
    reference_time_s,
    twist,
):
    """Return `MovingObjects.faces`."""
    faces, face_count = np.empty((_MAX_OBJECTS, 7)), 0
    is_visited = np.zeros(len(samples), np.bool_)
    members = np.empty(len(samples), np.int32)
    for seed in range(len(samples)):
        is_ahead = abs(samples[seed, 1]) < _MAX_BEARING_SLOPE * abs(samples[seed, 0])
        if is_visited[seed] or not is_ahead or not _is_face(indices, samples, seed, cells[seed]):
            continue
        _, ratio = _match_sample(samples, seed, cells[seed], reference_indices, reference_samples, twist[0])
        if not _MIN_CLOSING_RATIO < ratio < _MAX_CLOSING_RATIO:
            continue
        is_visited[seed] = True
        count = _collect_face(indices, samples, cells, seed, is_visited, members)
        moved_count = static_count = 0
        histogram = np.zeros(int((_MAX_CLOSING_RATIO - _MIN_CLOSING_RATIO) / _RATIO_STEP) + 2, np.int32)
        for position in range(count):
            index = members[position]
            other, ratio = _match_sample(
                samples, index, cells[index], reference_indices, reference_samples, twist[0]
            )
            if not _MIN_CLOSING_RATIO < ratio < _MAX_CLOSING_RATIO:
                static_count += abs(ratio - 1) <= 1 - _MAX_CLOSING_RATIO
                continue
            # If both samples were static, one would hide the other.
            if samples[index, 0] * (time_s - reference_time_s) > 0:
                vote = _test_free_space(reference_samples, other, reference_time_s, twist, time_s, ranges_m)
            else:
                vote = _test_free_space(samples, index, time_s, twist, reference_time_s, reference_ranges_m)
            histogram[int((ratio - _MIN_CLOSING_RATIO) / _RATIO_STEP + 0.5)] += vote > 0
            moved_count += vote > 0
            static_count += vote < 0
        is_moving = moved_count >= _MIN_MOVED_FRACTION * (moved_count + static_count)
        if is_moving and moved_count >= _MIN_MOVED_CELLS and face_count < _MAX_OBJECTS:
            _write_bounds(samples, members, count, faces[face_count])
            faces[face_count, 6] = _MIN_CLOSING_RATIO + _RATIO_STEP * _find_median_bin(histogram, moved_count)
            face_count += 1
    return faces[:face_count]


@jit_compile
def _adjust_times(points, times_s, measured_s, seconds_per_radian, rotation, boxes):
    """Subtract from `times_s` the part of each delay that the point's object has traveled along, in place."""
    (xs, ys, zs), axes = points, _get_axes(rotation)
    for i in range(len(xs)):
        x, y, z = _rotate(axes, xs[i], ys[i], zs[i])
        for box in range(len(boxes)):
            is_inside = boxes[box, 1] <= y <= boxes[box, 4] and boxes[box, 0] <= x <= boxes[box, 3]
            if is_inside and boxes[box, 2] <= z <= boxes[box, 5]:
                delay_s = measured_s[i] + seconds_per_radian * math.atan2(ys[i], xs[i])
                ratio = boxes[box, 6]
                if ratio < _MAX_COMOVING_RATIO and ratio * delay_s * x > 0:
                    ratio = 0
                times_s[i] -= (1 - ratio) * delay_s
                break
