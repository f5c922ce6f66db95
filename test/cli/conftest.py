"""Fixtures that run the command line in process, and write bags of a simulated drive."""

from types import SimpleNamespace

import numpy as np
import pytest

from depth_completion_ros.cli.main import main
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.writer import BagWriter

START_NS = 1_700_000_000 * 10**9


@pytest.fixture
def cli(capsys):
    """A function that runs `depth-completion` with `arguments`, and asserts the exit `code`."""

    def run_command(*arguments, code=0):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit_info.value.code == code, out + err
        return SimpleNamespace(out=out, err=err, error=err.strip().rpartition("\n")[2])

    return run_command


@pytest.fixture(scope="session")
def street():
    from depth_completion_ros.training.simulator.drive import generate_drive

    return generate_drive(frames=7, size=(144, 480), seed=1, moving_box=True)


@pytest.fixture
def street_bag(street, tmp_path):
    """A function that writes the drive as a bag. `edit(index, {topic: message})` modifies each frame."""

    def write_bag(edit=lambda index, messages: None, frames=4, name="street"):
        with BagWriter(tmp_path / name) as bag:
            for index in range(frames):
                frame = street.frames[index % len(street.frames)]
                stamp_ns = START_NS + index * 10**8
                x, y, z = frame.points.T
                size = frame.image.shape[1::-1]
                static_transform = ("lidar", "camera", np.linalg.inv(street.camera_from_lidar))
                messages = {
                    "/tf_static": builders.build_transforms(stamp_ns, [static_transform]),
                    "/twist": builders.build_twist(stamp_ns, "lidar", (street.speed_m_s, 0, 0), (0, 0, 0)),
                    "/camera/camera_info": builders.build_camera_info(
                        stamp_ns, "camera", *size, street.intrinsics
                    ),
                    "/camera/image_raw": builders.build_image(stamp_ns, "camera", frame.image),
                    "/points": builders.build_cloud(
                        stamp_ns, "lidar", x=x, y=y, z=z, time=frame.point_times_s
                    ),
                }
                edit(index, messages)
                for topic, message in messages.items():
                    bag.write(topic, stamp_ns, message)
        return tmp_path / name

    return write_bag
