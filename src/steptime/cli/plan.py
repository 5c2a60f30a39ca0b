"""steptime plan"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from steptime.cli.config_option import ConfigOption, reported_after
from steptime.cli.options import (
    FormatOption,
    ModelArgument,
    OptionalModelArgument,
    ProfileOption,
    case_flags,
    examples,
    new_app,
    warn,
)
from steptime.reporting.tables import Format
from steptime.spec.case import Generate, Serve, Train
from steptime.spec.errors import SteptimeError

if TYPE_CHECKING:
    from steptime.api.from_config import Config

_TRAIN_EXAMPLE = "plan train llama-3.1-8b --method lora --seq 4096 --tokens 500e6 --deadline 12h"
_GENERATE_EXAMPLE = "plan generate qwen3-32b --prompt 2000 --new-tokens 500 --rate 20 --max-ttft 1s --max-tpot 40ms"
_SERVE_EXAMPLE = "plan serve qwen3-32b --rate 20 --prompt 2000 --new-tokens 500 --max-ttft-p99 2s --max-tpot 40ms"

app = new_app("Find the cheapest set-up that fits and meets your limits.")
app.info.epilog = examples(_TRAIN_EXAMPLE, _GENERATE_EXAMPLE, _SERVE_EXAMPLE)

PriceOption = Annotated[
    str | None,
    typer.Option("--price", metavar="PRICE", help="Dollars a GPU-hour: 2.5, l40s:0.9+h100-sxm:2.5, or a .toml file."),
]
ExplainOption = Annotated[bool, typer.Option("--explain", help="Show every assumption, and each choice's evidence.")]


def _limit(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Limits")


@app.command(
    epilog=examples(
        _TRAIN_EXAMPLE,
        "plan train qwen3-8b --tokens 2e9 --global-batch 256 --price l40s:0.9+h100-sxm:2.5 --budget 500",
        "plan train --from-config my-axolotl.yaml --samples 50000 --mean-seq 600",
    )
)
@case_flags(Train)
def train(
    fields: dict[str, Any],
    model: OptionalModelArgument = None,
    from_config: ConfigOption = None,
    deadline: Annotated[
        str | None, _limit("The longest that the job may take, such as 90m, 12h or 2d.", "TIME")
    ] = None,
    budget: Annotated[float | None, _limit("The most that the job may cost.", "DOLLARS")] = None,
    global_batch: Annotated[str | None, _limit("Sequences in one optimizer step, over all GPUs.", "N")] = None,
    price: PriceOption = None,
    explain: ExplainOption = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Search device, gpus, batch, accumulation, sharding and checkpointing. A field that you give is fixed.

    A list of models, lengths or job sizes gets a plan for each.
    """
    limits = {"deadline": deadline, "budget": budget, "global_batch": global_batch}
    arguments = {"model": model, "price": price, "profile": profile, **limits, **fields}
    if from_config:
        with reported_after(from_config, fields) as config:
            _answer(config, format, explain, **arguments)
    elif model:
        _answer(Train(model=model), format, explain, **arguments)
    else:
        raise SteptimeError("give a MODEL, or a training config with --from-config")


@app.command(epilog=examples(_GENERATE_EXAMPLE, "plan generate llama-3.1-70b --quantization none --max-tpot 30ms"))
@case_flags(Generate)
def generate(
    fields: dict[str, Any],
    model: ModelArgument,
    rate: Annotated[float | None, _limit("Requests a second, arriving steadily.", "N")] = None,
    max_ttft: Annotated[str | None, _limit("The longest mean wait for the first token, such as 1s.", "TIME")] = None,
    max_tpot: Annotated[str | None, _limit("The longest mean time for each later token, such as 40ms.", "TIME")] = None,
    budget: Annotated[float | None, _limit("For an hour at --rate, or else for a million tokens.", "DOLLARS")] = None,
    price: PriceOption = None,
    explain: ExplainOption = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Search device, gpus, batch, quantization and replicas. A field that you give is fixed.

    A list of models, lengths or job sizes gets a plan for each. With --engine llama.cpp, search the quantization and
    what to leave with the CPU, on the --device that you have.
    """
    limits = {"rate": rate, "max_ttft": max_ttft, "max_tpot": max_tpot, "budget": budget}
    _answer(Generate(model=model), format, explain, model=model, price=price, profile=profile, **limits, **fields)


@app.command(epilog=examples(_SERVE_EXAMPLE, "plan serve deepseek-v3 --trace yesterday.jsonl --max-ttft-p99 2s"))
@case_flags(Serve)
def serve(
    fields: dict[str, Any],
    model: ModelArgument,
    max_ttft: Annotated[str | None, _limit("The longest mean wait for the first token, such as 1s.", "TIME")] = None,
    max_tpot: Annotated[str | None, _limit("The longest mean time for each later token, such as 40ms.", "TIME")] = None,
    max_ttft_p99: Annotated[str | None, _limit("The same wait, for 99 requests in 100.", "TIME")] = None,
    max_tpot_p99: Annotated[str | None, _limit("The same time a token, for 99 requests in 100.", "TIME")] = None,
    budget: Annotated[float | None, _limit("The most that an hour may cost.", "DOLLARS")] = None,
    price: PriceOption = None,
    explain: ExplainOption = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Search device, layout, quantization, replicas, batch limit and disaggregation. A field that you give is fixed.

    Give the load as --rate, --concurrency or --trace. A list of models, loads or lengths gets a plan for each.
    """
    limits = {"max_ttft": max_ttft, "max_tpot": max_tpot, "max_ttft_p99": max_ttft_p99, "max_tpot_p99": max_tpot_p99}
    _answer(
        Serve(model=model),
        format,
        explain,
        model=model,
        budget=budget,
        price=price,
        profile=profile,
        **limits,
        **fields,
    )


def _answer(workload: "Train | Generate | Serve | Config", format: Format, explain: bool, **arguments: Any) -> None:
    from steptime.api.plan import plan
    from steptime.reporting.plan import plan_warnings, write_plan

    found = plan(workload, **arguments)
    write_plan(found, format, in_full=explain)
    warn(plan_warnings(found))
