"""The camera matrix of the formats that store fx, fy, cx and cy, and the error for other projections."""

from depth_completion_ros.calibration.table import CalibrationTable
from depth_completion_ros.errors import InputError

_UNIFIED_MODEL_NAMES = ("mei", "omni", "omnidir")


def build_camera_matrix(fx: float, fy: float, cx: float, cy: float) -> tuple[float, ...]:
    """Return the 9 row-major values of K, from intrinsics in pixels."""
    return fx, 0.0, cx, 0.0, fy, cy, 0.0, 0.0, 1.0


def make_model_error(table: CalibrationTable, key: str, model: str, supported_models: str) -> InputError:
    """Return the error for the unsupported `model` at `key`, which recommends `supported_models`."""
    if not model:
        return table.make_error(f"there is no {key}", f"set it to the lens's model: {supported_models}.")
    description = ", the unified (MEI) fisheye model" if model.lower() in _UNIFIED_MODEL_NAMES else ""
    fix = f"calibrate with {supported_models}, or rectify the images and give their pinhole calibration."
    return table.make_error(f"{key} is {model[:60]!r}{description}, which is not supported", fix)
