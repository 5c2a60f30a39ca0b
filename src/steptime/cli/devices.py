"""steptime devices, and the device of a command that names none."""

from typing import Annotated

import typer

from steptime.cli.options import FormatOption, examples, new_app, say
from steptime.reporting.tables import Format

app = new_app()


@app.command(epilog=examples("devices", "devices --filter 'rtx 50'", "devices h100-sxm my-gpu.toml --format json"))
def devices(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[DEVICE]...", help="Catalogue names, drivers' names or TOML files.")
    ] = None,
    filter: Annotated[
        str | None, typer.Option("--filter", help="Words of a name, vendor or generation, such as amd or 'm4 max'.")
    ] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """List the devices that are known by name, with their datasheet figures."""
    from steptime.api import devices as api
    from steptime.reporting.catalogues import write_devices

    found = api.devices(*names or (), filter=filter)
    write_devices(found, format)
    if format is Format.TABLE and not (names or filter):
        say(f"{len(found)} devices. Narrow them with --filter, such as hopper, amd, apple or 'rtx 50'.")


def with_local_gpu(fields: dict[str, str]) -> dict[str, str]:
    """`fields`, with this machine's GPU as their device if they name none."""
    if fields.get("device"):
        return fields
    from steptime.spec.local_gpu import local_gpu

    if (gpu := local_gpu()) is None:
        return fields
    say(f"No --device was given, so this is for this machine's GPU: {gpu.driver_name} ({gpu.device.name}).")
    size = {"memory_gb": f"{gpu.memory_gb:g}"} if gpu.memory_gb else {}
    return size | fields | {"device": gpu.device.name}
