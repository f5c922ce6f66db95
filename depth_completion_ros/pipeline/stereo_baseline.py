"""Detection of a stereo baseline that is both in the projection matrix P and in TF.

By ROS convention, both cameras of a pair use the first camera's frame, and P translates the second. But many
drivers also give the second camera its own frame. Gazebo gives every additional camera on a link a baseline
equal to its lateral distance from the first, regardless of its side and orientation.
"""

import re

import numpy as np

from depth_completion_ros.geometry.transforms import TransformBuffer

_CAMERA_FRAME_PATTERN = re.compile("cam|optical|rgb|eye", re.IGNORECASE)


def is_baseline_in_tf(transforms: TransformBuffer, frame: str, topic: str, baseline_m: np.ndarray) -> bool:
    """Whether `frame` is already at the center of the camera on `topic`.

    `baseline_m` is (3,): the position of the pair's first camera relative to this one, according to P.
    """
    distance_m = float(np.linalg.norm(baseline_m))
    if not distance_m:
        return False
    connected = (other for other in transforms.get_frames() if transforms.is_rigidly_connected(frame, other))
    poses = {other: transforms.lookup_transform(frame, other) for other in connected}
    parallel = {other: pose[:3, 3] for other, pose in poses.items() if np.trace(pose) > 3.99}

    def find_parallel_frames(position_m: np.ndarray) -> list[str]:
        return [name for name in parallel if np.linalg.norm(parallel[name] - position_m) < 0.1 * distance_m]

    if find_parallel_frames(baseline_m):
        return True
    if candidates := find_parallel_frames(-baseline_m):  # ambiguous, so the topic's name decides
        similarity = _count_shared_words(topic, frame)
        return all(similarity > _count_shared_words(topic, other) for other in candidates)
    if _get_side(frame) == _get_side(topic) == "right":
        return True
    y_axes = [poses[parent][:3, 1] for parent in transforms.get_path_to_root(frame)[1:] if parent in poses]
    positions_m = [pose[:3, 3] for other, pose in poses.items() if _CAMERA_FRAME_PATTERN.search(other)]
    return any(abs(abs(axis @ position) - distance_m) < 1e-3 for axis in y_axes for position in positions_m)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def _count_shared_words(topic: str, frame: str) -> int:
    return len(set(_split_words(topic)) & set(_split_words(frame)))


def _get_side(name: str) -> str | None:
    return next((word for word in reversed(_split_words(name)) if word in ("left", "right")), None)
