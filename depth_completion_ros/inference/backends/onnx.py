"""Exports and runs ONNX graphs. Nothing else loads ONNX Runtime."""

import io
import logging
import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from depth_completion_ros.errors import InputError
from depth_completion_ros.models.ops.dispatch import use_reference_ops

# ONNX Runtime keeps a device id and uploads usage events unless this is set before it is imported. torch's
# exporter may import it too, so the variable is set here and not only in `import_onnxruntime`.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

OPSET = 18
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
USE_TRACING_EXPORTER = torch.__version__ < "2.9"
"""Whether to use torch's tracing exporter, which its successor replaced in 2.9. JetPack 6 has torch 2.5."""


def import_onnxruntime() -> Any:
    try:
        onnxruntime = import_module("onnxruntime")
    except ImportError as error:
        raise InputError(f"ONNX Runtime cannot be imported ({error})", "reinstall onnxruntime") from error
    # This covers a program that imported it before we did.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def has_tensorrt_provider() -> bool:
    """Whether ONNX Runtime is installed in a build with TensorRT, which is `onnxruntime-gpu`."""
    if not find_spec("onnxruntime"):
        return False
    return TENSORRT_PROVIDER in import_onnxruntime().get_available_providers()


def export_to_onnx(module: nn.Module, inputs: dict[str, Tensor], outputs: tuple[str, ...]) -> bytes:
    """Serialize `module` as a graph of standard operators, for the shapes of `inputs`."""
    examples = tuple(inputs.values())
    options: dict[str, Any] = {"input_names": list(inputs), "output_names": outputs, "opset_version": OPSET}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad(), use_reference_ops():
        warnings.simplefilter("ignore")
        if USE_TRACING_EXPORTER:
            file: Any = io.BytesIO()
            torch.onnx.export(module.eval(), examples, file, dynamo=False, **options)
            return file.getvalue()
        program = torch.onnx.export(module.eval(), examples, verbose=False, **options)
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        # The exporter notes where each operator came from, with paths of the user's machine.
        del node.metadata_props[:]
    return graph.SerializeToString()


class OnnxSession:
    """An ONNX Runtime session on one `provider`. `graph` is the serialized model or its path."""

    def __init__(self, graph: bytes | str, provider: str, provider_options: dict[str, Any]) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(graph, options, [(provider, provider_options)])
        # ONNX Runtime's own fallback to the CPU would hide a failure of the provider.
        self._session.disable_fallback()
        if self._session.get_providers()[0] != provider:
            raise RuntimeError(f"ONNX Runtime could not start its {provider}")

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        # The graph of an unguided model may have no image input.
        return self._session.run(
            None, {argument.name: inputs[argument.name] for argument in self._session.get_inputs()}
        )
