"""The names and the settings of a rig's cameras."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from depth_completion_ros.errors import InputError
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.limits import MAX_CAMERAS

CameraOverrides = Mapping[str, Mapping[str, Any]]
"""By camera name, the settings that differ from the shared ones."""

RIG_SETTINGS = ("join_sweeps", "gather_scans", "cloud_unit", "deskewed_to", "local_map")
PER_CAMERA_SETTINGS = tuple(name for name in Settings.model_fields if name not in RIG_SETTINGS)
_UNSHAREABLE_SETTINGS = ("extrinsics", "camera_frame", "camera_info_file")


def derive_camera_names(image_topics: Sequence[str]) -> list[str]:
    """Return the distinguishing part of each of `image_topics`, or [""] for a single topic.

    For example, /cam/front/image_raw and /cam/rear/image_raw give front and rear.
    """
    if not 1 <= len(image_topics) <= MAX_CAMERAS:
        raise InputError(f"{len(image_topics)} image topics are given", f"give 1 to {MAX_CAMERAS}.")
    if len(image_topics) == 1:
        return [""]
    paths = [tuple(re.findall(r"[^/~]+", topic.removesuffix("/compressed"))) for topic in image_topics]
    if len({path[:-1] for path in paths} - {()}) == len(paths):  # each camera has its own namespace
        paths = [path[:-1] for path in paths]
    for index, remainder in ((0, slice(1, None)), (-1, slice(-1))):  # strip the common prefix and suffix
        while min(map(len, paths)) > 1 and len({path[index] for path in paths}) == 1:
            paths = [path[remainder] for path in paths]
    names = [re.sub(r"\W", "_", "_".join(path)) for path in paths]
    if len(set(names) - {""}) < len(names):
        cause = f"the image topics give no distinct camera names ({', '.join(image_topics)})"
        raise InputError(cause, "give each camera once.")
    return names


def resolve_camera_settings(
    names: Sequence[str], shared: Settings, overrides: CameraOverrides
) -> dict[str, Settings]:
    """Return `shared` with each camera's `overrides`, by name. Raises InputError if any is invalid."""
    if unknown_names := sorted(overrides.keys() - set(names)):
        fix = f"choose from {', '.join(names)}." if len(names) > 1 else "omit the name for a single camera."
        raise InputError(f"there is no camera {unknown_names[0]}", fix)
    if len(names) > 1 and (key := next((key for key in _UNSHAREABLE_SETTINGS if getattr(shared, key)), None)):
        raise InputError(f"one {key} cannot suit several cameras", f"set it for each, as {names[0]}.{key}.")
    settings = {}
    for name in names:
        values = overrides.get(name, {})
        try:
            if rig_keys := sorted(values.keys() & RIG_SETTINGS):
                raise InputError(f"{rig_keys[0]} applies to all cameras", "set it without a camera's name.")
            settings[name] = Settings(**{**shared.model_dump(), **values})
        except InputError as error:
            raise InputError(prefix_camera_name(name, error.cause), error.fix) from None
    return settings


def prefix_camera_name(camera_name: str, text: str) -> str:
    """Return `text`, prefixed with `camera_name` unless that is empty."""
    return f"{camera_name}: {text}" if camera_name else text
