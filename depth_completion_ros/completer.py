"""`DepthCompleter`: projects scans, preprocesses, runs the model and postprocesses."""

import copy
import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import Frame
from depth_completion_ros.geometry.projection import project_returns
from depth_completion_ros.geometry.returns import Returns
from depth_completion_ros.inference.backends.device import choose_device
from depth_completion_ros.inference.backends.registry import summarize_error
from depth_completion_ros.inference.backends.selector import BackendSelector
from depth_completion_ros.inference.backends.tuning import Trial
from depth_completion_ros.inference.estimator import Model
from depth_completion_ros.inference.local_map.merge import merge_map_depth
from depth_completion_ros.inference.local_map.observation import DepthMaps, observe_frame
from depth_completion_ros.inference.local_map.surfel_map import LocalMap
from depth_completion_ros.inference.postprocessing import thresholds
from depth_completion_ros.inference.postprocessing.masking import postprocess_maps
from depth_completion_ros.inference.preprocessing.network_input import preprocess_frame
from depth_completion_ros.inference.preprocessing.roi import InferenceRoi, select_roi
from depth_completion_ros.models.checkpoint import load_checkpoint
from depth_completion_ros.models.classical import ClassicalModel
from depth_completion_ros.models.network import DepthNetwork
from depth_completion_ros.utils import limits
from depth_completion_ros.utils.allocator import keep_scratch_memory, release_scratch_memory

log = logging.getLogger(__name__)

SCRATCH_MIB = 256
"""Freed memory that the process keeps for the next frame."""
MAX_TRACKED_CAMERAS = 32


class InferenceError(RuntimeError):
    """The input was valid, but the model failed to run or its output is not finite."""


@dataclass(frozen=True, eq=False)
class Result:
    """The maps of one frame, as NumPy arrays in host memory."""

    depth: np.ndarray
    """(H, W) float32 meters, NaN where masked."""
    dense: np.ndarray
    """(H, W) float32 meters before masking: finite and positive everywhere."""
    confidence: np.ndarray
    """(H, W) float32 from 0 to 1: 1 at a return, and 0 outside the LiDAR's support."""
    image: np.ndarray
    """(H, W, 3) uint8 RGB, pixel-aligned with the depth."""
    returns: Returns
    visible_returns: Returns

    @cached_property
    def sparse(self) -> np.ndarray:
        """(H, W) float32 meters: every projected return, and 0 elsewhere."""
        return self.returns.to_depth_map()

    @cached_property
    def visible(self) -> np.ndarray:
        """`sparse` without the returns that are occluded from the camera."""
        return self.visible_returns.to_depth_map()


def load_model(model: str | Path | DepthNetwork) -> Model:
    """Load a shipped model by name or a checkpoint by path, or copy a network, as fp32 on the CPU."""
    if isinstance(model, DepthNetwork):
        return copy.deepcopy(model).cpu().float().eval()
    return ClassicalModel() if model == "classical" else load_checkpoint(model)


class DepthCompleter:
    """Completes sparse depth, guided by an image. Thread-safe: concurrent calls are serialized.

    `model` is a shipped name, `classical`, a checkpoint path or a network. `device` is `auto`, `cpu`, `cuda`
    or `cuda:N`. Pixels below `min_confidence` are masked, as are gaps in the scan of more than about
    `support_radius` missing returns. `working_scale` is the network's resolution as a fraction of the
    image's, or 0 for automatic. The last three are attributes that may change between frames.
    """

    def __init__(
        self,
        model: str | Path | DepthNetwork = "default",
        device: str = "auto",
        min_confidence: float = thresholds.MIN_CONFIDENCE,
        support_radius: float = thresholds.SUPPORT_RADIUS,
        working_scale: float = 0.0,
    ) -> None:
        self.min_confidence = min_confidence
        self.support_radius = support_radius
        self.working_scale = working_scale
        self._validate_settings()
        self.device = choose_device(str(device))
        self.backend_selector = BackendSelector(
            load_model(model), self.device, cpu_as_last_resort=device == "auto"
        )
        self._previous_rois: dict[Hashable, InferenceRoi] = {}
        self._local_map = LocalMap()
        self._image_sizes: deque[tuple[int, int]] = deque(maxlen=MAX_TRACKED_CAMERAS)
        self._lock = threading.Lock()
        keep_scratch_memory(SCRATCH_MIB)

    @property
    def description(self) -> str:
        """The device, the active backend, and the reason why each faster backend is unavailable."""
        return self.backend_selector.description

    @property
    def licence(self) -> str:
        """The license of the weights; empty if they state none."""
        return getattr(self.backend_selector.model, "licence", "")

    def complete_frame(self, frame: Frame) -> Result:
        """Complete the scans of `frame`: project, preprocess, infer, postprocess.

        `frame.camera_name` or a non-empty `frame.frame_id` identifies the camera. The inference scale and
        orientation of an identified camera have hysteresis. A frame with `odom_from_camera` updates the local
        map, and takes depth from it above and below the scan. Other frames are independent of each other.
        """
        _validate_frame(frame)
        # The key holds only the hash, since a reference would keep a replaced camera's remap tables alive.
        is_identified = frame.frame_id or frame.camera_name is not None
        camera_id = (hash(frame.camera), frame.frame_id, frame.camera_name) if is_identified else None
        image = frame.camera.rectify(frame.image)
        valid_mask = frame.camera.get_valid_mask()
        returns, visible = project_returns(frame)
        with self._guard_inference(visible):
            roi = self._select_roi(visible, frame.lidar_up, camera_id)
            inputs = preprocess_frame(image, visible, roi)
            maps = self.backend_selector(inputs.image, inputs.sparse, self.support_radius)
            masked = DepthMaps(*postprocess_maps(maps, inputs, self.min_confidence, valid_mask))
            if frame.odom_from_camera is not None:
                observation = observe_frame(frame, image, visible, masked, roi.quarter_turns)
                inverse_depth = self._local_map.update(frame, observation)
                merge_map_depth(masked, inverse_depth, observation, image, valid_mask, self.min_confidence)
        return Result(*masked, image, returns, visible)

    def complete(self, image: np.ndarray, sparse: np.ndarray) -> Result:
        """Complete a depth map that is already projected. The result does not depend on earlier calls.

        `image` is (H, W, 3) uint8 RGB. `sparse` is (H, W) float meters, with 0, NaN or inf for no return.
        """
        image = np.asarray(image)
        _validate_image(image)
        returns = _extract_returns(np.asarray(sparse), image.shape[:2])
        image = image.copy()
        with self._guard_inference(returns):
            inputs = preprocess_frame(image, returns, self._select_roi(returns))
            maps = self.backend_selector(inputs.image, inputs.sparse, self.support_radius)
            masked = postprocess_maps(maps, inputs, self.min_confidence)
        return Result(*masked, image, returns, returns)

    def wait_until_tuned(
        self, seconds: float = limits.TUNING_TIMEOUT_S, progress: Callable[[str], None] = log.info
    ) -> list[Trial]:
        """Find and cache the fastest backend for the last frame's size, unless one is already cached.

        `seconds` is the timeout, and `progress` receives status lines. Returns the trials that ran.
        """
        with self._lock:
            return self.backend_selector.tune(seconds, progress)

    def reset(self) -> None:
        """Free the memory, the local map and the per-camera state, and re-enable failed backends."""
        with self._lock:
            self.backend_selector.reset()
            self._previous_rois.clear()
            self._local_map.reset()
            release_scratch_memory()

    @contextmanager
    def _guard_inference(self, returns: Returns) -> Iterator[None]:
        """Check the preconditions, hold the lock, and convert any failure in the block to InferenceError."""
        self._validate_settings()
        if not len(returns.depth_m):
            cause = "no points in view: nothing projects into the image"
            raise InputError(cause, "check the extrinsics", code="no_points_in_view")
        with self._lock:
            if returns.size not in self._image_sizes:
                self._image_sizes.append(returns.size)
                release_scratch_memory()  # An earlier image size may have needed far more.
            try:
                yield
            except Exception as error:  # torch and OpenCV report out-of-memory with many exception types.
                message = f"inference failed on {self.device}: {summarize_error(error)}"
                raise InferenceError(message) from error

    def _select_roi(
        self, returns: Returns, lidar_up: np.ndarray | None = None, camera_id: Hashable = None
    ) -> InferenceRoi:
        """Select the inference ROI. State is read and stored only under a `camera_id`."""
        # A CUDA graph has a fixed input size, so only the CPU crops to each frame's returns.
        crop = self.backend_selector.active_backend.device.type == "cpu"
        previous = self._previous_rois.pop(camera_id, None)
        roi = select_roi(returns, self.working_scale, crop, lidar_up, previous)
        if camera_id is not None:
            self._previous_rois[camera_id] = roi
            if len(self._previous_rois) > MAX_TRACKED_CAMERAS:
                del self._previous_rois[next(iter(self._previous_rois))]  # the least recently used
        return roi

    def _validate_settings(self) -> None:
        for name, value, (low, high) in (
            ("min_confidence", self.min_confidence, thresholds.MIN_CONFIDENCE_RANGE),
            ("support_radius", self.support_radius, thresholds.SUPPORT_RADIUS_RANGE),
        ):
            if not low <= value <= high:
                raise InputError(f"{name} is {value}; expected {low:g} to {high:g}")
        if self.working_scale and not limits.MIN_WORKING_SCALE <= self.working_scale <= 1:
            expected = f"expected {limits.MIN_WORKING_SCALE} to 1, or 0 for automatic"
            raise InputError(f"working_scale is {self.working_scale}; {expected}")


def _validate_image(image: np.ndarray) -> None:
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise InputError(f"the image is {image.dtype} of shape {image.shape}; expected uint8 RGB (H, W, 3)")
    limits.check_image_size(image.shape[1], image.shape[0])


def _validate_frame(frame: Frame) -> None:
    _validate_image(frame.image)
    limits.check_point_count(frame.point_count)
    expected = (frame.camera.source_height, frame.camera.source_width)
    if frame.image.shape[:2] != expected:
        raise InputError(f"the image has shape {frame.image.shape[:2]}, but its camera has {expected}")
    pose = frame.odom_from_camera
    if pose is not None and (np.shape(pose) != (4, 4) or not np.isfinite(pose).all()):
        raise InputError(
            "odom_from_camera is not a finite (4, 4) matrix", "use None for a frame without a pose"
        )


def _extract_returns(sparse: np.ndarray, image_size: tuple[int, ...]) -> Returns:
    if sparse.shape != image_size:
        raise InputError(f"sparse has shape {sparse.shape}; expected {image_size}, like the image")
    if sparse.dtype.kind != "f":
        raise InputError(f"sparse is {sparse.dtype}; expected float meters (a KITTI PNG is meters x 256)")
    returns = Returns.from_depth_map(np.ascontiguousarray(sparse, np.float32))
    if (returns.depth_m < 0).any():
        raise InputError("sparse holds negative depths", "use 0 for no return")
    return returns
