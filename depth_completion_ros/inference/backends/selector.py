"""Runs each frame on the fastest working backend, and falls back when one fails."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch

from depth_completion_ros.inference.backends import tuning
from depth_completion_ros.inference.backends.agreement import (
    compute_reference_maps,
    generate_probe_frame,
    require_agreement,
    require_finite,
)
from depth_completion_ros.inference.backends.device import get_hardware_name
from depth_completion_ros.inference.backends.registry import (
    CPU,
    REFERENCE,
    Backend,
    Size,
    list_cpu_backends,
    list_gpu_backends,
    summarize_error,
)
from depth_completion_ros.inference.backends.tuning_cache import TuningCache
from depth_completion_ros.inference.estimator import Maps, Model, Runner
from depth_completion_ros.models.ops import dispatch
from depth_completion_ros.utils.limits import MAX_CAMERAS

log = logging.getLogger(__name__)

PROBE_SIZE = (64, 160)
"""The size at which a backend that supports any size is validated."""


class BackendSelector:
    """A `Runner` for `model` on `device`. With `cpu_as_last_resort`, a GPU falls back to the CPU."""

    def __init__(self, model: Model, device: torch.device, cpu_as_last_resort: bool) -> None:
        self.model = model
        self.device = device
        self.backends = [] if device == CPU else list_gpu_backends(device)
        if device == CPU or cpu_as_last_resort:
            self.backends += list_cpu_backends()
        self.active_backend = self.backends[0]
        """The backend that processed the last frame."""
        self.recent_sizes: deque[Size] = deque(maxlen=2 * MAX_CAMERAS)
        self._tuning_cache = TuningCache(model, device)
        self._failures: dict[str, str] = {}
        self._runners: dict[tuple[str, Size | None], Runner] = {}

    @property
    def description(self) -> str:
        """The device, the active backend, and why no faster backend runs."""
        device = self.active_backend.device
        reasons = _group_failures(self._failures)
        if device == CPU:
            hardware = f"CPU with {torch.get_num_threads()} threads"
        else:
            hardware = f"{get_hardware_name(device)} ({device})"
            if dispatch.TRITON_UNAVAILABLE_REASON and self.active_backend in self.backends:
                reasons.insert(0, dispatch.TRITON_UNAVAILABLE_REASON)
        return "; ".join([f"{hardware}: {self.active_backend.name}", *reasons])

    def __call__(self, image: np.ndarray, sparse: np.ndarray, radius: float) -> Maps:
        """Estimate dense depth and confidence. Raises RuntimeError if every backend fails."""
        size = sparse.shape[0], sparse.shape[1]
        self._record_size(size)
        get_reference_maps = cache(partial(compute_reference_maps, self.model))
        failures: dict[str, str] = {}
        for backend in [*self._tuning_cache.load_backends(size), *self.backends]:
            if backend.name in self._failures:
                continue
            key = backend.name, None if backend.supports_any_size else size
            try:
                if key not in self._runners:
                    runner = backend.create_runner(self.model, size)
                    if backend is not REFERENCE:
                        probe_size = key[1] or PROBE_SIZE
                        actual = runner(*generate_probe_frame(probe_size))
                        require_agreement(actual, get_reference_maps(probe_size))
                    self._runners[key] = runner
                maps = require_finite(self._runners[key](image, sparse, radius))
            except Exception as error:  # Drivers, compilers and allocators share no exception class.
                self._runners.pop(key, None)
                failures[backend.name] = summarize_error(error)
            else:
                self._activate_backend(backend, failures)
                return maps
        # If every backend fails, the cause is the frame or the model, so no backend is disabled.
        raise RuntimeError("; ".join(_group_failures(failures)))

    def tune(self, timeout_s: float, report_progress: Callable[[str], None]) -> list[tuning.Trial]:
        """Tune for the size of the last frame, unless that size is tuned already, and return the trials."""
        if not self.recent_sizes or self._tuning_cache.load_backends(self.recent_sizes[-1]):
            return []
        try:
            trials = tuning.tune(self.model, self.device, self.recent_sizes[-1], timeout_s, report_progress)
        except OSError as error:
            log.warning("Nothing was tuned, since the cache cannot be written: %s", error)
            return []
        self.reset()
        return trials

    def reset(self) -> None:
        """Free every runner, and enable the backends that failed."""
        self._runners.clear()
        self._failures.clear()
        self.recent_sizes.clear()
        self._tuning_cache.invalidate()
        _free_gpu_memory()

    def _activate_backend(self, backend: Backend, failures: dict[str, str]) -> None:
        self.active_backend = backend
        if failures:
            self._failures |= failures
            self._runners = {key: runner for key, runner in self._runners.items() if key[0] not in failures}
            _free_gpu_memory()
            log.warning("Falling back to %s, since %s", backend.name, "; ".join(_group_failures(failures)))

    def _record_size(self, size: Size) -> None:
        """Add `size` to the recent sizes, and free the runners of sizes that are no longer among them."""
        if self.device != CPU and size not in self.recent_sizes:
            self._tuning_cache.record_size(size)
        self.recent_sizes.append(size)
        if stale_keys := [key for key in self._runners if key[1] and key[1] not in self.recent_sizes]:
            for key in stale_keys:
                del self._runners[key]
            _free_gpu_memory()


def _free_gpu_memory() -> None:
    # After some faults every CUDA call raises, and the CPU fallback must continue.
    with suppress(RuntimeError):
        torch.cuda.empty_cache()


def _group_failures(failures: dict[str, str]) -> list[str]:
    """Format one clause for each distinct cause, since a GPU fault fails every backend with one message."""
    return [
        f"{' and '.join(name for name in failures if failures[name] == cause)} failed: {cause}"
        for cause in dict.fromkeys(failures.values())
    ]
