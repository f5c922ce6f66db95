"""Global search for extrinsics that fit when the given ones do not: common errors, and large rotations."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from depth_completion_ros.calibration.alignment import optimization
from depth_completion_ros.calibration.alignment.grid import RotationGrid
from depth_completion_ros.calibration.alignment.sample import (
    ROTATION,
    EdgeSample,
    ScanSample,
    find_local_peak,
)
from depth_completion_ros.calibration.alignment.thresholds import MIN_CANDIDATE_Z, MIN_FIT_Z
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera

_NARROW_GRID = RotationGrid(max_yaw=6, max_tilt=1, pitch_step=1, roll_step=1)
_WIDE_GRID = RotationGrid(max_yaw=27, max_tilt=25, pitch_step=1.25, roll_step=2.5)
_FULL_YAW_GRID = RotationGrid(max_yaw=180, max_tilt=4, pitch_step=1, roll_step=2)
_EARLY_EXIT_Z = 10.0  # A common error with this peak ends the search.
_MIRRORED_CAUSE = "the cloud is mirrored, as in a left-handed frame, or the image is flipped"
REFLECTION_FIX = "publish a right-handed cloud and an unflipped image, as no pose corrects a reflection."


class ExtrinsicsHypothesis(NamedTuple):
    """A candidate correction of the extrinsics. `z_score` and `score` are set once it has been refined."""

    correction: np.ndarray
    """(4, 4), by which to left-multiply `camera_from_lidar`. Its determinant is -1 for a mirrored sensor."""
    cause: str
    """The configuration error that would explain it, or empty."""
    z_score: float = 0.0
    score: float = 0.0


def search_hypotheses(samples: Sequence[ScanSample]) -> ExtrinsicsHypothesis | None:
    """Return the hypothesis that fits `samples` best, or None if none reaches MIN_FIT_Z."""
    extrinsics = samples[-1].scan.camera_from_lidar
    candidates = [
        *_generate_common_errors(extrinsics),
        *_generate_reflections(extrinsics, samples[-1].image.camera),
    ]
    candidates.sort(key=lambda candidate: -_score_grid(samples, _NARROW_GRID, candidate.correction).max())
    # For axis-aligned sensors, several errors give the same correction.
    common = _refine_best(samples, [_merge_causes(candidate, candidates) for candidate in candidates[:2]])
    if common and common.z_score > _EARLY_EXIT_Z:
        return common
    rotated = _refine_best(samples, _generate_grid_peaks(samples, extrinsics))
    # A common error has a more specific cause, so it is preferred at 90% of the score.
    return rotated if rotated and not (common and common.score > 0.9 * rotated.score) else common


def apply_hypothesis(samples: Sequence[ScanSample], correction: np.ndarray) -> list[EdgeSample]:
    """Return `samples` with the edges that the (4, 4) `correction` moves in front of the camera."""
    corrected = []
    for sample in samples:
        edges = sample.all_edges.transform(correction)
        corrected.append(EdgeSample(sample.image, edges.select(edges.points[2] > 0), np.zeros(6)))
    return corrected


def _generate_common_errors(extrinsics: np.ndarray) -> Iterator[ExtrinsicsHypothesis]:
    inverse, rotation = rigid.invert(extrinsics), Rotation.from_matrix(extrinsics[:3, :3])

    def replace_rotation(quaternion: np.ndarray, cause: str) -> ExtrinsicsHypothesis:
        return ExtrinsicsHypothesis(rigid.from_pose([*extrinsics[:3, 3], *quaternion]) @ inverse, cause)

    cause = "the extrinsics are inverted, and give the camera's pose in the LiDAR's frame"
    yield ExtrinsicsHypothesis(inverse @ inverse, cause)
    yield replace_rotation(rotation.inv().as_quat(), "only the rotation of the extrinsics is inverted")
    for shift in (1, -1):
        yield replace_rotation(np.roll(rotation.as_quat(), shift), "the quaternion order is not x y z w")
    for permutation in Rotation.create_group("O"):
        if permutation.magnitude() > 0.1:
            transform = rigid.from_pose([0, 0, 0, *permutation.as_quat()])
            for correction in (transform, extrinsics @ transform @ inverse):
                yield ExtrinsicsHypothesis(correction, _describe_axis_permutation(correction))


def _generate_reflections(extrinsics: np.ndarray, camera: Camera) -> Iterator[ExtrinsicsHypothesis]:
    """Yield each left-handed permutation of the cloud's axes, and a flip of the image along each axis."""
    for permutation in Rotation.create_group("O").as_matrix():
        reflection = np.eye(4)
        reflection[:3, :3] = -permutation
        yield ExtrinsicsHypothesis(extrinsics @ reflection @ rigid.invert(extrinsics), _MIRRORED_CAUSE)
    # An image is flipped about its center, which is not the principal point.
    shears = (camera.width - 1 - 2 * camera.cx) / camera.fx, (camera.height - 1 - 2 * camera.cy) / camera.fy
    for axis, shear in enumerate(shears):
        flip = np.eye(4)
        flip[axis, [axis, 2]] = -1, shear
        yield ExtrinsicsHypothesis(flip, _MIRRORED_CAUSE)


def _merge_causes(
    hypothesis: ExtrinsicsHypothesis, others: list[ExtrinsicsHypothesis]
) -> ExtrinsicsHypothesis:
    """Append the causes of those of `others` that have the same rotation as `hypothesis`, up to 3 in all."""
    rotation = hypothesis.correction[:3, :3]
    same = [other for other in others if np.abs(other.correction[:3, :3] - rotation).max() < 0.06]
    causes = list(dict.fromkeys(other.cause for other in (hypothesis, *same)))
    return hypothesis._replace(cause=", or ".join(causes[:3]))


def _describe_axis_permutation(correction: np.ndarray) -> str:
    x_cosine, y_cosine, z_cosine = np.diag(correction)[:3]
    if y_cosine < -0.9:
        return "one sensor is upside down relative to the extrinsics"
    if max(x_cosine, z_cosine) < -0.9:
        return "one sensor faces backwards relative to the extrinsics"
    return "axes are swapped" + (", or this is another camera's calibration" if y_cosine > 0.9 else "")


def _generate_grid_peaks(
    samples: Sequence[ScanSample], extrinsics: np.ndarray
) -> Iterator[ExtrinsicsHypothesis]:
    """Yield each peak of the coarse grids as a rotation about the camera, and as one about the LiDAR."""
    to_lidar = rigid.from_pose([*-extrinsics[:3, 3], 0, 0, 0, 1])
    searches = (_WIDE_GRID, np.eye(4), 2), (_FULL_YAW_GRID, np.eye(4), 1), (_FULL_YAW_GRID, to_lidar, 1)
    for grid, initial_correction, peak_count in searches:
        scores = _score_grid(samples, grid, initial_correction, vertical_only=True)
        for rotation in grid.find_peaks(scores, peak_count, MIN_CANDIDATE_Z):
            correction = rigid.from_pose([0, 0, 0, *rotation.as_quat()])
            is_large = rotation.magnitude() > np.radians(28)
            cause = "this may be another camera's calibration" if is_large else ""
            yield ExtrinsicsHypothesis(correction, cause)
            if 0.15 < np.linalg.norm(extrinsics[:3, 3]) < 5:
                yield ExtrinsicsHypothesis(rigid.invert(to_lidar) @ correction @ to_lidar, cause)


def _score_grid(
    samples: Sequence[ScanSample], grid: RotationGrid, correction: np.ndarray, vertical_only: bool = False
) -> np.ndarray:
    """Return the (tilts, yaws) scores of `grid` around the (4, 4) `correction`, summed over `samples`."""
    scores = []
    for sample in samples:
        edges = sample.all_edges.transform(correction)
        mask = (edges.points[2] > 0) | (grid is _FULL_YAW_GRID)
        if vertical_only:  # A coarse pitch step misses horizontal edges, which then add only noise.
            mask &= np.abs(edges.normals[1]) < 0.7
        edges = edges.select(mask)
        scores.append(grid.score_rotations(edges, sample.image.panorama))
    return np.sum(scores, axis=0)


def _refine_best(
    samples: Sequence[ScanSample], candidates: Iterable[ExtrinsicsHypothesis]
) -> ExtrinsicsHypothesis | None:
    """Move each of `candidates` to its local maximum, and return the one with the highest score."""
    refined = []
    for correction, cause, _, _ in candidates:
        corrected = apply_hypothesis(samples, correction)
        peak = find_local_peak(corrected)
        if peak.z_score > MIN_FIT_Z:
            optimum = optimization.maximize_score(corrected, peak.perturbation, ROTATION)
            score = float(optimization.compute_total_scores(corrected, optimum[None])[0])
            correction = optimization.to_transform(optimum) @ correction
            refined.append(ExtrinsicsHypothesis(correction, cause, peak.z_score, score))
    return max(refined, key=lambda hypothesis: hypothesis.score, default=None)
