"""The training loop."""

import copy
import json
import math
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from depth_completion_ros.errors import InputError
from depth_completion_ros.inference.backends.device import choose_device
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.training.distributed import DistributedContext, init_distributed
from depth_completion_ros.training.run_directory import RunDirectory, load_state
from depth_completion_ros.training.schedule import Schedule, compute_lr_factor
from depth_completion_ros.training.step import STARTUP_STEPS, TrainStep
from depth_completion_ros.training.task import make_task
from depth_completion_ros.utils.allocator import keep_scratch_memory
from depth_completion_ros.utils.extras import require_modules
from depth_completion_ros.utils.progress import JobMonitor
from depth_completion_ros.utils.signals import catch_stop_signals

SCRATCH_MIB = 2000
LOG_LINE_INTERVAL_S = 10.0


class TrainingAbortedError(InputError):
    """The run ended before the end of its schedule."""


def train_network(
    recipe: Recipe, resume: bool = False, started_s: float | None = None
) -> dict[str, Any] | None:
    """Run `recipe`, and return the content of its summary.json, or None on a non-primary process.

    `resume` continues from the state in `recipe.out`. The time budget counts from `started_s`, a value of
    `time.monotonic()` that defaults to now.
    """
    started_s = time.monotonic() if started_s is None else started_s
    if recipe.log.tensorboard:
        require_modules("log.tensorboard=true", "tensorboard")
    with init_distributed(choose_device(recipe.device)) as context:
        if context.device.type == "cpu":
            keep_scratch_memory(SCRATCH_MIB)
        return Trainer(recipe, context, resume, started_s).run_training()


class Trainer:
    """One process of a run. The constructor opens the data and restores the state, and writes nothing."""

    def __init__(self, recipe: Recipe, context: DistributedContext, resume: bool, started_s: float) -> None:
        self.recipe = recipe
        self.context = context
        self.resume = resume
        self.directory = RunDirectory(recipe.out)
        state_path, model_path = self.directory.state_path, self.directory.model_path
        state = load_state(state_path, recipe) if resume and state_path.exists() else None
        task_recipe = state.adapt_recipe(recipe) if state else recipe
        if resume and model_path.exists():  # its architecture holds even if the preset or `init` has changed
            task_recipe = replace(task_recipe, init=str(model_path), encoder="")
        self.task = make_task(task_recipe)
        self.directory.check_contents(resume)
        self.data = self.task.open_data(context)

        frame_count = self.data.frame_count
        position: dict[str, Any] = {"step": 0, "budget_used": 0.0, "seconds": 0.0}
        position |= state.position if state else {}
        self.record = position.get("record", {"nonfinite_steps": 0, "validations": 0, "frames": frame_count})
        if (saved_count := self.record.get("frames", frame_count)) != frame_count:
            raise InputError(f"cannot resume on {frame_count} training frames: the run had {saved_count}")
        steps_per_epoch = frame_count / recipe.data.batch_size if frame_count else None
        self.schedule = Schedule(recipe.schedule, steps_per_epoch, position["step"], position["budget_used"])

        torch.manual_seed(recipe.seed)
        network = self.task.build_network()
        self.eval_network = copy.deepcopy(network).to(context.device).eval()
        self.train_step = TrainStep(network, self.task.compute_losses, recipe, context)
        if state:
            state.restore_into(self.train_step)
        self.buffers = [buffer for buffer in network.buffers() if buffer.is_floating_point()]
        self.last_finite_buffers = [buffer.clone() for buffer in self.buffers]

        self.first_step = self.schedule.step
        self.resumed_at_s = position["seconds"]
        self.resumed_overtime_s = self.record.get("overtime_s", 0.0)
        self.started_s = started_s - self.resumed_at_s
        self.last_save_s = self.elapsed_s
        self.last_log_line_s = -math.inf
        self.monitor = JobMonitor("train" if context.is_primary else "")
        self.tensorboard: Any = None
        context.all_reduce_max([0])  # barrier: no process writes before all have checked the directory

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started_s

    def run_training(self) -> dict[str, Any] | None:
        """Train to the end of the schedule, and return the summary on the primary process."""
        with ExitStack() as stack:
            if self.context.is_primary:
                stack.enter_context(self.directory.acquire_lock(self.recipe, self.resume))
            if self.context.is_primary and self.recipe.log.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                purge_step = self.first_step + 1 if self.first_step else None
                writer = SummaryWriter(str(self.directory.path / "tensorboard"), purge_step=purge_step)
                self.tensorboard = stack.enter_context(writer)
            stack.enter_context(self.monitor)
            stop = stack.enter_context(catch_stop_signals())
            parameter_count = sum(parameter.numel() for parameter in self.train_step.parameters.values())
            self._log(
                f"training {parameter_count:,} parameters on {self.context.world_size} x "
                f"{self.train_step.description}, from step {self.first_step}, into {self.directory.path}"
            )
            if self.recipe.init and self.first_step == 0:
                self._validate("before")
            sync_interval = self.recipe.log.every if self.context.device.type == "cuda" else 1
            while not self.schedule.is_finished:
                lr = self._run_step()
                step_count = self.schedule.step - self.first_step
                is_sync_due = step_count <= STARTUP_STEPS or step_count % sync_interval == 0
                if is_sync_due or self.schedule.is_finished:
                    self._log_and_checkpoint(lr, stop.is_set())
            self._save_checkpoint()
            if self.schedule.step < self.schedule.max_steps < math.inf:
                self.record["steps_left_out"] = self.schedule.max_steps - self.schedule.step
                self._log(
                    f"the time budget ended after {self.schedule.step} of {self.schedule.max_steps} steps, "
                    "and the schedule was scaled to fit: set schedule.seconds=0 to run all steps"
                )
            self._validate("after")
            return self._write_summary(parameter_count) if self.context.is_primary else None

    def _run_step(self) -> float:
        """Run one optimization step without synchronizing with the device, and return its learning rate."""
        step = self.schedule.step
        try:
            batch = self.data.load_batch(step)
        except InputError:
            if step > self.first_step:
                self._save_checkpoint()  # so that the run can resume after the sample is repaired
            raise
        if not self.train_step.graphed or step == self.first_step:
            # Stochastic depth then depends only on the step, so no generator state needs saving.
            torch.manual_seed(hash((self.recipe.seed, self.context.rank, step)) % 2**63)
        lr = self.recipe.optimiser.lr * compute_lr_factor(self.recipe.schedule, self.schedule.progress)
        self.train_step(batch, step, lr)
        self.schedule.advance_step()
        return lr

    def _log_and_checkpoint(self, lr: float, stop_requested: bool) -> None:
        """Synchronize with the device, update the timing and log. Then validate, save or stop if due."""
        losses, local_nonfinite_count = self.train_step.read_losses()
        step_count = self.schedule.step - self.first_step
        now_s = self.elapsed_s
        local_status = now_s, now_s - self.last_save_s, local_nonfinite_count, stop_requested
        elapsed_s, unsaved_s, nonfinite_count, should_stop = self.context.all_reduce_max(local_status)
        self._handle_nonfinite_steps(int(nonfinite_count))
        if step_count <= STARTUP_STEPS:
            self._extend_budget_for_startup(elapsed_s, step_count)
        budget_elapsed_s = elapsed_s - self.record.get("overtime_s", 0)
        step_s = self.schedule.update_timing(budget_elapsed_s, step_count >= STARTUP_STEPS)
        timing = {} if step_s is None else {"step_ms": 1000 * step_s}
        self.record |= {"losses": losses, **timing}
        self._log_progress(losses | {"lr": lr} | timing, elapsed_s)
        if self.schedule.is_finished:
            return
        validations_due = math.floor(self.schedule.progress * self.recipe.validation.times)
        if validations_due > self.record["validations"]:
            self.record["validations"] = validations_due
            self._validate("latest")
        if should_stop or unsaved_s >= self.recipe.log.save_seconds:
            self._save_checkpoint()
        if should_stop:
            raise TrainingAbortedError(f"interrupted at step {self.schedule.step}: add --resume to continue")

    def _extend_budget_for_startup(self, elapsed_s: float, step_count: int) -> None:
        """Count loading and compilation as at most half of the remaining budget. The excess is overtime."""
        deadline_s = self.recipe.schedule.seconds + self.resumed_overtime_s
        excess_s = elapsed_s - (self.resumed_at_s + deadline_s) / 2
        if self.recipe.schedule.seconds and excess_s > 0:
            self.record["overtime_s"] = self.resumed_overtime_s + excess_s
        if step_count == STARTUP_STEPS:
            overtime_s = self.record.get("overtime_s")
            suffix = f", so the run will end {overtime_s:.0f} s over schedule.seconds" if overtime_s else ""
            self._log(f"startup finished at {elapsed_s:.0f} s{suffix}")

    def _handle_nonfinite_steps(self, nonfinite_count: int) -> None:
        """Roll back the batch norm statistics, which the steps that the optimizer skipped have updated."""
        backup = self.last_finite_buffers
        if self.buffers:
            torch._foreach_copy_(*((self.buffers, backup) if nonfinite_count else (backup, self.buffers)))
        if not nonfinite_count:
            return
        self.record["nonfinite_steps"] += nonfinite_count
        cause = f"non-finite loss or gradient by step {self.schedule.step}"
        if self.record["nonfinite_steps"] > self.recipe.optimiser.skip_nonfinite:
            raise TrainingAbortedError(
                f"{cause}; any checkpoint in {self.directory.path} predates it. "
                "Lower optimiser.lr, or set optimiser.clip or speed.precision=fp32"
            )
        self._log(f"{cause}: skipped {nonfinite_count} steps")

    def _validate(self, summary_key: str) -> None:
        if not self.context.is_primary or self.data.validate is None:
            return
        self.eval_network.load_state_dict(self.train_step.get_final_weights())
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=False):
            metrics, preview = self.data.validate(self.eval_network)
        if metrics:
            self.record.pop("latest", None)
            self.record[summary_key] = metrics
            self._write_scalars("validation", metrics)
            self._log(f"held-out error at step {self.schedule.step}: {format_metrics(metrics, 'median_mm')}")
        if preview is not None and self.tensorboard:
            self.tensorboard.add_image("validation", preview, self.schedule.step, dataformats="HWC")

    def _save_checkpoint(self) -> None:
        self.last_save_s = self.elapsed_s
        if not self.context.is_primary:
            return
        step, weights = self.schedule.step, self.train_step.get_final_weights()
        if not torch.stack([value.isfinite().all() for value in weights.values()]).all():
            raise TrainingAbortedError(f"non-finite weights at step {step}: lower optimiser.lr")
        position = {"step": step, "budget_used": self.schedule.budget_used, "seconds": self.last_save_s}
        self.directory.save_state(self.train_step, self.recipe, position | {"record": self.record})
        self.eval_network.load_state_dict(weights)
        notes = position | {"seed": self.recipe.seed}
        self.task.export_network(self.eval_network, self.directory.model_path, notes)

    def _write_summary(self, parameter_count: int) -> dict[str, Any]:
        summary = {"format": 1, "model": str(self.directory.model_path), "steps": self.schedule.step}
        summary |= {"seconds": self.elapsed_s, "seed": self.recipe.seed, "parameters": parameter_count}
        summary |= self.record
        write_atomically(self.directory.summary_path, json.dumps(summary, indent=2).encode(), durable=True)
        return summary

    def _log_progress(self, metrics: dict[str, float], elapsed_s: float) -> None:
        self._write_scalars("train", metrics)
        step, progress = self.schedule.step, self.schedule.progress
        if self.monitor.has_bar:
            self.monitor.update_progress(progress, 1, f"step {step}  {format_metrics(metrics, 'loss', 'lr')}")
        elif elapsed_s - self.last_log_line_s >= LOG_LINE_INTERVAL_S or progress >= 1:
            self.last_log_line_s = elapsed_s
            self._log(f"{elapsed_s:6.0f} s {progress:4.0%}  step {step}  {format_metrics(metrics)}")

    def _write_scalars(self, group: str, metrics: dict[str, float]) -> None:
        if self.tensorboard:
            for name, value in metrics.items():
                self.tensorboard.add_scalar(f"{group}/{name}", value, self.schedule.step)

    def _log(self, text: str) -> None:
        self.monitor.log("info", text)


def format_metrics(metrics: dict[str, float], *preferred_names: str) -> str:
    """Format the `preferred_names` of `metrics` on one line, or all of `metrics` if it has none of them."""
    names = [name for name in preferred_names if name in metrics] or list(metrics)
    return "  ".join(f"{name} {metrics[name]:.5g}" for name in names)
