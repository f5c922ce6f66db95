import math

import pytest
import torch

from depth_completion_ros.training.config import ScheduleConfig
from depth_completion_ros.training.losses import DEPTH_LOSSES, compute_depth_losses
from depth_completion_ros.training.recipe import load_recipe
from depth_completion_ros.training.schedule import Schedule, compute_lr_factor


def compute_terms(depth, log_error, target):
    return dict(zip(DEPTH_LOSSES, compute_depth_losses(DEPTH_LOSSES, depth, log_error, target), strict=True))


def test_losses_match_hand_computed_values():
    depth, target = torch.full((1, 1, 5, 5), 4.0), torch.zeros(1, 1, 5, 5)
    target[0, 0, 0, :2] = torch.tensor([2.0, 8.0])
    target[0, 0, 4, :2] = -1
    values = {
        name: value.item() for name, value in compute_terms(depth, torch.zeros_like(depth), target).items()
    }
    expected = {"mse": 10, "l1": 3, "relative_rmse": 10**0.5 / 5, "relative_mae": 0.6}
    # One of the six directions and strides has a pair of targets.
    expected |= {"log_l1": math.log(2), "log_gradient": math.log(4) / 6, "sky": 0.5, "thin": 0}
    expected["laplace"] = 10 * math.log(2)  # an error of 1 is predicted, 100 times the typical one
    assert values == pytest.approx(expected, rel=1e-3)


def test_thin_loss_includes_pole_and_excludes_wide_object():
    target = torch.full((1, 1, 9, 150), 30.0)
    target[..., 30:38], target[..., 90:] = 10, 5
    depth = torch.full_like(target, 20).requires_grad_()
    loss = compute_depth_losses(["thin"], depth, torch.zeros_like(target), target)[0]
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert torch.equal(depth.grad != 0, target == 10)


def test_losses_ignore_samples_without_targets():
    generator = torch.Generator().manual_seed(0)
    depth, log_error, target = (1 + torch.rand(2, 1, 8, 8, generator=generator) for _ in range(3))
    target[1] = 0
    depth.requires_grad_()
    expected = compute_terms(depth[:1], log_error[:1], target[:1])
    for name, value in compute_terms(depth, log_error, target).items():
        assert value.item() == pytest.approx(expected[name].item())
    empty_loss = sum(compute_terms(depth, log_error, torch.zeros_like(target)).values())
    empty_loss.backward()
    assert empty_loss == 0 and not depth.grad.any()


def test_losses_have_finite_gradients_for_perfect_prediction():
    depth = torch.full((1, 1, 8, 8), 3.0, requires_grad=True)
    sum(compute_terms(depth, torch.zeros(1, 1, 8, 8), depth.detach()).values()).backward()
    assert depth.grad.isfinite().all()


@pytest.mark.parametrize("log_error_offset", [-0.01, 0.01])
def test_laplace_gradient_points_to_true_error_and_skips_depth(log_error_offset):
    depth = torch.full((1, 1, 8, 8), 3 * math.exp(0.5), requires_grad=True)
    log_error = torch.full((1, 1, 8, 8), math.log(0.5) + log_error_offset, requires_grad=True)
    compute_depth_losses(["laplace"], depth, log_error, torch.full((1, 1, 8, 8), 3.0)).sum().backward()
    assert depth.grad is None
    assert (log_error.grad * log_error_offset > 0).all()


def test_grm_recipe_halves_learning_rate_every_10_of_45_epochs():
    config = load_recipe("grm-paper").schedule
    assert Schedule(config, steps_per_epoch=100).max_steps == 4500
    factors = [compute_lr_factor(config, step / 4500) for step in (0, 999, 1000, 2000, 3000, 4499)]
    assert factors == [1, 1, 0.5, 0.25, 0.125, 0.0625]


@pytest.mark.parametrize("decay", ["linear", "cosine"])
def test_warmup_and_decay_span_run(decay):
    config = ScheduleConfig(steps=1, warmup=0.2, decay=decay, floor=0.1)
    factors = [compute_lr_factor(config, progress) for progress in (0.1, 0.2, 0.6, 1)]
    assert factors == pytest.approx([0.5, 1, 0.55, 0.1])


def test_schedule_fits_remaining_time_after_slow_startup_and_speed_change():
    schedule = Schedule(ScheduleConfig(seconds=100), None)
    elapsed_s = 60.0
    halfway_s = None
    while not schedule.is_finished:
        schedule.advance_step()
        elapsed_s += 0.01 if elapsed_s < 85 else 0.02
        if schedule.step % 25 == 0:
            schedule.update_timing(elapsed_s)
        halfway_s = halfway_s or (elapsed_s if schedule.progress >= 0.5 else None)
    assert halfway_s == pytest.approx(80, abs=0.5)
    assert elapsed_s == pytest.approx(100, abs=0.5)
