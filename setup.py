"""An ament_python package for colcon that pip also installs."""

from glob import glob
from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

NAME = "depth_completion_ros"
MANIFEST = ElementTree.parse(Path(__file__).with_name("package.xml"))

setup(
    name=NAME,
    version=MANIFEST.findtext("version"),
    description=MANIFEST.findtext("description"),
    license=MANIFEST.findtext("license"),
    python_requires=">=3.10",
    # training/ is reached through a link inside the package, so it never installs under its bare name.
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={
        NAME: ["weights/*.safetensors", "weights/*.md", "ros/*.xml"],
        f"{NAME}.training": ["recipes/*.yaml", "recipes/*/*.yaml", "recipes/*/*/*.yaml"],
    },
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        *(
            (f"share/{NAME}/{directory}", glob(f"{directory}/*.*"))
            for directory in ("launch", "config", "examples")
        ),
        # `ros2 run` and `ros2 launch` look here, after pip as after colcon. The commands go to bin/.
        (f"lib/{NAME}", glob("scripts/libexec/*")),
    ],
    # torch's range admits JetPack 6's 2.5.0a0 and has no top, or pip would replace a Jetson's CUDA build.
    # ROS comes from the user's distribution.
    install_requires=[
        "torch>=2.4",
        "numpy>=1.24",
        "opencv-python-headless>=4.8",
        "scipy>=1.10",
        "PyYAML>=5.4",
        "PyWavelets>=1.4",
        "safetensors>=0.4",
        "numba>=0.60",
        "rosbags>=0.11",
        "mcap>=1.1",
        "zstandard>=0.19",
        "typer>=0.19",
        "rich>=13",
        "Pillow>=9",
        "pydantic>=2.5",
        "filelock>=3.12",
    ],
    extras_require={
        # A Jetson has NVIDIA's onnxruntime-gpu, whose files onnxruntime would overwrite.
        "export": ["onnx>=1.16", "onnxscript>=0.2", "onnxruntime>=1.18; platform_machine != 'aarch64'"],
        # h5py has no wheel for Python 3.15, where it would make the whole extra fail.
        "train": ["h5py>=3.8; python_version < '3.15'", "tensorboard>=2.14", "timm>=1.0"],
        "hdf5": ["h5py>=3.8"],
        "label": ["small-gicp>=1.0"],
        "saliency": ["timm>=1.0", "pysodmetrics>=1.6"],
        "video": ["av>=12"],
        "velodyne": ["velodyne-decoder>=3.0"],
        "foxglove": ["protobuf>=4.22"],
        "pcd": ["pypcd4>=1.1"],
        "ply": ["trimesh>=4.0"],
        "test": ["pytest"],
    },
    entry_points={
        "console_scripts": [
            f"depth-completion = {NAME}.entry:command",
            f"depth_completion_node = {NAME}.entry:node",
        ]
    },
    zip_safe=False,
)
