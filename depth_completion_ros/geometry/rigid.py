"""SE(3): transforms as (4, 4) matrices in m, and twists as (vx, vy, vz, wx, wy, wz) in m/s and rad/s."""

from collections.abc import Sequence

import cv2
import numpy as np


def from_pose(pose: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the (4, 4) transform of `pose`, x y z qx qy qz qw. The quaternion need not be normalized."""
    tx, ty, tz, x, y, z, w = map(float, pose)
    scale = 2 / (x * x + y * y + z * z + w * w)
    return np.array(
        [
            [1 - scale * (y * y + z * z), scale * (x * y - z * w), scale * (x * z + y * w), tx],
            [scale * (x * y + z * w), 1 - scale * (x * x + z * z), scale * (y * z - x * w), ty],
            [scale * (x * z - y * w), scale * (y * z + x * w), 1 - scale * (x * x + y * y), tz],
            [0, 0, 0, 1],
        ]
    )


def invert(transform: np.ndarray) -> np.ndarray:
    """Return the inverse of the rigid (4, 4) `transform`."""
    inverse = np.eye(4)
    inverse[:3, :3] = transform[:3, :3].T
    inverse[:3, 3] = -inverse[:3, :3] @ transform[:3, 3]
    return inverse


def transform_points(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the (4, 4) `transform` to the (N, 3) `points`."""
    return points @ transform[:3, :3].T + transform[:3, 3]


def _build_skew_matrix(vector: np.ndarray) -> np.ndarray:
    x, y, z = vector
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def _compute_left_jacobian(rotation_vector: np.ndarray) -> np.ndarray:
    """Return the (3, 3) left Jacobian of SO(3), which maps a linear velocity to a displacement."""
    angle = max(float(np.linalg.norm(rotation_vector)), 1e-4)
    skew = _build_skew_matrix(rotation_vector)
    first, second = (1 - np.cos(angle)) / angle**2, (angle - np.sin(angle)) / angle**3
    return np.eye(3) + first * skew + second * skew @ skew


def exp(twist: np.ndarray) -> np.ndarray:
    """Return the (4, 4) exponential map of the (6,) `twist`: the pose after 1 s at that velocity."""
    transform = np.eye(4)
    transform[:3, :3] = cv2.Rodrigues(twist[3:])[0]
    transform[:3, 3] = _compute_left_jacobian(twist[3:]) @ twist[:3]
    return transform


def log(transform: np.ndarray) -> np.ndarray:
    """Return the (6,) twist whose exponential map is the (4, 4) `transform`."""
    rotation_vector = cv2.Rodrigues(transform[:3, :3])[0].ravel()
    velocity = np.linalg.solve(_compute_left_jacobian(rotation_vector), transform[:3, 3])
    return np.concatenate([velocity, rotation_vector])


def transform_twist(target_from_source: np.ndarray, twist: np.ndarray) -> np.ndarray:
    """Convert the (6,) `twist` of a source frame to that of a rigidly attached target frame (the adjoint)."""
    rotation, translation = target_from_source[:3, :3], target_from_source[:3, 3]
    angular = rotation @ twist[3:]
    return np.concatenate([rotation @ twist[:3] + _build_skew_matrix(translation) @ angular, angular])


def interpolate_poses(first: Sequence[float], second: Sequence[float], weight: float) -> np.ndarray:
    """Return the (4, 4) pose at `weight` on the geodesic from `first` (0) to `second` (1), each (7,)."""
    start = from_pose(first)
    return start @ exp(weight * log(invert(start) @ from_pose(second)))


def get_rotation_angle(transform: np.ndarray) -> float:
    """Return the rotation angle of the (4, 4) `transform`, in rad."""
    return float(np.arccos(np.clip((np.trace(transform[:3, :3]) - 1) / 2, -1, 1)))
