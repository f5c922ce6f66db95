"""ROS 2 bag directories. metadata.yaml may be edited, corrupt or missing, so only its file list is used."""

import re
from collections.abc import Iterable
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.yaml_files import parse_yaml
from depth_completion_ros.recordings.mcap_file import McapFile
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.ros_bag import RosBag

_STORAGE_PATTERNS = ("[!.]*.mcap", "[!.]*.db3", "[!.]*.bag", "[!.]*.mcap.zstd", "[!.]*.db3.zstd")
_SPLIT_NAME_PATTERNS = (
    r"(?P<index>\d+)_(?P<prefix>.*)_(?P<timestamp>\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d)",  # Lyrical and later
    r"(?P<prefix>.*)_(?P<index>\d+)",
)


class _Split(NamedTuple):
    """A storage file and the fields of its name. Tuples sort in recording order."""

    suffix: str
    prefix: str
    timestamp: str
    split_index: int
    path: Path


def _parse_split_name(path: Path) -> _Split:
    name = Path(path.name.removesuffix(".zstd"))
    for pattern in () if name.suffix == ".bag" else _SPLIT_NAME_PATTERNS:
        if match := re.fullmatch(pattern, name.stem):
            timestamp = match.groupdict().get("timestamp", "")
            return _Split(name.suffix, match["prefix"], timestamp, int(match["index"]), path)
    return _Split(name.suffix, name.stem, "", -1, path)


def find_bag_splits(directory: Path) -> list[list[Path]]:
    """Return the storage files of each recording in `directory`, in recording order.

    A new recording starts where the name's prefix or format changes, or its index does not increase.
    """
    paths = {path for pattern in _STORAGE_PATTERNS for path in directory.glob(pattern)}
    # A recorder killed during compression leaves an incomplete .zstd file next to the original.
    paths -= {path.with_name(f"{path.name}.zstd") for path in paths}
    recordings: list[list[Path]] = []
    previous_key, previous_index = None, 0
    for split in sorted(map(_parse_split_name, paths)):
        key = split.suffix, split.prefix, bool(split.timestamp)
        if key != previous_key or split.split_index <= previous_index:
            recordings.append([])
        recordings[-1].append(split.path)
        previous_key, previous_index = key, split.split_index
    return recordings


def open_bag_directory(directory: Path) -> Recording | None:
    """Open the bag in `directory`. Returns None if it contains no bag, or several and no metadata."""
    recordings = find_bag_splits(directory)
    paths, warnings = _read_file_list(directory / "metadata.yaml", chain(*recordings))
    if not paths and len(recordings) == 1:
        paths = recordings[0]
        for first, second in pairwise(map(_parse_split_name, paths)):
            if second.split_index > first.split_index + 1:
                warnings.append(f"splits are missing between {first.path} and {second.path.name}")
    if not paths:
        return None
    suffix = _parse_split_name(paths[0]).suffix
    if suffix == ".mcap":
        return McapFile(directory, paths, warnings)
    return RosBag(directory, paths, suffix == ".bag", warnings)


def _read_file_list(metadata_path: Path, present: Iterable[Path]) -> tuple[list[Path], list[str]]:
    """Return the existing files that the metadata lists, and warnings about differences from `present`."""
    if not metadata_path.exists():
        return [], []
    try:
        metadata = parse_yaml(metadata_path.read_text("utf-8"), str(metadata_path))
        names = metadata["rosbag2_bagfile_information"]["relative_file_paths"]
        listed = [metadata_path.parent / Path(name).name for name in names]
    except (InputError, UnicodeDecodeError, KeyError, TypeError):
        return [], [f"{metadata_path} cannot be read, so the storage files are read without it"]
    paths, warnings = [path for path in listed if path.exists()], []
    if missing := [path.name for path in listed if path not in paths]:
        warnings.append(f"{metadata_path} lists files that do not exist: {', '.join(missing[:5])}")
    if paths and (unlisted := [path.name for path in present if path not in paths]):
        warnings.append(f"{metadata_path} does not list {', '.join(unlisted[:5])}, which is skipped")
    return paths, warnings
