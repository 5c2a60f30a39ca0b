"""steptime models"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from steptime.cli.options import FormatOption, ProfileOption, case_flags, examples, new_app, say, warn
from steptime.reporting.tables import Format, write_rows, write_view
from steptime.spec.case import Generate
from steptime.spec.engines import GGUF_ENGINE
from steptime.spec.errors import SteptimeError

app = new_app()
_AS_PLANNED = "Each is as `steptime plan generate MODEL --engine llama.cpp` would choose. Speeds are predictions."


@app.command(
    epilog=examples(
        "models", "models qwen3-8b ./my-model --format json", "models --device rtx-3060", "models --families"
    )
)
@case_flags(Generate, panel="With --device: what llama.cpp can run there")
def models(
    fields: dict[str, str],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Catalogue names, configs, folders or Hugging Face ids."),
    ] = None,
    families: Annotated[bool, typer.Option("--families", help="List each model_type that a config may have.")] = False,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """List the models that are known by name, show what is read from others, or list those that a machine can run."""
    from steptime.api import models as api
    from steptime.reporting.catalogues import write_models

    if families and (names or fields):
        raise SteptimeError("--families lists every family; leave out the models and the other flags")
    if fields or profile:
        _list_runnable(names or [], fields, profile, format)
    elif families:
        write_rows([{"model_type": family} for family in api.model_families()], format)
    else:
        write_models([asdict(summary) for summary in api.models(*names or ())], format)


def _list_runnable(names: list[str], fields: dict[str, Any], profile: Path | None, format: Format) -> None:
    from steptime.api.runnable import runnable_models
    from steptime.planning.local import assumed_sizes
    from steptime.reporting.local import named_model_notes, runnable_view
    from steptime.spec.device import device_of
    from steptime.spec.device_warnings import device_warnings

    if "device" not in fields or "model" in fields:
        raise SteptimeError("to list what a machine can run, give --device, and any models as arguments")
    others = {name: value for name, value in fields.items() if name != "device"}
    results = runnable_models(fields["device"], *names, profile=profile, **others)
    if format.is_for_programs:
        write_rows([result.row() for result in results], format)
    asked = Generate(model="any", engine=GGUF_ENGINE).replace(**fields)
    if results:
        notes = [*named_model_notes(names, results), _AS_PLANNED, *assumed_sizes(asked)]
    else:
        notes = [f"None of the models fits {fields['device']}.", *assumed_sizes(asked)]
    if format.is_for_programs or not results:
        for note in notes:
            say(note)
    else:
        write_view(runnable_view(results, notes), format)
    warn(device_warnings(asked, device_of(asked)))
