"""The names of camera models, and the lens distortion that they select."""

import re

from depth_completion_ros.calibration.camera_info import CalibrationError, CameraCalibration
from depth_completion_ros.settings import Settings

_POLYNOMIAL_NAME = re.compile("plumbbob|radtan|radialtangential|brownconrady|rational(polynomial)?")
_FISHEYE_NAME = re.compile("equi(distant)?|(opencv)?fisheye|kannalabrandt4?")
# Models that are an ideal pinhole camera if all their coefficients are zero.
_PINHOLE_NAME = re.compile(
    r"|none|no(distortion)?|ideal|(opencv)?pinhole(camera)?(radtan)?|perspective|(recti)?linear|rectified"
    r"|undistorted|fov|(simple)?radial|(full)?opencv|division|thinprism|(inverse|modified)brownconrady"
    rf"|{_POLYNOMIAL_NAME.pattern}"
)
# Projections that a rectifier may output in place of a pinhole image.
_PANORAMA_NAME = re.compile("equirect|cylind|spherical|panoram|latlon|longlat|cubemap|mercator")
_WIDE_ANGLE_NAME = re.compile(
    rf"{_PANORAMA_NAME.pattern}|fisheye|equidist|equisolid|kannala|omni|^mei$|unified|^e?ucm$|sphere|ocam"
    r"|scaramuzza|ftheta|stereographic|orthographic"
)
_MODEL_FIX = (
    "set distortion_model if the lens is plumb_bob, rational_polynomial or equidistant; otherwise convert "
    "the images to a pinhole camera's, and set image_kind to rectified."
)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_wide_angle_name(name: str) -> bool:
    """Return whether `name` denotes a fisheye or panoramic projection, and not a product, for example."""
    return bool(_WIDE_ANGLE_NAME.search(_normalize_name(name)))


def merge_model_names(names: list[str]) -> str:
    """Return the one model that a file's `names` give, its distortion model first.

    A pinhole projection is compatible with every distortion model. The names of conflicting models are
    joined, which gives an unknown model.
    """
    by_model: dict[str, str] = {}
    for name in filter(None, names):
        model = _normalize_name(name)
        if _FISHEYE_NAME.fullmatch(model):
            by_model.setdefault("equidistant", name)
        elif _POLYNOMIAL_NAME.fullmatch(model):
            by_model.setdefault("plumb_bob", name)
        elif name == names[0] or not _PINHOLE_NAME.fullmatch(model):
            by_model.setdefault(model, name)
    return " + ".join(by_model.values())


def resolve_distortion(calibration: CameraCalibration, settings: Settings) -> tuple[tuple[float, ...], bool]:
    """Return the values of `Lens.distortion` and `Lens.fisheye` for raw images."""
    if calibration.is_distortion_missing:
        fix = "add distortion_coefficients, as zeros if the lens has none, or set image_kind to rectified."
        raise CalibrationError("The calibration file does not give the lens's distortion", fix)
    is_overridden = settings.distortion_model != "auto"
    model = _normalize_name(settings.distortion_model if is_overridden else calibration.distortion_model)
    coefficients = calibration.d
    if _FISHEYE_NAME.fullmatch(model) and (coefficients or is_overridden) and not any(coefficients[4:]):
        return (*coefficients, 0.0, 0.0, 0.0, 0.0)[:4], True
    if _PINHOLE_NAME.fullmatch(model) and not any(coefficients):
        return (), False
    # Four coefficients without a model name are ambiguous.
    is_polynomial = _POLYNOMIAL_NAME.fullmatch(model) if model else len(coefficients) > 4
    if is_polynomial and not any(coefficients[14:]):
        return (*coefficients, *(0.0,) * 14)[:14], False
    raise _build_model_error(calibration, settings)


def validate_rectified_model(calibration: CameraCalibration, settings: Settings) -> None:
    """Raise InputError if rectified images with `calibration` may not be those of a pinhole camera."""
    model = _normalize_name(calibration.distortion_model)
    is_known = _PINHOLE_NAME.fullmatch(model) or _FISHEYE_NAME.fullmatch(model)
    if is_known or settings.distortion_model != "auto":
        return
    # With coefficients and P, the model describes the raw images, and P the rectified ones.
    is_pinhole = settings.image_kind == "rectified" or (any(calibration.d) and any(calibration.p))
    if not is_pinhole or _PANORAMA_NAME.search(model):
        raise _build_model_error(calibration, settings)


def _build_model_error(calibration: CameraCalibration, settings: Settings) -> CalibrationError:
    name = calibration.distortion_model if settings.distortion_model == "auto" else settings.distortion_model
    cause = f"The distortion model {name[:60]!r} with {len(calibration.d)} coefficients is not known"
    return CalibrationError(cause, _MODEL_FIX)
