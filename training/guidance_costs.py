"""Parameters, FLOPs and memory of each guidance module: measured, and from the DGDF paper's formulas."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.guidance import GUIDANCE
from depth_completion_ros.models.guidance.simple import GuidedFilter
from depth_completion_ros.training.evaluation.tables import Table

_COLUMNS = {
    "parameters": ("parameters", 1, 0),
    "flops": ("GFLOP", 1e9, 3),
    "memory": ("memory, MiB", 2**20 / 4, 2),
}
"""Heading, divisor and decimals. Memory is counted in values, and shown for fp32."""


def measure_guidance_costs(
    channels: int = 64, height: int = 128, width: int = 128, size: int = 3
) -> list[dict[str, Any]]:
    """Measure each module on (1, `channels`, `height`, `width`) inputs, with filters of `size` x `size`.

    Each row has `module`, `parameters`, `flops`, `memory`, and the same costs under `paper`, or None.
    A guided filter is measured without its normalization and shortcut, as in the paper. Memory is the number
    of values saved for the backward pass, excluding weights, inputs and padded copies of inputs.
    """
    config = NetworkConfig.from_options({"filter_size": size, "batch_norm": False})
    paper_costs = compute_paper_costs(height * width, channels, size, config.bases)
    shape = (1, channels, height, width)
    costs = {name: _measure_module(cls(channels, channels, config), shape) for name, cls in GUIDANCE.items()}
    return [{"module": name, **cost, "paper": paper_costs.get(name)} for name, cost in costs.items()]


def compute_paper_costs(n: int, c: int, k: int, m: int) -> dict[str, dict[str, float]]:
    """Return the costs of generating and applying k x k filters, for n pixels, c channels and m bases."""
    taps = k * k
    excitation = NetworkConfig.squeeze * (c**2 + c**3)
    costs = {
        "naive": (c**3 * taps, 2 * n * c**3 * taps + 2 * n * c**2 * taps, n * c**2 * taps),
        "guidenet": (
            c**2 * taps + excitation,
            2 * n * c**2 * taps + 2 * excitation + 2 * n * c * taps + 2 * n * c**2,
            n * c * taps + c**2,
        ),
        "dgdf-a": (c * taps * m + c * m, 4 * n * c * taps * m + 2 * n * c * m, n * taps * m + n * c * m),
        "dgdf-b": (2 * c * taps, 2 * n * c * taps + 3 * n * c * taps, n * taps),
    }
    return {name: dict(zip(_COLUMNS, values, strict=True)) for name, values in costs.items()}


def build_cost_table(costs: list[dict[str, Any]]) -> Table:
    """Tabulate the result of `measure_guidance_costs`."""
    headings = [text for heading, _, _ in _COLUMNS.values() for text in (heading, "paper's")]
    rows = []
    for row in costs:
        cells = [
            f"{source[key] / divisor:,.{decimals}f}" if source else ""
            for key, (_, divisor, decimals) in _COLUMNS.items()
            for source in (row, row["paper"])
        ]
        rows.append([row["module"], *cells])
    return Table("Guidance modules", ["module", *headings], rows)


def _measure_module(module: torch.nn.Module, shape: tuple[int, ...]) -> dict[str, int]:
    module = module.to("meta")  # allocates nothing: the naive filter would not fit in memory
    depth, guide, skip = (torch.empty(shape, device="meta", requires_grad=True) for _ in range(3))
    saved_tensors: dict[int, Tensor] = {}

    def record_saved_tensor(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        if not base.is_leaf and "ConstantPad" not in base.grad_fn.name():  # type: ignore[union-attr]
            saved_tensors[id(base)] = base
        return tensor

    aten = torch.ops.aten
    formulas = {
        aten.mul: _count_elementwise_flops,
        aten.add: _count_elementwise_flops,
        aten.sum: _count_sum_flops,
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with counter, torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        if isinstance(module, GuidedFilter):
            module.apply_filter(depth, guide)
        else:
            module(depth, guide, skip)
    return {
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "flops": counter.get_total_flops(),
        "memory": sum(tensor.numel() for tensor in saved_tensors.values()),
    }


def _count_sum_flops(shape: torch.Size, *_axes: Any, out_shape: torch.Size, **_options: Any) -> int:
    return math.prod(shape) - math.prod(out_shape)


def _count_elementwise_flops(*_shapes: Any, out_shape: torch.Size, **_options: Any) -> int:
    return math.prod(out_shape)
