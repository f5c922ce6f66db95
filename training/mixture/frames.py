"""The in-memory form of real training frames, and readers for `label` directories and NYUv2."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.image_files import read_image_file, read_rgb
from depth_completion_ros.training.datasets import base
from depth_completion_ros.training.datasets.directory import mask_depth_edges
from depth_completion_ros.training.datasets.kitti_lines import compute_elevation_bins

_Item = TypeVar("_Item")
_NYU_SIZE = (240, 320)
_NYU_INTERIOR = np.s_[6:-6, 6:-6]  # the border is white in the image and inpainted in the depth
_NYU_MAX_DEPTH_M = 5.0


class LidarGeometry(NamedTuple):
    """A camera's intrinsics, and the LiDAR's origin and z axis in its optical frame."""

    intrinsics: Sequence[float]  # fx, fy, cx, cy
    lidar_origin_m: Sequence[float]
    lidar_up: Sequence[float]

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (3, N) columns, rows and depths in m to (3, N) points in the optical frame."""
        focal, center = np.reshape(self.intrinsics, (2, 2, 1))
        return np.vstack([(pixels[:2] - center) / focal * pixels[2], pixels[2]])


class RealFrame(NamedTuple):
    image: np.ndarray  # (H, W, 3) uint8
    labels_m: np.ndarray  # (H, W)
    returns: np.ndarray = np.empty((5, 0))  # from `list_returns`
    weight: float = 1.0  # relative sampling probability


def list_returns(
    depth_m: np.ndarray, geometry: LidarGeometry | None, visible_m: np.ndarray | None = None
) -> np.ndarray:
    """Return (5, N) float32 for the nonzero pixels of (H, W) `depth_m`.

    The rows are: column, row, depth, elevation bin (NaN without `geometry`, which disables line
    subsampling), and 1 for occluded returns, which are those absent from (H, W) `visible_m`.
    """
    rows, columns = np.nonzero(depth_m)
    pixels = np.array([columns, rows, depth_m[rows, columns]], np.float32)
    bins = np.full(len(rows), np.nan)
    if geometry is not None:
        beams = geometry.unproject_pixels(pixels) - np.reshape(geometry.lidar_origin_m, (3, 1))
        bins = compute_elevation_bins(beams, geometry.lidar_up)
    is_occluded = np.zeros(len(rows)) if visible_m is None else visible_m[rows, columns] == 0
    return np.vstack([pixels, bins, is_occluded]).astype(np.float32)


def read_frames(
    read_item: Callable[[_Item], RealFrame], items: Sequence[_Item], max_count: int, directory: Path
) -> list[RealFrame]:
    """Apply `read_item` in parallel to at most `max_count` evenly spaced `items` of `directory`."""
    if not items:
        cause = f"Found no frames for the mixture in {directory}"
        raise InputError(cause, "fix data.root, or set that source's weight to 0.")
    count = min(max_count, len(items))
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(read_item, (items[index * len(items) // count] for index in range(count))))


def read_directory_frames(dataset: base.DepthDataset, max_count: int, has_lidar: bool) -> list[RealFrame]:
    """Read a `dataset` in the layout that `label` writes. Without `has_lidar`, its scans are ignored."""

    def read_item(files: base.FrameFiles) -> RealFrame:
        sample = base.read_frame(files)
        if not has_lidar:
            return RealFrame(sample.image, sample.target)
        geometry = _read_geometry(dataset.root / "calibration" / f"{files.name}.json")
        return RealFrame(sample.image, mask_depth_edges(sample.target), list_returns(sample.sparse, geometry))

    return read_frames(read_item, dataset.frames, max_count, dataset.root)


def _read_geometry(path: Path) -> LidarGeometry | None:
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
        intrinsics = np.array(values["intrinsics"], float).reshape(4)
        pose = np.array(values["camera_from_lidar"], float).reshape(4, 4)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} must contain four `intrinsics` and a 4x4 `camera_from_lidar`") from error
    return LidarGeometry(intrinsics.tolist(), pose[:3, 3].tolist(), pose[:3, 2].tolist())


def dequantize_depth(levels: np.ndarray) -> np.ndarray:
    """Smooth (H, W) uint8 depth `levels` by at most half a level. Zero remains zero."""
    values = levels.astype(np.float32)
    return np.clip(cv2.bilateralFilter(values, 5, 1.5, 2.0), values - 0.5, values + 0.5) * (levels > 0)


def read_nyu_frames(root: Path, max_count: int) -> list[RealFrame]:
    """Read NYUv2 frames with 8-bit relative depth, scaled to a nominal maximum."""
    directory = root / "nyu" / "relative_train"
    depth_paths = base.index_files_by_stem(directory, (".png",))

    def read_item(path: Path) -> RealFrame:
        depth_path = base.find_matching_file(depth_paths, path.stem, directory, path)
        image, levels = read_rgb(path), read_image_file(depth_path, cv2.IMREAD_UNCHANGED)
        if image.shape[:2] != _NYU_SIZE or levels.shape != _NYU_SIZE or levels.dtype != np.uint8:
            raise InputError(f"{path} and {depth_path.name} must be 320x240, with 8-bit grayscale depth.")
        depth_m = dequantize_depth(levels[_NYU_INTERIOR]) * (_NYU_MAX_DEPTH_M / 255)
        return RealFrame(image[_NYU_INTERIOR], depth_m)

    image_paths = list(base.index_files_by_stem(directory, (".jpg",)).values())
    return read_frames(read_item, image_paths, max_count, directory)
