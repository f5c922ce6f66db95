"""Replay of a recording over DDS into the node, with images of its input and output."""

import threading
from functools import partial
from typing import Any

import numpy as np

from depth_completion_ros.cli.live.client import run_isolated_node
from depth_completion_ros.cli.live.node_process import get_remappings
from depth_completion_ros.cli.live.player import RecordingPlayer
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.depth_png import write_depth_png
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.io.output import OutputDirectory
from depth_completion_ros.messages.builders import get_pixels
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.records import Record
from depth_completion_ros.recordings.topics import find_topics
from depth_completion_ros.ros.subscriptions import SILENT_TOPIC_TEXT
from depth_completion_ros.utils.progress import JobMonitor

_OUTPUT_TOPICS = ("~/depth/image", "~/overlay", "~/preview")


class _DemoFrameWriter:
    """Writes a frame's files once its message has arrived on each of `_OUTPUT_TOPICS`."""

    def __init__(self, output: OutputDirectory) -> None:
        self.frame_count = 0
        self.error: OSError | None = None
        self._output = output
        self._images_by_stamp: dict[int, dict[str, np.ndarray]] = {}

    def add_message(self, topic: str, message: Any) -> None:
        images = self._images_by_stamp.setdefault(get_stamp_ns(message), {})
        images[topic] = get_pixels(message)
        if len(images) < len(_OUTPUT_TOPICS):
            return
        depth_m, overlay, preview = map(self._images_by_stamp.pop(get_stamp_ns(message)).pop, _OUTPUT_TOPICS)
        file_name = f"{self.frame_count:010d}.png"
        try:
            write_depth_png(self._output.add_file("depth", file_name), depth_m)
            write_rgb(self._output.add_file("pictures", file_name), np.vstack([overlay, preview]))
            self.frame_count += 1
        except OSError as error:  # this runs on the client's thread; the main thread raises it
            self.error = error


def replay_into_node(
    recording: Recording,
    output: OutputDirectory,
    parameters: dict[str, Any],
    rate: float,
    max_cloud_count: int,
    monitor: JobMonitor,
) -> tuple[int, dict[str, str]]:
    """Replay up to `max_cloud_count` clouds, at `rate` times the recorded speed, into a new node.

    Returns the number of frames written to `output`, and the node's final diagnostic values.
    Raises InputError with the node's first error if it publishes no depth.
    """
    selection = find_topics(recording, all_lidars=True)
    total_count = min(recording.topics[selection.points[0]].message_count, max_cloud_count)
    writer = _DemoFrameWriter(output)
    limit_reached = threading.Event()
    replay_finished = threading.Event()
    sent_count = 0
    errors = []

    def on_line(line: str) -> None:
        # The replay's own pauses, and the removal of its publishers, cause faults.
        if SILENT_TOPIC_TEXT not in line and not replay_finished.is_set():
            monitor.log("info", f"node: {line}")
            if line.startswith("[ERROR] "):
                errors.append(line.removeprefix("[ERROR] "))

    def on_record(record: Record) -> None:
        nonlocal sent_count
        if client.stop.is_set():
            raise KeyboardInterrupt
        client.process.require_running()
        if record.topic.name != selection.points[0]:
            return
        # The first frame warms up the model, and the second compiles the comparison of consecutive sweeps.
        # Later frames would be dropped meanwhile.
        if sent_count in (1, 2):
            client.wait_until_idle(300)
        if sent_count == max_cloud_count:
            limit_reached.set()
        sent_count += 1
        monitor.update_progress(min(sent_count, total_count), total_count)

    parameters = {**parameters, "points_topics": ["points", *selection.points[1:]]}
    with run_isolated_node(parameters, remappings=get_remappings(selection), on_line=on_line) as client:
        for topic in _OUTPUT_TOPICS:
            client.subscribe_to_output(topic, partial(writer.add_message, topic))
        player = RecordingPlayer(recording, limit_reached, selection.names)
        client.wait_until_active()
        client.wait_until(lambda: player.has_subscribers(selection.names), 30)
        player.wait_for_subscribers(())
        player.play_once(rate, on_record)
        client.wait_until_idle()
        client.wait_until(lambda: writer.frame_count >= int(client.diagnostics["frames_published"]), 5)
        replay_finished.set()
        if writer.error:
            raise writer.error
        if not writer.frame_count:
            raise InputError(f"the node published no depth: {errors[0] if errors else client.status.message}")
    return writer.frame_count, client.diagnostics
