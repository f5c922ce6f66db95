import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from depth_completion_ros import build_model
from depth_completion_ros.errors import InputError
from depth_completion_ros.models.checkpoint import load_checkpoint, save_checkpoint


@pytest.fixture
def checkpoint_path(tmp_path):
    path = tmp_path / "model.safetensors"
    save_checkpoint(build_model("default", widths=[8] * 5, wavelet="db2"), path, half=True)
    return path


def rewrite_checkpoint(path, tensors=None, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({k: v.clone() for k, v in load_file(path).items()} | (tensors or {}), path, metadata | changes)


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_checkpoint_stores_license(checkpoint_path):
    network = load_checkpoint(checkpoint_path)
    assert network.licence == ""
    network.licence = "CC BY 4.0: “Zoë's” data"
    save_checkpoint(network, checkpoint_path)
    assert load_checkpoint(checkpoint_path).licence == network.licence


def test_format_1_checkpoint_reproduces_stored_prediction(tmp_path):
    """Release 0.1 wrote the checkpoint, the inputs and the expected prediction."""
    directory = Path(__file__).parent / "format_1"
    case = load_file(directory / "prediction.safetensors")
    network = load_checkpoint(directory / "model.safetensors")
    with torch.no_grad():
        prediction = network.predict(case["image"] / 255, case["sparse"].float())
    torch.testing.assert_close(list(prediction), [case["depth"], case["log_error"]], rtol=1e-4, atol=1e-4)
    assert network.licence == ""
    truncated_path = Path(shutil.copy(directory / "model.safetensors", tmp_path))
    truncated_path.write_bytes(truncated_path.read_bytes()[:-2000] + bytes(2000))
    with pytest.raises(InputError, match="corrupt"):
        load_checkpoint(truncated_path)


def test_checkpoint_stores_architecture(checkpoint_path):
    network = load_checkpoint(checkpoint_path)
    assert (network.config.widths, network.config.wavelet) == ((8,) * 5, "db2")
    assert torch.equal(network.head.conv.weight, load_file(checkpoint_path)["head.conv.weight"].float())
    assert list(checkpoint_path.parent.iterdir()) == [checkpoint_path]


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "neither a checkpoint file nor one of"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "not a readable safetensors"),
        (lambda path: torch.save({"a": 1}, path), "not a readable safetensors"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "not a depth checkpoint"),
        (lambda path: rewrite_checkpoint(path, format_version="3"), "upgrade"),
        (lambda path: rewrite_checkpoint(path, preprocessing="{}"), "preprocessing"),
        (lambda path: rewrite_checkpoint(path, architecture="[1]"), "corrupt architecture"),
        (lambda path: rewrite_checkpoint(path, architecture="{}"), "does not match the architecture"),
        (
            lambda path: rewrite_checkpoint(path, architecture=json.dumps({"widths": [10**9] * 5})),
            "widths.*equal to 1024",
        ),
        (
            lambda path: rewrite_checkpoint(path, {"head.conv.bias": torch.full((32,), torch.nan)}),
            "not finite",
        ),
        (lambda path: rewrite_checkpoint(path, {"head.conv.bias": torch.ones(32).half()}), "corrupt"),
        (lambda path: rewrite_checkpoint(path, licence="none"), "corrupt"),
        (lambda path: rewrite_checkpoint(path, format_version="1", licence="none"), "corrupt"),
        (zero_second_half, "corrupt"),
    ],
)
def test_invalid_checkpoint_raises_single_line_error(checkpoint_path, corrupt_file, message):
    corrupt_file(checkpoint_path)
    with pytest.raises(InputError, match=message) as error:
        load_checkpoint(checkpoint_path)
    assert "\n" not in str(error.value)


def test_large_variance_is_preserved_in_half_precision_checkpoint(tmp_path):
    network = build_model("default")
    network.depth_branch.up["2"].norm.running_var.fill_(1e6)
    save_checkpoint(network, tmp_path / "model.safetensors", half=True)
    assert load_checkpoint(tmp_path / "model.safetensors").depth_branch.up["2"].norm.running_var[0] == 1e6


def test_load_checkpoint_rejects_preset_name():
    with pytest.raises(InputError, match="neither"):
        load_checkpoint("grm-paper")


@pytest.mark.parametrize("options", [{"width": 3}, {"kernel_sizes": [4]}, {"stride": "2"}, {"guidance": "x"}])
def test_build_model_error_names_invalid_option(options):
    with pytest.raises(InputError, match=next(iter(options))):
        build_model("default", **options)
