"""Conversion of the package's ROS-independent messages to rclpy messages."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np


@cache
def get_message_class(type_name: str) -> Any:
    """Import and return the rclpy class for a `type_name` such as 'sensor_msgs/msg/Image'."""
    module_path, _, class_name = type_name.rpartition("/")
    return getattr(import_module(module_path.replace("/", ".")), class_name)


def convert_to_ros(value: Any) -> Any:
    """Convert a message from `messages.builders`, or a list of them, to rclpy's classes recursively."""
    if isinstance(value, list):
        return [convert_to_ros(item) for item in value]
    if not hasattr(value, "__msgtype__"):
        return value.tolist() if isinstance(value, np.ndarray) else value
    message_class = get_message_class(value.__msgtype__)
    fields = message_class.get_fields_and_field_types()
    message = message_class(
        **{name: convert_to_ros(getattr(value, name)) for name in fields if name != "data"}
    )
    if "data" in fields:  # on Humble, assigning `data` validates each byte in Python: over 100 ms per image
        message.data.frombytes(value.data.data)
    return message
