import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.distributed import DistributedContext
from depth_completion_ros.training.losses import DEPTH_LOSSES
from depth_completion_ros.training.recipe import load_recipe
from depth_completion_ros.training.step import TrainStep
from depth_completion_ros.training.task import make_task


def create_train_step(device, *overrides):
    losses = [f"loss.{name}=0.1" for name in DEPTH_LOSSES]
    recipe = load_recipe(
        "comparison", [*losses, "optimiser.ema=0.9", "optimiser.weight_decay=0.01", *overrides]
    )
    task = make_task(recipe)
    torch.manual_seed(0)
    return TrainStep(
        task.build_network(), task.compute_losses, recipe, DistributedContext(torch.device(device))
    )


def generate_batch(device):
    target = 5 + 10 * torch.rand(2, 1, 32, 64)
    parts = torch.rand(2, 3, 32, 64), target * (torch.rand_like(target) < 0.1), target
    return Batch(*(part.to(device) for part in parts))


def test_train_step_uses_no_data_dependent_operator():
    operators = set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator)
            return operator(*args, **kwargs or {})

    train_step = create_train_step("cpu")
    train_step(generate_batch("cpu"), 0, 1e-3)
    with OperatorRecorder():
        train_step(generate_batch("cpu"), 1, 1e-3)
    assert torch.ops.aten.convolution_backward.default in operators
    assert not [operator for operator in operators if torch.Tag.data_dependent_output in operator.tags]
    assert not operators & {torch.ops.aten.nonzero.default, torch.ops.aten.masked_select.default}


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", ["false", "true"])
def test_captured_step_matches_eager_step(compiled):
    losses = []
    for options in (["speed.graph=false"], ["speed.graph=true", f"speed.compile={compiled}"]):
        train_step = create_train_step("cuda", "speed.precision=fp32", *options)
        for step in range(12):
            train_step(generate_batch("cuda"), step, 1e-4 * step)
        means, nonfinite = train_step.read_losses()
        assert nonfinite == 0
        losses.append(means)
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
