"""The estimator compiled by Inductor, in fp16 and with the FGDC kernel. Requires torch 2.8."""

import os
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import Tensor

from depth_completion_ros.inference.backends.agreement import generate_probe_frame
from depth_completion_ros.inference.backends.cuda_graph import GraphRunner
from depth_completion_ros.inference.backends.eager import EagerRunner
from depth_completion_ros.inference.backends.registry import CPU, Size
from depth_completion_ros.inference.estimator import Estimator, Model, Runner

# Layouts stay as the model chose them. Timing several variants of each kernel would repeat at every start.
_OPTIONS = {"layout_optimization": False, "triton.autotune_pointwise": False, "shape_padding": False}
# Inductor would otherwise point Triton at the temporary directory, which a reboot empties.
os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))


@torch.no_grad()
def build_artifact(directory: Path, device: torch.device, model: Model, size: Size) -> None:
    """Compile the estimator for `size` into `directory`, with the weights as arguments."""
    from torch.fx.experimental.proxy_tensor import make_fx

    if not hasattr(torch._inductor, "standalone_compile"):
        raise RuntimeError(
            f"Inductor's kernels can be stored from torch 2.8 on, and this is {torch.__version__}"
        )
    estimator, weights = _prepare_estimator(model, device)

    def call_estimator(*tensors: Tensor) -> list[Tensor]:
        return list(
            torch.func.functional_call(estimator, dict(zip(weights, tensors, strict=False)), tensors[-3:])
        )

    examples: list[Any] = [
        *weights.values(),
        *(torch.tensor(x, device=device) for x in generate_probe_frame(size)),
    ]
    graph = make_fx(call_estimator, tracing_mode="fake")(*examples)
    compiled = torch._inductor.standalone_compile(
        graph, examples, dynamic_shapes="from_example_inputs", options={"config_patches": _OPTIONS}
    )
    compiled.save(path=str(directory / "estimator"))


def load_runner(directory: Path, device: torch.device, model: Model, size: Size) -> Runner:
    compiled = torch._inductor.CompiledArtifact.load(path=str(directory / "estimator"))
    weights = _prepare_estimator(model, device)[1].values()

    @torch.no_grad()
    def forward(image: Tensor, sparse: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        depths, confidence = compiled(*weights, image, sparse, radius)
        return depths, confidence

    return EagerRunner(forward, device) if device == CPU else GraphRunner(forward, size, device)


def _prepare_estimator(model: Model, device: torch.device) -> tuple[Estimator, dict[str, Tensor]]:
    estimator = Estimator(model.copy_for_inference(device, torch.float16))
    return estimator, {k: v.detach() for k, v in (*estimator.named_parameters(), *estimator.named_buffers())}
