"""The launch arguments of both launch files, and their conversion to node parameters and remappings.

Launch files run under the system's Python, which may lack torch and pydantic. This module therefore imports
only the standard library, and reads the node's parameters from the syntax tree of their declaration.
"""

import ast
import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE_NAME = "depth_completion_ros"
SHARE_DIRECTORY = Path(__file__).resolve().parents[1]

TOPIC_ARGUMENTS = {
    "image": "The Image or CompressedImage topic, or a comma-separated list of them.",
    "camera_info": "The CameraInfo topic, or one for each image. Default: in the image topic's namespace.",
    "points": "The PointCloud2 topic, or a comma-separated list of them.",
    "odometry": "An Odometry topic, if TF does not carry the vehicle's motion.",
    "twist": "A stamped twist topic, if TF does not carry the vehicle's motion.",
    "imu": "An Imu topic, for the rotation. Default: imu, the LiDAR's own, or imu/data.",
}
# Each name's default and description.
PROCESS_ARGUMENTS = {
    "params_file": (str(SHARE_DIRECTORY / "config" / "depth_completion.yaml"), "The node's parameter file."),
    "namespace": ("", "The node's namespace."),
    "venv": ("", "The venv that has torch. Default: the active one."),
    "rviz": ("false", "Start RViz."),
    "rviz_camera": ("", "With several cameras, the name of the one that RViz shows."),
    "rviz_frame": ("", "RViz's fixed frame. Default: base_link, or a recording's LiDAR frame."),
}
# `launch` and `launch_ros` read these launch configurations without declaring them.
_BUILTIN_ARGUMENTS = (
    "launch-prefix",
    "launch-prefix-filter",
    "sigterm_timeout",
    "sigkill_timeout",
    "emulate_tty",
    "ros_namespace",
)
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class ParameterDeclaration(NamedTuple):
    annotation: str
    """The source text of the field's type, such as "float" or "tuple[str, ...]"."""
    description: str


def find_package_directory() -> Path:
    """Locate the Python package: in a checkout, under this file's install prefix, or on sys.path."""
    prefix = SHARE_DIRECTORY.parent.parent
    candidates = [SHARE_DIRECTORY / PACKAGE_NAME, *prefix.glob(f"lib/python3*/*-packages/{PACKAGE_NAME}")]
    if (spec := find_spec(PACKAGE_NAME)) and spec.origin:
        candidates.append(Path(spec.origin).parent)
    for directory in candidates:
        if (directory / "ros" / "parameters.py").is_file():
            return directory
    raise RuntimeError(f"cannot find the Python package {PACKAGE_NAME}; source the workspace that has it")


def _read_fields(module_name: str, class_name: str) -> dict[str, ParameterDeclaration]:
    """Return the described `Field`s of a pydantic model and of its base classes in this package."""
    path = find_package_directory().joinpath(*module_name.split(".")[1:]).with_suffix(".py")
    statements = ast.parse(path.read_text(encoding="utf-8")).body
    classes = {node.name: node for node in statements if isinstance(node, ast.ClassDef)}
    if class_name not in classes:  # a name that is assigned or re-exported declares no fields here
        return {}
    defining_modules = dict.fromkeys(classes, module_name)
    for node in statements:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(PACKAGE_NAME):
            defining_modules.update((alias.name, node.module) for alias in node.names)

    fields: dict[str, ParameterDeclaration] = {}
    for base_name in map(ast.unparse, classes[class_name].bases):
        if base_name in defining_modules:
            fields.update(_read_fields(defining_modules[base_name], base_name))
    for node in classes[class_name].body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call):
            keywords = {keyword.arg: keyword.value for keyword in node.value.keywords}
            if "description" in keywords:
                description = ast.literal_eval(keywords["description"])
                fields[ast.unparse(node.target)] = ParameterDeclaration(
                    ast.unparse(node.annotation), description
                )
    return fields


@cache
def read_parameter_declarations() -> dict[str, ParameterDeclaration]:
    """Return every node parameter by name: the fields of `ros.parameters.Parameters`, and use_sim_time."""
    return {
        **_read_fields(f"{PACKAGE_NAME}.ros.parameters", "Parameters"),
        "use_sim_time": ParameterDeclaration("bool", "Take the time from /clock."),
    }


def list_arguments() -> dict[str, tuple[str, str]]:
    """Return each launch argument's default and description. An empty default keeps params_file's value."""
    arguments = {name: ("", description) for name, description in TOPIC_ARGUMENTS.items()}
    arguments.update(PROCESS_ARGUMENTS)
    for name, (annotation, description) in read_parameter_declarations().items():
        if annotation.startswith("Literal["):
            description += f" One of {', '.join(ast.literal_eval(annotation.removeprefix('Literal')))}."
        arguments[name] = ("", description)
    return arguments


def _strip_camera_name(name: str) -> str:
    """Return "output_scale" for "front.output_scale". Any other name is unchanged."""
    return name.partition(".")[2] if name.count(".") == 1 else name


def _split_list(text: str) -> list[str]:
    """Split "a,b", "a b" or "['a', 'b']" into its items."""
    return re.findall(r"""[^\s,\[\]'"]+""", text)


def parse_parameter(name: str, text: str) -> Any:
    """Convert an argument's `text` to the declared type of parameter `name`. Raises ValueError on failure."""
    annotation = read_parameter_declarations()[_strip_camera_name(name)].annotation
    try:
        if annotation == "bool":
            return _BOOLEANS[text.lower()]
        if annotation == "int":
            return int(text)
        if annotation == "float":
            return float(text)
    except (KeyError, ValueError):
        expected = {"bool": "true or false", "int": "an integer", "float": "a number"}[annotation]
        raise ValueError(f"launch argument {name} is {text!r}; expected {expected}") from None
    if annotation == "tuple[str, ...]":
        return _split_list(text) or ""  # ROS has no empty list
    return text  # the node parses a list of numbers from text


def build_node_configuration(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the node's parameter overrides and topic remappings for the launch `arguments`.

    Empty arguments, and the launch configurations of a parent launch file, are ignored.
    """
    topics = {name: _split_list(arguments.get(name, "")) for name in TOPIC_ARGUMENTS}
    parameters: dict[str, Any] = {}
    if len(topics["image"]) > 1:
        parameters["image_topics"] = topics.pop("image")
        if camera_info_topics := topics.pop("camera_info"):
            parameters["camera_info_topics"] = camera_info_topics
    if len(topics["points"]) > 1:
        parameters["points_topics"] = ["points", *topics["points"][1:]]
    for name, text in arguments.items():
        if text and _strip_camera_name(name) in read_parameter_declarations():
            parameters[name] = parse_parameter(name, text)
    return parameters, {name: names[0] for name, names in topics.items() if names}


def check_argument_names(names: Iterable[str], declared_names: Collection[str], strict: bool) -> list[str]:
    """Return a message for each of `names` that is neither declared nor a per-camera parameter.

    Without `strict`, only a name that resembles a declared one is reported: others may be a parent's.
    """
    messages = []
    for name in names:
        base_name = _strip_camera_name(name)
        if name in (*declared_names, *_BUILTIN_ARGUMENTS) or base_name in read_parameter_declarations():
            continue
        if matches := get_close_matches(base_name, declared_names, n=1, cutoff=0.7 if strict else 0.88):
            suggestion = name.removesuffix(base_name) + matches[0]
            messages.append(f"unknown launch argument {name}; did you mean {suggestion}?")
        elif strict:
            messages.append(f"unknown launch argument {name}; --show-args lists the arguments")
    return messages


def validate_arguments(
    context: Any, declared_names: Collection[str], launch_file: str, command_line: Iterable[str]
) -> list[str]:
    """Raise ValueError for an unknown argument if `command_line` names `launch_file`.

    If another file includes it, the `launch.LaunchContext` holds that file's arguments too, so probable
    misspellings are only returned, as warnings.
    """
    if Path(launch_file).name not in (Path(word).name for word in command_line):
        return check_argument_names(context.launch_configurations, declared_names, strict=False)
    names = [argument.partition(":=")[0] for argument in context.argv]
    if messages := check_argument_names(names, declared_names, strict=True):
        raise ValueError("\n".join(messages))
    return []
