"""steptime import"""

from pathlib import Path
from typing import Annotated

import typer

from steptime.cli.options import FormatOption, StoreOption, case_flags, examples, new_app, say
from steptime.reporting.tables import Format, write_rows
from steptime.reporting.text import printable
from steptime.reporting.view import Row
from steptime.spec.case import BaseCase
from steptime.spec.errors import SteptimeError

app = new_app()
_LACKING = "What the file lacks (any other field of a case works too)"


@app.command(
    help="Store measurements made with other tools.\n\n"
    "Formats are recognised by content: steptime's own tables (CSV, Markdown, JSON, Parquet, .xlsx) and stores, "
    "Nsight Compute CSV, nsys kernel summaries, "
    "PyTorch Chrome traces, llama-bench, vLLM's and SGLang's benchmarks, guidellm, aiperf, "
    "Hugging Face Trainer, pytest-benchmark, IBM's fine-tuning "
    "runs, CS336 step tables, AgentPerfBench and IRON.",
    epilog=examples(
        "import runs.csv",
        "import kernels.csv trace.json --device h100-sxm",
        "import trainer_state.json --model llama-3.2-1b --device l40s --method lora --seq 1024",
    ),
)
@case_flags(BaseCase, panel=_LACKING)
def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Files, or - for standard input.")],
    fields: dict[str, str],
    model: Annotated[str | None, typer.Option(help="The model that ran.", rich_help_panel=_LACKING)] = None,
    batch: Annotated[str | None, typer.Option(help="Sequences per GPU.", rich_help_panel=_LACKING)] = None,
    commit: Annotated[str | None, typer.Option(help="The commit that was measured.", rich_help_panel=_LACKING)] = None,
    store: StoreOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    from steptime.api.import_ import import_results
    from steptime.reporting.imports import import_row, import_sentence, skipped_lines

    summaries: list[Row] = []
    for path in files:
        try:
            imported = import_results(path, store=store, commit=commit, model=model, batch=batch, **fields)
        except SteptimeError as error:
            say(f"error: {error}")
            continue
        summaries.append(import_row(path, imported))
        if format is Format.TABLE:
            print(printable(import_sentence(path, imported)), flush=True)
        for line in (*skipped_lines(imported.skipped), *imported.notes):
            say(f"{path.name}: {line}")
    if format is not Format.TABLE:
        write_rows(summaries, format)
    if len(summaries) < len(files):
        raise typer.Exit(2)
