"""steptime ui"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from steptime.cli.options import examples, new_app, say
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import user_path

app = new_app()
DEFAULT_PORT = 8642


@app.command(epilog=examples("ui", "ui --port 0 --no-browser", "ui --export site"))
def ui(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=f"By default {DEFAULT_PORT}; 0 takes any free port.")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    export: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write the page as a static site instead, into a new or empty folder."),
    ] = None,
) -> None:
    """A calculator page for fine-tuning, serving and running locally."""
    if export is None:
        _serve(DEFAULT_PORT if port is None else port, open_browser=sys.stdout.isatty() and not no_browser)
    elif port is not None:
        raise SteptimeError("--export starts no server; remove --port")
    else:
        _export(user_path(export))


def _serve(port: int, *, open_browser: bool) -> None:
    from steptime.ui.server import CalculatorServer

    with CalculatorServer(port) as server:
        print(f"The calculator is at {server.url} (Ctrl-C stops it)", flush=True)
        if open_browser:
            typer.launch(server.url)
        server.serve_forever()


def _export(folder: Path) -> None:
    from steptime.reporting.units import size
    from steptime.ui.export import export_site

    size_bytes = export_site(folder, say)
    print(f"Wrote the calculator to {folder} ({size(size_bytes)}). Any host of static files can serve it.")
