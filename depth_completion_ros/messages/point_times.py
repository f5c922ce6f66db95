"""Inference of the unit and origin of a cloud's per-point times from their values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

_UNITS_S = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_CYCLES_S = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_MAX_SWEEP_S = 0.6
"""Units differ by a factor of 1,000, so exactly one gives a sweep duration between 0.6 ms and this."""
_MAX_ROTATION_PERIOD_S = 0.21
_MAX_STAMP_OFFSET_S = 0.5
_RELATIVE = "from the cloud's stamp"
_UNSYNCHRONIZED = "on another clock than the stamp, which is taken as the first point's time"


class DeskewState(NamedTuple):
    """Whether a cloud's producer has already deskewed it."""

    instant: str = "none"
    """The time that all points were moved to: stamp, or the sweep's start, middle or end. none if raw."""
    reason: str = ""
    """How `instant` is known, for the log."""
    doubt: str = ""
    """A warning, if the points contradict the topic's name or the deskewed_to setting."""


@dataclass(frozen=True)
class PointClock:
    """The mapping from a time field's values to seconds. All numeric attributes are in the field's unit."""

    field_name: str
    unit_name: str
    start_value: float
    end_value: float
    """The unwrapped values at the start and end of the sweep, outliers excluded."""
    min_value: float
    """The smallest value, limited to 5% of the sweep duration before `start_value`."""
    wrap_period: float = 0.0
    """The value at which the field wraps to zero within this sweep, or 0 if it does not wrap."""
    origin: float = 0.0
    """The field's value at the cloud's stamp."""
    origin_name: str = _RELATIVE

    @property
    def unit_s(self) -> float:
        return _UNITS_S[self.unit_name]

    @property
    def start_s(self) -> float:
        """The start time of the sweep, relative to the cloud's stamp."""
        return (self.start_value - self.origin) * self.unit_s

    @property
    def end_s(self) -> float:
        return (self.end_value - self.origin) * self.unit_s

    @property
    def description(self) -> str:
        return f"point times from {self.field_name}, in {self.unit_name} {self.origin_name}"

    def get_instant_s(self, instant: str) -> float:
        """Return the time of a `DeskewState.instant`, relative to the cloud's stamp."""
        first_s = (self.min_value - self.origin) * self.unit_s
        times_s = {"start": first_s, "middle": (self.start_s + self.end_s) / 2, "end": self.end_s}
        return times_s.get(instant, 0.0)

    def convert_to_seconds(
        self, values: np.ndarray, stamp_s: float, get_points: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Convert N field `values` to (N,) float32 seconds, offset so that the cloud's stamp is `stamp_s`.

        Invalid values are estimated from the (N, 3) result of `get_points`.
        """
        if self.origin or self.wrap_period:
            values = np.subtract(values, self.origin, dtype=np.float64)
        if self.wrap_period:
            values = (values + self.wrap_period / 2) % self.wrap_period - self.wrap_period / 2
        times_s = values.astype(np.float32).ravel()
        times_s *= np.float32(self.unit_s)
        margin_s = self.end_s - self.start_s
        is_valid = (times_s >= self.start_s - margin_s) & (times_s <= self.end_s + margin_s)
        if not is_valid.all():  # NaN, or zero in a field of absolute times
            _fill_missing_times(times_s, is_valid, get_points())
        times_s += np.float32(stamp_s)
        return times_s

    def refine_with_previous(self, previous: "PointClock", stamp_ns: int, interval_ns: int) -> "PointClock":
        """Disambiguate the origin with the clock of the `previous` cloud, stamped `interval_ns` earlier.

        Small values resemble relative times, but are absolute if they advance with the stamps.
        """
        interval_s = interval_ns / 1e9
        drift_s = self.start_value * self.unit_s - previous.start_value * previous.unit_s - interval_s
        drift_s = min(abs(math.remainder(drift_s, period_s)) for period_s in (1, 2**32 * self.unit_s))
        if drift_s < 0.2 * min(interval_s, 1 - interval_s):
            return _infer_absolute_origin(self, stamp_ns, previous.origin_name)
        max_offset_s = max(-self.start_value, self.end_value) * self.unit_s
        if previous.origin_name == _RELATIVE and max_offset_s < _MAX_ROTATION_PERIOD_S:
            return replace(self, origin=0.0, origin_name=_RELATIVE)
        return self


def infer_point_clock(field_name: str, sample: np.ndarray, stamp_ns: int) -> PointClock | None:
    """Infer the clock from an (n,) `sample` of the field's values. Returns None if they are unusable."""
    values, wrap_period, unit_name = _unwrap_values(np.sort(sample[np.isfinite(sample)].astype(np.float64)))
    nonzero = values[values != 0]
    if len(nonzero) > 16 and nonzero[0] > 10 * (nonzero[-1] - nonzero[0]):
        values = nonzero  # zero marks a missing time
    if not len(values):
        return None
    outlier_count = len(values) // 200  # a few corrupt values must not determine the unit
    start, end = float(values[outlier_count]), float(values[-1 - outlier_count])
    if start == end:
        return None
    # The field's resolution must be finer than a sweep, which excludes float32 Unix times.
    resolution = np.spacing(sample.dtype.type(max(abs(start), abs(end)))) if sample.dtype.kind == "f" else 1
    plausible_units = (name for name, unit_s in _UNITS_S.items() if (end - start) * unit_s <= _MAX_SWEEP_S)
    if not (unit_name := unit_name or next(plausible_units, "")) or 4 * float(resolution) > end - start:
        return None
    min_value = max(float(values[0]), start - (end - start) / 20)
    relative = PointClock(field_name, unit_name, start, end, min_value, wrap_period)
    absolute = _infer_absolute_origin(relative, stamp_ns)
    if relative.start_s < 0.1 * (relative.end_s - relative.start_s):  # absolute times are never negative
        return relative if relative.end_s > -_MAX_STAMP_OFFSET_S else absolute
    # Relative times start near zero, unless the cloud covers only a sector of a rotation.
    starts_at_stamp = absolute.origin_name != _UNSYNCHRONIZED and abs(absolute.start_s) < 0.002
    return relative if relative.end_s < _MAX_ROTATION_PERIOD_S and not starts_at_stamp else absolute


def _infer_absolute_origin(clock: PointClock, stamp_ns: int, expected_name: str = "") -> PointClock:
    """Match the values to `stamp_ns`, in full or modulo a cycle. Otherwise the clock is unsynchronized."""
    unit_ns = round(clock.unit_s * 1e9)
    cycles_ns = {f"within the stamp's {name}": seconds * 10**9 for name, seconds in _CYCLES_S.items()}
    cycles_ns["as the low 32 bits of the stamp's clock"] = 2**32 * unit_ns
    for name, cycle_ns in {"on the stamp's clock": 0, **cycles_ns}.items():
        origin, tolerance_s = stamp_ns / unit_ns, _MAX_STAMP_OFFSET_S
        if cycle_ns:
            cycle_count = (stamp_ns - round(clock.start_value * unit_ns) + cycle_ns // 2) // cycle_ns
            origin = (stamp_ns - cycle_count * cycle_ns) / unit_ns
            # A false match is likely in a short cycle, or at the start of a long one.
            if cycle_ns < 10**10 or (clock.start_value * clock.unit_s < 1 and name != expected_name):
                tolerance_s = 0.02
            if clock.start_value * unit_ns > cycle_ns:
                continue
        if min(abs(clock.start_value - origin), abs(clock.end_value - origin)) * clock.unit_s <= tolerance_s:
            return replace(clock, origin=origin, origin_name=name)
    return replace(clock, origin=clock.min_value, origin_name=_UNSYNCHRONIZED)


def _unwrap_values(values: np.ndarray) -> tuple[np.ndarray, float, str]:
    """Unwrap sorted `values`. Returns them, the wrap period (or 0) and the unit that it implies (or "")."""
    gaps = np.diff(values)
    if len(gaps) and gaps.max() > (values[-1] - values[0]) / 2:
        wrap_index = int(gaps.argmax()) + 1
        for name, unit_s in _UNITS_S.items():
            for period in (*(round(seconds / unit_s) for seconds in _CYCLES_S.values()), 2**32):
                # A cloud cropped to the field of view can have a gap too, but not of nearly one period.
                duration_s = (period - gaps.max()) * unit_s
                if values[-1] - values[0] <= period and 0.0006 < duration_s < _MAX_ROTATION_PERIOD_S:
                    return np.concatenate([values[wrap_index:], values[:wrap_index] + period]), period, name
    return values, 0.0, ""


def estimate_spin_rate(azimuths: np.ndarray, times_s: np.ndarray) -> float:
    """Return a spinning LiDAR's rate in rad/s, from (n,) `azimuths` in rad at the sorted (n,) `times_s`."""
    # The median of local differences is valid even if a sector is missing.
    lag = max(len(times_s) // 16, 1)
    deltas = (azimuths[lag:] - azimuths[:-lag] + np.pi) % (2 * np.pi) - np.pi
    return float(np.median(deltas / (times_s[lag:] - times_s[:-lag]).clip(1e-9))) if len(deltas) else 0.0


def _fill_missing_times(times_s: np.ndarray, is_valid: np.ndarray, points: np.ndarray) -> None:
    """Estimate invalid `times_s` in place: from azimuth for a spinning LiDAR, else by index interpolation."""
    times_s[~is_valid] = 0
    x, y = points[:, 0], points[:, 1]
    is_return = np.isfinite(x) & ((x != 0) | (y != 0))
    missing = np.flatnonzero(is_return & ~is_valid)
    if not len(missing) or not len(valid := np.flatnonzero(is_return & is_valid)):
        return
    sample = valid[:: len(valid) // 2048 + 1]
    sample = sample[np.argsort(times_s[sample])]
    sample_s, azimuths = times_s[sample].astype(float), np.arctan2(y[sample], x[sample], dtype=float)
    angular_rate = estimate_spin_rate(azimuths, sample_s)
    phase = np.exp(1j * (azimuths - angular_rate * sample_s)).mean()
    if abs(phase) > 0.98 and abs(angular_rate) > 2 * np.pi / _MAX_SWEEP_S:
        period_s = 2 * np.pi / abs(angular_rate)
        # The rotation covers all valid times, and starts or ends at the stamp if possible.
        start_s = min(max(0.0 if sample_s.mean() > 0 else -period_s, sample_s[-1] - period_s), sample_s[0])
        estimates_s = (np.arctan2(y[missing], x[missing]) - np.angle(phase)) / angular_rate
        times_s[missing] = start_s + (estimates_s - start_s) % period_s
    else:
        times_s[missing] = np.interp(missing, valid, times_s[valid])
