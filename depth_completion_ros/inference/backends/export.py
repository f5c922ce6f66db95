"""The graph that `depth-completion export` writes."""

from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor, nn

from depth_completion_ros.inference.backends.agreement import MapDifference, generate_probe_frame
from depth_completion_ros.inference.backends.onnx import OnnxSession, export_to_onnx
from depth_completion_ros.inference.backends.registry import CPU, Size
from depth_completion_ros.inference.estimator import Estimator, Model
from depth_completion_ros.inference.postprocessing.masking import mask_depth
from depth_completion_ros.inference.postprocessing.thresholds import MIN_CONFIDENCE
from depth_completion_ros.models.ops.dispatch import use_reference_ops

OUTPUTS = ("depth", "dense", "confidence")


@dataclass(frozen=True)
class Agreement:
    """Differences between the graph and PyTorch on a generated frame."""

    mean_relative_depth: float
    mean_confidence: float
    masked_differently: float
    """A fraction of the pixels."""

    def is_within_tolerance(self, half: bool) -> bool:
        tolerance = 2e-3 if half else 1e-4
        return all(
            value < tolerance * factor for value, factor in zip(astuple(self), (1, 5, 10), strict=True)
        )


class _MaskedEstimator(nn.Module):
    """The estimator, with the masking that the completer does on the host."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        self.estimator = Estimator(model.copy_for_inference(CPU, dtype))

    def forward(self, image: Tensor, sparse: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sparse = torch.where((sparse > 0) & (sparse < torch.inf), sparse, 0.0)
        dense, selected, confidence = self.estimator.estimate_batch(image, sparse, thresholds[1])
        return mask_depth(dense, selected, confidence, sparse, thresholds[0])


def export_model(model: Model, size: Size, half: bool) -> tuple[bytes, Agreement]:
    """Export the graph for `size` (height, width), and compare it with fp32. `half` makes the trunk fp16."""
    image, sparse, radius = generate_probe_frame(size)
    inputs = {
        "image": torch.tensor(image).permute(2, 0, 1)[None].contiguous() / 255,
        "sparse": torch.tensor(sparse)[None, None],
        "thresholds": torch.tensor([MIN_CONFIDENCE, radius]),
    }
    graph = export_to_onnx(_MaskedEstimator(model, torch.float16 if half else torch.float32), inputs, OUTPUTS)
    actual = OnnxSession(graph, "CPUExecutionProvider", {}).run(
        {name: x.numpy() for name, x in inputs.items()}
    )
    with torch.no_grad(), use_reference_ops():
        expected = [x.numpy() for x in _MaskedEstimator(model, torch.float32)(**inputs)]
    difference = MapDifference.compute((actual[1], actual[2]), (expected[1], expected[2]))
    return graph, Agreement(*difference, float((np.isnan(actual[0]) != np.isnan(expected[0])).mean()))
