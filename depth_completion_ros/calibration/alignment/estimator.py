"""Online estimation of the rotation and the clock offset between one camera and one LiDAR.

unknown    no peak stands out, as in the dark. It never replaces corrected or refuted.
aligned    the calibration fits as well as the best estimate.
suspect    another estimate fits better, but its cause is not established. Nothing is changed.
corrected  a rotation or a clock offset holds on static edges in different scenes.
refuted    quite other geometry fits, also on later samples. Only a fit of the given geometry ends it.
"""

from dataclasses import replace

import numpy as np

from depth_completion_ros.calibration.alignment import optimization
from depth_completion_ros.calibration.alignment.fit import (
    AlignmentFit,
    compute_error_angle,
    find_established_rotation,
    find_time_offset,
    fit_alignment,
    has_drifted,
    is_time_offset_established,
    refine_fit,
    score_estimate,
)
from depth_completion_ros.calibration.alignment.refutation import HypothesisTest, is_refutation_overturned
from depth_completion_ros.calibration.alignment.result import AlignmentResult
from depth_completion_ros.calibration.alignment.sample import ScanSample, find_local_peak
from depth_completion_ros.calibration.alignment.thresholds import (
    EQUIVALENT_SCORE_RATIO,
    MAX_CORRECTION_RAD,
    MIN_CHANGE_Z,
    MIN_GAIN,
    MIN_REFUTATION_Z,
    MIN_TIME_OFFSET_S,
    TOLERANCE_RAD,
)
from depth_completion_ros.calibration.alignment.window import SampleWindow, SweepEdges

_MIN_SAMPLES = 6  # For a decision. A search makes one after half as many new samples.
_SEARCH_PERIOD_S, _MONITORING_PERIOD_S = 0.18, 0.58  # Between samples.
_SEARCH_DURATION_S, _MAX_SEARCH_BACKOFF_S = 3.0, 60.0
_SETTLED_FIT_COUNT = 10  # Of a correction, which is the mean of the fits that agree with it.


class AlignmentEstimator:
    """Updates `result` from the samples of one camera and one LiDAR. `initial` is an earlier conclusion.

    It decides only during a search, which needs every sweep. Searches run at first, after a change, and at
    growing intervals. In between, fewer samples are monitored for a reason to search.
    """

    def __init__(self, initial: AlignmentResult | None = None) -> None:
        self.result = initial or AlignmentResult()
        self.is_searching = not self.result.is_settled
        self._window = SampleWindow()
        self._hypothesis_test = HypothesisTest()
        self._new_sample_count = 0
        self._phase_start_s: float | None = None
        """The time at which the current search, or the interval after it, has started."""
        self._backoff_s = 0.0 if self.is_searching else _MAX_SEARCH_BACKOFF_S
        self._searched_conditions: set[str] = set()

    @property
    def sample_period_s(self) -> float:
        """The interval to the next sample."""
        return _SEARCH_PERIOD_S if self.is_searching else _MONITORING_PERIOD_S

    def add_sweep(self, sweep: SweepEdges) -> None:
        """Add a sweep between two samples. They are needed only while `is_searching`."""
        self._window.add_sweep(sweep)

    def add_sample(self, sample: ScanSample, sweep: SweepEdges, time_offset_s: float) -> None:
        """Add `sample` and its `sweep`, paired under the correction `time_offset_s`, and update `result`."""
        window, now_s = self._window, sample.time_s
        window.add_sweep(sweep)
        window.add_sample(sample, time_offset_s)
        self._new_sample_count += 1
        if self._phase_start_s is None:
            self._phase_start_s = now_s
        if len(window.samples) < _MIN_SAMPLES:
            return
        if self.result.state == "refuted":
            window.truncate(_MIN_SAMPLES)
            if is_refutation_overturned(window, self.result):
                estimate = self.result.estimate
                self.result = AlignmentResult("corrected" if estimate.any() else "unknown", estimate)
                self._start_search(now_s, after_change=True)
        elif self.is_searching:
            self._continue_search(now_s, now_s - self._phase_start_s)
        else:
            self._monitor_alignment(now_s, now_s - self._phase_start_s)

    def _start_search(self, now_s: float, after_change: bool) -> None:
        self.is_searching, self._phase_start_s = True, now_s
        self._new_sample_count = 0
        if after_change:
            self._window.truncate(2)
            self._backoff_s = 0.0
            self.result = replace(self.result, is_settled=False)

    def _continue_search(self, now_s: float, elapsed_s: float) -> None:
        if self._new_sample_count < _MIN_SAMPLES // 2:
            return
        self._new_sample_count = 0
        self.result = self._estimate_alignment()
        if self.result.is_settled or elapsed_s > _SEARCH_DURATION_S:
            self.is_searching, self._phase_start_s = False, now_s
            backoff_s = np.inf if self.result.is_settled else 2.5 * self._backoff_s + 1
            self._backoff_s = min(backoff_s, _MAX_SEARCH_BACKOFF_S)
            self._searched_conditions = set() if self.result.is_settled else self._get_conditions()

    def _monitor_alignment(self, now_s: float, elapsed_s: float) -> None:
        if self._has_alignment_changed():
            self._start_search(now_s, after_change=True)
        elif elapsed_s > self._backoff_s:
            self._start_search(now_s, after_change=False)
        elif self._new_sample_count >= (1 + self.result.is_settled) * _MIN_SAMPLES:
            self._new_sample_count = 0
            if self._get_conditions() - self._searched_conditions:
                self._start_search(now_s, after_change=False)

    def _get_conditions(self) -> set[str]:
        """Return the conditions that may let a search reach another result than one without them."""
        window, result = self._window, self.result
        samples = window.pair_samples(result.time_offset_s, static_only=False)
        conditions = {}
        if result.state in ("aligned", "corrected"):
            conditions["drift"] = has_drifted(samples, result.estimate)
        if not result.is_settled:
            conditions["light"] = not samples[-1].image.is_blank
            conditions["peak"] = find_local_peak(samples).z_score > MIN_CHANGE_Z
            conditions["motion"] = window.has_different_scenes()
            rates = window.apparent_rates
            conditions["varying speed"] = conditions["motion"] and rates.max() > 2 * rates.min()
        return {name for name, is_met in conditions.items() if is_met}

    def _has_alignment_changed(self) -> bool:
        """Return whether the newest samples no longer fit an estimate that the older ones do."""
        result = self.result
        if result.state not in ("aligned", "corrected"):
            return False
        samples = self._window.pair_samples(result.time_offset_s, static_only=False)[-_MIN_SAMPLES - 2 :]
        matrices = result.correction[None, :3]
        scores = [s.score_edges(matrices, np.zeros(1)).sum() / (s.edges.weights.sum() + 1) for s in samples]
        peak = find_local_peak(samples[-3:])
        # The grid's steps are twice as large in roll.
        change = (peak.perturbation[:3] - result.rotation_vector) * [1, 1, 0.5]
        has_moved = peak.z_score > MIN_CHANGE_Z and compute_error_angle(change) > 2 * TOLERANCE_RAD
        return has_moved or max(scores[-2:]) < np.median(scores[:-2]) / 3

    def _estimate_alignment(self) -> AlignmentResult:
        previous, window = self.result, self._window
        fit = fit_alignment(window, previous.estimate)
        result = self._evaluate_fit(fit) if fit else None
        if fit and fit.z_score > MIN_REFUTATION_Z and np.linalg.norm(fit.estimate[:3]) < MAX_CORRECTION_RAD:
            self._hypothesis_test = HypothesisTest()
        elif hypothesis := self._hypothesis_test.update(window, fit, previous):
            correction, cause, _, _ = hypothesis
            return AlignmentResult(
                "refuted", previous.estimate, True, gross_correction=correction, cause=cause
            )
        if previous.state == "corrected" and (result is None or result.state == "suspect"):
            return previous
        return result or AlignmentResult()

    def _evaluate_fit(self, fit: AlignmentFit) -> AlignmentResult | None:
        """Return the result that `fit` supports, or None if it supports none."""
        window, current = self._window, self.result.estimate
        has_different_scenes = window.has_different_scenes()
        if fit.z_score > MIN_CHANGE_Z and (result := self._update_correction(fit, has_different_scenes)):
            return result

        best, kept = (score_estimate(window, x, False).sum(axis=0) for x in (fit.estimate, current))
        is_near = bool(compute_error_angle(fit.estimate - current) < TOLERANCE_RAD)
        if is_near:  # The clock offset alone decides.
            best = score_estimate(window, np.append(current[:3], fit.estimate[3]), False).sum(axis=0)
        if kept.sum() > EQUIVALENT_SCORE_RATIO * best.sum():
            if current.any():
                return self._refine_correction(fit) if is_near and has_different_scenes else self.result
            return AlignmentResult(
                "aligned", is_settled=is_near and has_different_scenes and len(window.samples) > _MIN_SAMPLES
            )
        if fit.z_score < MIN_CHANGE_Z or optimization.compute_gain(best, kept) < MIN_GAIN:
            return None
        clock_only = np.append(current[:3], find_time_offset(window, current))
        if score_estimate(window, clock_only, False).sum() > EQUIVALENT_SCORE_RATIO * best.sum():
            return AlignmentResult("suspect", suspected_estimate=clock_only)
        # Moving objects alone can displace the peak, but not that of the static edges.
        best, kept = (score_estimate(window, x, True).sum(axis=0) for x in (fit.estimate, current))
        is_static = optimization.compute_gain(best, kept) > MIN_GAIN
        return AlignmentResult("suspect", suspected_estimate=fit.estimate) if is_static else None

    def _update_correction(self, fit: AlignmentFit, has_different_scenes: bool) -> AlignmentResult | None:
        """Return a result with the components that `fit` establishes, or None if it changes none."""
        window, current = self._window, self.result.estimate
        is_zero = compute_error_angle(fit.estimate) < TOLERANCE_RAD
        estimate = current.copy()
        # A return to the calibration needs no different scenes.
        if has_different_scenes or (is_zero and current[:3].any()):
            rotation_vector = find_established_rotation(window, fit, current)
            if rotation_vector is not None:
                estimate[:3] = 0 if is_zero else rotation_vector
        # A clock offset that only fits together with an unexplained rotation is not established.
        is_explained = compute_error_angle(fit.estimate - estimate) < 2 * TOLERANCE_RAD
        if has_different_scenes and is_explained and is_time_offset_established(window, fit, current):
            estimate[3] = fit.estimate[3] if abs(fit.estimate[3]) > MIN_TIME_OFFSET_S else 0
        if np.array_equal(estimate, current):
            return None
        return AlignmentResult("corrected" if estimate.any() else "aligned", estimate, fits=(fit,))

    def _refine_correction(self, fit: AlignmentFit) -> AlignmentResult:
        """Return the current result, with the weighted mean of `fit` and of the fits that it rests on."""
        result = self.result
        fits = (*result.fits, refine_fit(self._window, fit))[-4 * _SETTLED_FIT_COUNT :]
        weights = np.array([(other.z_score / other.standard_errors) ** 2 for other in fits])
        mean = np.average([other.estimate for other in fits], axis=0, weights=weights)
        # An angle that is within the bias of the fit is more likely 0.
        mean[:3][np.abs(mean[:3]) < TOLERANCE_RAD / 4] = 0
        # Only what is established is refined, and a component that is unobservable now keeps its value.
        limits = np.array([*[TOLERANCE_RAD] * 3, 2 * MIN_TIME_OFFSET_S])
        is_established = np.array([*[result.rotation_vector.any()] * 3, result.time_offset_s != 0])
        estimate = np.where(is_established & (fit.standard_errors < limits), mean, result.estimate)
        # Each change resets the consumers that accumulate scans, so a negligible one is not made.
        if (np.abs(estimate - result.estimate) < limits / 25).all():
            estimate = result.estimate
        return replace(result, estimate=estimate, fits=fits, is_settled=len(fits) >= _SETTLED_FIT_COUNT)
