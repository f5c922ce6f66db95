"""Readers for KITTI's depth completion, object and stereo frames."""

import math
from collections import Counter
from pathlib import Path

import numpy as np

from depth_completion_ros.calibration.kitti import LASER_HEIGHT_M
from depth_completion_ros.calibration.kitti_files import read_kitti_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.io.image_files import read_rgb
from depth_completion_ros.io.scan_files import read_scan
from depth_completion_ros.training.datasets import base, kitti_lines, open_dataset
from depth_completion_ros.training.datasets.kitti_lines import KittiRig
from depth_completion_ros.training.mixture.frames import LidarGeometry, RealFrame, list_returns, read_frames

_VALIDATION_DRIVES = (
    *(f"2011_09_26_drive_{number:04}" for number in (2, 5, 13, 20, 23, 36, 79, 95, 113)),
    *("2011_09_28_drive_0037", "2011_09_29_drive_0026", "2011_09_30_drive_0016", "2011_10_03_drive_0047"),
)
_AZIMUTH_STEP_RAD = math.radians(0.18)


def _find_rig(image: np.ndarray, path: Path) -> KittiRig:
    """Identify the rig by the size of `image`, which is unique to each recording date."""
    for rig in kitti_lines.CALIBRATIONS.values():
        if rig.size == image.shape[:2]:
            return rig
    raise InputError(f"{path} is {image.shape[1]}x{image.shape[0]}, not a KITTI size: use uncropped frames.")


def _get_geometry(rig: KittiRig) -> LidarGeometry:
    return LidarGeometry(rig.camera.intrinsics, rig.lidar_origin_m, rig.lidar_up)


def _remove_occluded(image: np.ndarray, sparse_m: np.ndarray, rig: KittiRig) -> np.ndarray:
    """Return (H, W) `sparse_m` after the node's occlusion filter."""
    camera_from_lasers = rig.camera_from_lasers
    points = _get_geometry(rig).unproject_pixels(list_returns(sparse_m, None)[:3]).T
    points = (points - camera_from_lasers[:3, 3]) @ camera_from_lasers[:3, :3]
    return project_frame(Frame(image, rig.camera, (Scan(points.astype(np.float32), camera_from_lasers),)))[1]


def read_depth_completion_frames(root: Path, max_count: int, source: str = "kitti_depth") -> list[RealFrame]:
    """Read labeled frames. Those of one drive are correlated, so a drive's weight is sqrt(frame count)."""
    directory = root / source / "train"
    files = open_dataset(directory, "train", "kitti").frames
    files = [frame for frame in files if frame.target and not frame.name.startswith(_VALIDATION_DRIVES)]
    frame_counts = Counter(frame.name.partition("_sync")[0] for frame in files)

    def read_item(frame: base.FrameFiles) -> RealFrame:
        sample = base.read_frame(frame)
        rig = _find_rig(sample.image, frame.image).select_camera(frame.name)
        visible_m = _remove_occluded(sample.image, sample.sparse, rig)
        returns = list_returns(sample.sparse, _get_geometry(rig), visible_m)
        weight = frame_counts[frame.name.partition("_sync")[0]] ** -0.5
        return RealFrame(sample.image, sample.target, returns, weight)

    return read_frames(read_item, files, max_count, directory)


def read_object_frames(root: Path, max_count: int) -> list[RealFrame]:
    """Read unlabeled scans. The returns that are not occluded serve as labels."""

    def read_item(path: Path) -> RealFrame:
        image = read_rgb(path)
        calibration = read_kitti_calibration(path.parents[1] / "calib" / f"{path.stem}.txt")
        lidar_from_lasers = np.eye(4)
        lidar_from_lasers[2, 3] = LASER_HEIGHT_M
        points = read_scan(path.parents[1] / "velodyne" / f"{path.stem}.bin")[:, :3]
        points = points - lidar_from_lasers[:3, 3].astype(np.float32)
        scan = Scan(points, calibration.camera_from_lidar @ lidar_from_lasers)
        sparse, visible = project_frame(Frame(image, calibration.create_camera(*image.shape[1::-1]), (scan,)))
        return RealFrame(image, visible, list_returns(sparse, _get_geometry(_find_rig(image, path)), visible))

    splits = sorted(root.glob("kitti_object/*/image_2"))
    image_paths = [path for split in splits for path in base.index_files_by_stem(split).values()]
    return read_frames(read_item, image_paths, max_count, root / "kitti_object" / "*" / "image_2")


def read_stereo_frames(root: Path, max_count: int) -> list[RealFrame]:
    """Read semi-dense depth without scans. The label nearest to each HDL-64 beam serves as its return."""
    image_directory, depth_directory = root / "kitti_stereo" / "image", root / "kitti_stereo" / "depth"
    depth_paths = base.index_files_by_stem(depth_directory)

    def read_item(path: Path) -> RealFrame:
        depth_path = base.find_matching_file(depth_paths, path.stem, depth_directory, path)
        sample = base.read_frame(base.FrameFiles(path.stem, path, None, depth_path))
        rig = _find_rig(sample.image, path)
        labels = list_returns(sample.target, _get_geometry(rig))
        ring = labels[3] * kitti_lines.BIN_DEG / 0.38
        column = np.arctan((labels[0] - rig.center[0]) / rig.focal) / _AZIMUTH_STEP_RAD
        ring_error = np.abs(ring - ring.round())
        order = np.argsort(ring_error, kind="stable")[: np.count_nonzero(ring_error < 0.25)]
        _, best_indices = np.unique((ring.round() * 4096 + column.round())[order], return_index=True)
        returns = labels[:, order[best_indices]]
        returns[2] += np.random.default_rng(0).normal(0, 0.02, len(best_indices))
        return RealFrame(sample.image, sample.target, returns)

    image_paths = list(base.index_files_by_stem(image_directory).values())
    return read_frames(read_item, image_paths, max_count, image_directory)
