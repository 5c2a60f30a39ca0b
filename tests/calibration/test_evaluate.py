from dataclasses import replace
from itertools import product

import pytest

from steptime import Op, Train, evaluate

GEMMS = [
    Op(op="gemm", m=m, n=n, k=k, device="l40s")
    for m, n, k in product((1, 64, 1024, 8192), (512, 4096, 16384), (1024, 8192))
]


def test_a_held_out_group_never_reaches_its_own_fit(measured):
    rows = [
        replace(row, metrics={"time_us": row.time_us * (2 if row.case.k == 1024 else 1)}) for row in measured(GEMMS)
    ]
    groups = evaluate(rows, hold_out="k").groups
    assert groups[1024].mean_error > 0.35
    assert groups[8192].mean_error > 0.35


def test_rows_marked_held_out_are_scored_and_not_fitted(measured):
    marked = [replace(row, tags={"held_out": True}) for row in measured(GEMMS, slower=2)]
    evaluation = evaluate(measured(GEMMS) + marked)
    assert evaluation.overall.rows == len(marked)
    assert evaluation.overall.mean_error == pytest.approx(0.5, abs=0.05)
    assert evaluation.overall.coverage == 0


def test_a_profile_is_scored_beside_a_roofline(cli, measured, table):
    rows = measured([*GEMMS, Train(model="gpt2", device="h100-sxm", seq=512)])
    rows[5].metrics["time_us"] *= 4
    *groups, overall = cli("evaluate --by kind --format json", table(rows)).json
    assert [(group["group"], group["rows"]) for group in groups] == [("op", 24), ("train", 1)]
    assert overall["median_error"] < 0.03 < overall["mean_error"] < 0.2 < overall["roofline_error"]
    assert overall["coverage"] == 24 / 25
    assert cli("evaluate --rows --format json", table(rows)).json[0]["error"] == pytest.approx(-0.75, abs=0.02)
    shown = cli("evaluate", table(rows)).out
    assert "may have been fitted" in shown
    assert "m 1, n 16,384, k 8,192" in shown
    assert shown.startswith("Mean error")


@pytest.mark.parametrize(("field", "complaint"), [("devise", "Did you mean device"), ("device", "the same device")])
def test_a_field_that_cannot_be_held_out_is_refused(cli, measured, table, field, complaint):
    outcome = cli(f"evaluate --hold-out {field}", table(measured(GEMMS)))
    assert outcome.status == 2
    assert complaint in outcome.err


@pytest.mark.parametrize(("name", "most"), [("finetune", 0.05), ("gemm-ncu", 0.04), ("steps", 0.05)])
def test_the_shipped_profiles_match_the_public_tables(shared, name, most):
    overall = evaluate(shared / "cases" / f"{name}.csv").overall
    assert overall.mean_error < most
    assert overall.coverage >= 0.8


def test_public_collectives_are_predicted_at_unseen_sizes(shared):
    overall = evaluate(shared / "cases" / "collectives.csv", hold_out="bytes").overall
    assert overall.mean_error < 0.075
    assert 0.85 <= overall.coverage <= 0.95
