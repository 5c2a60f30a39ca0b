"""steptime measure serve"""

from typing import Annotated, Any

import typer

from steptime.cli.options import FormatOption, StoreOption, case_flags, examples, say, warn
from steptime.reporting.tables import Format
from steptime.spec.serve import Serve

EPILOG = examples(
    "measure serve --url http://localhost:8000 --concurrency 1,8,64 --prompt 1000 --new-tokens 200",
    "measure serve qwen3-32b --url http://localhost:8000 --device h100-sxm --gpus 2 --rate 5 --prefix-tokens 400",
)
_SHOWN = ("tokens_per_s", "requests_per_s", "ttft_ms", "ttft_p99_ms", "tpot_ms", "tpot_p99_ms", "total_ms")


@case_flags(Serve)
def serve(
    fields: dict[str, Any],
    url: Annotated[str, typer.Option(help="The server's root, its /v1, or its /v1/chat/completions.")],
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="The model that is served; by default as the server lists it.")
    ] = None,
    served_name: Annotated[str | None, typer.Option(help="What requests call the model, if not MODEL.")] = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="By default OPENAI_API_KEY. It is never stored or printed.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Times that each load is sent.")] = 1,
    timeout: Annotated[float, typer.Option(help="Seconds after which a request counts as failed.")] = 600,
    format: FormatOption = Format.TABLE,
    store: StoreOption = None,
) -> None:
    """Load-test an OpenAI-compatible server. Fields other than the load's only record what the server is."""
    from steptime.api.measure_serve import measure_serve
    from steptime.reporting.results import write_results

    results = measure_serve(
        url,
        model,
        served_name=served_name,
        api_key=api_key,
        runs=runs,
        timeout_s=timeout,
        store=store,
        progress=say,
        **fields,
    )
    write_results(results, format, (*_SHOWN, "cost_per_million_tokens"))
    warn(warning for result in results for warning in result.warnings)
    if failures := [result.message for result in results if result.status != "ok"]:
        for failure in failures if format.is_for_programs else ():
            say(failure)
        raise typer.Exit(1)
