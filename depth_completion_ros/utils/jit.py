"""Compiles kernels over NumPy arrays with Numba, and caches the machine code on disk."""

import inspect
import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numba.core.boxing
import numba.core.runtime.context
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

log = logging.getLogger(__name__)

# Numba imports its implementations, and SciPy with them, at the first call of a kernel. On a worker thread,
# that can deadlock with another thread's imports, so they are loaded here. The compiler also imports
# `boxing` and `runtime.context` lazily.
cpu_target.target_context.refresh()

# Division by zero gives infinity, as in NumPy. A check for it would prevent vectorization.
jit_inline = partial(numba.njit, inline="always", error_model="numpy")


class _FaultTolerantCache(FunctionCache):
    """Recompiles where Numba's own cache raises: on a full disk or a corrupt file."""

    def _index_key(self, *arguments: Any) -> Any:
        """Add checksums of the inlined sources to the key. Numba tracks only the kernel's own file."""
        paths = [Path(__file__).parents[1] / "models/ops/kernels/simd.py"]
        paths += [Path(inspect.getfile(cell.cell_contents)) for cell in self._py_func.__closure__ or ()]
        return super()._index_key(*arguments), *(zlib.crc32(path.read_bytes()) for path in paths)

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # Unpickling a corrupt file can raise any exception type.
            with suppress(OSError):  # `save_overload` logs an unwritable cache.
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except OSError as error:
            log.info("A Numba kernel cannot be cached, so it is recompiled at each start: %s", error)


def jit_compile(function: Callable[..., Any]) -> Any:
    """Decorate `function` as a kernel that is compiled at its first call, and runs without the GIL."""
    kernel: Any = numba.njit(nogil=True, error_model="numpy")(function)
    try:
        kernel._cache = _FaultTolerantCache(function)
    except RuntimeError as error:
        log.info("No cache directory is writable, so Numba kernels are recompiled at each start: %s", error)
    return kernel
