import json
import os
import subprocess
import sys

import pytest
import torch

from depth_completion_ros import DepthCompleter
from depth_completion_ros.cli.main import main
from depth_completion_ros.completer import load_model
from depth_completion_ros.inference.backends import tensorrt, tuning, tuning_cache
from depth_completion_ros.inference.backends.agreement import (
    compute_reference_maps,
    generate_probe_frame,
    require_agreement,
)
from depth_completion_ros.inference.backends.registry import CPU

SIZE = (32, 48)
FRAME = generate_probe_frame(SIZE)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def create_warm_completer():
    completer = DepthCompleter("classical", "cpu")
    completer.complete(*FRAME[:2])
    return completer


def test_tune_command_stores_fastest_backend_for_later_starts(capsys, monkeypatch):
    monkeypatch.setattr(tuning, "list_candidates", lambda device: ["TensorRT in fp32", "CPU kernels in fp32"])
    with pytest.raises(SystemExit) as exit_:
        main(["tune", "--model", "classical", "--device", "cpu", "--json"])
    output = capsys.readouterr()
    assert exit_.value.code == 0, output.err
    ((fastest, failed),) = json.loads(output.out).values()
    assert fastest["path"] == "CPU kernels in fp32" and fastest["frame_ms"] > 0
    assert "(1 of 2)" in output.err and failed["failure"] in output.err
    assert create_warm_completer().description.endswith("CPU kernels in fp32, tuned")
    assert create_warm_completer().wait_until_tuned() == []


def test_tuning_timeout_kills_trials_and_stores_nothing():
    completer = create_warm_completer()
    assert {trial.failure for trial in completer.wait_until_tuned(0.05)} == {"the time limit was reached"}
    assert "tuned" not in create_warm_completer().description


@pytest.mark.parametrize(("choice", "warnings"), [(b"TensorRT in fp32", 1), (b"\xff\x00", 0)])
def test_corrupt_cache_falls_back_to_default_backend(choice, warnings, caplog):
    directory = tuning_cache.TuningCache(load_model("classical"), CPU).get_directory(SIZE)
    directory.mkdir(parents=True)
    (directory / "choice").write_bytes(choice)
    assert ": CPU kernels" in create_warm_completer().description
    assert len(caplog.messages) == warnings


def test_cache_records_latest_sizes(tmp_path, monkeypatch):
    cache = tuning_cache.TuningCache(load_model("classical"), torch.device("cuda", 0))
    for height in (1, 2, 3, 4, 5, 3):
        cache.record_size((height, 9))
    assert cache.read_sizes() == [(3, 9), (5, 9), (4, 9), (2, 9)]


@pytest.mark.filterwarnings("ignore")
def test_tensorrt_graph_matches_reference_on_cpu_provider(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorrt, "TENSORRT_PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr("depth_completion_ros.inference.backends.onnx.USE_TRACING_EXPORTER", True)
    arguments = tmp_path, CPU, load_model("default"), SIZE, True
    tensorrt.build_artifact(*arguments)
    require_agreement(
        tensorrt.load_runner(*arguments)(*FRAME), compute_reference_maps(load_model("default"), SIZE)
    )


def test_onnxruntime_import_disables_telemetry():
    """The import is stopped before the library loads, so nothing could be sent."""
    code = """
import os, sys
class ImportInterceptor:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, ImportInterceptor())
from depth_completion_ros.inference.backends.onnx import import_onnxruntime
import_onnxruntime()
"""
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert (
        subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True).stdout == "1\n"
    )
