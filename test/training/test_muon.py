import pytest
import torch
from torch import nn

from depth_completion_ros.training.config import OptimizerConfig
from depth_completion_ros.training.optimizers import Muon, Optimizer

SHAPES = {"wide.weight": (16, 8, 3, 3), "tall.weight": (40, 16, 1, 1), "linear.weight": (24, 20)}


def create_optimizer(layout=torch.contiguous_format):
    torch.manual_seed(0)
    values = {name: torch.randn(shape) for name, shape in (SHAPES | {"head.weight": (16, 16)}).items()}
    parameters = {
        k: nn.Parameter(v.to(memory_format=layout) if v.ndim == 4 else v) for k, v in values.items()
    }
    optimizer = Optimizer(parameters, OptimizerConfig(name="muon", weight_decay=0.1), capturable=False)
    optimizer.lr.fill_(0.01)
    return parameters, optimizer


def set_gradients(parameters):
    for parameter in parameters.values():
        parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batched_muon_matches_torch_muon(layout):
    parameters, optimizer = create_optimizer(layout)
    start = {name: parameters[name].detach().flatten(1).clone() for name in SHAPES}
    reference_parameters = {name: nn.Parameter(value.clone()) for name, value in start.items()}
    reference = torch.optim.Muon(
        reference_parameters.values(), lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        set_gradients(parameters)
        for name, reference_parameter in reference_parameters.items():
            reference_parameter.grad = parameters[name].grad.flatten(1).clone()
        optimizer.step()
        reference.step()
    for name, reference_parameter in reference_parameters.items():
        # torch orthogonalises in bf16.
        assert (parameters[name].flatten(1) - reference_parameter).norm() < 0.04 * (
            reference_parameter - start[name]
        ).norm()
    assert "head.weight/exp_avg" in optimizer.get_state()


def test_padded_muon_batch_matches_per_shape_batches():
    (grouped, optimizer), (batched, _) = create_optimizer(), create_optimizer(torch.channels_last)
    padded = Muon({name: batched[name] for name in SHAPES}, weight_decay=0.1)
    set_gradients(grouped)
    for name in SHAPES:
        batched[name].grad = torch.empty_like(batched[name]).copy_(grouped[name].grad)
    optimizer.step()
    padded.step(optimizer.lr, optimizer.skip)
    for name in SHAPES:
        torch.testing.assert_close(batched[name], grouped[name])


def test_skipped_step_leaves_parameters_and_state_unchanged():
    parameters, optimizer = create_optimizer()
    set_gradients(parameters)
    optimizer.step()
    before = {name: value.clone() for name, value in (parameters | optimizer.get_state()).items()}
    for parameter in parameters.values():
        parameter.grad.fill_(torch.nan)
    optimizer.skip.fill_(1)
    optimizer.step()
    torch.testing.assert_close(parameters | optimizer.get_state(), before, rtol=0, atol=0)
