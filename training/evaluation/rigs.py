"""Evaluation on a sensor rig without ground truth, by five-fold cross-validation over the rings of one scan.

A rig is a directory with an image, a scan of float32 rows and `calib.yaml`, as docs/training.md shows.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from depth_completion_ros.calibration.camera_model import resolve_camera_model
from depth_completion_ros.calibration.formats import read_calibration
from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame, Scan, is_return
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.io.image_files import read_rgb
from depth_completion_ros.io.yaml_files import read_yaml
from depth_completion_ros.settings import Settings
from depth_completion_ros.training.datasets import DepthSample
from depth_completion_ros.training.datasets.kitti_lines import BIN_DEG, compute_elevation_bins
from depth_completion_ros.training.evaluation.baselines import interpolate_linear
from depth_completion_ros.training.evaluation.metrics import Metrics, average_metrics, compute_metrics
from depth_completion_ros.utils.progress import track_progress

FOLD_COUNT = 5
MIN_RING_GAP_DEG = 0.1
VEHICLE_FRAME_OFFSET_M = 1.0
"""A cloud whose origin is more than this below the camera is in a vehicle frame, not the LiDAR frame."""
OCCLUSION_RATIO = 0.8
OCCLUSION_RADIUS_DEG = (2.0, 0.25)
"""Vertical and horizontal."""


class RigCapture(NamedTuple):
    name: str
    image: np.ndarray
    """(H, W, 3) uint8 RGB, rectified."""
    camera: Camera
    camera_from_lidar: np.ndarray
    points: np.ndarray
    folds: np.ndarray
    """(N,) the fold in which each point is held out: its ring, counted upward, modulo `FOLD_COUNT`."""

    def make_frame(self, mask: np.ndarray) -> Frame:
        """Combine the image with the points in the (N,) bool `mask`."""
        return Frame(self.image, self.camera, (Scan(self.points[mask], self.camera_from_lidar),))

    def project_points(self, mask: np.ndarray) -> np.ndarray:
        """Return the (H, W) depth map in meters of the points in the (N,) bool `mask`."""
        return project_frame(self.make_frame(mask))[0]

    def make_fold_sample(self, fold: int) -> DepthSample:
        """Return the rings of `fold` as the target and the others as the input, without occluded points."""
        is_held_out = self.folds == fold
        sparse, visible = project_frame(self.make_frame(~is_held_out))
        target, full_scan = self.project_points(is_held_out), self.project_points(np.ones_like(is_held_out))
        is_valid = (sparse == 0) & ~find_occluded_targets(target, full_scan, self.camera.fy)
        return DepthSample(f"{self.name}_phase_{fold}", self.image, visible, target * is_valid)


def find_rigs(root: Path) -> list[Path]:
    """List `root` and its subdirectories that contain calib.yaml."""
    return [path.parent for pattern in ("calib.yaml", "*/calib.yaml") for path in sorted(root.glob(pattern))]


def find_occluded_targets(target_m: np.ndarray, scan_m: np.ndarray, focal_px: float) -> np.ndarray:
    """Return the (H, W) mask of `target_m` pixels with much nearer `scan_m` returns both above and below."""
    radius_y, radius_x = (max(1, round(focal_px * np.tan(np.radians(deg)))) for deg in OCCLUSION_RADIUS_DEG)
    depth_m = np.where(scan_m > 0, scan_m, np.float32(1e9))
    kernel = np.ones((radius_y + 1, 2 * radius_x + 1), np.uint8)
    above_m, below_m = (cv2.erode(depth_m, kernel, anchor=(radius_x, row)) for row in (radius_y, 0))
    return np.maximum(above_m, below_m) < OCCLUSION_RATIO * target_m


def read_rig(directory: Path) -> RigCapture:
    """Read the rig in `directory`, and rectify its image."""
    path = directory / "calib.yaml"
    description = read_yaml(path)
    try:
        image_path, scan_path = directory / description["image"], directory / description["points"]["file"]
        fields = list(description["points"]["fields"])
        rows = np.fromfile(scan_path, "<f4").reshape(-1, len(fields))
        points = rows[:, [fields.index(axis) for axis in "xyz"]]
        camera_from_lidar = np.array(description["T_cam_lidar"], float).reshape(4, 4)
    except (KeyError, TypeError, ValueError) as error:
        keys = "image, K, distortion_model, D, T_cam_lidar and points (file, fields)"
        raise InputError(f"{path} does not describe its rig ({error!r}): it needs {keys}") from error
    image = read_rgb(image_path)
    height, width = image.shape[:2]
    calibration = replace(read_calibration(path), width=width, height=height)
    # "cropped" accepts any principal point.
    camera = resolve_camera_model(calibration, width, height, Settings(calibration_size="cropped")).camera
    valid = is_return(points)
    ring_ids = rows[valid, fields.index("ring")] if "ring" in fields else None
    folds = _compute_ring_indices(points[valid], ring_ids, camera_from_lidar) % FOLD_COUNT
    name, pinhole = directory.resolve().name, replace(camera, lens=None)
    return RigCapture(name, camera.rectify(image), pinhole, camera_from_lidar, points[valid], folds)


def _compute_ring_indices(
    points: np.ndarray, ring_ids: np.ndarray | None, camera_from_lidar: np.ndarray
) -> np.ndarray:
    """Number the rings upward: by `ring_ids`, or else by gaps in elevation, or else in bins of `BIN_DEG`."""
    camera_position_m = np.linalg.inv(camera_from_lidar)[:3, 3]
    beams = points - camera_position_m if camera_position_m[2] > VEHICLE_FRAME_OFFSET_M else points
    elevations = compute_elevation_bins(beams.T, (0, 0, 1))
    if ring_ids is not None:
        unique_ids, ring_of_point = np.unique(ring_ids, return_inverse=True)
        ring_elevations = [np.median(elevations[ring_of_point == ring]) for ring in range(len(unique_ids))]
        return np.argsort(np.argsort(ring_elevations))[ring_of_point]  # some drivers use firing order
    ordered = np.sort(elevations)
    groups = np.split(ordered, np.flatnonzero(np.diff(ordered) > MIN_RING_GAP_DEG / BIN_DEG) + 1)
    if len(ordered) and max(np.ptp(group) for group in groups) < 1:
        return np.searchsorted([group[-1] for group in groups], elevations)
    return np.floor(elevations).astype(int)


def evaluate_rigs(completer: DepthCompleter, root: Path) -> dict[str, Any]:
    """Return each rig's mean MAE over the folds, and its ratio to linear interpolation of inverse depth.

    The model runs as in the node. The baseline is scored with all returns and with only the visible ones,
    which shows how much of the improvement is due to removing occluded points.
    """
    directories = find_rigs(root)
    if not directories:
        raise InputError(f"no rig in {root}: expected calib.yaml in it or in its subdirectories")
    rigs = {}
    for directory in track_progress(directories, "rigs", len(directories)):
        rig = read_rig(directory)
        metrics = average_metrics(_evaluate_fold(completer, rig, fold) for fold in range(FOLD_COUNT))
        if not metrics:
            raise InputError(f"too few points of {directory} are in view: check T_cam_lidar")
        rigs[rig.name] = metrics | {
            "ratio": metrics["mae_mm"] / metrics["linear_mae_mm"],
            "visible_ratio": metrics["mae_mm"] / metrics["visible_linear_mae_mm"],
        }
    summary: Metrics = {}
    for name in ("ratio", "visible_ratio"):
        ratios = [metrics[name] for metrics in rigs.values()]
        summary |= {f"mean_{name}": float(np.mean(ratios)), f"worst_{name}": max(ratios)}
    return {"data": str(root), "crop": "whole rectified frames", "seed": None, "rigs": rigs, **summary}


def _evaluate_fold(completer: DepthCompleter, rig: RigCapture, fold: int) -> Metrics:
    sample, is_input = rig.make_fold_sample(fold), rig.folds != fold
    if not (sample.sparse.any() and sample.target.any()):
        return {}
    predictions = {
        "mae_mm": completer.complete_frame(rig.make_frame(is_input)).dense,
        "linear_mae_mm": interpolate_linear(rig.project_points(is_input), sample.target > 0, inverse=True),
        "visible_linear_mae_mm": interpolate_linear(sample.sparse, sample.target > 0, inverse=True),
    }
    return {
        name: compute_metrics("kitti", depth_m, sample.target)["mae_mm"]
        for name, depth_m in predictions.items()
    }
