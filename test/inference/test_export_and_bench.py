import json
import sys

import numpy as np
import onnx
import pytest
import torch

from depth_completion_ros.cli.bench.scenes import generate_benchmark_frame
from depth_completion_ros.cli.main import main
from depth_completion_ros.completer import load_model
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.models.head import blend_candidates, compute_input_features

# Each of these is listed as supported in the operator table of TensorRT's ONNX parser.
TENSORRT_OPERATORS = """
Abs Add And AveragePool Cast Clip Concat Constant ConstantOfShape Conv CumSum Div Equal Exp Expand Floor
Gather GatherElements Gemm Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Log MatMul Max
MaxPool Min Mod Mul Neg Not Or Pad Range Reciprocal ReduceMean ReduceSum Relu Reshape Resize Round
ScatterElements Shape Sigmoid Sign Slice Softmax SpaceToDepth Split Sqrt Squeeze Sub Transpose Unsqueeze
Where
"""


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main([str(argument) for argument in arguments])
    return exit_.value.code, capsys.readouterr()


@pytest.mark.parametrize(("flags", "use_tracing_exporter"), [([], False), (["--half"], True)])
def test_export_writes_standard_operators_that_match(
    tmp_path, capsys, monkeypatch, flags, use_tracing_exporter
):
    monkeypatch.setattr(
        "depth_completion_ros.inference.backends.onnx.USE_TRACING_EXPORTER", use_tracing_exporter
    )
    path = tmp_path / "model.onnx"
    arguments = ["export", path, "--width", 131, "--height", 67, "--json", *flags]
    code, output = run_command(capsys, *arguments)
    assert code == 0, output.err
    assert json.loads(output.out)["mean_relative_depth"] < (1e-3 if flags else 1e-5)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert {node.op_type for node in model.graph.node} <= set(TENSORRT_OPERATORS.split())
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in typed.value_info}
    sums = [types[node.output[0]] for node in typed.node if node.op_type == "CumSum"]
    assert sums and set(sums) == {onnx.TensorProto.FLOAT}
    assert b"depth_completion_ros" not in path.read_bytes()
    assert [value.name for value in model.graph.input] == ["image", "sparse", "thresholds"]
    assert [value.name for value in model.graph.output] == ["depth", "dense", "confidence"]
    code, output = run_command(capsys, *arguments)
    assert code == 1 and "exists already" in output.err


@torch.no_grad()
def test_depth_arithmetic_does_not_overflow_in_fp16():
    sparse = torch.tensor(project_frame(generate_benchmark_frame(256, 128, 30_000))[1])[None, None] * 8
    network = load_model("default")
    fills, *features = compute_input_features(sparse.half(), network.config.stride)
    assert all(maps.isfinite().all() for maps in features)
    exact = compute_input_features(sparse, network.config.stride)[0]
    outputs = torch.zeros(1, 8, 128, 256)
    assert (
        blend_candidates(fills, outputs).depth / blend_candidates(exact, outputs).depth - 1
    ).abs().max() < 0.01


def test_export_names_missing_extra_before_loading_model(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    code, output = run_command(capsys, "export", tmp_path / "model.onnx", "--model", "no such model")
    assert code == 1 and "pip install 'depth_completion_ros[export]'" in output.err


def test_bench_reports_each_stage_with_the_machine(capsys):
    suites = ["complete", "frame", "run", "start", "guidance", "launches"]
    options = ["--model", "classical", "--device", "cpu", "--case", "96x64:5000", "--seconds", 0, "--json"]
    code, output = run_command(capsys, "bench", *suites, *options)
    assert code == 0, output.err
    report = json.loads(output.out)
    assert {row["interface"] for row in report["timings"]} == {"complete", "complete_frame", "run", "start"}
    assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in report["timings"])
    assert report["machine"]["numpy"] == np.__version__
    assert report["guidance"]
    assert report["launches"][0]["launches"] > 100


def test_bench_prints_a_table_of_training_steps(capsys):
    code, output = run_command(
        capsys, "bench", "training", "--device", "cpu", "--case", "64x32:5000", "--seconds", 0
    )
    assert code == 0, output.err
    assert "literal step" in output.out


def test_bench_rejects_malformed_case(capsys):
    code, output = run_command(capsys, "bench", "--case", "1216x352")
    assert code == 1 and "WIDTHxHEIGHT:POINTS" in output.err
