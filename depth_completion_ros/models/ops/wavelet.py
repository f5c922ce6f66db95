"""One level of the stationary wavelet transform, periodic as in PyWavelets."""

import pywt
import torch
from torch import Tensor

from depth_completion_ros.errors import InputError

BANDS = ("LL", "LH", "HL", "HH")


def build_band_filters(name: str) -> Tensor:
    """Return (2, 4, k) taps of the wavelet `name`: each band's vertical filter, then its horizontal one."""
    if name not in pywt.wavelist(kind="discrete"):
        raise InputError(f"unknown wavelet {name!r}: use a discrete PyWavelets name such as haar or db2")
    wavelet = pywt.Wavelet(name)
    low, high = wavelet.dec_lo, wavelet.dec_hi
    return torch.tensor([[low, high, low, high], [low, low, high, high]])


def apply_stationary_wavelet(x: Tensor, filters: Tensor) -> Tensor:
    """Return sub-band t of x[:, t], for `x` (N, 4, C, H, W). An axis 1 of size 1 broadcasts to all bands."""
    length = int(filters.shape[-1])
    for axis, taps in zip((3, 4), filters[..., None, None, None], strict=True):
        shifts = [(j - length // 2) % int(x.shape[axis]) for j in range(length)]
        shifted = [x.roll(shift, axis) if shift else x for shift in shifts]
        x = shifted[0] * taps[:, 0]
        for j in range(1, length):
            x = x.addcmul(shifted[j], taps[:, j])
    return x
