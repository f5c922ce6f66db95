"""The process group of a training run: a single process, or those started by torchrun."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from depth_completion_ros.errors import InputError


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_primary(self) -> bool:
        """Whether this is the process that logs and writes files."""
        return self.rank == 0

    def get_shard_size(self, batch_size: int) -> int:
        """Return the number of samples per process for the global `batch_size`."""
        if batch_size % self.world_size:
            raise InputError(
                f"data.batch_size={batch_size} is not divisible among {self.world_size} processes"
            )
        return batch_size // self.world_size

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        """Return the elementwise maximum of `values` over all processes. Also acts as a barrier."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Select this process's device, and join the process group if WORLD_SIZE is greater than 1."""
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if device.type == "cuda":
        index = int(os.environ["LOCAL_RANK"]) if world_size > 1 else device.index or 0
        if index >= torch.cuda.device_count():
            raise InputError(f"there is no GPU {index}: start one process for each GPU of this machine")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if world_size == 1:
        yield DistributedContext(device)
        return
    if not distributed.is_available():
        raise InputError("this PyTorch build lacks torch.distributed: start one process, without torchrun")
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(device, distributed.get_rank(), world_size)
    finally:
        distributed.destroy_process_group()
