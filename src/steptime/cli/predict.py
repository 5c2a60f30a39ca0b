"""steptime predict"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steptime.cli import predict_script
from steptime.cli.config_option import ConfigOption, reported_after
from steptime.cli.devices import with_local_gpu
from steptime.cli.options import (
    FormatOption,
    ModelArgument,
    OptionalModelArgument,
    ProfileOption,
    case_flags,
    examples,
    new_app,
    say,
    warn,
)
from steptime.reporting.tables import Format
from steptime.spec.case import Case, Generate, Op, Serve, Train
from steptime.spec.errors import SteptimeError, flag
from steptime.spec.fields import expand, unused_fields

if TYPE_CHECKING:
    from steptime.api.from_config import Config
    from steptime.spec.result import Result

app = new_app("Predict time, memory and cost, with no GPU, weights or network.")
app.info.epilog = examples("predict train llama-3.1-8b --device h100-sxm --method lora", "predict cases runs.csv")

ExplainOption = Annotated[bool, typer.Option("--explain", help="Show every assumption, and where the time goes.")]


@app.command(
    epilog=examples(
        "predict train llama-3.1-8b --device h100-sxm --method lora --batch 4 --tokens 2e9 --price 2.50",
        "predict train qwen3-8b --device l40s,h100-sxm --method lora --batch 1,2,4 --checkpointing",
        "predict train --from-config my-axolotl.yaml --device l40s",
    )
)
@case_flags(Train)
def train(
    fields: dict[str, str],
    model: OptionalModelArgument = None,
    from_config: ConfigOption = None,
    explain: ExplainOption = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """One training step, and the whole job."""
    if from_config is None:
        _answer(expand(kind="train", model=model, **with_local_gpu(fields)), explain, profile, format)
        return
    with reported_after(from_config, fields) as config:
        _answer(config.cases(model=model, **with_local_gpu(fields)), explain, profile, format, config)


@app.command(
    epilog=examples(
        "predict generate llama-3.1-8b --device h100-sxm --batch 1,16,64 --prompt 2000",
        "predict generate llama-3.1-70b --device l40s --gpus 2 --quantization int4",
    )
)
@case_flags(Generate)
def generate(
    fields: dict[str, str],
    model: ModelArgument,
    explain: ExplainOption = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Generation of a batch: first token, later tokens and the KV cache."""
    _answer(expand(kind="generate", model=model, **with_local_gpu(fields)), explain, profile, format)


@app.command(
    epilog=examples(
        "predict serve qwen3-32b --device h100-sxm --gpus 2 --rate 5 --prompt 8000 --prefix-tokens 6000",
        "predict serve llama-3.1-8b --device l40s --concurrency 1,8,64 --prompt 1000 --new-tokens 200",
        "predict serve deepseek-v3 --device h200-sxm --gpus 8 --engine sglang --trace yesterday.jsonl",
    )
)
@case_flags(Serve)
def serve(
    fields: dict[str, str],
    model: ModelArgument,
    explain: ExplainOption = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """A server under load: its latencies with their tails, its throughput and its cost."""
    _answer(expand(kind="serve", model=model, **with_local_gpu(fields)), explain, profile, format)


@app.command(
    epilog=examples(
        "predict op gemm --device h100-sxm --m 1,128,4096 --n 4096 --k 4096",
        "predict op all_reduce --device a100-sxm-80gb --gpus 8 --bytes 1e8",
    )
)
@case_flags(Op)
def op(
    fields: dict[str, str],
    op: Annotated[str, typer.Argument(metavar="OP", help="gemm, attention, a row-wise operator or a collective.")],
    explain: ExplainOption = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """One call of one operator."""
    _answer(expand(kind="op", op=op, **with_local_gpu(fields)), explain, profile, format)


app.command(epilog=predict_script.EXAMPLES)(predict_script.script)


@app.command(epilog=examples("predict cases runs.csv --format csv"))
def cases(
    file: Annotated[Path, typer.Argument(help="A table with one case on each row.")],
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Every row of a table, in order. Exits 2 if a row is bad, after answering the others."""
    from steptime.api.predict import predict_table
    from steptime.reporting.results import write_results

    results = predict_table(file, profile, say)
    write_results(results, format)
    warn(warning for result in results for warning in result.warnings)
    if bad := [(number, result) for number, result in enumerate(results, 1) if result.status == "error"]:
        number, first = bad[0]
        raise SteptimeError(f"{len(bad)} of {len(results)} rows were not answered; row {number}: {first.message}")


def _answer(
    cases: Sequence[Case], explain: bool, profile: Path | None, format: Format, config: "Config | None" = None
) -> None:
    from steptime.api import predict as api
    from steptime.reporting.prediction import write_answers
    from steptime.reporting.results import labelled_warnings
    from steptime.spec.device import device_of

    results: Sequence[Result] = api.predict_cases(cases, profile)
    if bad := next((result for result in results if result.status == "error"), None):
        # An unknown device's error comes with a device file to fill in, for which a result has no room.
        device_of(bad.case)
        raise SteptimeError(bad.message)
    results = [config.qualify(result) for result in results] if config else results
    alone = len(results) == 1 and format is Format.TABLE
    explanations = [api.explain(case, profile) for case in cases] if explain or alone else []
    remedies = api.remedies(cases[0], profile) if len(results) == 1 and results[0].fits is False else []
    others = _under_other_engines(cases[0], results, profile) if format is Format.TABLE else None
    write_answers(results, format, explanations, remedies, breakdown=explain, other_engines=others)
    every_warning = (warning for result in results for warning in result.warnings)
    warn(every_warning if format.is_for_programs else labelled_warnings(results))
    # A trainer's config is expected to hold settings that it does not use.
    if not config and (unused := _unused_flags(cases, results)):
        warn([f"No effect here: {', '.join(unused)}."])


def _unused_flags(cases: Sequence[Case], results: Sequence["Result"]) -> list[str]:
    """Those that apply to none of the cases."""
    unused = {name for case, result in zip(cases, results, strict=True) for name in unused_fields(case, result.case)}
    return sorted(map(flag, unused.difference(*(result.case.effective() for result in results)))) if unused else []


def _under_other_engines(asked: Case, results: Sequence["Result"], profile: Path | None) -> list["Result"] | None:
    """None unless this is training with no engine named. A sweep has too many jobs to repeat."""
    if not isinstance(asked, Train) or "engine" in asked.model_fields_set:
        return None
    from steptime.api.trainers import under_popular_tools

    answered = results[0].case
    assert isinstance(answered, Train)
    return under_popular_tools(answered, asked, profile) if len(results) == 1 else []
