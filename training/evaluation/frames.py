"""Runs a completer on the frames of a dataset, to score it against the baselines or for a submission."""

import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np

from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import open_atomically
from depth_completion_ros.io.depth_png import MAX_DEPTH_M, UNITS_PER_METER, encode_depth
from depth_completion_ros.recordings.prefetch import prefetch_map
from depth_completion_ros.training.datasets import DepthDataset, DepthSample
from depth_completion_ros.training.evaluation import baselines, metrics
from depth_completion_ros.training.evaluation.metrics import Metrics, average_metrics, compute_metrics
from depth_completion_ros.training.evaluation.scan_coverage import compute_coverage_metrics
from depth_completion_ros.utils.progress import track_progress

_Item = TypeVar("_Item")
MODEL = "model"
IP_BASIC = "IP-Basic"
LINEAR = "linear"
_IMAGE_FILL_VALUES = {"real": None, "black": 0, "saturated": 255}


class InputCondition(NamedTuple):
    """The modification of each input frame."""

    density: int | None = None
    """Number of lines or points; None for the dataset's standard."""
    image: str = "real"
    seed: int = 0
    pad: tuple[int, int] = (0, 0)
    """The model's input is padded with zeros to at least this height and width."""

    def read_sample(self, dataset: DepthDataset, index: int) -> DepthSample:
        sample = dataset.read_sample(index, self.density, self.seed)
        if not sample.sparse.any():
            raise InputError(f"frame {sample.name} of {dataset.root} has no input depth: remove it")
        fill_value = _IMAGE_FILL_VALUES[self.image]
        return sample if fill_value is None else sample._replace(image=np.full_like(sample.image, fill_value))


def get_working_scale(dataset: DepthDataset) -> float:
    """Return 1 for the papers' protocols, or 0 (automatic, as in the node) for a user's frames."""
    return 0.0 if dataset.kind == "folder" else 1.0


def complete_sample(completer: DepthCompleter, sample: DepthSample, pad: tuple[int, int]) -> list[np.ndarray]:
    """Complete `sample`, padded to `pad`. Returns (H, W) masked depth, dense depth and confidence."""
    height, width = sample.sparse.shape
    padded = sample.pad(*pad)
    result = completer.complete(padded.image, padded.sparse)
    return [array[:height, :width] for array in (result.depth, result.dense, result.confidence)]


def evaluate_frames(
    completer: DepthCompleter, dataset: DepthDataset, condition: InputCondition, with_linear: bool = True
) -> dict[str, Any]:
    """Score the model's dense depth and the baselines on `dataset`, as one item of the JSON `results`.

    `with_linear` includes linear interpolation, which is slow on dense input.
    """
    if not dataset.has_labels:
        raise InputError(
            f"{dataset.root} has no ground truth: for KITTI's test set, add --submission FILE.zip"
        )
    density = condition.density or next(iter(dataset.densities), None)
    input_name = f"{density} {dataset.density_unit}" if density else "as given"
    input_name += "" if condition.image == "real" else f", {condition.image} image"
    # For NYUv2 this reads frames, and so imports h5py before a prefetch thread can.
    label_version = dataset.detect_label_version()

    def run_baselines(index: int) -> tuple[DepthSample, dict[str, np.ndarray]]:
        sample = condition.read_sample(dataset, index)
        predictions = {IP_BASIC: baselines.run_ip_basic(sample.sparse)}
        if with_linear:
            predictions[LINEAR] = baselines.interpolate_linear(sample.sparse, sample.target > 0)
        return sample, predictions

    # Metrics by region ("" for the whole frame), method and frame.
    scores: dict[str, dict[str, list[Metrics]]] = defaultdict(lambda: defaultdict(list))
    masking_scores = []
    coverage_scores = []
    per_frame = {}
    for sample, predictions in _prefetch_with_progress(run_baselines, len(dataset), input_name):
        masked_m, dense_m, confidence = complete_sample(completer, sample, condition.pad)
        masks = {"": sample.target > 0, **metrics.compute_region_masks(dataset.kind, sample.target)}
        for region, mask in masks.items():
            for method, depth_m in {MODEL: dense_m, **predictions}.items():
                scores[region][method].append(
                    compute_metrics(dataset.kind, depth_m[mask], sample.target[mask])
                )
        per_frame[sample.name] = scores[""][MODEL][-1]
        masking_scores.append(
            metrics.compute_mask_metrics(masked_m, sample.sparse, sample.target)
            | metrics.compute_confidence_metrics(dense_m, confidence, sample.target)
        )
        coverage_scores.append(compute_coverage_metrics(masked_m, sample.image, sample.sparse, sample.target))
    means = {
        region: {method: average_metrics(frames) for method, frames in by_method.items()}
        for region, by_method in scores.items()
        if any(by_method[MODEL])
    }
    if not means:
        raise InputError(f"the ground truth in {dataset.root} is empty: every pixel is 0")
    padding = f", padded to {condition.pad[1]}x{condition.pad[0]}" if any(condition.pad) else ""
    return {
        "data": str(dataset.root),
        "frames": len(dataset),
        "crop": dataset.crop_description + padding,
        **({"labels": label_version} if label_version else {}),
        "seed": condition.seed,
        "input": input_name,
        "methods": means[""],
        "regions": {region: by_method for region, by_method in means.items() if region},
        "coverage": average_metrics(coverage_scores),
        "masking": average_metrics(masking_scores),
        "per_frame": per_frame,
    }


def write_submission(completer: DepthCompleter, dataset: DepthDataset, path: Path) -> None:
    """Write a zip for KITTI's benchmark, with one 16-bit PNG per frame. No pixel is 0, which means a hole."""
    if dataset.has_labels:
        raise InputError(f"{dataset.root} is not KITTI's test set: specify test_depth_completion_anonymous")
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = _prefetch_with_progress(
        lambda i: InputCondition().read_sample(dataset, i), len(dataset), "submission"
    )
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for sample in samples:
            depth_m = completer.complete(sample.image, sample.sparse).dense.clip(
                1 / UNITS_PER_METER, MAX_DEPTH_M
            )
            archive.writestr(f"{sample.name}.png", cv2.imencode(".png", encode_depth(depth_m))[1].tobytes())


def _prefetch_with_progress(load_item: Callable[[int], _Item], count: int, title: str) -> Iterator[_Item]:
    return track_progress(prefetch_map(load_item, range(count), min(8, os.cpu_count() or 1)), title, count)
