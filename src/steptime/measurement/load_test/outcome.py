"""Turns the requests of a load test into a result, with warnings where its figures cannot be trusted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from steptime.measurement.load_test.endpoint import Endpoint
from steptime.measurement.load_test.generator import LoadRun
from steptime.measurement.load_test.stream import TimedRequest
from steptime.serving.cluster import Simulation
from steptime.serving.load import Load
from steptime.serving.outcome import latencies
from steptime.spec.result import Cell, Result
from steptime.spec.serve import Serve

# The accuracy that the client should keep: this share of a latency, or this time, whichever is more.
_TOLERANCE, _TOLERANCE_MS = 0.02, 1.0
_BUSY_CPU_SHARE = 0.8
_LATE_MS = 20
_LENGTH_TOLERANCE = 0.05
# No server decodes a token this fast, so its answers were gathered somewhere on the way.
_BUFFERED_TPOT_MS = 0.02


def load_result(case: Serve, endpoint: Endpoint, load: Load, run: LoadRun) -> Result:
    """Latencies and throughput are those of the requests that succeeded. Any failure makes the status `failed`."""
    done = [request for request in run.requests if not request.fault]
    faults = Counter(request.fault for request in run.requests if request.fault)
    tags: dict[str, Cell] = {
        "completed": len(done),
        "failed": faults.total(),
        "duration_s": round(run.duration_s, 3),
        "url": f"{endpoint.address.base}/{endpoint.route}",
        "served_name": endpoint.model.name,
        "client_cpu_share": round(run.cpu_share, 3),
        "client_lag_ms": round(_mean_lag_ms(run), 3),
    }
    result = Result(case, "measured", tags=tags)
    if faults:
        causes = "; ".join(f"{fault} ({count:,})" for fault, count in faults.most_common(3))
        result.status = "failed"
        result.message = f"{faults.total():,} of {len(run.requests):,} requests failed: {causes}"
    if done:
        result.metrics = _metrics(case, done, run.duration_s)
        tags["mean_new_tokens"] = round(fmean(request.new_tokens for request in done), 1)
        if counted := [request.prompt_tokens for request in done if request.prompt_tokens]:
            tags["mean_prompt"] = round(fmean(counted), 1)
        result.warnings = (*_client_warnings(run, result.metrics), *_length_warnings(load, run, done, result.metrics))
    return result


def _metrics(case: Serve, done: Sequence[TimedRequest], duration_s: float) -> dict[str, float]:
    new_tokens = np.array([request.new_tokens for request in done])
    sent_us, first_us, last_us = 1e6 * np.array([(one.sent_s, one.first_token_s, one.last_token_s) for one in done]).T
    timed = Simulation(sent_us, first_us, last_us, new_tokens, cached=np.zeros_like(new_tokens), schedulers=())
    metrics = {"tokens_per_s": float(new_tokens.sum()) / duration_s, "requests_per_s": len(done) / duration_s}
    if case.price is not None:
        metrics["cost_per_million_tokens"] = 1e6 * case.total_gpus * case.price / 3600 / metrics["tokens_per_s"]
    return metrics | latencies(timed, np.ones(len(done)))


def _mean_lag_ms(run: LoadRun) -> float:
    """An event arrives during a stall in proportion to the stall's length, and then waits half of it on average."""
    return 1e3 * sum(lag_s**2 / 2 for lag_s in run.lags_s) / run.duration_s


def _client_warnings(run: LoadRun, metrics: Mapping[str, float]) -> Iterator[str]:
    lag_ms = max(_mean_lag_ms(run), 1e3 * fmean(run.lags_s or [0]))
    late_ms = 1e3 * float(np.percentile(run.late_s or [0], 90))
    signs = []
    if run.cpu_share > _BUSY_CPU_SHARE:
        signs.append(f"used {run.cpu_share:.0%} of a core")
    if lag_ms > max(_TOLERANCE * metrics["ttft_ms"], _TOLERANCE_MS):
        signs.append(f"read answers {lag_ms:.1f} ms late on average")
    if late_ms > _LATE_MS:
        signs.append(f"sent a tenth of the requests over {late_ms:.0f} ms late")
    if signs:
        yield (
            f"The client was the bottleneck: it {' and '.join(signs)}, so the server may be faster than this."
            " Run it on an idle core, or share the load between several clients."
        )


def _length_warnings(
    load: Load, run: LoadRun, done: Sequence[TimedRequest], metrics: Mapping[str, float]
) -> Iterator[str]:
    if any(request.known_tokens is None for request in done):
        yield "The server did not count its tokens, so each streamed chunk was taken as one; a chunk may hold several."
    asked, got = fmean(one.asked_tokens for one in done), fmean(one.new_tokens for one in done)
    if abs(got / asked - 1) > _LENGTH_TOLERANCE:
        yield (
            f"Answers had {got:,.0f} tokens on average, not {asked:,.0f}: the server does not honour ignore_eos or"
            " max_tokens, or its context is too short."
        )
    pairs = zip(load.prompt.tolist(), run.requests, strict=True)
    if counted := [(wanted, request.prompt_tokens) for wanted, request in pairs if request.prompt_tokens]:
        asked, got = np.mean(counted, axis=0)
        if abs(got - asked) > max(_LENGTH_TOLERANCE * asked, 1):
            yield f"By the server's count, prompts had {got:,.0f} tokens on average, not {asked:,.0f}."
    else:
        yield "The server did not count the prompts' tokens, so each word was taken as one."
    if metrics.get("tpot_p50_ms", 1) < _BUFFERED_TPOT_MS:
        yield "Each answer arrived all at once, so TTFT holds the decoding too. Turn off any proxy's buffering."
