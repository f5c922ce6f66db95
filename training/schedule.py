"""Training progress and the learning rate schedule."""

import math
from collections import deque

from depth_completion_ros.errors import InputError
from depth_completion_ros.training.config import ScheduleConfig

TIMING_WINDOW_SIZE = 16


def compute_lr_factor(config: ScheduleConfig, progress: float) -> float:
    """Return the multiplier of the recipe's learning rate at `progress` in 0..1."""
    if progress < config.warmup:
        return max(progress / config.warmup, 0.01)
    if config.decay == "step":
        return config.decay_factor ** math.floor(progress * config.epochs / config.decay_epochs + 1e-9)
    remaining = max(0.0, (1 - progress) / (1 - config.warmup))
    factors = {"linear": remaining, "cosine": (1 - math.cos(math.pi * remaining)) / 2, "constant": 1.0}
    return config.floor + (1 - config.floor) * factors[config.decay]


class Schedule:
    """Tracks progress toward a step limit, a time budget or both, starting at `step` and `budget_used`.

    Each step consumes a fixed fraction of the budget, which `update_timing` corrects periodically. No step
    reads the clock, so processes that receive the same timing stay synchronized.
    """

    def __init__(
        self, config: ScheduleConfig, steps_per_epoch: float | None, step: int = 0, budget_used: float = 0.0
    ) -> None:
        self.max_steps = config.steps or math.inf
        if config.epochs:
            if steps_per_epoch is None:
                raise InputError("generated data has no epochs: set schedule.steps or schedule.seconds")
            self.max_steps = min(self.max_steps, math.ceil(config.epochs * steps_per_epoch))
        self.step = step
        self.budget_used = budget_used
        self._budget_s = config.seconds or math.inf
        self._budget_per_step = 0.0
        self._timings: deque[tuple[int, float]] = deque(maxlen=TIMING_WINDOW_SIZE)

    @property
    def progress(self) -> float:
        return min(1.0, max(self.step / self.max_steps, self.budget_used))

    @property
    def is_finished(self) -> bool:
        return self.progress >= 1

    def advance_step(self) -> None:
        self.step += 1
        self.budget_used += self._budget_per_step

    def update_timing(self, elapsed_s: float, is_steady_state: bool = True) -> float | None:
        """Distribute the remaining schedule over the steps that fit in the remaining time.

        Returns the recent seconds per step, or None before the second call with `is_steady_state`.
        """
        if is_steady_state:
            self._timings.append((self.step, elapsed_s))
        step_s = None
        if len(self._timings) > 1:
            first_step, first_s = self._timings[0]
            step_s = (elapsed_s - first_s) / (self.step - first_step)
        if elapsed_s >= self._budget_s:
            self.budget_used = 1.0
        elif step_s is not None:
            self._budget_per_step = (1 - self.budget_used) * step_s / (self._budget_s - elapsed_s)
        return step_s
