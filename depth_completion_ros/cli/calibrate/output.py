"""The outputs of `calibrate`: a report, a parameter file, a static transform and two overlay images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from depth_completion_ros.calibration.alignment.result import format_pose, to_rounded_pose
from depth_completion_ros.calibration.alignment.solver import MAX_MARGINS, CalibrationSolution
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.geometry.transforms import TransformBuffer
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.io.output import OutputDirectory
from depth_completion_ros.io.visualization import draw_overlay
from depth_completion_ros.pipeline.pending_frame import PendingFrame
from depth_completion_ros.pipeline.pipeline import Pipeline

_PARAMETER_FILE, _LAUNCH_FILE = "parameters.yaml", "static_transform.launch.py"
_OVERLAY_FILES = ("before.png", "after.png")
FILE_NAMES = (_PARAMETER_FILE, _LAUNCH_FILE, *_OVERLAY_FILES)
_UNITS = dict(pitch="degrees", yaw="degrees", roll="degrees", x="cm", y="cm", z="cm", clock="ms")
_UNIT_SCALES = {"degrees": 180 / np.pi, "cm": 100, "ms": 1000}
_PARAMETER_TEMPLATE = """# From `depth-completion calibrate`. Use it as params_file, or copy from it.
/**:
  ros__parameters:
    extrinsics: "{}"
    clock_offset: {}
"""
_LAUNCH_TEMPLATE = '''"""From `depth-completion calibrate`. Remove any other transform to the same child."""

from launch import LaunchDescription
from launch_ros.actions import Node

ARGUMENTS = [
{}
]


def generate_launch_description():
    return LaunchDescription(
        [Node(package="tf2_ros", executable="static_transform_publisher", arguments=ARGUMENTS)]
    )
'''


@dataclass(frozen=True)
class ParameterEstimate:
    """The change of one calibration parameter, in the camera's axes: x right, y down, z forward."""

    unit: str
    change: float
    margin: float | None
    """The margin of error, or None if the recording does not constrain the parameter."""
    known: bool

    def __str__(self) -> str:
        margin = "" if self.margin is None else f"+- {self.margin:.2f}"
        action = "corrected approximately" if self.change else "unchanged"
        status = "found" if self.known else f"not observable; {action}"
        return f"{self.change:+8.2f} {margin:<9} {self.unit:<8} {status}"


@dataclass(frozen=True)
class CalibrationReport:
    """The result of `calibrate`. Its fields are the keys of --json."""

    frames: int
    extrinsics: list[float]
    clock_offset: float
    quantities: dict[str, ParameterEstimate]
    notes: list[str]
    files: list[str]

    def format_lines(self) -> Iterator[str]:
        yield f"Changes to the guess, from {self.frames} frames:"
        yield from (f"  {name:<6}{estimate}" for name, estimate in self.quantities.items())
        yield f"extrinsics: {format_pose(rigid.from_pose(self.extrinsics))}"
        yield f"clock_offset: {self.clock_offset}"
        yield from self.notes
        yield f"Wrote {', '.join(self.files)}."


def write_calibration(
    output: OutputDirectory, pipeline: Pipeline, frame: PendingFrame, solution: CalibrationSolution
) -> CalibrationReport:
    """Write `solution` to `output`, with overlays of `frame`, and return the report."""
    scan, time_offset_s = frame.scans[0], float(solution.deltas[6])
    extrinsics = frame.view.resolved.to_image_frame(solution.camera_from_lidar)
    clock_offset = pipeline.settings.clock_offset
    if time_offset_s:  # For KITTI, the exposure time is not the image's stamp plus clock_offset.
        clock_offset = round(frame.exposure_offset_ns / 1e9 + time_offset_s, 4)
    estimates = {}
    rows = np.column_stack([solution.deltas, solution.margins, MAX_MARGINS]).tolist()
    for (name, unit), (delta, margin, max_margin) in zip(_UNITS.items(), rows, strict=True):
        scale = _UNIT_SCALES[unit]
        scaled_margin = round(margin * scale, 2) if margin < 20 * max_margin else None
        change = round(delta * scale, 2) + 0.0
        estimates[name] = ParameterEstimate(unit, change, scaled_margin, known=margin <= max_margin)
    notes = [f"The guess had a large error: {solution.cause}."] if solution.cause else []
    if not estimates["clock"].known:
        notes.append("The clock offset and the forward translation need a motion source and varying speeds.")

    offset_text = np.format_float_positional(clock_offset, trim="0")
    texts = {_PARAMETER_FILE: _PARAMETER_TEMPLATE.format(format_pose(extrinsics), offset_text)}
    frame_ids = frame.view.image_frame_id, scan.sweep.newest_cloud.frame_id
    if link := find_link_to_replace(pipeline.transforms, *frame_ids, extrinsics, scan.exposure_ns):
        texts[_LAUNCH_FILE] = _format_launch_file(*link)
    else:
        notes.append("There is no static transform, as the sensors do not have two different frame_ids.")
    for name, text in texts.items():
        write_atomically(output.add_file(name), text.encode())
    decoded = frame.decode()
    (before,) = decoded.scans
    times_s = before.time_s - time_offset_s
    after = replace(before, camera_from_lidar=solution.camera_from_lidar, time_s=times_s)
    for name, overlay_scan in zip(_OVERLAY_FILES, (before, after), strict=True):
        depth_m, _ = project_frame(replace(decoded, scans=(overlay_scan,)))
        write_rgb(output.add_file(name), draw_overlay(decoded.camera.rectify(decoded.image), depth_m))
    paths = [str(output.path / name) for name in (*texts, *_OVERLAY_FILES)]
    pose = to_rounded_pose(extrinsics)
    return CalibrationReport(solution.sample_count, pose, clock_offset, estimates, notes, paths)


def _format_launch_file(parent: str, child: str, parent_from_child: np.ndarray) -> str:
    names = ("x", "y", "z", "qx", "qy", "qz", "qw", "frame-id", "child-frame-id")
    pairs = zip(names, (*format_pose(parent_from_child).split(), parent, child), strict=True)
    return _LAUNCH_TEMPLATE.format("\n".join(f"    '--{name}', {value!r}," for name, value in pairs))


def find_link_to_replace(
    transforms: TransformBuffer, camera: str, lidar: str, camera_from_lidar: np.ndarray, stamp_ns: int
) -> tuple[str, str, np.ndarray] | None:
    """Return the parent, child and (4, 4) transform of the link that makes TF yield `camera_from_lidar`.

    A frame has one parent, so a direct link would split a tree that already connects the frames `camera` and
    `lidar`. The camera's link is preferred, since maps and planners depend on the LiDAR's frame. Returns
    None if the frames are equal or either is empty.
    """
    if not camera or not lidar or camera == lidar:
        return None
    lookup = partial(transforms.lookup_transform, stamp_ns=stamp_ns)
    camera_path, lidar_path = transforms.get_path_to_root(camera), transforms.get_path_to_root(lidar)
    if camera in lidar_path:
        return lidar_path[1], lidar, lookup(lidar_path[1], camera) @ camera_from_lidar
    if camera_path[-1] != lidar_path[-1]:
        return lidar, camera_path[-1], rigid.invert(camera_from_lidar) @ lookup(camera, camera_path[-1])
    return camera_path[1], camera, lookup(camera_path[1], lidar) @ rigid.invert(camera_from_lidar)
