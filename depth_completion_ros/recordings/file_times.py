"""Times in file names: seconds, then a decimal fraction or an integer count of ms, us or ns.

`1700000000_57000000` is at 0.057 s if it was formatted as `{sec}_{nanosec}`, whereas `1700000000.57` is at
0.57 s. The format is inferred from all names of one sensor.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from depth_completion_ros.errors import InputError

_UNIX_TIME = re.compile(r"(?<!\d)(1\d{9})(?:([._-]?)(\d{1,9}))?\D*$")
_SIMULATION_TIME = re.compile(r"(?<!\d)(\d{1,9})([._-])(\d{1,9})\D*$")
_MIN_SIMULATION_DIGITS = 6  # shorter suffixes are frame numbers, as in sequence2_0014
_MAX_FLOAT_DIGITS = 7  # of the fraction of a Unix time that is printed as a float64
_MIN_INTERVAL_NS = 2_000_000  # suffixes with smaller steps are frame numbers
_MIN_JITTER_RATIO = 2.0  # between two formats, to select the more regular one
_JITTER_FLOOR_NS = 1_000_000  # smaller differences between intervals are no evidence


class _NamedTime(NamedTuple):
    seconds: int
    separator: str
    digits: str


def parse_file_times(sensors: Sequence[Sequence[Path]]) -> dict[Path, int] | None:
    """Return the time in ns of each file of `sensors`, or None if the files must be paired by name.

    Raises InputError if the names are ambiguous, and the pairs depend on their interpretation.
    """
    named_times = [_split_names(files) for files in sensors]
    if not all(named_times):
        return None
    stamps_ns: dict[Path, int] = {}
    for files, times in zip(sensors, named_times, strict=True):
        times_ns = _resolve_times_ns(times)
        if times_ns is None:
            if all(set(other) <= set(times) or set(other) >= set(times) for other in named_times):
                return None
            example = min(zip(times, files, strict=True), key=lambda item: len(item[0].digits))[1]
            raise InputError(
                f"the time in {example} is ambiguous: its last digits may be a decimal fraction, or "
                "nanoseconds without zero padding",
                "rename the files with nine digits after the seconds, as in {sec}_{nanosec:09d}",
            )
        if len(unique_ns := np.unique(times_ns)) > 1 and np.median(np.diff(unique_ns)) < _MIN_INTERVAL_NS:
            return None
        stamps_ns |= zip(files, times_ns, strict=True)
        _require_unique_times(files, times_ns)
    return stamps_ns


def _split_names(files: Sequence[Path]) -> list[_NamedTime]:
    """Return the time in each name, or an empty list unless all `files` have one."""
    for pattern, min_digit_count in ((_UNIX_TIME, 0), (_SIMULATION_TIME, _MIN_SIMULATION_DIGITS)):
        matches = [match for file in files if (match := pattern.search(file.stem))]
        times = [_NamedTime(int(match[1]), match[2] or "", match[3] or "") for match in matches]
        if len(times) == len(files) and max(len(time.digits) for time in times) >= min_digit_count:
            return times
    return []


def _resolve_times_ns(times: list[_NamedTime]) -> list[int] | None:
    """Return `times` in ns, or None if their format is ambiguous."""
    suffixes = [time.digits for time in times if time.digits not in ("", "0")]
    widths = {len(digits) for digits in suffixes} or {0}
    width = max(widths)
    unit_ns = 10 ** ((9 - width) // 3 * 3)
    as_fraction = [time.seconds * 10**9 + int(time.digits.ljust(9, "0")) for time in times]
    as_integer = [time.seconds * 10**9 + int(time.digits or 0) * unit_ns for time in times]
    if as_fraction == as_integer:
        return as_fraction
    has_point = any(time.separator == "." for time in times)
    # A fraction has a fixed width or no trailing zeros, and an unpadded integer has no leading zeros.
    is_fraction = len(widths) == 1 or not any(digits.endswith("0") for digits in suffixes)
    is_integer = width >= 3 and not any(digits.startswith("0") for digits in suffixes)
    if is_fraction != is_integer:
        return as_fraction if is_fraction else as_integer
    if is_integer:
        if width > _MAX_FLOAT_DIGITS and (len(widths) > 1 or not has_point):
            return as_integer
        # The wrong format moves times across their neighbors, which makes the intervals irregular.
        fraction_jitter, integer_jitter = _compute_jitter_ns(as_fraction), _compute_jitter_ns(as_integer)
        if max(fraction_jitter, integer_jitter) > _MIN_JITTER_RATIO * min(fraction_jitter, integer_jitter):
            return as_fraction if fraction_jitter < integer_jitter else as_integer
    return as_fraction if has_point and width <= _MAX_FLOAT_DIGITS else None


def _compute_jitter_ns(times_ns: list[int]) -> float:
    """Return the mean absolute deviation of the intervals from their median, plus _JITTER_FLOOR_NS."""
    intervals_ns = np.diff(sorted(times_ns)) if len(times_ns) > 1 else np.zeros(1)
    return float(np.abs(intervals_ns - np.median(intervals_ns)).mean()) + _JITTER_FLOOR_NS


def _require_unique_times(files: Sequence[Path], times_ns: list[int]) -> None:
    first_files: dict[int, Path] = {}
    for file, time_ns in zip(files, times_ns, strict=True):
        if (first := first_files.setdefault(time_ns, file)).stem != file.stem:
            cause = f"{first} and {file.name} have the same time in their names"
            raise InputError(cause, "move each sensor's files into a separate directory")
