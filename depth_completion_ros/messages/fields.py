"""Accessors for common message fields. They accept both rclpy and rosbags message objects."""

import math
from typing import Any

import numpy as np

POINT_FIELD_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"), 1))
"""NumPy type codes by PointField datatype."""


def get_stamp_ns(message: Any) -> int:
    stamp = message.header.stamp
    return int(stamp.sec) * 1_000_000_000 + int(stamp.nanosec)


def get_frame_id(message: Any) -> str:
    """Return `header.frame_id` without ROS 1's leading slash."""
    return message.header.frame_id.lstrip("/")


def get_bytes(message: Any) -> np.ndarray:
    """Return `message.data` as a uint8 array, without a copy."""
    return np.frombuffer(message.data, np.uint8)


def get_pose_values(position: Any, orientation: Any) -> tuple[float, ...] | None:
    """Return (x, y, z, qx, qy, qz, qw), or None for a non-finite position or a non-unit quaternion."""
    pose = (position.x, position.y, position.z, orientation.x, orientation.y, orientation.z, orientation.w)
    return pose if math.hypot(*pose[:3]) < 1e9 and 0.5 < math.hypot(*pose[3:]) < 2 else None


def get_transform_values(stamped: Any) -> tuple[float, ...]:
    """Return (x, y, z, qx, qy, qz, qw) of a TransformStamped, without validation."""
    t, q = stamped.transform.translation, stamped.transform.rotation
    return t.x, t.y, t.z, q.x, q.y, q.z, q.w


def get_twist_values(twist: Any) -> tuple[float, ...]:
    """Return (vx, vy, vz, wx, wy, wz) of a Twist or TwistWithCovariance, in m/s and rad/s."""
    twist = getattr(twist, "twist", twist)
    return (twist.linear.x, twist.linear.y, twist.linear.z, twist.angular.x, twist.angular.y, twist.angular.z)
