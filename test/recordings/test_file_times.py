"""Times in file names are read with or without zero padding, and ambiguous names are reported."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from depth_completion_ros.errors import InputError
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.file_times import parse_file_times

START_NS = 1_650_000_123 * 10**9


def make_paths(directory, *stems):
    return [Path(directory, f"{stem}.png") for stem in stems]


@pytest.mark.parametrize("offset_ns", [0, 3_000_000, 41_234_567, 99_999_999])
@pytest.mark.parametrize(
    ("template", "resolution_ns"),
    [
        ("{sec}_{ns}", 1),
        ("{sec}.{ns}", 1),
        ("{sec}{ns}", 1),
        ("left_{sec}-{ns}_raw", 1),
        ("{sec}_{ns:09d}", 1),
        ("{sec}{ns:09d}", 1),
        ("{sec}_{us}", 10**3),
        ("{sec}.{us}", 10**3),
        ("{sec}.{us:06d}", 10**3),
        ("{sec}_{ms}", 10**6),
        ("{sec}{ms:03d}", 10**6),
        ("{float}", 10**3),
        ("{float:.2f}", 10**7),
    ],
)
def test_times_are_parsed_for_each_format(template, resolution_ns, offset_ns):
    expected_ns = {}
    for index in range(25):
        time_ns = START_NS + offset_ns + index * 10**8
        sec, ns = divmod(time_ns, 10**9)
        stem = template.format(sec=sec, ns=ns, us=ns // 10**3, ms=ns // 10**6, float=time_ns / 10**9)
        expected_ns[Path(f"{stem}.png")] = time_ns
    actual_ns = parse_file_times([list(expected_ns)])
    assert max(abs(actual_ns[file] - expected_ns[file]) for file in expected_ns) < resolution_ns


def test_format_is_inferred_for_each_sensor():
    images = make_paths("camera", "1650000123.06", "1650000123.5")
    scans = make_paths("lidar", "1650000123_61000000", "1650000123_501000000")
    offsets_ms = [(time_ns - START_NS) / 10**6 for time_ns in parse_file_times([images, scans]).values()]
    assert offsets_ms == [60, 500, 61, 501]


@pytest.mark.parametrize(
    "stems",
    [
        [f"1650000123_{number:06d}" for number in range(12)],
        [f"1650000123_{number}" for number in range(12)],
        [f"1650000123_{number}" for number in range(120)],
        [f"drive7_{number:09d}" for number in range(12)],
        [f"drive7_{number:04d}" for number in range(0, 1200, 100)],
    ],
)
def test_frame_numbers_are_not_parsed_as_times(stems):
    assert parse_file_times([make_paths("camera", *stems), make_paths("lidar", *stems[1:])]) is None


def test_ambiguous_names_are_reported():
    images = make_paths("camera", "1650000123_4312", "1650000124_4318")
    scans = make_paths("lidar", "1650000123_4401", "1650000124_4407")
    with pytest.raises(InputError, match=r"1650000123_4312.png is ambiguous.*nanoseconds without zero"):
        parse_file_times([images, scans])


def test_two_files_of_one_sensor_with_equal_times_are_reported():
    with pytest.raises(InputError, match="have the same time"):
        parse_file_times([make_paths("camera", "1650000123.25_left", "1650000123.25_right")])


def test_directory_with_simulation_times_is_read_in_time_order(tmp_path):
    times_ns = [index * 330_000_000 for index in range(8)]
    for time_ns in times_ns:
        cv2.imwrite(str(tmp_path / "{}_{}.png".format(*divmod(time_ns, 10**9))), np.zeros((4, 4), np.uint8))
        np.save(tmp_path / "{}_{}.npy".format(*divmod(time_ns + 12_000_000, 10**9)), np.ones((5, 3)))
    with open_recording(tmp_path) as recording:
        actual_ns = [record.time_ns - recording.start_ns for record in recording.read_records()]
    assert actual_ns == [time_ns + offset_ns for time_ns in times_ns for offset_ns in (0, 12_000_000)]
