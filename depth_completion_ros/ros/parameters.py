"""The node's parameters: their model, their validation and their declaration to rclpy.

The launch files parse the syntax tree of `Parameters` and its bases, so each description must be a literal.
"""

from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator
from rcl_interfaces.msg import FloatingPointRange, ParameterDescriptor
from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.validate_topic_name import validate_topic_name

from depth_completion_ros.errors import InputError
from depth_completion_ros.inference.postprocessing import thresholds
from depth_completion_ros.pipeline.camera_settings import (
    PER_CAMERA_SETTINGS,
    derive_camera_names,
    resolve_camera_settings,
)
from depth_completion_ros.pipeline.outputs.topics import OutputSettings
from depth_completion_ros.ros.synchronizer import import_message_filters
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.limits import MAX_CAMERAS, MAX_LIDARS, MIN_WORKING_SCALE
from depth_completion_ros.utils.validation import get_choices, get_range

FIXED_AT_START = ("autostart", "image_topics", "camera_info_topics", "points_topics")
FIXED_WHILE_CONFIGURED = ("model", "device")
COMPLETER_ATTRIBUTES = ("min_confidence", "support_radius", "working_scale")


class Parameters(Settings, OutputSettings):
    model: str = Field(
        default="default", description="A shipped model's name, classical, or a checkpoint's path."
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    autostart: bool = Field(default=True, description="Configure and activate without a lifecycle manager.")
    min_confidence: float = Field(
        default=thresholds.MIN_CONFIDENCE, ge=0, le=1, description="Pixels with a lower confidence are NaN."
    )
    support_radius: float = Field(
        default=thresholds.SUPPORT_RADIUS,
        ge=thresholds.SUPPORT_RADIUS_RANGE[0],
        le=thresholds.SUPPORT_RADIUS_RANGE[1],
        description="The widest gap in the scan that is filled, as an approximate count of missing returns.",
    )
    working_scale: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="The network's resolution as a fraction of the output's: at least 0.05, or 0 to choose "
        "it from the spacing of the returns.",
    )
    image_topics: tuple[str, ...] = Field(default=("image",), description="One image topic for each camera.")
    camera_info_topics: tuple[str, ...] = Field(
        default=(),
        description="One for each camera, in the same order. Empty means each image topic's sibling.",
    )
    points_topics: tuple[str, ...] = Field(default=("points",), description="One cloud topic for each LiDAR.")
    sync: Literal["nearest", "approximate", "exact"] = Field(
        default="nearest",
        description="How clouds and images are paired. approximate and exact use message_filters.",
    )
    qos: Literal["auto", "reliable", "best_effort"] = Field(
        default="auto",
        description="Reliability of the image and cloud subscriptions. auto: reliable where it is offered.",
    )
    overrides: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The per-camera parameters CAMERA.SETTING, by camera name and setting."""

    @property
    def settings(self) -> Settings:
        """The subset that configures the pipeline."""
        return Settings(**self.model_dump(include=set(Settings.model_fields)))

    @property
    def camera_settings(self) -> dict[str, Settings]:
        return resolve_camera_settings(derive_camera_names(self.image_topics), self.settings, self.overrides)

    def apply_changes(self, changes: Iterable[Parameter]) -> "Parameters":
        """Return a validated copy with `changes`, ignoring other names such as rclpy's own parameters.

        None, which is also how ROS passes an empty list, restores the default.
        """
        values = self.model_dump()
        for change in changes:
            camera, _, name = change.name.rpartition(".")
            if "." in camera or name not in (Settings.model_fields if camera else FIELDS):
                continue
            target = values["overrides"].setdefault(camera, {}) if camera else values
            target[name] = change.value
            if change.value is None:
                del target[name]
        return Parameters(**values)

    @field_validator("image_topics", "camera_info_topics", "points_topics", mode="before")
    @classmethod
    def _check_topics(cls, value: Any, field: ValidationInfo) -> tuple[str, ...]:
        min_count = 0 if field.field_name == "camera_info_topics" else 1
        max_count = MAX_LIDARS if field.field_name == "points_topics" else MAX_CAMERAS
        with suppress(TypeError, InvalidTopicNameException):
            topics = tuple(value.split() if isinstance(value, str) else value)
            has_valid_count = min_count <= len(set(topics)) == len(topics) <= max_count
            if has_valid_count and all(map(validate_topic_name, topics)):
                return topics
        fix = f"give 1 to {max_count} different, valid topic names."
        raise InputError(f"{field.field_name} is {value!r}", fix)

    @field_validator("working_scale")
    @classmethod
    def _check_working_scale(cls, value: float) -> float:
        if 0 < value < MIN_WORKING_SCALE:
            raise InputError(
                f"working_scale is {value!r}", f"give 0, or a number from {MIN_WORKING_SCALE} to 1."
            )
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> "Parameters":
        if len(self.camera_info_topics) not in (0, len(self.image_topics)):
            cause = "camera_info_topics and image_topics differ in length"
            raise InputError(cause, "give one for each image.")
        frame_rates = {settings.frame_rate for settings in self.camera_settings.values()}
        if self.sync != "nearest":
            if "camera" in frame_rates:
                raise InputError(f"frame_rate is camera, and sync is {self.sync}", "set sync to nearest.")
            import_message_filters(self.sync)
        return self


FIELDS = {name: field for name, field in Parameters.model_fields.items() if name != "overrides"}


def declare_parameters(node: Node) -> Parameters:
    """Declare every parameter on `node`, warn of unknown overrides, and return the initial values."""
    values = Parameters().apply_changes(node._parameter_overrides.values())
    for name in FIELDS:
        _declare_parameter(node, name, getattr(values, name))
    for camera in filter(None, values.camera_settings):
        for name in PER_CAMERA_SETTINGS:  # an unset one inherits the shared setting
            _declare_parameter(node, f"{camera}.{name}", values.overrides.get(camera, {}).get(name))
    for name in node._parameter_overrides:  # ROS would silently ignore an undeclared one
        if not (node.has_parameter(name) or name.startswith("qos_overrides.")):
            matches = get_close_matches(name, node._parameters, n=1)
            hint = f"; did you mean {matches[0]}?" if matches else ""
            node.get_logger().warning(f"there is no parameter {name}{hint}")
    return values


def _declare_parameter(node: Node, name: str, value: Any) -> None:
    field = FIELDS[name.rpartition(".")[2]]
    descriptor = ParameterDescriptor(
        description=field.description,
        additional_constraints=", ".join(get_choices(field)),
        read_only=name in FIXED_AT_START,
        dynamic_typing=True,  # accepts 3 for 3.0; `Parameters` validates the type
    )
    if field.annotation is float and (limits := get_range(field)):
        minimum, maximum = map(float, limits)
        descriptor.floating_point_range = [FloatingPointRange(from_value=minimum, to_value=maximum)]
    if isinstance(value, tuple):
        value = list(value) or ""  # rclpy cannot infer the type of an empty list
    node.declare_parameter(name, value, descriptor, ignore_override=True)
