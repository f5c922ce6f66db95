import json

import numpy as np
import pytest
import torch

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.depth_png import write_depth_png
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.training.batch import SKY
from depth_completion_ros.training.datasets.kitti_lines import CALIBRATIONS, keep_lines
from depth_completion_ros.training.mixture import MixtureConfig, MixtureStream
from depth_completion_ros.training.mixture.crops import (
    CropBatch,
    CropWarp,
    densify_input,
    drop_object_returns,
    subsample_lines,
)
from depth_completion_ros.training.mixture.frames import dequantize_depth
from depth_completion_ros.training.mixture.generated import compute_device_bins, dilate_foreground
from depth_completion_ros.training.mixture.kitti_frames import read_depth_completion_frames
from depth_completion_ros.training.mixture.photometry import augment_photometric
from depth_completion_ros.training.simulator.tensors import BatchRng

CPU = torch.device("cpu")


def make_rng(count):
    return BatchRng(np.random.default_rng(0), count, CPU)


def make_stream(crop=(35, 50), seed=0, rank=0, device="cpu", **settings):
    return MixtureStream(MixtureConfig(**settings), 8, crop, seed, device, rank)


def assert_valid_batch(batch, crop):
    assert [tuple(field.shape) for field in batch] == [(8, channels, *crop) for channels in (3, 1, 1)]
    assert all(field.dtype == torch.float32 and field.isfinite().all() for field in batch)
    assert batch.image.min() >= 0 and batch.image.max() <= 1
    assert batch.sparse.min() >= 0 and (batch.sparse.amax((1, 2, 3)) > 0).all()
    assert ((batch.target >= 0) | (batch.target == SKY)).all()


def write_drive(root, number, depth_m):
    drive = root / "kitti_depth" / "train" / f"2011_09_26_drive_{number:04}_sync"
    label = np.full((375, 1242), depth_m, np.float32)
    sparse = np.zeros_like(label)
    sparse[::5, ::2] = depth_m
    for directory in ("image_02/data", "proj_depth/velodyne_raw/image_02", "proj_depth/groundtruth/image_02"):
        (drive / directory).mkdir(parents=True)
    write_rgb(drive / "image_02/data/0000000005.png", np.full((375, 1242, 3), 99, np.uint8))
    write_depth_png(drive / "proj_depth/velodyne_raw/image_02/0000000005.png", sparse)
    write_depth_png(drive / "proj_depth/groundtruth/image_02/0000000005.png", label)


@pytest.mark.parametrize("crop", [(16, 16), (35, 50)])
def test_generated_batches_are_valid_without_files(crop):
    source = make_stream(crop, rooms=1, room_lidar_share=0.5, reuse=2)
    for step in range(6):
        assert_valid_batch(source.batch(step), crop)


def test_batch_depends_only_on_seed_rank_and_step():
    settings = {"rooms": 0.5, "pool_renders": 2, "reuse": 4}
    sequential = make_stream(**settings)
    batches = [sequential.batch(step) for step in range(10)]
    assert all(map(torch.equal, batches[9], make_stream(**settings).batch(9)))
    assert all(map(torch.equal, batches[2], sequential.batch(2)))
    for other in (
        batches[1],
        make_stream(seed=1, **settings).batch(0),
        make_stream(rank=1, **settings).batch(0),
    ):
        assert not torch.equal(batches[0].sparse, other.sparse)


def test_batch_is_unchanged_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        autocast_batch = make_stream().batch(0)
    assert all(map(torch.equal, autocast_batch, make_stream().batch(0)))


def test_batch_needs_no_host_synchronization(tmp_path):
    """Meta tensors have no data, so reading a value or mixing in a CPU tensor raises."""
    write_drive(tmp_path, 1, 20)
    fractions = {"paste_share": 1, "dark_share": 1, "dense_share": 1}
    batch = make_stream(device="meta", rooms=1, kitti_depth=1, root=str(tmp_path), **fractions).batch(0)
    assert {field.device.type for field in batch} == {"meta"}


def test_stream_follows_weights_and_excludes_validation_drives(tmp_path):
    write_drive(tmp_path, 1, 200)
    write_drive(tmp_path, 5, 250)
    source = make_stream(streets=0, rooms=1, kitti_depth=3, root=str(tmp_path), paste_share=0)
    max_depths_m = torch.cat([source.batch(step).target.amax((1, 2, 3)) for step in range(12)])
    assert (max_depths_m == 200).any() and not (max_depths_m == 250).any()
    assert (max_depths_m > 30).float().mean() == pytest.approx(0.75, abs=0.08)


def test_model_labeled_source_reads_separate_directory(tmp_path):
    write_drive(tmp_path, 9, 250)
    (tmp_path / "kitti_depth").rename(tmp_path / "kitti_taught")
    write_drive(tmp_path, 1, 200)
    batch = make_stream(streets=0, kitti_taught=1, root=str(tmp_path), paste_share=0).batch(0)
    max_depths_m = batch.target.amax((1, 2, 3))
    assert (max_depths_m == 250).any() and not (max_depths_m == 200).any()


@pytest.mark.parametrize("name", ["kitti_depth", "kitti_object", "kitti_stereo", "nyu"])
def test_real_source_input_matches_target(name, shared_data):
    crop = (224, 304)
    batch = make_stream(crop, streets=0, root=str(shared_data), max_frames=4, **{name: 1}).batch(0)
    assert_valid_batch(batch, crop)
    overlap = (batch.sparse > 0) & (batch.target > 0)
    if name == "kitti_object":
        assert not overlap.any() and (batch.target > 0).sum() > 3000
    else:
        assert (batch.sparse[overlap] / batch.target[overlap] - 1).abs().median() < 0.005
    if name == "nyu":
        assert (batch.sparse > 0).sum((1, 2, 3)).median() == pytest.approx(500, abs=60)


@pytest.mark.parametrize("name", ["kitti_depth", "kitti_object", "kitti_stereo", "nyu"])
def test_stream_error_names_missing_source(name, tmp_path):
    with pytest.raises(InputError, match=r"data\.root"):
        make_stream(**{name: 1})
    with pytest.raises(InputError, match=name):
        make_stream(root=str(tmp_path), **{name: 1})


@pytest.mark.parametrize("settings", [{"streets": 0}, {"rooms": -1}, {"reuse": 0}, {"blind_share": 2}])
def test_config_rejects_invalid_values(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        MixtureConfig(**settings)


def write_label_directory(directory, sizes):
    """Write frames whose left half is dark and at 5 m, and whose right half is bright and at 20 m."""
    for index, (height, width) in enumerate(sizes):
        depth_m = np.tile(np.where(np.arange(width) < width / 2, 5, 20).astype(np.float32), (height, 1))
        sparse = np.zeros_like(depth_m)
        sparse[::4, ::2] = depth_m[::4, ::2]
        for subdirectory in ("image", "sparse", "groundtruth", "calibration"):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        write_rgb(
            directory / "image" / f"{index}.png", (10 * depth_m[..., None]).astype(np.uint8).repeat(3, 2)
        )
        write_depth_png(directory / "sparse" / f"{index}.png", sparse)
        write_depth_png(directory / "groundtruth" / f"{index}.png", depth_m)


@pytest.mark.parametrize("kind", ["folders", "depth_camera_folders"])
def test_directory_with_mixed_sizes_keeps_image_input_and_target_aligned(kind, tmp_path):
    write_label_directory(tmp_path / "rig", [(40, 60), (90, 70), (20, 30)])
    source = make_stream(streets=0, root=str(tmp_path), paste_share=0, blind_share=0, **{kind: {"rig": 1}})
    correlations = []
    for batch in map(source.batch, range(4)):
        assert_valid_batch(batch, (35, 50))
        overlap = (batch.sparse > 0) & (batch.target > 0)
        assert (batch.sparse[overlap] / batch.target[overlap] - 1).abs().mean() < 0.05
        for image, target in zip(batch.image.mean(1), batch.target[:, 0], strict=True):
            is_labeled = target > 0
            if target.max() > 2 * target[is_labeled].min():
                correlations.append(
                    torch.corrcoef(torch.stack([image[is_labeled], target[is_labeled]]))[0, 1]
                )
    assert len(correlations) > 10 and torch.stack(correlations).median() > 0.9


def test_directory_lines_are_subsampled_only_with_calibration(tmp_path):
    def measure_density():
        source = make_stream(streets=0, root=str(tmp_path), folders={".": 1}, thinned_share=1)
        return (torch.cat([source.batch(step).sparse for step in range(4)]) > 0).float().mean()

    write_label_directory(tmp_path, [(90, 120)])
    full_density = measure_density()
    camera_from_lidar = [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
    calibration = tmp_path / "calibration" / "0.json"
    calibration.write_text(
        json.dumps({"intrinsics": [500, 500, 60, 45], "camera_from_lidar": camera_from_lidar})
    )
    assert measure_density() < 0.5 * full_density
    calibration.write_text("{}")
    with pytest.raises(InputError, match=r"0\.json"):
        measure_density()


def test_kitti_reader_flags_returns_occluded_by_pole(tmp_path):
    write_drive(tmp_path, 1, 40)
    sparse = np.zeros((375, 1242), np.float32)
    sparse[150:300:6, 400:800:2] = 40
    sparse[153:300:6, 500:540:2] = 4
    write_depth_png(next(tmp_path.rglob("velodyne_raw/*/*.png")), sparse)
    u, _, depth_m, _, is_occluded = read_depth_completion_frames(tmp_path, 1)[0].returns
    assert is_occluded[(depth_m == 40) & (u > 504) & (u < 536)].mean() > 0.8
    assert not is_occluded[(depth_m == 4) | (u < 490) | (u > 550)].any()


def make_pole_crops(count):
    target_m = torch.full((count, 64, 160), 30.0)
    target_m[:, :, 72:80] = 8
    sparse_m = torch.zeros_like(target_m)
    sparse_m[:, ::5, ::3] = target_m[:, ::5, ::3]
    return CropBatch(torch.zeros(count, 3, 64, 160), sparse_m, target_m)


def test_drop_object_returns_removes_only_foreground():
    before, crops = make_pole_crops(20), make_pole_crops(20)
    drop_object_returns(make_rng(20), crops)
    assert torch.equal(crops.sparse_m == 30, before.sparse_m == 30)
    assert ((crops.sparse_m == 8).sum((1, 2)) < 0.75 * (before.sparse_m[0] == 8).sum()).all()
    assert torch.equal(crops.target_m, before.target_m)


def test_densify_input_exceeds_25_percent_density():
    crops = make_pole_crops(20)
    densify_input(make_rng(20), crops)
    measured = crops.sparse_m > 0
    assert 0.25 < measured.float().mean((1, 2)).max() < 0.32
    assert (crops.sparse_m[measured] / crops.target_m[measured] - 1).abs().max() < 0.01


def test_crop_warp_mappings_are_inverses():
    rand = make_rng(20)
    frame_size = torch.tensor(376), torch.tensor(1242)
    warp = CropWarp(
        rand, frame_size, (30, 40), rand.uniform(0.7, 3), rand.bernoulli(0.3), rand.uniform(0, 300)
    )
    u, v = warp.map_to_crop(*warp.compute_source_pixels())
    assert (u - torch.arange(40)).abs().max() < 0.01
    assert (v - torch.arange(30)[:, None]).abs().max() < 0.01


def test_line_subsampling_matches_evaluation_bins():
    rig, rng = CALIBRATIONS["2011_09_26"], np.random.default_rng(0)
    depth_m = rng.uniform(4, 70, rig.size).astype(np.float32)
    v, u = np.indices(rig.size)
    rays = np.array([(u - rig.center[0]) / rig.focal, (v - rig.center[1]) / rig.focal, np.ones(rig.size)])
    bins = compute_device_bins(torch.from_numpy(rays * depth_m).float()[:, None])[0]
    kept = keep_lines(depth_m, "2011_09_26_image_02", 16) > 0
    assert ((bins.floor() % 4 == 0).numpy() == kept).mean() > 0.9999
    fractions = (
        subsample_lines(make_rng(40), bins[None, :, ::50], torch.ones(40, 1, 1, dtype=bool))
        .float()
        .mean((1, 2))
    )
    assert set((1 / fractions).log2().round().tolist()) == {1, 2, 3}


def test_dequantize_depth_smooths_slope_and_preserves_edge():
    truth = np.tile(np.linspace(60, 80, 70), (20, 1))
    truth[:, 40:] += 100
    levels = truth.round().astype(np.uint8)
    smooth = dequantize_depth(levels)
    assert np.abs(smooth - truth).mean() < 0.5 * np.abs(levels - truth).mean()
    assert np.abs(smooth - levels).max() <= 0.5


def test_augment_photometric_blanks_configured_fraction():
    image = augment_photometric(
        make_rng(2000), torch.full((2000, 3, 8, 8), 110.0), torch.ones(2000, 1, 1, dtype=bool), 0.2
    )
    brightness = image.mean((1, 2, 3))
    assert (brightness < 0.02).float().mean() == pytest.approx(0.1, abs=0.03)
    assert (brightness > 0.96).float().mean() == pytest.approx(0.1, abs=0.04)


def test_dilate_foreground_changes_only_selected_samples():
    depth_m = make_pole_crops(2).target_m
    dilated = dilate_foreground(depth_m, torch.tensor([True, False]).view(2, 1, 1))
    assert torch.equal(dilated[1], depth_m[1])
    assert (dilated[0, 0] == 8).nonzero().flatten().tolist() == list(range(71, 81))
