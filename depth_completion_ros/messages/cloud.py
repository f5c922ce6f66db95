"""PointCloud2 to arrays: views of the message's bytes wherever the layout allows."""

import copy
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import is_return
from depth_completion_ros.messages.fields import POINT_FIELD_DTYPES, get_bytes, get_frame_id, get_stamp_ns
from depth_completion_ros.messages.point_times import DeskewState, PointClock, infer_point_clock
from depth_completion_ros.utils.limits import check_point_count

# In order of priority: pairs of seconds and nanoseconds fields, then single fields.
_TIME_FIELDS: tuple[tuple[str, ...], ...] = (
    *(("time_sec", "time_nsec"), ("timestamp_s", "timestamp_ns")),
    *zip(("time", "t", "timestamp", "time_stamp", "offset_time", "time_offset", "point_time_offset")),
    *zip(("timestamps", "stamp", "stamps", "point_time")),
)
_COARSE_SAMPLE_SIZE = 1024


@lru_cache(maxsize=4)
def _get_sample_fractions(size: int) -> np.ndarray:
    """Return `size` sorted fractions in [0, 1): a golden-ratio sequence, which aliases with no ring count."""
    return np.sort(np.arange(size) * 0.6180339887498949 % 1)


class Cloud:
    """A PointCloud2 `message` with a validated layout. Construction reads no points.

    `unit_m` is the unit of x, y and z in meters. Raises InputError for an inconsistent layout.
    """

    def __init__(self, message: Any, unit_m: float = 1.0) -> None:
        self.unit_m = unit_m
        self.deskew_state = DeskewState()
        """Set by the pipeline on arrival."""
        self.stamp_ns, self.frame_id = get_stamp_ns(message), get_frame_id(message)
        self._shape = height, width = int(message.height), int(message.width)
        self.point_count = height * width
        check_point_count(self.point_count)
        self._data = get_bytes(message)
        self.nbytes = len(self._data)
        self._byte_order = ">" if message.is_bigendian else "<"
        self._fields = {field.name.lower(): field for field in message.fields}
        point_step, row_step = int(message.point_step), int(message.row_step)
        if height == 1 or (row_step in (0, width) and self.nbytes == self.point_count * point_step):
            row_step = width * point_step  # unused for a single row, and some drivers leave it unset
        self._strides = row_step, point_step
        if not self.point_count:
            if self.nbytes:
                raise InputError(f"The cloud is {width}x{height} but holds data", "fix its width and height.")
            return
        # The last row's padding may be absent. Space for an extra point implies a wrong size.
        min_bytes = (height - 1) * row_step + width * point_step
        max_bytes = height * max(row_step, int(message.row_step)) + point_step - 1
        if point_step <= 0 or row_step < width * point_step or not min_bytes <= self.nbytes <= max_bytes:
            raise InputError(
                f"The cloud has {self.nbytes} bytes, which does not fit {width}x{height} points with "
                f"point_step {point_step} and row_step {message.row_step}",
                "fix the publisher's sizes.",
            )
        self._axes = [self._get_field_view(name) for name in "xyz"]
        spans = sorted((self._fields[name].offset, self._get_field_view(name).itemsize) for name in "xyz")
        if any(start + size > next_start for (start, size), (next_start, _) in pairwise(spans)):
            raise InputError("The cloud's x, y and z fields overlap", "fix the publisher's field offsets.")
        if any(axis.dtype.kind != "f" for axis in self._axes):
            raise InputError("The cloud's x, y and z are integers, of unknown unit", "publish float meters.")
        self._time_names = next((names for names in _TIME_FIELDS if set(names) <= self._fields.keys()), ())
        self._time_views = [self._get_field_view(name) for name in self._time_names]

    def _get_field_view(self, name: str) -> np.ndarray:
        """Return a (height, width) view of the field `name`."""
        field = self._fields.get(name)
        if field is None:
            names = ", ".join(map(repr, list(self._fields)[:12])) or "none"
            raise InputError(f"The cloud has no {name} field (it has {names})", "publish x, y and z.")
        if field.datatype not in POINT_FIELD_DTYPES:
            raise InputError(f"The cloud's {name} has unknown datatype {field.datatype}", "fix the driver.")
        dtype = np.dtype(self._byte_order + POINT_FIELD_DTYPES[field.datatype])
        point_step = self._strides[1]
        if not 0 <= field.offset <= point_step - dtype.itemsize:
            cause = f"The cloud's {name} at offset {field.offset} lies outside its {point_step}-byte points"
            raise InputError(cause, "fix the publisher's field offsets.")
        return np.ndarray(self._shape, dtype, self._data, int(field.offset), self._strides)

    def get_points(self) -> np.ndarray:
        """Return (N, 3) points in meters, invalid returns included: float32, or float64 if stored so."""
        points = self._get_unscaled_points()
        return points if self.unit_m == 1 else points * self.unit_m

    def _get_unscaled_points(self) -> np.ndarray:
        if not self.point_count:
            return np.empty((0, 3), np.float32)
        row_step, point_step = self._strides
        dtype = np.dtype(np.float64 if any(axis.itemsize == 8 for axis in self._axes) else np.float32)
        offset = int(self._fields["x"].offset)
        offsets = [self._fields[name].offset - offset for name in "xyz"]
        is_packed = (
            offsets == [0, dtype.itemsize, 2 * dtype.itemsize] and row_step == self._shape[1] * point_step
        )
        if is_packed and all(axis.dtype == dtype for axis in self._axes):
            return np.ndarray((self.point_count, 3), dtype, self._data, offset, (point_step, dtype.itemsize))
        return np.stack(self._axes, axis=-1, dtype=dtype).reshape(-1, 3)

    def sample_points(self, size: int = _COARSE_SAMPLE_SIZE) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Sample up to `size` valid returns. Returns (n, 3) float64 meters, and their rows and columns."""
        if not self.point_count:
            return np.empty((0, 3)), ()
        if self.point_count <= size:
            indices = np.arange(self.point_count)
        else:
            indices = (_get_sample_fractions(size) * self.point_count).astype(np.intp)
        location = np.divmod(indices, self._shape[1])
        with np.errstate(invalid="ignore"):
            points = np.stack([axis[location] for axis in self._axes], dtype=np.float64).T * self.unit_m
            is_valid = is_return(points) & (np.abs(points).max(axis=1) < 1e9)
        return points[is_valid], (location[0][is_valid], location[1][is_valid])

    @cached_property
    def coarse_sample(self) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """A cached `sample_points` result, large enough for clock inference and field-of-view checks."""
        sample = self.sample_points()
        return sample if len(sample[0]) >= 32 else self.sample_points(128 * _COARSE_SAMPLE_SIZE)

    def _get_raw_times(self, location: Any) -> np.ndarray:
        if len(self._time_views) == 1:
            return self._time_views[0][location]
        return self._time_views[0][location] + self._time_views[1][location] * 1e-9

    @cached_property
    def clock(self) -> PointClock | None:
        """The unit and origin of the per-point times, or None if the cloud has no usable times."""
        points, location = self.coarse_sample
        if not len(points) or not self._time_views:
            return None
        with np.errstate(all="ignore"):
            raw_times = self._get_raw_times(location)
            return infer_point_clock(" and ".join(self._time_names), raw_times, self.stamp_ns)

    def refine_clock(self, previous: "Cloud") -> "Cloud":
        """Return this cloud with its `clock` disambiguated by the `previous` cloud of the same LiDAR."""
        if self.clock is None or previous.clock is None:
            return self
        refined = copy.copy(self)
        interval_ns = self.stamp_ns - previous.stamp_ns
        refined.clock = self.clock.refine_with_previous(previous.clock, self.stamp_ns, interval_ns)
        return refined

    @property
    def is_deskewed(self) -> bool:
        return self.deskew_state.instant != "none"

    @property
    def span_ns(self) -> tuple[int, int]:
        """The minimum and the maximum of `get_times_s`, as stamps."""
        start_s, end_s = (self.clock.start_s, self.clock.end_s) if self.clock else (0.0, 0.0)
        if self.clock and self.is_deskewed:
            start_s = end_s = self.clock.get_instant_s(self.deskew_state.instant)
        return self.stamp_ns + round(start_s * 1e9), self.stamp_ns + round(end_s * 1e9)

    def get_times_s(self, since_ns: int) -> np.ndarray | float:
        """Return the times in s after `since_ns` at which the points' coordinates hold: (N,) or a scalar."""
        if self.is_deskewed:
            return (self.span_ns[0] - since_ns) / 1e9
        return self.get_measurement_times_s(since_ns)

    def get_measurement_times_s(self, since_ns: int) -> np.ndarray | float:
        """Return (N,) float32 point times in s after `since_ns`, or the stamp's time if `clock` is None."""
        stamp_s = (self.stamp_ns - since_ns) / 1e9
        if self.clock is None:
            return stamp_s
        with np.errstate(all="ignore"):
            return self.clock.convert_to_seconds(self._get_raw_times(...), stamp_s, self.get_points)

    def get_sample_times_s(self) -> np.ndarray:
        """Return the (n,) measurement times of `coarse_sample` in s after the stamp."""
        points, location = self.coarse_sample
        if self.clock is None:
            return np.zeros(len(points), np.float32)
        with np.errstate(all="ignore"):
            return self.clock.convert_to_seconds(self._get_raw_times(location), 0.0, lambda: points)
