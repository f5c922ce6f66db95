import numpy as np
import pytest
import torch

from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.models.checkpoint import load_checkpoint, save_checkpoint
from depth_completion_ros.models.guidance import GUIDANCE
from depth_completion_ros.models.presets import PRESETS, build_model


@pytest.mark.parametrize("name", PRESETS)
def test_preset_runs_forward_and_backward_on_odd_size_and_round_trips(name, tmp_path):
    torch.manual_seed(0)
    network = build_model(name).train()
    image = torch.rand(2, 3, 19, 37)
    sparse = (5 + 20 * torch.rand(2, 1, 19, 37)) * (torch.rand(2, 1, 19, 37) < 0.1)
    prediction = network.predict(image, sparse)
    assert prediction.depth.shape == prediction.log_error.shape == sparse.shape
    assert (prediction.depth > 0).all()
    (prediction.depth.log() + prediction.log_error).mean().backward()
    for key, parameter in network.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), key
    assert any(parameter.grad.any() for parameter in network.image_branch.parameters())

    path = tmp_path / "model.safetensors"
    save_checkpoint(network, path)
    loaded = load_checkpoint(path)
    path.unlink()
    assert loaded.config == network.config
    with torch.no_grad():
        assert torch.equal(loaded(image[:1], sparse[:1]), network.eval()(image[:1], sparse[:1]))


@pytest.mark.parametrize("guidance", GUIDANCE)
def test_completer_matches_torch_for_each_guidance(guidance, tmp_path):
    torch.manual_seed(0)
    shape = {"widths": (8,) * 5, "guide_widths": (4,) * 5, "stem_width": 4, "guided_levels": (0, 3)}
    blocks = {"encoder_blocks": (0, 0, 0, 0, 2), "guide_encoder_blocks": (0,) * 5}
    network = build_model("guidenet", guidance=guidance, **shape, **blocks).eval()
    network.head.scale_weights(20)
    save_checkpoint(network, tmp_path / "model.safetensors")
    image = torch.randint(256, (37, 51, 3), dtype=torch.uint8)
    sparse = (10 + torch.rand(37, 51)) * (torch.rand(37, 51) < 0.1)
    completer = DepthCompleter(tmp_path / "model.safetensors", "cpu")
    completer.backend_selector.backends = [
        backend for backend in completer.backend_selector.backends if backend.name == "CPU kernels in fp32"
    ]
    result = completer.complete(image.numpy(), sparse.numpy())
    with torch.no_grad():
        expected = network.predict(image.permute(2, 0, 1)[None] / 255, sparse[None, None])
    is_compared = (sparse == 0).numpy()
    np.testing.assert_allclose(result.dense[is_compared], expected.depth[0, 0][is_compared], rtol=1e-4)
