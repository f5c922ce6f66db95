"""Reporting of faults and recoveries to the log and /diagnostics, and parsing of those statuses."""

import logging
import re
import time
from collections.abc import Callable
from itertools import pairwise

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.text import escape_control_characters

NODE_NAME = "depth_completion"
_STATUS_SUFFIX = ": depth completion"
_MIN_PERIOD_S = 0.95  # 1 Hz, with a margin for timer jitter


def log_message(node: Node, level: str, text: str) -> None:
    # rclpy binds each call site to one severity.
    logger, text = node.get_logger(), escape_control_characters(text)
    if level == "error":
        logger.error(text)
    elif level == "warning":
        logger.warning(text)
    else:
        logger.info(text)


def forward_library_log(node: Node) -> None:
    """Forward the package's `logging` records to the node's logger."""

    class NodeLogHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            log_message(node, record.levelname.lower(), self.format(record))

    package_logger = logging.getLogger("depth_completion_ros")
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(NodeLogHandler())


class DiagnosticsReporter:
    """Publishes one status for each camera. `get_metrics` returns the key-value pairs for a camera's name."""

    def __init__(self, node: Node, get_metrics: Callable[[str], dict[str, str]]) -> None:
        self._node = node
        self._get_metrics = get_metrics
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._published_summary: object = None
        self._published_s = 0.0

    def report_status(self, state: str, pipeline: Pipeline, device: str) -> None:
        """Log new events. Publish at 1 Hz, and immediately when the lifecycle `state` or a fault changes."""
        for event in pipeline.take_events():
            log_message(self._node, *event)
        faults = {name: camera.recorder.faults for name, camera in pipeline.camera_pipelines.items()}
        summary = state, [[fault.code for fault in camera_faults] for camera_faults in faults.values()]
        if summary == self._published_summary and time.monotonic() - self._published_s < _MIN_PERIOD_S:
            return
        self._published_summary = summary
        self._published_s = time.monotonic()
        message = DiagnosticArray(
            status=[self._build_status(*item, state, device) for item in faults.items()]
        )
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)

    def _build_status(self, camera: str, faults: list[Fault], state: str, device: str) -> DiagnosticStatus:
        level = DiagnosticStatus.OK if state == "active" and not faults else DiagnosticStatus.WARN
        entries = [("state", state), ("device", device), *self._get_metrics(camera).items()]
        for fault in faults:
            severity = "error" if fault.blocking else "warning"
            entries += [(f"{severity}_{fault.code}", fault.cause), ("fix", fault.fix)]
        name = self._node.get_fully_qualified_name().lstrip("/") + _STATUS_SUFFIX
        return DiagnosticStatus(
            level=DiagnosticStatus.ERROR if any(fault.blocking for fault in faults) else level,
            name=f"{name} of {camera}" if camera else name,
            hardware_id=device,
            message=" | ".join(map(str, faults)) or state,
            values=[KeyValue(key=key, value=value) for key, value in entries],
        )


def parse_status_name(status: DiagnosticStatus) -> tuple[str, str] | None:
    """Return the node and camera names of a status from `DiagnosticsReporter`, or None for any other."""
    match = re.fullmatch(rf"(.+){_STATUS_SUFFIX}(?: of (\w+))?", status.name)
    return (f"/{match[1]}", match[2] or "") if match else None


def parse_status_faults(status: DiagnosticStatus) -> list[Fault]:
    """Return the faults in a status from `DiagnosticsReporter`."""
    return [
        Fault(entry.key.partition("_")[2], entry.value, fix.value, blocking=entry.key.startswith("error_"))
        for entry, fix in pairwise(status.values)
        if fix.key == "fix"
    ]
