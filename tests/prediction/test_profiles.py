from pathlib import Path

import pytest

from steptime import Generate, Op, SteptimeError, Train, predict
from steptime.prediction import profile_check, profile_file
from steptime.prediction.constants import DECLARED
from steptime.prediction.layers import BASE, shipped_layers
from steptime.prediction.profile import load_profile
from steptime.spec.device import load_device
from steptime.spec.network import reached_gbps

RELEASED = sorted((Path(__file__).parents[1] / "fixtures" / "profiles").glob("*.toml"))
TRAIN = Train(
    model="granite-13b-v2", device="a100-sxm-80gb", host="ibm-ado", method="lora", batch=4, checkpointing=True,
    attention="flash", optimizer="adamw",
)  # fmt: skip


@pytest.fixture
def written(tmp_path):
    def write(text):
        path = tmp_path / "profile.toml"
        path.write_text(text)
        return path

    return write


def width(case):
    low, high = predict(case).interval("tokens_per_s")
    return high / low


@pytest.mark.parametrize("layer", shipped_layers(), ids=lambda path: path.stem)
def test_a_shipped_layer_is_sound_and_laid_out_for_reading_in_parts(layer):
    def without_comments(text):
        return [line.partition("#")[0].strip() for line in text.splitlines()]

    rewritten = profile_file.fit_text(profile_file.read_fit(layer), explain=False)
    assert without_comments(layer.read_text(encoding="utf-8")) == without_comments(rewritten)


def test_the_shipped_profile_covers_the_measured_devices():
    devices = profile_file.read_fit(BASE).devices
    assert devices.keys() >= {"a100-sxm-40gb", "a100-sxm-80gb", "h100-sxm", "h200-sxm", "b200", "l40s", "rtx-3090"}


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_profiles_of_every_release_open_and_apply(path):
    case = Op(op="gemm", m=4096, n=4096, k=4096, device="l40s")
    assert predict(case, profile=path).time_us > 1.5 * predict(case).time_us


def test_a_retired_constant_is_ignored(written, monkeypatch):
    monkeypatch.setattr(profile_check, "RETIRED", frozenset({"old_us"}))
    profile = load_profile(written("version = 1\n[device.l40s]\nold_us = 3\ngemm_floor_us = 9"))
    assert profile.constants(load_device("l40s"), None)["gemm_floor_us"] == 9


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("version = [", "not valid TOML"),
        ("", "needs `version = 1`"),
        ("version = 2", "upgrade steptime"),
        ("version = 1\n[devices.l40s]", "Did you mean device"),
        ("version = 1\n[device.h100-smx]", "Did you mean h100-sxm"),
        ("version = 1\n[device.l40s]\ngemm_flor_us = 1", "Did you mean gemm_floor_us"),
        ("version = 1\n[device.l40s]\ngemm_efficiency = 90", "give a number from"),
        ("version = 1\n[device.l40s]\ngemm_floor_us = nan", "give a number from"),
        ("version = 1\n[device.l40s]\ngemm_floor_us = '3'", "give a number from"),
        ("version = 1\n[device.l40s]\ndispatch_us = 3", "describes a host"),
        ("version = 1\n[engine]\ngemm_floor_us = 3", "describes a device"),
        ("version = 1\nengine = 3", "must be a table"),
        ("version = 1\n[[blind]]\nrows = 3", "lacks workload"),
        ("version = 1\n[host.lab]\ndispatch_us = 3", "bare value"),
        ("version = 1\n[[evidence]]\nrows = 3", "lacks workload"),
    ],
)
def test_a_broken_profile_gets_one_clear_line(written, text, complaint):
    with pytest.raises(SteptimeError, match=complaint):
        load_profile(written(text))


def test_a_missing_profile_is_an_error(tmp_path):
    with pytest.raises(SteptimeError, match="cannot read the profile"):
        load_profile(tmp_path / "absent.toml")


def test_shipped_hosts_do_not_colour_the_default():
    profile, device = load_profile(), load_device("l40s")
    default = profile.constants(device, None)
    priors = {name: constant.default for name, constant in DECLARED.items() if constant.scope == "host"}
    priors["network_gbps"] = reached_gbps(device)
    assert {name: default[name] for name in priors} == priors
    assert profile.constants(device, "nvidia")["pcie_octet_speed"] < default["pcie_octet_speed"]


def test_a_quirk_is_zero_except_in_the_host_that_showed_it():
    profile, device = load_profile(), load_device("a100-sxm-80gb")
    assert [profile.constants(device, host)["cache_flush_us"] for host in (None, "lab")] == [0, 0]
    assert profile.constants(device, "ibm-ado")["cache_flush_us"] > 0


def test_one_slow_host_among_the_users_own_does_not_set_their_default(written):
    hosts = "version = 1\n[host.slow.l40s]\ndispatch_us = 500\n"
    device = load_device("l40s")
    assert load_profile(written(hosts)).constants(device, None)["dispatch_us"] == pytest.approx(500)
    both = load_profile(written(hosts + "[host.fine.l40s]\ndispatch_us = 30"))
    assert both.constants(device, None)["dispatch_us"] <= 30


def test_an_unmeasured_device_borrows_from_its_generation():
    profile = load_profile()
    hopper, sibling, other = (profile.constants(load_device(name), None) for name in ("h100-sxm", "h100-pcie", "l40s"))
    assert sibling["gemm_floor_us"] == pytest.approx(hopper["gemm_floor_us"], rel=0.08)
    assert sibling["gemm_floor_us"] != pytest.approx(other["gemm_floor_us"], rel=0.08)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"host": "elsewhere"}, "blind tests"),
        ({"device": "h100-sxm"}, "none had this device"),
        ({"model": "llama-3.1-8b"}, "model"),
        ({"model": "deepseek-v2-lite"}, "kind of layer"),
        ({"precision": "amp-bf16"}, "precision"),
        ({"gpus": 64}, "node count"),
    ],
)
def test_the_interval_widens_for_what_was_not_measured(change, named):
    assert width(TRAIN.replace(**change)) > 1.01 * width(TRAIN)
    assert named in predict(TRAIN.replace(**change)).basis.split("held-out runs")[-1]


def test_the_interval_widens_for_another_engine():
    case = Generate(model="llama-2-7b", device="h100-sxm", host="argonne")
    assert width(case.replace(engine="sglang")) > 1.2 * width(case)


def test_the_first_token_is_less_sure_than_the_total_that_was_measured():
    answer = predict(Generate(model="llama-2-7b", device="h100-sxm", host="argonne"))
    assert answer.metrics["ttft_ms_high"] / answer.ttft_ms > 1.1 * answer.metrics["total_ms_high"] / answer.total_ms


def test_the_basis_says_where_the_constants_came_from():
    cases = [TRAIN.replace(device=name) for name in ("a100-sxm-80gb", "h100-sxm", "h100-pcie", "mi300x")]
    phrases = ["held-out runs", "(only its kernels were measured)", "(scaled from h100-sxm)", "(datasheet only)"]
    assert all(phrase in predict(case).basis for case, phrase in zip(cases, phrases, strict=True))
    assert width(cases[3]) > width(cases[1])
