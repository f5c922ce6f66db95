"""The launch files' argument handling, which needs neither `launch` nor the package's dependencies."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
MODULE_PATH = ROOT / "launch" / "depth_completion_arguments.py"
launch_arguments = SimpleNamespace(**runpy.run_path(str(MODULE_PATH)))


def test_arguments_include_every_node_parameter_with_its_description():
    pytest.importorskip("rclpy")
    from depth_completion_ros.ros.parameters import FIELDS

    assert launch_arguments.read_parameter_declarations().keys() == {*FIELDS, "use_sim_time"}
    arguments = launch_arguments.list_arguments()
    for name, field in FIELDS.items():
        default, description = arguments[name]
        assert default == "" and description.startswith(field.description)
    assert arguments["sync"][1].endswith("One of nearest, approximate, exact.")


def test_node_accepts_every_default_given_as_text():
    pytest.importorskip("rclpy")
    from depth_completion_ros.ros.parameters import FIELDS, Parameters

    texts = {name: str(list(value) if isinstance(value, tuple) else value) for name, value in Parameters()}
    parameters, _ = launch_arguments.build_node_configuration(texts)
    assert parameters.keys() == {name for name in FIELDS if texts[name]}
    assert Parameters(**parameters) == Parameters()


def test_arguments_are_listed_without_site_packages_after_pip_install(tmp_path):
    launch_directory = tmp_path / "share" / "depth_completion_ros" / "launch"
    launch_directory.mkdir(parents=True)
    shutil.copy(MODULE_PATH, launch_directory)
    site_packages = tmp_path / "lib" / "python3.12" / "site-packages"
    site_packages.mkdir(parents=True)
    (site_packages / "depth_completion_ros").symlink_to(ROOT / "depth_completion_ros")
    code = "import json, depth_completion_arguments as module; print(json.dumps([*module.list_arguments()]))"
    output = subprocess.check_output([sys.executable, "-ES", "-c", code], cwd=launch_directory)
    assert json.loads(output) == list(launch_arguments.list_arguments())


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("output_scale", "0.5", 0.5),
        ("output_scale", "1", 1.0),
        ("clock_offset", "0", 0.0),
        ("gather_scans", "3", 3),
        ("camera_frame", "123", "123"),
        ("camera_frame", "true", "true"),
        ("deskew", "False", False),
        ("use_sim_time", "true", True),
        ("extrinsics", "[0, 0, 0, 0, 0, 0, 1]", "[0, 0, 0, 0, 0, 0, 1]"),
        ("points_topics", "/a,/b", ["/a", "/b"]),
        ("image_topics", "['/a', '/b']", ["/a", "/b"]),
        ("front.output_scale", "1", 1.0),
        ("front.camera_frame", "7", "7"),
    ],
)
def test_argument_is_converted_to_declared_type(name, text, expected):
    parameters, remappings = launch_arguments.build_node_configuration({name: text})
    assert parameters == {name: expected} and type(parameters[name]) is type(expected)
    assert not remappings


@pytest.mark.parametrize(
    ("name", "text"), [("output_scale", "half"), ("gather_scans", "2.5"), ("rear.deskew", "maybe")]
)
def test_argument_of_wrong_type_is_rejected(name, text):
    with pytest.raises(ValueError, match=f"{name} is '{text}'; expected"):
        launch_arguments.build_node_configuration({name: text})


def test_default_arguments_override_nothing():
    defaults = {name: default for name, (default, _) in launch_arguments.list_arguments().items()}
    assert launch_arguments.build_node_configuration({**defaults, "ros_remaps": [("a", "b")]}) == ({}, {})


def test_single_topics_are_remapped_and_topic_lists_become_parameters():
    single = {"image": "/a/image", "camera_info": "/a/info", "points": "/p", "twist": "/t", "imu": "/i"}
    assert launch_arguments.build_node_configuration(single) == ({}, single)
    several = {"image": "/a/image,/b/image", "camera_info": "/a/info,/b/info", "points": "/p,/q"}
    assert launch_arguments.build_node_configuration(several) == (
        {
            "image_topics": ["/a/image", "/b/image"],
            "camera_info_topics": ["/a/info", "/b/info"],
            "points_topics": ["points", "/q"],
        },
        {"points": "/p"},
    )


def validate_names(names, launched_file):
    context = SimpleNamespace(
        argv=[f"{name}:=1" for name in names], launch_configurations=dict.fromkeys(names, "1")
    )
    command_line = ["ros2", "launch", "package", launched_file, *context.argv]
    declared = launch_arguments.list_arguments()
    return launch_arguments.validate_arguments(context, declared, "/share/ours.launch.py", command_line)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("output_scal", "did you mean output_scale?"),
        ("front.clock_ofset", "did you mean front.clock_offset?"),
        ("zzz", "--show-args"),
    ],
)
def test_unknown_command_line_argument_is_rejected(name, message):
    valid_names = ["image", "front.output_scale", "launch-prefix"]
    assert validate_names(valid_names, "ours.launch.py") == []
    with pytest.raises(ValueError, match=f"unknown launch argument {name}; .*{message}"):
        validate_names([*valid_names, name], "ours.launch.py")


def test_included_file_warns_of_misspelling_and_accepts_parent_arguments():
    (warning,) = validate_names(["output_scal", "map", "use_rviz", "bag", "rate", "loop"], "robot.launch.py")
    assert "did you mean output_scale?" in warning
