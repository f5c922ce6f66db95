"""Runs the estimator one operator at a time, on any device and at any size."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from depth_completion_ros.inference.estimator import Estimator, Maps, Model
from depth_completion_ros.models.ops.dispatch import use_reference_ops

Forward = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""The estimator's `forward`: eager, compiled or captured."""


def build_forward(model: Model, device: torch.device, dtype: torch.dtype, kernels: bool) -> Forward:
    """Build the estimator on `device`, with its trunk in `dtype`. `kernels` enables the custom kernels."""
    estimator = Estimator(model.copy_for_inference(device, dtype))

    def forward(image: Tensor, sparse: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        # The calling program may have autocast on, which would lower the precision of depth.
        with (
            torch.inference_mode(),
            torch.autocast(device.type, enabled=False),
            use_reference_ops(not kernels),
        ):
            return estimator(image, sparse, radius)

    return forward


class EagerRunner:
    """A `Runner` that copies its arguments to `device` and calls `forward`."""

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward = forward
        self._device = device

    def __call__(self, image: np.ndarray, sparse: np.ndarray, radius: float) -> Maps:
        arrays = (
            np.require(x, requirements=["C", "W"]) for x in (image, sparse, np.array(radius, np.float32))
        )
        depths, confidence = self._forward(*(torch.from_numpy(x).to(self._device) for x in arrays))
        return depths.cpu().numpy(), confidence.cpu().numpy()
