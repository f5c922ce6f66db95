"""The settings of the pipeline."""

import math
import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from depth_completion_ros.errors import InputError
from depth_completion_ros.utils.validation import ValidatedModel


def parse_numbers(value: Any, name: str) -> tuple[float, ...]:
    """Parse `value`, a sequence of numbers or a string of them. `name` identifies it in errors.

    The string form exists because ROS rejects a list that mixes integers and floats.
    """
    tokens = re.findall(r"[^\s,;\[\]]+", value) if isinstance(value, str) else value
    try:
        return tuple(map(float, tokens))
    except (TypeError, ValueError):
        raise InputError(f"{name} is {value!r}", "give numbers separated by spaces or commas.") from None


def convert_matrix_to_pose(numbers: Sequence[float], name: str, inverted: bool = False) -> tuple[float, ...]:
    """Convert a row-major 4x4 or 3x4 transform, or its inverse if `inverted`, to x y z qx qy qz qw.

    Raises InputError, which mentions `name`, if `numbers` is not a rigid transform.
    """
    import numpy as np  # imported here so that --help loads neither NumPy nor SciPy
    from scipy.spatial.transform import Rotation

    if len(numbers) not in (12, 16):
        raise InputError(f"{name} has {len(numbers)} numbers", "give the 16 of a 4x4 matrix.")
    if tuple(numbers[12:]) not in ((), (0, 0, 0, 1)):
        raise InputError(f"The last row of {name} is not 0 0 0 1", "write the matrix row by row.")
    matrix = np.reshape(numbers[:12], (3, 4))
    rotation, position = matrix[:, :3], matrix[:, 3]
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02) or np.linalg.det(rotation) < 0:
        raise InputError(f"{name} holds no rotation", "write the matrix row by row, with the position last.")
    if inverted:
        rotation, position = rotation.T, -rotation.T @ position
    return (*position.tolist(), *Rotation.from_matrix(rotation).as_quat().tolist())


class Settings(ValidatedModel):
    """Each field is a node parameter and a command-line option of the same name."""

    extrinsics: tuple[float, ...] = Field(
        default=(),
        description="x y z qx qy qz qw of the LiDAR in the camera's optical frame, once per LiDAR. "
        "A 4x4 matrix is also accepted. Empty means the pose in camera_info_file, or else TF.",
    )
    camera_frame: str = Field(
        default="", description="The camera's optical frame. Empty means the image's frame_id."
    )
    camera_info_file: str = Field(
        default="",
        description="A file of camera_calibration, OpenCV, Kalibr, Autoware or KITTI to use in place "
        "of camera_info.",
    )
    image_kind: Literal["auto", "raw", "rectified"] = Field(
        default="auto",
        description="Whether images still have lens distortion. auto: rectified if the topic's name says so.",
    )
    distortion_model: Literal["auto", "plumb_bob", "rational_polynomial", "equidistant"] = Field(
        default="auto", description="The lens model. auto: the one that the calibration names."
    )
    frame_axes: Literal["auto", "raw", "rectified"] = Field(
        default="auto",
        description="Whether the optical frame has the raw camera's axes, or those after the calibration's "
        "rotation R.",
    )
    baseline: Literal["auto", "apply", "ignore"] = Field(
        default="auto",
        description="Whether P's fourth column moves the camera away from its frame. "
        "auto: unless TF already does.",
    )
    calibration_size: Literal["strict", "resized", "cropped"] = Field(
        default="strict",
        description="For images of another size than the calibration: reject them, or treat them as resized "
        "or as cropped at the bottom and right.",
    )
    output_scale: float = Field(
        default=1.0, ge=0.05, le=1, description="Size of the outputs relative to the image."
    )
    max_time_difference: float = Field(
        default=0.06, ge=0, le=1, description="Maximum time between a cloud and its image, in seconds."
    )
    clock_offset: float = Field(
        default=0.0,
        ge=-4e9,
        le=4e9,
        description="Seconds added to an image's stamp to give its exposure time on the LiDAR's clock.",
    )
    max_clock_difference: float = Field(
        default=0.8,
        ge=0.1,
        le=2,
        description="Seconds by which the stamps of images and clouds that arrive together may differ.",
    )
    deskew: bool = Field(
        default=True, description="Move each point to the exposure time, using the vehicle's motion."
    )
    deskewed_to: Literal["auto", "none", "stamp", "start", "middle", "end"] = Field(
        default="auto",
        description="The instant that the clouds' producer has already deskewed them to: their stamp, or the "
        "start, middle or end of their point times. none: raw clouds. auto: from the topic and the points.",
    )
    readout_time: float = Field(
        default=0.0,
        ge=-0.2,
        le=0.2,
        description="For a rolling shutter, the seconds from the first row, which is at the stamp, to the "
        "last. Negative if the bottom row is read first.",
    )
    cloud_unit: Literal["auto", "m", "cm", "mm"] = Field(
        default="auto",
        description="The unit of the clouds' x, y and z. auto: meters, with a check of the ranges.",
    )
    frame_rate: Literal["lidar", "camera"] = Field(
        default="lidar",
        description="lidar: a frame for each sweep. camera: one for each image, from the latest sweep.",
    )
    max_sweep_age: float = Field(
        default=0.25,
        ge=0,
        le=1,
        description="With frame_rate camera, the maximum age of a sweep, in seconds.",
    )
    join_sweeps: bool = Field(default=True, description="Join clouds that each hold a sector of one sweep.")
    gather_scans: int = Field(
        default=1, ge=1, le=8, description="Number of scans to accumulate, for a non-repetitive LiDAR."
    )
    local_map: bool = Field(
        default=False,
        description="Use earlier scans for depth outside the newest scan. Needs odometry, a twist or TF.",
    )
    check_alignment: bool = Field(
        default=True, description="Check that the LiDAR's depth edges lie on the image's edges."
    )
    correct_alignment: bool = Field(
        default=True,
        description="Correct a rotation of up to 3 degrees and a clock offset of up to 0.5 s that the check "
        "finds.",
    )
    stop_if_misaligned: bool = Field(
        default=True, description="Output no depth while the check finds a gross misalignment."
    )

    def get_extrinsics(self, lidar_index: int) -> tuple[float, ...]:
        """Return x y z qx qy qz qw of the LiDAR on the cloud topic with `lidar_index`."""
        return self.extrinsics[7 * lidar_index : 7 * lidar_index + 7]

    def get_exposure_ns(self, image_stamp_ns: int) -> int:
        """Return the exposure time on the LiDAR's clock of the image with `image_stamp_ns`."""
        return image_stamp_ns + self.clock_offset_ns

    @property
    def cloud_unit_m(self) -> float:
        return {"cm": 0.01, "mm": 0.001}.get(self.cloud_unit, 1.0)

    @property
    def clock_offset_ns(self) -> int:
        return round(self.clock_offset * 1e9)

    @field_validator("extrinsics", mode="before")
    @classmethod
    def _parse_extrinsics(cls, value: Any) -> tuple[float, ...]:
        numbers = parse_numbers(value, "extrinsics")
        matrix_size = 12 if len(numbers) == 12 else 16
        if not all(map(math.isfinite, numbers)) or (len(numbers) % 7 and len(numbers) % matrix_size):
            fix = "give a 4x4 matrix or seven finite numbers for each LiDAR: x y z qx qy qz qw."
            raise InputError(f"extrinsics has {len(numbers)} values", fix)
        # 112 numbers are seven matrices, since sixteen poses would exceed MAX_LIDARS.
        if len(numbers) % matrix_size == 0:
            matrices = (numbers[start : start + matrix_size] for start in range(0, len(numbers), matrix_size))
            return sum((convert_matrix_to_pose(matrix, "extrinsics") for matrix in matrices), ())
        for start in range(3, len(numbers), 7):
            if abs((length := math.hypot(*numbers[start : start + 4])) - 1) > 0.02:
                cause = f"The quaternion in extrinsics has length {length:.3g}, not 1"
                raise InputError(cause, "the order is x y z qx qy qz qw.")
        return numbers
