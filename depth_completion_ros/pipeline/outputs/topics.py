"""The output topics and their message builders, for the node and for `run --bag`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from pydantic import Field

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.inference.postprocessing.thresholds import STRICT_CONFIDENCE
from depth_completion_ros.io.visualization import colorize_depth, draw_overlay
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.motion.sources import is_world_frame
from depth_completion_ros.pipeline.outputs import planner_cloud
from depth_completion_ros.pipeline.pending_frame import PendingFrame
from depth_completion_ros.utils.validation import ValidatedModel

if TYPE_CHECKING:
    from depth_completion_ros.completer import Result


class OutputSettings(ValidatedModel):
    planner_voxel: float = Field(
        default=0.1, ge=0.01, le=2, description="Voxel size of planner_points, in meters."
    )
    planner_range: float = Field(
        default=30.0, ge=0.5, le=300, description="Maximum range of planner_points from the LiDAR, in meters."
    )


class CompletedFrame(NamedTuple):
    """The input of the message builders."""

    pending: PendingFrame
    frame: Frame
    result: "Result"
    depth_m: np.ndarray
    """(H, W) float32: the depth to output, masked or dense."""
    settings: OutputSettings = OutputSettings()


class OutputTopic(NamedTuple):
    message_type: str
    build_message: Callable[[CompletedFrame], Any]


def convert_to_millimeters(depth_m: np.ndarray) -> np.ndarray:
    """Convert the (H, W) `depth_m` to uint16 as in REP 118, with 0 for NaN and beyond 65.535 m."""
    depth_mm = depth_m * np.float32(1000)
    np.copyto(depth_mm, 0, where=~(depth_mm < 65535.5))
    return np.rint(depth_mm, out=depth_mm).astype(np.uint16)


def build_colored_points(depth_m: np.ndarray, image: np.ndarray, camera: Camera) -> np.ndarray:
    """Return (N, 4) float32 for the finite pixels of the (H, W) `depth_m`: x, y, z in m, and PCL's packed
    rgb from the (H, W, 3) uint8 `image`."""
    x, y = (depth_m * slopes for slopes in camera.compute_ray_slopes())
    bgra = cv2.cvtColor(image, cv2.COLOR_RGB2BGRA)
    bgra[..., 3] = 0  # with alpha 255, many colors would be NaN as floats, which readers drop
    rows = cv2.merge([x, y, depth_m, bgra.view(np.float32)[..., 0]])
    # Masking one 16-byte item per point is several times faster than masking rows of four floats.
    return rows.view(np.complex128).ravel()[np.isfinite(depth_m).ravel()].view(np.float32).reshape(-1, 4)


def _define_image_topic(get_pixels: Callable[[CompletedFrame], np.ndarray]) -> OutputTopic:
    def build_message(completed: CompletedFrame) -> Any:
        return builders.build_image(completed.frame.stamp_ns, completed.frame.frame_id, get_pixels(completed))

    return OutputTopic(builders.IMAGE, build_message)


def _build_camera_info_message(completed: CompletedFrame) -> Any:
    frame = completed.frame
    return builders.build_camera_info(frame.stamp_ns, frame.frame_id, **frame.camera.to_camera_info_fields())


def _build_points_message(completed: CompletedFrame) -> Any:
    frame = completed.frame
    rows = build_colored_points(completed.depth_m, completed.result.image, frame.camera)
    return builders.build_cloud_from_rows(frame.stamp_ns, frame.frame_id, rows, ("x", "y", "z", "rgb"))


def _build_planner_message(completed: CompletedFrame) -> Any:
    pending, frame, result, _, settings = completed
    depth_m = np.where(result.confidence >= STRICT_CONFIDENCE, result.depth, np.float32(np.nan))
    scan = pending.scans[0]
    frame_id, camera_from_target = scan.sweep.newest_cloud.frame_id, scan.camera_from_lidar
    # A cloud in a fixed frame does not give the LiDAR's position, so the camera's frame is used.
    if is_world_frame(frame_id) or np.abs(camera_from_target[:3, 3]).max() > 100:
        frame_id, camera_from_target = frame.frame_id, planner_cloud.get_correction(frame.scans[0])
    voxel_m, range_m = settings.planner_voxel, settings.planner_range
    rows = planner_cloud.build_planner_cloud(frame, depth_m, camera_from_target, voxel_m, range_m)
    return builders.build_cloud_from_rows(scan.exposure_ns, frame_id, rows, planner_cloud.PLANNER_FIELDS)


# In publishing order: the latency-critical outputs are first.
OUTPUTS = {
    "depth/camera_info": OutputTopic(builders.CAMERA_INFO, _build_camera_info_message),
    "depth/image": _define_image_topic(lambda completed: completed.depth_m),
    "planner_points": OutputTopic(builders.CLOUD, _build_planner_message),
    "depth/image_raw": _define_image_topic(lambda completed: convert_to_millimeters(completed.depth_m)),
    "confidence": _define_image_topic(lambda completed: completed.result.confidence),
    "color/image": _define_image_topic(lambda completed: completed.result.image),
    "dense/camera_info": OutputTopic(builders.CAMERA_INFO, _build_camera_info_message),
    "dense/image": _define_image_topic(lambda completed: completed.result.dense),
    "points": OutputTopic(builders.CLOUD, _build_points_message),
    "preview": _define_image_topic(lambda completed: colorize_depth(completed.depth_m)),
    "overlay": _define_image_topic(
        lambda completed: draw_overlay(completed.result.image, completed.result.sparse)
    ),
}


def get_output_topic(node_name: str, camera_name: str, output_name: str) -> str:
    """Return the topic of `output_name`, a key of OUTPUTS. `camera_name` is empty for a single camera."""
    return "/".join(filter(None, (node_name, camera_name, output_name)))


def build_static_transform_message(frame: Frame) -> Any:
    """Return the TFMessage for `frame.static_transform`, which adds a stereo camera's center to TF."""
    assert frame.static_transform is not None
    pose = rigid.from_pose([*frame.static_transform.translation_m, 0, 0, 0, 1])
    link = frame.static_transform.parent_frame_id, frame.frame_id, pose
    return builders.build_transforms(frame.stamp_ns, [link])
