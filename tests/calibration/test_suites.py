"""Engine constants, layers and the scoreboard, on invented sources whose only unknown is the time between steps."""

from itertools import product

import pytest

from steptime import Generate, Op, Result, Train, calibrate, predict
from steptime.calibration.fit import fit_profile
from steptime.calibration.scoreboard import score_suite
from steptime.calibration.suite import PublicRun, PublicSource, PublicSuite, PublicTable, fit_suite, rows_to_fit
from steptime.prediction.constants import DECLARED
from steptime.prediction.fit_record import Fit
from steptime.prediction.layers import BASE
from steptime.prediction.predictor import predict_cases
from steptime.prediction.profile import Profile, load_profile
from steptime.prediction.profile_file import write_fit
from steptime.spec.device import load_device

PAUSE = "micro_step_us"
OTHERS = [name for name in DECLARED if name != PAUSE]
STEP = Train(model="gpt2", device="l40s", seq=128)


@pytest.fixture(autouse=True)
def engine_constant(monkeypatch):
    monkeypatch.setitem(DECLARED, PAUSE, DECLARED[PAUSE]._replace(scope="engine"))


def steps(host, pause_us):
    cases = [STEP.replace(host=host, batch=b, seq=s) for b, s in product((1, 2, 4), (64, 256))]
    answers = predict_cases(cases, Profile(Fit(engine={PAUSE: pause_us}), (BASE,)))
    return [Result(case, "imported", metrics={"step_ms": a.step_ms}) for case, a in zip(cases, answers, strict=True)]


def source(name, pause_us, *more, **options):
    runs = [PublicRun("train", row.case, row.metrics) for row in steps(name, pause_us)]
    return PublicSource(name, [PublicTable(lambda _: [*runs, *more])], **options)


def shipped(sources, path):
    suite = PublicSuite(sources, engine=[PAUSE], pinned=OTHERS)
    rows = {source.name: rows_to_fit(source, path, 100) for source in sources}
    write_fit(fit_suite(suite, rows, (BASE,)).profile.own, path)
    return Profile(layers=(BASE, path))


def pause(profile, host=None, device="l40s"):
    return profile.constants(load_device(device), host)[PAUSE]


def test_a_layer_shares_an_engines_value_and_keeps_an_odd_host_apart(tmp_path):
    profile = shipped([source("a", 20e3), source("b", 20e3), source("odd", 200e3)], tmp_path / "layer.toml")
    assert pause(profile) == pytest.approx(20e3, rel=0.4)
    assert pause(profile, "new", "b200") == pause(profile)
    assert pause(profile, "odd") == pytest.approx(200e3, rel=0.05)
    assert profile.devices["l40s"].constants == Profile(layers=(BASE,)).devices["l40s"].constants


def test_a_typical_source_sets_the_engines_value_in_full(tmp_path):
    profile = shipped([source("a", 20e3, typical=True), source("b", 40e3)], tmp_path / "layer.toml")
    assert pause(profile) == pytest.approx(20e3, rel=0.03)


def test_a_layer_leaves_the_hosts_of_the_base_as_they_were(tmp_path):
    rows = {"again": steps("nvidia", 50e3)}
    fit = fit_suite(PublicSuite([]), rows, (BASE,)).profile.own
    assert fit.devices["l40s"].hosts == {"nvidia": {}}


def test_a_suite_can_free_a_constant_of_one_device():
    cases = [Op(op="gemm", m=1, n=n, k=8192, device=name, host="lab") for n in (8192, 16384) for name in ("l4", "l40s")]
    slow = {"lab": [Result(case, "imported", metrics={"time_us": 1.2 * predict(case).time_us}) for case in cases]}
    suite = PublicSuite([PublicSource("lab", [], typical=True)], device=["l4.dram_efficiency"])
    devices = fit_suite(suite, slow, (BASE,)).profile.own.devices
    assert (list(devices["l4"].constants), devices["l40s"].constants) == (["dram_efficiency"], {})


def test_a_fresh_profile_carries_engine_values_to_other_hosts(tmp_path):
    calibrate(steps("a", 60e3) + steps("b", 60e3), output=tmp_path / "p.toml", fresh=True)
    assert pause(load_profile(tmp_path / "p.toml"), "c") == pytest.approx(60e3, rel=0.4)


def test_a_users_calibration_changes_an_engine_only_in_their_host():
    profile = fit_profile(steps("lab", 60e3), pinned=OTHERS).profile
    assert pause(profile, "lab") == pytest.approx(60e3, rel=0.05)
    assert pause(profile, "other") == pause(Profile())


def test_evidence_is_kept_for_each_engine_and_metric(tmp_path):
    cases = [Generate(model="gpt2", device="l40s", host="lab", batch=batch) for batch in (1, 2, 4, 8, 16, 32)]
    rows = []
    for case, noise in zip(cases, (0.6, 1.6) * 3, strict=True):
        rows.append(Result(case, "measured", metrics={"tokens_per_s": predict(case).tokens_per_s}))
        rows.append(Result(case.replace(prompt=900), "measured", metrics={"ttft_ms": predict(case).ttft_ms * noise}))
    rows.append(Result(cases[0].replace(engine="sglang"), "measured", metrics={"total_ms": 200}))
    calibrate(rows, output=tmp_path / "p.toml")
    evidence = {item.engine: item for item in load_profile(tmp_path / "p.toml").own.evidence}
    assert (evidence["vllm"].rows, evidence["sglang"].rows) == (12, 1)
    metrics = predict(cases[0], profile=tmp_path / "p.toml").metrics
    assert (
        metrics["tokens_per_s_high"] / metrics["tokens_per_s"]
        < 1.2
        < 1.5
        < metrics["ttft_ms_high"] / metrics["ttft_ms"]
    )


def test_the_scoreboard_predicts_each_source_from_the_others_and_counts_every_row(tmp_path):
    unknown = PublicRun("train", None, {"step_ms": 1.0})
    sources = [source("fast", 300e3, unknown, typical=True), source("slow", 900e3, typical=True)]
    suite = PublicSuite(sources, engine=[PAUSE], pinned=OTHERS)
    board = score_suite(suite, tmp_path, dict.fromkeys(("fast", "slow"), (BASE,)))
    fast, slow = board.lines
    assert (fast.answered, fast.rows) == (6, 7)
    # The pause is nearly the whole step, so each source is predicted at the other's time.
    assert fast.bias == pytest.approx(2, abs=0.2)
    assert slow.bias == pytest.approx(-2 / 3, abs=0.03)
    assert slow.mean_error == pytest.approx(2 / 3, abs=0.03)
    assert [errors.source for errors in board.blind] == ["fast", "slow"]


def test_a_sources_own_errors_do_not_widen_the_intervals_that_it_is_scored_by(tmp_path):
    sources = [source("a", 1000), source("b", 1000), source("slow", 900e3)]
    board = score_suite(PublicSuite(sources), tmp_path, dict.fromkeys(("a", "b", "slow"), (BASE,)))
    assert [line.coverage for line in board.lines] == [1, 1, 0]
    assert board.lines[2].width < 1 < board.lines[0].width
