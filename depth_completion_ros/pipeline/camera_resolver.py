"""The calibration history of a camera, and the camera model of each image."""

from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.calibration.camera_model import ResolvedCamera, get_baseline, resolve_camera_model
from depth_completion_ros.calibration.formats import read_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import StaticTransform
from depth_completion_ros.geometry.transforms import TransformBuffer
from depth_completion_ros.messages.fields import get_frame_id, get_stamp_ns
from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline.stereo_baseline import is_baseline_in_tf
from depth_completion_ros.settings import Settings

_MAX_INFO_LEAD_NS = 3_000_000_000  # a CameraInfo further ahead is on another clock, and applies immediately


@dataclass(frozen=True)
class CameraView:
    """The camera model of one image, and the TF frame in which that image is given."""

    resolved: ResolvedCamera
    image_frame_id: str

    @property
    def static_transform(self) -> StaticTransform | None:
        """The stereo baseline from the image's frame to the output frame, if the two differ."""
        position_m = self.resolved.position_m
        return StaticTransform(self.image_frame_id, position_m) if any(position_m) else None

    @property
    def output_frame_id(self) -> str:
        """Both cameras of a stereo pair may use one frame, so the name includes the baseline's direction."""
        x, y, _ = self.resolved.position_m
        side = ("right" if x > 0 else "left") if abs(x) >= abs(y) else ("below" if y > 0 else "above")
        return f"{self.image_frame_id}_{side}_optical" if self.static_transform else self.image_frame_id

    @property
    def notes(self) -> dict[str, str]:
        """By subject, how the calibration is interpreted."""
        frame_note = f"Outputs are in {self.output_frame_id!r}, a baseline from {self.image_frame_id!r}."
        notes = {"calibration": self.resolved.description}
        return notes | {"baseline": frame_note} if self.static_transform else notes


class CameraResolver:
    """Finds the calibration of each image on `image_topic`, in a file or in the CameraInfo history."""

    def __init__(self, image_topic: str, transforms: TransformBuffer) -> None:
        self._topic = image_topic
        self._transforms = transforms
        self._file_calibration: CameraCalibration | None = None
        self._calibrations: deque[tuple[int, CameraCalibration]] = deque(maxlen=64)
        """Each is valid from its stamp on."""
        self._image_stamps_ns: deque[int] = deque(maxlen=3)
        self._info_stamp_ns = 0
        self._info_frame_id = ""
        self._resolve_model = lru_cache(maxsize=2)(resolve_camera_model)
        self._is_baseline_in_tf = lru_cache(maxsize=1)(self._find_baseline_in_tf)

    @property
    def has_calibration(self) -> bool:
        return bool(self._file_calibration or self._calibrations)

    def load_calibration_file(self, path: str) -> None:
        """Use the calibration in `path` instead of CameraInfo, or CameraInfo again if `path` is empty."""
        self._file_calibration = read_calibration(path, self._topic) if path else None

    def add_image_stamp(self, stamp_ns: int) -> None:
        self._image_stamps_ns.append(stamp_ns)

    def add_camera_info(self, message: Any) -> None:
        stamp_ns, calibration = get_stamp_ns(message), CameraCalibration.from_message(message)
        if not self._calibrations or self._calibrations[-1][1] != calibration:
            if stamp_ns <= self._info_stamp_ns:  # unstamped or after a time jump, so it applies immediately
                self._calibrations.clear()
            self._calibrations.append((stamp_ns, calibration))
        elif stamp_ns < self._calibrations[-1][0]:
            self._calibrations = deque([(stamp_ns, calibration)], self._calibrations.maxlen)
        self._info_stamp_ns = stamp_ns
        self._info_frame_id = get_frame_id(message)

    def is_camera_info_pending(self, stamp_ns: int) -> bool:
        """Whether each image has its own CameraInfo, and that for `stamp_ns` has not arrived yet."""
        is_per_image = not self._file_calibration and self._info_stamp_ns in self._image_stamps_ns
        return is_per_image and self._info_stamp_ns < stamp_ns

    def get_frame_id(self, image: CameraImage, settings: Settings) -> str:
        return settings.camera_frame.lstrip("/") or image.frame_id or self._info_frame_id

    def resolve_camera(self, image: CameraImage, settings: Settings) -> CameraView:
        """Return the camera of `image`. Raises InputError if it has no usable calibration."""
        if not self.has_calibration:
            fix = "check the camera_info topic beside the image, or set camera_info_file."
            raise InputError("No camera_info has arrived for the images", fix, "no_camera_info")
        calibration = self._file_calibration or self._find_calibration(image.stamp_ns)
        frame_id = self.get_frame_id(image, settings)
        is_in_tf = self._is_baseline_in_tf(calibration, frame_id, len(self._transforms.links))
        model = self._resolve_model(calibration, image.width, image.height, settings, self._topic, is_in_tf)
        return CameraView(model, frame_id)

    def _find_calibration(self, stamp_ns: int) -> CameraCalibration:
        for start_ns, calibration in reversed(self._calibrations):
            if not 0 < start_ns - stamp_ns < _MAX_INFO_LEAD_NS:
                return calibration
        return self._calibrations[0][1]

    def _find_baseline_in_tf(self, calibration: CameraCalibration, frame_id: str, link_count: int) -> bool:
        """`link_count` is only a cache key: a new TF link can change the result."""
        return is_baseline_in_tf(self._transforms, frame_id, self._topic, get_baseline(calibration))
