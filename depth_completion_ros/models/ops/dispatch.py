"""Selects between an operator's custom kernel and its PyTorch reference implementation."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def _load_triton() -> tuple[Any, str]:
    """Import the Triton kernels, or return None and the reason. A broken installation is not an error."""
    if not (_INTERPRETED or torch.cuda.device_count()):
        return None, "there is no GPU"
    try:
        return import_module("depth_completion_ros.models.ops.kernels.filter_triton"), ""
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return None, "Triton is not installed" if is_missing else f"Triton cannot be imported: {error}"


triton_kernels, TRITON_UNAVAILABLE_REASON = _load_triton()


class _ThreadState(threading.local):
    use_reference = False


_thread_state = _ThreadState()


@contextmanager
def use_reference_ops(enabled: bool = True) -> Iterator[None]:
    """If `enabled`, disable custom kernels on this thread within the block, for export or verification."""
    previous, _thread_state.use_reference = _thread_state.use_reference, enabled
    try:
        yield
    finally:
        _thread_state.use_reference = previous


def can_use_triton(x: Tensor) -> bool:
    """Return whether Triton can process `x`: on a GPU, or on the CPU under Triton's interpreter."""
    return triton_kernels is not None and (x.is_cuda or _INTERPRETED) and not _thread_state.use_reference


def is_traced(x: Tensor) -> bool:
    """Return whether `x` is a symbolic tensor of a compiler or an exporter."""
    return torch.compiler.is_compiling() or type(x) is not Tensor


def can_use_cpu_kernel(x: Tensor, traceable: bool = False) -> bool:
    """Return whether a CPU kernel may process `x`. Only a registered torch operator is `traceable`."""
    return x.is_cpu and (traceable or not is_traced(x)) and not _thread_state.use_reference


def can_use_inference_kernel(x: Tensor) -> bool:
    """Return whether a CPU kernel without a backward pass may process `x`."""
    return can_use_cpu_kernel(x) and x.dtype in KERNEL_DTYPES and not torch.is_grad_enabled()
