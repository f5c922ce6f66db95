"""Tests each guided filter against a per-pixel reference implementation of its equation."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.guidance import GUIDANCE
from depth_completion_ros.training.guidance_costs import measure_guidance_costs

CHANNELS = 4
GUIDE_CHANNELS = 8
BASIS_COUNT = 3


def expand_filter(name, module, generated, guide, tap_count):
    """Return W[offset, output channel, input channel] at one pixel, from the values generated there."""
    if name == "naive":
        return generated.view(tap_count, CHANNELS, CHANNELS)
    if name == "guidenet":
        mix = module.excite.weight @ F.leaky_relu(module.squeeze.weight @ guide.mean((1, 2)), 0.1)
        return mix.view(CHANNELS, CHANNELS) * generated.view(tap_count, 1, CHANNELS)
    if name == "dgdf-a":
        return torch.diag_embed(
            generated.view(BASIS_COUNT, tap_count).T @ module.component.view(BASIS_COUNT, CHANNELS)
        )
    if name == "dgdf-b":
        return torch.diag_embed(generated[:, None] * module.component.view(tap_count, CHANNELS))
    return torch.diag_embed(generated * module.component.view(CHANNELS, tap_count).T)


def apply_reference_filter(name, module, depth, guide, size):
    output = torch.zeros_like(depth)
    batch_size, _, height, width = depth.shape
    for n, y, x in itertools.product(range(batch_size), range(height), range(width)):
        generated = module.generate.weight[:, :, 0, 0] @ guide[n, :, y, x]
        weights = expand_filter(name, module, generated, guide[n], size * size)
        offsets = itertools.product(range(-(size // 2), size // 2 + 1), repeat=2)
        for weight, (dy, dx) in zip(weights, offsets, strict=True):
            if 0 <= y + dy < height and 0 <= x + dx < width:
                output[n, :, y, x] += weight @ depth[n, :, y + dy, x + dx]
    return output


def make_features(channels):
    return torch.randn(2, channels, 3, 5, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("name", ["naive", "guidenet", "dgdf-a", "dgdf-b", "dgdf-b-channel"])
def test_guided_filter_matches_equation_in_values_and_gradients(name, size):
    torch.manual_seed(0)
    module = GUIDANCE[name](
        CHANNELS, GUIDE_CHANNELS, NetworkConfig(filter_size=size, bases=BASIS_COUNT, batch_norm=False)
    ).double()
    depth, guide, output_gradient = (
        make_features(CHANNELS),
        make_features(GUIDE_CHANNELS),
        make_features(CHANNELS),
    )
    outputs = module.apply_filter(depth, guide), apply_reference_filter(name, module, depth, guide, size)
    torch.testing.assert_close(*outputs)
    inputs = [depth, guide, *module.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, output_gradient) for output in outputs))
    torch.testing.assert_close(module(depth, guide, depth), depth + outputs[1].relu())


def test_add_and_concat_match_equations():
    torch.manual_seed(0)
    depth, guide = make_features(CHANNELS), make_features(CHANNELS)
    config = NetworkConfig(batch_norm=False)
    torch.testing.assert_close(
        GUIDANCE["add"](CHANNELS, CHANNELS, config)(depth, guide, depth), depth + guide
    )
    concat = GUIDANCE["concat"](CHANNELS, CHANNELS, config).double()
    depth_weight, guide_weight = concat.mix.conv.weight.chunk(2, 1)
    expected = F.conv2d(depth, depth_weight, concat.mix.conv.bias, padding=1) + F.conv2d(
        guide, guide_weight, padding=1
    )
    torch.testing.assert_close(concat(depth, guide, depth), expected.relu())


@pytest.mark.parametrize(("channels", "size"), [(64, 3), (32, 5)])
def test_measured_costs_match_paper_formulas(channels, size):
    rows = {row["module"]: row for row in measure_guidance_costs(channels, 40, 56, size)}
    assert rows.keys() == GUIDANCE.keys()
    for name in ("naive", "guidenet", "dgdf-a", "dgdf-b"):
        row, paper = rows[name], rows[name]["paper"]
        assert row["parameters"] == paper["parameters"]
        assert row["flops"] == pytest.approx(paper["flops"], rel=0.04)
        # The paper omits the feature map between GuideNet's two stages.
        intermediate_size = channels * 40 * 56 if name == "guidenet" else 0
        assert row["memory"] == pytest.approx(paper["memory"] + intermediate_size, rel=0.001)
