"""Sectors of a sweep are joined, and complete sweeps are not."""

import numpy as np
import pytest
from sensor_rig import (
    CAMERA_FROM_LIDAR,
    get_recorder,
    make_cloud,
    make_image,
    make_periodic_events,
    make_pipeline,
    replay_events,
    to_stamp_ns,
)

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.projection import deskew_points
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.cloud import Cloud
from depth_completion_ros.pipeline.sync.sweeps import SweepAssembler

SPEED_M_S = 4.0


def scan_round_room(time_s, start_deg, span_deg, step_deg=0.5):
    """Return (N, 3) points on a cylinder of radius 20 m, from a LiDAR that moves along x."""
    azimuth, height = np.meshgrid(np.radians(start_deg + np.arange(0, span_deg, step_deg)), [-1, 0, 1, 2])
    x = SPEED_M_S * time_s
    range_m = np.sqrt(400 - (x * np.sin(azimuth)) ** 2) - x * np.cos(azimuth)
    return np.stack([range_m * np.cos(azimuth), range_m * np.sin(azimuth), height], -1).reshape(-1, 3)


def make_sector_events(rate_hz, rotation_hz=10):
    span_deg = 360 * rotation_hz / rate_hz
    return make_periodic_events(
        lambda t: make_cloud(t, points=scan_round_room(t, 360 * rotation_hz * t, span_deg)), rate_hz, 0, 1.5
    )


MOTION_EVENTS = make_periodic_events(
    lambda t: builders.build_twist(to_stamp_ns(t), "lidar", (SPEED_M_S, 0, 0), (0, 0, 0)), 50, -0.1, 2
)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("rate_hz", "rotation_hz"), [(60, 10), (20, 10), (25, 10), (15, 10), (10, 5), (200, 10)]
)
def test_sectors_are_joined_into_deskewed_revolution(live, rate_hz, rotation_hz):
    pipeline = make_pipeline(live)
    frames = replay_events(
        pipeline,
        make_sector_events(rate_hz, rotation_hz)
        + MOTION_EVENTS
        + make_periodic_events(make_image, 10, 0.3, 1.2),
    )
    assert len(frames) == 12 and not get_recorder(pipeline).faults
    for frame in frames:
        in_camera = deskew_points(frame.decode().scans[0])
        x, y, _ = rigid.transform_points(rigid.invert(CAMERA_FROM_LIDAR), in_camera).T
        assert np.abs(np.hypot(x + SPEED_M_S * (frame.stamp_ns - to_stamp_ns(0)) / 1e9, y) - 20).max() < 0.002
        assert np.histogram(np.arctan2(y, x), 90)[0].all() and len(x) <= 4 * 720 * 1.35
    published_count, drops = sum(frame.cloud_count for frame in frames), get_recorder(pipeline).drops
    assert published_count + drops.total() == round(1.5 * rate_hz) and published_count >= 1.1 * rate_hz


def test_recording_has_partial_sweeps_only_if_join_sweeps_is_false():
    events = make_sector_events(60) + make_periodic_events(make_image, 60, 0, 1.5)
    assert {
        len(frame.scans[0].sweep.clouds) for frame in replay_events(make_pipeline(deskew=False), events)
    } == {6}
    frames = replay_events(make_pipeline(deskew=False, join_sweeps=False), events)
    assert {len(frame.scans[0].sweep.clouds) for frame in frames} == {1}


@pytest.mark.parametrize(
    ("span_deg", "step_deg", "valid_fraction"), [(360, 0.2, 1), (360, 2, 1), (100, 0.2, 1), (360, 0.1, 0.05)]
)
def test_narrow_coarse_or_sparse_sweeps_are_not_joined(span_deg, step_deg, valid_fraction):
    rng = np.random.default_rng(0)

    def make_sweep(time_s):
        points = scan_round_room(0, rng.uniform(0, step_deg) - span_deg / 2, span_deg, step_deg)
        return make_cloud(
            time_s, points=np.where(rng.random((len(points), 1)) < valid_fraction, points, np.nan)
        )

    frames = replay_events(
        make_pipeline(deskew=False),
        make_periodic_events(make_sweep, 20, 0, 3) + make_periodic_events(make_image, 20, 0, 3),
    )
    assert [len(frame.scans[0].sweep.clouds) for frame in frames] == [1] * 60


def test_empty_cloud_is_not_joined_with_earlier_clouds():
    sweeps = make_periodic_events(
        lambda t: make_cloud(t, points=scan_round_room(0, 0, 360) * (t < 0.45)), 10, 0, 1
    )
    assert (
        len(replay_events(make_pipeline(deskew=False), sweeps + make_periodic_events(make_image, 10, 0, 1)))
        == 5
    )


def assemble_sweeps(arcs_deg, period_s):
    """Return the sweep of each cloud, which is given as a list of (start, span) in degrees."""
    assembler = SweepAssembler()
    scans = (np.vstack([scan_round_room(0, *arc_deg) for arc_deg in arcs]) for arcs in arcs_deg)
    clouds = (Cloud(make_cloud(index * period_s, points=points)) for index, points in enumerate(scans))
    return [assembler.add_cloud(cloud, True, 1) for cloud in clouds]


FULL = [(0, 360)]


@pytest.mark.parametrize(
    "arcs_deg",
    [
        [FULL, FULL, [(20, 260)], FULL],
        [FULL, [(-30, 40)], FULL],
        [[(50, 200)], FULL, FULL],
        [FULL, [(0, 100), (150, 100)], [(200, 270)], [(90, 250)], [(300, 280)]],
        [FULL, FULL, FULL, FULL, [(0, 180)], [(180, 180)], FULL],
        [[(-60, 120)], [(-60, 120)], [(-60, 50)], [(10, 50)], [(-60, 120)]],
    ],
    ids=["one gap", "most is lost", "first sweep", "every sweep", "complementary halves", "narrow field"],
)
def test_sweep_with_lost_packets_is_not_joined(arcs_deg):
    sweeps = assemble_sweeps(arcs_deg, 0.1)
    assert all(len(sweep.clouds) == 1 and sweep.is_complete for sweep in sweeps)


def test_overlapping_sectors_contribute_each_azimuth_once():
    sweep = assemble_sweeps([[(250 * index, 250)] for index in range(4)], 0.07)[-1]
    x, y, _ = sweep.points.T
    is_old = sweep.get_times_s(sweep.stamp_ns) < 0
    offsets_deg = (np.degrees(np.arctan2(y, x)) - 750) % 360
    assert len(sweep.clouds) == 2 and np.histogram(offsets_deg, 360)[0].all()
    assert not is_old[(offsets_deg > 5) & (offsets_deg < 245)].any()
