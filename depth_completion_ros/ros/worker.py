"""Decoding, inference and publishing on a worker thread.

The cameras share one model in round-robin order. Only each camera's newest frame is queued.
"""

import threading
import time
import traceback

from rclpy.logging import LoggingSeverity
from rclpy.node import Node

from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.errors import InputError
from depth_completion_ros.pipeline.diagnostics import DiagnosticsRecorder
from depth_completion_ros.pipeline.outputs.topics import CompletedFrame, OutputSettings
from depth_completion_ros.pipeline.pending_frame import PendingFrame
from depth_completion_ros.pipeline.pipeline import try_complete_frame
from depth_completion_ros.ros.publishers import OutputPublishers
from depth_completion_ros.ros.statistics import FrameStatistics
from depth_completion_ros.utils.faults import Fault

_JOIN_TIMEOUT_S = 0.4
_SLOW_INFERENCE_S = 5.0
_MIN_FAULT_DURATION_S = 1.5  # so that a single failed frame appears on /diagnostics


class InferenceWorker:
    """Every cloud of a submitted frame is either published or counted as dropped by its camera's recorder."""

    def __init__(
        self,
        node: Node,
        completer: DepthCompleter,
        recorders: dict[str, DiagnosticsRecorder],
        settings: OutputSettings,
    ) -> None:
        self.completer = completer
        self.settings = settings
        self.publishers = {camera: OutputPublishers(node, camera) for camera in recorders}
        self.statistics = {camera: FrameStatistics(recorder) for camera, recorder in recorders.items()}
        self._recorders = recorders
        self._logger = node.get_logger()
        self._last_failure_s = dict.fromkeys(recorders, 0.0)
        self._queue: dict[str, PendingFrame] = {}  # by camera; a newer frame keeps its camera's position
        self._current: PendingFrame | None = None  # until it is published or dropped
        self._current_start_s = 0.0
        self._is_closed = False
        self._queue_changed = threading.Condition()
        self._publish_lock = threading.Lock()
        # The executor runs on the constructing thread, whose CPU time is the cost of receiving messages.
        self._executor_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._executor_cpu_s = time.clock_gettime(self._executor_clock)
        self._thread = threading.Thread(target=self._run_loop, name="inference", daemon=True)
        self._thread.start()

    def submit_frame(self, pending: PendingFrame) -> None:
        with self._queue_changed:
            if superseded := self._queue.get(pending.camera_name):
                self._count_drop(superseded, "superseded")
            self._queue[pending.camera_name] = pending
            self._queue_changed.notify()

    def check_inference_time(self) -> None:
        """Record the fault `slow_inference` while the current frame is older than `_SLOW_INFERENCE_S`."""
        fault = None
        if self._current and time.monotonic() - self._current_start_s > _SLOW_INFERENCE_S:
            cause = f"a frame has been in inference for over {_SLOW_INFERENCE_S:g} s"
            fix = "this is normal for the first frame of a size; otherwise use a GPU, or lower output_scale"
            fault = Fault("slow_inference", cause, fix, blocking=False)
        for recorder in self._recorders.values():
            recorder.update_check_status("speed", fault)

    def cancel_frames(self) -> None:
        """Drop the queued frames and the current frame. None of them is published after this returns."""
        with self._publish_lock, self._queue_changed:
            for pending in filter(None, (*self._queue.values(), self._current)):
                self._count_drop(pending, "deactivated")
            self._queue.clear()
            self._current = None

    def close(self) -> None:
        """Stop the thread. It first finishes a running inference, which cannot be interrupted."""
        self.cancel_frames()
        with self._queue_changed:
            self._is_closed = True
            self._queue_changed.notify()
        for publishers in self.publishers.values():
            publishers.close()
        self._thread.join(_JOIN_TIMEOUT_S)

    def _run_loop(self) -> None:
        while pending := self._wait_for_frame():
            camera = pending.camera_name
            try:
                fault = self._process_frame(pending)
            except InputError as error:
                fault = Fault.from_error(error, "bad_image")
            except Exception as error:  # no single frame may terminate the node
                self._logger.error(traceback.format_exc(), throttle_duration_sec=10)
                fault = Fault("inference_failed", f"inference failed: {error!r}", "the next frame is tried")
            with self._queue_changed:
                if self._current is pending:  # neither published nor canceled
                    self._current = None
                    self._count_drop(pending, fault.code if fault else "idle")
            if fault:
                self._last_failure_s[camera] = time.monotonic()
            if fault or time.monotonic() - self._last_failure_s[camera] > _MIN_FAULT_DURATION_S:
                self._recorders[camera].update_check_status("inference", fault)
        self.completer.reset()  # frees GPU memory

    def _wait_for_frame(self) -> PendingFrame | None:
        """Dequeue the next frame. Returns None once the worker is closed."""
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: self._queue or self._is_closed)
            self._current_start_s = time.monotonic()
            self._current = self._queue.pop(next(iter(self._queue))) if self._queue else None
            return self._current

    def _process_frame(self, pending: PendingFrame) -> Fault | None:
        """Decode, complete and publish `pending`. Without subscribers, only the first frame is completed."""
        publishers, statistics = self.publishers[pending.camera_name], self.statistics[pending.camera_name]
        start_s = time.perf_counter()
        frame = pending.decode()
        with self._publish_lock:  # the publishers may be destroyed once the frame is canceled
            if self._current is not pending or (statistics.frame_count and not publishers.has_subscribers):
                return None
        decoded_s = time.perf_counter()
        result = try_complete_frame(self.completer, frame)
        if isinstance(result, Fault):
            return result
        completed = CompletedFrame(pending, frame, result, result.depth, self.settings)
        completer_s = time.perf_counter() - decoded_s
        with self._publish_lock:
            if self._current is pending:
                publishers.publish_frame(completed)
                self._current = None
                statistics.record_frame(pending, completed.depth_m)
        self._log_timing(pending.stamp_ns, completer_s, time.perf_counter() - start_s - completer_s)
        return None

    def _count_drop(self, pending: PendingFrame, cause: str) -> None:
        self._recorders[pending.camera_name].count_dropped_clouds(cause, pending.cloud_count)

    def _log_timing(self, stamp_ns: int, completer_s: float, overhead_s: float) -> None:
        receiving_s = time.clock_gettime(self._executor_clock) - self._executor_cpu_s
        self._executor_cpu_s += receiving_s
        if self._logger.is_enabled_for(LoggingSeverity.DEBUG):
            self._logger.debug(
                f"frame {stamp_ns}: receiving {receiving_s * 1e3:.3f} ms, "
                f"completer {completer_s * 1e3:.3f} ms, decoding and publishing {overhead_s * 1e3:.3f} ms"
            )
