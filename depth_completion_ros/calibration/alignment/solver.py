"""Offline estimation of rotation, translation and clock offset from a recording and an initial guess."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from depth_completion_ros.calibration.alignment import optimization
from depth_completion_ros.calibration.alignment.grid import RotationGrid
from depth_completion_ros.calibration.alignment.hypotheses import REFLECTION_FIX, search_hypotheses
from depth_completion_ros.calibration.alignment.optimization import STEP_SIZES, maximize_score, sample_ridge
from depth_completion_ros.calibration.alignment.sample import (
    ROTATION,
    TIME_OFFSET,
    TRANSLATION,
    ScanSample,
    compute_motions,
    find_local_peak,
)
from depth_completion_ros.calibration.alignment.thresholds import (
    MAX_TIME_OFFSET_S,
    MIN_CHANGE_Z,
    MIN_SIGNIFICANCE,
)
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid

MAX_MARGINS = np.array([*np.radians([0.2] * 3), 0.05, 0.05, 0.05, 0.01])
"""For each component of a perturbation, the largest margin of error at which it counts as observable."""
_SEARCH_RADII = np.array([*np.radians([8] * 3), 0.4, 0.4, 0.4, 0.12])
_BIASES = np.array([*np.radians([0.15] * 3), 0.04, 0.04, 0.04, 0.004])  # From beam width and lenses.
_FORWARD_BIAS_M = 0.018  # The variation of the forward translation between scenes, and so between speeds.
_INITIAL_GRID = RotationGrid(max_yaw=12, max_tilt=8, pitch_step=0.5, roll_step=1)
_MAX_COARSE_SAMPLES, _JACKKNIFE_BLOCKS = 24, 4


class CalibrationSolution(NamedTuple):
    """The estimated (4, 4) extrinsics, and their difference from the initial guess."""

    camera_from_lidar: np.ndarray
    deltas: np.ndarray
    """(7,): the rotation vector in rad, the shift of the LiDAR's position in m, and the time offset in s."""
    margins: np.ndarray
    """(7,): the margin of error of each delta, at about 95% confidence."""
    sample_count: int
    cause: str = ""
    """The configuration error that would explain a large error of the guess, or empty."""


def solve_calibration(samples: list[ScanSample], has_translation: bool) -> CalibrationSolution | None:
    """Fit `samples` near their extrinsics, or else near the best hypothesis.

    `has_translation` is whether their twists include the linear velocity, which an IMU does not give.
    Returns None if neither fits. Raises InputError if only a reflection does.
    """
    if solution := _solve_near(samples, np.eye(4), has_translation):
        return solution
    middle = len(samples) // 2
    hypothesis = search_hypotheses(samples[max(middle - 6, 0) : middle + 6])
    if hypothesis and np.linalg.det(hypothesis.correction) < 0 and hypothesis.z_score > MIN_CHANGE_Z:
        raise InputError(f"calibration failed: {hypothesis.cause}", REFLECTION_FIX)
    if (
        hypothesis
        and np.linalg.det(hypothesis.correction) > 0
        and (solution := _solve_near(samples, hypothesis.correction, has_translation))
    ):
        return solution._replace(cause=hypothesis.cause)
    return None


def _solve_near(
    samples: list[ScanSample], correction: np.ndarray, has_translation: bool
) -> CalibrationSolution | None:
    """Fit `samples` from their extrinsics left-multiplied by the (4, 4) `correction`."""
    initial = samples[-1].scan.camera_from_lidar
    has_motion = any(sample.camera_twist.any() for sample in samples)
    free_indices = ROTATION + TRANSLATION + (TIME_OFFSET if has_motion else [])
    stride = -(-len(samples) // _MAX_COARSE_SAMPLES)
    subset = [sample.apply_correction(correction) for sample in samples[::stride]]
    optima = [_search_ridges(subset, start, free_indices) for start in _find_starts(subset, has_motion)]
    if not optima:
        return None
    optimum = optimization.select_best(subset, np.array(optima))
    # The rotation moves into `correction`, so that the edges are extracted for the corrected field of view.
    correction = optimization.to_transform(optimum * [1, 1, 1, 0, 0, 0, 0]) @ correction
    optimum[ROTATION] = 0
    samples = [sample.apply_correction(correction) for sample in samples]
    optimum = _search_ridges(samples, optimum, free_indices, pass_count=1)
    optimum = maximize_score(samples, optimum, free_indices, max_iterations=10)
    if find_local_peak([_perturb_sample(sample, optimum) for sample in samples]).z_score < MIN_CHANGE_Z:
        return None
    margins = _estimate_margins(samples, optimum, free_indices)
    fitted = optimization.to_transform(optimum) @ correction @ initial
    rotation_vector = Rotation.from_matrix(fitted[:3, :3] @ initial[:3, :3].T).as_rotvec()
    deltas = np.concatenate([rotation_vector, fitted[:3, 3] - initial[:3, 3], optimum[TIME_OFFSET]])
    margins = _add_clock_ambiguity(samples, deltas, margins)
    if not (has_translation or _is_stationary(samples)):  # Uncompensated travel resembles a translation.
        margins[TRANSLATION] = np.inf
    # Rotations do not commute, so an uncertain angle also changes how the delta divides among the others.
    margins[ROTATION] += np.minimum(margins, _SEARCH_RADII)[ROTATION].max() * np.linalg.norm(rotation_vector)
    # An unobservable component keeps its initial value, unless its delta exceeds its margin. The margin is
    # about the fitted value, so it grows by the discarded delta.
    is_unchanged = (margins > MAX_MARGINS) & (np.abs(deltas) < margins)
    margins[is_unchanged] += np.abs(deltas[is_unchanged])
    deltas[is_unchanged] = 0
    extrinsics = optimization.to_transform(deltas) @ initial
    extrinsics[:3, 3] = initial[:3, 3] + deltas[TRANSLATION]
    return CalibrationSolution(extrinsics, deltas, margins, len(samples))


def _find_starts(samples: list[ScanSample], has_motion: bool) -> Iterator[np.ndarray]:
    """Yield the best grid rotations at the best time offsets, since at speed an offset flattens the peak."""
    offsets_s = np.linspace(-MAX_TIME_OFFSET_S, MAX_TIME_OFFSET_S, 21) if has_motion else np.zeros(1)
    scores = np.zeros(1)
    for sample in samples[:: 1 + len(samples) // 12]:
        shifted = map(sample.edges.transform, compute_motions(sample.camera_twist, offsets_s))
        scores = scores + np.array(
            [_INITIAL_GRID.score_rotations(edges, sample.image.panorama) for edges in shifted]
        )
    # At rest or at a constant yaw rate all offsets fit, so a small one is preferred.
    for index in np.argsort(-scores.max(axis=(1, 2)) * (1 - np.abs(offsets_s) / 2))[:3]:
        for rotation in _INITIAL_GRID.find_peaks(scores[index], max_count=2, min_z_score=3.5):
            yield np.array([*rotation.as_rotvec(), 0, 0, 0, offsets_s[index]])


def _perturb_sample(sample: ScanSample, perturbation: np.ndarray) -> ScanSample:
    motion = rigid.exp(-sample.camera_twist * perturbation[6])
    return sample.apply_correction(optimization.to_transform(perturbation) @ motion)


def _search_ridges(
    samples: list[ScanSample], perturbation: np.ndarray, free_indices: list[int], pass_count: int = 2
) -> np.ndarray:
    """Search each ridge over its whole range, since the nearest local maximum is rarely the global one."""
    for index in free_indices[3:][::-1] * pass_count:
        values = np.arange(-_SEARCH_RADII[index], _SEARCH_RADII[index] * 1.01, STEP_SIZES[index])
        values += perturbation[index] if index in TIME_OFFSET else 0  # Its start is from a coarse search.
        ridge = sample_ridge(samples, perturbation, index, np.append(values - perturbation[index], 0))
        perturbation = maximize_score(samples, optimization.select_best(samples, ridge), ROTATION, 2)
    return maximize_score(samples, perturbation, free_indices, max_iterations=3)


def _estimate_margins(samples: list[ScanSample], optimum: np.ndarray, free_indices: list[int]) -> np.ndarray:
    """Return (7,) margins: the maximum from patch variance, a block jackknife and competing local maxima."""
    size = -(-len(samples) // _JACKKNIFE_BLOCKS)
    subsets = [samples[:start] + samples[start + size :] for start in range(0, len(samples), size)]
    optima = np.array([maximize_score(subset, optimum, free_indices) for subset in subsets if subset])
    jackknife_errors = optima.std(axis=0)[free_indices] * np.sqrt(len(optima) - 1)
    patch_errors = optimization.compute_standard_errors(samples, optimum, free_indices)
    margins = np.full(7, np.inf)
    margins[free_indices] = MIN_SIGNIFICANCE * np.maximum(patch_errors, jackknife_errors)
    for index in free_indices[3:]:
        for start in sample_ridge(samples, optimum, index, STEP_SIZES[index] * np.array([-4, -2.5, 2.5, 4])):
            alternative = maximize_score(samples, start, [i for i in free_indices if i != index], 2)
            scores = optimization.compute_patch_scores(samples, np.array([optimum, alternative]))
            if optimization.compute_gain(*scores) < 2:
                margins = np.maximum(margins, np.abs(alternative - optimum))
    for index in TRANSLATION:  # A translation's uncertainty propagates to the rotation that compensates it.
        (bound,) = sample_ridge(samples, optimum, index, np.minimum(margins, _SEARCH_RADII)[[index]])
        margins[ROTATION] = np.maximum(margins, np.abs(bound - optimum))[ROTATION]
    return np.hypot(margins, _BIASES)


def _add_clock_ambiguity(samples: list[ScanSample], deltas: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Widen the (7,) `margins` of `deltas`, as at constant velocity a time offset equals a pose error."""
    twists = np.array([sample.camera_twist for sample in samples])
    if twists.any():
        speed_std = np.linalg.norm(twists.std(axis=0) * [1, 1, 1, 15, 15, 15])  # In m/s, for edges at 15 m.
        margins[6] = np.hypot(margins[6], _FORWARD_BIAS_M / (speed_std + 1e-9))
        rates = np.abs(twists.mean(axis=0))[[3, 4, 5, 0, 1, 2]]
        # The true pose is within _SEARCH_RADII of the guess, which limits the offset that it can compensate.
        limits_s = (_SEARCH_RADII + np.abs(deltas))[:6] / (rates + 1e-9)
        margins[6] = min(margins[6], limits_s.min() + _BIASES[6])
        time_margin_s = min(margins[6], MAX_TIME_OFFSET_S)
    else:
        rates = np.zeros(6)
        if not _is_stationary(samples):
            # The images do not show the roll rate, which is typically near the pitch rate.
            rates = np.array([*_estimate_angular_rates(samples)[[0, 1, 0]], 0, 0, 0])
        time_margin_s = _SEARCH_RADII[6]
    margins[:6] = np.maximum(margins[:6], rates * time_margin_s)
    return margins


def _is_stationary(samples: list[ScanSample]) -> bool:
    thumbnails = [sample.image.thumbnail.ravel() for sample in samples]
    return bool(np.median([np.corrcoef(*pair)[0, 1] for pair in pairwise(thumbnails)]) > 0.995)


def _estimate_angular_rates(samples: list[ScanSample]) -> np.ndarray:
    """Return the (2,) absolute pitch and yaw rates in rad/s, by phase correlation of consecutive images."""
    rates = []
    for before, after in pairwise(samples):
        first, second = before.image.thumbnail.copy(), after.image.thumbnail.copy()
        shift, _ = cv2.phaseCorrelate(first, second, cv2.createHanningWindow(first.shape[::-1], cv2.CV_32F))
        angles = np.array(shift[::-1]) * after.image.camera.width / first.shape[1] / after.image.camera.fx
        rates.append(angles / (after.time_s - before.time_s))
    return np.abs(np.median(rates, axis=0))
