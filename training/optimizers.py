"""Optimizers whose learning rate and skip flag are tensors, so that a step can be captured."""

import torch
from torch import Tensor, nn

from depth_completion_ros.inference.backends.device import has_fast_bf16
from depth_completion_ros.training.config import OptimizerConfig

MUON_MOMENTUM = 0.95
MUON_MIN_SIDE = 16
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Optimizer:
    """Adam, AdamW, or Muon for the hidden matrices with AdamW for the rest.

    A step uses the 0-dimensional `lr`, and changes nothing while `skip` is 1.
    """

    def __init__(
        self, parameters: dict[str, nn.Parameter], config: OptimizerConfig, capturable: bool
    ) -> None:
        device = next(iter(parameters.values())).device
        self.lr, self.skip = torch.zeros((), device=device), torch.zeros((), device=device)
        matrices = {k: v for k, v in parameters.items() if config.name == "muon" and _is_muon_matrix(k, v)}
        self._adam_parameters = {name: value for name, value in parameters.items() if name not in matrices}
        # Launches dominate on a GPU and padding on a CPU, so only a CPU has one batch per shape.
        groups: dict[object, dict[str, nn.Parameter]] = {}
        for name, matrix in matrices.items():
            groups.setdefault(matrix.shape if device.type == "cpu" else None, {})[name] = matrix
        self._muons = [Muon(group, config.weight_decay) for group in groups.values()]
        self._momenta = {name: value for muon in self._muons for name, value in muon.momenta.items()}
        self._adam = (torch.optim.Adam if config.name == "adam" else torch.optim.AdamW)(
            self._adam_parameters.values(),
            lr=self.lr,
            betas=config.betas,
            weight_decay=config.weight_decay,
            fused=True,
            capturable=capturable,
        )
        self._adam.found_inf = self.skip  # type: ignore[attr-defined]  # the hook that GradScaler uses

    def step(self) -> None:
        self._adam.step()
        for muon in self._muons:
            muon.step(self.lr, self.skip)

    def get_state(self) -> dict[str, Tensor]:
        """Moments by `parameter/moment`."""
        state = {f"{name}/muon": value for name, value in self._momenta.items()}
        for name, parameter in self._adam_parameters.items():
            state |= {f"{name}/{key}": value for key, value in self._adam.state.get(parameter, {}).items()}
        return state

    def load_state(self, state: dict[str, Tensor]) -> None:
        for key, value in state.items():
            name, moment = key.split("/")
            if moment == "muon":
                self._momenta[name].copy_(value)
                continue
            parameter = self._adam_parameters[name]
            # The fused optimizer needs each moment in its parameter's memory layout.
            like = self.lr if moment == "step" else parameter
            self._adam.state[parameter][moment] = torch.empty_like(like).copy_(value)


def _is_muon_matrix(name: str, weight: Tensor) -> bool:
    is_matrix = weight.ndim >= 2 and name.endswith("weight") and not name.startswith("head")
    return is_matrix and min(len(weight), weight[0].numel()) >= MUON_MIN_SIDE


class Muon:
    """Nesterov momentum, orthogonalized by Newton-Schulz steps and scaled to the size of AdamW's update.

    All matrices go through those steps as one zero-padded batch, which takes a few dozen kernels however
    many there are; timm's Muon launches as many for each matrix, and has no skip flag.
    Momentum and updates are flat vectors that follow each parameter's memory layout.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], weight_decay: float) -> None:
        self._parameters: list[Tensor] = list(parameters.values())
        self._weight_decay = weight_decay
        device = self._parameters[0].device
        total = sum(parameter.numel() for parameter in self._parameters)
        self._momentum = torch.zeros(total, device=device)
        self.momenta = dict(zip(parameters, self._unflatten(self._momentum), strict=True))

        indices = [part.reshape(len(part), -1) for part in self._unflatten(torch.arange(total))]
        indices = [matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in indices]
        shape = (len(indices), *(max(matrix.shape[axis] for matrix in indices) for axis in (0, 1)))
        gather = torch.full(shape, total)  # `total` indexes the padding zero
        for slot, matrix in zip(gather, indices, strict=True):
            slot[: matrix.shape[0], : matrix.shape[1]] = matrix
        scatter = torch.empty(total + 1, dtype=torch.long)
        scatter[gather.flatten()] = torch.arange(gather.numel())
        self._gather, self._scatter = gather.to(device), scatter[:total].to(device)
        # Matrices of one shape form a batch without a gather, since column order does not matter.
        self._has_one_shape = len({parameter.shape for parameter in self._parameters}) == 1
        self._is_tall = len(self._parameters[0]) > self._parameters[0][0].numel()
        self._scales = torch.tensor([0.2 * m.shape[1] ** 0.5 for m in indices], device=device)[:, None, None]
        self._dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32

    @torch.no_grad()
    def step(self, lr: Tensor, skip: Tensor) -> None:
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters)
        gradient = torch.cat([part.as_strided((part.numel(),), (1,)) for part in gradients])
        gradient = gradient.nan_to_num_(0, 0, 0).mul_(1 - skip)
        self._momentum.lerp_(gradient, (1 - MUON_MOMENTUM) * (1 - skip))
        batch = self._to_batch(gradient.lerp_(self._momentum, MUON_MOMENTUM))
        batch = (batch / (torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True) + 1e-12)).to(self._dtype)
        linear, cubic, quintic = NEWTON_SCHULZ
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = batch @ batch.mT
            batch = torch.baddbmm(
                batch, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), batch, beta=linear
            )
        rate = lr * (1 - skip)
        update = self._from_batch(batch.float().mul_(rate * self._scales))
        if self._weight_decay:
            torch._foreach_mul_(self._parameters, 1 - rate * self._weight_decay)
        torch._foreach_sub_(self._parameters, self._unflatten(update))

    def _to_batch(self, flat: Tensor) -> Tensor:
        if not self._has_one_shape:
            return nn.functional.pad(flat, (0, 1))[self._gather]
        batch = flat.view(len(self._parameters), len(self._parameters[0]), -1)
        return batch.mT if self._is_tall else batch

    def _from_batch(self, batch: Tensor) -> Tensor:
        if not self._has_one_shape:
            return batch.flatten()[self._scatter]
        return (batch.mT if self._is_tall else batch).flatten()

    def _unflatten(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self._parameters])
        return [part.as_strided(p.shape, p.stride()) for part, p in zip(parts, self._parameters, strict=True)]
