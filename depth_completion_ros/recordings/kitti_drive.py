"""The layout of a KITTI raw drive."""

from collections.abc import Collection
from pathlib import Path

from depth_completion_ros.calibration.kitti_files import read_kitti_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.yaml_files import read_text
from depth_completion_ros.recordings.kitti_recording import (
    CAMERAS,
    KittiRecording,
    find_numbered_files,
    parse_oxts,
    read_stamps,
)


def is_kitti_drive(path: Path) -> bool:
    """Return whether `path` contains a sensor directory of a KITTI raw drive."""
    return (path / "velodyne_points").is_dir() or any(path.glob("image_0[0-3]/data"))


def _index_files_by_stamp(sensor_directory: Path, *suffixes: str) -> dict[int, Path]:
    """Return a sensor's files in time order, keyed by stamp in ns."""
    files = find_numbered_files(sensor_directory / "data", *suffixes)
    stamps_ns = read_stamps(sensor_directory / "timestamps.txt", files) if files else {}
    return dict(sorted((stamps_ns[number], file) for number, file in files.items()))


class KittiDrive(KittiRecording):
    """A synced and rectified drive."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if path.resolve().name.endswith("_extract"):
            raise InputError(f"{path} is an unsynced drive: download its `_sync` version")
        self._add_scans(_index_files_by_stamp(path / "velodyne_points", ".bin"))
        for index, camera in enumerate(CAMERAS):
            if frames := _index_files_by_stamp(path / f"image_0{index}", ".png", ".jpg"):
                self._add_camera(
                    camera, frames, read_kitti_calibration(self._find_calibration_directory(), index)
                )
        if self._lidar_from_body is not None:
            frames = _index_files_by_stamp(path / "oxts", ".txt")
            self._add_oxts(frames, lambda _, file: parse_oxts(read_text(file), file))
        self._add_extrinsics()

    def get_topics_with_cameras(self, indices: Collection[int]) -> list[str]:
        """Return all topic names, except those of the cameras that are not in `indices`."""
        for index in indices:
            if CAMERAS[index] not in self._calibrations:
                raise InputError(f"{self.path} has no images in image_0{index}/data: choose another --camera")
        excluded = {camera for index, camera in enumerate(CAMERAS) if index not in indices}
        return [name for name in self.topics if excluded.isdisjoint(name.split("/"))]

    def _find_calibration_directory(self) -> Path:
        for directory in (self.path, self.path.absolute().parent, self.path.resolve().parent):
            if (directory / "calib_cam_to_cam.txt").exists():
                return directory
        fix = "unpack the day's calibration archive into the drive's parent directory"
        raise InputError(f"there is no calib_cam_to_cam.txt beside {self.path}: {fix}")
