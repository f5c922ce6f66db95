"""`model: classical`: the non-learned pre-fill, with the interface of a network."""

import torch
from torch import Tensor, nn

from depth_completion_ros.models import prefill
from depth_completion_ros.models.head import Prediction, compute_local_extrema
from depth_completion_ros.models.ops.windows import average_pool, resize_bilinear


class ClassicalModel(nn.Module):
    """The geometric mean of the push-pull fill and the ring interpolation. It ignores the image.

    The predicted error grows with their disagreement, and with the local range and curvature of the depth.
    """

    def predict(self, image: Tensor, sparse: Tensor) -> Prediction:
        """See `DepthNetwork.predict`."""
        inverse = prefill.invert_depth(prefill.pad_to_multiple(sparse, prefill.CELL_SIZE))
        measured, size = inverse.sign(), inverse.shape[2:]
        fill = prefill.fill_push_pull(inverse, measured)
        base = fill.log()
        linear = prefill.interpolate_rings(inverse, measured, fill).linear.log()
        offset = (resize_bilinear(linear, size) - base) * (1 - measured)
        nearest, farthest = compute_local_extrema(base)
        # On a plane, the midpoint of the local range equals the center value.
        curvature = (nearest + farthest - 2 * average_pool(base, prefill.CELL_SIZE, prefill.CELL_SIZE)).abs()
        local_error = resize_bilinear(0.03 * (nearest - farthest) + 0.2 * curvature, size)
        error = 0.005 + local_error + 0.25 * offset.abs()
        return Prediction((-base - 0.5 * offset).exp(), error.log()).crop_padding(sparse.shape[2:])

    def copy_for_inference(self, device: torch.device, dtype: torch.dtype) -> "ClassicalModel":
        """Return the model itself, which has no weights to convert."""
        return self
