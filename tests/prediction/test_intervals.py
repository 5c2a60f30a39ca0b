"""Intervals for a host that was never measured, from blind errors written by hand."""

from dataclasses import replace
from math import hypot, log

import pytest

from steptime import Generate, Train, predict
from steptime.prediction.evidence import BlindErrors
from steptime.prediction.fit_record import Fit
from steptime.prediction.precedent import blind_width
from steptime.prediction.predictor import predict_cases
from steptime.prediction.profile import Profile
from steptime.prediction.profile_file import write_fit

CASE = Generate(model="llama-3.1-8b", device="h100-sxm")


def errors(engine="vllm", rows=100, **widths):
    seen = {"device": ("h100-sxm",), "type": ("gpu",), "precision": ("bf16",)}
    deciles = {metric: (width,) * 10 for metric, width in widths.items()}
    return BlindErrors("generate", engine, "a lab", rows, 0.12, deciles, {"gpus": (1, 2)}, seen)


@pytest.fixture
def answer(tmp_path):
    """Reads the errors from a layer, as the shipped ones are read."""
    write_fit(Fit(blind=(errors(tpot_ms=0.1, ttft_ms=1.0), errors("sglang", tpot_ms=2.0))), tmp_path / "layer.toml")
    return lambda case: predict_cases([case], Profile(layers=(tmp_path / "layer.toml",)))[0]


def width(result, metric):
    return log(result.metrics[metric] / result.interval(metric)[0])


def test_the_blind_width_is_the_90th_percentile_pooled_with_half_a_source_at_the_prior():
    spread = errors(tpot_ms=0).deciles | {"tpot_ms": tuple(tenth / 10 for tenth in range(1, 11))}
    record = BlindErrors("generate", "vllm", "a lab", 100, 0.5, spread, {}, {})
    assert blind_width([record], "tpot_ms") == pytest.approx(hypot(0.9, 0.25 * 0.5**0.5) / 1.5**0.5)


def test_a_source_counts_no_more_for_having_many_rows():
    small, large = errors(rows=20, tpot_ms=0.5), errors(rows=5000, tpot_ms=0.1)
    assert blind_width([small, large], "tpot_ms") == pytest.approx(((2 * 0.5**2 + 0.5 * 0.25**2) / 2.5) ** 0.5)


def test_a_blank_or_unknown_host_takes_its_engines_blind_errors_for_each_metric(answer):
    for case in (CASE, CASE.replace(host="never-seen")):
        assert width(answer(case), "tpot_ms") < 0.4 < 0.8 < width(answer(case), "ttft_ms")
    assert width(answer(CASE.replace(engine="sglang")), "tpot_ms") > 1.6


def test_the_basis_is_one_sentence_that_names_what_no_run_had(answer):
    start = "Typically 12% off in blind tests on 100 public vllm generation runs"
    assert answer(CASE).basis == f"{start}."
    wider = answer(CASE.replace(gpus=8, precision="fp8"))
    assert wider.basis == f"{start}; the interval is wider because none had this precision or GPU count."
    assert width(wider, "tpot_ms") > width(answer(CASE), "tpot_ms")


def test_a_default_generation_does_not_cite_one_old_hosts_error():
    assert "held-out" not in predict(CASE).basis
    assert "held-out" in predict(CASE.replace(host="argonne")).basis


def test_a_trainer_with_no_runs_borrows_the_errors_of_its_own_kind(tmp_path):
    def training(engine, step_ms):
        return replace(errors(engine, step_ms=step_ms), workload="train")

    write_fit(Fit(blind=(training("transformers", 0.1), training("megatron", 2.0))), tmp_path / "layer.toml")
    cases = [Train(model="llama-3.2-1b", device="h100-sxm", engine=engine) for engine in ("trl", "torchtitan")]
    tuning, pretraining = predict_cases(cases, Profile(layers=(tmp_path / "layer.toml",)))
    assert width(tuning, "step_ms") < 0.8 < 1.6 < width(pretraining, "step_ms")
