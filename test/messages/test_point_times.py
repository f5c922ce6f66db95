"""Point times that wrap, count within a cycle, or are missing, in a sequence of clouds."""

import numpy as np
import pytest
from sensor_rig import START_S
from test_cloud_decoding import build_cloud_message, make_xyz_columns

from depth_completion_ros.messages.cloud import Cloud

TIMES = np.tile(np.arange(512) / 5120, 8)  # ring-major order; each ring rotates clockwise from the rear
AZIMUTH = np.pi - 20 * np.pi * TIMES
POINTS = np.stack([10 * np.cos(AZIMUTH), 10 * np.sin(AZIMUTH), np.repeat(np.arange(8), 512)], 1)
HOUR_S = 3600 - START_S % 3600


def decode_point_times(get_values, stamps_s, dtype="f8", rows=slice(None), points=POINTS):
    """Yield the decoded times of one cloud per stamp, each with its clock refined by the previous cloud."""
    previous = None
    for stamp_s in stamps_s:
        columns = make_xyz_columns(points[rows]) | {"time": (12, dtype, get_values(stamp_s)[rows])}
        cloud = Cloud(build_cloud_message(columns, 20, stamp_s=stamp_s))
        previous = cloud = cloud.refine_clock(previous) if previous else cloud
        yield cloud.get_times_s(cloud.stamp_ns)


@pytest.mark.parametrize(
    ("dtype", "get_values", "start_s"),
    [
        ("f4", lambda t: (t + TIMES) % 1, 0),
        ("f8", lambda t: (t + TIMES + 0.37) % 1, 0),
        ("u4", lambda t: (t + TIMES) % 1 * 1e9, 0),
        ("u4", lambda t: (t - HOUR_S + TIMES) % 3600 * 1e6, 0),
        ("f8", lambda t: (t - HOUR_S + TIMES - 0.1) % 3600, -0.1),
        ("f8", lambda t: (t - HOUR_S + TIMES + 0.8) % 86_400, 0),
        ("u4", lambda t: (t - HOUR_S + TIMES + 0.8) * 1e9 % 2**32, 0),
    ],
    ids=["second", "another second", "ns in second", "us in hour", "stamp at the end", "day", "32 bits"],
)
def test_point_times_are_unwrapped_across_cycle_boundary(dtype, get_values, start_s):
    for times in decode_point_times(get_values, HOUR_S - 0.96 + np.arange(15) / 10, dtype):
        np.testing.assert_allclose(times, TIMES + start_s, atol=3e-4)


@pytest.mark.parametrize(
    "sector_mask", [abs(TIMES - 0.05) < 0.01, abs(TIMES - 0.05) > 0.04], ids=["middle", "ends"]
)
@pytest.mark.parametrize("scale", [1, 1e3, 1e6, 1e9])
def test_point_times_are_preserved_for_cropped_sector(sector_mask, scale):
    for times in decode_point_times(lambda t: TIMES * scale, 0.54 + np.arange(12) / 10, rows=sector_mask):
        np.testing.assert_allclose(times, TIMES[sector_mask], atol=1e-6)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "missing_mask", [abs(TIMES - 0.05) < 0.02, TIMES > 0.07, np.arange(len(TIMES)) % 4 == 1]
)
@pytest.mark.parametrize(("origin", "invalid_value"), [(0, np.nan), (0, np.inf), (START_S, 0)])
def test_missing_times_are_estimated_from_azimuth_for_spinning_lidar(
    origin, invalid_value, missing_mask, shuffled
):
    rows = np.random.default_rng(0).permutation(len(TIMES)) if shuffled else slice(None)
    (times,) = decode_point_times(
        lambda t: np.where(missing_mask, invalid_value, origin + TIMES), [0], rows=rows
    )
    np.testing.assert_allclose(times, TIMES[rows], atol=3e-4)


def test_missing_times_are_interpolated_for_rosette_pattern():
    expected_s = np.linspace(0, 0.1, 4096)
    beam_offsets = np.exp(764j * expected_s) + np.exp(-488j * expected_s)
    points = np.stack([np.full(4096, 10), beam_offsets.real, beam_offsets.imag], 1)
    (times,) = decode_point_times(
        lambda t: np.where(abs(expected_s - 0.03) < 0.01, np.nan, expected_s), [0], points=points
    )
    np.testing.assert_allclose(times, expected_s, atol=1e-6)
