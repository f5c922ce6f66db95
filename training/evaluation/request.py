"""The options of `evaluate`, and their dispatch to a dataset, rigs, a suite or a submission."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.output import is_absent_or_empty, lock_directory
from depth_completion_ros.training.datasets import DepthSample, Split, open_dataset
from depth_completion_ros.training.evaluation import frames, rigs
from depth_completion_ros.training.evaluation.frames import InputCondition
from depth_completion_ros.training.evaluation.report import write_report
from depth_completion_ros.training.evaluation.suites import run_suite
from depth_completion_ros.training.saliency.checkpoint import is_saliency_checkpoint
from depth_completion_ros.utils.extras import require_modules

REPORT_FRAME_COUNT = 4


class EvaluationRequest(NamedTuple):
    """The command-line options of the same names. `condition` has `--image`, `--seed` and `--pad`."""

    data: Path
    model: str
    device: str
    raw: str
    split: Split
    frames: int | None
    density: tuple[int, ...]
    sweep: bool
    condition: InputCondition
    suite: str | None
    unguided: str | None
    report: Path | None
    submission: Path | None


def run_evaluation(request: EvaluationRequest) -> dict[str, Any]:
    """Evaluate, write any report or submission, and return the object that `--json` prints."""
    if request.unguided and request.suite != "default":
        raise InputError("--unguided requires --suite default")
    with lock_directory(request.report) if request.report else nullcontext():
        for path in filter(None, (request.report, request.submission)):
            if not is_absent_or_empty(path):
                raise InputError(f"{path} exists: remove it, or choose another name")
        evaluation: dict[str, Any] = {"format": 1, "model": request.model}
        if is_saliency_checkpoint(Path(request.model)):
            return evaluation | {"results": [_evaluate_saliency_model(request)]}
        completer = DepthCompleter(request.model, request.device)
        evaluation["runtime"] = completer.description
        results, samples = _evaluate_depth_model(request, completer)
        evaluation |= results
        if request.report:
            page_path = write_report(request.report, evaluation, samples, completer, request.condition.pad)
            evaluation["report"] = str(page_path)
        return evaluation


def _evaluate_saliency_model(request: EvaluationRequest) -> dict[str, Any]:
    _reject_options(request, "a saliency checkpoint", "submission", "suite", "report")
    require_modules("salient object detection", "timm", "py_sod_metrics")
    from depth_completion_ros.training.saliency.task import evaluate_saliency

    return evaluate_saliency(Path(request.model), request.data, request.device, request.frames)


def _evaluate_depth_model(
    request: EvaluationRequest, completer: DepthCompleter
) -> tuple[dict[str, Any], Iterable[DepthSample]]:
    """Return the results, and the samples that a report shows."""
    root, condition = request.data, request.condition
    if request.suite:
        _reject_options(request, "--suite", "submission")
        return run_suite(request.suite, completer, root, condition.seed, request.frames, request.unguided), ()
    if rig_directories := rigs.find_rigs(root):
        _reject_options(request, "rigs", "submission", "frames")
        samples = (rigs.read_rig(directory).make_fold_sample(0) for directory in rig_directories)
        return {"rigs": rigs.evaluate_rigs(completer, root)}, samples
    if request.submission:
        _reject_options(request, "--submission", "report", "frames")
        dataset = open_dataset(root, "test", "kitti", request.raw)
        completer.working_scale = frames.get_working_scale(dataset)
        frames.write_submission(completer, dataset, request.submission)
        return {"submission": str(request.submission), "data": str(dataset.root), "frames": len(dataset)}, ()
    dataset = open_dataset(root, request.split, raw=request.raw).subsample_frames(request.frames)
    completer.working_scale = frames.get_working_scale(dataset)
    if (request.sweep or request.density) and not dataset.densities:
        raise InputError(f"{dataset.root} is a plain directory, whose input cannot be subsampled")
    densities = dataset.densities if request.sweep else request.density
    conditions = [condition._replace(density=density) for density in densities] or [condition]
    results = [frames.evaluate_frames(completer, dataset, condition) for condition in conditions]
    subset = dataset.subsample_frames(REPORT_FRAME_COUNT)
    return {"results": results}, (conditions[0].read_sample(subset, index) for index in range(len(subset)))


def _reject_options(request: EvaluationRequest, mode: str, *other_names: str) -> None:
    """Raise InputError if an option was given that has no effect in `mode`."""
    values = request._asdict() | {
        "image": request.condition.image != "real",
        "pad": any(request.condition.pad),
    }
    if given := [name for name in ("density", "sweep", "image", "pad", *other_names) if values[name]]:
        raise InputError(f"--{given[0]} cannot be used with {mode}")
