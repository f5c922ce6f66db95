"""Detection of the recording format at a path."""

from pathlib import Path

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.recordings.bag_directory import find_bag_splits, open_bag_directory
from depth_completion_ros.recordings.file_directory import FileDirectory
from depth_completion_ros.recordings.kitti360_drive import (
    Kitti360Drive,
    find_kitti360_drives,
    is_kitti360_drive,
)
from depth_completion_ros.recordings.kitti_drive import KittiDrive, is_kitti_drive
from depth_completion_ros.recordings.kitti_tracking import (
    KittiTrackingSequence,
    find_tracking_sequences,
    is_tracking_sequence,
)
from depth_completion_ros.recordings.mcap_file import MCAP_MAGIC, McapFile
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.ros_bag import RosBag
from depth_completion_ros.recordings.sensor_files import has_images_and_scans

_FORMATS = "a ROS 1 or ROS 2 bag, an .mcap or .db3 file, a KITTI drive, or a directory of images and scans"


def open_recording(path: Path | str) -> Recording:
    """Open a ROS 1 bag, a ROS 2 bag, an MCAP file, a KITTI drive, or a directory of images and scans."""
    path = expand_home(path)
    if not path.exists():
        raise InputError(f"{path} does not exist: give {_FORMATS}")
    if path.name == "metadata.yaml":
        path = path.parent
    try:
        recording = _open_directory(path) if path.is_dir() else _open_file(path)
        recording.detect_video_topics()
        return recording
    except (InputError, OSError):
        raise
    except Exception as error:  # each storage library raises its own exception types for a corrupt file
        cause = f"cannot read {path}: {str(error).rstrip('.') or type(error).__name__}"
        fix = "`rosbag reindex` repairs a truncated ROS 1 bag" if ".bag" in path.suffixes else ""
        raise InputError(cause, fix) from error


def _open_file(path: Path) -> Recording:
    with path.open("rb") as stream:
        header = stream.read(16)
    if header.startswith(MCAP_MAGIC) or path.name.endswith(".mcap.zstd"):
        return McapFile(path, [path])
    if header.startswith((b"#ROSBAG", b"SQLite format 3")) or path.name.endswith(".db3.zstd"):
        return RosBag(path, [path], ros1=header.startswith(b"#ROSBAG"))
    raise InputError(f"{path} is {'not a recording' if header else 'empty'}: give {_FORMATS}")


def _open_directory(path: Path) -> Recording:
    if is_kitti360_drive(path):
        return Kitti360Drive(path)
    if is_kitti_drive(path):
        return KittiDrive(path)
    if bag := open_bag_directory(path):
        return bag
    datasets = [*find_kitti360_drives(path), *find_tracking_sequences(path)]
    if not datasets and has_images_and_scans(path):
        return FileDirectory(path)
    if is_tracking_sequence(path):
        return KittiTrackingSequence(path)

    bags = find_bag_splits(path)
    drives = [d for depth in ("", "*/") for d in sorted(path.glob(f"{depth}*_drive_*")) if is_kitti_drive(d)]
    drives = datasets or drives
    if len(drives) == 1 and not bags:
        return _open_directory(drives[0])
    sequences = [file.parent for depth in ("*", "*/*") for file in sorted(path.glob(f"{depth}/calib.txt"))]
    choices = [str(choice.relative_to(path)) for choice in [*(bag[0] for bag in bags), *drives, *sequences]]
    choices = choices or [child.name for child in sorted(path.glob("[!.]*/")) if has_images_and_scans(child)]
    if not choices:
        raise InputError(f"{path} contains no recording: give {_FORMATS}")
    examples = ", ".join(choices[:5]) + (", ..." if len(choices) > 5 else "")
    fix = f"give one of them ({examples})"
    if any(len(splits) > 1 for splits in bags):
        fix = f"move the splits of each into a separate directory (their first files are {examples})"
    raise InputError(f"{path} contains {len(choices)} recordings: {fix}")
