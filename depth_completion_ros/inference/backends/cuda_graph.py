"""Runs the estimator on a GPU as one CUDA graph, for one size."""

import threading

import numpy as np
import torch

from depth_completion_ros.inference.backends.eager import Forward
from depth_completion_ros.inference.estimator import Maps

# A warm-up may synchronize the device, which would break a capture that another thread has begun.
_CAPTURE_LOCK = threading.Lock()


class GraphRunner:
    """A `Runner` for inputs of `size` (height, width). It reuses its pinned buffers for every frame."""

    def __init__(self, forward: Forward, size: tuple[int, int], device: torch.device) -> None:
        self._forward = forward  # It owns the weights that the graph reads.
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK, torch.inference_mode(False), torch.cuda.stream(self._stream):
            self._inputs = (
                torch.zeros(*size, 3, dtype=torch.uint8, device=device),
                torch.ones(size, device=device),
                torch.ones((), device=device),
            )
            # The weights were copied on the caller's stream.
            torch.cuda.synchronize(device)
            # Libraries choose algorithms and compile kernels at the first call, which a capture forbids.
            forward(*self._inputs)
            self._stream.synchronize()
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = forward(*self._inputs)
            self._uploads, self._downloads = (
                [torch.empty(x.shape, dtype=x.dtype, pin_memory=True) for x in tensors]
                for tensors in (self._inputs, self._outputs)
            )

    def __call__(self, image: np.ndarray, sparse: np.ndarray, radius: float) -> Maps:
        with torch.cuda.stream(self._stream):
            for value, pinned, buffer in zip(
                (image, sparse, radius), self._uploads, self._inputs, strict=True
            ):
                pinned.numpy()[...] = value
                buffer.copy_(pinned, non_blocking=True)
            self._graph.replay()
            for pinned, output in zip(self._downloads, self._outputs, strict=True):
                pinned.copy_(output, non_blocking=True)
        self._stream.synchronize()
        return self._downloads[0].numpy(), self._downloads[1].numpy()
