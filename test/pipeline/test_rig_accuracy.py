"""Depth accuracy with `frame_rate: camera` and `gather_scans`. `pytest -s` prints the docs' figures."""

import numpy as np
import pytest
from moving_street import MovingStreet, build_street_frames

from depth_completion_ros import DepthCompleter

BOX_VELOCITIES_M_S = [(4, -2.5, 0), (6, -1, 0), (0, -5, 0)]
STREETS = [MovingStreet(seed, box_velocity_m_s=velocity) for seed, velocity in enumerate(BOX_VELOCITIES_M_S)]


@pytest.fixture(scope="module")
def completer():
    return DepthCompleter("default", "cpu")


def compute_mean_errors_m(completer, frames, renders):
    """Return the unmasked MAE on the static scene (lower three quarters) and on the moving box."""
    errors_m = []
    for frame, (_, truth_m, is_moving) in zip(frames, renders, strict=True):
        error_m = np.abs(completer.complete_frame(frame).dense - truth_m)
        is_static = ~is_moving & (np.arange(len(is_moving)) > 0.25 * len(is_moving))[:, None]
        errors_m.append((error_m[is_static].mean(), error_m[is_moving].mean()))
    return np.mean(errors_m, axis=0)


def compute_errors_by_mode_m(completer, streets):
    errors_m = {"paired": [], "live": [], "recorded": []}
    for street in streets:
        renders = {t: street.render(t) for t in 0.15 + np.arange(6) / 30}
        images = {t: render[0] for t, render in renders.items()}
        clouds = {t: street.simulate_spinning_scan(t) for t in (0.0, 0.1, 0.2, 0.3)}
        # The paired frames are the best case: they are exposed as the LiDAR passes the image center.
        paired = list(renders)[::3]
        frames = build_street_frames(
            street, {t: images[t] for t in paired}, {t: clouds[t] for t in (0.1, 0.2)}
        )
        errors_m["paired"].append(compute_mean_errors_m(completer, frames, [renders[t] for t in paired]))
        for name in ("live", "recorded"):
            frames = build_street_frames(street, images, clouds, live=name == "live", frame_rate="camera")
            errors_m[name].append(compute_mean_errors_m(completer, frames, renders.values()))
    return {name: np.mean(errors, axis=0) for name, errors in errors_m.items()}


def test_camera_rate_error_on_static_scene_is_close_to_paired_error(completer):
    static_errors_m = compute_errors_by_mode_m(
        completer, [MovingStreet(seed, box_velocity_m_s=(0, 0, 0)) for seed in range(3)]
    )
    print("MAE in m of the background and of the static box:", static_errors_m)
    assert (
        max(static_errors_m["live"][0], static_errors_m["recorded"][0]) < 1.2 * static_errors_m["paired"][0]
    )


def test_camera_rate_error_on_moving_box_is_highest_live(completer):
    moving_errors_m = compute_errors_by_mode_m(completer, STREETS)
    print("MAE in m of the background and of the moving box:", moving_errors_m)
    assert moving_errors_m["paired"][1] < moving_errors_m["recorded"][1] < moving_errors_m["live"][1]


def test_gather_scans_lowers_static_error_without_ghost_points(completer):
    errors_m = {1: [], 4: []}
    distances_m = []
    for street in STREETS:
        renders = {t: street.render(t) for t in (0.3, 0.4)}
        clouds = {t: street.simulate_rosette_scan(t) for t in np.arange(5) / 10}
        for scan_count in errors_m:
            frames = build_street_frames(
                street, {t: render[0] for t, render in renders.items()}, clouds, gather_scans=scan_count
            )
            errors_m[scan_count].append(compute_mean_errors_m(completer, frames, renders.values()))
        # Only accumulated points count. The newest scan holds the moving box at its measured position, which
        # is up to 0.2 m nearer than any position that the box has after the exposure.
        distances_m += [street.compute_surface_distances_m(frame)[clouds[0].width :] for frame in frames]
    single_scan_errors_m = np.mean(errors_m[1], axis=0)
    four_scan_errors_m = np.mean(errors_m[4], axis=0)
    distances_m = np.hstack(distances_m)
    print("MAE in m of the static scene and the moving box, with one scan:", single_scan_errors_m)
    print("With four scans:", four_scan_errors_m)
    print(f"{np.sum(distances_m > 0.1)} of {len(distances_m)} points are over 0.1 m from a surface")
    print(f"The maximum distance is {distances_m.max():.2f} m")
    assert (four_scan_errors_m < [0.85, 1.1] * single_scan_errors_m).all()
    # The accumulated points are half of all points, so this is 0.1% of the scan.
    assert distances_m.max() < 0.3 and np.mean(distances_m > 0.1) < 0.002
