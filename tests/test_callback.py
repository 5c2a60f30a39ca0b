import json
import logging
import socket
import subprocess
import sys
import textwrap
import time
from itertools import count
from types import SimpleNamespace

import pytest

import steptime
from steptime.spec.models.load import load_architecture
from steptime.store import Store

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SEQ = 16
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def tiny_llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))


def samples(number, real=SEQ):
    ids, mask = torch.randint(64, (SEQ,)), (torch.arange(SEQ) < real).long()
    return [{"input_ids": ids, "attention_mask": mask, "labels": ids}] * number


@pytest.fixture
def train(tmp_path):
    def run(callback, model=None, data=None, *, resume=None, others=(), optimizer=None, **arguments):
        defaults = {"per_device_train_batch_size": 2, "max_steps": 6, "save_strategy": "no", "logging_strategy": "no"}
        args = transformers.TrainingArguments(
            str(tmp_path / "out"), use_cpu=True, disable_tqdm=True, report_to="none", **defaults | arguments
        )
        trainer = transformers.Trainer(
            model or tiny_llama(),
            args,
            train_dataset=data or samples(64),
            eval_dataset=samples(4),
            callbacks=[*others, callback],
            optimizers=(optimizer, None),
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    return run


def stored():
    return list(Store().results())


def test_a_full_run_is_stored_as_the_case_that_ran(train):
    trainer = train(steptime.SteptimeCallback(host="mine"), gradient_accumulation_steps=3, optim="adamw_torch")
    (result,) = stored()
    expected = {"method": "full", "batch": 2, "seq": SEQ, "accumulation": 3, "gpus": 1, "precision": "fp32"}
    expected |= {"optimizer": "adamw", "checkpointing": False, "host": "mine", "loss": "plain"}
    assert expected.items() <= result.case.effective().items()
    assert result.case.mean_seq is None
    assert load_architecture(result.case.model).params == trainer.model.num_parameters()
    assert (result.source, len(result.samples["step_ms"])) == ("measured", 4)
    assert result.metrics["tokens_per_s_max"] * result.metrics["step_ms_min"] / 1e3 == pytest.approx(2 * 3 * SEQ)
    # Weights, gradients and two moments, in fp32.
    assert 16 <= result.peak_memory_bytes / trainer.model.num_parameters() < 40
    assert result.versions["transformers"] == transformers.__version__


def test_lora_checkpointing_and_autocast_are_read_from_the_model(train):
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "q_proj"], lora_dropout=0.1, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_llama(), config)
    train(steptime.SteptimeCallback(), model, gradient_checkpointing=True, bf16=True)
    expected = {"method": "lora", "lora_rank": 4, "lora_targets": "q_proj+v_proj", "lora_dropout": 0.1}
    expected |= {"checkpointing": True, "precision": "amp-bf16"}
    assert expected.items() <= stored()[0].case.effective().items()


def test_padding_is_not_counted_as_tokens(train):
    train(steptime.SteptimeCallback(), data=samples(64, real=10))
    (result,) = stored()
    assert (result.case.seq, result.case.mean_seq, result.case.packing) == (SEQ, 10, False)
    assert result.metrics["tokens_per_s_max"] * result.metrics["step_ms_min"] / 1e3 == pytest.approx(20)


def test_packed_rows_are_told_by_their_positions(train):
    ids = torch.randint(64, (SEQ,))
    train(
        steptime.SteptimeCallback(),
        data=[{"input_ids": ids, "labels": ids, "position_ids": torch.arange(SEQ) % 4}] * 16,
    )
    case = stored()[0].case
    assert (case.seq, case.mean_seq, case.packing) == (SEQ, 4, True)


def test_an_epochs_short_last_step_is_left_out(train):
    train(steptime.SteptimeCallback(warmup=0), data=samples(9), gradient_accumulation_steps=2)
    (result,) = stored()
    assert (result.case.batch, result.case.accumulation, result.tags["steps"]) == (2, 2, 4)


def test_evaluating_and_saving_are_not_timed(train, monkeypatch):
    real, skipped = time.perf_counter, [0]

    class Slow(transformers.TrainerCallback):
        def on_prediction_step(self, *args, **kwargs):
            skipped[0] += 1000

        on_save = on_prediction_step

    monkeypatch.setattr(time, "perf_counter", lambda: real() + skipped[0])
    train(
        steptime.SteptimeCallback(),
        others=[Slow()],
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=2,
    )
    (result,) = stored()
    assert skipped[0] >= 9000
    assert result.metrics["step_ms_max"] < 1000e3
    assert (result.case.batch, result.case.accumulation) == (2, 1)


def test_a_resumed_run_counts_only_its_own_steps(train, tmp_path):
    callback = steptime.SteptimeCallback(warmup=1)
    train(callback, data=samples(64, real=4), max_steps=4, save_strategy="steps", save_steps=4)
    train(callback, max_steps=7, resume=str(tmp_path / "out" / "checkpoint-4"))
    first, second = stored()
    assert (first.tags["steps"], second.tags["steps"]) == (3, 2)
    assert second.metrics["tokens_per_s_max"] * second.metrics["step_ms_min"] / 1e3 == pytest.approx(2 * SEQ)
    assert first.run != second.run
    assert first.case.model == second.case.model


def test_a_long_run_is_stored_early_and_then_left_alone(train):
    class Crash(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 5:
                raise KeyboardInterrupt(len(model._forward_pre_hooks))

    with pytest.raises(KeyboardInterrupt, match="0"):
        train(steptime.SteptimeCallback(warmup=1, steps=2), others=[Crash()])
    assert [result.tags["steps"] for result in stored()] == [2]


@pytest.mark.parametrize(("steps", "reason"), [(6, "broken.db"), (2, "warm-up")])
def test_a_fault_never_stops_training(train, tmp_path, caplog, steps, reason):
    (tmp_path / "broken.db").write_text("not a database, and long enough for SQLite to notice" * 9)
    with caplog.at_level(logging.WARNING, "steptime"):
        trainer = train(steptime.SteptimeCallback(tmp_path / "broken.db", steps=1), max_steps=steps)
    assert trainer.state.global_step == steps
    assert reason in caplog.text


def test_a_run_that_the_fields_misdescribe_is_only_tracked(train):
    model = tiny_llama()
    model.lm_head.requires_grad_(False)
    train(steptime.SteptimeCallback(), model, optimizer=torch.optim.RMSprop(model.parameters()))
    (result,) = stored()
    assert result.case.kind == "custom"
    assert "partly frozen weights, optimizer (rmsprop)" in result.warnings[0]


def test_the_stored_run_calibrates_predictions(train, tmp_path, cli, monkeypatch):
    device = tmp_path / "desk.toml"
    device.write_text(
        'type = "cpu"\ngeneration = "cpu"\nfp32_tflops = 0.1\nmemory_mib = 8000\nmemory_gbps = 20\nsms = 1\nl2_mb = 8'
    )
    train(probe := steptime.SteptimeCallback(tmp_path / "probe.db", device=str(device)), max_steps=3)
    before_ms = steptime.predict(probe.result.case).step_ms
    clock = count(step=1.5 * before_ms / 1e3)
    monkeypatch.setattr("steptime.callback.time", SimpleNamespace(perf_counter=clock.__next__))
    train(steptime.SteptimeCallback(device=str(device)))
    assert cli("calibrate --from", Store().path, "--output", tmp_path / "mine.toml").status == 0
    assert 1.2 < steptime.predict(probe.result.case, tmp_path / "mine.toml").step_ms / before_ms < 1.6


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fsdp_version": 2, "reshard_after_forward": True}, ("fsdp", None)),
        ({"fsdp_version": 2, "reshard_after_forward": False, "cpu_offload": True}, ("zero2", "parameters")),
        ({"fsdp_version": 1, "reshard_after_forward": "FULL_SHARD", "cpu_offload": False}, ("fsdp", None)),
    ],
)
def test_fsdp_is_read_from_accelerates_plugin(train, monkeypatch, options, expected):
    """FSDP under Trainer needs a GPU, so only its plug-in is real here."""
    from accelerate import FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(sync_module_states=False, cpu_ram_efficient_loading=False, **options)
    state = SimpleNamespace(fsdp_plugin=plugin, mixed_precision="bf16")
    monkeypatch.setattr("steptime.measurement.observed.setup.AcceleratorState", lambda: state)
    train(steptime.SteptimeCallback())
    case = stored()[0].case
    assert (case.sharding, case.given().get("offload"), case.precision) == (*expected, "mixed-bf16")


def test_a_peak_that_evaluation_set_is_not_the_steps(monkeypatch):
    from steptime.measurement.observed.peak import PeakMemory

    readings = iter([10, 50, 90, 90])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", readings.__next__)
    memory = PeakMemory("cuda", None, None)
    for _ in range(2):
        memory.begin(untimed=False)
        memory.end()
    assert memory.peak_bytes == 50


def test_a_misspelt_field_fails_before_training():
    with pytest.raises(steptime.SteptimeError, match="no field 'hots'"):
        steptime.SteptimeCallback(hots="mine")


def test_only_the_first_of_two_ranks_stores(tmp_path, free_port, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent(f"""
        import torch, transformers, steptime
        ids = torch.arange(8)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{json.dumps(TINY)}))
        args = transformers.TrainingArguments(
            "{tmp_path}", use_cpu=True, ddp_backend="gloo", max_steps=4, per_device_train_batch_size=2
        )
        data = [dict(input_ids=ids, labels=ids)] * 32
        transformers.Trainer(model, args, train_dataset=data, callbacks=[steptime.SteptimeCallback()]).train()
        torch.distributed.destroy_process_group()
        """)
    )
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = []
    for rank in "01":
        for name, value in (world | {"RANK": rank, "LOCAL_RANK": rank}).items():
            monkeypatch.setenv(name, value)
        ranks.append(subprocess.Popen([sys.executable, script]))
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    (result,) = stored()
    assert (result.case.gpus, result.case.sharding, result.case.node_count) == (2, "ddp", 1)
    assert result.metrics["tokens_per_s_max"] * result.metrics["step_ms_min"] / 1e3 == pytest.approx(2 * 2 * 8)


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_run_with_uncommitted_changes_does_not_count_for_its_commit(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "train.py").write_text("batch = 2")
    for words in ("init -q", "add train.py", "-c user.name=t -c user.email=t@example.org commit -qm first"):
        subprocess.run(["git", *words.split()], check=True)
    train(steptime.SteptimeCallback())
    script.write_text("batch = 4")
    train(steptime.SteptimeCallback())
    clean, changed = stored()
    assert clean.commit == changed.commit
    assert (clean.tags.get("dirty"), changed.tags.get("dirty")) == (None, True)
