"""The joint fit of a rotation and a clock offset to a window, and the tests that establish either.

An estimate is a (4,) vector: a rotation vector in rad in the camera's frame, and a clock correction in s.
"""

from dataclasses import dataclass, replace

import numpy as np

from depth_completion_ros.calibration.alignment import optimization
from depth_completion_ros.calibration.alignment.optimization import compute_gain, maximize_score
from depth_completion_ros.calibration.alignment.sample import (
    ROTATION,
    TIME_OFFSET,
    TRANSLATION,
    EdgeSample,
    find_local_peak,
    find_turn_peak,
)
from depth_completion_ros.calibration.alignment.thresholds import (
    EQUIVALENT_SCORE_RATIO,
    MAX_CORRECTION_RAD,
    MAX_TIME_OFFSET_S,
    MIN_CHANGE_Z,
    MIN_FIT_Z,
    MIN_GAIN,
    MIN_SIGNIFICANCE,
    MIN_TIME_OFFSET_S,
    TOLERANCE_RAD,
)
from depth_completion_ros.calibration.alignment.window import SampleWindow

_TRANSLATION_ERRORS_M = np.array([0.03, 0.03, 0.03, 0.16])
"""For each component of an estimate, the error of the calibrated translation that must not explain it."""


@dataclass(frozen=True, eq=False)
class AlignmentFit:
    """The estimate with the highest score."""

    estimate: np.ndarray
    standard_errors: np.ndarray
    """(4,), large for a component that is unobservable, or that another one can compensate."""
    z_score: float
    static_only: bool
    """Whether it rests on static edges. Otherwise they are too few, and it rests on all edges."""


def compute_error_angle(estimate: np.ndarray) -> float:
    """Return the larger of the optical axis's tilt and the roll of `estimate`, in rad."""
    return float(max(np.hypot(estimate[0], estimate[1]), abs(estimate[2])))


def score_estimate(window: SampleWindow, estimate: np.ndarray, static_only: bool) -> np.ndarray:
    """Return the (samples, patches) scores of the (4,) `estimate`."""
    matrices = optimization.to_transform(_to_perturbation(estimate))[None, :3]
    samples = window.pair_samples(float(estimate[3]), static_only)
    return np.vstack([sample.sum_by_patch(sample.score_edges(matrices, np.zeros(1))) for sample in samples])


def find_time_offset(window: SampleWindow, estimate: np.ndarray) -> float:
    """Return the best clock correction in s for the rotation of `estimate`, or its own if as good."""
    step_s = np.clip(TOLERANCE_RAD / (window.apparent_rates.max() + 1e-9), 0.004, MIN_TIME_OFFSET_S)
    offsets_s = np.append(
        np.arange(-MAX_TIME_OFFSET_S - 2 * step_s, MAX_TIME_OFFSET_S + 3 * step_s, step_s), estimate[3]
    )
    matrix = optimization.to_transform(_to_perturbation(estimate))[:3]
    # Without a motion source, only the edges that move show the offset.
    scores = window.score_time_offsets(offsets_s, matrix, static_only=window.has_motion_source)
    if scores[-1] >= EQUIVALENT_SCORE_RATIO * scores.max():
        return float(estimate[3])
    if window.apparent_rates.any():
        offsets_s = offsets_s[scores.argmax()] + step_s * np.linspace(-1, 1, 9)
        scores = window.score_time_offsets(offsets_s, matrix, static_only=window.has_motion_source)
    # Without a motion source, all offsets that select the same sweeps have the same score.
    return float(np.median(offsets_s[scores == scores.max()]))


def fit_alignment(window: SampleWindow, current: np.ndarray) -> AlignmentFit | None:
    """Fit `window`, starting at the (4,) `current` estimate. Returns None if nothing reaches MIN_FIT_Z."""
    static_only = window.has_motion_source

    def find_start(offsets_s: list[float]) -> tuple[np.ndarray, float]:
        peaks = {
            offset_s: find_local_peak(window.pair_samples(offset_s, static_only)) for offset_s in offsets_s
        }
        offset_s = max(peaks, key=lambda offset_s: peaks[offset_s].z_score)
        return np.append(peaks[offset_s].perturbation[ROTATION], offset_s), peaks[offset_s].z_score

    current_offset_s = float(current[3])
    start, z_score = find_start(list({current_offset_s, find_time_offset(window, current)}))
    if z_score < MIN_CHANGE_Z:  # With both errors, the correction of either alone may show no peak.
        start, z_score = find_start([start[3], *np.linspace(-MAX_TIME_OFFSET_S, MAX_TIME_OFFSET_S, 11)])
    offset_s = float(start[3]) if z_score > MIN_CHANGE_Z else current_offset_s
    if z_score > MIN_CHANGE_Z and compute_error_angle(start - current) > TOLERANCE_RAD:
        offset_s = find_time_offset(window, start)
    for static_only, min_z_score in ((True, MIN_CHANGE_Z), (False, MIN_FIT_Z)):
        samples = window.pair_samples(offset_s, static_only)
        peak = find_local_peak(samples)
        if peak.z_score > min_z_score:
            free_indices = ROTATION + (TIME_OFFSET if window.apparent_rates.any() else [])
            optimum = maximize_score(samples, peak.perturbation, free_indices)
            estimate = np.append(optimum[ROTATION], offset_s + optimum[6])
            return AlignmentFit(
                estimate, _compute_standard_errors(samples, peak.z_score), peak.z_score, static_only
            )
    return None


def refine_fit(window: SampleWindow, fit: AlignmentFit) -> AlignmentFit:
    """Return `fit` with the rotation of all edges, which is more precise, unless moving ones displace it."""
    samples = window.pair_samples(float(fit.estimate[3]), static_only=False)
    optimum = maximize_score(samples, _to_perturbation(fit.estimate), ROTATION, max_iterations=2)
    if compute_error_angle(optimum[ROTATION] - fit.estimate[:3]) > TOLERANCE_RAD / 4:
        return fit
    return replace(fit, estimate=np.append(optimum[ROTATION], fit.estimate[3]))


def has_drifted(samples: list[EdgeSample], current: np.ndarray) -> bool:
    """Return whether a rotation or clock offset near the (4,) `current` estimate fits `samples` better."""
    start = _to_perturbation(current)
    optimum = maximize_score(samples, start, ROTATION + TIME_OFFSET, max_iterations=2)
    scores = optimization.compute_patch_scores(samples, np.array([optimum, start]))
    is_far = compute_error_angle(optimum - start) > TOLERANCE_RAD
    is_better = EQUIVALENT_SCORE_RATIO * scores[0].sum() > scores[1].sum()
    return bool(is_far or is_better) and compute_gain(*scores) > MIN_GAIN


def is_time_offset_established(window: SampleWindow, fit: AlignmentFit, current: np.ndarray) -> bool:
    """Return whether the clock correction of `fit` is better than that of `current` with any rotation."""
    static_only = window.has_motion_source
    min_change_s = max(MIN_TIME_OFFSET_S, MIN_SIGNIFICANCE * fit.standard_errors[3] if static_only else 0)
    if abs(fit.estimate[3] - current[3]) < min_change_s or (static_only and not fit.static_only):
        return False
    scores = score_estimate(window, fit.estimate, static_only).sum(axis=0)
    unchanged = score_estimate(window, np.append(fit.estimate[:3], current[3]), static_only)
    if unchanged.sum() > EQUIVALENT_SCORE_RATIO * scores.sum():
        return False
    samples = window.pair_samples(float(current[3]), static_only)
    alternatives = find_best_rotations(samples)
    return all(
        compute_gain(scores, other) > MIN_GAIN
        for other in optimization.compute_patch_scores(samples, alternatives)
    )


def find_best_rotations(samples: list[EdgeSample]) -> np.ndarray:
    """Return (2, 7) perturbations: the best small rotation of `samples`, and the best large yaw."""
    starts = find_local_peak(samples).perturbation, find_turn_peak(samples)
    return np.array([maximize_score(samples, start, ROTATION, max_iterations=3) for start in starts])


def find_established_rotation(
    window: SampleWindow, fit: AlignmentFit, current: np.ndarray
) -> np.ndarray | None:
    """Return the (3,) rotation vector of `fit` if it is better than that of `current`, or else None.

    It must be so on static edges, in both halves of `window`, and by more than a clock offset or a
    translation could explain. An unobservable axis keeps its angle.
    """
    change, errors = (fit.estimate - current)[:3], fit.standard_errors[:3]
    change = change * ((errors < TOLERANCE_RAD) | (np.abs(change) > MIN_SIGNIFICANCE * errors))
    is_significant = np.linalg.norm(change / errors) > MIN_SIGNIFICANCE
    is_small = np.linalg.norm(fit.estimate[:3]) < MAX_CORRECTION_RAD
    if not (is_significant and is_small and compute_error_angle(change) > TOLERANCE_RAD):
        return None
    estimate = np.append(current[:3] + change, fit.estimate[3])
    scores = score_estimate(window, estimate, True)
    gains = scores - score_estimate(window, np.append(current[:3], estimate[3]), True)
    half_gains = [compute_gain(half.sum(axis=0)) for half in np.array_split(gains, 2)]
    if min(half_gains) < MIN_GAIN / 2 or compute_gain(gains.sum(axis=0)) < MIN_GAIN:
        return None
    if not fit.static_only:  # Moving edges may have displaced any axis, so the static ones test each.
        for axis in np.flatnonzero(np.abs(estimate - current)[:3] > TOLERANCE_RAD):
            reverted = np.where(np.arange(4) == axis, current, estimate)
            if compute_gain((scores - score_estimate(window, reverted, True)).sum(axis=0)) < MIN_GAIN / 2:
                return None
    # At short range, a sideways or upward translation error resembles a rotation.
    samples = window.pair_samples(float(fit.estimate[3]), True)
    translations = _to_perturbation(current) + np.pad(
        0.03 * np.mgrid[-3:4, -3:4].reshape(2, -1).T, ((0, 0), (3, 2))
    )
    translation_score = optimization.compute_total_scores(samples, translations).max()
    return estimate[:3] if scores.sum() > translation_score else None


def _to_perturbation(estimate: np.ndarray) -> np.ndarray:
    """Return the (7,) perturbation of the rotation vector in `estimate[:3]`."""
    return np.concatenate([estimate[:3], np.zeros(4)])


def _compute_standard_errors(samples: list[EdgeSample], z_score: float) -> np.ndarray:
    """Return the (4,) standard errors of an estimate whose peak has `z_score`, from the edges' geometry.

    At a constant yaw rate, for example, yaw and the clock offset move all edges alike, so both are large.
    """
    jacobian = np.vstack([sample.compute_jacobian() for sample in samples])
    weights = np.concatenate([sample.edges.weights for sample in samples])
    # The position of a peak is known to its width, which is about the tolerance, divided by its z-score.
    information = (jacobian.T * weights / weights.sum()) @ jacobian * (z_score / TOLERANCE_RAD) ** 2
    indices, prior_errors = ROTATION + TIME_OFFSET, np.array([*[MAX_CORRECTION_RAD] * 3, MAX_TIME_OFFSET_S])
    covariance = np.linalg.inv(information[np.ix_(indices, indices)] + np.diag(prior_errors**-2))
    sensitivities = np.linalg.norm(covariance @ information[np.ix_(indices, TRANSLATION)], axis=1)
    return np.hypot(np.sqrt(covariance.diagonal()), sensitivities * _TRANSLATION_ERRORS_M)
