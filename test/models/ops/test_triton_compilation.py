"""Compiles each Triton kernel ahead of time for the GPUs that users have. This needs no GPU."""

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from depth_completion_ros.models.ops.kernels import filter_triton  # noqa: E402

CAPABILITIES = {"Turing": 75, "Orin": 87, "Hopper": 90, "Thor": 110}
POINTER_TYPES = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}
KERNELS = {name: value for name, value in vars(filter_triton).items() if name.endswith("_kernel")}
KERNELS = {name: value for name, value in KERNELS.items() if isinstance(value, triton.JITFunction)}


class LaunchRecorder:
    """Replaces a kernel, and appends the source of each launch, with its real arguments, to `sources`."""

    def __init__(self, kernel, sources):
        self.kernel = kernel
        self.sources = sources

    def __getitem__(self, grid):
        return self.record_launch

    def record_launch(self, *arguments, enable_fp_fusion, **constants):
        types = [POINTER_TYPES[x.dtype] if torch.is_tensor(x) else "i32" for x in arguments]
        signature = dict(zip(self.kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        self.sources.append(ASTSource(self.kernel, signature, constants))


@pytest.mark.parametrize("architecture", CAPABILITIES)
def test_every_kernel_compiles_to_cubin(architecture, monkeypatch):
    sources = []
    for name, kernel in KERNELS.items():
        monkeypatch.setattr(filter_triton, name, LaunchRecorder(kernel, sources))
    capability = CAPABILITIES[architecture]
    # Inference is fp16 with gates. Training has no gates, and is bf16 where the GPU supports that.
    features, taps, gates = torch.zeros(1, 16, 4, 4), torch.zeros(1, 83, 4, 4), torch.zeros(1, 4, 3, 4, 4)
    filter_triton.filter_bank(features.half(), taps.half(), gates.half(), [3, 5, 7])
    dtype = torch.bfloat16 if capability >= 80 else torch.float32
    output = filter_triton.filter_bank(features.to(dtype).requires_grad_(), taps.to(dtype), None, [3, 5, 7])
    output.backward(torch.zeros_like(output))

    assert {source.name for source in sources} == set(KERNELS)
    options = {"enable_fp_fusion": True}
    for source in sources:
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{capability}" in compiled.asm["ptx"]
