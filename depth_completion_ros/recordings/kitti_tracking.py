"""KITTI tracking's layout: image_02/NNNN/, velodyne/NNNN/, calib/NNNN.txt and oxts/NNNN.txt."""

import re
from os.path import abspath
from pathlib import Path

from depth_completion_ros.calibration.kitti_files import read_kitti_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.yaml_files import read_text
from depth_completion_ros.recordings.file_recording import DEFAULT_START_NS
from depth_completion_ros.recordings.kitti_recording import (
    CAMERAS,
    FRAME_PERIOD_NS,
    KittiRecording,
    find_numbered_files,
    parse_oxts,
)

_SENSOR_DIRECTORY = re.compile(r"image_0?[0-3]|velodyne")


def is_tracking_sequence(path: Path) -> bool:
    """Return whether `path` is one sequence's directory of images or scans, such as image_02/0000."""
    path = Path(abspath(path))
    return path.name.isdecimal() and bool(_SENSOR_DIRECTORY.fullmatch(path.parent.name))


def find_tracking_sequences(path: Path) -> list[Path]:
    """Return a directory for each sequence in `path`: the dataset, a split or a sensor's directory."""
    patterns = "[0-9]*/", "velodyne/[0-9]*/", "*/velodyne/[0-9]*/"
    directories = (directory for pattern in patterns for directory in sorted(path.glob(pattern)))
    return [directory for directory in directories if is_tracking_sequence(directory) and directory.is_dir()]


def _index_files_by_stamp(directory: Path, *suffixes: str) -> dict[int, Path]:
    files = find_numbered_files(directory, *suffixes)
    return {DEFAULT_START_NS + number * FRAME_PERIOD_NS: file for number, file in files.items()}


class KittiTrackingSequence(KittiRecording):
    """The sequence that has the directory `path`. Its scans are not deskewed, like those of a raw drive."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        split, name = Path(abspath(path)).parents[1], Path(abspath(path)).name
        calibration_path, oxts_path = (split / kind / f"{name}.txt" for kind in ("calib", "oxts"))
        scans = _index_files_by_stamp(split / "velodyne" / name, ".bin")
        self._add_scans(scans)
        for index, camera in enumerate(CAMERAS):
            frames = _index_files_by_stamp(split / f"image_0{index}" / name, ".png", ".jpg")
            if frames := frames or _index_files_by_stamp(split / f"image_{index}" / name, ".png", ".jpg"):
                if not calibration_path.exists():
                    fix = "unpack the dataset's calibration archive beside the images."
                    raise InputError(f"{calibration_path} does not exist", fix)
                self._add_camera(camera, frames, read_kitti_calibration(calibration_path, index))
        if self._lidar_from_body is not None and oxts_path.exists():
            lines = read_text(oxts_path).splitlines()  # one for each frame
            oxts = {
                stamp_ns: parse_oxts(lines[number], f"line {number + 1} of {oxts_path}")
                for stamp_ns, file in scans.items()
                if (number := int(file.stem)) < len(lines)
            }
            self._add_oxts(dict.fromkeys(oxts, oxts_path), lambda stamp_ns, _: oxts[stamp_ns])
        self._add_extrinsics()
