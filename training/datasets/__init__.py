"""Depth datasets on disk: KITTI depth completion, NYUv2 and a plain directory."""

from pathlib import Path

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.training.datasets import directory, kitti, nyu
from depth_completion_ros.training.datasets.base import DepthDataset, DepthSample, Split, make_layout_error

__all__ = ["DepthDataset", "DepthSample", "Split", "open_dataset"]


def open_dataset(
    root: str | Path, split: Split, kind: str | None = None, raw: str | Path = ""
) -> DepthDataset:
    """Open `split` of the dataset at `root`, or all frames of `root` if it is itself a split.

    `kind` is kitti, nyu or folder; None detects it from the layout. `raw` is the root of KITTI's raw data.
    """
    path = expand_home(root)
    if not path.is_dir():
        raise InputError(f"{path} is not a directory")
    finders = {
        "folder": (lambda: directory.find_dataset(path), directory.LAYOUT),
        "kitti": (lambda: kitti.find_dataset(path, split, expand_home(raw) if raw else None), kitti.LAYOUT),
        "nyu": (lambda: nyu.find_dataset(path, split), nyu.LAYOUT),
    }
    candidates = [finders[kind]] if kind else list(finders.values())
    for find_dataset, _ in candidates:
        if (dataset := find_dataset()) is not None:
            return dataset
    raise make_layout_error(path, f"no {split} frames", "; or ".join(layout for _, layout in candidates))
