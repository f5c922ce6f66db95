"""`depth-completion complete`: dense depth for one image."""

import io
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import typer

from depth_completion_ros.calibration.formats import apply_file_extrinsics
from depth_completion_ros.cli import options
from depth_completion_ros.cli.terminal import print_lines
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.inference.postprocessing import thresholds
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.io.depth_png import read_depth_png, write_depth_png
from depth_completion_ros.io.image_files import read_rgb, write_rgb
from depth_completion_ros.io.output import OutputFile
from depth_completion_ros.io.scan_files import SCAN_SUFFIXES, infer_columns, read_scan
from depth_completion_ros.io.visualization import draw_preview
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.settings import Settings

_CALIBRATION_SETTINGS = ("camera_info_file", "extrinsics", "calibration_size", "distortion_model")
# These steps need a sequence of frames.
_SINGLE_FRAME_SETTINGS = {"deskew": False, "join_sweeps": False, "check_alignment": False}
_STAMP_NS = 10**9  # the pipeline rejects a zero stamp


@partial(options.add_setting_options, names=(*_CALIBRATION_SETTINGS, "cloud_unit", "output_scale"))
def command(
    settings: Settings,
    image: Annotated[Path, typer.Argument(help="The camera image.")],
    lidar: Annotated[Path, typer.Argument(help="A 16-bit sparse depth PNG, or a .bin, .npy, .pcd or .ply.")],
    out: Annotated[
        Path, typer.Option(help="A PNG (meters x 256, 0 for masked), or a .npy (meters, NaN for masked).")
    ] = Path("depth.png"),
    preview: Annotated[bool, typer.Option(help="Also write a preview image, as NAME_preview.jpg.")] = True,
    dense: options.Dense = False,
    units_per_metre: Annotated[
        float, typer.Option(min=1e-3, help="The sparse PNG's scale: 256 for KITTI, 1000 for millimeters.")
    ] = 256.0,
    camera: Annotated[int, typer.Option(min=0, max=3, help="KITTI's camera number.")] = 2,
    rectified: Annotated[bool, typer.Option("--rectified", help="The image is already undistorted.")] = False,
    columns: Annotated[int | None, typer.Option(min=3, help="Floats per .bin point, if not 4.")] = None,
    model: options.Model = "default",
    device: options.Device = "auto",
    min_confidence: options.MinConfidence = thresholds.MIN_CONFIDENCE,
    support_radius: options.SupportRadius = thresholds.SUPPORT_RADIUS,
    overwrite: options.Overwrite = False,
) -> None:
    """Complete one image with one sparse depth PNG or LiDAR scan."""
    inputs = image, lidar, settings.camera_info_file, model
    depth_file = OutputFile(out, (".png", ".npy"), overwrite, inputs)
    if preview:
        preview_file = OutputFile(out.with_name(f"{out.stem}_preview.jpg"), (".jpg",), overwrite, inputs)

    rgb = read_rgb(image)
    frame = None
    if lidar.suffix.lower() == ".png":
        if settings.camera_info_file or settings.extrinsics:
            raise InputError(f"{lidar} is projected already: omit --calibration and --extrinsics")
        rgb, sparse_m = _downsample_inputs(rgb, read_depth_png(lidar, units_per_metre), settings.output_scale)
    else:
        settings = settings.model_copy(update={"image_kind": "rectified" if rectified else "raw"})
        frame = _run_pipeline(rgb, f"/image_{camera}", _read_points(lidar, columns), str(lidar), settings)

    from depth_completion_ros.completer import DepthCompleter  # imports torch, so validate the input first

    completer = DepthCompleter(model, device, min_confidence, support_radius)
    result = completer.complete(rgb, sparse_m) if frame is None else completer.complete_frame(frame)
    depth_m = result.dense if dense else result.depth

    if out.suffix.lower() == ".npy":
        buffer = io.BytesIO()  # given a file, np.save drops the errno of a failed write
        np.save(buffer, depth_m)
        write_atomically(depth_file.prepare_path(), buffer.getvalue())
    else:
        write_depth_png(depth_file.prepare_path(), depth_m)
    if preview:
        write_rgb(preview_file.prepare_path(), draw_preview(result.image, result.sparse, depth_m))
    print_lines(
        f"Wrote {out}: {np.count_nonzero(result.sparse)} returns gave depth for "
        f"{np.isfinite(depth_m).mean():.0%} of the pixels, with {model} on {completer.description}."
    )


def _read_points(path: Path, column_count: int | None) -> np.ndarray:
    """Read (N, 3) points. Without `column_count`, a .bin file must have 4 floats a point."""
    suffix = path.suffix.lower()
    if suffix not in SCAN_SUFFIXES:
        raise InputError(f"cannot read {path}: give a depth .png, or a scan as {', '.join(SCAN_SUFFIXES)}")
    if column_count is None and suffix == ".bin" and path.is_file() and (count := infer_columns(path)) != 4:
        raise InputError(f"{path} seems to have {count} floats a point, not 4: pass --columns {count}")
    return read_scan(path, column_count or 4)[:, :3]


def _run_pipeline(
    rgb: np.ndarray, image_topic: str, points: np.ndarray, cloud_topic: str, settings: Settings
) -> Frame:
    """Send an (H, W, 3) image and (N, 3) points through the pipeline. Raises InputError for its faults."""
    if not settings.camera_info_file:
        raise InputError("a scan needs --calibration", "see --help for the file formats.")
    if not apply_file_extrinsics(settings, image_topic, 1).extrinsics:
        raise InputError(
            f"{settings.camera_info_file} has no LiDAR pose", 'pass --extrinsics "x y z qx qy qz qw"'
        )
    settings = settings.model_copy(update=_SINGLE_FRAME_SETTINGS)
    pipeline = Pipeline(settings, image_topics=[image_topic], cloud_topics=[cloud_topic])
    pipeline.add_image(builders.build_image(_STAMP_NS, "camera", rgb))
    pipeline.add_cloud(builders.build_cloud_from_rows(_STAMP_NS, "lidar", points, "xyz"))
    if frames := pipeline.pop_ready_frames(final=True):
        return frames[0].decode()
    raise InputError(" ".join(map(str, pipeline.recorders[0].faults)) or f"{cloud_topic} gave no frame")


def _downsample_inputs(rgb: np.ndarray, sparse_m: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Resize an (H, W, 3) image and (H, W) depth by `scale`. Each pixel keeps its minimum depth."""
    if scale == 1 or rgb.shape[:2] != sparse_m.shape:  # the completer reports a size mismatch
        return rgb, sparse_m
    height, width = (max(1, round(side * scale)) for side in sparse_m.shape)
    v, u = np.nonzero(sparse_m)
    rows = (2 * v + 1) * height // (2 * sparse_m.shape[0])
    columns = (2 * u + 1) * width // (2 * sparse_m.shape[1])
    resized_m = np.full((height, width), np.inf, np.float32)
    np.minimum.at(resized_m, (rows, columns), sparse_m[v, u])
    return cv2.resize(rgb, (width, height), interpolation=cv2.INTER_AREA), np.nan_to_num(resized_m, posinf=0)
