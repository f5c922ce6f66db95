"""Local maximization of the edge alignment score, and the statistical significance of its results.

Perturbations are (7,) vectors, as defined in `sample`.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
from scipy.spatial.transform import Rotation

from depth_completion_ros.calibration.alignment.sample import ROTATION, TRANSLATION, EdgeSample

STEP_SIZES = np.array([*np.radians([0.15, 0.15, 0.35]), 0.04, 0.04, 0.08, 0.01])
"""For each component of a perturbation, the step that moves edges by about the width of the score's peak."""


def to_transform(perturbation: np.ndarray) -> np.ndarray:
    """Return the (4, 4) transform of the (7,) `perturbation`, without its time offset."""
    return np.vstack([_to_matrices(perturbation[None])[0], [0, 0, 0, 1]])


def _to_matrices(perturbations: np.ndarray) -> np.ndarray:
    """Return the (K, 3, 4) transforms of the (K, 7) `perturbations`, without their time offsets."""
    rotations = Rotation.from_rotvec(perturbations[:, ROTATION]).as_matrix()
    return np.concatenate([rotations, perturbations[:, TRANSLATION, None]], axis=2)


def compute_total_scores(samples: Sequence[EdgeSample], perturbations: np.ndarray) -> np.ndarray:
    """Return the (K,) scores of the (K, 7) `perturbations`, summed over `samples`."""
    matrices, offsets_s = _to_matrices(perturbations), perturbations[:, 6]
    return np.sum([sample.score_edges(matrices, offsets_s).sum(axis=1) for sample in samples], axis=0)


def compute_patch_scores(samples: Sequence[EdgeSample], perturbations: np.ndarray) -> np.ndarray:
    """Return the (K, patches) scores of the (K, 7) `perturbations`, summed over `samples`.

    Patches are the independent observations. Points on one edge have correlated errors, as do the frames of
    a stationary vehicle.
    """
    matrices, offsets_s = _to_matrices(perturbations), perturbations[:, 6]
    patch_scores = [sample.sum_by_patch(sample.score_edges(matrices, offsets_s)) for sample in samples]
    return np.sum(patch_scores, axis=0)


def _fit_quadratic(
    objective: Callable[..., np.ndarray],
    samples: Sequence[EdgeSample],
    center: np.ndarray,
    indices: list[int],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient (n, ...) and Hessian (n, n, ...) of `objective` at `center`, per STEP_SIZES.

    The stencil has one step in both directions along each of the n `indices` and each pair of them.
    """
    count = len(indices)
    axes = np.eye(count)
    diagonals = [a + sign * b for a, b in combinations(axes, 2) for sign in (1, -1)]
    stencil = np.vstack([np.zeros(count), axes, -axes, *diagonals, *np.negative(diagonals)])
    perturbations = np.tile(center, (len(stencil), 1))
    perturbations[:, indices] += stencil * STEP_SIZES[indices]
    scores = objective(samples, perturbations)
    products = (stencil[:, :, None] * stencil[:, None] / 2).reshape(len(stencil), -1)
    coefficients = np.linalg.pinv(np.column_stack([np.ones(len(stencil)), stencil, products])) @ scores
    return coefficients[1 : 1 + count], coefficients[1 + count :].reshape(count, count, *scores.shape[1:])


def maximize_score(
    samples: Sequence[EdgeSample], initial: np.ndarray, free_indices: list[int], max_iterations: int = 6
) -> np.ndarray:
    """Return the (7,) local score maximum over `free_indices`, by damped Newton steps from `initial`."""
    perturbation = initial.copy()
    for _ in range(max_iterations):
        gradient, hessian = _fit_quadratic(compute_total_scores, samples, perturbation, free_indices)
        # The lower bound on the eigenvalues gives a bounded ascent step where the score is flat or convex.
        eigenvalues, eigenvectors = np.linalg.eigh(-hessian)
        gradient = eigenvectors.T @ gradient
        min_eigenvalues = np.abs(gradient) / 1.5 + 1e-3 * np.abs(eigenvalues).max() + 1e-9
        step = eigenvectors @ (gradient / np.maximum(eigenvalues, min_eigenvalues))
        perturbation[free_indices] += step * STEP_SIZES[free_indices]
        if np.abs(step).max() < 0.2:
            break
    return perturbation


def select_best(samples: Sequence[EdgeSample], perturbations: np.ndarray) -> np.ndarray:
    """Return the row of the (K, 7) `perturbations` with the highest score."""
    return perturbations[compute_total_scores(samples, perturbations).argmax()]


def sample_ridge(
    samples: Sequence[EdgeSample], start: np.ndarray, index: int, steps: np.ndarray
) -> np.ndarray:
    """Return (K, 7) perturbations: `start` plus each of the (K,) `steps` at `index`, rotated to compensate.

    `index` is of a translation or the time offset. Those move edges much as a rotation does, so the score has
    a long ridge that a search along one axis misses.
    """
    jacobian = np.vstack([sample.compute_jacobian() for sample in samples])
    direction = np.eye(7)[index]
    direction[ROTATION] = -np.linalg.lstsq(jacobian[:, ROTATION], jacobian[:, index], rcond=0.02)[0]
    return start + np.outer(steps, direction)


def compute_standard_errors(
    samples: Sequence[EdgeSample], optimum: np.ndarray, indices: list[int]
) -> np.ndarray:
    """Return the standard error of each of `indices` at the (7,) `optimum`, from per-patch gradients."""
    gradients, hessians = _fit_quadratic(compute_patch_scores, samples, optimum, indices)
    eigenvalues, eigenvectors = np.linalg.eigh(-hessians.sum(axis=2))
    if eigenvalues.max() <= 0:
        return np.full(len(indices), np.inf)
    inverse_hessian = eigenvectors / np.maximum(eigenvalues, 1e-4 * eigenvalues.max()) @ eigenvectors.T
    return np.linalg.norm(inverse_hessian @ gradients, axis=1) * STEP_SIZES[indices]


def compute_gain(patch_scores: np.ndarray, baseline: np.ndarray | float = 0.0) -> float:
    """Return the sum of `patch_scores` minus that of `baseline`, in standard errors. Random edges score 0."""
    differences = patch_scores - baseline
    return float(differences.sum() / (np.linalg.norm(differences) + 1e-9))
