"""Counts the kernel launches and memory traffic of the eager GPU graph, on the meta device."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from depth_completion_ros.inference.backends.registry import Size
from depth_completion_ros.inference.estimator import Estimator, Model
from depth_completion_ros.models.ops.dispatch import use_reference_ops

_NO_KERNEL_OPERATORS = ("empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh")


class _LaunchCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launch_count = self.byte_count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if not operator.is_view and name not in _NO_KERNEL_OPERATORS:
            self.launch_count += 1
            self.byte_count += sum(map(_count_bytes, tree_leaves((args, result))))
            if name == "convolution" and args[2] is not None:  # cuDNN adds the bias in a separate launch
                self.launch_count += 1
                self.byte_count += 2 * _count_bytes(result)
        return result


def _count_bytes(value: object) -> int:
    """Return a tensor's size in bytes, counting broadcast or overlapping elements once. Others have none."""
    if not isinstance(value, Tensor):
        return 0
    element_count = math.prod(
        size for size, stride in zip(value.shape, value.stride(), strict=True) if stride
    )
    return min(element_count * value.element_size(), value.untyped_storage().nbytes())


def count_gpu_work(model: Model, size: Size) -> dict[str, float]:
    """Count one frame of `size` (H, W). Each non-view operator reads its arguments and writes its results."""
    device = torch.device("meta")
    estimator = Estimator(model.copy_for_inference(device, torch.float16))
    image = torch.empty(*size, 3, dtype=torch.uint8, device=device)
    sparse_input = torch.empty(size, device=device)
    with torch.no_grad(), use_reference_ops(), _LaunchCounter() as counter:
        estimator(image, sparse_input, torch.empty((), device=device))
    return {"launches": counter.launch_count, "traffic_gb": counter.byte_count / 1e9}
