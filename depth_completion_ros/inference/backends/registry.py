"""The backends of each device, ordered from the fastest to the simplest."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from depth_completion_ros.inference.backends.cuda_graph import GraphRunner
from depth_completion_ros.inference.backends.device import has_fast_bf16
from depth_completion_ros.inference.backends.eager import EagerRunner, build_forward
from depth_completion_ros.inference.estimator import Model, Runner
from depth_completion_ros.models.ops import dispatch

CPU = torch.device("cpu")
Size = tuple[int, int]
"""The height and width of an inference ROI, in pixels."""


@dataclass(frozen=True)
class Backend:
    """One implementation of the estimator on one device."""

    name: str
    device: torch.device
    create_runner: Callable[[Model, Size], Runner]
    supports_any_size: bool = False
    """Whether one runner accepts inputs of every size."""


def create_eager_backend(name: str, device: torch.device, dtype: torch.dtype, kernels: bool) -> Backend:
    """Create a backend that runs the trunk eagerly in `dtype`, with custom kernels if `kernels` is set."""

    def create_runner(model: Model, size: Size) -> Runner:
        return EagerRunner(build_forward(model, device, dtype, kernels), device)

    return Backend(name, device, create_runner, supports_any_size=True)


REFERENCE = create_eager_backend("plain PyTorch in fp32", CPU, torch.float32, kernels=False)
"""The backend that every other one is validated against."""


def list_cpu_backends() -> list[Backend]:
    """List the backends that this CPU supports. The last is `REFERENCE`."""
    backends = [create_eager_backend("CPU kernels in fp32", CPU, torch.float32, kernels=True), REFERENCE]
    if has_fast_bf16(CPU):
        backends.insert(0, create_eager_backend("CPU kernels in bf16", CPU, torch.bfloat16, kernels=True))
    return backends


def list_gpu_backends(device: torch.device) -> list[Backend]:
    """List the backends for the GPU `device` that need no tuning."""

    def capture_graph(model: Model, size: Size, kernels: bool) -> Runner:
        return GraphRunner(build_forward(model, device, torch.float16, kernels), size, device)

    backends = [
        Backend("a CUDA graph with the Triton kernel", device, partial(capture_graph, kernels=True)),
        Backend("a plain CUDA graph", device, partial(capture_graph, kernels=False)),
        create_eager_backend("eager CUDA in fp32", device, torch.float32, kernels=False),
    ]
    return backends if dispatch.triton_kernels is not None else backends[1:]


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
