import pytest
import torch

from depth_completion_ros import build_model
from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.guidance.grm import CrossStageModulation, FrequencyGuidedConv


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def make_features(channels):
    return torch.randn(2, channels, 7, 9, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"wavelet": "db2"},
        {"wavelet_gating": False},
        {"kernel_sizes": (3,)},
        {"kernel_sizes": (7, 3)},
        {"filtered_channels": (4,) * 5},
    ],
)
def test_fgdc_matches_equations_2_to_8_in_values_and_gradients(options):
    fgdc = FrequencyGuidedConv(6, 5, NetworkConfig(**options)).double()
    depth, guide = make_features(6), make_features(5)

    def compute_output_and_gradients(forward):
        out = forward(depth, guide)
        return out, *torch.autograd.grad(out.square().sum(), (depth, guide, *fgdc.parameters()))

    torch.testing.assert_close(compute_output_and_gradients(fgdc), compute_output_and_gradients(fgdc.literal))


def test_image_affects_fgdc_only_through_kernels_and_gates():
    fgdc = FrequencyGuidedConv(6, 5, NetworkConfig()).double()
    zeros = torch.zeros_like(make_features(6))
    assert torch.equal(fgdc(zeros, make_features(5)), fgdc(zeros, make_features(5)))
    depth = make_features(6)
    assert not torch.allclose(fgdc(depth, make_features(5)), fgdc(depth, make_features(5)))


@pytest.mark.parametrize(("spatial", "channel"), [(True, True), (True, False), (False, True)])
def test_modulation_matches_equations_9_and_10(spatial, channel):
    module = CrossStageModulation(
        6, NetworkConfig(spatial_attention=spatial, channel_attention=channel)
    ).double()
    refined, skip = make_features(6), make_features(6)
    joint = module.compress(torch.cat([refined, skip], 1))
    spatial_weights = module.spatial(joint.movedim(1, -1)).movedim(-1, 1).sigmoid() if spatial else 1
    channel_weights = module.channel(joint.mean((2, 3))).sigmoid()[..., None, None] if channel else 1
    torch.testing.assert_close(module(refined, skip), refined + spatial_weights * channel_weights * refined)


def test_paper_preset_has_published_parameter_count():
    with torch.device("meta"):
        parameter_count = sum(parameter.numel() for parameter in build_model("grm-paper").parameters())
    assert parameter_count == pytest.approx(36.3e6, rel=0.02)


@torch.no_grad()
def test_folding_batch_norm_preserves_output():
    network = build_model("default", batch_norm=True)
    image, sparse = torch.rand(2, 3, 33, 47), 20 * torch.rand(2, 1, 33, 47) * (torch.rand(2, 1, 33, 47) < 0.1)
    network(image, sparse)  # updates the running statistics
    folded = network.copy_for_inference(torch.device("cpu"), torch.float32)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(image, sparse), network.eval()(image, sparse), rtol=1e-4, atol=0)
