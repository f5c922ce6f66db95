"""`depth-completion convert`: a KITTI raw drive as a ROS 2 bag."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from depth_completion_ros.cli import options
from depth_completion_ros.cli.terminal import INTERRUPTED_EXIT_CODE, print_lines
from depth_completion_ros.errors import InputError
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.kitti_drive import KittiDrive
from depth_completion_ros.recordings.writer import BagWriter
from depth_completion_ros.utils.progress import monitor_job


def command(
    source: options.Source,
    destination: Annotated[Path | None, typer.Argument(help="The bag's directory.", metavar="[OUT]")] = None,
    out: Annotated[Path | None, typer.Option(help="The same as OUT.")] = None,
    camera: Annotated[
        list[int] | None, typer.Option(min=0, max=3, help="A KITTI camera. Repeatable.", show_default="2")
    ] = None,
    storage: options.Storage = options.StorageName.sqlite3,
) -> None:
    """Write a KITTI raw drive as a ROS 2 bag, with CameraInfo, TF, velocity and per-point times.

    From a bag, it copies the camera, LiDAR, TF and motion topics.
    """
    bag_path = destination or out
    if bag_path is None or (destination and out):
        raise InputError("give the output path once: depth-completion convert SOURCE --out BAG")
    with open_recording(source) as recording, monitor_job("Converting") as monitor:
        if isinstance(recording, KittiDrive):
            topics = recording.get_topics_with_cameras(camera or [2])
        elif camera:
            raise InputError(f"--camera is for KITTI drives, and {source} is a bag: omit it")
        else:
            topics = recording.get_main_topics()
        if not topics:
            raise InputError(f"{source} has no camera, LiDAR, TF or motion topic to convert")
        for warning in recording.warnings:
            monitor.log("warning", warning)

        written_count = 0
        total_count = sum(recording.topics[name].message_count for name in topics)
        with BagWriter(bag_path, storage.value) as bag:
            for read_count, record in enumerate(recording.read_records(topics), 1):
                if monitor.stop.is_set():
                    break
                try:
                    bag.write_record(record)
                    written_count += 1
                except InputError as error:
                    monitor.log("warning", f"Skipping a message: {error}")
                monitor.update_progress(read_count, total_count)
        if not written_count and not monitor.stop.is_set():
            shutil.rmtree(bag.path)
            raise InputError(f"no message of {source} could be read, so no bag was written")

    print_lines(f"Wrote {written_count} of {total_count} messages on {len(topics)} topics to {bag_path}.")
    if monitor.stop.is_set():
        raise typer.Exit(INTERRUPTED_EXIT_CODE)
