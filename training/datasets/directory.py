"""A plain directory of the user's frames, as written by `depth-completion label`."""

import math
from pathlib import Path

import cv2
import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.training.datasets.base import DepthDataset, index_files_by_stem, match_frame_files

LAYOUT = "a plain directory with image/NAME.png, sparse/NAME.png and groundtruth/NAME.png"
_EDGE_KERNEL = np.ones((3, 5), np.uint8)
_EDGE_RATIO = 1.2


def find_dataset(root: Path) -> DepthDataset | None:
    """Return the dataset in `root`, or None if it does not have `LAYOUT`."""
    indexes = {root / "image": index_files_by_stem(root / "image")}
    indexes |= {
        root / name: index_files_by_stem(root / name, (".png",)) for name in ("sparse", "groundtruth")
    }
    frames = match_frame_files(indexes[root / "sparse"], indexes)
    return DepthDataset(root, frames) if frames else None


def split_dataset(dataset: DepthDataset, holdout: float, gap: float = 0) -> tuple[DepthDataset, DepthDataset]:
    """Return the training frames and the validation frames, which are the last fraction `holdout`.

    Consecutive frames are correlated, so the fraction `gap` before the validation frames is in neither set.
    """
    count = len(dataset)
    if count < 2:
        raise InputError(f"{dataset.root} has one frame, so none can be held out: set validation.frames=0")
    validation_start = max(1, math.floor(count * (1 - holdout)))
    training_end = max(1, validation_start - math.floor(count * gap))
    return dataset.select_frames(range(training_end)), dataset.select_frames(range(validation_start, count))


def mask_depth_edges(labels_m: np.ndarray) -> np.ndarray:
    """Return the (H, W) `labels_m` with those on a depth edge set to 0.

    At an edge, labels from accumulated scans extend one or two pixels past the foreground object. A network
    that learns this bias scores better on such labels, and predicts less accurate edges.
    """
    max_depth_m = cv2.dilate(labels_m, _EDGE_KERNEL)
    min_depth_m = cv2.erode(np.where(labels_m > 0, labels_m, np.inf), _EDGE_KERNEL)
    return labels_m * (max_depth_m / _EDGE_RATIO < min_depth_m)
