"""The rules that select each pixel's published depth and its confidence, for any model.

A pixel's *surfaces* are the depths that the rings above and below it allow, as `surfaces.py` finds them. The
first rule that applies decides:

1. **Certain.** A supported pixel keeps its estimate if the expected error is small, it is no flying pixel,
   and either it lies on a surface or the model predicts almost no error.
2. **Patch.** A pixel of a region without returns takes the closest surface, if the estimate is smooth and
   near that surface, and the region is foreground or a small hole.
3. **Edge.** Any other supported pixel takes the closest surface if the estimate is near it, and otherwise the
   closest return within 3 pixels.
4. **Rejected.** The remaining pixels get a confidence below `MIN_CONFIDENCE`, or 0 without support.

Errors and tolerances are relative to depth, so the rules hold at any scale. `thresholds.py` lists the
confidence bands.
"""

import torch
from numba.extending import register_jitable
from torch import Tensor

from depth_completion_ros.inference.postprocessing.support import compute_support, upsample_cells
from depth_completion_ros.inference.postprocessing.surfaces import find_surfaces
from depth_completion_ros.inference.postprocessing.thresholds import (
    DECIDED_CONFIDENCE,
    MIN_CONFIDENCE,
    STRICT_CONFIDENCE,
)
from depth_completion_ros.models.head import Prediction
from depth_completion_ros.models.ops.fused import fuse_elementwise
from depth_completion_ros.models.ops.windows import max_filter
from depth_completion_ros.models.prefill import invert_depth

HALF_CONFIDENCE_ERROR = 0.03
"""The expected error that gives a confidence of 0.5."""
EDGE_WEIGHT, MAX_EDGE_ERROR = 0.04, 0.06
"""The fraction of the depth range within 3 pixels that counts as expected error, and its limit."""
SURFACE_TOLERANCE = 0.02
"""An estimate within this of a surface lies on it. A flying pixel is farther than this from its neighbors."""
TRUSTED_ERROR = 0.015
"""An estimate with a smaller predicted error needs no surface. An untrained error head predicts more."""
MAX_INTERPOLATION_ERROR = 0.05
"""Up to this predicted error, rings that are only plausibly one surface are treated as one."""
SNAP_TOLERANCE, SNAP_ERROR_WEIGHT = 0.05, 0.7
"""An estimate is near a surface within the tolerance plus this fraction of the predicted error."""
MAX_PATCH_RANGE = 0.06
"""An estimate is smooth if its range within 3 pixels is below this."""


def apply_rules(
    prediction: Prediction, image: Tensor, sparse: Tensor, support_radius: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the depth in meters that the rules select, and its confidence from 0 to below 1.

    `image` is (N, 3, H, W) in 0..1, and `support_radius` is a scalar. The other maps are (N, 1, H, W), and
    `sparse` is in meters, 0 for no return. A certain or rejected pixel has exactly `prediction.depth`.
    """
    dense, log_error = prediction
    support = compute_support(sparse, support_radius)
    surfaces = find_surfaces(image, support, support_radius)
    cells = [upsample_cells(x, dense) for x in (support.mask, *surfaces)]
    inverse = dense.reciprocal()
    near_1, far_1 = max_filter(inverse, 1, 1), max_filter(dense, 1, 1)
    near_3, far_3 = max_filter(near_1, 2, 2), max_filter(far_1, 2, 2)
    extrema = near_1, far_1, near_3, far_3, max_filter(near_3, 4, 4), max_filter(far_3, 4, 4)
    returns = [max_filter(invert_depth(sparse), 1, 1)]
    returns += [max_filter(returns[0], radius, radius) for radius in (1, 2)]
    return _fused_rules(dense, log_error, dense / support.mean_depth_m, *extrema, *returns, *cells)


def _apply_pixel_rules(
    dense: Tensor, log_error: Tensor, normalized_depth: Tensor,
    near_1: Tensor, far_1: Tensor, near_3: Tensor, far_3: Tensor, near_7: Tensor, far_7: Tensor,
    return_1: Tensor, return_2: Tensor, return_3: Tensor, supported: Tensor,
    near_low: Tensor, near_high: Tensor, far_low: Tensor, far_high: Tensor,
    continuity: Tensor, min_patch_inverse: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Apply the rules to each pixel. Conditions are 0 or 1, and `torch.lerp` selects by them.

    `normalized_depth` is `dense` over the scene's mean depth. Within n pixels, `near_n` is the estimate's
    maximum inverse depth, `far_n` its maximum depth, and `return_n` the returns' maximum inverse depth. The
    arguments after `supported` are the fields of `Surfaces`.
    """
    inverse, predicted_error = torch.reciprocal(dense), torch.exp(torch.clamp(log_error, -9, 2))
    local_range = (far_3 - torch.reciprocal(near_3)) * inverse
    confidence = _compute_confidence(predicted_error, local_range, normalized_depth)
    ring = _select_closer(
        inverse, _select_closer(inverse, near_low, near_high), _select_closer(inverse, far_low, far_high)
    )
    between_rings = _select_closer(
        inverse, torch.clamp(inverse, near_low, near_high), torch.clamp(inverse, far_low, far_high)
    )

    residual = abs(torch.lerp(ring, between_rings, _is_positive(continuity - 0.75)) * dense - 1)
    is_confirmed = _is_positive(torch.maximum(SURFACE_TOLERANCE - residual, TRUSTED_ERROR - predicted_error))
    is_attached = _is_positive(SURFACE_TOLERANCE - _measure_step(inverse, near_1, far_1, near_7, far_7))
    is_certain = supported * is_confirmed * is_attached * _is_positive(confidence - STRICT_CONFIDENCE)

    is_continuous = _is_positive(
        continuity + 0.5 * _is_positive(MAX_INTERPOLATION_ERROR - predicted_error) - 0.75
    )
    surface = torch.lerp(ring, between_rings, is_continuous)
    tolerance = torch.clamp_max(SNAP_TOLERANCE + SNAP_ERROR_WEIGHT * predicted_error, 0.9)
    is_near = _is_positive(tolerance - abs(surface * dense - 1))
    is_patch = is_near * _is_positive(
        torch.minimum(MAX_PATCH_RANGE - local_range, 1 - min_patch_inverse * dense)
    )
    closest_return = torch.lerp(return_3, return_2, _is_positive(return_2 * dense))
    closest_return = torch.lerp(closest_return, return_1, _is_positive(return_1 * dense))
    is_edge = (1 - is_certain) * torch.maximum(is_near, _is_positive(closest_return * dense))
    is_decided = torch.lerp(is_patch, is_edge, supported)

    selected = torch.lerp(inverse, torch.lerp(closest_return, surface, is_near), is_decided)
    rejected_confidence = supported * MIN_CONFIDENCE * confidence
    uncertain_confidence = is_decided * DECIDED_CONFIDENCE + (1 - is_decided) * rejected_confidence
    return (
        is_decided * torch.reciprocal(selected) + (1 - is_decided) * dense,
        is_certain * confidence + (1 - is_certain) * uncertain_confidence,
    )


@register_jitable
def _compute_confidence(predicted_error: Tensor, local_range: Tensor, normalized_depth: Tensor) -> Tensor:
    """Return the confidence of an estimate, which is below 1 for any positive `predicted_error`."""
    error = predicted_error + torch.clamp_max(EDGE_WEIGHT * local_range, MAX_EDGE_ERROR)
    # Past the mean depth, the error tends toward absolute error, so that large errors in meters rank last.
    root = torch.sqrt(torch.clamp_min(normalized_depth, 1))
    return torch.reciprocal(1 + error * root * torch.sqrt(root) / HALF_CONFIDENCE_ERROR)


@register_jitable
def _measure_step(inverse: Tensor, near_1: Tensor, far_1: Tensor, near_7: Tensor, far_7: Tensor) -> Tensor:
    """Return the relative distance of a pixel from the closer of its nearest and its farthest neighbor.

    The slope that continues on both sides is subtracted, so that a grazing plane has no step.
    """
    min_inverse = torch.reciprocal(far_1)
    slope = torch.minimum(near_7 - near_1, min_inverse - torch.reciprocal(far_7)) / 6
    return (torch.minimum(near_1 - inverse, inverse - min_inverse) - slope) / inverse


@register_jitable
def _select_closer(value: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return whichever of `first` and `second` is closer to the positive `value`."""
    is_second = _is_positive((abs(first - value) - abs(second - value)) / value)
    return is_second * second + (1 - is_second) * first


@register_jitable
def _is_positive(x: Tensor) -> Tensor:
    """Return 1 where `x` is positive and 0 elsewhere, with the operators that a fused kernel has."""
    return torch.clamp(1e20 * x, 0, 1)


_fused_rules = fuse_elementwise(_apply_pixel_rules, output_count=2)
