"""steptime export"""

from pathlib import Path
from typing import Annotated

import typer

from steptime.cli.options import StoreOption, case_flags, examples, new_app, say
from steptime.reporting.tables import Format
from steptime.spec.case import BaseCase
from steptime.spec.errors import SteptimeError

app = new_app()
_FILTERS = "Filters (any field of a case works; a comma list allows each value)"


@app.command(
    epilog=examples(
        "export --output results.csv",
        "export --kind train --device h100-sxm,l40s --source measured",
        "export --where held_out=false --format json",
    )
)
@case_flags(BaseCase, panel=_FILTERS)
def export(
    fields: dict[str, str],
    kind: Annotated[
        str | None, typer.Option(help="train, generate, serve, op, kernel or custom.", rich_help_panel=_FILTERS)
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model, as it was named.", rich_help_panel=_FILTERS)] = None,
    source: Annotated[
        str | None, typer.Option(help="measured, imported or predicted.", rich_help_panel=_FILTERS)
    ] = None,
    status: Annotated[str | None, typer.Option(help="ok, oom, failed or error.", rich_help_panel=_FILTERS)] = None,
    run: Annotated[
        str | None, typer.Option(help="A run, or an imported file's name.", rich_help_panel=_FILTERS)
    ] = None,
    commit: Annotated[str | None, typer.Option(help="A commit's hash, or its start.", rich_help_panel=_FILTERS)] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=VALUE", help="Any other column, such as a tag.", rich_help_panel=_FILTERS),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write to this file, not to standard output.")] = None,
    format: Annotated[
        Format | None, typer.Option(help="By default csv, or as the name of --output says. csv and json lose nothing.")
    ] = None,
    store: StoreOption = None,
) -> None:
    """Print stored results as a table that other commands read back."""
    from steptime.api.export import select
    from steptime.reporting.export import format_of, write_export
    from steptime.store import Store, is_database

    if output and is_database(output):
        raise SteptimeError(f"{output} is a database, and would be overwritten; choose another --output")
    format = format or format_of(output)
    named = {"kind": kind, "model": model, "source": source, "status": status, "run": run, "commit": commit}
    opened = Store(store)
    results = select(opened.results(), named | fields | dict(map(_condition, where or ())))
    if not results:
        say(
            f"no result matches in {opened.path}" if opened.path.exists() else f"there is no store at {opened.path} yet"
        )
    write_export(results, format, output)


def _condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not (column and equals):
        raise SteptimeError(f"--where takes COLUMN=VALUE, not {text!r}")
    return column.strip(), value
