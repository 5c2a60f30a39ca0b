"""steptime diagnose"""

from typing import Annotated

import typer

from steptime.cli.config_option import ConfigOption
from steptime.cli.options import FormatOption, ProfileOption, StoreOption, case_flags, examples, new_app
from steptime.reporting.tables import Format
from steptime.spec.case import Train

app = new_app()


@app.command(
    epilog=examples("diagnose", "diagnose trace.json", "diagnose my-axolotl.yaml --device l40s --step-ms 5200")
)
@case_flags(Train, panel="Fields (what the run, trace or config leaves out)")
def diagnose(
    fields: dict[str, str],
    source: Annotated[
        str | None, typer.Argument(metavar="[RUN|TRACE|CONFIG]", help="By default the latest stored training run.")
    ] = None,
    step_ms: Annotated[float | None, typer.Option(help="For a config: the time that you saw one step take.")] = None,
    from_config: ConfigOption = None,
    store: StoreOption = None,
    profile: ProfileOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Say why a training run is slow, and which change would gain most."""
    from steptime.api import diagnose as api
    from steptime.reporting.diagnosis import write_diagnosis

    found = api.diagnose(source, step_ms=step_ms, from_config=from_config, store=store, profile=profile, **fields)
    write_diagnosis(found, format)
