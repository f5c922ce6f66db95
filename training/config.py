"""The sections and keys of a training recipe. docs/training.md describes each."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from depth_completion_ros.errors import InputError

_Fraction = Annotated[float, Field(ge=0, lt=1)]
_CropSide = Annotated[int, Field(ge=16)]


@dataclass(frozen=True)
class AugmentConfig:
    """Augmentation of frames that are read from files. The mixture has its own."""

    flip: bool = True
    colour: _Fraction = 0.2
    """Brightness, contrast and saturation each vary by up to this fraction."""
    zoom: Annotated[float, Field(ge=1)] = 1.0
    """Maximum zoom factor, by which depth is divided. For NYUv2, whose depth is dense."""
    rotation_deg: float = 0.0
    """For NYUv2, whose depth is dense."""
    lines: tuple[int, ...] = ()
    """KITTI only: each frame's input is subsampled to one of these line counts."""


@dataclass(frozen=True)
class DataConfig:
    kind: Literal["mixture", "kitti", "nyu", "folder"] = "kitti"
    root: str = ""
    """Root directory of the dataset, or of the mixture's recorded frames."""
    raw: str = ""
    """Root of KITTI's raw data, when the images are not beside the depth maps."""
    batch_size: PositiveInt = 8
    """Summed over all processes."""
    crop: tuple[_CropSide, _CropSide] = (256, 1216)
    """Height and width."""
    points: PositiveInt = 500
    """NYUv2: input points per frame."""
    blank_image: bool = False
    """Train on black images, to measure the benefit of image guidance."""
    workers: NonNegativeInt | None = None
    """DataLoader workers. Default: none on a CPU, and up to 8 for each GPU."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    mixture: dict[str, Any] = field(default_factory=dict)
    """The fields of `MixtureConfig`."""


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adam", "adamw", "muon"] = "adamw"
    lr: PositiveFloat = 1e-3
    betas: tuple[_Fraction, _Fraction] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    clip: NonNegativeFloat = 0.0
    """Maximum gradient norm; 0 disables clipping."""
    ema: _Fraction = 0.0
    """Decay of an exponential moving average of the weights, which is then validated and exported."""
    encoder_rate: NonNegativeFloat = 1.0
    """The learning rate of the image encoder's distilled layers, as a multiple of `lr`."""
    freeze_norm: bool = False
    """Freeze the batch norm statistics."""
    skip_nonfinite: NonNegativeInt = 0
    """Maximum number of non-finite steps to skip before the run aborts."""


@dataclass(frozen=True)
class ScheduleConfig:
    """The run ends at the first of `steps`, `epochs` and `seconds` that is set (not 0)."""

    steps: NonNegativeInt = 0
    epochs: NonNegativeFloat = 0.0
    seconds: NonNegativeFloat = 0.0
    """Wall-clock time from the start of the command. Loading and compilation count for half of it at most."""
    warmup: _Fraction = 0.0
    """Fraction of the run."""
    decay: Literal["linear", "cosine", "step", "constant"] = "linear"
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Final learning rate of a linear or cosine decay, as a fraction of `optimiser.lr`."""
    decay_epochs: float = 10.0
    decay_factor: float = 0.5
    """A step decay multiplies by this every `decay_epochs` out of `epochs`, even if the run ends early."""

    def __post_init__(self) -> None:
        if not (self.steps or self.epochs or self.seconds):
            raise InputError("the run has no end", "set schedule.steps, epochs or seconds")
        if self.decay == "step" and min(self.epochs, self.decay_epochs) <= 0:
            raise InputError("a step decay needs epochs and decay_epochs")


@dataclass(frozen=True)
class SpeedConfig:
    """Performance options of the training step."""

    precision: Literal["auto", "bf16", "fp32"] = "auto"
    channels_last: bool = True
    autotune: bool = True
    """Enable cuDNN's benchmark mode."""
    compile: bool = False
    graph: bool = False
    """Replay the whole step as one CUDA graph (one process only)."""


@dataclass(frozen=True)
class ValidationConfig:
    root: str = ""
    """Directory of validation frames. Default: the dataset's own validation split, if it has one."""
    frames: NonNegativeInt = 100
    """Maximum number of frames, evenly spaced; 0 disables validation."""
    times: PositiveInt = 1
    """Number of validations, evenly spaced over the run. The last is at its end."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Final fraction of a plain directory that is held out for validation, when `root` is unset."""
    gap: NonNegativeFloat = 0.0
    """Fraction before the holdout that is used for neither, since it shows the same scenes."""

    def __post_init__(self) -> None:
        if self.holdout + self.gap >= 1:
            raise InputError("validation.holdout and gap leave nothing to train on", "lower one of them")


@dataclass(frozen=True)
class LogConfig:
    every: PositiveInt = 25
    """Steps between device synchronizations for logging on a GPU. A CPU logs every step."""
    tensorboard: bool = True
    save_seconds: float = 300.0
    """Time between resumable checkpoints."""


@dataclass(frozen=True)
class Recipe:
    task: Literal["depth", "encoder", "saliency"] = "depth"
    out: str = ""
    seed: NonNegativeInt = 0
    device: str = "auto"
    init: str = ""
    """Shipped name or checkpoint to start from. It determines the architecture."""
    encoder: str = ""
    """Checkpoint whose distilled image encoder replaces the initial network's."""
    teacher: str = ""
    """For the task `encoder`: the name of a pretrained timm model."""
    licence: str = ""
    """License terms that the training data imposes. Those of `init` and `encoder` are inherited."""
    model: dict[str, Any] = field(default_factory=dict)
    """`preset`, and any field of `NetworkConfig`; for saliency, the fields of `SaliencyConfig`."""
    data: DataConfig = field(default_factory=DataConfig)
    loss: dict[str, NonNegativeFloat] = field(default_factory=dict)
    """Weight of each term."""
    optimiser: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=lambda: ScheduleConfig(steps=1000))
    speed: SpeedConfig = field(default_factory=SpeedConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    log: LogConfig = field(default_factory=LogConfig)

    def __post_init__(self) -> None:
        if not any(self.loss.values()):
            raise InputError("the recipe has no loss", "set a weight, such as loss.mse=1")
