"""Selection of the device that a model runs on."""

import re

import torch

from depth_completion_ros.errors import InputError


def choose_device(name: str) -> torch.device:
    """Resolve `name`: `auto`, `cpu`, `cuda` or `cuda:N`. Raises InputError if a named GPU is absent."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise InputError(f"unknown device {name!r}", "use auto, cpu, cuda or cuda:N")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match[1] or 0) >= gpu_count:
        cause = (
            f"torch sees {gpu_count} GPUs" if torch.version.cuda else f"torch {torch.__version__} has no CUDA"
        )
        raise InputError(
            f"the GPU {name} was asked for and is absent: {cause}",
            "check the driver (nvidia-smi) and the torch build, or set the device to cpu",
            code="no_gpu",
        )
    # Querying the current GPU initializes CUDA. That can fail, and there is no fallback here.
    current_index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", int(match[1] or current_index))


def get_hardware_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} CPU"
    try:
        return torch.cuda.get_device_name(device)
    except (RuntimeError, AssertionError):
        return "a GPU that CUDA cannot start"


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` multiplies bf16 in hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # torch 2.4 cannot tell.
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
