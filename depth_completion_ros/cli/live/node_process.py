"""The node as a child process, for the demo, the benchmark and the tests. Does not import ROS."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from depth_completion_ros.errors import InputError
from depth_completion_ros.recordings.topics import TopicSelection

NODE_COMMAND = (sys.executable, "-m", "depth_completion_ros.ros.main")


def get_remappings(selection: TopicSelection) -> dict[str, str]:
    """Map the node's input names to a recording's selected topics."""
    topics = {
        "image": selection.image,
        "camera_info": selection.camera_info,
        "points": selection.points[0],
        "odometry": selection.odometry,
        "twist": selection.twist,
        "imu": selection.imu,
        "/tf": next(iter(selection.tf), None),
        "/tf_static": next(iter(selection.tf_static), None),
    }
    return {name: topic for name, topic in topics.items() if topic}


class LoggedProcess(subprocess.Popen[str]):
    """A child process that is stopped at the end of a `with` block.

    `log` holds its latest output lines. `on_line` receives each line on a reader thread.
    """

    def __init__(self, arguments: Sequence[str], on_line: Callable[[str], None] = lambda _: None) -> None:
        environment = {**os.environ, "RCUTILS_CONSOLE_OUTPUT_FORMAT": "[{severity}] {message}"}
        super().__init__(
            arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=environment
        )
        self.log: deque[str] = deque(maxlen=10_000)
        self._reader = threading.Thread(target=self._read_output, args=(on_line,), daemon=True)
        self._reader.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def require_running(self) -> None:
        """Raise InputError with the last log line if the process has exited."""
        if self.poll() is not None:
            self._reader.join(2)
            reason = self.log[-1].removeprefix("error: ") if self.log else "no output"
            raise InputError(f"the node exited: {reason}")

    def stop(self, signal_number: int = signal.SIGINT) -> int:
        """Send `signal_number`, kill the process if it runs for 10 s more, and return its exit status."""
        self.send_signal(signal_number)
        try:
            self.wait(10)
        except subprocess.TimeoutExpired:
            self.kill()
        self._reader.join(2)
        return self.wait()

    def _read_output(self, on_line: Callable[[str], None]) -> None:
        assert self.stdout is not None
        with self.stdout as lines:
            for line in lines:
                self.log.append(line.rstrip())
                on_line(self.log[-1])


def start_node(
    parameters: Mapping[str, Any],
    remappings: Mapping[str, str] | None = None,
    ros_arguments: Sequence[str] = (),
    command: Sequence[str] = NODE_COMMAND,
    on_line: Callable[[str], None] = lambda _: None,
) -> LoggedProcess:
    """Start the node's `command` with `parameters` and topic `remappings`."""
    arguments = [*command, "--ros-args", *ros_arguments]
    for name, value in parameters.items():
        arguments += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]  # JSON is valid YAML
    for name, topic in (remappings or {}).items():
        arguments += ["-r", f"{name}:={topic}"]
    return LoggedProcess(arguments, on_line)
