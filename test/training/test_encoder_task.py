import pytest
import torch

from depth_completion_ros.errors import InputError
from depth_completion_ros.models.checkpoint import load_checkpoint
from depth_completion_ros.training.networks import build_initial_network
from depth_completion_ros.training.recipe import load_recipe
from depth_completion_ros.training.trainer import train_network

timm = pytest.importorskip("timm")


@pytest.fixture
def make_recipe(plain_dataset_root, tmp_path, monkeypatch):
    """A recipe factory whose teacher is a timm model without pretrained weights, to avoid a download."""
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **options: create_model(name, **options)
    )
    torch.manual_seed(0)
    overrides = [f"data.root={plain_dataset_root / 'image'}", f"out={tmp_path / 'run'}", "data.crop=[32,32]"]
    overrides += ["device=cpu", "log.tensorboard=false", "teacher=mobilenetv3_small_050", "schedule.steps=25"]
    return lambda *extra_overrides: load_recipe("encoder", [*overrides, *extra_overrides])


def test_distillation_trains_only_image_encoder(make_recipe):
    summary = train_network(make_recipe("optimiser.lr=0.02"))
    assert summary["losses"]["stride_2"] < 0.6
    torch.manual_seed(0)
    initial, distilled = build_initial_network(make_recipe()), load_checkpoint(summary["model"])
    changed_layers = {
        name.rsplit(".", name.count(".") - 2)[0]
        for name, value in distilled.named_parameters()
        if not torch.equal(value.half(), initial.get_parameter(name).half())
    }
    assert changed_layers == {f"image_branch.down.{level}" for level in range(4)}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("teacher=", "needs a teacher"),
        ("teacher=no_such_model", "cannot load"),
        ("model.stride=1", "stride=2"),
    ],
)
def test_distillation_rejects_invalid_teacher_or_network(make_recipe, override, message):
    with pytest.raises(InputError, match=message):
        train_network(make_recipe(override))
