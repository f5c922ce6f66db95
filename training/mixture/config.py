"""Settings of the training mixture."""

from dataclasses import dataclass, field

from depth_completion_ros.errors import InputError

SOURCES = ("streets", "rooms", "kitti_depth", "kitti_object", "kitti_stereo", "nyu", "kitti_taught")
_MINIMUMS = {"reuse": 1, "pool_renders": 1, "max_frames": 1, "scenes_per_render": 0, "samples_per_block": 0}


@dataclass
class MixtureConfig:
    """Sources and augmentations. Weights are relative, and a source of weight 0 needs no files."""

    streets: float = 1.0
    rooms: float = 0.0
    kitti_depth: float = 0.0
    kitti_object: float = 0.0
    kitti_stereo: float = 0.0
    nyu: float = 0.0
    kitti_taught: float = 0.0
    folders: dict[str, float] = field(default_factory=dict)
    """Weights of directories in `label`'s layout, by path relative to `root`."""
    depth_camera_folders: dict[str, float] = field(default_factory=dict)
    """Like `folders`, for directories with dense labels. The input is a random subset of the labels."""
    root: str = ""
    """Directory of the real frames."""
    max_frames: int = 1000
    """Maximum number of frames per real source on the device. Larger sources are subsampled evenly."""
    kitti_like_share: float = 0.55
    """Fraction of the streets rendered with KITTI's camera and HDL-64."""
    thinned_share: float = 0.55
    """Fraction of the real and the KITTI-like scans that keep 1/2, 1/4 or 1/8 of their lines."""
    see_through_share: float = 0.5
    """Fraction of the scans that keep their occluded returns, as the maps given to `complete` may."""
    dark_share: float = 0.0
    """Fraction of all samples in which an object loses its returns."""
    dense_share: float = 0.0
    """Fraction of all samples that get up to 30% of their pixels as returns."""
    fat_share: float = 0.0
    """Fraction of the generated scans whose target has its foreground dilated by one pixel."""
    room_lidar_share: float = 0.1
    """Fraction of the rooms with a LiDAR input; the others get random points."""
    paste_share: float = 0.3
    """Fraction of the real crops with a LiDAR into which occluding patches of other crops are pasted."""
    blind_share: float = 0.05
    """Fraction of all samples whose image is black or saturated."""
    reuse: float = 8.0
    """Mean number of samples that are made from one rendered scene."""
    pool_renders: int = 16
    """Number of render calls per kind that the pool retains. A resumed run repeats them."""
    scenes_per_render: int = 0
    """Scenes per render call. 0 selects a number from the device memory and the crop size."""
    samples_per_block: int = 0
    """Samples per block, rounded up to whole batches. 0 selects a number as for `scenes_per_render`."""
    compile: bool = True
    """Fuse the ray casting with torch.compile on CUDA. Ignored on the CPU."""

    def __post_init__(self) -> None:
        weights = [getattr(self, name) for name in SOURCES]
        weights += [*self.folders.values(), *self.depth_camera_folders.values()]
        if not (all(weight >= 0 for weight in weights) and 0 < sum(weights) < float("inf")):
            raise InputError(f"The weights of {', '.join(SOURCES)} and folders must be >= 0, and not all 0.")
        for name, value in vars(self).items():
            if name.endswith("_share") and not 0 <= value <= 1:
                raise InputError(f"The mixture's {name} is {value}: it must be from 0 to 1.")
            if name in _MINIMUMS and not value >= _MINIMUMS[name]:
                raise InputError(f"The mixture's {name} is {value}: it must be at least {_MINIMUMS[name]}.")
