"""One optimization step that never waits for the GPU, and can be replayed as a single CUDA graph."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from depth_completion_ros.inference.backends.device import has_fast_bf16
from depth_completion_ros.models.network import DepthNetwork
from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.training.distributed import DistributedContext
from depth_completion_ros.training.networks import get_distilled_layers
from depth_completion_ros.training.optimizers import Optimizer

STARTUP_STEPS = 3
"""Compilation, cuDNN's search and the capture all happen within this many steps."""

LossTerms = Callable[[Any, Batch, tuple[str, ...]], Tensor]
"""(network, batch, names) -> the unweighted terms as one vector."""


class Objective(nn.Module):
    """The network with its loss, as one module to compile or distribute."""

    def __init__(self, network: nn.Module, terms: LossTerms, recipe: Recipe, device: torch.device) -> None:
        super().__init__()
        self.network = network
        self.terms = terms
        self.names = tuple(name for name, weight in recipe.loss.items() if weight)
        self.weights = torch.tensor([recipe.loss[name] for name in self.names], device=device)
        self.blank_image = recipe.data.blank_image

    def forward(self, image: Tensor, sparse: Tensor, target: Tensor) -> Tensor:
        """The weighted sum, followed by each term."""
        batch = Batch(torch.zeros_like(image) if self.blank_image else image, sparse, target)
        terms = self.terms(self.network, batch, self.names)
        return torch.cat([(terms * self.weights).sum()[None], terms])


class TrainStep:
    """Owns the optimizer, the averaged weights and the running sums, all on the device."""

    def __init__(
        self, network: nn.Module, terms: LossTerms, recipe: Recipe, context: DistributedContext
    ) -> None:
        device, speed = context.device, recipe.speed
        cuda = device.type == "cuda"
        self.config = recipe.optimiser
        self.device = device
        self.bf16 = speed.precision == "bf16" or (speed.precision == "auto" and has_fast_bf16(device))
        self.compiled = speed.compile and cuda
        self.graphed = speed.graph and cuda and context.world_size == 1
        self._layout = (
            torch.channels_last if speed.channels_last and (cuda or self.bf16) else torch.contiguous_format
        )
        if cuda:
            torch.backends.cudnn.benchmark = speed.autotune

        self.network = network.to(device, memory_format=self._layout).train()  # type: ignore[call-overload]
        for module in network.modules():
            if self.config.freeze_norm and isinstance(module, _BatchNorm):
                module.eval()
        objective = Objective(network, terms, recipe, device)
        self.names = ("loss", *objective.names)
        self._objective: Callable[..., Tensor] = objective
        if context.world_size > 1:
            # The error head has no gradient under a loss without the Laplace term.
            self._objective = DistributedDataParallel(objective, find_unused_parameters=True)
        if self.compiled:
            self._objective = torch.compile(self._objective, dynamic=False)

        self.parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self.average = {k: v.detach().clone() for k, v in self.parameters.items() if self.config.ema}
        self._average_rate = torch.zeros((), device=device)
        self.optimizer = Optimizer(self.parameters, self.config, capturable=self.graphed)
        self._encoder_parameters: list[Tensor] = []
        if isinstance(network, DepthNetwork) and self.config.encoder_rate != 1:
            self._encoder_parameters = list(get_distilled_layers(network).parameters())
        self._sums = torch.zeros(len(self.names) + 2, device=device)  # terms, finite steps, other steps
        self._step_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Batch | None = None
        self._stream = torch.cuda.Stream() if self.graphed else None

    @property
    def description(self) -> str:
        options = {
            "bf16": self.bf16,
            "fp32": not self.bf16,
            "compiled": self.compiled,
            "CUDA graph": self.graphed,
        }
        return ", ".join([str(self.device), *(name for name, enabled in options.items() if enabled)])

    def __call__(self, batch: Batch, step: int, lr: float) -> None:
        """Take optimization step number `step` on `batch`, with the learning rate `lr`."""
        self.optimizer.lr.fill_(lr)
        if self.average:
            # The average is short at first, so that a short run does not export its initial weights.
            self._average_rate.fill_(max(1 - self.config.ema, 9 / (10 + step)))
        if self.graphed:
            self._replay(batch)
        else:
            self._update(batch._replace(image=batch.image.contiguous(memory_format=self._layout)))
        self._step_count += 1

    def read_losses(self) -> tuple[dict[str, float], int]:
        """Mean losses and the number of non-finite steps since the last reading. Waits for the device."""
        *sums, finite, nonfinite = self._sums.tolist()
        self._sums.zero_()
        means = {name: total / finite for name, total in zip(self.names, sums, strict=True) if finite}
        return means, round(nonfinite)

    def get_final_weights(self) -> dict[str, Tensor]:
        """The state dict to validate and export."""
        return {**self.network.state_dict(), **self.average}

    def _update(self, batch: Batch) -> None:
        self.network.zero_grad(set_to_none=True)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            losses = self._objective(*batch)
        losses[0].backward()
        with torch.no_grad():
            parameters = list(self.parameters.values())
            norm = nn.utils.clip_grad_norm_(parameters, self.config.clip or math.inf)
            finite = torch.isfinite(norm + losses[0])
            skip = self.optimizer.skip.copy_(~finite)[None]
            before = [parameter.clone() for parameter in self._encoder_parameters]
            self.optimizer.step()
            if before:  # reverting part of a step equals a lower learning rate, for every optimizer
                torch._foreach_lerp_(self._encoder_parameters, before, 1 - self.config.encoder_rate)
            self._sums += torch.cat([torch.where(finite, losses, 0.0), 1 - skip, skip])
            if self.average:
                average = list(self.average.values())
                change = torch._foreach_sub(parameters, average)  # type: ignore[arg-type]
                torch._foreach_mul_(change, self._average_rate)
                torch._foreach_add_(average, change)

    def _replay(self, batch: Batch) -> None:
        if self._inputs is None:
            image = torch.empty_like(batch.image, memory_format=self._layout)
            self._inputs = Batch(image, *(torch.empty(part.shape, device=self.device) for part in batch[1:]))
        for buffer, part in zip(self._inputs, batch, strict=True):
            buffer.copy_(part)
        if self._step_count < STARTUP_STEPS - 1:
            # Warm-up steps on the capture stream allocate all lazily initialized state.
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._update(self._inputs)
            torch.cuda.synchronize()
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            self.network.zero_grad(set_to_none=True)
            # thread_local: a loader's thread may pin memory during the capture.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._update(self._inputs)
        self._graph.replay()
