"""Turns the report of any load generator into one `serve` result."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isfinite
from pathlib import PurePosixPath
from typing import Any

from steptime.formats.importing import Fields, Importing, imported, present
from steptime.spec.errors import SteptimeError
from steptime.spec.metrics import LATENCIES, PERCENTILES, percentile_metric
from steptime.spec.result import Cell, Result

UNNAMED_MODEL = "unnamed"
#: "mean", "std", or a percentile such as "p99".
Statistics = Mapping[str, float | None]
STATISTICS = ("mean", "std", *(f"p{percent}" for percent in PERCENTILES))

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_LOADS = ("concurrency", "rate", "trace")
# With this share of its cap in flight on average, a load is set by the cap and not by its rate.
_BINDING_SHARE = 0.8
# Requests that all start together and end evenly keep half of their number in flight.
_BURST_SHARE = 0.4


@dataclass
class LoadTest:
    """One load test as its tool reports it. None stands for what the file does not say."""

    completed: int
    failed: int
    #: Means over the completed requests.
    prompt: float | None
    new_tokens: float | None
    #: In milliseconds, by their names in `LATENCIES`.
    latencies: Mapping[str, Statistics]
    tokens_per_s: float | None
    requests_per_s: float | None
    #: The load that was asked for. An infinite rate sends every request at once.
    rate: float | None = None
    concurrency: int | None = None
    arrivals: str | None = None
    #: Names a load that the tool chose by the server's own speed, so that it differs from run to run.
    chosen_load: str | None = None
    model: str | None = None
    timestamp: str | None = None
    #: Other fields of the case, which the user's flags override.
    assumed: dict[str, Any] = field(default_factory=dict)


def model_name(written: str | None) -> str | None:
    """A Hub id as it is; of a folder on the server, the part that names the model."""
    if not written or _HUB_ID.fullmatch(written):
        return written
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)", written):
        return f"{cached[1]}/{cached[2]}"
    return PurePosixPath(written).name or None


def throughput(written: float | None, total: float | None, duration_s: float | None) -> float | None:
    """Printed text rounds a rate to two decimals, so a small one is better worked out from its count and duration."""
    is_coarse = written is None or (written < 1 and written == round(written, 2))
    return total / duration_s if is_coarse and total is not None and duration_s else written


def serve_result(test: LoadTest, importing: Importing) -> Result:
    if min(test.completed, test.failed) < 0:
        raise SteptimeError("a count of requests is negative")
    metrics = _metrics(test, importing) if test.completed else {}
    load, asked_load = _load(test, metrics, importing)
    lengths = {name: _tokens(name, mean) for name, mean in (("prompt", test.prompt), ("new_tokens", test.new_tokens))}
    found = load | lengths | {"requests": test.completed + test.failed or None}
    case = importing.case("serve", found, test.assumed | {"model": model_name(test.model) or UNNAMED_MODEL})
    assert case.kind == "serve"
    is_lacking = {"model": case.model == UNNAMED_MODEL, "device": not case.device}
    if lacking := [name for name in is_lacking if is_lacking[name]]:
        importing.note_lacking(lacking)
    else:
        importing.note(f"taken as {case.engine} on {case.total_gpus} GPU(s) in {case.precision}; flags change these")
    tags: dict[str, Cell] = {"completed": test.completed, "failed": test.failed, "asked_load": asked_load}
    tags |= {"output_tokens_per_s": metrics.get("tokens_per_s")}
    tags |= {"mean_prompt": test.prompt, "mean_new_tokens": test.new_tokens}
    result = imported(case, metrics, tags, timestamp=test.timestamp)
    if test.failed:
        result.status, result.message = "failed", f"{test.failed} of {test.completed + test.failed} requests failed"
    elif not test.completed:
        result.status, result.message = "failed", "no request completed"
    return result


def _tokens(name: str, mean: float | None) -> int | None:
    if mean is not None and not (isfinite(mean) and mean >= 0):
        raise SteptimeError(f"{name} is {mean:g} tokens a request, which is impossible")
    return max(round(mean), 1) if mean else None


def _metrics(test: LoadTest, importing: Importing) -> dict[str, float]:
    metrics = {"tokens_per_s": test.tokens_per_s, "requests_per_s": test.requests_per_s}
    for latency in LATENCIES:
        statistics = present(test.latencies.get(latency, {}))
        # With one token, or without streaming, tools write zeros for what they could not time.
        if latency != "total_ms" and test.tokens_per_s and not any(statistics.values()):
            continue
        if latency == "tpot_ms" and test.new_tokens == 1:
            continue
        if "mean" not in statistics and "p50" in statistics:
            importing.note("the file has no means, so its medians stand in for them")
        metrics[latency] = statistics.get("mean", statistics.get("p50"))
        metrics |= {f"{latency}_{name}": statistics.get(name) for name in ("mean", "std")}
        metrics |= {percentile_metric(latency, percent): statistics.get(f"p{percent}") for percent in PERCENTILES}
    return present(metrics)


def _load(test: LoadTest, metrics: Mapping[str, float], importing: Importing) -> tuple[dict[str, Any], str | None]:
    """The fields of the load and, where they depend on how the run went, a name for it that does not."""
    requests, is_paced = test.completed + test.failed, test.rate is not None and isfinite(test.rate)
    paced: Fields = {"rate": test.rate, "arrivals": test.arrivals}
    if is_paced and test.concurrency:
        is_capped = _in_flight(test, metrics) >= _BINDING_SHARE * test.concurrency
        asked = test.chosen_load or f"rate {test.rate:g}, at most {test.concurrency} at once"
        return ({"concurrency": test.concurrency} if is_capped else dict(paced)), asked
    if is_paced:
        return dict(paced), test.chosen_load
    if test.rate or test.concurrency:
        return {"concurrency": test.concurrency or requests or None}, test.chosen_load
    if any(name in importing.defaults for name in _LOADS) or not metrics.get("requests_per_s"):
        return {}, None
    importing.note("the file does not give the load, so it is inferred from the run; give --concurrency or --rate")
    is_burst = _in_flight(test, metrics) >= _BURST_SHARE * requests
    inferred = {"concurrency": requests} if is_burst else {"rate": float(f"{metrics['requests_per_s']:.3g}")}
    return inferred, f"{requests} requests"


def _in_flight(test: LoadTest, metrics: Mapping[str, float]) -> float:
    """Little's law."""
    later_ms = metrics.get("tpot_ms", 0) * ((test.new_tokens or 1) - 1)
    return metrics.get("requests_per_s", 0) * metrics.get("total_ms", metrics.get("ttft_ms", 0) + later_ms) / 1e3
