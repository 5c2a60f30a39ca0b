import statistics

import pytest
import tomli_w

import steptime
from steptime.api.measure_local import measure_local
from steptime.measurement.processes.messages import Request
from steptime.prediction.job import prepare
from steptime.spec.device import load_device, local_device_path
from steptime.store import Store
from steptime.sweep import suite

QUICK = "--max-time 0.05"


@pytest.fixture
def calibrated(machine):
    local_device_path().parent.mkdir(exist_ok=True)
    rates = {"fp32_tflops": 1, "memory_gbps": 30, "memory_mib": 4096, "sms": 1, "l2_mb": 32}
    local_device_path().write_text(
        tomli_w.dumps({"name": machine.hardware.name, "type": "cpu", "generation": "cpu"} | rates)
    )


def calling(function):
    return lambda request: request._replace(function=f"in_child:{function}")


def test_a_sweep_is_stored_and_answered_in_order(cli, machine, llama):
    done = cli(f"measure train {QUICK} --seq 16 --phase forward,step --runs 2 --format json", llama)
    assert done.status == 0
    assert [row["phase"] for row in done.json] == ["forward", "forward", "step", "step"]
    assert len({row["process"] for row in done.json}) == 4
    assert "left)" in done.err
    assert "steptime calibrate" in done.err
    row, stored = done.json[0], list(Store().results())
    assert (row["device"], row["precision"], row["params"]) == (machine.hardware.name, "fp32", 127_296)
    assert {"host", "run", "timestamp", "torch_version", "step_ms_std", "tokens_per_s_max"} <= row.keys()
    assert not {"mfu", "predicted_step_ms"} & row.keys()
    assert [result.case.phase for result in stored] == ["forward", "step", "forward", "step"]
    assert statistics.median(stored[0].samples["step_ms"]) == row["step_ms"]


def test_mfu_counts_the_flops_that_prediction_does(calibrated, llama):
    case = steptime.Train(model=llama, seq=64, batch=2, accumulation=2, tokens=10**9, price=2)
    (result,) = steptime.measure(case, max_time_s=0.05)
    assert result.mfu == pytest.approx(prepare(result.case).graph.model_flops / (result.step_ms / 1e3) / 1e12)
    assert result.tokens_per_s == pytest.approx(256 / result.step_ms * 1e3, rel=0.2)
    assert result.cost == pytest.approx(2 * 1e9 / result.tokens_per_s / 3600)
    assert result.tags["predicted_peak_memory_bytes"] == pytest.approx(result.peak_memory_bytes, rel=0.15)
    assert "predicted_step_ms" not in next(Store().results()).tags


@pytest.mark.parametrize(
    ("words", "columns"),
    [
        ("train --seq 16", "measured predicted error MFU memory"),
        ("train --seq 16 --method full,lora --batch 1,2", "method batch step predicted error tokens/s memory"),
        ("generate --prompt 8 --new-tokens 3 --batch 1,2", "TTFT TPOT predicted"),
    ],
)
def test_tables_set_measured_beside_predicted(cli, calibrated, llama, words, columns):
    done = cli(f"measure {words} {QUICK}", llama)
    assert done.out.startswith("Measured")
    assert set(columns.split()) <= set(done.out.split())
    assert max(map(len, done.out.splitlines())) <= 80


def test_peak_memory_does_not_depend_on_what_ran_before(machine, llama):
    small, large = (steptime.Train(model=llama, seq=64, batch=batch) for batch in (1, 8))
    first, between, last = (
        result.peak_memory_bytes for result in steptime.measure([small, large, small], max_time_s=0.05)
    )
    assert 16 * 127_296 < first == last < between


def test_one_failure_does_not_lose_the_rest(cli, machine, llama):
    faults = {2: Request("os:_exit", (1,)), 3: Request("in_child:allocate_too_much")}
    machine.divert = lambda request: faults.get(request.arguments[0].batch, request)
    done = cli(f"measure train {QUICK} --seq 8 --precision fp32,fp8 --batch 1,2,3,4 --format json", llama)
    assert [row["status"] for row in done.json] == ["ok", "error", "oom", "ok", *["error"] * 4]
    assert (done.status, done.json[2]["fits"]) == (2, False)
    assert len(list(Store().results())) == 4


def test_a_loss_that_is_not_finite_fails_and_has_no_time(cli, machine, llama):
    machine.divert = calling("measure_with_nan")
    done = cli(f"measure train {QUICK} --seq 8 --format json", llama)
    assert (done.status, done.json[0]["status"], done.json[0].get("step_ms")) == (1, "failed", None)


def test_compile_really_compiles(machine, llama):
    case = steptime.Train(model=llama, seq=8, phase="forward", compile=True)
    (result,) = steptime.measure(case, max_time_s=0.05)
    assert result.tags["compiled_graphs"] == 1
    assert result.metrics["compile_ms"] > result.metrics["step_ms_max"]
    machine.divert = calling("measure_with_compiler_off")
    assert "compiled nothing" in steptime.measure(case, max_time_s=0.05)[0].message


def test_generation_and_shards_compile_too(machine, llama):
    machine.divert = calling("measure_without_inductor")
    cases = [
        steptime.Generate(model=llama, prompt=4, new_tokens=3, compile=True),
        steptime.Train(model=llama, seq=8, gpus=2, compile=True),
    ]
    assert all(result.tags["compiled_graphs"] for result in steptime.measure(cases, max_time_s=0.05))


def test_operators_and_the_native_engine_share_the_sweep(cli, machine, llama):
    done = cli(f"measure op add,softmax --rows 4 --cols 64 {QUICK}")
    assert (done.status, done.out.count("1/1")) == (0, 2)
    (row,) = cli(f"measure op all_reduce --bytes 64 --gpus 2 {QUICK} --format json").json
    assert row["time_us"] > 0
    (row,) = cli(f"measure generate --engine native --prompt 4 --new-tokens 3 {QUICK} --format json", llama).json
    assert row["tpot_ms"] > 0


def test_what_clearly_cannot_fit_is_predicted_unless_forced(cli, machine):
    machine.divert = lambda request: Request("in_child:allocate_too_much")
    words = "measure generate deepseek-v3 --quantization none"
    skipped = cli(f"{words} --format json")
    assert (skipped.status, skipped.json[0]["source"], skipped.json[0]["status"]) == (0, "predicted", "oom")
    assert "--force" in cli(words).out
    assert not machine.requests
    forced = cli(f"{words} --force --resume --format json")
    assert (forced.status, forced.json[0]["source"], forced.json[0]["status"]) == (0, "measured", "oom")


def test_a_dry_run_lists_cases_and_touches_nothing(cli, machine, calibrated):
    done = cli("measure cases steps --model cs336-small --dry-run --format json")
    assert [(row["source"], row["expected_s"] > 0) for row in done.json] == [("predicted", True)] * 6
    assert "Would measure 6 of 6" in done.err
    assert not machine.requests
    assert not Store().path.exists()


def test_resume_does_only_the_rest_and_keeps_the_run(machine, llama):
    def sweep(batches, **options):
        machine.requests.clear()
        cases = [steptime.Train(model=llama, seq=8, batch=batch) for batch in batches]
        return steptime.measure(cases, max_time_s=0.02, **options)

    (earlier,) = sweep([1])
    results = sweep([1, 2], runs=2, resume=True)
    assert [request.arguments[0].batch for request in machine.requests] == [2, 1, 2]
    assert (results[0].samples, {result.run for result in results}) == (earlier.samples, {earlier.run})
    machine.hardware = machine.hardware._replace(versions={"torch": "another"})
    assert sweep([1], resume=True)[0].run != earlier.run


def test_a_table_from_another_machine_is_measured_here_and_reads_back(cli, calibrated, machine, llama, tmp_path):
    table = tmp_path / "theirs.csv"
    table.write_text(f"kind,model,device,host,precision,seq,step_ms\ntrain,{llama},l40s,lab,fp32,8,123456\n")
    done = cli(f"measure cases {QUICK} --format csv", table)
    assert "written for l40s" in done.err
    assert (done.csv[0]["device"], done.csv[0]["host"]) == (machine.hardware.name, machine.hardware.host)
    for text in (done.out, cli("export --format csv").out):
        table.write_text(text)
        (row,) = cli("predict cases --format json", table).json
        assert row["step_ms"] == pytest.approx(float(done.csv[0]["predicted_step_ms"]))


def test_flags_override_a_training_config(cli, machine, llama, tmp_path):
    config = tmp_path / "axolotl.yaml"
    config.write_text(f"base_model: {llama}\nadapter: lora\nlora_r: 2\nsequence_len: 64\nmicro_batch_size: 3\n")
    (row,) = cli(f"measure train --seq 8 {QUICK} --format json --from-config", config).json
    assert (row["status"], row["method"], row["lora_rank"], row["batch"], row["seq"]) == ("ok", "lora", 2, 3, 8)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train", "give a MODEL"),
        ("train lama-3.2-1b", "llama-3.2-1b"),
        ("train gpt2 --device h100-pcie", "the device at hand"),
        ("train gpt2 --runs 0", "runs cannot be 0"),
        ("train gpt2 --max-time nan", "max-time"),
        ("train gpt2 --gpus 2 --nodes 2", "torchrun"),
        ("train gpt2 --cluster local", "HOST:PORT"),
        ("generate gpt2 --seq 8", "field of `steptime measure train`"),
        ("op gemm --m 4", "n"),
        ("cases step", "steps"),
        ("cases steps --prompt 4", "prompt"),
        ("cases survey", "none of the cases"),
    ],
)
def test_bad_input_gets_one_line(cli, machine, words, said):
    done = cli(f"measure {words}")
    assert (done.status, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert said in done.err


def test_a_store_that_cannot_be_written_is_found_before_measuring(cli, machine, llama, tmp_path):
    assert cli("measure train", llama, "--store", tmp_path).status == 2
    assert not machine.requests


def test_without_the_extra_the_install_line_is_printed(cli, monkeypatch):
    monkeypatch.setattr("steptime.spec.errors.find_spec", lambda module: None)
    done = cli("measure train gpt2")
    assert (done.status, "pip install 'steptime[measure]'" in done.err) == (2, True)


def test_calibrating_makes_the_machine_a_device_and_keeps_to_its_budget(cli, machine, llama, tmp_path, monkeypatch):
    cases = [{"kind": "train", "model": llama, "seq": 8, "accumulation": [10**9, 1]}]
    (tmp_path / "calibration.toml").write_text(tomli_w.dumps({"case": cases}))
    monkeypatch.setattr(suite, "SUITES", tmp_path)
    (result,) = measure_local(300, None)
    assert (result.case.accumulation, 0 < result.mfu < 1) == (1, True)
    assert load_device("local").name == result.case.device
    assert cli("predict train gpt2 --seq 64 --device local").status == 0
