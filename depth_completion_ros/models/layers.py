"""The convolution and the residual block that every network is built from."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from depth_completion_ros.models.ops.convolution import add_and_activate, apply_convolution

NORM_MOMENTUM = 0.02
"""Small batches of diverse scenes have noisy statistics, so the running statistics span about 100 batches."""


class Conv(nn.Module):
    """A convolution from `in_width` to `width` channels, with optional batch norm, shortcut and ReLU."""

    def __init__(
        self, in_width: int, width: int, size: int = 3, stride: int = 1, norm: bool = False, relu: bool = True
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_width, width, size, stride, size // 2, bias=not norm)
        self.norm = nn.BatchNorm2d(width, momentum=NORM_MOMENTUM) if norm else None
        self.relu = relu
        # Initializing a weight on the meta device would import torch's compiler, which is slow.
        if not self.conv.weight.is_meta:
            nn.init.kaiming_normal_(self.conv.weight, nonlinearity="relu" if relu else "linear")
        if self.conv.bias is not None:
            nn.init.zeros_(self.conv.bias)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if self.norm is not None:
            return add_and_activate(self.norm(self.conv(x)), shortcut, self.relu)
        conv = self.conv
        assert conv.bias is not None
        return apply_convolution(x, conv.weight, conv.bias, shortcut, conv.stride[0], self.relu)

    @torch.no_grad()
    def scale_weights(self, factor: float) -> "Conv":
        """Scale the initial output by `factor`, so that a residual branch starts close to the identity."""
        (self.conv if self.norm is None else self.norm).weight.mul_(factor)
        return self

    def fold_norm(self) -> None:
        """Fold the batch norm into the convolution, for inference."""
        if self.norm is not None:
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), None


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions and a shortcut. In training, they run with probability `survival`."""

    def __init__(self, channels: int, norm: bool, survival: float = 1.0) -> None:
        super().__init__()
        self.first = Conv(channels, channels, norm=norm)
        self.second = Conv(channels, channels, norm=norm).scale_weights(0.25)
        self.survival = survival

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.survival == 1:
            return self.second(self.first(x), x)
        branch = self.second.conv(self.first(x))
        if self.second.norm is not None:
            branch = self.second.norm(branch)
        return F.relu(x + branch * F.dropout(x.new_ones(len(x), 1, 1, 1), 1 - self.survival))
