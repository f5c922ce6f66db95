"""The channels-last layout that the kernels read and write."""

from torch import Tensor


def allocate_channels_last(like: Tensor, channels: int) -> Tensor:
    """Allocate (N, `channels`, H, W), with the other dimensions, dtype and device of `like`."""
    return like.new_empty(len(like), *like.shape[2:], channels).permute(0, 3, 1, 2)


def to_channels_last(x: Tensor) -> Tensor:
    """Return `x` (N, C, H, W) with adjacent channels and a constant pixel stride, copying only if needed."""
    pixel_stride = x.stride(3)
    if x.stride(1) == 1 and x.stride(2) == x.shape[3] * pixel_stride and pixel_stride >= x.shape[1]:
        return x
    return allocate_channels_last(x, x.shape[1]).copy_(x)
