"""Options that several subcommands share."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.yaml_files import parse_yaml
from depth_completion_ros.pipeline.camera_settings import CameraOverrides
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.validation import get_choices

_Command = Callable[..., None]


class StorageName(str, Enum):
    """The storage formats of a ROS 2 bag."""

    sqlite3 = "sqlite3"
    mcap = "mcap"


Storage = Annotated[StorageName, typer.Option(help="The bag's format. Humble needs a plugin to play MCAP.")]
Source = Annotated[
    Path,
    typer.Argument(help="A ROS 1 or 2 bag, an MCAP file, a KITTI drive, or an image and scan directory."),
]
Model = Annotated[str, typer.Option(help="A shipped model's name, `classical`, or a checkpoint's path.")]
Device = Annotated[str, typer.Option(help="`auto`, `cpu`, `cuda` or `cuda:N`.")]
MinConfidence = Annotated[float, typer.Option(help="Mask pixels of lower confidence (0 to 1).")]
SupportRadius = Annotated[float, typer.Option(help="The widest gap to fill, in missing returns (approx.).")]
WorkingScale = Annotated[float, typer.Option(help="Inference resolution relative to the output; 0 is auto.")]
Dense = Annotated[bool, typer.Option("--dense", help="Disable masking: write depth for every pixel.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace this command's earlier output.")]
Start = Annotated[float, typer.Option(min=0, help="Start time, in seconds from the recording's start.")]
End = Annotated[float | None, typer.Option(min=0, help="End time, in seconds from the recording's start.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]

# The flag and help text of each topic field of SourceOptions.
_TOPIC_OPTIONS = {
    "images": ("--image", "An Image or CompressedImage topic. Repeat it for several cameras."),
    "camera_infos": ("--camera-info", "A CameraInfo topic. Repeat it in the order of --image."),
    "points": ("--points", "A PointCloud2 topic. Repeat it for several LiDARs."),
    "odometry": ("--odometry", "An Odometry topic, for the vehicle's motion."),
    "twist": ("--twist", "A stamped twist topic, for the vehicle's motion."),
    "imu": ("--imu", "An Imu topic, for the vehicle's rotation."),
}
_REPEATABLE_OPTIONS = ("images", "camera_infos", "points")


@dataclass(frozen=True)
class SourceOptions:
    """A source's topics, pipeline settings and time range. Omitted topics are detected."""

    settings: Settings = field(default_factory=Settings)
    overrides: CameraOverrides = field(default_factory=dict)
    images: tuple[str, ...] = ()
    camera_infos: tuple[str, ...] = ()
    points: tuple[str, ...] = ()
    odometry: str | None = None
    twist: str | None = None
    imu: str | None = None
    start_s: float = 0.0
    end_s: float | None = None
    """Only clouds recorded from `start_s` to `end_s`, in seconds from the recording's start, are used."""

    def apply_defaults(self, base: "SourceOptions") -> "SourceOptions":
        """Return a copy in which every option that was not given has its value in `base`."""
        settings = base.settings.model_copy(update=self.settings.model_dump(exclude_unset=True))
        if self.images and self.images != base.images:  # the other cameras' calibrations do not apply
            base = replace(base, camera_infos=(), overrides={})
        overrides = {
            camera: {**base.overrides.get(camera, {}), **self.overrides.get(camera, {})}
            for camera in {*base.overrides, *self.overrides}
        }
        given_values = {name: value for name, value in vars(self).items() if value}
        return replace(base, **{**given_values, "settings": settings, "overrides": overrides})


def add_setting_options(command: _Command, names: Iterable[str]) -> _Command:
    """Replace the parameter `settings` of `command` by an option for each `Settings` field in `names`.

    Only the options on the command line are in `settings.model_fields_set`.
    """
    parameters = {}
    for name in names:
        setting = Settings.model_fields[name]
        default = "" if name == "extrinsics" else setting.default
        choices = get_choices(setting)
        text = f"{setting.description} One of {', '.join(choices)}." if choices else setting.description
        flags = ["--camera-info-file", "--calibration"] if name == "camera_info_file" else []
        option = typer.Option(*flags, help=text, show_default=default != "")
        parameters[name] = Annotated[type(default), option], default

    def build_settings(context: Any, values: dict[str, Any]) -> Settings:
        given_names = [name for name in values if context.get_parameter_source(name).name != "DEFAULT"]
        return Settings(**{name: values[name] for name in given_names})

    return _expand_parameter(command, "settings", parameters, build_settings)


def add_source_options(command: _Command) -> _Command:
    """Replace the SourceOptions parameter `inputs` of `command` by an option for each topic and setting."""
    parameters: dict[str, tuple[Any, Any]] = {"settings": (Settings, None)}
    for name, (flag, text) in _TOPIC_OPTIONS.items():
        value_type = list[str] | None if name in _REPEATABLE_OPTIONS else str | None
        parameters[name] = Annotated[value_type, typer.Option(flag, help=text, metavar="TOPIC")], None
    text = "A setting for one camera, such as rear.clock_offset=0.02. Repeatable."
    option = typer.Option("--set", help=text, metavar="CAMERA.NAME=VALUE")
    parameters["overrides"] = Annotated[list[str] | None, option], None

    def build_source_options(_context: Any, values: dict[str, Any]) -> SourceOptions:
        values |= {name: tuple(values[name] or ()) for name in _REPEATABLE_OPTIONS}
        return SourceOptions(overrides=_parse_overrides(values.pop("overrides") or ()), **values)

    command = _expand_parameter(command, "inputs", parameters, build_source_options)
    return add_setting_options(command, Settings.model_fields)


def _expand_parameter(
    command: _Command, name: str, parameters: dict[str, tuple[Any, Any]], build_value: Callable[..., Any]
) -> _Command:
    """Wrap `command` so that Typer sees `parameters`, each (annotation, default), in place of `name`.

    The argument `name` is `build_value(context, values of parameters)`.
    """
    original_parameters = inspect.signature(command).parameters

    @wraps(command)
    def call_command(context: typer.Context, **values: Any) -> None:
        values[name] = build_value(context, {key: values.pop(key) for key in parameters})
        command(**values, **({"context": context} if "context" in original_parameters else {}))

    signature = [parameter for key, parameter in original_parameters.items() if key not in (name, "context")]
    signature += [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        for key, (annotation, default) in {**parameters, "context": (typer.Context, None)}.items()
    ]
    call_command.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in signature}
    return call_command


def _parse_overrides(assignments: Iterable[str]) -> CameraOverrides:
    overrides: dict[str, dict[str, Any]] = {}
    for text in assignments:
        if not (match := re.fullmatch(r"(\w+)\.([\w-]+)=(.*)", text, re.DOTALL)):
            raise InputError(f"--set is {text!r}", "give CAMERA.NAME=VALUE, such as rear.clock_offset=0.02.")
        name = match[2].replace("-", "_")
        setting = Settings.model_fields.get(name)
        is_text = setting is None or isinstance(setting.default, str | tuple)
        overrides.setdefault(match[1], {})[name] = match[3] if is_text else parse_yaml(match[3], "--set")
    return overrides
