"""The tests that refute the given geometry in favor of a gross error, and that overturn a refutation."""

from collections.abc import Sequence

import numpy as np

from depth_completion_ros.calibration.alignment import optimization
from depth_completion_ros.calibration.alignment.fit import AlignmentFit, find_best_rotations, find_time_offset
from depth_completion_ros.calibration.alignment.hypotheses import (
    ExtrinsicsHypothesis,
    apply_hypothesis,
    search_hypotheses,
)
from depth_completion_ros.calibration.alignment.result import AlignmentResult
from depth_completion_ros.calibration.alignment.sample import MAX_TURN_DEG, EdgeSample, find_local_peak
from depth_completion_ros.calibration.alignment.thresholds import (
    MAX_CORRECTION_RAD,
    MIN_CANDIDATE_Z,
    MIN_CHANGE_Z,
    MIN_FIT_Z,
    MIN_GAIN,
    MIN_REFUTATION_RATIO,
    MIN_REFUTATION_Z,
)
from depth_completion_ros.calibration.alignment.window import SampleWindow
from depth_completion_ros.geometry.rigid import get_rotation_angle

_MIN_SEARCH_INTERVAL_S = 1.0


class HypothesisTest:
    """Searches for a gross error, and confirms it on samples that the search has not used."""

    def __init__(self) -> None:
        self._hypothesis: ExtrinsicsHypothesis | None = None
        self._search_time_s = -np.inf

    def update(
        self, window: SampleWindow, fit: AlignmentFit | None, current: AlignmentResult
    ) -> ExtrinsicsHypothesis | None:
        """Return the hypothesis if `window` confirms it. `fit` is the best small error, if any fits."""
        samples, hypothesis = window.samples, self._hypothesis
        if hypothesis:
            corrected = apply_hypothesis(samples, hypothesis.correction)
            held_out = corrected[sum(sample.time_s <= self._search_time_s for sample in samples) :]
            if find_local_peak(held_out).nominal_z_score < MIN_CANDIDATE_Z:
                self._hypothesis = None
            elif _is_conclusive(window, corrected, hypothesis.correction, fit, current):
                return hypothesis
        recent = [sample for sample in samples[-10:] if not sample.image.is_blank]
        is_due = samples[-1].time_s > self._search_time_s + _MIN_SEARCH_INTERVAL_S
        if is_due and len(recent) > 3:
            self._search_time_s = samples[-1].time_s
            found = search_hypotheses(recent)
            self._hypothesis = found if found and _is_gross_error(found.correction) else None
        return None


def is_refutation_overturned(window: SampleWindow, result: AlignmentResult) -> bool:
    """Return whether the given geometry fits `window` plainly, and better than that which refuted it."""
    assert result.gross_correction is not None
    peak = find_local_peak(window.samples)
    if peak.z_score < MIN_CHANGE_Z or np.linalg.norm(peak.perturbation) > MAX_CORRECTION_RAD:
        return False
    corrected = apply_hypothesis(window.samples, result.gross_correction)
    is_better = peak.z_score > MIN_REFUTATION_RATIO * find_local_peak(corrected).nominal_z_score
    return is_better and _compute_support(window.samples, peak.perturbation) > MIN_GAIN


def _is_gross_error(correction: np.ndarray) -> bool:
    is_near = get_rotation_angle(correction) < MAX_CORRECTION_RAD and np.linalg.norm(correction[:3, 3]) < 0.5
    return not is_near


def _is_conclusive(
    window: SampleWindow,
    corrected: list[EdgeSample],
    correction: np.ndarray,
    fit: AlignmentFit | None,
    current: AlignmentResult,
) -> bool:
    """Return whether the samples `corrected` by (4, 4) `correction` fit, and no other cause explains that."""
    peak = find_local_peak(corrected)
    if peak.z_score < MIN_REFUTATION_Z or peak.nominal_z_score < MIN_FIT_Z:
        return False
    # A few long edges give a high peak by chance, but no support across the image.
    if _compute_support(corrected, peak.perturbation) < 1.2 * MIN_GAIN:
        return False
    offsets_s = {current.time_offset_s, find_time_offset(window, current.estimate)}
    z_scores = [
        find_local_peak(window.pair_samples(offset_s, False)).nominal_z_score for offset_s in offsets_s
    ]
    if fit and np.linalg.norm(fit.estimate[:3]) < MAX_CORRECTION_RAD:
        z_scores.append(fit.z_score)
    if peak.z_score < MIN_REFUTATION_RATIO * max(z_scores):
        return False
    if get_rotation_angle(correction) > np.radians(MAX_TURN_DEG):
        # A symmetric object, such as a train, also fits when it is mirrored, but no better than displaced.
        score = optimization.compute_total_scores(corrected, peak.perturbation[None])[0]
        samples = window.pair_samples(current.time_offset_s, static_only=False)
        alternatives = optimization.compute_total_scores(samples, find_best_rotations(samples))
        return bool(score > MIN_REFUTATION_RATIO * alternatives.max())
    # A time error displaces moving edges by such a rotation too, so the static ones must confirm it.
    variants = window.correct_static_samples(correction)
    return any(find_local_peak(static).nominal_z_score > MIN_CANDIDATE_Z for static in variants)


def _compute_support(samples: Sequence[EdgeSample], perturbation: np.ndarray) -> float:
    return optimization.compute_gain(optimization.compute_patch_scores(samples, perturbation[None])[0])
