"""The on-device computation of one frame. Every backend runs, captures, compiles or exports this module."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from depth_completion_ros.inference.postprocessing.rules import apply_rules
from depth_completion_ros.models.classical import ClassicalModel
from depth_completion_ros.models.network import DepthNetwork

Model = DepthNetwork | ClassicalModel

Maps = tuple[np.ndarray, np.ndarray]
"""Depths (2, H, W) in meters and confidence (H, W), both float32.

The first depth is the model's, which has the lower mean error. The second is the one that the rules select.
"""

Runner = Callable[[np.ndarray, np.ndarray, float], Maps]
"""`Estimator.forward` on host arrays. The next call may overwrite the returned maps."""


class Estimator(nn.Module):
    """A depth model followed by the postprocessing rules."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor, sparse: Tensor, support_radius: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `Maps` for uint8 `image` (H, W, 3) and `sparse` (H, W) in meters."""
        image = (image / 255).permute(2, 0, 1)[None]
        dense, selected, confidence = self.estimate_batch(image, sparse[None, None], support_radius)
        return torch.cat([dense[0], selected[0]]), confidence[0, 0]

    def estimate_batch(
        self, image: Tensor, sparse: Tensor, support_radius: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the model's depth, the depth that the rules select, and its confidence.

        `image` is (N, 3, H, W) in 0..1. `sparse` and the results are (N, 1, H, W).
        """
        prediction = self.model.predict(image, sparse)
        return prediction.depth, *apply_rules(prediction, image, sparse, support_radius)
