"""Discovery of each camera's and each LiDAR's files in a directory."""

import re
from collections.abc import Iterable
from pathlib import Path

from depth_completion_ros.io.scan_files import SCAN_SUFFIXES

SensorFiles = dict[str, list[Path]]
"""Each sensor's sorted files, keyed by a name that is valid in a topic."""

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")


def find_sensor_files(root: Path) -> tuple[SensorFiles, SensorFiles]:
    """Return the files of the cameras and of the LiDARs in `root`.

    A sensor's files are in NAME/, NAME/data/ or GROUP/NAME/, or else in `root` itself.
    """
    children = _list_subdirectories(root)
    directories = [directory for child in children for directory in (child, child / "data")]
    cameras, lidars = _group_files(root, directories)
    root_cameras, root_lidars = _group_files(root, [root])
    if not ((cameras or root_cameras) and (lidars or root_lidars)):
        groups = (_group_files(root, _list_subdirectories(child)) for child in children)
        # A group with both kinds of sensor is a recording of its own.
        nested = [group for group in groups if not all(group)]
        cameras = cameras or {name: files for group, _ in nested for name, files in group.items()}
        lidars = lidars or {name: files for _, group in nested for name, files in group.items()}
    return cameras or root_cameras, lidars or root_lidars


def has_images_and_scans(path: Path) -> bool:
    return path.is_dir() and all(find_sensor_files(path))


def _list_subdirectories(parent: Path) -> list[Path]:
    """Return the subdirectories of `parent`, except hidden ones and output directories."""
    directories = filter(Path.is_dir, sorted(parent.glob("[!.]*/")))
    return [directory for directory in directories if not (directory / ".depth-completion").exists()]


def _group_files(root: Path, directories: Iterable[Path]) -> tuple[SensorFiles, SensorFiles]:
    """Return the images and the scans of `directories`, named by their paths relative to `root`."""
    cameras: SensorFiles = {}
    lidars: SensorFiles = {}
    for directory in directories:
        name = re.sub(
            r"\W", "_", "_".join(directory.relative_to(root).parts).removesuffix("_data"), flags=re.A
        )
        name = f"_{name}" if name[:1].isdigit() else name
        paths = sorted(directory.glob("[!.]*"))
        for sensors, suffixes, default in (
            (cameras, _IMAGE_SUFFIXES, "camera"),
            (lidars, SCAN_SUFFIXES, "lidar"),
        ):
            if files := [path for path in paths if path.suffix.lower() in suffixes and path.is_file()]:
                sensors[name or default] = files
    return cameras, lidars
