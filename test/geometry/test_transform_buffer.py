import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.time_series import MAX_SAMPLES
from depth_completion_ros.geometry.transforms import MAX_FRAMES, TransformBuffer, TransformError

TWIST = np.array([10.0, 0.5, 0, 0.02, -0.03, 0.6])
CAMERA_POSE = (1.0, 0.2, 1.5, 0.5, -0.5, 0.5, 0.5)


def to_pose(transform):
    return (*transform[:3, 3], *Rotation.from_matrix(transform[:3, :3]).as_quat())


def make_driving_buffer(times_s):
    buffer = TransformBuffer()
    buffer.add_transform("base", "camera", 0, CAMERA_POSE, static=True)
    for time_s in times_s:
        buffer.add_transform(
            "odom", "base", round(time_s * 1e9), to_pose(rigid.exp(TWIST * time_s)), static=False
        )
    return buffer


def test_rigid_functions_match_scipy_and_each_other():
    transform = rigid.from_pose(CAMERA_POSE)
    np.testing.assert_allclose(transform[:3, :3], Rotation.from_quat(CAMERA_POSE[3:]).as_matrix(), atol=1e-12)
    np.testing.assert_allclose(rigid.log(rigid.exp(TWIST)), TWIST, atol=1e-9)
    transformed = rigid.exp(rigid.transform_twist(transform, TWIST))
    np.testing.assert_allclose(transformed, transform @ rigid.exp(TWIST) @ rigid.invert(transform), atol=1e-9)


@pytest.mark.parametrize("time_s", [0.9, 1.0, 1.1, 1.3, 1.42])
def test_lookup_sorts_samples_and_extrapolates_short_intervals(time_s):
    actual = make_driving_buffer([1.0, 1.2, 1.1, 1.3]).lookup_transform("odom", "camera", round(time_s * 1e9))
    np.testing.assert_allclose(actual, rigid.exp(TWIST * time_s) @ rigid.from_pose(CAMERA_POSE), atol=1e-6)


@pytest.mark.parametrize("gap_s", [0.1, 2, 4.5])
def test_lookup_interpolates_across_any_gap_like_tf2(gap_s):
    ends = np.array([rigid.exp(TWIST * time_s) for time_s in (1, 1 + gap_s)])
    actual = make_driving_buffer([1, 1 + gap_s]).lookup_transform(
        "odom", "base", round((1 + 0.3 * gap_s) * 1e9)
    )
    np.testing.assert_allclose(actual[:3, 3], [0.7, 0.3] @ ends[:, :3, 3], atol=1e-6)
    rotation = Slerp([0, 1], Rotation.from_matrix(ends[:, :3, :3]))(0.3)
    np.testing.assert_allclose(actual[:3, :3], rotation.as_matrix(), atol=1e-6)


def make_x_pose(x):
    return (x, 0, 0, 0, 0, 0, 1)


@pytest.mark.parametrize(("time_ms", "x"), [(150, 1.5), (250, 2), (300, 50), (350, 50.5), (450, 51.5)])
def test_lookup_uses_parent_of_each_sample(time_ms, x):
    buffer = TransformBuffer()
    buffer.add_transform("base", "shelf", 0, make_x_pose(0), static=True)
    buffer.add_transform("base", "hand", 0, make_x_pose(50), static=True)
    for parent, time_ds, position_m in (("shelf", 1, 1), ("hand", 3, 0), ("hand", 4, 1), ("shelf", 2, 2)):
        buffer.add_transform(parent, "tool", time_ds * 10**8, make_x_pose(position_m), static=False)
    assert buffer.lookup_transform("base", "tool", time_ms * 10**6)[0, 3] == pytest.approx(x)


@pytest.mark.parametrize(
    ("parent", "child", "pose", "expected_message"),
    [
        ("camera", "camera", CAMERA_POSE, "to itself"),
        ("", "camera", CAMERA_POSE, "name"),
        ("base", "", CAMERA_POSE, "name"),
        ("base", "camera", make_x_pose(np.nan), "not finite"),
        ("base", "camera", (0, 0, 0, 0, 0, 0.7, 0.7), "length is 0.990"),
        ("base", "camera", (0, 0, 0, 0, 0, 0, 1.006), "length is 1.006"),
    ],
)
def test_invalid_transform_raises_and_leaves_tree_unchanged(parent, child, pose, expected_message):
    buffer = make_driving_buffer([])
    with pytest.raises(TransformError, match=expected_message):
        buffer.add_transform(parent, child, 0, pose, static=True)
    np.testing.assert_allclose(buffer.lookup_transform("base", "camera"), rigid.from_pose(CAMERA_POSE))
    buffer.add_transform("base", "camera", 0, (0, 0, 0, 0, 0, 0.71, 0.71), static=True)


def test_quasi_static_link_is_valid_until_next_sample_is_overdue():
    buffer = TransformBuffer()
    for second in (1, 5, 9):
        buffer.add_transform("base", "camera", second * 10**9, make_x_pose(1e-4 * second), static=False)
    assert buffer.lookup_transform("base", "camera", 12 * 10**9)[0, 3] == pytest.approx(9e-4)
    with pytest.raises(TransformError):
        buffer.lookup_transform("base", "camera", 16 * 10**9)


@pytest.mark.parametrize("time_s", [0.5, 5.0])
def test_lookup_raises_outside_extrapolation_range(time_s):
    with pytest.raises(TransformError, match="at the image's time"):
        make_driving_buffer([1.0, 1.1, 4.0, 4.1]).lookup_transform("odom", "camera", round(time_s * 1e9))


def test_backward_time_jump_clears_history_and_keeps_static_links():
    buffer = make_driving_buffer([5.0, 5.1, 1.0, 1.1])
    np.testing.assert_allclose(buffer.lookup_transform("base", "camera"), rigid.from_pose(CAMERA_POSE))
    with pytest.raises(TransformError):
        buffer.lookup_transform("odom", "base", 5_050_000_000)


def test_out_of_order_sample_is_inserted_by_stamp():
    actual = make_driving_buffer([1.0, 5.0, 3.0]).lookup_transform("odom", "base", 2 * 10**9)
    np.testing.assert_allclose(
        actual, make_driving_buffer([1.0, 3.0]).lookup_transform("odom", "base", 2 * 10**9)
    )


def test_lookup_raises_for_disconnected_frame_in_cyclic_tree():
    buffer = make_driving_buffer([1.0])
    buffer.add_transform("camera", "odom", 0, CAMERA_POSE, static=True)
    with pytest.raises(TransformError, match="no transform from 'lidar' to 'camera'"):
        buffer.lookup_transform("camera", "lidar")


def test_history_is_bounded_by_max_samples():
    buffer = TransformBuffer()
    for step in range(2 * MAX_SAMPLES):
        buffer.add_transform("odom", "base", step * 1000, (step, 0, 0, 0, 0, 0, 1), static=False)
    assert len(buffer.links["base"].history.values) == MAX_SAMPLES


def test_link_count_is_bounded_by_max_frames():
    buffer = make_driving_buffer([1.0])
    for step in range(3 * MAX_FRAMES):
        buffer.add_transform("odom", f"object_{step}", step, CAMERA_POSE, static=False)
        buffer.add_transform("odom", "base", step, CAMERA_POSE, static=False)
    assert len(buffer.links) == MAX_FRAMES and buffer.find_path("odom", "camera")


def test_repeated_transform_becomes_constant_again_after_one_change():
    buffer = TransformBuffer()
    for second in range(14):
        buffer.add_transform(
            "base", "camera", second * 10**9, (float(second > 1), *CAMERA_POSE[1:]), static=False
        )
    np.testing.assert_allclose(
        buffer.lookup_transform("base", "camera", 13_900_000_000), rigid.from_pose(CAMERA_POSE)
    )
