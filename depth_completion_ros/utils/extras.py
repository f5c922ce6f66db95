"""Optional libraries, and the extra that installs each."""

from importlib.util import find_spec

from depth_completion_ros.errors import InputError

_EXTRA_OF_MODULE = {
    "av": "video",
    "h5py": "hdf5",
    "onnx": "export",
    "onnxruntime": "export",
    "onnxscript": "export",
    "py_sod_metrics": "saliency",
    "pypcd4": "pcd",
    "small_gicp": "label",
    "tensorboard": "train",
    "timm": "train",
    "trimesh": "ply",
    "velodyne_decoder": "velodyne",
}


def get_install_command(*modules: str) -> str:
    """Return the pip command that installs the missing `modules`, or "" if none is missing."""
    extras = sorted({_EXTRA_OF_MODULE[module] for module in modules if find_spec(module) is None})
    return f"pip install 'depth_completion_ros[{','.join(extras)}]'" if extras else ""


def require_modules(purpose: str, *modules: str) -> None:
    """Raise InputError, naming `purpose` and the extra to install, if any of `modules` is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        verb = "is" if len(missing) == 1 else "are"
        cause = f"{purpose} needs {', '.join(missing)}, which {verb} not installed"
        raise InputError(cause, get_install_command(*missing))
