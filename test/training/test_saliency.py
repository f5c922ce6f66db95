import json

import cv2
import numpy as np
import pytest
import torch

pytest.importorskip("timm")
pytest.importorskip("py_sod_metrics")

from depth_completion_ros.cli.main import main
from depth_completion_ros.errors import InputError
from depth_completion_ros.training.recipe import load_recipe
from depth_completion_ros.training.saliency.network import SaliencyConfig, SaliencyNetwork
from depth_completion_ros.training.trainer import train_network


def write_shapes(root, count, seed):
    """Write `count` frames with two identical discs, of which the nearer one is salient."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        image, depth, mask = np.full((3, 64, 64), 0, np.uint8)
        for column, is_salient in zip(rng.permutation([16, 48]), (True, False), strict=True):
            disc = ((int(column), int(rng.integers(16, 48))), 13, 255, -1)
            for canvas in (image, depth, mask) if is_salient else (image,):
                cv2.circle(canvas, *disc)
        for name, array in (("RGB/{}.jpg", image), ("depth/{}.png", depth), ("GT/{}.png", mask)):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(root / name.format(index)), array)
    return root


def test_saliency_recipe_learns_salient_shape_from_depth(tmp_path, capsys):
    overrides = [
        "model.backbone=test_resnet",
        "model.pretrained=false",
        "model.channels=8",
        "data.crop=[64,64]",
    ]
    overrides += [
        "optimiser.lr=4e-2",
        "schedule.steps=50",
        "validation.times=1",
        "log.tensorboard=false",
        "device=cpu",
    ]
    data = [f"data.root={write_shapes(tmp_path / 'train', 40, 0)}", f"out={tmp_path / 'run'}"]
    summary = train_network(load_recipe("saliency", overrides + data))
    test_root = write_shapes(tmp_path / "test", 6, 1)
    with pytest.raises(SystemExit) as exit_info:
        main(["evaluate", str(test_root), "--model", summary["model"], "--device", "cpu", "--json"])
    assert exit_info.value.code == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    for metrics in (summary["after"], result["methods"]["dgdf-a"]):
        # Marking both discs, the best possible without depth, has an F-measure of 0.57.
        assert min(metrics["f_measure"], metrics["s_measure"], metrics["e_measure"]) > 0.75
        assert metrics["mae"] < 0.08


def test_paper_network_has_two_resnet50_backbones_and_four_64_channel_levels():
    network = SaliencyNetwork(SaliencyConfig(pretrained=False)).eval()
    for encoder in (network.image_encoder, network.depth_encoder):
        assert sum(parameter.numel() for parameter in encoder.backbone.parameters()) == 23_508_032
    with torch.no_grad():
        levels = network.depth_encoder(torch.rand(1, 1, 64, 64))
    assert [tuple(level.shape[1:3]) for level in levels] == [(64, 16), (64, 8), (64, 4), (64, 2)]


@pytest.mark.parametrize(
    "fusion", ["none", "add", "concat", "guidenet", "dgdf-a", "dgdf-b", "dgdf-b-channel"]
)
def test_every_fusion_except_none_uses_depth(fusion):
    torch.manual_seed(0)
    network = SaliencyNetwork(SaliencyConfig("test_resnet", False, 8, fusion))
    depth = torch.rand(2, 1, 45, 67, requires_grad=True)
    logits = network(torch.rand(2, 3, 45, 67), depth)
    logits.square().sum().backward()
    assert logits.shape == depth.shape
    assert depth.grad is None if fusion == "none" else depth.grad.any()


def test_unknown_backbone_error_names_it():
    with pytest.raises(InputError, match="resnet5 is not one of timm's"):
        SaliencyNetwork(SaliencyConfig(backbone="resnet5"))
