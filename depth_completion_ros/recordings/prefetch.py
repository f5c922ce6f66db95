"""Bounded prefetching on background threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice, repeat, takewhile
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_END: Any = object()


def prefetch_map(
    function: Callable[[_Item], _Result], items: Iterable[_Item], depth: int, worker_count: int | None = None
) -> Generator[_Result, None, None]:
    """Yield `function(item)` in order, computed at most `depth` items ahead on `worker_count` threads.

    `worker_count` defaults to `depth`. `items` is iterated on the calling thread, and an exception of
    `function` is raised at its item's position. Closing the generator waits for the running calls.
    """
    executor = ThreadPoolExecutor(worker_count or depth, "prefetch")
    try:
        submitted = (executor.submit(function, item) for item in items)
        pending = deque(islice(submitted, depth))
        while pending:
            pending.extend(islice(submitted, 1))
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def prefetch_items(items: Iterable[_Item], depth: int) -> Generator[_Item, None, None]:
    """Yield `items`, iterated at most `depth` items ahead on one thread. Otherwise as `prefetch_map`."""
    iterator = iter(items)
    with closing(prefetch_map(lambda _: next(iterator, _END), repeat(None), depth, 1)) as results:
        yield from takewhile(lambda item: item is not _END, results)
