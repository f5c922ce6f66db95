"""A ray-cast street with exact depth, rendered at any time from a vehicle with a constant twist."""

import numpy as np

from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera
from depth_completion_ros.geometry.projection import deskew_points
from depth_completion_ros.messages import builders
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.settings import Settings

START_NS = 1_700_000_000 * 10**9
TWIST = np.array([6.0, 0, 0, 0, 0, 0.1])
BOX_VELOCITY_M_S = np.array([4.0, -2.5, 0])
CAMERA_FROM_LIDAR = rigid.from_pose([0, -0.08, -0.27, 0.5, -0.5, 0.5, 0.5])


class MovingStreet:
    """The world's origin is the LiDAR at time 0: x forward, z up. The last box crosses the lane ahead."""

    def __init__(self, seed, width=320, box_velocity_m_s=BOX_VELOCITY_M_S):
        rng = np.random.default_rng(seed)
        self.camera = Camera(width, width // 2, 0.75 * width, 0.75 * width, width / 2 - 0.5, width / 4 - 0.5)
        self.box_velocity_m_s = np.asarray(box_velocity_m_s)
        boxes = [((-99, -99, -3), (99, 99, -1.7)), ((50, -99, -2), (51, 99, 40))]
        boxes += [((0, 11, -2), (50, 12, 6)), ((0, -10, -2), (35, -9, 6))]
        for size in [(4, 1.8, 1.5)] * 4 + [(0.4, 0.5, 1.8)] * 4 + [(0.2, 0.2, 5)] * 4 + [(6, 2.5, 3)]:
            corner = np.array([rng.uniform(17, 35), rng.uniform(-8, 8), -1.7])
            boxes.append((corner, corner + size))
        self.boxes = np.array([*boxes, ((10, 1.5, -1.7), (11.2, 2.7, -0.1))])
        self.colors = rng.integers(30, 230, (len(self.boxes), 3, 3), np.uint8)

    def cast_rays(self, origins, rays, times_s):
        """Return each (N, 3) ray's first hit: distance in ray lengths, box index and face axis."""
        distances = np.full(len(rays), np.inf)
        box_indices, face_axes = np.zeros((2, len(rays)), int)
        with np.errstate(divide="ignore", invalid="ignore"):
            inverse_rays = np.ascontiguousarray(1 / rays.T, np.float32)
            for index, (low, high) in enumerate(self.boxes):
                start = origins - np.outer(times_s, self.box_velocity_m_s) * (index == len(self.boxes) - 1)
                low_distances = np.float32(low - start).T * inverse_rays
                high_distances = np.float32(high - start).T * inverse_rays
                entries = np.minimum(low_distances, high_distances)
                entry_distances = entries.max(0)
                hit_indices = np.flatnonzero(
                    (entry_distances < np.maximum(low_distances, high_distances).min(0))
                    & (entry_distances > 0)
                    & (entry_distances < distances)
                )
                distances[hit_indices] = entry_distances[hit_indices]
                box_indices[hit_indices] = index
                face_axes[hit_indices] = entries[:, hit_indices].argmax(0)
        return distances, box_indices, face_axes

    def render(self, time_s):
        """Return the (H, W, 3) image, the (H, W) depth in m, and the (H, W) mask of the moving box."""
        camera, pose = self.camera, rigid.exp(TWIST * time_s) @ rigid.invert(CAMERA_FROM_LIDAR)
        v, u = np.mgrid[: camera.height, : camera.width].reshape(2, -1)
        rays = np.stack([(u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy, np.ones(len(u))], 1)
        depth_m, box_indices, face_axes = self.cast_rays(pose[:3, 3], rays @ pose[:3, :3].T, time_s)
        size = camera.height, camera.width
        moving_box = box_indices == len(self.boxes) - 1
        return (
            self.colors[box_indices, face_axes].reshape(*size, 3),
            depth_m.reshape(size),
            moving_box.reshape(size),
        )

    def compute_surface_distances_m(self, frame):
        """Return each point's distance to the nearest box. The moving box is swept over the newest scan."""
        time_s = (frame.stamp_ns - START_NS) / 1e9
        world_from_camera = rigid.exp(TWIST * time_s) @ rigid.invert(CAMERA_FROM_LIDAR)
        points = rigid.transform_points(world_from_camera, deskew_points(frame.scans[0]))[:, None]
        moving_box = (
            self.boxes[-1] + np.outer(time_s + np.linspace(0, 0.1, 5), self.box_velocity_m_s)[:, None]
        )
        low, high = np.vstack([self.boxes[:-1], moving_box]).transpose(1, 0, 2)
        return np.nan_to_num(np.linalg.norm(points - points.clip(low, high), axis=2).min(axis=1))

    def simulate_scan(self, start_s, azimuth, elevation, offsets_s):
        """Return a cloud with point times and 1 cm of noise. Each beam starts at its time's LiDAR pose."""
        times_s = start_s + offsets_s
        yaw, radius_m = TWIST[5] * times_s, TWIST[0] / TWIST[5]
        origins = radius_m * np.stack([np.sin(yaw), 1 - np.cos(yaw), 0 * yaw], 1)

        def compute_directions(beam_azimuth):
            return np.stack(
                [
                    np.cos(elevation) * np.cos(beam_azimuth),
                    np.cos(elevation) * np.sin(beam_azimuth),
                    np.sin(elevation),
                ],
                1,
            )

        distances = self.cast_rays(origins, compute_directions(azimuth + yaw), times_s)[0]
        distances += np.random.default_rng(round(start_s * 1e3)).normal(0, 0.01, len(distances))
        x, y, z = (
            compute_directions(azimuth) * np.where(np.isfinite(distances), distances, np.nan)[:, None]
        ).T
        return builders.build_cloud(to_stamp_ns(start_s), "lidar", x=x, y=y, z=z, time=offsets_s)

    def simulate_spinning_scan(self, start_s, line_count=64):
        """Return the front third of one 10 Hz revolution, which starts and ends facing backward."""
        azimuth, elevation = np.radians(
            np.meshgrid(np.arange(60, -60, -0.35), np.linspace(-22, 10, line_count))
        )
        return self.simulate_scan(
            start_s, azimuth.ravel(), elevation.ravel(), 0.05 - 0.05 * azimuth.ravel() / np.pi
        )

    def simulate_rosette_scan(self, start_s, point_count=10_000):
        """Return 0.1 s of the pattern of two counter-rotating prisms, with a 76 degree field of view."""
        offsets_s = np.arange(point_count) / point_count / 10
        phases = 2 * np.pi * (start_s + offsets_s)
        direction = np.radians(19) * (np.exp(121.6j * phases) + np.exp(-77.7j * phases))
        return self.simulate_scan(start_s, direction.real, direction.imag, offsets_s)


def to_stamp_ns(time_s):
    return START_NS + round(time_s * 1e9)


def build_street_frames(street, images, clouds, live=True, **settings):
    """Return the frames of `images` and `clouds`, both by stamp in s. Their latencies are 20 and 105 ms."""
    pipeline = Pipeline(Settings(**settings), live=live)
    pipeline.add_camera_info(builders.build_camera_info(0, "camera", **street.camera.to_camera_info_fields()))
    pipeline.add_tf(builders.build_transforms(0, [("camera", "lidar", CAMERA_FROM_LIDAR)]), static=True)
    events = [
        (t + 0.02, builders.build_image(to_stamp_ns(t), "camera", pixels)) for t, pixels in images.items()
    ]
    events += [(t + 0.105, message) for t, message in clouds.items()]
    frames = []
    for time_s, message in sorted(events, key=lambda event: event[0]):
        pipeline.add_motion(builders.build_twist(to_stamp_ns(time_s), "lidar", TWIST[:3], TWIST[3:]))
        add_message = pipeline.add_image if message.__msgtype__ == builders.IMAGE else pipeline.add_cloud
        add_message(message, received_ns=to_stamp_ns(time_s))
        frames += pipeline.pop_ready_frames(to_stamp_ns(time_s))
    return [frame.decode() for frame in frames + pipeline.pop_ready_frames(final=True)]
