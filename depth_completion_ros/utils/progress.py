"""Log lines, a progress bar and cancellation for long-running jobs, on stderr."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from depth_completion_ros.utils.signals import catch_stop_signals
from depth_completion_ros.utils.text import escape_control_characters

_Item = TypeVar("_Item")
_LEVEL_STYLES = {"warning": "yellow", "error": "red"}


class JobMonitor(logging.Handler):
    """The log, progress bar and stop event of one job. Its methods are thread-safe.

    The bar is drawn inside a `with` block, if stderr is a terminal. Without a `title`, nothing is printed.
    Setting `stop` asks the job to end after the current item, with its output complete.
    """

    def __init__(self, title: str = "", stop: threading.Event | None = None) -> None:
        super().__init__()
        self.stop = stop or threading.Event()
        self._title = title
        self._console = Console(stderr=True, quiet=not title)
        self.has_bar = bool(title) and self._console.is_terminal
        description = TextColumn("{task.description}", markup=False)
        columns = BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), description
        self._bar = Progress(*columns, console=self._console, transient=True)
        self._task = self._bar.add_task(escape_control_characters(title), total=None)
        self._logged_decile = 0

    def __enter__(self) -> "JobMonitor":
        if self.has_bar:
            self._bar.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self.has_bar:
            self._bar.stop()

    def log(self, level: str, text: str) -> None:
        """Print `text` as one line. The levels "warning" and "error" are prefixed and colored."""
        line = f"{level}: {text}" if level in _LEVEL_STYLES else text
        style = _LEVEL_STYLES.get(level, "")
        self._console.print(Text(escape_control_characters(line), style), soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        """Print a record of a logger that this monitor is a handler of."""
        self.log(record.levelname.lower(), record.getMessage())

    def update_progress(self, completed: float, total: float, description: str = "") -> None:
        """Set the bar to `completed` of `total`. Without a bar, a `total` of 100 or more logs every 10%."""
        description = description or f"{self._title}: {completed} of {total}"
        if self.has_bar:
            description = escape_control_characters(description)
            self._bar.update(self._task, completed=completed, total=total, description=description)
        elif total >= 100 and (decile := int(10 * completed // total)) > self._logged_decile:
            self._logged_decile = decile
            self.log("info", description)


@contextmanager
def monitor_job(title: str) -> Iterator[JobMonitor]:
    """Yield a monitor that prints the package's log records, and whose `stop` SIGINT and SIGTERM set."""
    with catch_stop_signals() as stop, JobMonitor(title, stop) as monitor:
        logger = logging.getLogger("depth_completion_ros")
        logger.setLevel(logging.INFO)
        logger.addHandler(monitor)
        try:
            yield monitor
        finally:
            logger.removeHandler(monitor)


def track_progress(items: Iterable[_Item], title: str, total: int) -> Iterator[_Item]:
    """Yield `items`, of which there are `total`, and show the progress."""
    with JobMonitor(title) as monitor:
        for completed, item in enumerate(items, 1):
            yield item
            monitor.update_progress(completed, total)
