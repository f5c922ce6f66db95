"""Projection of LiDAR scans into the image, with deskewing and occlusion filtering."""

# mypy: allow-untyped-defs

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import occlusion, rigid
from depth_completion_ros.geometry.camera import MAX_DEPTH_M, MIN_DEPTH_M, Camera
from depth_completion_ros.geometry.frame import EGO_MASK_RADIUS_M, EGO_MASK_VOXEL_M, Frame, Scan
from depth_completion_ros.geometry.occlusion import GRID_COLUMNS, GRID_ROWS
from depth_completion_ros.geometry.returns import Returns
from depth_completion_ros.utils.jit import jit_compile, jit_inline
from depth_completion_ros.utils.limits import MAX_LIDARS

_NO_GRID = np.zeros((0, 3), np.float32)
_NO_EGO_MASK = np.zeros((0, 0, 0), bool)
_GLOBAL_SHUTTER = np.zeros((0, 0), np.float32), np.zeros((4, 3), np.float32)
# The vehicle occupies the space around a sensor's recent and imminent path, so returns there are ego points.
_PATH_DURATION_S, _PATH_LENGTH_M, _PATH_RADIUS_M = 0.25, 3.0, 1.0


def project_returns(frame: Frame) -> tuple[Returns, Returns]:
    """Project the scans of `frame`. Returns all returns in the image, and the subset that is not occluded."""
    if len(frame.scans) > MAX_LIDARS:
        raise InputError(f"The frame has {len(frame.scans)} scans, past the limit of {MAX_LIDARS} LiDARs.")
    camera = frame.camera
    # The occlusion grid extends beyond the image, since a surface just outside may occlude a point.
    grid = occlusion.compute_grid_projection(camera, frame.lidar_up).astype(np.float32)
    deskewed = [_deskew_scan(scan, grid, _build_shutter_model(scan, camera)) for scan in frame.scans]
    points, origins = np.concatenate([np.empty((2, 3, 0), np.float32), *deskewed], axis=2)
    is_occluded = occlusion.find_occluded_points(points, origins, grid)
    x, y, z = points
    fx, fy, cx, cy = np.array(camera.intrinsics, np.float32)
    columns, rows = np.floor(fx * x / z + (cx + 0.5)), np.floor(fy * y / z + (cy + 0.5))
    in_image = (columns >= 0) & (columns < camera.width) & (rows >= 0) & (rows < camera.height)
    size = camera.height, camera.width
    returns = Returns(rows[in_image].astype(np.int32), columns[in_image].astype(np.int32), z[in_image], size)
    return returns, returns.select(~is_occluded[in_image])


def project_frame(frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Return both results of `project_returns` as (H, W) float32 depth maps in m, with 0 for no return."""
    returns, visible = project_returns(frame)
    return returns.to_depth_map(), visible.to_depth_map()


def deskew_points(scan: Scan, camera: Camera | None = None) -> np.ndarray:
    """Return all points of `scan` as (N, 3) float32 in m, in the camera's frame at the exposure time.

    If `camera` has a rolling shutter, that is the readout time of each point's image row.
    """
    shutter = _build_shutter_model(scan, camera) if camera else _GLOBAL_SHUTTER
    return np.ascontiguousarray(_deskew_scan(scan, _NO_GRID, shutter)[0].T)


def _build_shutter_model(scan: Scan, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """Return the readout delay map, and (4, 3): the projection into that map, then the camera's twist."""
    if not camera.readout_s:
        return _GLOBAL_SHUTTER
    delays_s = camera.get_readout_delays_s()
    twist = scan.camera_twist
    if twist is None:
        twist = rigid.transform_twist(scan.camera_from_lidar, np.asarray(scan.twist))
    rows, columns = delays_s.shape
    to_map = np.array([[columns, 0, columns / 2], [0, rows, rows / 2]]) @ camera.matrix
    to_map /= [[camera.width], [camera.height]]
    return delays_s, np.concatenate([to_map, np.reshape(twist, (2, 3))], dtype=np.float32)


def _deskew_scan(scan: Scan, grid: np.ndarray, shutter: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return (2, 3, n): the points inside `grid` and their beam origins, in the camera's frame."""
    with np.errstate(over="ignore", invalid="ignore"):
        points = np.require(scan.points, np.float32, "A")
        times_s = scan.compute_point_times_s() if np.any(scan.twist) else np.zeros(1, np.float32)
    twist = np.reshape(scan.twist, (2, 3)) @ scan.camera_from_lidar[:3, :3].T
    vectors = np.concatenate([scan.camera_from_lidar[:3].T, twist], dtype=np.float32).copy()
    output = np.empty((2, 3, len(points)), np.float32)
    # Read-only columns have one Numba type for any memory layout, which avoids recompilation.
    x, y, z, times_s = (np.broadcast_to(column, len(points)) for column in (*points.T, times_s))
    ego_mask = _NO_EGO_MASK if scan.ego_mask is None else scan.ego_mask
    return output[..., : _deskew_kernel(x, y, z, times_s, vectors, ego_mask, *shutter, grid, output)]


@jit_inline
def _add_scaled(a, factor, b):
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@jit_inline
def _cross(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_inline
def _dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def _get_row(matrix, index):
    return matrix[index, 0], matrix[index, 1], matrix[index, 2]


@jit_inline
def _is_in_path(offset, velocity, max_squared):
    distance_squared = _dot(offset, offset)
    return (
        distance_squared < max_squared
        and distance_squared - _dot(offset, velocity) ** 2 / _dot(velocity, velocity) < _PATH_RADIUS_M**2
    )


@jit_inline
def _get_voxel_index(coordinate_m):
    return int((coordinate_m + EGO_MASK_RADIUS_M) / EGO_MASK_VOXEL_M)


@jit_inline
def _get_delay_s(point, delays_s, shutter):
    """Return the readout delay at the projection of `point`, clamped to the image."""
    rows, columns = delays_s.shape
    depth_m = max(point[2], MIN_DEPTH_M)
    column, row = _dot(_get_row(shutter, 0), point) / depth_m, _dot(_get_row(shutter, 1), point) / depth_m
    row_index = int(min(row, rows - 1)) if row > 0 else 0
    return delays_s[row_index, int(min(column, columns - 1)) if column > 0 else 0]


@jit_inline
def _advance_point(point, delay_s, shutter):
    """Return the static `point` in the moving camera's frame, `delay_s` later."""
    velocity = _add_scaled(_get_row(shutter, 2), np.float32(1), _cross(_get_row(shutter, 3), point))
    velocity = _add_scaled(velocity, np.float32(-0.5) * delay_s, _cross(_get_row(shutter, 3), velocity))
    return _add_scaled(point, -delay_s, velocity)


@jit_compile
def _deskew_kernel(xs, ys, zs, times_s, vectors, ego_mask, delays_s, shutter, grid, output):
    """Fill `output`, and return the point count. `vectors` (6, 3) is the LiDAR's axes, position and twist."""
    one = np.float32(1)
    count = 0
    x_axis, y_axis, z_axis = _get_row(vectors, 0), _get_row(vectors, 1), _get_row(vectors, 2)
    position, linear, angular = _get_row(vectors, 3), _get_row(vectors, 4), _get_row(vectors, 5)
    max_squared = np.float32(min(_dot(linear, linear) * _PATH_DURATION_S**2, _PATH_LENGTH_M**2))
    limit_m = np.float32(EGO_MASK_RADIUS_M - EGO_MASK_VOXEL_M / 2 if len(ego_mask) else 0)
    for i in range(len(xs)):
        x, y, z, time_s = xs[i], ys[i], zs[i], times_s[i]
        beam = _add_scaled(_add_scaled((x * x_axis[0], x * x_axis[1], x * x_axis[2]), y, y_axis), z, z_axis)
        point = _add_scaled(position, one, beam)
        is_ego = _is_in_path(beam, linear, max_squared) or _is_in_path(point, linear, max_squared)
        if abs(x) < limit_m and abs(y) < limit_m and abs(z) < limit_m:
            is_ego |= ego_mask[_get_voxel_index(x), _get_voxel_index(y), _get_voxel_index(z)]
        if is_ego:  # Ego points move with the sensors.
            time_s = np.float32(0)
        # The exponential map to second order. The error is 0.01 degrees after a rotation of 6 degrees.
        velocity = _add_scaled(linear, one, _cross(angular, beam))
        velocity = _add_scaled(velocity, np.float32(0.5) * time_s, _cross(angular, velocity))
        point = _add_scaled(point, time_s, velocity)
        delay_s = np.float32(0)
        if len(delays_s) and point[2] > 0 and not is_ego:
            # The row and the delay depend on each other. Two fixed-point iterations converge.
            delay_s = _get_delay_s(point, delays_s, shutter)
            delay_s = _get_delay_s(_advance_point(point, delay_s, shutter), delays_s, shutter)
            point = _advance_point(point, delay_s, shutter)
        if len(grid):
            depth_m = point[2]
            if not MIN_DEPTH_M < depth_m < MAX_DEPTH_M or x == y == z == 0:
                continue
            column = grid[0, 0] * point[0] + grid[0, 1] * point[1] + grid[0, 2] * depth_m
            row = grid[1, 0] * point[0] + grid[1, 1] * point[1] + grid[1, 2] * depth_m
            if not (0 <= column < GRID_COLUMNS * depth_m and 0 <= row < GRID_ROWS * depth_m):
                continue
        origin = _add_scaled(position, time_s, linear)
        if delay_s:
            origin = _advance_point(origin, delay_s, shutter)
        for axis in range(3):
            output[0, axis, count], output[1, axis, count] = point[axis], origin[axis]
        count += 1
    return count
