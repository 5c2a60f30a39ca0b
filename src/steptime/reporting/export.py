"""Writes stored results as a table that other commands read back."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from steptime.formats.contract import export_row
from steptime.reporting.results import results_view
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result
from steptime.spec.whole_file import open_whole

_BY_SUFFIX = {".json": Format.JSON, ".md": Format.MARKDOWN}


def format_of(output: Path | None) -> Format:
    suffix = output.suffix.lower() if output else ""
    if suffix in (".parquet", ".xlsx", ".jsonl", ".gz", ".db"):
        raise SteptimeError(f"export cannot write {suffix} files; end the name in .csv or .json")
    return _BY_SUFFIX.get(suffix, Format.CSV)


def write_export(results: Sequence[Result], format: Format, output: Path | None) -> None:
    """To the file `output`, or else to stdout."""
    if output is None:
        _print(results, format)
        return
    if not results and output.is_file() and output.stat().st_size:
        raise SteptimeError(f"there is nothing to export, so {output} is left as it was")
    with open_whole(output) as file, redirect_stdout(file):
        _print(results, format)


def _print(results: Sequence[Result], format: Format) -> None:
    if format is Format.JSON or (format is Format.CSV and results):
        write_rows([export_row(result) for result in results], format)
    elif results:
        write_view(results_view(results, in_full=True), format)
