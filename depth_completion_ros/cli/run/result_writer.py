"""Writes the results of `run` on worker threads: PNGs, previews, a CSV index, a video and a ROS 2 bag."""

import csv
import io
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from depth_completion_ros.cli.source import WORKER_COUNT, FrameSource, RecordedFrame
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import append_atomically
from depth_completion_ros.io.depth_png import write_depth_png
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.io.output import OutputDirectory, build_numbered_pattern
from depth_completion_ros.io.video_file import VideoFile
from depth_completion_ros.io.visualization import draw_preview
from depth_completion_ros.pipeline.outputs.topics import (
    OUTPUTS,
    CompletedFrame,
    build_static_transform_message,
    get_output_topic,
)
from depth_completion_ros.recordings.ros_bag import check_sqlite_path
from depth_completion_ros.recordings.writer import BagWriter, Storage
from depth_completion_ros.utils.text import escape_csv_cell

_FRAME_SUFFIXES = {"depth": ".png", "sparse": ".png", "preview": ".jpg"}
_BAG_OUTPUTS = ("depth/camera_info", "depth/image", "confidence", "color/image")
_BAG_FILES = [Path("bag", name) for name in ("metadata.yaml", "bag.db3", "bag.db3-journal", "bag.mcap")]
_CSV_COLUMNS = ("name", "stamp_ns", "frame_id", "width", "height", "fx", "fy", "cx", "cy")


@dataclass(frozen=True)
class OutputOptions:
    """The optional outputs in `directory`. `depth/` and `frames.csv` are always written."""

    directory: Path
    sparse: bool = False
    previews: bool = True
    video: bool = False
    bag: bool = False
    storage: Storage = "sqlite3"
    dense: bool = False
    """Whether to write the depth before masking."""
    overwrite: bool = False


def create_output_directory(outputs: OutputOptions, source: FrameSource) -> OutputDirectory:
    """Validate `outputs.directory` for the cameras of `source`, without writing to it.

    All earlier frame files are replaced, so that the frames of two runs never mix.
    """
    names = [*(build_numbered_pattern(*item) for item in _FRAME_SUFFIXES.items()), "frames.csv"]
    names += ["preview.mp4"] if outputs.video else []
    patterns = [str(Path(camera, name)) for camera in source.cameras for name in names]
    patterns += ["bag/*"] if outputs.bag else []
    directory = OutputDirectory(
        outputs.directory, "run", patterns, outputs.overwrite, [source.recording.path]
    )
    bag_path = directory.path / "bag"
    if outputs.bag and ("bag" in source.cameras or (bag_path.exists() and not any(bag_path.glob("*")))):
        raise InputError(f"{bag_path} conflicts with --bag", "move it, or choose another directory")
    if outputs.bag and outputs.storage == "sqlite3":
        check_sqlite_path(bag_path)
    return directory


class ResultWriter:
    """Writes `outputs` to `directory` while the next result is computed. `close` finalizes every file.

    Each named camera of `source` has a subdirectory, and all cameras share one bag.
    """

    def __init__(self, directory: OutputDirectory, outputs: OutputOptions, source: FrameSource) -> None:
        self._directory = directory
        self._outputs = outputs
        self._source = source
        self._encode_pool = ThreadPoolExecutor(WORKER_COUNT, "encode")
        self._append_pool = ThreadPoolExecutor(1, "append")  # its one thread owns all the fields below
        self._open_files = ExitStack()
        self._csv_paths: dict[str, Path] = {}
        self._videos: dict[str, VideoFile] = {}
        self._bag: BagWriter | None = None
        self._static_transforms: set[object] = set()
        self._futures: deque[Future[None]] = deque()

    def submit_result(self, recorded: RecordedFrame, result: Any) -> None:
        """Queue the completer's `result` for `recorded`. Blocks while the bounded queue is full."""
        depth_m = result.dense if self._outputs.dense else result.depth
        completed = CompletedFrame(recorded.pending, recorded.frame, result, depth_m)
        preview = self._encode_pool.submit(self._write_images, recorded.name, completed)
        self._futures.append(self._append_pool.submit(self._append_frame, recorded, completed, preview))
        while len(self._futures) > WORKER_COUNT + 1:
            self._futures.popleft().result()

    def close(self) -> None:
        """Wait for the queued results, and close the videos and the bag. Raises the first write error."""
        self._encode_pool.shutdown()
        self._futures.append(self._append_pool.submit(self._open_files.close))
        self._append_pool.shutdown()
        for future in self._futures:
            future.result()

    def _write_images(self, name: str, completed: CompletedFrame) -> np.ndarray | None:
        """Write one frame's image files. Returns its (2H, W, 3) preview, if any output needs it."""
        add_file = partial(self._directory.add_file, completed.pending.camera_name)
        write_depth_png(add_file("depth", f"{name}.png"), completed.depth_m)
        if self._outputs.sparse:
            write_depth_png(add_file("sparse", f"{name}.png"), completed.result.sparse)
        if not (self._outputs.previews or self._outputs.video):
            return None
        preview = draw_preview(completed.result.image, completed.result.sparse, completed.depth_m)
        if self._outputs.previews:
            write_rgb(add_file("preview", f"{name}.jpg"), preview)
        return preview

    def _append_frame(
        self, recorded: RecordedFrame, completed: CompletedFrame, preview_future: Future
    ) -> None:
        preview = preview_future.result()
        camera = recorded.pending.camera_name
        if self._outputs.video:
            if camera not in self._videos:
                path = self._directory.add_file(camera, "preview.mp4")
                video = VideoFile(path, _estimate_frame_rate_hz(self._source, camera), preview.shape)
                self._videos[camera] = self._open_files.enter_context(closing(video))
            self._videos[camera].write_frame(preview)
        if self._outputs.bag:
            self._append_to_bag(recorded, completed)
        if camera not in self._csv_paths:
            self._csv_paths[camera] = self._directory.add_file(camera, "frames.csv")
            _append_csv_row(self._csv_paths[camera], _CSV_COLUMNS)
        frame = recorded.frame
        row = recorded.name, frame.stamp_ns, escape_csv_cell(frame.frame_id), frame.camera.width
        _append_csv_row(self._csv_paths[camera], (*row, frame.camera.height, *frame.camera.intrinsics))

    def _append_to_bag(self, recorded: RecordedFrame, completed: CompletedFrame) -> None:
        if self._bag is None:
            path = self._directory.register_files(_BAG_FILES) / "bag"
            self._bag = self._open_files.enter_context(BagWriter(path, self._outputs.storage))
        for record in recorded.transforms:
            self._bag.write_record(record)
        if (transform := recorded.frame.static_transform) and transform not in self._static_transforms:
            self._static_transforms.add(transform)
            self._bag.write("/tf_static", recorded.time_ns, build_static_transform_message(recorded.frame))
        for name in _BAG_OUTPUTS:
            topic = get_output_topic("/depth_completion", recorded.pending.camera_name, name)
            self._bag.write(topic, recorded.time_ns, OUTPUTS[name].build_message(completed))


def _append_csv_row(path: Path, row: Iterable[object]) -> None:
    line = io.StringIO()
    csv.writer(line).writerow(row)
    append_atomically(path, line.getvalue().encode())


def _estimate_frame_rate_hz(source: FrameSource, camera: str) -> float:
    """Estimate the output rate of `camera` from the message counts, as an integer from 1 to 60."""
    recording = source.recording
    frame_count = recording.topics[source.cameras[camera].image].message_count
    if source.pipeline.camera_pipelines[camera].settings.frame_rate == "lidar":
        frame_count = min(frame_count, recording.topics[source.topics.points[0]].message_count)
    rate_hz = (frame_count - 1) * 1e9 / max(recording.end_ns - recording.start_ns, 1)
    return float(np.clip(round(rate_hz), 1, 60))
