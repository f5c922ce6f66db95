"""Overload the live node for a long time, and check its memory, its latency and its cloud counters.

.venv/bin/python scripts/soak.py --minutes 20
"""

import re
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import typer

from depth_completion_ros.cli.live.client import (
    IDENTITY_POSE,
    FramePublisher,
    build_frame_messages,
    run_isolated_node,
)
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.pipeline.outputs.topics import OUTPUTS

REPORT_COUNT = 20
# The node buffers 0.5 s of images by stamp. A fixed step makes its memory independent of the send rate.
STAMP_STEP_NS = 10_000_000
RATE_WINDOW_S = 3.0  # the send rate follows the output rate over this window


def read_resident_mib(pid: int) -> float:
    """Return the process's anonymous memory. Mapped libraries are excluded: the kernel pages them freely."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def generate_frames(camera: Camera) -> list[list[object]]:
    """Return the messages of 16 frames of a slanted wall, with clouds of different sizes."""
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (camera.height, camera.width, 3), np.uint8)
    frames = []
    for point_count in rng.integers(2000, 6000, 16):
        x, y = rng.uniform(-0.5, 0.5, (2, point_count))
        rays = np.stack([x, y * camera.height / camera.width, np.ones(point_count)], 1)
        frames.append(build_frame_messages(image, camera, rays * (10 / (1 + x))[:, None]))
    return frames


def main(
    minutes: float = 20, overload: float = 10, model: str = "default", width: int = 320, height: int = 192
) -> None:
    """Send `overload` clouds for each one that the node publishes, with every output subscribed."""
    frames = generate_frames(Camera(width, height, width, width, width / 2, height / 2))
    period_s = minutes * 60 / REPORT_COUNT
    latencies_ms: list[float] = []
    send_times_s: list[float] = []
    arrivals_s: deque[float] = deque(maxlen=1000)
    memory_mib, p99_frame_periods = [], []
    with run_isolated_node({"model": model, "extrinsics": IDENTITY_POSE}) as client:
        publisher = FramePublisher(client)

        def send_frame() -> None:
            send_times_s.append(time.monotonic())
            sent_count = len(send_times_s)
            publisher.publish_frame(frames[sent_count % len(frames)], sent_count * STAMP_STEP_NS)

        def on_depth(depth: Any) -> None:
            arrivals_s.append(time.monotonic())
            sent_s = send_times_s[get_stamp_ns(depth) // STAMP_STEP_NS - 1]
            latencies_ms.append((arrivals_s[-1] - sent_s) * 1e3)

        client.subscribe_to_output("~/depth/image", on_depth)
        for output in OUTPUTS.keys() - {"depth/image"}:
            client.subscribe_to_output(f"~/{output}", lambda _: None)
        client.wait_until_active()
        client.wait_until(publisher.has_subscribers, 30)
        while not latencies_ms:
            send_frame()
            client.wait_until(lambda: latencies_ms, 1)
        print("minute  sent/s  depth/s  resident MiB  latency p50, p99, max ms")
        next_send_s = time.monotonic()
        for report_number in range(1, REPORT_COUNT + 1):
            deadline_s = time.monotonic() + period_s
            previous_sent_count = len(send_times_s)
            latencies_ms.clear()
            while (now_s := time.monotonic()) < deadline_s:
                send_frame()
                recent_count = sum(now_s - time_s < RATE_WINDOW_S for time_s in arrivals_s.copy())
                send_hz = overload * max(recent_count / RATE_WINDOW_S, 1)
                next_send_s = max(next_send_s, now_s - 0.1) + 1 / send_hz
                if client.stop.wait(next_send_s - time.monotonic()):
                    raise typer.Abort
            client.process.require_running()
            input_hz = (len(send_times_s) - previous_sent_count) / period_s
            output_hz = len(latencies_ms) / period_s
            p50_ms, p99_ms, max_ms = np.percentile(latencies_ms or [np.inf], [50, 99, 100])
            memory_mib.append(read_resident_mib(client.process.pid))
            # In frame periods, since other load on the machine changes the output rate.
            p99_frame_periods.append(p99_ms * 1e-3 * output_hz if output_hz else np.inf)
            print(
                f"{report_number * period_s / 60:6.1f}  {input_hz:6.1f}  {output_hz:7.1f}  "
                f"{memory_mib[-1]:12.1f}  {p50_ms:.0f}, {p99_ms:.0f}, {max_ms:.0f}",
                flush=True,
            )
        is_idle = client.wait_until_idle()
        counters = [f"{key} {n}" for key, n in client.diagnostics.items() if re.search("clouds|dropped", key)]
        print(f"sent {len(send_times_s)};", ", ".join(counters))

    checks = {
        "memory within 2%": max(memory_mib[1:]) <= 1.02 * min(memory_mib[1:]),
        "latency p99 within five frame periods": max(p99_frame_periods[1:]) <= 5,
        "every cloud published or dropped": is_idle,
    }
    for name, passed in checks.items():
        print("ok    " if passed else "FAILED", name)
    raise typer.Exit(not all(checks.values()))


if __name__ == "__main__":
    typer.run(main)
