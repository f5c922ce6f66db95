"""Validated access to the entries of a YAML, JSON or XML calibration file."""

import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.yaml_files import parse_yaml
from depth_completion_ros.settings import convert_matrix_to_pose

FORMATS_FIX = (
    "give a file of camera_calibration, OpenCV, Kalibr, Autoware, KITTI, direct_visual_lidar_calibration, "
    "FAST-Calib, FAST-LIVO, OpenCalib, VINS or SUSTechPOINTS."
)
_MAX_DIMENSION = 64  # Bounds the rows and columns that are read, since YAML aliases can expand without limit.
_NAN_SPELLINGS = (".Nan", ".nan", ".NaN")  # Those of OpenCV and YAML, which `float` does not parse.
_VALID_LENGTHS = (4, 5, 8, 9, 12, 14)  # Of distortion vectors and matrices.


def _normalize_key(key: object) -> str:
    return re.sub(r"[\W_]", "", str(key).lower())


class CalibrationTable:
    """The `entries` of the file at `path`. Keys ignore case and separators: camera_matrix is cameraMatrix.

    Getters read the first of `names` that exists. A missing, empty or non-finite number raises InputError.
    """

    def __init__(self, entries: Any, path: Path) -> None:
        if not isinstance(entries, dict):
            raise InputError(f"{path} is not a calibration", FORMATS_FIX)
        self.entries = entries
        self.path = path

    def match_keys(self, pattern: str) -> list[str]:
        """Return the keys that match the regular expression `pattern` in lowercase, without separators."""
        return [key for key in self.entries if re.fullmatch(pattern, _normalize_key(key))]

    def find_key(self, *names: str) -> str | None:
        """Return the file's spelling of the first of `names` that exists, or None."""
        for name in names:
            if len(keys := self.match_keys(_normalize_key(name))) > 1:
                raise self.make_error(f"{keys[0]} and {keys[1]} are equivalent keys", "keep one.")
            if keys:
                return keys[0]
        return None

    def get_table(self, name: str) -> "CalibrationTable":
        """Return the nested table `name`, or an empty one."""
        return CalibrationTable(self.entries.get(self.find_key(name), {}), self.path)

    def find_table(self, name: str) -> "CalibrationTable | None":
        """Return the nested table `name`, or None if that entry is missing or has another type."""
        entry = self.entries.get(self.find_key(name))
        return CalibrationTable(entry, self.path) if isinstance(entry, dict) else None

    def get_string(self, *names: str) -> str:
        """Return a string or integer entry as a stripped string, or an empty string."""
        value = self.entries.get(self.find_key(*names))
        return str(value).strip() if isinstance(value, str | int) else ""

    def get_floats(self, count: int | None, *names: str, allow_nan: bool = False) -> tuple[float, ...]:
        """Return `count` row-major values (any number if None) of a list, string or OpenCV matrix."""
        key = self.find_key(*names)
        if key is None:
            raise self.make_error(f"there is no {names[0]}", "add it.")
        entry = self.entries[key]
        matrix = CalibrationTable(entry if isinstance(entry, dict) else {"data": entry}, self.path)
        values = self._parse_floats(key, matrix.entries.get(matrix.find_key("data")), allow_nan)
        if count is not None and len(values) != count:
            raise self.make_error(f"{key} has {len(values)} numbers", f"give {count}.")
        if matrix.find_key("rows") and matrix.find_key("cols"):
            size = matrix.get_int("rows") * matrix.get_int("cols")
            if any(values[size:]) or (len(values) != size and len(values) not in _VALID_LENGTHS):
                cause = f"{key} has {len(values)} numbers, but its rows and cols make {size}"
                raise self.make_error(cause, "correct them, and write decimals with a point.")
        return values

    def get_scalars(self, *names: str, default: float | None = None) -> tuple[float, ...]:
        """Return one number for each of `names`. A missing one is `default`, if that is given."""
        return tuple(
            default if default is not None and not self.find_key(name) else self.get_floats(1, name)[0]
            for name in names
        )

    def get_ints(self, count: int, *names: str) -> tuple[int, ...]:
        """Return `count` non-negative integers."""
        values = self.get_floats(count, *names)
        if invalid := [value for value in values if not (0 <= value < 1e9 and value.is_integer())]:
            raise self.make_error(f"{names[0]} is {invalid[0]:g}", "give a whole number of pixels.")
        return tuple(map(int, values))

    def get_int(self, *names: str, default: int | None = None) -> int:
        """Return one non-negative integer, or `default` if that is given and the entry is missing."""
        return default if default is not None and not self.find_key(*names) else self.get_ints(1, *names)[0]

    def get_pose(self, name: str, inverted: bool = False) -> tuple[float, ...]:
        """Return x y z qx qy qz qw of the 4x4 or 3x4 transform `name`, or of its inverse if `inverted`."""
        return convert_matrix_to_pose(self.get_floats(None, name), f"{self.path}: {name}", inverted)

    def make_error(self, cause: str, fix: str) -> InputError:
        """Return an InputError whose `cause` is prefixed with the file's path."""
        return InputError(f"{self.path}: {cause}", fix)

    def _parse_floats(self, key: str, value: Any, allow_nan: bool) -> tuple[float, ...]:
        rows = re.findall(r"[^\s,;\[\]]+", value) if isinstance(value, str) else value
        rows = rows[:_MAX_DIMENSION] if isinstance(rows, list) else [] if rows is None else [rows]
        items = [item for row in rows for item in (row[:_MAX_DIMENSION] if isinstance(row, list) else [row])]
        if not items:
            raise self.make_error(f"{key} is empty", "give its values, including any zeros.")
        try:
            values = tuple(math.nan if item in _NAN_SPELLINGS else float(item) for item in items)
        except (TypeError, ValueError, OverflowError):
            values = (math.inf,)
        is_valid = all(math.isfinite(value) or (allow_nan and math.isnan(value)) for value in values)
        if not is_valid or any(isinstance(item, bool) for item in items):
            raise self.make_error(f"{key} has a value that is not a number", "correct it.")
        return values


def parse_table(text: str, path: Path) -> CalibrationTable:
    """Parse the YAML, JSON or XML `text` of the file at `path`."""
    if text.lstrip().startswith("<"):
        return CalibrationTable(_parse_xml(text, path), path)
    if text.lstrip().startswith("{"):  # JSON is YAML, except for tabs and the comments that OpenCV adds.
        text = re.sub(r"(?m)^ *//.*", "", text.expandtabs())
    table = CalibrationTable(parse_yaml(text, str(path)), path)
    # A ROS 2 parameter file nests its entries under a node name.
    nodes = [
        entry for entry in table.entries.values() if isinstance(entry, dict) and "ros__parameters" in entry
    ]
    return (
        CalibrationTable(nodes[0]["ros__parameters"], path)
        if len(nodes) == len(table.entries) == 1
        else table
    )


def _parse_xml(text: str, path: Path) -> Any:
    """Parse OpenCV's XML `text` into the nested dicts of its YAML form. `path` is used in errors."""

    def convert_element(element: ElementTree.Element) -> Any:
        children = {child.tag: convert_element(child) for child in element}
        return children or (element.text or "").strip().strip('"')

    try:
        return convert_element(ElementTree.fromstring(text.lstrip()))
    except (ElementTree.ParseError, RecursionError) as error:
        raise InputError(f"{path} is not valid XML: {error}", "correct it.") from error
