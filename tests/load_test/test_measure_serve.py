"""The load generator against a mock. Times are held to the mock's own log, or bounded from below: never to a speed."""

import asyncio
import json
import socket
from itertools import combinations, takewhile

import numpy as np
import pytest
from mock_server import running

from steptime import Serve, SteptimeError, measure_serve
from steptime.cli.main import run
from steptime.measurement.load_test.address import parse_address
from steptime.measurement.load_test.endpoint import Endpoint, ServedModel
from steptime.measurement.load_test.generator import LoadRun
from steptime.measurement.load_test.loads import load_of
from steptime.measurement.load_test.outcome import load_result
from steptime.measurement.load_test.stream import TimedRequest
from steptime.store import Store

KEY = "sk-test-0123456789abcdef"
PROBES = 2
SMALL = {"prompt": 105, "new_tokens": 6}


@pytest.fixture(autouse=True)
def own_store_and_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPTIME_STORE", str(tmp_path / "load.db"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def common_words(first, second):
    pairs = zip(first["text"].split(), second["text"].split(), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def timed(requests, lags_s=(), cpu_share=0.1, late_s=()):
    case = Serve(model="any", requests=len(requests), prompt=10, new_tokens=11, price=3.6)
    endpoint = Endpoint(parse_address("127.0.0.1:1", None), ServedModel("any"), "completions", None)
    return load_result(case, endpoint, load_of(case), LoadRun(requests, 10.0, list(lags_s), cpu_share, list(late_s)))


def streamed(*events):
    exchange = TimedRequest(asked_tokens=11, sent_s=1.0)
    for time_s, event in events:
        exchange.take(b"data: " + json.dumps(event).encode() + b"\r", time_s)
    return exchange


def answer(first_s, last_s):
    return streamed(
        (1.001, {"choices": [{"delta": {"role": "assistant", "content": ""}}]}),
        (first_s, {"choices": [{"delta": {"reasoning_content": "a"}}]}),
        (last_s, {"choices": [{"delta": {"content": "ten more"}, "finish_reason": "stop"}]}),
        (9.0, {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 11}}),
    )


def test_latencies_run_from_the_first_text_to_the_last_and_divide_by_tokens():
    result = timed([answer(1.1, 1.3), answer(1.3, 1.7)])
    expected = {"ttft_ms": 200, "ttft_p99_ms": 298, "tpot_ms": 30, "total_ms": 500, "tokens_per_s": 2.2}
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    assert result.cost_per_million_tokens == pytest.approx(1e6 * 0.001 / 2.2)
    assert not result.warnings


@pytest.mark.parametrize(
    ("strain", "sign"),
    [({"cpu_share": 0.97}, "97% of a core"), ({"lags_s": [0.03] * 9}, "30.0 ms late"), ({"late_s": [0.5]}, "500 ms")],
)
def test_a_strained_client_says_so(strain, sign):
    (warning,) = timed([answer(1.1, 1.3)], **strain).warnings
    assert "client was the bottleneck" in warning
    assert sign in warning


def test_a_buffered_stream_is_pointed_out():
    assert "all at once" in timed([answer(1.3, 1.3)]).warnings[0]


def test_a_closed_loop_keeps_its_clients_busy_with_unique_prompts_of_the_right_length():
    with running(ttft_s=0.05, tpot_s=0.002, tokens_a_chunk=3) as mock:
        results = measure_serve(mock.url, concurrency=4, requests=8, runs=2, **SMALL)
    assert mock.most_open == 4
    assert len(mock.seen) == PROBES + 16
    assert max(common_words(*pair) for pair in combinations(mock.seen, 2)) < 6
    for result in results:
        assert (result.case.model, result.case.engine, result.status) == ("tiny", "sglang", "ok")
        assert (result.tags["mean_prompt"], result.tags["mean_new_tokens"]) == (105, 6)
        assert result.tokens_per_s == pytest.approx(6 * result.requests_per_s)
        assert result.ttft_ms >= 50
        assert result.total_ms >= 60
    assert [stored.metrics for stored in Store().results()] == [result.metrics for result in results]


def test_a_prefix_is_shared_and_sent_once_beforehand():
    with running() as mock:
        measure_serve(mock.url, requests=3, prefix_tokens=65, **SMALL)
    assert len(mock.seen) == PROBES + 1 + 3
    assert all(30 <= common_words(*pair) < 36 for pair in combinations(mock.seen[PROBES:], 2))


def test_a_trace_shares_the_blocks_that_it_names(tmp_path):
    rows = [{"timestamp": 0, "input_length": 1029, "output_length": 2, "hash_ids": [1, last, 9]} for last in (2, 3)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with running() as mock:
        (result,) = measure_serve(mock.url, trace=str(tmp_path / "trace.jsonl"))
    assert result.tags["mean_prompt"] == 1029
    assert 254 <= common_words(*mock.seen[PROBES:]) < 260


def test_an_open_loop_does_not_wait_for_answers():
    with running(fault=lambda number: "hang" if number >= PROBES else None) as mock:
        (result,) = measure_serve(mock.url, rate=500, arrivals="constant", requests=120, timeout_s=1.5, **SMALL)
    # 100 is where HTTP libraries cap their connections by default.
    assert mock.most_open == 120
    assert np.ptp([request["came_s"] for request in mock.seen[PROBES:]]) > 0.1
    assert result.message == "120 of 120 requests failed: no whole answer within the timeout of 1.5 s (120)"
    assert not result.metrics


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("status", "HTTP 503: overloaded"), ("event", "engine died"), ("cut", "cut off"), ("garbage", "not an OpenAI")],
)
def test_failed_requests_are_counted_and_left_out(fault, cause):
    with running(fault=lambda number: fault if number in (3, 5) else None) as mock:
        (result,) = measure_serve(mock.url, requests=5, **SMALL)
    assert (result.status, result.tags["completed"], result.tags["failed"]) == ("failed", 3, 2)
    assert cause in result.message
    assert result.requests_per_s == pytest.approx(3 / result.tags["duration_s"], rel=0.3)


def test_a_strict_chat_server_that_stops_early():
    with running(routes=("chat/completions",), refuses=("ignore_eos", "max_tokens"), stops_at=3) as mock:
        (result,) = measure_serve(mock.url, requests=2, **SMALL)
    assert result.tags["mean_new_tokens"] == 3
    assert any("3 tokens on average, not 6" in warning for warning in result.warnings)


@pytest.mark.parametrize(("stops_at", "tokens", "is_guess"), [(None, 6, False), (4, 2, True)])
def test_a_server_that_counts_nothing(stops_at, tokens, is_guess):
    with running(counts_tokens=False, tokens_a_chunk=3, stops_at=stops_at) as mock:
        (result,) = measure_serve(mock.url, requests=1, **SMALL)
    assert result.tags["mean_new_tokens"] == tokens
    assert any("each streamed chunk" in warning for warning in result.warnings) == is_guess


@pytest.mark.parametrize("server_key", [KEY, "another"])
def test_the_key_is_never_printed_or_stored(server_key, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    with running(key=server_key, fault=lambda number: "status" if number == 3 else None) as mock:
        status = run(["measure", "serve", "--url", f"{mock.url}/v1?token={KEY}", "--requests", "2", "--format", "json"])
    printed = "".join(capsys.readouterr())
    assert (status, "overloaded, Bearer [hidden]" in printed) == ((1, True) if server_key == KEY else (2, False))
    assert KEY not in printed
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.glob("load.db*"))


@pytest.mark.parametrize(
    ("url", "base", "routes"),
    [
        ("127.0.0.1:8000/", "http://127.0.0.1:8000/v1", 2),
        ("https://me:secret@127.0.0.1/team/v1/", "https://127.0.0.1/team/v1", 2),
        ("http://127.0.0.1/v1/chat/completions?key=secret", "http://127.0.0.1/v1", 1),
    ],
)
def test_urls_as_people_write_them(url, base, routes):
    address = parse_address(url, KEY)
    assert (address.base, len(address.routes)) == (base, routes)
    assert "secret" not in repr(address)
    assert KEY not in repr(address)


def test_bad_input_is_refused_before_any_request():
    with running(models=("a", "b")) as mock:
        for fields, cause in [
            ({"gpus": "1,2"}, "gpus describes the server"),
            ({"concurrency": 10**6}, "limit is 20,000"),
            ({"rate": 1e9}, "limit is 1,000,000"),
            ({"api_key": "two words"}, "API key holds a space"),
            ({}, "such as a or b"),
        ]:
            with pytest.raises(SteptimeError, match=cause):
                measure_serve(mock.url, **fields)
    assert not mock.seen


def test_a_server_that_is_down():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(SteptimeError, match="cannot reach"):
            measure_serve(f"127.0.0.1:{unheard.getsockname()[1]}")


def test_it_runs_inside_an_event_loop():
    async def cell():
        return measure_serve(mock.url, requests=1, **SMALL)

    with running() as mock:
        assert asyncio.run(cell())[0].status == "ok"
