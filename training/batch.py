"""The batch that a training stream returns."""

from typing import NamedTuple

from torch import Tensor

SKY = -1.0
"""The target value of a generated sky pixel."""


class Batch(NamedTuple):
    """The crops of one training step, as float32 tensors on one device."""

    image: Tensor
    """(B, 3, H, W) RGB in 0..1."""
    sparse: Tensor
    """(B, 1, H, W) input depth in meters, 0 where there is no return."""
    target: Tensor
    """(B, 1, H, W) ground truth in meters, 0 where it is unknown, and SKY where there is no surface."""
