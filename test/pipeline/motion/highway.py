"""A ray-cast straight road, scanned by a LiDAR that drives along x among other vehicles."""

from dataclasses import dataclass, field

import numpy as np
from sensor_rig import CAMERA_FROM_LIDAR, make_cloud, make_image, make_periodic_events, to_stamp_ns

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.projection import deskew_points
from depth_completion_ros.messages import builders

GROUND_M = -1.8
PERIOD_S = 0.1


def make_box(x, y, length, width, height, speed_m_s=0.0, clearance=0.0):
    """Return a box that spans from `x`, and is centered on `y`, at time 0."""
    low, high = (x, y - width / 2, GROUND_M + clearance), (x + length, y + width / 2, GROUND_M + height)
    return np.array(low), np.array(high), speed_m_s


ROADSIDE = [
    make_box(-200, 0, 500, 200, 0, clearance=-1),
    make_box(-200, 16, 500, 1, 7),
    make_box(-200, -7, 500, 0.1, 0.8, clearance=0.4),
    make_box(95, 0, 1, 100, 12),
]


def get_spinning_beams(line_count=32, step_deg=0.4):
    """Return the azimuths, elevations and times of a revolution that starts and ends facing backward."""
    elevation, azimuth = np.meshgrid(np.linspace(-21, 9, line_count), np.arange(180, -180, -step_deg))
    return (
        np.radians(azimuth.ravel()),
        np.radians(elevation.ravel()),
        (180 - azimuth.ravel()) / 360 * PERIOD_S,
    )


def get_rosette_beams(start_s, point_count=20_000):
    offsets_s = np.arange(point_count) / point_count * PERIOD_S
    phases = 2 * np.pi * (start_s + offsets_s)
    direction = np.radians(18) * (np.exp(121.6j * phases) + np.exp(-77.7j * phases))
    return direction.real, direction.imag, offsets_s


@dataclass
class Highway:
    speed_m_s: float
    boxes: list
    get_beams: object = lambda start_s: get_spinning_beams()
    scans: dict = field(default_factory=dict)
    """By stamp in ns: the raw points, their times and the index of each one's box."""

    def simulate_scan(self, start_s):
        """Return (N, 3) raw points with 1.5 cm of noise, their (N,) time offsets, and their box indices."""
        azimuth, elevation, offsets_s = self.get_beams(start_s)
        rays = np.stack(
            [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
        )
        inverse_rays = (1 / (rays + 1e-9)).astype(np.float32)
        ranges_m, box_indices = np.full(len(azimuth), np.inf), np.full(len(azimuth), -1)
        for index, (low, high, speed_m_s) in enumerate(self.boxes + ROADSIDE):
            shifts_m = (speed_m_s - self.speed_m_s) * (start_s + offsets_s) * inverse_rays[0]
            low_m, high_m = (np.float32(corner)[:, None] * inverse_rays for corner in (low, high))
            low_m[0] += shifts_m
            high_m[0] += shifts_m
            entries_m, exits_m = np.minimum(low_m, high_m).max(0), np.maximum(low_m, high_m).min(0)
            is_hit = (entries_m > 0) & (entries_m < exits_m) & (entries_m < ranges_m)
            ranges_m[is_hit], box_indices[is_hit] = entries_m[is_hit], index
        ranges_m += np.random.default_rng(round(start_s * 1e3)).normal(0, 0.015, len(ranges_m))
        is_valid = ranges_m < 120
        scan = rays.T[is_valid] * ranges_m[is_valid, None], offsets_s[is_valid], box_indices[is_valid]
        self.scans[to_stamp_ns(start_s)] = scan
        return scan

    def make_events(self, exposure_delay_s, sweep_count=3, deskewed_to_s=None, topic=()):
        """Return twists, images and clouds. `deskewed_to_s` is the offset that the clouds are deskewed to."""

        def make_sweep(start_s):
            points, offsets_s, _ = self.simulate_scan(start_s)
            if deskewed_to_s is not None:
                points = points + np.outer(offsets_s - deskewed_to_s, [self.speed_m_s, 0, 0])
            return make_cloud(start_s, points=points, time=offsets_s)

        def make_twist(time_s):
            return builders.build_twist(to_stamp_ns(time_s), "lidar", (self.speed_m_s, 0, 0), (0, 0, 0))

        duration_s = sweep_count * PERIOD_S
        return (
            make_periodic_events(make_twist, 50, -0.2, duration_s + 0.5)
            + make_periodic_events(make_image, 10, exposure_delay_s, duration_s)
            + make_periodic_events(make_sweep, 10, 0, duration_s, PERIOD_S, topic)
        )

    def compute_errors_m(self, frame):
        """Return each point's published x minus its true x, the same minus its measured x, and its box."""
        (pending,) = frame.scans
        points, offsets_s, box_indices = self.scans[pending.sweep.stamp_ns]
        delays_s = offsets_s + (pending.sweep.stamp_ns - frame.stamp_ns) / 1e9
        speeds_m_s = np.array([speed_m_s for *_, speed_m_s in self.boxes + ROADSIDE])[box_indices]
        published = rigid.transform_points(
            rigid.invert(CAMERA_FROM_LIDAR), deskew_points(frame.decode().scans[0])
        )
        shifts_m = published[:, 0] - points[:, 0]
        return shifts_m - (self.speed_m_s - speeds_m_s) * delays_s, shifts_m, box_indices
