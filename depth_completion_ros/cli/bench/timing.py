"""Wall-clock timing, and the rows that the benchmarks report."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MIN_RUN_COUNT = 5
MAX_RUN_COUNT = 1000
TimingRow = dict[str, Any]


def summarize_times(stage: str, times_ms: Sequence[float]) -> TimingRow:
    """Return the row of `stage`: the median, the 99th percentile and the length of `times_ms`."""
    p50_ms, p99_ms = np.percentile(times_ms, [50, 99]).tolist()
    return {"stage": stage, "p50_ms": p50_ms, "p99_ms": p99_ms, "runs": len(times_ms)}


def time_calls(stage: str, function: Callable[[], object], duration_s: float) -> TimingRow:
    """Call the synchronous `function` for `duration_s` after two warm-up calls, and summarize its times."""
    function()
    function()
    times_ms: list[float] = []
    deadline_s = time.perf_counter() + duration_s
    while len(times_ms) < (MAX_RUN_COUNT if time.perf_counter() < deadline_s else MIN_RUN_COUNT):
        start_s = time.perf_counter()
        function()
        times_ms.append(1000 * (time.perf_counter() - start_s))
    return summarize_times(stage, times_ms)
