"""Start the node on a vehicle. Every node parameter is an argument, as in output_scale:=0.5.

ros2 launch depth_completion_ros depth_completion.launch.py image:=/camera/image_raw points:=/lidar/points
"""

import sys
from pathlib import Path
from typing import List  # noqa: UP035 (Humble's launch does not accept list[str])

from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.conditions import IfCondition
from launch.logging import get_logger
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from launch import LaunchDescription

sys.path.append(str(Path(__file__).parent))
from depth_completion_arguments import (
    SHARE_DIRECTORY,
    build_node_configuration,
    list_arguments,
    validate_arguments,
)

RVIZ_TOPICS = (
    "depth/image",
    "depth/camera_info",
    "dense/image",
    "dense/camera_info",
    "color/image",
    "points",
    "planner_points",
    "preview",
    "overlay",
)


def to_parameter_value(value):
    """Fix the type of `value`, since launch_ros would parse a string such as "123" as YAML."""
    return ParameterValue(value, value_type=List[str] if isinstance(value, list) else type(value))  # noqa: UP006


def create_actions(context):
    for warning in validate_arguments(context, list_arguments(), __file__, sys.argv):
        get_logger("depth_completion").warning(warning)
    arguments = context.launch_configurations
    parameter_file = Path(arguments["params_file"]).expanduser()
    if not parameter_file.is_file():  # launch_ros would continue without it
        raise RuntimeError(f"params_file {parameter_file} does not exist")
    parameters, remappings = build_node_configuration(arguments)
    venv = arguments["venv"]
    node = Node(
        package="depth_completion_ros",
        executable="depth_completion_node",
        name="depth_completion",
        namespace=arguments["namespace"],
        parameters=[parameter_file, {name: to_parameter_value(value) for name, value in parameters.items()}],
        remappings=list(remappings.items()),
        additional_env={"VIRTUAL_ENV": str(Path(venv).expanduser())} if venv else {},
        output="screen",
    )
    output_namespace = f"depth_completion/{arguments['rviz_camera']}".rstrip("/")
    rviz_config = SHARE_DIRECTORY / "config" / "depth_completion.rviz"
    rviz = Node(
        package="rviz2",
        executable="rviz2",
        namespace=arguments["namespace"],
        arguments=["-d", str(rviz_config), "-f", arguments["rviz_frame"] or "base_link"],
        remappings=[
            ("/points", remappings.get("points", "points")),
            *((f"/depth_completion/{name}", f"{output_namespace}/{name}") for name in RVIZ_TOPICS),
        ],
        parameters=[{"use_sim_time": parameters.get("use_sim_time", False)}],
        condition=IfCondition(LaunchConfiguration("rviz")),
    )
    return [rviz, node]  # RViz first: if it is missing, launch aborts and would leave the node running


def generate_launch_description():
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in list_arguments().items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=create_actions)])
