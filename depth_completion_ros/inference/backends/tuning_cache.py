"""The results of `tune` on disk: for each model, device and size, the fastest backend and its files."""

import hashlib
import json
import logging
import os
import sys
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from depth_completion_ros.inference.backends.device import get_hardware_name
from depth_completion_ros.inference.backends.onnx import has_tensorrt_provider
from depth_completion_ros.inference.backends.registry import (
    CPU,
    Backend,
    Size,
    list_cpu_backends,
    list_gpu_backends,
)
from depth_completion_ros.inference.estimator import Model, Runner
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.utils.extras import require_modules

log = logging.getLogger(__name__)

COMPILERS = {
    "Inductor": ("inductor", {}),
    "TensorRT in fp16": ("tensorrt", {"half": True}),
    "TensorRT in fp32": ("tensorrt", {"half": False}),
}
"""By name: a sibling module with `build_artifact` and `load_runner`, and the options for both."""
MAX_RECORDED_SIZES = 4
_PACKAGE_DIRECTORY = Path(__file__).parents[2]


def list_installed_compilers() -> list[str]:
    """List the compilers whose runtime is installed. Raises InputError if TensorRT's extra is missing."""
    is_installed = {"inductor": bool(find_spec("triton")), "tensorrt": has_tensorrt_provider()}
    if is_installed["tensorrt"]:
        require_modules("tuning with TensorRT", "onnx", "onnxscript")
    return [name for name, (module, _) in COMPILERS.items() if is_installed[module]]


def call_compiler(name: str, function: str, *arguments: object) -> Runner:
    """Call `function` of the compiler `name`. Its module is imported here, since that takes seconds."""
    module, options = COMPILERS[name]
    return getattr(import_module(f"{__package__}.{module}"), function)(*arguments, **options)


def resolve_backend(name: str, device: torch.device, directory: Path) -> Backend:
    """Return the backend `name` of `device`. A compiler's backend loads its artifact from `directory`."""
    if name in COMPILERS:
        create_runner = partial(call_compiler, name, "load_runner", directory, device)
        return Backend(f"{name}, tuned", device, create_runner)
    backends = list_cpu_backends() if device == CPU else list_gpu_backends(device)
    return replace({backend.name: backend for backend in backends}[name], name=f"{name}, tuned")


class TuningCache:
    """The cache entries of one `model` on one `device`, under $XDG_CACHE_HOME."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", _PACKAGE_DIRECTORY.name)
        self._backends: dict[str, list[Backend]] = {}

    def get_directory(self, size: Size) -> Path:
        """Return the entry for `size`: an artifact, and the backend's name in `choice`. A CPU has one."""
        return self._root / f"{self._cache_key}-{'any' if self._device == CPU else f'{size[1]}x{size[0]}'}"

    def load_backends(self, size: Size) -> list[Backend]:
        """Return a list with the tuned backend for `size`, or an empty list."""
        directory = self.get_directory(size)
        if directory.name not in self._backends:
            try:
                backends = [resolve_backend((directory / "choice").read_text(), self._device, directory)]
            except (OSError, KeyError, ValueError):
                backends = []
            self._backends[directory.name] = backends
        return self._backends[directory.name]

    def invalidate(self) -> None:
        """Make `load_backends` read the disk again."""
        self._backends.clear()

    def read_sizes(self) -> list[Size]:
        """Read the ROI sizes of the latest runs on a GPU, newest first."""
        try:
            return [(int(h), int(w)) for h, w in json.loads((self._root / "sizes.json").read_bytes())]
        except (OSError, ValueError, TypeError):
            return []

    def record_size(self, size: Size) -> None:
        """Record an ROI size, for `depth-completion tune`."""
        sizes = list(dict.fromkeys([size, *self.read_sizes()]))[:MAX_RECORDED_SIZES]
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            write_atomically(self._root / "sizes.json", json.dumps(sizes).encode())
        except OSError as error:
            log.info("The cache cannot be written, so `tune` will not know this image size: %s", error)

    @cached_property
    def _cache_key(self) -> str:
        """A hash of the weights, the hardware, the versions, and the source that a compiler traces."""
        environment = get_hardware_name(self._device), str(self._device), torch.__version__, sys.version
        digest = hashlib.sha256(repr((getattr(self._model, "config", None), environment)).encode())
        for tensor in self._model.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        for package in ("inference", "models"):
            for source in sorted((_PACKAGE_DIRECTORY / package).rglob("*.py")):
                digest.update(source.read_bytes())
        return digest.hexdigest()[:24]
