"""Cooperative cancellation on SIGINT and SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def catch_stop_signals(abort_on_repeat: bool = True) -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set, and restore the previous handlers on exit.

    With `abort_on_repeat`, a signal that arrives a second time raises KeyboardInterrupt.
    Only the main thread can install handlers: on any other thread, no signal sets the event.
    """
    stop = threading.Event()
    received_signals: set[int] = set()

    def handle_signal(signal_number: int, _frame: object) -> None:
        if abort_on_repeat and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.add(signal_number)
        stop.set()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        yield stop
