"""Timing of the live node over loopback DDS."""

import re
import threading
import time
from collections.abc import Sequence
from typing import Any

from depth_completion_ros.cli.live.client import (
    IDENTITY_POSE,
    FramePublisher,
    build_frame_messages,
    run_isolated_node,
)
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.geometry.rigid import transform_points
from depth_completion_ros.messages.fields import get_stamp_ns

_WARM_UP_FRAME_COUNT = 3
_MIN_PERIOD_S = 0.1
_DEPTH_TIMEOUT_S = 120
_TIMING_LINE = re.compile(
    r"frame (\d+): receiving ([\d.]+) ms, completer ([\d.]+) ms, decoding and publishing ([\d.]+) ms"
)


def measure_node(
    frames: Sequence[Frame], model: str, device: str, frame_count: int = 50
) -> dict[str, list[float]]:
    """Time `frame_count` frames, each sent after the previous depth image has arrived, at up to 10 Hz.

    Returns the times in ms by stage. "own work" is the node's time outside the completer: receiving,
    synchronizing, decoding, and publishing the depth image and its CameraInfo.
    """
    messages = []
    for frame in frames:
        points = transform_points(frame.scans[0].camera_from_lidar, frame.scans[0].points)
        messages.append(build_frame_messages(frame.image, frame.camera, points))
    arrivals_s: dict[int, float] = {}  # by stamp
    latencies_ms: dict[int, float] = {}
    depth_arrived = threading.Event()

    def on_depth(message: Any) -> None:
        arrivals_s[get_stamp_ns(message)] = time.perf_counter()
        depth_arrived.set()

    parameters = {"model": model, "device": device, "extrinsics": IDENTITY_POSE}
    start_s = time.perf_counter()
    with run_isolated_node(parameters, ros_arguments=["--log-level", "depth_completion:=debug"]) as client:
        publisher = FramePublisher(client)
        client.subscribe_to_output("~/depth/image", on_depth)
        client.subscribe_to_output("~/depth/camera_info", lambda _: None)
        client.wait_until_active()
        while len(latencies_ms) < frame_count:
            stamp_ns, sent_s = time.time_ns(), time.perf_counter()
            depth_arrived.clear()
            publisher.publish_frame(messages[len(arrivals_s) % len(messages)], stamp_ns)
            depth_arrived.wait(10 if arrivals_s else 0.2)  # frames are lost until discovery is complete
            if len(arrivals_s) > _WARM_UP_FRAME_COUNT and stamp_ns in arrivals_s:
                latencies_ms[stamp_ns] = (arrivals_s[stamp_ns] - sent_s) * 1e3
            elif time.perf_counter() - max(arrivals_s.values(), default=start_s) > _DEPTH_TIMEOUT_S:
                raise InputError(f"the node publishes no depth: {client.status.message}")
            elif arrivals_s and stamp_ns not in arrivals_s:
                client.wait_until_idle()
            client.wait_until(lambda: False, sent_s + _MIN_PERIOD_S - time.perf_counter())
        # The node logs a frame's times after it has published the frame.
        client.wait_until(lambda: f"frame {max(latencies_ms)}:" in "".join(client.process.log.copy()), 10)
    logged = [
        row for row in _TIMING_LINE.findall("\n".join(client.process.log)) if int(row[0]) in latencies_ms
    ]
    return {
        "publish to receive": list(latencies_ms.values()),
        "completer": [float(completer) for _, _, completer, _ in logged],
        "own work": [float(receiving) + float(overhead) for _, receiving, _, overhead in logged],
        "start to first depth": [(min(arrivals_s.values()) - start_s) * 1e3],
    }
