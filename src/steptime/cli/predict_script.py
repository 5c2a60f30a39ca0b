"""steptime predict script"""

from pathlib import Path
from typing import Annotated

import typer

from steptime.cli.devices import with_local_gpu
from steptime.cli.options import FormatOption, ProfileOption, examples, say, warn
from steptime.reporting.tables import Format
from steptime.spec.case import Train

EXAMPLES = examples(
    "predict script train.py --device h100-sxm,l40s -- --batch-size 16",
    "predict script ddp_train.py --device a100-sxm-80gb --gpus 8 --explain",
)


def _field(name: str, help: str | None = None) -> object:
    return typer.Option(metavar="VALUE", help=help or Train.model_fields[name].description, show_default=False)


def script(
    file: Annotated[Path, typer.Argument(help="A PyTorch script. It is run, so give only one that you trust.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The script's own arguments.")] = None,
    device: Annotated[list[str] | None, _field("device")] = None,
    memory_gb: Annotated[str | None, _field("memory_gb")] = None,
    host: Annotated[str | None, _field("host")] = None,
    gpus: Annotated[str | None, _field("gpus", "Ranks, for a script that torchrun starts. Default: 1.")] = None,
    tokens: Annotated[str | None, _field("tokens")] = None,
    price: Annotated[str | None, _field("price")] = None,
    steps: Annotated[int, typer.Option(help="Optimizer steps to record, after the first.")] = 2,
    timeout: Annotated[float, typer.Option(help="Seconds that the script may take to reach them.")] = 600,
    show_output: Annotated[bool, typer.Option("--show-output", help="Show what the script prints.")] = False,
    explain: Annotated[bool, typer.Option("--explain", help="Also show the time by operator.")] = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Your own PyTorch script. This RUNS it, for a few steps, with no GPU or weights."""
    from steptime.api.predict_script import predict_script
    from steptime.reporting.dry_run import write_dry_runs

    typed = {"device": ",".join(device or ()), "memory_gb": memory_gb, "host": host, "gpus": gpus}
    typed |= {"tokens": tokens, "price": price}
    fields = with_local_gpu({name: value for name, value in typed.items() if value})
    if file.is_file():
        say(f"Running {file} on tensors with no data. The files that it writes are discarded.")
    answers = predict_script(
        file, args or (), steps=steps, timeout_s=timeout, show_output=show_output, profile=profile, **fields
    )
    write_dry_runs(answers, format, breakdown=explain)
    warn(warning for answer in answers for warning in answer.warnings)
