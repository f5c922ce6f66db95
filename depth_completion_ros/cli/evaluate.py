"""`depth-completion evaluate`."""

import json
import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from depth_completion_ros.cli.terminal import print_lines


def command(
    data: Annotated[Path, Argument(help="KITTI depth completion, NYUv2, a plain directory, or rigs.")],
    model: Annotated[
        str | None, Option(help="A shipped name or a checkpoint. Default: `default`, or the suite's.")
    ] = None,
    device: Annotated[str, Option(help="`auto`, `cpu` or `cuda`.")] = "auto",
    raw: Annotated[str, Option(help="KITTI raw data, if the images are not beside the depth maps.")] = "",
    split: Annotated[Literal["val", "train"], Option(help="The dataset split.")] = "val",
    frames: Annotated[int | None, Option(min=1, help="Maximum number of frames, evenly spaced.")] = None,
    density: Annotated[
        list[int] | None,
        Option("--density", "--lines", "--points", min=1, help="KITTI lines or NYUv2 points. Repeatable."),
    ] = None,
    sweep: Annotated[bool, Option("--sweep", help="64, 32, 16 and 8 lines, or 500 to 50 points.")] = False,
    image: Annotated[Literal["real", "black", "saturated"], Option(help="Replace the image.")] = "real",
    seed: Annotated[int, Option(min=0, help="Seed for sampling NYUv2 points.")] = 0,
    pad: Annotated[str, Option(metavar="WxH", help="Pad the model input; DGDF uses 320x256.")] = "0x0",
    details: Annotated[bool, Option("--details", help="Add range, edge and mask metrics.")] = False,
    suite: Annotated[
        Literal["default", "synthetic", "indoor", "planner"] | None,
        Option(help="Run a set of measurements. DATA contains kitti_depth, nyu and rigs."),
    ] = None,
    unguided: Annotated[str | None, Option(help="For --suite: a checkpoint trained without images.")] = None,
    report: Annotated[Path | None, Option(help="New directory for an HTML report.")] = None,
    submission: Annotated[Path | None, Option(help="Write KITTI's test set to this new zip file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print all metrics as JSON.")] = False,
) -> None:
    """Compare a model's error with IP-Basic and linear interpolation on the same frames."""
    pad_match = re.fullmatch(r"(\d{1,4})x(\d{1,4})", pad)
    if pad_match is None:
        raise BadParameter("expected a width and a height, such as 320x256", param_hint="--pad")

    from depth_completion_ros.training.evaluation.frames import InputCondition
    from depth_completion_ros.training.evaluation.request import EvaluationRequest, run_evaluation
    from depth_completion_ros.training.evaluation.tables import build_tables, print_table

    request = EvaluationRequest(
        data=data,
        model=model or (suite if suite and suite != "planner" else "default"),
        device=device,
        raw=raw,
        split=split,
        frames=frames,
        density=tuple(density or ()),
        sweep=sweep,
        condition=InputCondition(image=image, seed=seed, pad=(int(pad_match[2]), int(pad_match[1]))),
        suite=suite,
        unguided=unguided,
        report=report,
        submission=submission,
    )
    evaluation = run_evaluation(request)
    if as_json:
        print(json.dumps(evaluation, indent=2))
        return
    print_lines(f"model: {evaluation.get('runtime', evaluation['model'])}")
    for table in build_tables(evaluation, details):
        print_table(table)
    if output_path := evaluation.get("report") or evaluation.get("submission"):
        print_lines(f"wrote {output_path}")
