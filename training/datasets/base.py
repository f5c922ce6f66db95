"""The sample and dataset types, and the file matching that all dataset layouts share."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.depth_png import read_depth_png
from depth_completion_ros.io.image_files import read_rgb

Split = Literal["train", "val", "test"]
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


class DepthSample(NamedTuple):
    """One frame's network inputs and ground truth."""

    name: str
    image: np.ndarray
    """(H, W, 3) uint8 RGB."""
    sparse: np.ndarray
    """(H, W) float32 input depth in meters, 0 where there is no return."""
    target: np.ndarray
    """(H, W) float32 ground truth in meters, 0 where it is unknown."""

    def crop(self, top: int, left: int, height: int, width: int) -> "DepthSample":
        """Crop all arrays to `height` x `width` pixels, padding with 0 past the bottom and right edges."""

        def crop_array(array: np.ndarray) -> np.ndarray:
            region = array[top : top + height, left : left + width]
            padding = [(0, height - region.shape[0]), (0, width - region.shape[1]), (0, 0)]
            return np.pad(region, padding[: array.ndim])

        return DepthSample(self.name, *map(crop_array, self[1:]))

    def pad(self, min_height: int, min_width: int) -> "DepthSample":
        """Pad all arrays with 0 at the bottom and right, to at least `min_height` x `min_width` pixels."""
        return self.crop(0, 0, max(self.sparse.shape[0], min_height), max(self.sparse.shape[1], min_width))

    def to_tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the network inputs: the image (1, 3, H, W) in 0..1 and the sparse depth (1, 1, H, W)."""
        image = torch.from_numpy(self.image).to(device).permute(2, 0, 1)[None] / 255
        return image.contiguous(), torch.from_numpy(self.sparse).to(device)[None, None]


class FrameFiles(NamedTuple):
    name: str
    image: Path
    sparse: Path | None
    target: Path | None


@dataclass(frozen=True)
class DepthDataset:
    """Frames in a fixed order, read whole. Subclasses apply their evaluation protocol."""

    root: Path
    frames: list[FrameFiles]

    kind: ClassVar[str] = "folder"
    crop_description: ClassVar[str] = "whole frames"
    density_unit: ClassVar[str] = ""
    densities: ClassVar[tuple[int, ...]] = ()
    """The input densities (LiDAR lines or points) that the papers evaluate, the standard one first."""

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def has_labels(self) -> bool:
        return all(frame.target is not None for frame in self.frames)

    @property
    def summary(self) -> dict[str, Any]:
        """The keys that identify the dataset in a JSON result."""
        return {"data": str(self.root), "frames": len(self), "crop": self.crop_description}

    def detect_label_version(self) -> str:
        """Return the version of the ground truth, or "" for a dataset that has only one."""
        return ""

    def select_frames(self, indices: Iterable[int]) -> "DepthDataset":
        return replace(self, frames=[self.frames[index] for index in indices])

    def subsample_frames(self, max_count: int | None) -> "DepthDataset":
        """Return at most `max_count` evenly spaced frames, or all of them for None."""
        count = min(len(self), max_count or len(self))
        return self.select_frames(index * len(self) // count for index in range(count))

    def read_sample(self, index: int, density: int | None = None, seed: int = 0) -> DepthSample:
        """Read frame `index` with `density` lines or points. `seed` seeds the choice of random points."""
        return read_frame(self.frames[index])


def read_frame(files: FrameFiles) -> DepthSample:
    """Read an image and its depth PNGs in KITTI's format. A path of None gives a map of zeros."""
    image = read_rgb(files.image)
    depth_maps = []
    for path in (files.sparse, files.target):
        depth_maps.append(np.zeros(image.shape[:2], np.float32) if path is None else read_depth_png(path))
        require_same_size(path, depth_maps[-1], files.image, image)
    return DepthSample(files.name, image, *depth_maps)


def require_same_size(path: Path | None, depth: np.ndarray, image_path: Path, image: np.ndarray) -> None:
    """Raise InputError, naming both paths, unless `depth` has the height and width of `image`."""
    if depth.shape != image.shape[:2]:
        sizes = [f"{array.shape[1]}x{array.shape[0]}" for array in (depth, image)]
        raise InputError(f"{path} is {sizes[0]} but {image_path} is {sizes[1]}: they must have the same size")


def index_files_by_stem(directory: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """Map stem to path, sorted by name, for the files in `directory` with `suffixes` that are not hidden."""
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return {path.stem: path for path in paths if path.suffix.lower() in suffixes and path.name[0] != "."}


def find_matching_file(files: dict[str, Path], stem: str, directory: Path, required_by: Path) -> Path:
    """Return `files[stem]` from the index of `directory`, or raise InputError naming `required_by`."""
    if stem not in files:
        found = _summarize_directory(directory)
        raise InputError(
            f"{required_by} has no matching file: expected {directory / stem}.png, found {found}"
        )
    return files[stem]


def match_frame_files(required: dict[str, Path], indexes: dict[Path, dict[str, Path]]) -> list[FrameFiles]:
    """Find the three files of each stem in `required`.

    `indexes` maps the image, sparse depth and target directories, in this order, to their files by stem.
    """
    return [
        FrameFiles(
            stem, *(find_matching_file(files, stem, parent, path) for parent, files in indexes.items())
        )
        for stem, path in required.items()
    ]


def make_layout_error(root: Path, problem: str, expected_layout: str) -> InputError:
    return InputError(f"{problem} in {root}. Expected {expected_layout}. Found {_summarize_directory(root)}")


def _summarize_directory(directory: Path) -> str:
    if not directory.is_dir():
        return "no such directory"
    entries = sorted(itertools.islice(directory.iterdir(), 1000))
    names = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries[:6]]
    return ", ".join([*names, "..."] if len(entries) > 6 else names) or "an empty directory"
