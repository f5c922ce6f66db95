"""The estimator as a TensorRT engine, through ONNX Runtime's provider. It needs no Triton."""

from pathlib import Path

import numpy as np
import torch

from depth_completion_ros.inference.backends.agreement import generate_probe_frame
from depth_completion_ros.inference.backends.onnx import (
    TENSORRT_PROVIDER,
    OnnxSession,
    export_to_onnx,
)
from depth_completion_ros.inference.backends.registry import CPU, Size
from depth_completion_ros.inference.estimator import Estimator, Maps, Model, Runner

INPUTS = ("image", "sparse", "radius")


def build_artifact(directory: Path, device: torch.device, model: Model, size: Size, half: bool) -> None:
    """Export the graph for `size` into `directory`. The first `load_runner` builds its engine there."""
    estimator = Estimator(model.copy_for_inference(CPU, torch.float16 if half else torch.float32))
    inputs = {name: torch.tensor(x) for name, x in zip(INPUTS, generate_probe_frame(size), strict=True)}
    (directory / "estimator.onnx").write_bytes(export_to_onnx(estimator, inputs, ("depths", "confidence")))


def load_runner(directory: Path, device: torch.device, model: Model, size: Size, half: bool) -> Runner:
    options = {
        "device_id": device.index or 0,
        "trt_fp16_enable": half,
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(directory),
    }
    session = OnnxSession(str(directory / "estimator.onnx"), TENSORRT_PROVIDER, options)

    def run_session(image: np.ndarray, sparse: np.ndarray, radius: float) -> Maps:
        values = image, sparse, np.array(radius, np.float32)
        depths, confidence = session.run(dict(zip(INPUTS, values, strict=True)))
        return depths, confidence

    return run_session
