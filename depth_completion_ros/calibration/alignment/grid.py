"""Exhaustive scoring of rotations. For each tilt (pitch and roll), all yaws are one sum of panorama rows."""

# mypy: allow-untyped-defs

import math

import numpy as np
from scipy.spatial.transform import Rotation

from depth_completion_ros.calibration.alignment.depth_edges import DepthEdges
from depth_completion_ros.calibration.alignment.image_edges import PANORAMA_STEP_RAD, Panorama
from depth_completion_ros.utils.jit import jit_compile


class RotationGrid:
    """Rotations up to `max_yaw` and `max_tilt`. All arguments are in degrees.

    The yaw step is PANORAMA_STEP_RAD. Most edges are vertical, so pitch and roll tolerate larger steps.
    """

    def __init__(self, max_yaw: float, max_tilt: float, pitch_step: float, roll_step: float) -> None:
        pitches, rolls = (
            step * np.arange(-(n := int(max_tilt / step)), n + 1) for step in (pitch_step, roll_step)
        )
        tilts = np.array([(roll, pitch) for roll in rolls for pitch in pitches])
        self._tilts = Rotation.from_euler("zx", tilts[np.hypot(*tilts.T) <= 1.05 * max_tilt], degrees=True)
        self._matrices = self._tilts.as_matrix().astype(np.float32)
        self._is_near_zero = self._tilts.magnitude() < 1.01 * math.radians(math.hypot(pitch_step, roll_step))
        self._zero_yaw_index = round(math.radians(max_yaw) / PANORAMA_STEP_RAD)

    def score_rotations(self, edges: DepthEdges, panorama: Panorama) -> np.ndarray:
        """Return the (tilts, yaws) float32 scores of `edges` on `panorama`, additive over samples."""
        scores = np.zeros((len(self._matrices), 2 * self._zero_yaw_index), np.float32)
        left = panorama.left + self._zero_yaw_index
        _accumulate_scores(*edges, self._matrices, panorama.strength, left, panorama.top, scores)
        return scores

    def find_peaks(self, scores: np.ndarray, max_count: int, min_z_score: float) -> list[Rotation]:
        """Return up to `max_count` best rotations of `scores` above `min_z_score`, over 0.08 rad apart."""
        z_scores = compute_z_scores(scores, int(scores.max(axis=0).argmax())).ravel()
        peaks: list[Rotation] = []
        candidates = np.flatnonzero(z_scores > min_z_score)
        for rotation in map(self.get_rotation, candidates[np.argsort(-z_scores[candidates])][:40]):
            if len(peaks) < max_count and all((rotation * peak.inv()).magnitude() > 0.08 for peak in peaks):
                peaks.append(rotation)
        return peaks

    def get_nominal_score(self, scores: np.ndarray) -> float:
        """Return the maximum of `scores` within one grid step of the identity."""
        return float(scores[self._is_near_zero, self._zero_yaw_index - 1 : self._zero_yaw_index + 2].max())

    def get_rotation(self, index: int) -> Rotation:
        """Return the rotation at `index` of the flattened scores."""
        tilt, yaw = divmod(int(index), 2 * self._zero_yaw_index)
        yaw_rad = (yaw - self._zero_yaw_index) * PANORAMA_STEP_RAD
        return Rotation.from_rotvec([0, yaw_rad, 0]) * self._tilts[tilt]


def compute_z_scores(scores: np.ndarray, peak_yaw_index: int) -> np.ndarray:
    """Standardize the (tilts, yaws) `scores` against the yaws more than 5 steps from `peak_yaw_index`."""
    background = np.delete(scores, np.s_[max(peak_yaw_index - 5, 0) : peak_yaw_index + 6], axis=1)
    # The lower bound on the deviation keeps z-scores finite in a scene with a flat background.
    return (scores - background.mean()) / (max(background.std(), scores.std() / 2) + 1e-6)


@jit_compile
def _accumulate_scores(points, normals, weights, tilts, strength, left, top, scores):
    edge_count, yaw_count = points.shape[1], scores.shape[1]
    _, height, width = strength.shape
    f32, flat_strength = np.float32, strength.reshape(-1)
    steps_per_rad, full_circle = f32(1 / PANORAMA_STEP_RAD), round(2 * math.pi / PANORAMA_STEP_RAD)
    rows, columns = np.empty(edge_count, np.int32), np.empty(edge_count, np.int32)
    for k in range(len(tilts)):
        tilt, sums = tilts[k], scores[k]
        for i in range(edge_count):
            x = tilt[0, 0] * points[0, i] + tilt[0, 1] * points[1, i] + tilt[0, 2] * points[2, i]
            y = tilt[1, 0] * points[0, i] + tilt[1, 1] * points[1, i] + tilt[1, 2] * points[2, i]
            z = tilt[2, 0] * points[0, i] + tilt[2, 1] * points[1, i] + tilt[2, 2] * points[2, i]
            normal_y = tilt[1, 0] * normals[0, i] + tilt[1, 1] * normals[1, i] + tilt[1, 2] * normals[2, i]
            # A polynomial arctangent, accurate to 0.04 degrees. Unlike math.atan2, it is vectorized.
            t = (abs(x) - abs(z)) / (abs(x) + abs(z) + f32(1e-9))
            angle = f32(math.pi / 4) + t * (f32(0.995354) + t * t * (f32(-0.288679) + t * t * f32(0.079331)))
            angle = angle if z > 0 else f32(math.pi) - angle
            angle = angle if x > 0 else -angle
            columns[i] = np.int32(angle * steps_per_rad - f32(left - 0.5 - 2 * full_circle))
            row = y / np.sqrt(x * x + z * z + f32(1e-9)) * steps_per_rad - f32(top - 0.5)
            plane_offset = height if abs(normal_y) > f32(0.707) else 0
            rows[i] = np.int32(row + plane_offset) if 0 <= row < height else -1
        for i in range(edge_count):
            if rows[i] >= 0:
                for wrap in range(1, 3 if yaw_count > full_circle // 2 else 2):
                    column = columns[i] - (3 - wrap) * full_circle
                    first, last = max(0, -column), min(yaw_count, width - column)
                    start, weight = rows[i] * width + column, weights[i]
                    for j in range(max(last - first, 0)):
                        sums[np.uint32(first + j)] += weight * flat_strength[np.uint32(start + first + j)]
