"""Stored runs and configs whose faults are given, so that each loss and gain can be worked out by hand."""

import pytest

import steptime
from steptime import Custom, Result, Train
from steptime.store import Store

CASE = Train(model="llama-3.1-8b", device="h100-sxm", method="lora", batch=4, seq=2048)
AXOLOTL = """
base_model: meta-llama/Llama-3.2-1B
sequence_len: 256
micro_batch_size: 1
gradient_accumulation_steps: 16
gradient_checkpointing: true
adapter: lora
lora_target_linear: true
"""


def recorded(case=CASE, slowdown=1.0, run="run", **tags):
    step_ms = slowdown * steptime.predict(case).step_ms
    tags = {"tool": "Trainer", "data_wait_ms": 0.1, "padding_share": 0} | tags
    return Result(case, "measured", metrics={"step_ms": step_ms}, run=run, tags=tags)


def names(diagnosis):
    return [cause.name for cause in diagnosis.causes]


def test_a_run_as_predicted_has_no_cause(cli):
    Store().add([recorded(data_wait_ms=9000, run="earlier"), recorded()])
    assert "No cause of slowness" in cli("diagnose").out
    assert [row["cause"] for row in cli("diagnose --format json").json] == [None]
    assert cli("diagnose earlier --format csv").csv[0]["cause"] == "data"


def test_causes_are_ranked_by_the_time_that_they_lose():
    step_ms = steptime.predict(CASE).step_ms
    run = recorded(data_wait_ms=2 * step_ms, saving_ms=step_ms, saving_every=1, padding_share=0.75, tool="TRL")
    found = steptime.diagnose(run)
    assert names(found) == ["data", "saving", "padding"]
    assert [cause.lost_ms / step_ms for cause in found.causes] == pytest.approx([2, 1, 0.75])
    data, saving, padding = found.changes
    assert (data.setting, padding.setting) == ("dataloader_num_workers: 2", "packing: true")
    assert "save_steps: 40" in saving.setting
    assert [data.speedup, saving.speedup, padding.speedup] == pytest.approx([4 / 2, 4 / (3 + 1 / 40), 4 / 3.25])


def test_a_slow_step_is_unexplained_until_the_gpu_reports_throttling():
    found = steptime.diagnose(recorded(slowdown=3))
    assert (names(found), found.unexplained_ms) == ([], pytest.approx(2 * found.predicted.step_ms))
    assert "torch.profiler" in found.notes[-1]
    throttled = steptime.diagnose(recorded(slowdown=3, throttled="power-cap+thermal"))
    assert (names(throttled), throttled.unexplained_ms) == (["throttling"], 0)
    assert names(steptime.diagnose(recorded(throttled="power-cap"))) == []


def test_sharding_over_pcie_is_communication():
    found = steptime.diagnose(recorded(CASE.replace(device="l40s", gpus=8, batch=1, seq=1024, sharding="zero3")))
    assert names(found)[0] == "communication"
    assert "remove fsdp and deepspeed" in [change.setting for change in found.changes]


def test_only_changes_that_fit_are_advised():
    case = CASE.replace(checkpointing=True, batch=1, seq=4096)
    assert [change.setting for change in steptime.diagnose(recorded(case)).changes] == ["gradient_checkpointing: false"]
    assert steptime.diagnose(recorded(case.replace(device="rtx-5090"))).changes == ()


def test_a_config_gets_its_own_tools_keys(cli, tmp_path):
    path = tmp_path / "axolotl.yaml"
    path.write_text(AXOLOTL)
    (case,) = steptime.read_config(path).cases(device="h100-sxm")
    rows = cli(
        "diagnose", path, "--device", "h100-sxm", "--step-ms", steptime.predict(case).step_ms, "--format", "json"
    )
    # The change that leaves a step its 16 samples is the one with no caveat.
    first = next(row for row in rows.json if not row["caveat"])
    assert first["cause"] == "small batch (host-bound)"
    assert first["change"] == "micro_batch_size: 16, gradient_accumulation_steps: 1"
    faster = steptime.predict(case.replace(batch=16, accumulation=1))
    assert first["speedup"] == pytest.approx(first["measured_ms"] / faster.step_ms)
    assert "SteptimeCallback" in first["notes"]


def test_a_run_that_cannot_be_predicted_keeps_its_measured_causes():
    run = Result(Custom(name="frozen"), "measured", metrics={"step_ms": 36}, tags={"data_wait_ms": 500})
    found = steptime.diagnose(run)
    assert (names(found), found.predicted) == (["data"], None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no measured training step"),
        ("nothing.json", "neither a file nor a stored run"),
        ("axolotl.yaml --device l40s", "--step-ms"),
        ("axolotl.yaml --step-ms 100", "no device"),
        ("axolotl.yaml --device l40s --step-ms 0", "above 0"),
        ("axolotl.yaml --device l40s,l4 --step-ms 9", "one value"),
        ("--step-ms 100", "needs the training config"),
    ],
)
def test_bad_input_names_its_cause(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "axolotl.yaml").write_text(AXOLOTL)
    outcome = cli(f"diagnose {words}")
    assert outcome.status == 2
    assert message in outcome.err
