"""Depth losses. All are fp32 with static shapes, so that a step can be compiled and captured.

Tensors are (B, 1, H, W). A target of 0 is unknown, and a negative target is sky.
A sample without targets contributes nothing.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GRADIENT_STRIDES = (1, 2, 4)
THIN_CELL_PX = 4
THIN_RADIUS_CELLS = 5
THIN_DEPTH_RATIO = 1.2
SKY_LOG_ERROR = 1.0
TYPICAL_LOG_ERROR = 0.01
_PIXEL_AXES = (1, 2, 3)


class Residuals(NamedTuple):
    """Per-pixel inputs of the loss terms. All but `sky` and `log_error` are 0 where there is no target."""

    valid: Tensor
    sky: Tensor
    target_m: Tensor
    difference_m: Tensor
    log_ratio: Tensor
    log_error: Tensor


def _average_batch(values: Tensor, valid: Tensor) -> Tensor:
    return values.sum() / valid.sum().clamp_min(1)


def _average_pixels(values: Tensor, valid: Tensor) -> Tensor:
    """Return each sample's mean over its `valid` pixels, as (B,)."""
    return values.sum(_PIXEL_AXES) / valid.sum(_PIXEL_AXES).clamp_min(1)


def _average_samples(per_sample: Tensor, valid: Tensor) -> Tensor:
    is_labeled = (valid.sum(_PIXEL_AXES) > 0).float()
    return _average_batch(per_sample * is_labeled, is_labeled)


def _average_balanced(values: Tensor, valid: Tensor) -> Tensor:
    """Average with equal weight for each labeled sample, regardless of its number of targets."""
    return _average_samples(_average_pixels(values, valid), valid)


def _normalize_by_depth(per_sample_m: Tensor, residuals: Residuals) -> Tensor:
    mean_depth_m = _average_pixels(residuals.target_m, residuals.valid).clamp_min(1e-3)
    return _average_samples(per_sample_m / mean_depth_m, residuals.valid)


def compute_relative_rmse(residuals: Residuals) -> Tensor:
    """Each sample's RMSE divided by its mean target depth."""
    mse = _average_pixels(residuals.difference_m.square(), residuals.valid)
    return _normalize_by_depth((mse + 1e-10).sqrt(), residuals)  # sqrt has no gradient at 0


def compute_log_gradient_loss(residuals: Residuals) -> Tensor:
    """L1 error of the log-depth differences between targets 1, 2 or 4 pixels apart in a row or column."""
    valid, log_ratio = residuals.valid, residuals.log_ratio
    terms = []
    for stride in GRADIENT_STRIDES:
        for axis in (2, 3):
            length = valid.shape[axis] - stride
            both_valid = valid.narrow(axis, 0, length) * valid.narrow(axis, stride, length)
            difference = log_ratio.narrow(axis, 0, length) - log_ratio.narrow(axis, stride, length)
            terms.append(_average_balanced(difference.abs() * both_valid, both_valid))
    return torch.stack(terms).mean()


def compute_thin_object_loss(residuals: Residuals) -> Tensor:
    """L1 error of log depth on thin objects, which have too few pixels to affect the other terms.

    A pixel is on a thin object if there is background within about 20 pixels to its left and to its right.
    """
    radius = THIN_RADIUS_CELLS
    cells_m = F.max_pool2d(residuals.target_m, THIN_CELL_PX, ceil_mode=True)
    window_max_m = F.max_pool2d(F.pad(cells_m, [radius, radius]), (1, radius), 1)
    background_m = torch.minimum(window_max_m[..., : -radius - 1], window_max_m[..., radius + 1 :])
    height, width = residuals.valid.shape[2:]
    background_m = F.interpolate(background_m, scale_factor=THIN_CELL_PX)[..., :height, :width]
    is_thin = residuals.valid * (background_m > THIN_DEPTH_RATIO * residuals.target_m)
    # The mean is over the batch, with pixels weighted as if all samples had the same number of targets.
    weight = is_thin / residuals.valid.mean(_PIXEL_AXES, keepdim=True).clamp_min(0.01)
    return _average_batch(residuals.log_ratio.abs() * weight, weight)


def compute_laplace_loss(residuals: Residuals) -> Tensor:
    """Negative log likelihood of the log-depth error under the predicted scale. Depth gets no gradient.

    Pixels are weighted by the square root of their predicted error. This keeps the optimum, and allocates
    the network's capacity to ranking large errors.
    """
    nll = _compute_laplace_nll(residuals.log_ratio.detach().abs() + 1e-4, residuals.log_error)
    weight = (residuals.log_error.detach() / 2).exp() / TYPICAL_LOG_ERROR**0.5
    return _average_balanced(nll * weight * residuals.valid, residuals.valid)


def compute_sky_loss(residuals: Residuals) -> Tensor:
    """Negative log likelihood of `SKY_LOG_ERROR` on sky pixels, so that low confidence masks the sky."""
    nll = _compute_laplace_nll(SKY_LOG_ERROR, residuals.log_error)
    return _average_balanced(nll * residuals.sky, residuals.valid + residuals.sky)


def _compute_laplace_nll(error: Tensor | float, log_scale: Tensor) -> Tensor:
    # Clamping the exponent prevents an overflow, which would give NaN even where the mask is 0.
    return error * (-log_scale).clamp_max(12).exp() + log_scale


DEPTH_LOSSES: dict[str, Callable[[Residuals], Tensor]] = {
    "mse": lambda r: _average_batch(r.difference_m.square(), r.valid),
    "l1": lambda r: _average_batch(r.difference_m.abs(), r.valid),
    "relative_rmse": compute_relative_rmse,
    "relative_mae": lambda r: _normalize_by_depth(_average_pixels(r.difference_m.abs(), r.valid), r),
    "log_l1": lambda r: _average_balanced(r.log_ratio.abs(), r.valid),
    "log_gradient": compute_log_gradient_loss,
    "thin": compute_thin_object_loss,
    "laplace": compute_laplace_loss,
    "sky": compute_sky_loss,
}
"""The terms by their key in a recipe's `loss` section."""


def compute_depth_losses(
    names: Iterable[str], depth_m: Tensor, log_error: Tensor, target_m: Tensor
) -> Tensor:
    """Return the unweighted terms `names` as one vector. `log_error` is the predicted log Laplace scale."""
    is_valid = target_m > 0
    depth_m = torch.where(is_valid, depth_m.float(), 1.0)
    filled_target_m = torch.where(is_valid, target_m, 1.0)
    residuals = Residuals(
        valid=is_valid.float(),
        sky=(target_m < 0).float(),
        target_m=torch.where(is_valid, target_m, 0.0),
        difference_m=depth_m - filled_target_m,
        log_ratio=(depth_m.clamp_min(1e-6) / filled_target_m).log(),
        log_error=log_error.float(),
    )
    return torch.stack([DEPTH_LOSSES[name](residuals) for name in names])
