"""A benchmark that broke must never pass for one that did not change."""

import json
import math

import pytest

from steptime import Custom, Generate, Result, compare
from steptime.measurement.command import Finished, command_results
from steptime.store import Store

HEALTHY = [("softmax", value) for value in (52.1, 51.8, 52.5)]


def runs(metric, values):
    return [Result(Custom(name="a"), "measured", metrics={metric: value}) for value in values]


def printed(record):
    return [result for _ in range(3) for result in command_results("cmd", Finished(1, "", json.dumps(record)))]


def verdicts(comparison):
    return {(change.name, change.verdict) for change in comparison.changes}


@pytest.mark.parametrize("cell", ["NaN", "inf", "-inf", "0", "-3", "", "n/a", "crashed", "#DIV/0!"])
@pytest.mark.parametrize("metric", ["time_us", "tokens_per_s"])
def test_a_case_that_lost_its_runs_fails(cli, table, metric, cell):
    base = table("base.csv", f"name,{metric}", [("gemm", 410), ("gemm", 402), *HEALTHY])
    new = table("new.csv", f"name,{metric}", [("gemm", cell), ("gemm", cell), *HEALTHY])
    done = cli("compare --format json", base, new)
    assert (done.status, {row["name"]: row["verdict"] for row in done.json}) == (
        1,
        {"gemm": "failed", "softmax": "same"},
    )


def test_a_file_of_nothing_but_nan_fails_and_says_why(cli, table):
    base, new = (table(f"{cell}.csv", "name,time_us", [("gemm", cell)] * 3) for cell in ("410", "nan"))
    for format in ("table", "markdown"):
        done = cli(f"compare --format {format}", base, new)
        assert (done.status, "time_us is nan in 3 of 3 runs" in done.out) == (1, True)
    assert not compare(new, base).regressed


@pytest.mark.parametrize("cell", ["NaN", "", "inf"])
@pytest.mark.parametrize("metric", ["tpot_ms", "load_ms", "memory_gb"])
def test_one_broken_metric_beside_a_sound_one_fails(table, metric, cell):
    header = f"name,version,ttft_ms,{metric}"
    both = table("runs.csv", header, [("a", "v1", 40, "7.50"), ("a", "v2", 40, cell)] * 3)
    changes = compare(both, by="version").changes
    assert {change.metric: change.verdict for change in changes} == {"ttft_ms": "same", metric: "failed"}


def test_a_removed_case_or_column_is_only_missing(table):
    base = table("base.csv", "name,time_us,total_ms", [("gemm", 410, 1), *((*row, 1) for row in HEALTHY)])
    comparison = compare(base, table("new.csv", "name,time_us", HEALTHY))
    assert verdicts(comparison) == {("gemm", "missing"), ("softmax", "missing"), ("softmax", "same")}


@pytest.mark.parametrize(
    ("metric", "base", "new", "verdict"),
    [
        ("tokens_per_s", [812] * 4, [0] * 4, "failed"),
        ("tokens_per_s", [812] * 4, [812, 812, 812, 0], "failed"),
        ("tokens_per_s", [812, 812, 812, 0], [812, 812, 812, 0], "same"),
        ("tokens_per_s", [812, 812, 812, 0], [0] * 4, "failed"),
        ("tokens_per_s", [0] * 4, [0] * 4, None),
        ("tokens_per_s", [812], [0.5], "slower"),
        ("tokens_per_s", [812], [400], "inconclusive"),
        ("time_us", [5], [math.inf], "failed"),
        ("swapped_bytes", [0, 0], [4096, 4096], "slower"),
        ("swapped_bytes", [4096, 4096], [0, 0], "inconclusive"),
    ],
)
def test_verdicts_at_the_extremes(metric, base, new, verdict):
    comparison = compare(runs(metric, base), runs(metric, new))
    assert comparison.regressed == (verdict in ("failed", "slower"))
    assert verdict is None or verdicts(comparison) == {("a", verdict)}


def test_a_rate_that_restates_a_time_may_still_collapse():
    case = Generate(model="gpt2", device="l4")
    base, new = ([Result(case, "imported", metrics={"tpot_ms": 5, "tokens_per_s": rate})] for rate in (200, 0))
    assert compare(base, new).regressed


@pytest.mark.parametrize("value", [math.nan, math.inf, None, 0])
@pytest.mark.parametrize("metric", ["tokens_per_s", "images_per_s"])
@pytest.mark.parametrize("name", ["decode", ""])
def test_what_a_command_printed_fails_even_after_export_and_import(cli, tmp_path, name, metric, value):
    broken = printed({"name": name, metric: value})
    Store().add(broken)
    cli("export --output", tmp_path / "all.csv")
    cli("import", tmp_path / "all.csv", "--store", tmp_path / "copy.db")
    restored = list(Store(tmp_path / "copy.db").results())
    assert [(r.case.name, r.metrics, r.tags) for r in restored] == [(r.case.name, r.metrics, r.tags) for r in broken]
    assert (name or "cmd", "failed") in verdicts(compare(printed({"name": name, metric: 812}), restored))


def test_a_users_metric_hides_no_column(cli, tmp_path):
    numbers = {"status": 200, "metric_status": 1, "kind": 2, "gpus": 3, "source": 4, "commit": 5, "details": 6}
    result = printed(numbers)[0]
    row = result.row()
    assert (row["status"], row["kind"], row["source"], "gpus" in row) == ("ok", "custom", "measured", False)
    assert (row["metric_metric_status"], row["metric_status"], row["metric_gpus"]) == (200, 1, 3)
    Store().add([result])
    cli("export --status ok --output", tmp_path / "all.json")
    cli("import", tmp_path / "all.json", "--store", tmp_path / "copy.db")
    assert next(Store(tmp_path / "copy.db").results()).metrics == numbers | {"total_ms": 1000}
