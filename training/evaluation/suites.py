"""The measurement suites of `evaluate --suite`, each of which returns keys of the JSON output.

Their `root` contains kitti_depth/val, nyu/nyu2_test and rigs.
"""

from pathlib import Path
from typing import Any

import numpy as np

from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.training.datasets import open_dataset
from depth_completion_ros.training.datasets.base import read_frame
from depth_completion_ros.training.evaluation.frames import MODEL, InputCondition, evaluate_frames
from depth_completion_ros.training.evaluation.planner import evaluate_planner
from depth_completion_ros.training.evaluation.rigs import evaluate_rigs
from depth_completion_ros.training.evaluation.scanned_frame import ScannedFrame
from depth_completion_ros.utils.progress import track_progress

WALL_IMAGE_SIZE = (352, 1216)
_WALL_FOCAL_PX = 720.0
_WALL_LINE_COUNT = 16
_WALL_DISTANCE_M = 10.0
_WALL_RANGE_NOISE_M = 0.015
_WALL_YAWS_DEG = {"facing": 0.0, "slanted": 30.0}
_STRIPE_FREQUENCIES = {"vertical": (0.0, 1 / 48), "horizontal": (1 / 34, 0.0), "diagonal": (1 / 64, 1 / 64)}
"""Cycles per pixel along y and x."""
_STRIPE_TOLERANCE = 0.005


def run_suite(
    name: str, completer: DepthCompleter, root: Path, seed: int, max_frames: int | None, unguided: str | None
) -> dict[str, Any]:
    """Run the suite `name` on at most `max_frames` frames. `unguided` names a model trained without images.

    Datasets run at full size, as in the papers. Stripes, rigs and the planner suite run as in the node.
    """
    dataset = open_dataset(root / ("nyu" if name == "indoor" else "kitti_depth"), "val").subsample_frames(
        max_frames
    )
    if name == "planner":
        frames = (ScannedFrame.from_kitti_sample(read_frame(files)) for files in dataset.frames)
        classical = DepthCompleter("classical", str(completer.device))
        tracked = track_progress(frames, "planner", len(dataset))
        metrics = evaluate_planner(completer.complete_frame, classical.complete_frame, tracked, seed)
        return {"planner": {"data": str(dataset.root), "frames": len(dataset), "figures": metrics}}

    def evaluate_input(density: int, image: str = "real") -> dict[str, Any]:
        return evaluate_frames(
            completer, dataset, InputCondition(density, image, seed), with_linear=density != 64
        )

    completer.working_scale = 1.0
    standard = evaluate_input(500 if name == "indoor" else 64)
    if name == "indoor":
        return _format_output(
            {"500 points: RMSE, m": standard["methods"][MODEL]["rmse_m"]}, results=[standard]
        )
    checks = {"64 lines: RMSE / IP-Basic's": _compute_baseline_ratio(standard, "rmse_mm")}
    if name == "synthetic":
        return _format_output(checks, results=[standard])

    checks["64 lines: MAE / IP-Basic's"] = _compute_baseline_ratio(standard, "mae_mm")
    by_lines = {count: evaluate_input(count) for count in (32, 16, 8)}
    for count, result in by_lines.items():
        checks[f"{count} lines: RMSE / the better baseline's"] = _compute_baseline_ratio(result, "rmse_mm")
    sections: dict[str, Any] = {"results": [standard, *by_lines.values()]}
    if unguided:
        unguided_completer = DepthCompleter(unguided, str(completer.device), working_scale=1.0)
        sections["unguided"] = evaluate_frames(
            unguided_completer, dataset, InputCondition(16, "black"), False
        )
        guided_mm, unguided_mm = (
            r["methods"][MODEL]["rmse_mm"] for r in (by_lines[16], sections["unguided"])
        )
        checks["16 lines: RMSE / the unguided network's"] = guided_mm / unguided_mm
    for image in ("black", "saturated"):
        sections["results"].append(result := evaluate_input(64, image))
        checks[f"64 lines, {image} image: RMSE / IP-Basic's"] = _compute_baseline_ratio(result, "rmse_mm")
    masking = standard["masking"]
    ratio = masking["rmse_mm_by_confidence"] / masking["rmse_mm_by_depth_range"]
    checks["RMSE without the least confident 5% / by 7x7 depth range"] = ratio
    checks["64 lines: labels kept, %"] = masking["labels_kept_percent"]
    checks["16 lines: labels kept, %"] = by_lines[16]["masking"]["labels_kept_percent"]
    if "sky_masked_percent" in masking:
        checks["64 lines: masked over 16 px above the top return, %"] = masking["sky_masked_percent"]

    completer.working_scale = 0.0
    stripes, rigs = evaluate_stripes(completer, seed), evaluate_rigs(completer, root / "rigs")
    checks["painted stripes: pixels within 0.5%, worst case, %"] = min(stripes.values())
    checks["other rigs: MAE / linear's, mean"] = rigs["mean_ratio"]
    checks["other rigs: MAE / linear's, worst"] = rigs["worst_ratio"]
    return _format_output(checks, **sections, stripes=stripes, rigs=rigs)


def evaluate_stripes(completer: DepthCompleter, seed: int = 0) -> dict[str, float]:
    """Measure texture copying: the percentage of a flat wall that stripes move by under 0.5%."""
    rng = np.random.default_rng(seed)
    height, width = WALL_IMAGE_SIZE
    rows, columns = np.indices((height, width))
    line_spacing = height // _WALL_LINE_COUNT
    has_return = (rows % line_spacing == line_spacing // 2) & (columns % 2 == 0)
    image_noise = rng.normal(0, 2, (height, width, 3))
    percentages = {}
    for wall, yaw_deg in _WALL_YAWS_DEG.items():
        depth_m = _WALL_DISTANCE_M / (
            1 - np.tan(np.radians(yaw_deg)) * (columns - width / 2) / _WALL_FOCAL_PX
        )
        sparse = (has_return * (depth_m + rng.normal(0, _WALL_RANGE_NOISE_M, rows.shape))).astype(np.float32)
        uniform_m = completer.complete((128 + image_noise).astype(np.uint8), sparse).dense
        for direction, (frequency_y, frequency_x) in _STRIPE_FREQUENCIES.items():
            texture = np.where((rows * frequency_y + columns * frequency_x) % 1 < 0.5, 30, 225)
            striped_m = completer.complete((texture[..., None] + image_noise).astype(np.uint8), sparse).dense
            is_unchanged = np.abs(striped_m / uniform_m - 1) < _STRIPE_TOLERANCE
            percentages[f"{wall} wall, {direction}"] = float(100 * is_unchanged.mean())
    return percentages


def _compute_baseline_ratio(result: dict[str, Any], metric: str) -> float:
    """Divide the model's `metric` by that of the best baseline in `result`."""
    values = {method: metrics[metric] for method, metrics in result["methods"].items()}
    return values.pop(MODEL) / min(values.values())


def _format_output(checks: dict[str, float], **sections: Any) -> dict[str, Any]:
    return sections | {"checks": [{"check": name, "value": value} for name, value in checks.items()]}
