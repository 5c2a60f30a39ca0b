"""steptime measure"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from steptime.cli import measure_command, measure_serve
from steptime.cli.config_option import ConfigOption, read_and_report
from steptime.cli.options import (
    Command,
    FormatOption,
    ModelArgument,
    OptionalModelArgument,
    ProfileOption,
    StoreOption,
    case_flags,
    examples,
    new_app,
    say,
)
from steptime.reporting.tables import Format
from steptime.spec.case import BaseCase, Case, Generate, Op, Train
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import expand

if TYPE_CHECKING:
    from steptime.spec.result import Result

app = new_app("Run training steps, generation or operators on the device at hand, or load a server, and time them.")
app.info.epilog = examples("measure train llama-3.2-1b --method lora --batch 1,4", "measure cases steps --dry-run")


class _Source(NamedTuple):
    cases: list[Case] | str
    fields: dict[str, str] | None = None
    qualify: Callable[["Result"], "Result"] = lambda result: result


def _run(
    source: _Source,
    *,
    runs: Annotated[int, typer.Option(help="Independent runs of each case, each in fresh processes.")] = 1,
    max_time: Annotated[float, typer.Option(help="Seconds of warm-up and sampling for a case, at most.")] = 10,
    timeout: Annotated[float, typer.Option(help="Seconds after which a case is stopped.")] = 1800,
    real_weights: Annotated[
        bool, typer.Option("--real-weights", help="Load the checkpoint, not random weights.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Also run cases that clearly cannot fit.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Do only what the last such sweep left undone.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases and the expected time.")] = False,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the cases over a Ray cluster.")] = None,
    format: FormatOption = Format.TABLE,
    store: StoreOption = None,
    profile: ProfileOption = None,
) -> None:
    from steptime.api.measure import measure
    from steptime.reporting.measured import write_measured

    try:
        results = measure(
            source.cases,
            fields=source.fields,
            runs=runs,
            max_time_s=max_time,
            timeout_s=timeout,
            real_weights=real_weights,
            force=force,
            resume=resume,
            dry_run=dry_run,
            cluster=cluster,
            store=store,
            profile=profile,
            progress=say,
        )
    except KeyboardInterrupt:
        say("Interrupted. Finished cases are stored; add --resume to do the rest.")
        raise
    if results:
        write_measured([source.qualify(result) for result in results], format)
    if any(result.status == "failed" for result in results):
        raise typer.Exit(1)
    if errors := [result for result in results if result.status == "error"]:
        raise SteptimeError(f"{len(errors)} of {len(results)} could not be measured: {errors[0].message}")


def _measuring(choose: Callable[..., _Source]) -> Command:
    """Makes a command of a function that chooses cases, with the flags of `_run` after its own."""
    own = inspect.signature(choose).parameters
    _, *shared = inspect.signature(_run).parameters.values()

    @wraps(choose)
    def command(**arguments: Any) -> None:
        _run(choose(**{name: arguments.pop(name) for name in own}), **arguments)

    command.__signature__ = inspect.Signature([*own.values(), *shared])  # type: ignore[attr-defined]
    return command


@app.command(
    epilog=examples(
        "measure train cs336-small --phase forward,step --compile false,true --seq 128",
        "measure train llama-3.2-1b --method full,lora --batch 1,2,4,8 --gpus 1,2",
        "measure train qwen3-0.6b --engine trl --method lora --objective sft,dpo,grpo",
        "measure train --from-config my-axolotl.yaml",
    )
)
@case_flags(Train)
@_measuring
def train(
    fields: dict[str, str],
    model: OptionalModelArgument = None,
    from_config: ConfigOption = None,
) -> _Source:
    """Time a training step, in a plain loop on transformers or in TRL."""
    if from_config is None:
        if model is None:
            raise SteptimeError("give a MODEL (see `steptime models`), or --from-config FILE")
        return _Source(expand(kind="train", model=model, **fields))
    from steptime.measurement.trainers.registry import needs_other_engine

    config = read_and_report(from_config, fields)
    cases = config.cases(model=model, **fields)
    if "engine" not in fields and any(map(needs_other_engine, cases)):
        stand_ins = [config.in_bare_loop(case) for case in cases]
        cases = [case for case, _ in stand_ins]
        say(stand_ins[0][1])
    return _Source([*cases], qualify=config.qualify)


@app.command(
    epilog=examples(
        "measure generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt 128 --new-tokens 40",
        "measure generate llama-3.2-1b --engine transformers,native --batch 1,16",
    )
)
@case_flags(Generate)
@_measuring
def generate(model: ModelArgument, fields: dict[str, str]) -> _Source:
    """Time the first token and each later one."""
    return _Source(expand(kind="generate", model=model, **fields))


@app.command(
    epilog=examples(
        "measure op gemm --m 1,64,4096 --n 4096 --k 4096",
        "measure op rms_norm --rows 8192 --cols 4096 --backend torch,triton",
    )
)
@case_flags(Op)
@_measuring
def op(
    op: Annotated[str, typer.Argument(metavar="OP", help="gemm, attention, rms_norm, all_reduce, ...")],
    fields: dict[str, str],
) -> _Source:
    """Check one operator against its reference, and time it."""
    return _Source(expand(kind="op", op=op, **fields))


@app.command(
    epilog=examples(
        "measure cases steps --model cs336-small --compile false",
        "measure cases my-sweep.toml --runs 5 --resume",
    )
)
@case_flags(BaseCase)
@_measuring
def cases(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE|SUITE",
            help="A table, a TOML file, or steps, finetune, generate, calibration, survey, operators or roofline.",
        ),
    ],
    fields: dict[str, str],
) -> _Source:
    """Measure a table or a suite. Any field of train, generate or op may be given as a flag, and overrides theirs."""
    return _Source(source, fields)


app.command("serve", epilog=measure_serve.EPILOG)(measure_serve.serve)
app.command("command", epilog=measure_command.EPILOG)(measure_command.command)
