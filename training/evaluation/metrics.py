"""Error metrics. As in the official protocols, each is computed per frame and then averaged over frames.

Depth maps are (H, W) meters. A pixel is labeled where `target_m` is positive.
"""

import itertools
import math
from collections.abc import Iterable

import cv2
import numpy as np

Metrics = dict[str, float]
MIN_DEPTH_M = 0.1
"""Predictions are clamped to this in the inverse and ratio metrics, which would be infinite at 0."""
OUTDOOR_RANGES_M = (0, 10, 20, 40, math.inf)
INDOOR_RANGES_M = (0, 2, 4, 6, math.inf)
EDGE_KERNEL = np.ones((5, 5), np.uint8)
EDGE_RATIO = 1.25
DROPPED_FRACTION = 0.05
DEPTH_RANGE_KERNEL = np.ones((7, 7), np.uint8)
SKY_MARGIN_PX = 16


def compute_metrics(dataset_kind: str, depth_m: np.ndarray, target_m: np.ndarray) -> Metrics:
    """Return the standard metrics of `dataset_kind` over the labeled pixels, or {} if there are none.

    nyu: RMSE in m, mean relative error, and the percentage of pixels within a factor of 1.25 ** i.
    Others: RMSE and MAE in mm, and iRMSE and iMAE in 1/km.
    """
    if not (target_m > 0).any():
        return {}
    predicted_m, true_m = (array[target_m > 0].astype(np.float64) for array in (depth_m, target_m))
    error_m, clamped_m = predicted_m - true_m, np.maximum(predicted_m, MIN_DEPTH_M)
    if dataset_kind == "nyu":
        factor = np.maximum(clamped_m / true_m, 1 / (clamped_m / true_m))
        metrics = {"rmse_m": _compute_rms(error_m), "rel": float((np.abs(error_m) / true_m).mean())}
        return metrics | {f"delta{i}_percent": float(100 * (factor < 1.25**i).mean()) for i in (1, 2, 3)}
    inverse_error = 1000 * (1 / clamped_m - 1 / true_m)
    return {
        "rmse_mm": _compute_rms(1000 * error_m),
        "mae_mm": float(np.abs(1000 * error_m).mean()),
        "irmse_per_km": _compute_rms(inverse_error),
        "imae_per_km": float(np.abs(inverse_error).mean()),
    }


def average_metrics(frame_metrics: Iterable[Metrics]) -> Metrics:
    """Return the mean of each metric over the frames that have it."""
    values_by_name: dict[str, list[float]] = {}
    for metrics in frame_metrics:
        for name, value in metrics.items():
            values_by_name.setdefault(name, []).append(value)
    return {name: float(np.mean(values)) for name, values in values_by_name.items()}


def compute_region_masks(dataset_kind: str, target_m: np.ndarray) -> dict[str, np.ndarray]:
    """Return (H, W) bool masks of the labeled pixels: by depth range, and at depth edges."""
    masks = {}
    for near_m, far_m in itertools.pairwise(INDOOR_RANGES_M if dataset_kind == "nyu" else OUTDOOR_RANGES_M):
        name = f"over {near_m} m" if math.isinf(far_m) else f"{near_m}-{far_m} m"
        masks[name] = (target_m > near_m) & (target_m <= far_m)
    min_m = cv2.erode(np.where(target_m > 0, target_m, np.float32(1e9)), EDGE_KERNEL)
    return masks | {"depth edges": (target_m > 0) & (cv2.dilate(target_m, EDGE_KERNEL) > EDGE_RATIO * min_m)}


def compute_confidence_metrics(dense_m: np.ndarray, confidence: np.ndarray, target_m: np.ndarray) -> Metrics:
    """Return the RMSE without `DROPPED_FRACTION` of the labels, ranked by confidence or local depth range."""
    is_labeled = target_m > 0
    if not is_labeled.any():
        return {}
    depth_range_m = cv2.morphologyEx(dense_m, cv2.MORPH_GRADIENT, DEPTH_RANGE_KERNEL)
    error_mm = 1000 * (dense_m[is_labeled].astype(np.float64) - target_m[is_labeled])
    kept_count = len(error_mm) - round(DROPPED_FRACTION * len(error_mm))
    uncertainties = {"rmse_mm_by_confidence": -confidence, "rmse_mm_by_depth_range": depth_range_m}
    return {
        name: _compute_rms(error_mm[np.argsort(uncertainty[is_labeled], kind="stable")[:kept_count]])
        for name, uncertainty in uncertainties.items()
    }


def compute_mask_metrics(masked_m: np.ndarray, sparse: np.ndarray, target_m: np.ndarray) -> Metrics:
    """Return the percentages of labels that are finite, and of sky pixels that are NaN, in `masked_m`."""
    metrics = {}
    if (target_m > 0).any():
        metrics["labels_kept_percent"] = float(100 * np.isfinite(masked_m[target_m > 0]).mean())
    sky_row_count = int(np.argmax((sparse > 0).any(axis=1))) - SKY_MARGIN_PX
    if sky_row_count > 0:
        metrics["sky_masked_percent"] = float(100 * np.isnan(masked_m[:sky_row_count]).mean())
    return metrics


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
