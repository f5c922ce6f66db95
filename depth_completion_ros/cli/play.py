"""`depth-completion play`."""

import json
import math
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from depth_completion_ros.cli.live.node_process import get_remappings
from depth_completion_ros.errors import InputError
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.topics import find_topics
from depth_completion_ros.ros.session import open_ros_session, require_ros
from depth_completion_ros.utils.progress import JobMonitor


def command(
    source: Annotated[Path, typer.Argument(help="A ROS 1 bag, a ROS 2 bag or a KITTI raw drive.")],
    loop: Annotated[bool, typer.Option("--loop", help="Restart at the end, until Ctrl-C.")] = False,
    rate: Annotated[float, typer.Option(help="Replay speed, as a multiple of the recorded speed.")] = 1.0,
    clock: Annotated[bool, typer.Option("--clock", help="Publish /clock, for use_sim_time.")] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Start once the camera and the LiDAR have subscribers.")
    ] = False,
    inputs: Annotated[
        bool, typer.Option("--inputs", help="Print the node's input topics as JSON, and do not play.")
    ] = False,
) -> None:
    """Replay a recording's camera, LiDAR, TF and motion topics. Needs ROS 2."""
    if not (math.isfinite(rate) and rate > 0):
        raise InputError(f"--rate is {rate}: give a number above 0")
    with open_recording(source) as recording:
        if inputs:
            print(json.dumps(_describe_inputs(recording)))
        else:
            _play_recording(recording, loop, rate, clock, wait)


def _describe_inputs(recording: Recording) -> dict[str, object]:
    selection = find_topics(recording, all_lidars=True)
    cloud = recording.read_first_message(selection.points[0])
    lidar_frame = cloud.header.frame_id.lstrip("/") if cloud else ""
    return {"remappings": get_remappings(selection), "points": selection.points, "lidar_frame": lidar_frame}


def _play_recording(recording: Recording, loop: bool, rate: float, clock: bool, wait: bool) -> None:
    if not recording.topics:
        raise InputError(f"{recording.path} has no camera, LiDAR, TF or motion topic to play")
    require_ros("play")
    from depth_completion_ros.cli.live.player import RecordingPlayer

    topics = [recording.topics[name] for name in recording.get_main_topics()]
    total_count = sum(topic.message_count for topic in topics)
    with open_ros_session() as stop, JobMonitor("Playing") as monitor:
        for warning in recording.warnings:
            monitor.log("warning", warning)
        for topic in topics:
            type_name = topic.type.rpartition("/")[2]
            monitor.log("info", f"{topic.name} ({type_name}, {topic.message_count} messages)")
        player = RecordingPlayer(recording, stop, [topic.name for topic in topics], clock)
        awaited_topics = []
        if wait:
            selection = find_topics(recording, need_camera_info=False, all_lidars=True)
            awaited_topics = [selection.image, *selection.points]
            monitor.log("info", f"Waiting for subscribers to {' and '.join(awaited_topics)}")
        player.wait_for_subscribers(awaited_topics)
        indices = count()
        while not stop.is_set():
            player.play_once(
                rate, lambda _: monitor.update_progress(next(indices) % total_count, total_count)
            )
            if not loop:
                break
        player.wait_for_acknowledgments()
        if player.corrupt_message_count:
            monitor.log("warning", f"skipped {player.corrupt_message_count} corrupt messages")
