import itertools
import json
import zipfile

import cv2
import numpy as np
import pytest
import torch
import yaml

from depth_completion_ros.cli.main import main
from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.models.checkpoint import save_checkpoint
from depth_completion_ros.models.presets import build_model
from depth_completion_ros.training import compare
from depth_completion_ros.training.datasets import open_dataset
from depth_completion_ros.training.evaluation import suites
from depth_completion_ros.training.evaluation.metrics import compute_metrics
from depth_completion_ros.training.evaluation.rigs import read_rig


@pytest.fixture
def run_evaluate(capsys):
    def run_command(*arguments, model="classical", expected_status=0):
        with pytest.raises(SystemExit) as exit_status:
            main(["evaluate", "--model", str(model), "--device", "cpu", *map(str, arguments)])
        output = capsys.readouterr()
        assert exit_status.value.code == expected_status, output.err
        if expected_status:
            return output.err
        return json.loads(output.out) if "--json" in arguments else output.out

    return run_command


@pytest.fixture
def small_stripes(monkeypatch):
    monkeypatch.setattr(suites, "WALL_IMAGE_SIZE", (64, 96))


def write_tiny_checkpoint(directory, guidance):
    torch.manual_seed(0)
    widths = (16, 8, 8, 8, 8)
    network = build_model(widths=widths, guide_widths=widths, guidance=guidance, guided_levels=(0, 2))
    save_checkpoint(network, directory / "model.safetensors")
    return directory / "model.safetensors"


def write_rig(directory, with_rings):
    """A wall 10 m ahead, scanned by 20 rings that are numbered in firing order."""
    directory.mkdir(parents=True)
    ring, azimuth = (array.ravel() for array in np.meshgrid(np.arange(20), np.linspace(-0.4, 0.4, 60)))
    elevation = np.radians(0.42 * (3 * ring - 29.5))
    rows = [np.full(len(ring), 10.0), 10 * np.tan(azimuth), 10 * np.tan(elevation) / np.cos(azimuth)]
    rows[0] = rows[0] + np.random.default_rng(0).normal(0, 0.02, len(ring))
    np.column_stack([*rows, ring // 2 + 10 * (ring % 2)]).astype("<f4").tofile(directory / "points.bin")
    cv2.imwrite(str(directory / "image.png"), np.full((80, 128, 3), 90, np.uint8))
    calibration = {
        "image": "image.png",
        "K": [[140, 0, 64], [0, 140, 40], [0, 0, 1]],
        "distortion_model": "plumb_bob",
        "D": [-0.05, 0, 0, 0, 0],
        "T_cam_lidar": [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]],
        "points": {"file": "points.bin", "fields": ["x", "y", "z", "ring" if with_rings else "intensity"]},
    }
    (directory / "calib.yaml").write_text(yaml.safe_dump(calibration))
    return directory


def write_suite_data(root, write_frame):
    drive = root / "kitti_depth/val/2011_09_26_drive_0005_sync"
    depth_paths = (drive / "proj_depth" / name / "image_02/5.png" for name in ("velodyne_raw", "groundtruth"))
    write_frame(drive / "image_02/data/5.png", *depth_paths)
    write_rig(root / "rigs" / "wall", with_rings=True)
    return root


def test_kitti_errors_of_ip_basic_and_default_match_documented_values(run_evaluate, shared_data):
    result = run_evaluate(shared_data / "kitti_depth" / "val", "--json", model="default")["results"][0]
    assert (result["frames"], result["crop"]) == (24, "bottom-centre 1216x352")
    assert result["methods"]["IP-Basic"]["rmse_mm"] == pytest.approx(1463, rel=0.002)
    assert result["methods"]["IP-Basic"]["mae_mm"] == pytest.approx(295, rel=0.002)
    model, ip_basic = result["methods"]["model"], result["methods"]["IP-Basic"]
    assert model["rmse_mm"] < 0.86 * ip_basic["rmse_mm"]  # documented: 0.84
    assert model["mae_mm"] < 0.83 * ip_basic["mae_mm"]  # documented: 0.81


def test_evaluate_scores_dense_output_of_completer(run_evaluate, plain_dataset_root):
    result = run_evaluate(plain_dataset_root, "--json")["results"][0]
    sample = open_dataset(plain_dataset_root, "val").read_sample(3)
    dense = DepthCompleter("classical", "cpu").complete(sample.image, sample.sparse).dense
    assert result["per_frame"]["0003"] == pytest.approx(compute_metrics("kitti", dense, sample.target))
    assert result["regions"]["depth edges"]["model"]["mae_mm"] > 1.5 * result["methods"]["model"]["mae_mm"]
    assert 90 < result["coverage"]["envelope_percent"] <= 100
    output = run_evaluate(plain_dataset_root, "--details")
    assert "scan envelope %" in output
    assert "my [frames]: 5 frames, whole frames, seed 0" in output and "depth edges" in output


def test_nyu_sweep_error_increases_with_fewer_points(run_evaluate, nyu_root):
    results = run_evaluate(nyu_root, "--sweep", "--seed", 3, "--pad", "320x256", "--json")["results"]
    assert [(result["input"], result["seed"]) for result in results] == [
        (f"{n} points", 3) for n in (500, 200, 100, 50)
    ]
    for method in ("model", "linear"):
        assert results[0]["methods"][method]["rel"] < results[-1]["methods"][method]["rel"]


@pytest.mark.parametrize(("guidance", "caption"), [("grm", "gate"), ("dgdf-b", "adaptors")])
def test_report_shows_errors_and_guidance_and_escapes_names(
    run_evaluate, plain_dataset_root, tmp_path, guidance, caption
):
    for path in plain_dataset_root.glob("*/0000.png"):
        path.rename(path.with_name("0<b>.png"))
    report, model = tmp_path / "report", write_tiny_checkpoint(tmp_path, guidance)
    run_evaluate(plain_dataset_root, "--report", report, model=model)
    page = (report / "index.html").read_text()
    assert caption in page and "model: error" in page and "<b>" not in page
    assert page.count("<img") == len(list(report.glob("*.png"))) > 32
    assert "0<b>" in json.loads((report / "results.json").read_text())["results"][0]["per_frame"]
    assert "exists" in run_evaluate(plain_dataset_root, "--report", report, expected_status=1)


def test_submission_has_dense_png_for_each_test_frame(run_evaluate, kitti_root, tmp_path):
    run_evaluate(kitti_root, "--submission", tmp_path / "upload.zip")
    with zipfile.ZipFile(tmp_path / "upload.zip") as archive:
        assert archive.namelist() == ["0000000000.png", "0000000001.png"]
        depth = cv2.imdecode(np.frombuffer(archive.read("0000000001.png"), np.uint8), cv2.IMREAD_UNCHANGED)
    assert depth.dtype == np.uint16 and depth.shape == (48, 64)
    assert 3 * 256 < depth.min() < depth.max() < 31 * 256
    assert "--submission" in run_evaluate(
        kitti_root / "depth_selection/test_depth_completion_anonymous", expected_status=1
    )


@pytest.mark.parametrize("with_rings", [True, False])
def test_rig_folds_hold_out_each_ring_once(run_evaluate, tmp_path, with_rings):
    rig = read_rig(write_rig(tmp_path / "wall", with_rings))
    samples = [rig.make_fold_sample(fold) for fold in range(5)]
    full_scan = rig.project_points(np.ones(len(rig.points), bool))
    np.testing.assert_array_equal(sum(sample.target for sample in samples), full_scan)
    for sample in samples:
        np.testing.assert_array_equal(sample.sparse + sample.target, full_scan)
        rows = np.flatnonzero(sample.target[:, 62:66].any(axis=1))
        assert len(rows) == 4 and np.diff(rows).min() >= 15
    metrics = run_evaluate(tmp_path / "wall", "--json")["rigs"]["rigs"]["wall"]
    assert 10 < metrics["mae_mm"] < 30 and 10 < metrics["linear_mae_mm"] < 30


def test_stripes_affect_texture_copying_network_but_not_classical_model(small_stripes):
    assert set(suites.evaluate_stripes(DepthCompleter("classical", "cpu")).values()) == {100}
    torch.manual_seed(0)
    network = build_model(guidance="add")
    network.head.scale_weights(100)
    assert max(suites.evaluate_stripes(DepthCompleter(network, "cpu")).values()) < 90


def test_default_suite_reports_each_measurement(run_evaluate, tmp_path, write_frame, small_stripes):
    write_suite_data(tmp_path, write_frame)
    evaluation = run_evaluate(tmp_path, "--suite", "default", "--unguided", "classical", "--json")
    checks = {check["check"]: check["value"] for check in evaluation["checks"]}
    assert checks["16 lines: RMSE / the unguided network's"] == 1
    methods = evaluation["results"][0]["methods"]
    assert checks["64 lines: MAE / IP-Basic's"] == methods["model"]["mae_mm"] / methods["IP-Basic"]["mae_mm"]
    assert len(checks) == 14
    assert "Summary" in run_evaluate(tmp_path, "--suite", "synthetic")


def test_evaluate_rejects_options_without_effect(run_evaluate, plain_dataset_root, kitti_root):
    assert "cannot be subsampled" in run_evaluate(plain_dataset_root, "--lines", 16, expected_status=1)
    assert "64, 32, 16, 8" in run_evaluate(kitti_root, "--lines", 20, expected_status=1)
    assert "--sweep cannot be used with --suite" in run_evaluate(
        kitti_root, "--suite", "indoor", "--sweep", expected_status=1
    )


def test_guidance_comparison_tabulates_every_variant(kitti_root, tmp_path):
    overrides = [
        f"data.root={kitti_root}",
        "schedule.steps=1",
        "data.crop=[32,32]",
        "data.batch_size=1",
        "device=cpu",
    ]
    comparison = compare.compare_guidance(tmp_path / "runs", overrides, seed_count=1, job_count=1)
    assert len({runs[0]["parameters"] for runs in comparison["runs"].values()}) == 7
    assert all(
        f"| {name} |" in compare.format_markdown(comparison) for name in [*compare.VARIANTS, "IP-Basic"]
    )


def test_working_scale_is_one_for_protocols_and_automatic_otherwise(
    run_evaluate, kitti_root, plain_dataset_root, tmp_path, monkeypatch, write_frame, small_stripes
):
    scales = []
    for method in (DepthCompleter.complete, DepthCompleter.complete_frame):

        def record_scale(self, *inputs, original=method):
            scales.append(self.working_scale)
            return original(self, *inputs)

        monkeypatch.setattr(DepthCompleter, method.__name__, record_scale)

    def collect_scales(*arguments):
        scales.clear()
        run_evaluate(*arguments)
        return [scale for scale, _ in itertools.groupby(scales)]

    assert (
        collect_scales(kitti_root)
        == collect_scales(kitti_root, "--submission", tmp_path / "upload.zip")
        == [1]
    )
    assert collect_scales(plain_dataset_root) == [0]
    assert collect_scales(write_suite_data(tmp_path, write_frame), "--suite", "default") == [1, 0]
