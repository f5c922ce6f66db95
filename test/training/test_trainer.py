import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from depth_completion_ros.cli.main import main
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.depth_png import write_depth_png
from depth_completion_ros.models.checkpoint import load_checkpoint
from depth_completion_ros.models.guidance import GUIDANCE
from depth_completion_ros.models.presets import PRESETS
from depth_completion_ros.training import trainer
from depth_completion_ros.training.datasets.stream import FileStream
from depth_completion_ros.training.distributed import init_distributed
from depth_completion_ros.training.recipe import load_recipe
from depth_completion_ros.training.run_directory import RunDirectory
from depth_completion_ros.training.task import make_task
from depth_completion_ros.training.trainer import TrainingAbortedError, train_network

# Batch norm, stochastic depth, both optimizers and the weight average: all that a resumed run must restore.
TINY_OVERRIDES = [
    "model.widths=[16,4,4,4,4]",
    "model.guide_widths=[4,4,4,4,4]",
    "model.encoder_blocks=[1,0,0,0,1]",
    "model.guided_levels=[1]",
    "model.kernel_sizes=[3]",
    "model.batch_norm=true",
    "model.survival=0.5",
    "optimiser.name=muon",
    "optimiser.ema=0.9",
    "data.kind=folder",
    "data.batch_size=2",
    "data.crop=[32,64]",
    "device=cpu",
    "speed.precision=fp32",
]
SINGLE_THREAD_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def single_threaded_torch():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def make_overrides(plain_dataset_root):
    return lambda out, *extra_overrides: [
        *TINY_OVERRIDES,
        f"data.root={plain_dataset_root}",
        f"out={out}",
        *extra_overrides,
    ]


def run_training(overrides, **arguments):
    return train_network(load_recipe("comparison", overrides), **arguments)


def assert_same_weights(first, second, tolerance=0.0):
    for name in ("state.safetensors", "model.safetensors"):
        torch.testing.assert_close(load_file(first / name), load_file(second / name), rtol=0, atol=tolerance)


def test_killed_and_resumed_run_matches_uninterrupted_run(make_overrides, tmp_path):
    run_training(make_overrides(tmp_path / "uninterrupted", "schedule.steps=30"))
    killed = make_overrides(tmp_path / "killed", "schedule.steps=30")
    command = [
        sys.executable,
        "-m",
        "depth_completion_ros",
        "train",
        "comparison",
        *killed,
        "log.save_seconds=0.1",
    ]
    with subprocess.Popen(command, env=SINGLE_THREAD_ENVIRONMENT) as process:
        while process.poll() is None and not (tmp_path / "killed" / "state.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed" / "summary.json").exists()
    assert run_training(killed, resume=True)["steps"] == 30
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "killed")


def test_two_processes_under_torchrun_match_single_process(make_overrides, tmp_path):
    common_overrides = [
        "schedule.steps=4",
        "model.batch_norm=false",
        "model.survival=1",
        "optimiser.name=adam",
    ]
    single_process_summary = run_training(make_overrides(tmp_path / "one", *common_overrides))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [
        "-m",
        "depth_completion_ros",
        "train",
        "comparison",
        *make_overrides(tmp_path / "two", *common_overrides),
        "--json",
    ]
    environment = SINGLE_THREAD_ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(launcher + command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert "on 2 x cpu" in process.stderr
    assert json.loads(process.stdout)["after"] == pytest.approx(single_process_summary["after"], rel=1e-3)
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=1e-3)


def test_fine_tuning_reports_validation_error_before_and_after(
    make_overrides, plain_dataset_root, tmp_path, capsys
):
    first = run_training(make_overrides(tmp_path / "first", "schedule.steps=1"))
    overrides = [
        f"init={first['model']}",
        f"data.root={plain_dataset_root}",
        f"out={tmp_path / 'tuned'}",
        "device=cpu",
    ]
    overrides += ["data.crop=[48,64]", "optimiser.lr=5e-3", "schedule.epochs=20", "data.mixture.streets=0"]
    with pytest.raises(SystemExit) as exit_status:
        main(["train", "finetune", *overrides])
    summary = json.loads((tmp_path / "tuned" / "summary.json").read_text())
    assert exit_status.value.code == 0
    assert summary["steps"] == 20  # 20 epochs of 4 frames, as the fifth is held out
    assert summary["before"] == pytest.approx(first["after"], rel=1e-2)
    improvement = 1 - summary["after"]["median_mm"] / summary["before"]["median_mm"]
    stdout = capsys.readouterr().out
    assert improvement > 0.05 and f"{improvement:.0%} less" in stdout and "mae_mm" not in stdout
    tags = EventAccumulator(str(tmp_path / "tuned" / "tensorboard")).Reload().Tags()
    assert {"train/loss", "train/lr", "validation/rmse_mm"} <= set(tags["scalars"])
    assert tags["images"] == ["validation"]


def test_fine_tuning_excludes_holdout_and_gap_frames(plain_dataset_root):
    for name in ("0003", "0004"):
        write_depth_png(
            plain_dataset_root / "groundtruth" / f"{name}.png", np.full((48, 64), 200, np.float32)
        )
    overrides = [
        f"data.root={plain_dataset_root}",
        "data.crop=[32,32]",
        "data.mixture.streets=0",
        "validation.gap=0.2",
    ]
    with init_distributed(torch.device("cpu")) as context:
        data = make_task(load_recipe("finetune", overrides)).open_data(context)
    assert data.frame_count == 3
    assert max(data.load_batch(step).target.max() for step in range(12)) < 100


def inject_at_step(monkeypatch, step, action):
    original_load_batch = FileStream.load_batch

    def load_batch(stream, current_step):
        batch = original_load_batch(stream, current_step)
        if current_step == step:
            action(batch)
        return batch

    monkeypatch.setattr(FileStream, "load_batch", load_batch)


def test_nonfinite_loss_aborts_run_and_is_never_saved(make_overrides, tmp_path, monkeypatch):
    inject_at_step(monkeypatch, 2, lambda batch: batch.image.fill_(torch.nan))
    with pytest.raises(TrainingAbortedError, match="non-finite loss or gradient by step 3"):
        run_training(make_overrides(tmp_path / "stopped", "schedule.steps=5", "log.save_seconds=0"))
    assert all(value.isfinite().all() for value in load_file(tmp_path / "stopped/state.safetensors").values())
    summary = run_training(
        make_overrides(tmp_path / "skipped", "schedule.steps=5", "optimiser.skip_nonfinite=1")
    )
    assert (summary["steps"], summary["nonfinite_steps"]) == (5, 1)
    assert load_checkpoint(summary["model"]).config.batch_norm


def test_sigint_saves_state_that_resumes_only_with_same_recipe(make_overrides, tmp_path, monkeypatch):
    inject_at_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGINT))
    overrides = make_overrides(tmp_path / "run", "schedule.steps=3")
    with pytest.raises(TrainingAbortedError, match="interrupted at step 2"):
        run_training(overrides)
    with pytest.raises(InputError, match="is not empty"):
        run_training(overrides)
    with pytest.raises(InputError, match=r"cannot resume with optimiser\.lr=0\.1"):
        run_training([*overrides, "optimiser.lr=0.1"], resume=True)
    assert run_training(overrides, resume=True)["steps"] == 3


def test_slow_startup_leaves_half_of_budget_for_training(make_overrides, tmp_path, monkeypatch, capsys):
    clock = SimpleNamespace(now=600.0)
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    original_load_batch = FileStream.load_batch

    def load_batch_slowly(stream, step):
        clock.now += 1
        return original_load_batch(stream, step)

    monkeypatch.setattr(FileStream, "load_batch", load_batch_slowly)
    summary = run_training(
        make_overrides(tmp_path / "run", "schedule.seconds=20", "schedule.steps=50"), started_s=0
    )
    assert 12 <= summary["steps"] <= 14  # three startup steps, and ten seconds of steps
    assert summary["steps_left_out"] == 50 - summary["steps"]
    stderr = capsys.readouterr().err
    assert "593 s over schedule.seconds" in stderr and f"after {summary['steps']} of 50 steps" in stderr


def test_resume_accepts_moved_data_and_rejects_different_frame_count(
    make_overrides, plain_dataset_root, tmp_path
):
    overrides = make_overrides(tmp_path / "run", "schedule.steps=1", "validation.frames=0")
    run_training(overrides)
    moved = plain_dataset_root.rename(tmp_path / "moved")
    assert run_training([*overrides, f"data.root={moved}/"], resume=True)["steps"] == 1
    (moved / "sparse" / "0000.png").unlink()
    with pytest.raises(InputError, match="on 4 training frames: the run had 5"):
        run_training([*overrides, f"data.root={moved}"], resume=True)


def test_state_without_newer_keys_resumes_with_stored_architecture(make_overrides, tmp_path, monkeypatch):
    inject_at_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGINT))
    overrides = make_overrides(tmp_path / "run", "schedule.steps=3")
    state = tmp_path / "run" / "state.safetensors"
    with pytest.raises(TrainingAbortedError):
        run_training(overrides)
    with safe_open(state, "pt") as file:
        metadata = file.metadata()
    newer_keys = ("licence", "encoder", "teacher", "optimiser.encoder_rate")
    settings = {key: value for key, value in json.loads(metadata["recipe"]).items() if key not in newer_keys}
    tensors = {name: tensor.clone() for name, tensor in load_file(state).items()}
    save_file(tensors, state, metadata | {"recipe": json.dumps(settings)})
    preset = settings["model.preset"]
    monkeypatch.setitem(PRESETS, preset, replace(PRESETS[preset], decoder_blocks=(2,) * 5))
    assert run_training(overrides, resume=True)["steps"] == 3


@pytest.mark.parametrize(
    "has_fixed_ratio", [False, True], ids=["configured_ratio", "fixed_ratio_of_release_0.1"]
)
def test_resumed_run_and_checkpoint_keep_stored_squeeze_ratio(
    make_overrides, tmp_path, monkeypatch, has_fixed_ratio
):
    overrides = make_overrides(
        tmp_path / "run", "schedule.steps=3", "model.guidance=guidenet", "model.squeeze=1"
    )
    guidenet_class = GUIDANCE["guidenet"]

    def build_with_fixed_ratio(channels, guide_channels, config):
        return guidenet_class(channels, guide_channels, replace(config, squeeze=0.25))

    with monkeypatch.context() as patch:
        inject_at_step(patch, 1, lambda _: signal.raise_signal(signal.SIGINT))
        if has_fixed_ratio:
            patch.setitem(GUIDANCE, "guidenet", build_with_fixed_ratio)
        with pytest.raises(TrainingAbortedError):
            run_training(overrides)
    assert run_training(overrides, resume=True)["steps"] == 3
    network = load_checkpoint(tmp_path / "run" / "model.safetensors")
    (shape,) = (x.shape for name, x in network.named_parameters() if name.endswith("squeeze.weight"))
    assert (network.config.squeeze, shape) == ((0.25, (1, 4)) if has_fixed_ratio else (1, (4, 4)))


def test_run_directory_is_locked_and_user_recipe_is_preserved(make_overrides, tmp_path):
    overrides = make_overrides(tmp_path / "run", "schedule.steps=1")
    run_directory = RunDirectory(str(tmp_path / "run"))
    with (
        run_directory.acquire_lock(load_recipe("comparison", overrides), False),
        pytest.raises(InputError, match="another command"),
    ):
        run_training(overrides, resume=True)
    run_directory.recipe_path.write_text("# my notes\nbase: comparison\n")
    with pytest.raises(InputError, match="to resume from"):
        run_training(overrides, resume=True)
    assert "my notes" in run_directory.recipe_path.read_text()


def test_weights_inherit_licenses_and_zero_encoder_rate_freezes_distilled_layers(make_overrides, tmp_path):
    parent = run_training(make_overrides(tmp_path / "parent", "schedule.steps=1", "licence=A"))["model"]
    distilled = run_training(
        make_overrides(tmp_path / "distilled", "schedule.steps=1", "licence=B; A", "seed=1")
    )["model"]
    extra_overrides = [
        f"init={parent}",
        f"encoder={distilled}",
        "licence=C",
        "optimiser.encoder_rate=0",
        "schedule.steps=2",
    ]
    child = run_training(make_overrides(tmp_path / "child", *extra_overrides))["model"]
    assert load_checkpoint(child).licence == "C; A; B"
    parent, distilled, child = (load_file(path) for path in (parent, distilled, child))
    for level, is_frozen in ((3, True), (4, False)):
        name = f"image_branch.down.{level}.0.conv.weight"
        assert torch.equal(child[name], distilled[name]) == is_frozen
        assert not torch.equal(child[name], parent[name])


def test_blank_image_makes_weights_independent_of_color_jitter(make_overrides, tmp_path):
    for name, color_jitter in (("plain", 0), ("jittered", 0.5)):
        overrides = [
            "schedule.steps=2",
            "data.blank_image=true",
            f"data.augment.colour={color_jitter}",
            "data.crop=[48,64]",
        ]
        run_training(make_overrides(tmp_path / name, *overrides))
    assert_same_weights(tmp_path / "plain", tmp_path / "jittered")


def test_predicted_error_is_constant_without_laplace_loss(make_overrides, tmp_path):
    network = load_checkpoint(run_training(make_overrides(tmp_path / "run", "schedule.steps=3"))["model"])
    prediction = network.predict(torch.rand(1, 3, 32, 32), 1 + torch.rand(1, 1, 32, 32))
    assert len(prediction.log_error.unique()) == 1


def test_generated_mixture_trains_in_bf16_with_every_loss(make_overrides, tmp_path):
    losses = [f"loss.{name}=0.1" for name in ("mse", "l1", "log_l1", "log_gradient", "laplace", "sky")]
    mixture = ["data.kind=mixture", "data.mixture.pool_renders=2", "speed.precision=bf16", "schedule.steps=2"]
    summary = run_training(make_overrides(tmp_path / "run", *losses, *mixture))
    assert len(summary["losses"]) == 9 and summary["nonfinite_steps"] == 0


def test_paper_recipes_train_on_kitti_and_nyu_download_layouts(kitti_root, nyu_root, tmp_path):
    model_overrides = [option for option in TINY_OVERRIDES if option.startswith(("model.", "device"))]
    for name, root, extra_overrides, metric in (
        ("grm-paper", kitti_root, ["data.crop=[32,64]", "data.augment.lines=[64,32]"], "irmse_per_km"),
        ("dgdf-nyu", nyu_root, ["model.stem_width=0", "model.stride=2"], "delta1_percent"),
    ):
        data_overrides = [
            f"data.root={root}",
            f"out={tmp_path / name}",
            "data.batch_size=2",
            "schedule.steps=1",
        ]
        assert (
            train_network(load_recipe(name, model_overrides + data_overrides + extra_overrides))["after"][
                metric
            ]
            > 0
        )


def test_corrupt_sample_saves_state_before_abort(make_overrides, plain_dataset_root, tmp_path, monkeypatch):
    labels = {path: path.read_bytes() for path in (plain_dataset_root / "groundtruth").iterdir()}
    inject_at_step(monkeypatch, 1, lambda _: [path.write_bytes(b"") for path in labels])
    with pytest.raises(InputError, match=r"groundtruth/000\d\.png"):
        run_training(make_overrides(tmp_path / "run", "schedule.steps=3"))
    for path, content in labels.items():
        path.write_bytes(content)
    # A run that restarted from step 0 would reach step 1 again, and corrupt the files again.
    assert run_training(make_overrides(tmp_path / "run", "schedule.steps=3"), resume=True)["steps"] == 3
