"""The rates, latencies and counters on /diagnostics."""

import time
from collections import deque

import numpy as np

from depth_completion_ros.pipeline.diagnostics import DiagnosticsRecorder
from depth_completion_ros.pipeline.pending_frame import PendingFrame

_WINDOW_S = 10.0


class FrameStatistics:
    """One camera's counts since the node was configured, and rates and percentiles over `_WINDOW_S`."""

    def __init__(self, recorder: DiagnosticsRecorder) -> None:
        self.frame_count = self._cloud_count = 0
        self._recorder = recorder
        self._samples: deque[tuple[float, ...]] = deque(maxlen=2000)
        self._count_history: deque[tuple[float, np.ndarray]] = deque([(time.monotonic(), np.zeros(3))])

    def record_frame(self, pending: PendingFrame, depth_m: np.ndarray) -> None:
        """Record a frame that has just been published. `depth_m` is (H, W), with NaN where it is masked."""
        now_s = time.monotonic()
        coverage = np.count_nonzero(np.isfinite(depth_m)) / depth_m.size
        self._samples.append((now_s, now_s - pending.received_ns / 1e9, pending.pairing_error_s, coverage))
        self.frame_count += 1
        self._cloud_count += pending.cloud_count

    def compute_metrics(self) -> dict[str, str]:
        """Return the formatted values by diagnostic key."""
        now_s = time.monotonic()
        received, drops = self._recorder.received, self._recorder.drops
        counts = np.array([received["image"], received["cloud"], self.frame_count])
        while len(self._count_history) > 1 and now_s - self._count_history[0][0] > _WINDOW_S:
            self._count_history.popleft()
        start_s, start_counts = self._count_history[0]
        self._count_history.append((now_s, counts))
        image_hz, cloud_hz, output_hz = (counts - start_counts) / max(now_s - start_s, 1e-3)

        samples = [sample for time_s, *sample in self._samples.copy() if now_s - time_s <= _WINDOW_S]
        latency_s, pairing_error_s, coverage = np.array(samples or [[np.nan] * 3]).T
        return {
            "image_rate_hz": f"{image_hz:.1f}",
            "cloud_rate_hz": f"{cloud_hz:.1f}",
            "output_rate_hz": f"{output_hz:.1f}",
            "pairing_error_ms": f"{np.abs(pairing_error_s).mean() * 1e3:.1f}",
            "latency_p50_ms": f"{np.percentile(latency_s, 50) * 1e3:.1f}",
            "latency_p99_ms": f"{np.percentile(latency_s, 99) * 1e3:.1f}",
            "coverage": f"{coverage.mean():.3f}",
            "frames_published": str(self.frame_count),
            "clouds_received": str(received["cloud"]),
            "clouds_published": str(self._cloud_count),
            "clouds_dropped": str(sum(drops.values())),
            **{f"dropped_{cause}": str(count) for cause, count in sorted(drops.items())},
        }
