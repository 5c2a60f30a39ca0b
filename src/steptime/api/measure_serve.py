"""Load-tests a running server."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, get_args

from steptime.measurement.environment import resolved_name
from steptime.measurement.load_test.address import parse_address
from steptime.measurement.load_test.loads import load_of, with_request_count
from steptime.measurement.provenance import Provenance
from steptime.measurement.timer import check_seconds
from steptime.spec.errors import SteptimeError
from steptime.spec.fields import expand
from steptime.spec.paths import PathLike
from steptime.spec.result import Results
from steptime.spec.serve import Serve
from steptime.spec.version import __version__
from steptime.store import Store

if TYPE_CHECKING:
    from steptime.measurement.load_test.endpoint import ServedModel

#: The fields that the client controls. The others only describe the server.
LOAD_FIELDS = (
    *("concurrency", "rate", "arrivals", "trace", "requests"),
    *("prompt", "new_tokens", "prompt_std", "new_tokens_std", "prefix_tokens"),
)
_MAX_TESTS = 1000


def measure_serve(
    url: str,
    model: str | None = None,
    *,
    served_name: str | None = None,
    api_key: str | None = None,
    runs: int = 1,
    timeout_s: float = 600.0,
    store: PathLike | None = None,
    progress: Callable[[str], object] = lambda line: None,
    **fields: object,
) -> Results:
    """Send each load to the OpenAI-compatible server at `url`, `runs` times, and store each result as it finishes.

    `fields` are those of `Serve`, and a list for one that describes the load is a sweep. `model` is by default the one
    that the server lists; `served_name` is what requests call it, where that differs. The key is by default
    OPENAI_API_KEY. A request fails after `timeout_s`, and a test in which any failed has the status `failed`.
    """
    # The HTTP library takes as long to import as all the rest, and no other command needs it.
    from steptime.measurement.load_test.endpoint import connect
    from steptime.measurement.load_test.generator import generate, run_to_end
    from steptime.measurement.load_test.outcome import load_result

    address = parse_address(url, api_key or os.environ.get("OPENAI_API_KEY"))
    swept = expand(kind="serve", model="any", **fields)
    cases = [with_request_count(case) for case in swept if isinstance(case, Serve)]
    _check(cases, runs, timeout_s)
    longest_prompt = max(round(load_of(case).prompt.mean()) for case in cases)
    destination = Store(store)
    destination.check_writable()

    endpoint = run_to_end(connect(address, model, served_name, longest_prompt, timeout_s))
    progress(f"Measuring {endpoint.model.name} at {address.base}/{endpoint.route}.")
    described, note = _server_fields(cases[0], model, endpoint.model)
    if note:
        progress(note)
    provenance = Provenance()
    results = Results()
    for number, case in enumerate(cases * runs, 1):
        load = load_of(case)
        progress(f"[{number}/{len(cases) * runs}] {_load_in_words(case, len(load.prompt))}")
        result = load_result(case.replace(**described), endpoint, load, run_to_end(generate(endpoint, load, timeout_s)))
        result.versions = {"steptime": __version__}
        destination.add([provenance.stamp(result)])
        results.append(result)
    return results


def _check(cases: Sequence[Serve], runs: int, timeout_s: float) -> None:
    if not 1 <= len(cases) * runs <= _MAX_TESTS:
        raise SteptimeError(f"that makes {len(cases) * runs:,} load tests; ask for 1 to {_MAX_TESTS:,}")
    check_seconds("timeout", timeout_s)
    for name in sorted(cases[0].given().keys() - set(LOAD_FIELDS)):
        if len({getattr(case, name) for case in cases}) > 1:
            raise SteptimeError(f"{name} describes the server, which a load test cannot change; give one value")


def _server_fields(case: Serve, model: str | None, served: "ServedModel") -> tuple[dict[str, object], str | None]:
    """What the server says of itself, for the fields that the user left out, and a note on what it does not say."""
    fields: dict[str, object] = {"model": model or str(served.root or served.name)}
    if case.device:
        fields["device"] = resolved_name(case.device)
    if host := case.host or os.environ.get("STEPTIME_HOST"):
        fields["host"] = host
    if "engine" in case.given():
        return fields, None
    if served.owner in get_args(Serve.model_fields["engine"].annotation):
        return fields | {"engine": served.owner}, None
    unnamed = f"The server does not name an engine that steptime knows, so it is stored as {case.engine}; see --engine."
    return fields, unnamed


def _load_in_words(case: Serve, requests: int) -> str:
    if case.trace:
        return f"{requests:,} requests of {case.trace}"
    pace = f"{case.rate:g} a second" if case.rate else f"{case.concurrency or 1:,} at a time"
    return f"{requests:,} requests of {case.prompt:,} + {case.new_tokens:,} tokens, {pace}"
