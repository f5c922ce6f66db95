"""Dense depth from a camera and a LiDAR."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from depth_completion_ros.completer import DepthCompleter
    from depth_completion_ros.models.presets import build_model

__version__ = "0.2.0"
__all__ = ["DepthCompleter", "build_model"]

# Resolved on first use, so that `--help` and the launch files do not wait for torch.
_MODULE_OF_NAME = {"DepthCompleter": "completer", "build_model": "models.presets"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF_NAME[name]}"), name)
