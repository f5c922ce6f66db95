"""Replay a KITTI bag or raw drive into the node. Any other bag with one camera works too.

ros2 launch depth_completion_ros kitti.launch.py bag:=2011_09_26_drive_0001_sync rviz:=true

It also takes every argument of depth_completion.launch.py.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from ament_index_python.packages import get_package_prefix
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    IncludeLaunchDescription,
    OpaqueFunction,
    RegisterEventHandler,
    Shutdown,
    TimerAction,
)
from launch.conditions import IfCondition
from launch.event_handlers import OnProcessExit
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import SetRemap

from launch import LaunchDescription

sys.path.append(str(Path(__file__).parent))
from depth_completion_arguments import PACKAGE_NAME, list_arguments, parse_parameter, validate_arguments

VEHICLE_LAUNCH_FILE = Path(__file__).with_name("depth_completion.launch.py")
ARGUMENTS = {
    "bag": (None, "A ROS 1 bag, a ROS 2 bag or a KITTI raw drive."),
    "loop": ("true", "Restart at the end of the recording."),
    "rate": ("1.0", "Replay speed, as a multiple of the recorded speed."),
    **list_arguments(),
}


def shut_down_on_failure(event, context):
    if event.returncode and not context.is_shutdown:
        return [Shutdown(reason=f"{event.process_name} failed")]
    return []


def create_actions(context):
    validate_arguments(context, ARGUMENTS, __file__, sys.argv)  # the included file logs the warnings
    arguments = context.launch_configurations
    executable = Path(get_package_prefix(PACKAGE_NAME), "lib", PACKAGE_NAME, "depth-completion")
    play_command = [str(executable), "play", os.path.abspath(os.path.expanduser(arguments["bag"]))]
    environment = {"VIRTUAL_ENV": os.path.expanduser(arguments["venv"])} if arguments["venv"] else {}

    # Each converter names its topics and frames differently, so read them from the recording.
    query = subprocess.run(
        [*play_command, "--inputs"], env={**os.environ, **environment}, capture_output=True, text=True
    )
    if query.returncode:
        raise RuntimeError(query.stderr.strip())
    inputs = json.loads(query.stdout)
    defaults = {name: topic for name, topic in inputs["remappings"].items() if not name.startswith("/")}
    tf_remappings = [SetRemap(*item) for item in inputs["remappings"].items() if item[0] not in defaults]
    defaults.update(points=",".join(inputs["points"]), rviz_frame=inputs["lidar_frame"], use_sim_time="false")
    if arguments["image"] or arguments["image_topics"]:  # the recording's CameraInfo may be another camera's
        defaults.pop("camera_info", None)
    node_arguments = {name: arguments[name] or default for name, default in defaults.items()}
    node = IncludeLaunchDescription(
        PythonLaunchDescriptionSource(str(VEHICLE_LAUNCH_FILE)), launch_arguments=node_arguments.items()
    )

    play_command += ["--wait", "--rate", arguments["rate"]]
    if IfCondition(LaunchConfiguration("loop")).evaluate(context):
        play_command.append("--loop")
    if parse_parameter("use_sim_time", node_arguments["use_sim_time"]):
        play_command.append("--clock")
    player = ExecuteProcess(
        cmd=play_command,
        name="play",
        additional_env=environment,
        output="screen",
        on_exit=[TimerAction(period=3.0, actions=[Shutdown(reason="the recording has ended")])],
    )
    # If the node cannot start, the player would wait for its subscriptions forever.
    exit_handler = RegisterEventHandler(OnProcessExit(on_exit=shut_down_on_failure))
    return [exit_handler, *tf_remappings, node, player]


def generate_launch_description():
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=create_actions)])
