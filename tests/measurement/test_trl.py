"""Measuring through real TRL, all in this process, since importing it is the main cost."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import steptime
from steptime import SteptimeError, Train
from steptime.measurement.environment import Hardware, hardware_at_hand
from steptime.measurement.runner import measure_case
from steptime.measurement.support import check_supported, settle
from steptime.measurement.timer import Rule
from steptime.measurement.trainers.registry import needs_other_engine
from steptime.prediction.job import prepare

trl = pytest.importorskip("trl")
trl_build = pytest.importorskip("steptime.measurement.trainers.trl_build")
trl_run = pytest.importorskip("steptime.measurement.trainers.trl_run")

LLAMA = str(Path(__file__).parents[1] / "fixtures" / "models" / "llama.json")
H100 = Hardware("cuda", "h100-sxm", "NVIDIA H100 80GB HBM3", 2, 81559 * 2**20, 132, "box", {})
CPU = Hardware("cpu", "chip-2t", "Chip", 2, 2**34, 2, "box", {})
ONE_SAMPLE = Rule(min_warmup_s=0, max_warmup_s=0, min_time_s=0, max_time_s=0, min_samples=1)
# On some GPUs TRL pads every batch to a multiple of this.
SEQ = 128 if torch.cuda.is_available() else 24


def runnable(**fields):
    hardware = hardware_at_hand()
    case = settle(Train(**{"model": LLAMA, "engine": "trl", "seq": SEQ, "batch": 2} | fields), hardware)
    check_supported(case, hardware)
    return case


@pytest.fixture
def measure(monkeypatch):
    """Returns the result, the trainer, and the inputs of each pass that learnt."""

    def run(**fields):
        seen = SimpleNamespace(passes=[])

        def see(module, positional, inputs):
            if torch.is_grad_enabled():
                seen.passes.append(inputs)

        def build_trainer(case, model, folder):
            model.model.register_forward_pre_hook(see, with_kwargs=True)
            seen.trainer = trl_build.build_trainer(case, model, folder)
            return seen.trainer

        monkeypatch.setattr(trl_run, "build_trainer", build_trainer)
        seen.result = measure_case(runnable(**fields), ONE_SAMPLE)
        assert seen.result.status == "ok"
        return seen

    return run


def step_tokens(result):
    return round(result.tokens_per_s * result.step_ms / 1e3)


def test_sft_runs_the_batches_of_the_case_and_reports_to_nobody(measure, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", lambda: pytest.fail("it reported"))
    run = measure(accumulation=2, optimizer="sgd")
    assert type(run.trainer) is trl.SFTTrainer
    assert {inputs["input_ids"].shape for inputs in run.passes} == {(2, SEQ)}
    assert len(run.passes) == 2 * run.trainer.state.global_step
    assert step_tokens(run.result) == 2 * 2 * SEQ
    assert type(run.trainer.optimizer.optimizer) is torch.optim.SGD
    assert run.result.metrics["params"] == run.trainer.model.num_parameters()


def test_short_samples_are_padded_and_a_last_step_runs_at_the_cap(measure):
    run = measure(method="lora", lora_rank=4, batch=3, mean_seq=10, eval_batch=1)
    typical, last = run.passes[-2]["attention_mask"], run.passes[-1]["attention_mask"]
    assert int(typical.sum()) == step_tokens(run.result) == pytest.approx(3 * 10, abs=1)
    assert int(last.sum()) == 3 * SEQ
    assert run.trainer.model.peft_config["default"].r == 4
    assert "eval_loss" in run.trainer.state.log_history[-1]


def test_packed_rows_are_full_and_restart_their_positions(measure):
    positions = measure(packing=True, mean_seq=10).passes[-1]["position_ids"]
    assert positions.tolist() == [[position % 10 for position in range(SEQ)]] * 2


def test_qlora_trains_narrowed_adapters_on_packed_weights(measure):
    pytest.importorskip("bitsandbytes")
    model = measure(method="qlora", precision="bf16", batch=1).trainer.model
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.bfloat16}
    assert model.get_decoder().layers[0].self_attn.q_proj.base_layer.weight.dtype == torch.uint8


def test_dpo_learns_from_pairs_beside_a_frozen_copy(measure):
    run = measure(objective="dpo")
    assert type(run.trainer) is trl.DPOTrainer
    assert {inputs["input_ids"].shape for inputs in run.passes} == {(4, SEQ)}
    assert step_tokens(run.result) == 4 * SEQ
    # In fp32: two copies of the weights, and two moments.
    assert run.result.peak_memory_bytes > 16 * run.result.metrics["params"]


def test_a_grpo_step_is_one_generation_and_all_its_updates(measure):
    run = measure(objective="grpo", rollouts=4, accumulation=1, new_tokens=SEQ // 8, reference=True)
    assert type(run.trainer) is trl.GRPOTrainer
    assert run.trainer.ref_model is not None
    assert {int(inputs["attention_mask"].sum()) for inputs in run.passes} == {2 * SEQ}
    assert run.trainer.state.global_step == 2 * run.trainer.state.epoch
    assert step_tokens(run.result) == 4 * SEQ
    assert 0 < run.result.metrics["generation_ms"] < run.result.step_ms


def test_weights_that_are_no_longer_finite_fail_the_case(monkeypatch):
    monkeypatch.setattr(trl.SFTTrainer, "compute_loss", lambda _, model, *__, **___: model.lm_head.weight.sum() / 0)
    assert measure_case(runnable(), ONE_SAMPLE).status == "failed"


@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
def test_measuring_and_predicting_take_the_same_defaults(objective):
    case = Train(model="qwen3-0.6b", engine="trl", method="lora", objective=objective, device="h100-sxm", host="box")
    measured = settle(case, H100)
    check_supported(measured, H100)
    assert measured.effective() == prepare(case).case.effective() == prepare(measured).case.effective()


@pytest.mark.parametrize(
    ("fields", "hardware", "said"),
    [
        ({"engine": "unsloth"}, H100, "engine unsloth is not run"),
        ({"engine": "megatron"}, H100, "engine megatron is not run"),
        ({"engine": "transformers", "objective": "dpo"}, H100, "objective dpo .* or use engine trl"),
        ({"engine": "transformers", "method": "lora", "dora": True}, H100, "dora true .* or use engine trl"),
        ({"engine": "transformers", "optimizer": "muon"}, H100, "optimizer muon"),
        ({"engine": "transformers", "offload": "optimizer+activations"}, H100, "offload optimizer.activations"),
        ({"engine": "transformers", "gpus": 2, "tensor_parallel": 2}, H100, "tensor_parallel 2"),
        ({"objective": "kto"}, H100, "objective kto"),
        ({"fused_kernels": True}, H100, "fused_kernels true"),
        ({"loss": "plain"}, H100, "loss plain .* use chunked, or use engine transformers"),
        ({"phase": "forward"}, H100, "phase forward"),
        ({"precision": "mixed-bf16"}, H100, "precision mixed-bf16"),
        ({"precision": "fp16"}, H100, "fp16 weights"),
        ({"precision": "amp-fp16"}, CPU, "only on a GPU"),
        ({"gpus": 2, "sharding": "zero3"}, H100, "sharding zero3"),
        ({"gpus": 2, "sharding": "fsdp"}, CPU, "fsdp only on GPUs"),
        ({"method": "lora", "quantization": "int8"}, H100, "quantization int8"),
        ({"objective": "dpo", "reference": False}, H100, "with its reference"),
        ({"objective": "dpo", "packing": True}, H100, "no packing"),
        ({"objective": "grpo", "generation_engine": "vllm"}, H100, "generation_engine vllm"),
        ({"objective": "grpo", "sleep_mode": True}, H100, "generation_engine vllm"),
        ({"objective": "grpo", "mean_seq": 100}, H100, "leave mean_seq out"),
        ({"objective": "grpo", "batch": 4, "accumulation": 1, "rollouts": 6}, H100, "multiple of"),
        ({"objective": "grpo", "batch": 1}, H100, "at least 2"),
        ({"objective": "grpo", "seq": 64, "new_tokens": 64}, H100, "must exceed new_tokens"),
    ],
)
def test_what_would_run_as_something_else_is_refused_by_name(fields, hardware, said):
    with pytest.raises(SteptimeError, match=said):
        check_supported(settle(Train(**{"model": LLAMA, "engine": "trl"} | fields), hardware), hardware)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(SteptimeError, match=r"pip install 'steptime\[trl\]'"):
        runnable()


def test_a_trace_is_not_taken_from_another_engine():
    with pytest.raises(SteptimeError, match="measured but not traced"):
        steptime.trace(Train(model=LLAMA, engine="trl", seq=8))


def watched(case, folder):
    """What the callback records of a short run of `case`."""
    trainer, callback = (
        trl_build.build_trainer(case, trl_build.build_model(case), str(folder)),
        steptime.SteptimeCallback(),
    )
    trainer.args.max_steps = 3
    trainer.add_callback(callback)
    trainer.train()
    return callback.result


@pytest.mark.parametrize(
    "fields",
    [
        {"checkpointing": False, "accumulation": 2},
        {"packing": True, "mean_seq": 8},
        {"objective": "dpo", "method": "lora"},
    ],
)
def test_the_callback_records_the_case_that_trl_ran(tmp_path, fields):
    case = runnable(**fields)
    result = watched(case, tmp_path)
    # It names the model by a copy of its config. Predicting must add no default that differs from the run.
    recorded = settle(result.case.replace(model=LLAMA), hardware_at_hand())
    assert recorded.effective() == case.effective()
    assert step_tokens(result) == case.accumulation * case.sample_sequences * 2 * SEQ


def test_the_callback_tracks_grpo_and_keeps_it_from_calibration(tmp_path):
    result = watched(runnable(objective="grpo", new_tokens=SEQ // 8), tmp_path)
    assert result.case.kind == "custom"
    assert "TRL's GRPO trainer" in result.warnings[0]
    assert step_tokens(result) == pytest.approx(2 * SEQ)


@pytest.mark.parametrize(
    ("fields", "stands_in"),
    [
        ({"engine": "trl", "method": "lora", "dora": True}, False),
        ({"engine": "trl", "fused_kernels": True}, True),
        ({"engine": "trl", "fused_kernels": True, "objective": "dpo"}, False),
        ({"engine": "axolotl"}, True),
    ],
)
def test_a_config_runs_in_the_plain_loop_only_where_its_tool_cannot(fields, stands_in):
    assert needs_other_engine(Train(model=LLAMA, **fields)) is stands_in
