"""The alignment state of one camera and one LiDAR, and its fault messages."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from scipy.spatial.transform import Rotation

from depth_completion_ros.calibration.alignment.fit import AlignmentFit
from depth_completion_ros.calibration.alignment.hypotheses import REFLECTION_FIX
from depth_completion_ros.calibration.camera_model import ResolvedCamera
from depth_completion_ros.geometry import rigid
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.faults import Fault


@dataclass(frozen=True, eq=False)
class AlignmentResult:
    """The alignment state, as defined in `estimator`, and the estimated error."""

    state: Literal["unknown", "aligned", "suspect", "corrected", "refuted"] = "unknown"
    estimate: np.ndarray = field(default_factory=lambda: np.zeros(4))
    """(4,) established correction: `rotation_vector`, then `time_offset_s`."""
    is_settled: bool = False
    """Whether more frames are unlikely to change the result."""
    fits: tuple[AlignmentFit, ...] = ()
    """If corrected, the fits of which `estimate` is the mean."""
    suspected_estimate: np.ndarray | None = None
    """If suspect, the (4,) correction that fits better."""
    gross_correction: np.ndarray | None = None
    """If refuted, the (4, 4) correction that fits."""
    cause: str = ""
    """The configuration error that would explain `gross_correction`, or empty."""

    @property
    def rotation_vector(self) -> np.ndarray:
        """(3,) small rotation that corrects the extrinsics, in rad in the camera's frame."""
        return self.estimate[:3]

    @property
    def time_offset_s(self) -> float:
        """The amount to add to `clock_offset`."""
        return float(self.estimate[3])

    @property
    def correction(self) -> np.ndarray:
        """(4, 4) transform of `rotation_vector`, by which to left-multiply `camera_from_lidar`."""
        return rigid.exp(np.concatenate([np.zeros(3), self.rotation_vector]))

    def to_fault(
        self,
        topic: str,
        camera_from_lidar: np.ndarray,
        camera: ResolvedCamera,
        settings: Settings,
        obstacle: str,
    ) -> Fault | None:
        """Return the fault of the LiDAR on `topic`, or None. `camera_from_lidar` (4, 4) is uncorrected.

        `obstacle` is the reason why `estimate` is not applied, or empty if it is.
        """
        source = "extrinsics" if settings.extrinsics else "TF"

        def format_fix(correction: np.ndarray) -> str:
            pose = format_pose(camera.to_image_frame(correction @ camera_from_lidar))
            return f"correct {source}: the LiDAR's pose in the camera's optical frame that fits is {pose}"

        if self.gross_correction is not None:
            cause = f"The points on {topic} do not lie on the image"
            if np.linalg.det(self.gross_correction) < 0:
                fix = REFLECTION_FIX
            else:
                angle = np.degrees(rigid.get_rotation_angle(self.gross_correction))
                cause += f", but do if rotated by {angle:.0f} degrees"
                fix = f"{format_fix(self.gross_correction)}, which `depth-completion calibrate` can refine."
            cause += f": {self.cause}" if self.cause else ""
            if settings.stop_if_misaligned:
                fix += " To get depth regardless, set stop_if_misaligned to false."
            return Fault("misaligned", cause, fix, settings.stop_if_misaligned)
        if self.suspected_estimate is not None:
            return _describe_suspicion(topic, self.suspected_estimate, settings)
        causes, fixes = [], []
        if self.rotation_vector.any():
            causes.append(f"are rotated relative to their calibration ({_format_angles(self.estimate)})")
            fixes.append(format_fix(self.correction))
        if self.time_offset_s:
            causes.append(f"have a clock offset of {self.time_offset_s:.3f} s")
            fixes.append(f"set clock_offset to {settings.clock_offset + self.time_offset_s:.3f}")
        if not causes:
            return None
        cause = f"The camera and the LiDAR on {topic} {', and '.join(causes)}. "
        cause += (
            f"Depth is not corrected, as {obstacle}" if obstacle else "Depth is corrected until a restart"
        )
        uncorrected_code = "turned_mount" if self.rotation_vector.any() else "clock_misaligned"
        code = uncorrected_code if obstacle else "alignment_corrected"
        return Fault(code, cause, f"{', and '.join(fixes)}.", blocking=False)


def _describe_suspicion(topic: str, estimate: np.ndarray, settings: Settings) -> Fault:
    """Return the warning for the (4,) `estimate`, which fits better than the calibration."""
    cause = f"The points on {topic} are displaced from the image's edges, as by "
    unchanged = "Nothing is corrected, as the motion so far does not exclude other causes"
    fix = "drive with varying speed and direction, or run `depth-completion calibrate` on such a recording."
    if estimate[:3].any():
        return Fault(
            "turned_mount", f"{cause}a rotation ({_format_angles(estimate)}). {unchanged}", fix, False
        )
    fix = f"try a clock_offset of {settings.clock_offset + estimate[3]:.2f}, {fix}"
    return Fault("clock_misaligned", f"{cause}a clock offset. {unchanged}", fix, blocking=False)


def _format_angles(estimate: np.ndarray) -> str:
    pitch, yaw, roll = np.degrees(estimate[:3]) + 0.0
    return f"pitch {pitch:.2f}, yaw {yaw:.2f}, roll {roll:.2f} degrees"


def to_rounded_pose(transform: np.ndarray) -> list[float]:
    """Return x y z qx qy qz qw of the (4, 4) `transform`, rounded to 0.1 mm and about 0.0001 degrees."""
    quaternion = Rotation.from_matrix(transform[:3, :3]).as_quat()
    quaternion *= np.copysign(1, quaternion[3])
    return (np.concatenate([transform[:3, 3].round(4), quaternion.round(6)]) + 0.0).tolist()


def format_pose(transform: np.ndarray) -> str:
    """Format the (4, 4) `transform` as the `extrinsics` parameter takes it: x y z qx qy qz qw."""
    return " ".join(np.format_float_positional(value, trim="-") for value in to_rounded_pose(transform))
