"""Reading one LiDAR scan from a .bin, .npy, PCD or PLY file. Limits are checked before points are read."""

import math
import struct
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from depth_completion_ros.errors import InputError
from depth_completion_ros.utils.extras import require_modules
from depth_completion_ros.utils.limits import MAX_SCAN_FILE_BYTES, check_byte_count, check_point_count

with suppress(ImportError):  # optional, and imported here because scans are read on worker threads
    import pypcd4

SCAN_SUFFIXES = (".bin", ".npy", ".pcd", ".ply")
_MAX_HEADER_LINES = 1000
_MAX_HEADER_LINE_BYTES = 1 << 14
_MAX_PCD_COLUMNS = 4096
_PCD_DEFAULTS = {"TYPE": "F", "SIZE": "4", "COUNT": "1"}


def read_scan(path: Path, column_count: int = 4) -> np.ndarray:
    """Read (N, C) float32 rows that start with x, y and z. A .bin file has `column_count` floats a point."""
    points = read_scan_fields(path, column_count)
    if path.suffix.lower() in (".pcd", ".ply"):
        return structured_to_unstructured(points[["x", "y", "z"]], np.dtype(np.float32), copy=True)
    return points.view("<f4").reshape(-1, points.itemsize // 4)


def read_scan_fields(path: Path, column_count: int = 4) -> np.ndarray:
    """Read (N,) records with x, y, z and the other fields of a PCD or PLY file, named in lower case."""
    suffix = path.suffix.lower()
    try:
        check_byte_count(path.stat().st_size, MAX_SCAN_FILE_BYTES, path)
        if suffix not in (".pcd", ".ply"):
            rows = _read_npy(path) if suffix == ".npy" else _read_bin(path, column_count)
            layout = {"names": list("xyz"), "formats": ["<f4"] * 3, "itemsize": 4 * rows.shape[1]}
            return rows.view(np.dtype(layout)).ravel()  # type: ignore[call-overload]
        with path.open("rb") as file:
            points = _read_pcd(file) if suffix == ".pcd" else _read_ply(file)
        names = [name.lower() for name in points.dtype.names or ()]
        points = points.view([(name, points.dtype[index]) for index, name in enumerate(names)])
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # each library has its own exception types for a corrupt file
        detail = " ".join(str(error).split())[:120] or type(error).__name__
        raise InputError(f"{path} is corrupt, or is not a {suffix[1:].upper()} file: {detail}") from error
    if not all(axis in names and points.dtype[axis].kind == "f" for axis in "xyz"):
        raise InputError(f"{path} has no float fields x, y and z: its fields are {', '.join(names[:12])}")
    return points


def infer_columns(path: Path) -> int:
    """Estimate the floats per point of a .bin file, as the stride at which values differ the least."""
    values = np.nan_to_num(np.fromfile(path, "<f4", count=100_000)).clip(-1e4, 1e4)
    byte_count = path.stat().st_size
    differences = {
        stride: np.abs(values[stride:] - values[:-stride]).mean()
        for stride in (4, 3, 5, 6, 7)
        if byte_count % (4 * stride) == 0 and len(values) > 100 * stride
    }
    min_difference = min(differences.values(), default=0)
    return next((stride for stride, value in differences.items() if value <= 2 * min_difference), 4)


def _read_bin(path: Path, column_count: int) -> np.ndarray:
    byte_count = path.stat().st_size
    if byte_count == 0 or byte_count % (4 * column_count):
        raise InputError(f"{path} has {byte_count} bytes, not a multiple of {column_count} float32 values")
    check_point_count(byte_count // (4 * column_count))
    return np.fromfile(path, "<f4").reshape(-1, column_count)


def _read_npy(path: Path) -> np.ndarray:
    rows = np.lib.format.open_memmap(path, mode="r")
    if rows.ndim != 2 or not 3 <= rows.shape[1] <= 16 or rows.dtype.kind != "f":
        raise InputError(f"{path} has {rows.dtype} {rows.shape}: expected (N, 3 to 16) floats, x y z first")
    check_point_count(len(rows))
    return np.array(rows, np.float32, order="C")


def _read_header(file: BinaryIO, last_keyword: str) -> list[list[str]]:
    """Return the tokens of each non-empty line, up to the line that starts with `last_keyword`."""
    lines = []
    for _ in range(_MAX_HEADER_LINES):
        if tokens := file.readline(_MAX_HEADER_LINE_BYTES).decode("utf-8-sig", "replace").split():
            lines.append(tokens)
            if tokens[0] == last_keyword:
                return lines
    raise ValueError(f"its header has no {last_keyword} line")


def _read_pcd(file: BinaryIO) -> np.ndarray:
    header = {keyword: values for keyword, *values in _read_header(file, "DATA")}
    names = header.get("FIELDS") or header.get("COLUMNS")  # the keyword of older versions
    if not names or not (header.get("POINTS") or header.get("WIDTH")):
        raise ValueError(f"its header has no {'POINTS' if names else 'FIELDS'}")
    # As in PCL, a field is one float32 by default.
    kinds, sizes, count_texts = (
        header.get(keyword) or [default] * len(names) for keyword, default in _PCD_DEFAULTS.items()
    )
    dimensions = (header.get("POINTS") or [])[:1] or [*header["WIDTH"][:1], *header.get("HEIGHT", [])[:1]]
    point_count = math.prod(map(int, dimensions))
    check_point_count(point_count)
    counts = [int(count) for count in count_texts]
    if sum(map(abs, counts)) > _MAX_PCD_COLUMNS:
        raise ValueError(f"COUNT exceeds {_MAX_PCD_COLUMNS} values a point")
    fields = list(zip(names, kinds, sizes, counts, strict=True))
    # NumPy generates a unique name for "", which padding and the elements of an array field need.
    dtype = np.dtype(
        [
            (name if count == 1 and name != "_" else "", f"<{kind.lower()}{size}")
            for name, kind, size, count in fields
            for _ in range(count)
        ]
    )
    check_byte_count(point_count * dtype.itemsize, MAX_SCAN_FILE_BYTES, f"{file.name}, when decoded,")
    if header["DATA"] == ["binary"] or not point_count:
        points = np.fromfile(file, dtype, point_count)
        if not header.get("SIZE") and file.read(1):
            raise ValueError("its header has no SIZE, and its fields are larger than float32")
    elif header["DATA"] == ["ascii"]:
        points = np.loadtxt(filter(bytes.strip, file), dtype, ndmin=1, max_rows=point_count + 1)
    else:
        points = _read_compressed_pcd(file, fields, point_count)
    if len(points) != point_count:
        raise ValueError(f"POINTS is {point_count}, but {len(points)} points were read")
    return points


def _read_compressed_pcd(
    file: BinaryIO, fields: list[tuple[str, str, str, int]], point_count: int
) -> np.ndarray:
    """Read the data at the position of `file`. `fields` has the name, type, size and count of each field."""
    require_modules("reading compressed PCD files", "pypcd4")
    fields = [field for field in fields if field[0] != "_" and field[3] > 0]  # padding is not stored
    sizes = file.read(8)
    compressed_bytes, uncompressed_bytes = struct.unpack("<II", sizes)
    if uncompressed_bytes != point_count * sum(int(size) * count for _, _, size, count in fields):
        raise ValueError("its uncompressed size does not match POINTS")
    # pypcd4 requires a complete header.
    columns = zip(("FIELDS", "TYPE", "SIZE", "COUNT"), *fields, strict=True)
    lines = ["VERSION 0.7", *(" ".join(map(str, column)) for column in columns)]
    lines += [f"WIDTH {point_count}", "HEIGHT 1", f"POINTS {point_count}", "DATA binary_compressed\n"]
    data = file.read(min(compressed_bytes, MAX_SCAN_FILE_BYTES))
    stream: Any = BytesIO("\n".join(lines).encode() + sizes + data)
    return pypcd4.PointCloud.from_fileobj(stream).pc_data


def _read_ply(file: BinaryIO) -> np.ndarray:
    for tokens in _read_header(file, "end_header"):
        if tokens[:2] == ["element", "vertex"]:
            check_point_count(int(tokens[2]))
    require_modules("reading PLY files", "trimesh")
    from trimesh.exchange.ply import load_ply  # optional, and slow to import

    file.seek(0)
    vertices = load_ply(file, fix_texture=False, skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
    columns = {name: vertices["data"][name].reshape(vertices["length"]) for name in vertices["properties"]}
    dtype = np.dtype([(name, column.dtype.newbyteorder("<")) for name, column in columns.items()])
    return np.rec.fromarrays(list(columns.values()), dtype)
