"""The KITTI depth completion dataset, in the layout of its download or of other projects."""

from pathlib import Path

from depth_completion_ros.errors import InputError
from depth_completion_ros.training.datasets import base
from depth_completion_ros.training.datasets.base import DepthSample, FrameFiles, Split, index_files_by_stem
from depth_completion_ros.training.datasets.kitti_lines import LINE_COUNTS, keep_lines

LAYOUT = (
    "KITTI's {train,val}/DRIVE/proj_depth/{velodyne_raw,groundtruth}/image_02/*.png, "
    "or depth_selection/{val_selection_cropped,test_depth_completion_anonymous}/{image,velodyne_raw}/*.png"
)
CROP_SIZE = (352, 1216)
_SELECTIONS = {"val": "val_selection_cropped", "test": "test_depth_completion_anonymous"}
_SELECTION_PARENTS = ("", "depth_selection", "data_depth_selection", "data_depth_selection/depth_selection")
_SPARSE_ARCHIVE = "data_depth_velodyne"
_LABEL_ARCHIVE = "data_depth_annotated"


class KittiDataset(base.DepthDataset):
    kind = "kitti"
    crop_description = f"bottom-centre {CROP_SIZE[1]}x{CROP_SIZE[0]}"
    density_unit = "lines"
    densities = LINE_COUNTS

    def read_sample(self, index: int, density: int | None = None, seed: int = 0) -> DepthSample:
        sample = super().read_sample(index)
        sample = sample._replace(sparse=keep_lines(sample.sparse, sample.name, density or LINE_COUNTS[0]))
        height, width = sample.sparse.shape
        crop_height, crop_width = min(height, CROP_SIZE[0]), min(width, CROP_SIZE[1])
        return sample.crop(height - crop_height, (width - crop_width) // 2, crop_height, crop_width)


def find_dataset(root: Path, split: Split, raw_root: Path | None) -> KittiDataset | None:
    """Return `split` under `root`, or None. For `val`, the official selection takes priority."""
    root = next(filter(_is_kitti_root, (root, root / "depth", root / "kitti_depth" / "depth")), root)
    selections = [root / parent / _SELECTIONS[split] for parent in _SELECTION_PARENTS if split in _SELECTIONS]
    for directory in (root, *selections):
        if frames := _list_selection_frames(directory):
            return KittiDataset(directory, frames)
    for directory in (root / split, root / _SPARSE_ARCHIVE / split, root / _LABEL_ARCHIVE / split, root):
        pattern = "proj_depth" if (directory / "proj_depth").is_dir() else "*/proj_depth"
        drives = sorted(path.parent.absolute() for path in directory.glob(pattern))
        if frames := [frame for drive in drives for frame in _list_drive_frames(drive, raw_root)]:
            return KittiDataset(directory, frames)
    return None


def _is_kitti_root(directory: Path) -> bool:
    return any((directory / name).is_dir() for name in (_SPARSE_ARCHIVE, *_SELECTION_PARENTS[1:]))


def _list_selection_frames(root: Path) -> list[FrameFiles]:
    """List a selection, where each file name contains its directory's name, except in the test set."""
    indexes = {
        name: index_files_by_stem(root / name) for name in ("velodyne_raw", "image", "groundtruth_depth")
    }

    def find_file(name: str, sparse: Path) -> Path:
        stem = sparse.stem.replace("velodyne_raw", name)
        return base.find_matching_file(indexes[name], stem, root / name, sparse)

    frames = []
    for stem, sparse in indexes["velodyne_raw"].items():
        target = find_file("groundtruth_depth", sparse) if indexes["groundtruth_depth"] else None
        frames.append(
            FrameFiles(stem.replace("velodyne_raw_", ""), find_file("image", sparse), sparse, target)
        )
    return frames


def _list_drive_frames(drive: Path, raw_root: Path | None) -> list[FrameFiles]:
    frames = []
    for camera in ("image_02", "image_03"):
        sparse_directory = _find_depth_directory(drive, _SPARSE_ARCHIVE, "velodyne_raw") / camera
        target_directory = _find_depth_directory(drive, _LABEL_ARCHIVE, "groundtruth") / camera
        if required := index_files_by_stem(target_directory) or index_files_by_stem(sparse_directory):
            directories = _find_image_directory(drive, camera, raw_root), sparse_directory, target_directory
            matched = base.match_frame_files(
                required, {path: index_files_by_stem(path) for path in directories}
            )
            frames += [frame._replace(name=f"{drive.name}_{frame.name}_{camera}") for frame in matched]
    return frames


def _find_depth_directory(drive: Path, archive: str, content: str) -> Path:
    """Locate `content`, whether the two archives were extracted separately or into one tree."""
    separate = drive.parent.parent.parent / archive / drive.parent.name / drive.name / "proj_depth" / content
    return separate if separate.is_dir() else drive / "proj_depth" / content


def _find_image_directory(drive: Path, camera: str, raw_root: Path | None) -> Path:
    # Sparse-to-Dense copies the images into data_rgb, and PENet has kitti_raw beside kitti_depth.
    root, raw_drive = drive.parent.parent.parent, Path(drive.name[:10], drive.name)
    candidates = [drive, root / "data_rgb" / drive.parent.name / drive.name]
    if raw_root is None:
        candidates += [parent / "kitti_raw" / raw_drive for parent in (root.parent, root.parent.parent)]
    else:
        candidates = [raw_root / raw_drive, raw_root / drive.name, *candidates]
    for candidate in candidates:
        if (candidate / camera / "data").is_dir():
            return candidate / camera / "data"
    raise InputError(
        f"no images for {drive.name}: the directory {candidates[0] / camera / 'data'} does not exist. "
        "Specify the root of KITTI's raw data, with data.raw=DIR for train or --raw DIR for evaluate"
    )
