"""A training stream that mixes generated scenes with real frames."""

from depth_completion_ros.training.mixture.config import MixtureConfig
from depth_completion_ros.training.mixture.stream import MixtureStream

__all__ = ["MixtureConfig", "MixtureStream"]
