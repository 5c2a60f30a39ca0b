from dataclasses import replace
from itertools import product

import pytest

from steptime import Custom, Generate, Op, Result, Train, calibrate, predict, predict_cases
from steptime.calibration.fit import fit_profile
from steptime.calibration.kinds import FITTED_KINDS
from steptime.store import Store

GEMMS = [
    Op(op="gemm", m=m, n=n, k=k, device="l40s", host="lab")
    for m, n, k in product((1, 64, 1024, 8192), (512, 4096, 16384), (1024, 8192))
]
STEPS = [
    Train(model=model, device="h100-sxm", host="lab", batch=batch, seq=seq)
    for model, batch, seq in product(("gpt2", "llama-3.2-1b"), (1, 4, 16), (128, 1024))
]
SERVING = [Generate(model="llama-3.2-1b", device="l40s", host="lab", batch=batch) for batch in (1, 16, 64)]


def errors(rows, profile):
    answers = predict_cases([row.case for row in rows], profile=profile)
    return [
        abs(answer.metrics[metric] / value - 1)
        for row, answer in zip(rows, answers, strict=True)
        for metric, value in row.metrics.items()
    ]


@pytest.mark.parametrize("fresh", [True, False])
def test_a_mix_of_rows_finds_a_machine_three_times_slower(measured, tmp_path, fresh):
    rows = measured(GEMMS + STEPS + SERVING, slower=3)
    calibration = calibrate(rows[::2], output=tmp_path / "p.toml", fresh=fresh)
    missed = errors(rows[1::2], tmp_path / "p.toml")
    assert sum(missed) / len(missed) < 0.1
    assert all(series.error_before > 0.5 > series.error_after for series in calibration.errors)


def test_five_rows_are_enough_and_the_interval_holds_the_others(measured, tmp_path):
    rows = measured(STEPS, slower=2.5)
    calibrate([rows[place] for place in (0, 3, 5, 6, 11)], output=tmp_path / "p.toml", fresh=True)
    bounds = [predict(row.case, profile=tmp_path / "p.toml").interval("step_ms") for row in rows]
    assert all(low < row.step_ms < high < 2.5 * low for row, (low, high) in zip(rows, bounds, strict=True))


def test_a_slow_host_is_found_in_the_part_that_is_slow_and_stays_apart(measured, tmp_path):
    truth, fitted = tmp_path / "truth.toml", tmp_path / "p.toml"
    truth.write_text("version = 1\n[host.lab.h100-sxm]\ndispatch_us = 70\nbackward_dispatch_us = 55")
    rows = measured(STEPS, profile=truth)
    calibrate(rows, output=fitted)
    assert max(errors(rows, fitted)) < 0.08
    small = STEPS[0]
    assert predict(small.replace(host=None), profile=fitted).step_ms == predict(small, profile=fitted).step_ms
    elsewhere = small.replace(host="other")
    assert predict(elsewhere, profile=fitted).step_ms == pytest.approx(predict(elsewhere).step_ms, rel=0.05)


def test_bad_rows_are_listed_and_do_not_drag_the_fit(measured, tmp_path):
    rows = measured(GEMMS, slower=1.3)
    bad = [
        replace(row, metrics={"time_us": row.time_us * factor}) for row, factor in ((rows[3], 1000), (rows[20], 0.2))
    ]
    good = [row for place, row in enumerate(rows) if place not in (3, 20)]
    calibration = calibrate(good + bad, output=tmp_path / "p.toml")
    assert [row.result for row in calibration.bad_rows] == bad
    assert max(errors(rows, tmp_path / "p.toml")) < 0.1


def test_rows_beyond_those_fitted_are_still_checked(measured, monkeypatch):
    monkeypatch.setitem(FITTED_KINDS, "op", FITTED_KINDS["op"]._replace(most_rows=len(GEMMS)))
    rows = measured(GEMMS * 3)
    rows[-1].metrics["time_us"] *= 10
    calibration = fit_profile(rows)
    assert calibration.errors[0].rows == len(rows)
    assert [row.result for row in calibration.bad_rows] == [rows[-1]]


def test_constants_that_the_rows_cannot_identify_stay_out_of_the_profile(measured):
    calibration = fit_profile(measured(GEMMS[-5:]), fresh=True)
    written = calibration.profile.own.devices["l40s"].constants
    assert calibration.unidentified["l40s"]
    assert not written.keys() & {*calibration.unidentified["l40s"], "attention_efficiency"}


def test_the_same_rows_in_any_order_give_the_same_file(measured, tmp_path):
    rows = measured(GEMMS + SERVING, slower=1.2)
    calibrate(rows, output=tmp_path / "a.toml")
    calibrate(rows[::-1], output=tmp_path / "b.toml")
    assert (tmp_path / "a.toml").read_bytes() == (tmp_path / "b.toml").read_bytes()


def test_rows_that_are_no_evidence_are_counted_by_reason(measured):
    rows = measured(GEMMS)
    others = [
        replace(rows[0], source="predicted"),
        replace(rows[0], status="oom"),
        replace(rows[0], tags={"held_out": True}),
        replace(rows[0], metrics={"time_us": 0.0}),
        replace(rows[0], case=rows[0].case.replace(device=None)),
        replace(rows[0], case=rows[0].case.replace(op="sort")),
        Result(Custom(name="job"), "imported", metrics={"time_us": 1.0}),
    ]
    calibration = fit_profile(rows + others)
    assert list(calibration.skipped.values()) == [1] * len(others)
    assert calibration.profile.own == fit_profile(rows).profile.own


def test_a_fresh_profile_uses_nothing_shipped(measured, tmp_path):
    calibrate(measured(GEMMS), output=tmp_path / "p.toml", fresh=True)
    assert "(datasheet only)" in predict(GEMMS[0].replace(device="b200"), profile=tmp_path / "p.toml").basis


def test_calibrations_with_no_output_add_up_and_serve_by_default(cli, measured, table, tmp_path):
    gemms, steps = measured(GEMMS, slower=2), measured(STEPS, slower=2)
    untouched = Op(op="gemm", m=512, n=512, k=512, device="b200")
    before = predict(untouched).time_us
    Store(tmp_path / "store.db").add(steps)
    assert cli("calibrate --from", table(gemms)).status == 0
    assert cli("calibrate --from", tmp_path / "store.db").status == 0
    assert max(errors(gemms + steps, None)) < 0.1
    assert predict(untouched).time_us == pytest.approx(before, rel=0.01)


def test_the_command_takes_several_tables_and_prints_errors(cli, measured, table, tmp_path):
    tables = table(measured(GEMMS, slower=2), "a.csv"), table(measured(SERVING), "b.csv")
    outcome = cli("calibrate --format json --from", *tables, "--output", tmp_path / "p.toml")
    assert [(row["workload"], row["rows"]) for row in outcome.json] == [("gemm", 24), ("generate", 3)]
    assert outcome.json[0]["error_after"] < 0.05 < outcome.json[0]["error_before"]


def test_bad_input_loses_nothing(cli, measured, table, tmp_path):
    rows = table(measured(GEMMS))
    text = rows.read_text()
    predicted = table(predict_cases(GEMMS), "predicted.csv")
    for arguments, complaint in [
        (("--from", rows, "--output", rows), "is not a profile"),
        (("--from", rows, "--output", tmp_path), "is not a file"),
        (("--from", rows, "--budget", 5), "remove one"),
        (("--from", predicted), "predicted, not measured"),
        ((rows,), "with --from"),
    ]:
        outcome = cli("calibrate", *arguments)
        assert outcome.status == 2
        assert complaint in outcome.err
    assert rows.read_text() == text
