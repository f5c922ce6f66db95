import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from sensor_rig import START_S, make_cloud, to_stamp_ns

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.frame import is_return
from depth_completion_ros.messages.cloud import Cloud

DATATYPES = {"u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}
POINTS = np.random.default_rng(0).uniform(-50, 50, (4096, 3)).astype(np.float32)
TIMES = np.linspace(0, 0.1, len(POINTS))


def build_cloud_message(columns, point_step, height=1, padding=0, byte_order="<", stamp_s=0.0):
    """Build a PointCloud2 from `columns` of {name: (offset, dtype, values)}, with random padding bytes."""
    width = len(columns["x"][2]) // height
    row_step = width * point_step + padding
    data = np.random.default_rng(1).integers(0, 256, height * row_step, np.uint8)
    fields = []
    for name, (offset, dtype, values) in columns.items():
        np.ndarray((height, width), byte_order + dtype, data, offset, (row_step, point_step))[:] = (
            values.reshape(height, -1)
        )
        fields.append(SimpleNamespace(name=name, offset=offset, datatype=DATATYPES[dtype], count=1))
    sizes = {"height": height, "width": width, "point_step": point_step, "row_step": row_step}
    return dataclasses.replace(
        make_cloud(stamp_s), fields=fields, data=data, is_bigendian=byte_order == ">", **sizes
    )


def make_xyz_columns(points=POINTS, offsets=(0, 4, 8), dtype="f4"):
    return {name: (offset, dtype, axis) for name, offset, axis in zip("xyz", offsets, points.T, strict=True)}


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(("height", "padding"), [(1, 0), (1, 7), (64, 0), (64, 13)])
@pytest.mark.parametrize(
    ("point_step", "offsets", "dtype"),
    [(12, (0, 4, 8), "f4"), (22, (0, 4, 8), "f4"), (17, (13, 1, 5), "f4"), (32, (8, 16, 24), "f8")],
)
def test_cloud_decodes_same_points_for_every_layout(byte_order, height, padding, point_step, offsets, dtype):
    decoded = Cloud(
        build_cloud_message(make_xyz_columns(POINTS, offsets, dtype), point_step, height, padding, byte_order)
    )
    np.testing.assert_array_equal(decoded.get_points(), POINTS)
    assert decoded.clock is None and decoded.get_times_s(to_stamp_ns(-0.25)) == 0.25


def test_cloud_points_share_memory_with_packed_message():
    message = build_cloud_message(make_xyz_columns(), 22, 64)
    assert np.shares_memory(Cloud(message).get_points(), message.data)


@pytest.mark.parametrize("unit_m", [0.01, 0.001])
def test_cloud_scales_points_and_samples_by_unit(unit_m):
    decoded = Cloud(build_cloud_message(make_xyz_columns(), 16), unit_m)
    np.testing.assert_allclose(decoded.get_points(), POINTS * unit_m)
    points, (_, columns) = decoded.coarse_sample
    np.testing.assert_allclose(points, POINTS[columns] * unit_m, rtol=1e-6)


DRIVER_LAYOUTS = {
    "velodyne": (22, {"time": (18, "f4", TIMES - 0.099)}, -0.099),
    "ouster": (48, {"t": (20, "u4", TIMES * 1e9)}, 0),
    "livox": (26, {"timestamp": (18, "f8", to_stamp_ns(0) + TIMES * 1e9)}, 0),
    "hesai": (26, {"timestamp": (18, "f8", START_S + TIMES)}, 0),
    "autoware": (32, {"time_stamp": (28, "u4", TIMES * 1e9)}, 0),
    "luminar": (
        32,
        {"time_sec": (20, "u4", START_S - (TIMES < 0.05)), "time_nsec": (24, "u4", (TIMES - 0.05) % 1 * 1e9)},
        -0.05,
    ),
    "milliseconds": (16, {"time": (12, "f4", TIMES * 1e3)}, 0),
    "microseconds": (16, {"offset_time": (12, "i4", TIMES * 1e6 - 50_000)}, -0.05),
    "unsynchronized clock": (20, {"timestamp": (12, "f8", 8642.5 + TIMES)}, 0),
}


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("invalid_value", [np.nan, 0])
@pytest.mark.parametrize("driver", DRIVER_LAYOUTS)
def test_point_time_unit_and_origin_are_inferred_for_each_driver(driver, invalid_value, byte_order):
    point_step, columns, start_s = DRIVER_LAYOUTS[driver]
    is_valid = np.arange(len(POINTS)) % 3 != 1
    columns = {name: (offset, dtype, values * is_valid) for name, (offset, dtype, values) in columns.items()}
    decoded = Cloud(
        build_cloud_message(
            make_xyz_columns(np.where(is_valid[:, None], POINTS, invalid_value)) | columns,
            point_step,
            64,
            5,
            byte_order,
        )
    )
    np.testing.assert_array_equal(is_return(decoded.get_points()), is_valid)
    times = decoded.get_times_s(to_stamp_ns(0.02))
    np.testing.assert_allclose(times[is_valid], TIMES[is_valid] + start_s - 0.02, atol=2e-6)
    assert np.abs(times).max() < 0.3


@pytest.mark.parametrize("absolute", [False, True])
def test_point_times_are_correct_for_stamp_near_zero(absolute):
    message = build_cloud_message(
        make_xyz_columns() | {"time": (12, "f8", TIMES + 0.3 * absolute)}, 20, stamp_s=0.3 - START_S
    )
    decoded = Cloud(message)
    np.testing.assert_allclose(decoded.get_times_s(decoded.stamp_ns), TIMES, atol=1e-6)


@pytest.mark.parametrize("values", [TIMES * 0, TIMES * np.nan, START_S + 63.95 + TIMES])
def test_clock_is_none_for_unusable_times(values):
    assert Cloud(build_cloud_message(make_xyz_columns() | {"time": (12, "f4", values)}, 16)).clock is None


@pytest.mark.parametrize(
    ("field_values", "expected_message"),
    [
        ({"width": 20_000_001, "height": 1}, "limit of 20 million"),
        ({"width": 2**32 - 1, "height": 2**32 - 1}, "limit of 20 million"),
        ({"point_step": 0}, "point_step 0"),
        ({"width": 0}, "holds data"),
        ({"fields": []}, "no x field"),
    ],
)
def test_cloud_error_names_cause_for_invalid_layout(field_values, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Cloud(dataclasses.replace(build_cloud_message(make_xyz_columns(), 16), **field_values))


@pytest.mark.filterwarnings("error")
def test_cloud_with_fuzzed_layout_is_decoded_as_declared_or_rejected():
    rng = np.random.default_rng(2)
    rejected_count = 0
    for _ in range(1500):
        columns = make_xyz_columns(POINTS[:64]) | {"time": (14, "f4", TIMES[:64])}
        message = build_cloud_message(columns, 22, rng.choice([1, 4]), rng.choice([0, 6]))
        target = message if rng.random() < 0.6 else rng.choice(message.fields)
        name = rng.choice(
            ["data", "width", "height", "point_step", "row_step"]
            if target is message
            else ["offset", "datatype"]
        )
        wrong_value = int(rng.choice([0, 1, 2**32 - 1, rng.integers(12), rng.integers(2000)]))
        setattr(target, name, message.data[:wrong_value] if name == "data" else wrong_value)
        try:
            decoded = Cloud(message)
        except InputError as error:
            assert "; " in str(error) and "\n" not in str(error)
            rejected_count += 1
            continue
        points = decoded.get_points()
        assert points.shape == (message.width * message.height, 3)
        assert np.size(decoded.get_times_s(to_stamp_ns(0))) in (1, len(points))
        if name in ("data", "height", "row_step"):
            np.testing.assert_array_equal(points, POINTS[:64])
    assert 900 < rejected_count < 1500
