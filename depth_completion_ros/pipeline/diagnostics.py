"""Message counters, fault states and pending log events."""

import re
import threading
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from depth_completion_ros.utils.faults import Fault

_MAX_EVENTS_PER_WINDOW = 4  # for each subject
_THROTTLE_WINDOW_S = 30.0


class LogEvent(NamedTuple):
    level: str
    """info, warning or error."""
    text: str


class DiagnosticsRecorder:
    """The diagnostics of one camera. Its methods are thread-safe."""

    def __init__(self) -> None:
        self.received: Counter[str] = Counter()
        """Messages, by kind: image, cloud or camera_info."""
        self.skipped: Counter[str] = Counter()
        """Unusable images and transforms, by cause."""
        self._drops: Counter[str] = Counter()
        self._active_faults: dict[tuple[str, str], Fault] = {}
        self._logged_faults: dict[tuple[str, str], Fault] = {}
        self._past_faults: dict[tuple[str, str], Fault] = {}
        self._notes: dict[str, str] = {}
        self._events: deque[LogEvent] = deque(maxlen=256)
        self._log_times_s: dict[object, list[float]] = defaultdict(list)
        self._lock = threading.RLock()

    def count_dropped_clouds(self, cause: str, cloud_count: int = 1) -> None:
        """Count `cloud_count` clouds that produce no depth because of `cause`."""
        with self._lock:
            self._drops[cause] += cloud_count

    def update_check_status(self, check: str, fault: Fault | None, topic: str = "") -> None:
        """Record the latest result of `check` on `topic`. `fault` is None if it passed. Logs only changes."""
        key = check, topic
        with self._lock:
            previous, logged = self._active_faults.pop(key, None), self._logged_faults.get(key)
            if previous and (fault is None or fault.code != previous.code):
                self._past_faults[previous.code, topic] = previous
            if logged and (fault is None or fault.code != logged.code):
                del self._logged_faults[key]
                subject = logged.code.replace("_", " ") + (f" on {topic}" if topic else "")
                self._events.append(LogEvent("info", f"Recovered from {subject}."))
            if fault is None:
                return
            self._active_faults[key] = fault
            self._past_faults.pop((fault.code, topic), None)
            is_new = logged is None or _strip_numbers(logged) != _strip_numbers(fault)
            level = "error" if fault.blocking else "warning"
            if is_new and self.log_throttled((fault.code, topic), str(fault), level):
                self._logged_faults[key] = fault

    def record_note(self, subject: str, text: str) -> None:
        """Record `text`, which says how the input `subject` is interpreted. Logs only changes."""
        with self._lock:
            if self._notes.get(subject) != text:
                self._notes[subject] = text
                self.log_throttled(subject, text)

    def log_throttled(self, subject: object, text: str, level: str = "info") -> bool:
        """Queue `text` for the log, unless `subject` exceeds its rate limit. Returns whether it is queued."""
        with self._lock:
            times_s, now_s = self._log_times_s[subject], time.monotonic()
            times_s[:] = [time_s for time_s in times_s if now_s - time_s < _THROTTLE_WINDOW_S]
            if len(times_s) == _MAX_EVENTS_PER_WINDOW:
                return False
            times_s.append(now_s)
            self._events.append(LogEvent(level, text))
            return True

    def clear_faults(self) -> None:
        """Clear the active faults without logging a recovery, for when the checks stop running."""
        with self._lock:
            self._active_faults.clear()
            self._logged_faults.clear()

    def take_events(self) -> list[LogEvent]:
        """Remove and return the queued notes, faults and recoveries."""
        with self._lock:
            return [self._events.popleft() for _ in range(len(self._events))]

    @property
    def drops(self) -> Counter[str]:
        """The clouds that produced no depth, by cause."""
        with self._lock:
            return +self._drops

    @property
    def faults(self) -> list[Fault]:
        with self._lock:
            return [self._active_faults[key] for key in sorted(self._active_faults)]

    @property
    def past_faults(self) -> list[Fault]:
        """The faults that have occurred and are no longer active."""
        with self._lock:
            return list(self._past_faults.values())

    @property
    def notes(self) -> list[str]:
        with self._lock:
            return list(self._notes.values())


def _strip_numbers(fault: Fault) -> str:
    return re.sub(r"[-+\d.,]+", "", str(fault))
