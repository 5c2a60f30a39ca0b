"""What training predictions must get right, whatever the constants."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import steptime
from steptime import SteptimeError, Train
from steptime.prediction.job import prepare
from steptime.spec.device import load_device

GIB = 2**30
LLAMA_PARAMS = 8_030_261_248


def train(model="llama-3.1-8b", device="a100-sxm-80gb", **fields):
    return Train(model=model, device=device, **fields)


def predict(*args, **fields):
    return steptime.predict(train(*args, **fields))


def parts(*args, **fields):
    return steptime.explain(train(*args, **fields)).memory


cases = st.builds(
    train,
    model=st.sampled_from(["gpt2", "llama-3.2-1b", "gemma-3-4b", "qwen3-30b-a3b", "deepseek-v2-lite", "qwen3.5-27b"]),
    device=st.sampled_from(["a100-sxm-80gb", "h100-sxm", "l40s", "rtx-3090", "b200"]),
    method=st.sampled_from(["full", "lora", "qlora"]),
    precision=st.sampled_from(["bf16", "amp-bf16", "mixed-bf16", "tf32"]),
    attention=st.sampled_from(["sdpa", "eager"]),
    loss=st.sampled_from(["plain", "chunked", "fused"]),
    optimizer=st.sampled_from(["adamw", "adamw-fused", "adamw-8bit", "paged-adamw-8bit", "adafactor", "sgd"]),
    sharding=st.sampled_from(["ddp", "zero1", "zero2", "fsdp", "zero3"]),
    offload=st.sampled_from(["none", "optimizer", "parameters", "activations"]),
    gpus=st.sampled_from([1, 2, 8, 32]),
    batch=st.integers(1, 8),
    seq=st.integers(16, 4096),
    accumulation=st.integers(1, 4),
    checkpointing=st.booleans(),
    compile=st.booleans(),
)


@given(cases, st.sampled_from(["batch", "seq", "accumulation", "lora_rank"]))
def test_more_work_never_takes_less_time_or_memory(case, field):
    less, more = steptime.predict_cases([case, case.replace(**{field: 2 * getattr(case, field)})])
    assert more.step_ms >= less.step_ms
    assert more.peak_memory_bytes >= less.peak_memory_bytes


@given(cases)
def test_each_phase_adds_to_the_one_before(case):
    forward, both, step = steptime.predict_cases(
        case.replace(phase=phase) for phase in ("forward", "forward-backward", "step")
    )
    assert forward.step_ms < both.step_ms < step.step_ms
    assert forward.peak_memory_bytes <= both.peak_memory_bytes <= step.peak_memory_bytes


@given(cases)
def test_the_parts_add_up_and_nothing_beats_the_datasheet(case):
    result, explanation = steptime.predict(case), steptime.explain(case)
    assert 0 < result.mfu < 1
    assert sum(part.time_us for part in explanation.time) == pytest.approx(1e3 * result.step_ms)
    assert min(explanation.memory.values()) > 0
    assert sum(explanation.memory.values()) == pytest.approx(result.peak_memory_bytes, abs=1)
    assert sum(explanation.overhead.values()) == pytest.approx(
        result.reserved_memory_bytes - result.peak_memory_bytes, abs=2
    )
    assert result.fits == (result.reserved_memory_bytes <= load_device(case.device).memory_bytes)
    low, high = result.interval("step_ms")
    assert low < result.step_ms < high


@given(st.lists(cases, min_size=2, max_size=5))
def test_a_case_is_answered_the_same_alone_and_among_others(many):
    for case, among in zip(many, steptime.predict_cases(many), strict=True):
        assert among.metrics == pytest.approx(steptime.predict(case).metrics)


def test_mfu_counts_causal_attention_at_half_and_no_recompute():
    matmul_params, layers, width, seq = LLAMA_PARAMS - 128256 * 4096 - 65 * 4096, 32, 4096, 2048
    flops = 3 * seq * (2 * matmul_params + layers * 2 * width * (seq + 1))
    for checkpointing in (False, True):
        result = predict(checkpointing=checkpointing)
        assert result.mfu == pytest.approx(flops / (result.step_ms / 1e3) / 312e12)


def test_hours_and_cost_follow_the_rate():
    result = predict(gpus=4, batch=2, accumulation=3, tokens=10**9, price=2.5)
    assert result.tokens_per_s == pytest.approx(4 * 2 * 3 * 2048 / result.step_ms * 1e3)
    assert result.hours == pytest.approx(1e9 / result.tokens_per_s / 3600)
    assert result.cost == pytest.approx(result.hours * 4 * 2.5)
    assert result.interval("hours")[1] == pytest.approx(1e9 / result.interval("tokens_per_s")[0] / 3600)


@pytest.mark.parametrize(
    ("fields", "bytes_per_param"),
    [
        ({"optimizer": "adamw"}, 10),
        ({"optimizer": "adamw", "precision": "amp-bf16"}, 20),
        ({"precision": "mixed-bf16"}, 20),
        ({"optimizer": "adamw", "gpus": 8}, 10 / 8),
        ({"optimizer": "adamw", "gpus": 8, "sharding": "ddp"}, 12),
    ],
)
def test_bytes_for_each_parameter_at_the_optimizer_step(fields, bytes_per_param):
    result = predict("llama-3.1-70b", seq=16, **fields)
    assert result.peak_memory_bytes == pytest.approx(bytes_per_param * result.params, rel=0.02)


def test_each_zero_stage_holds_less():
    peaks = [predict(gpus=8, seq=128, sharding=mode).peak_memory_bytes for mode in ("ddp", "zero1", "zero2", "zero3")]
    assert peaks == sorted(set(peaks), reverse=True)


def test_fsdp_keeps_whole_gradients_while_it_accumulates():
    assert parts(gpus=8, accumulation=4)["gradients"] >= 2 * LLAMA_PARAMS
    assert parts(gpus=8, accumulation=4, sharding="zero3")["gradients"] < LLAMA_PARAMS / 2


def test_a_second_node_costs_time():
    assert predict(gpus=8, nodes=2).step_ms > predict(gpus=8).step_ms


def test_memory_follows_the_cap_and_work_follows_the_lengths():
    base = {"method": "lora", "seq": 4096, "attention": "flash", "samples": 1000, "epochs": 2}
    full, short, packed = predict(**base), predict(**base, mean_seq=512), predict(**base, mean_seq=512, packing=True)
    assert short.peak_memory_bytes == packed.peak_memory_bytes == full.peak_memory_bytes
    assert short.step_ms == predict(method="lora", seq=512, attention="flash").step_ms
    assert packed.hours == pytest.approx(2000 * 512 / packed.tokens_per_s / 3600)
    assert packed.hours < short.hours < full.hours
    assert packed.step_ms < full.step_ms


def test_padding_is_work_but_not_tokens():
    padded = predict(batch=8, seq=4096, mean_seq=512)
    assert padded.step_ms > predict(batch=8, seq=512).step_ms
    assert padded.tokens_per_s == pytest.approx(8 * 512 / padded.step_ms * 1e3)


@pytest.mark.parametrize(("offload", "host_bytes_per_param"), [("optimizer", 16), ("parameters", 8)])
def test_offload_trades_gpu_memory_for_host_memory_and_time(offload, host_bytes_per_param):
    offloaded = predict(offload=offload)
    assert "optimizer" not in parts(offload=offload)
    assert ("weights" in parts(offload=offload)) == (offload == "optimizer")
    assert offloaded.metrics["host_memory_bytes"] == host_bytes_per_param * LLAMA_PARAMS
    # The gradients alone take this long over PCIe 4.0.
    assert offloaded.step_ms > 2 * LLAMA_PARAMS / 32e9 * 1e3


def test_a_master_copy_is_what_stops_zero2_on_one_a100():
    """github.com/OpenRLHF/OpenRLHF/issues/698"""
    base = {"seq": 128, "checkpointing": True, "sharding": "zero2"}
    mixed = predict("llama-3-8b", precision="mixed-bf16", **base)
    assert (mixed.fits, mixed.status) == (False, "oom")
    assert "optimizer step" in mixed.message
    assert predict("llama-3-8b", **base).fits


@pytest.mark.parametrize(("batch", "reported_gib"), [(1, 16.7), (4, 19.7)])
def test_a_chunked_loss_keeps_lora_near_its_weights(batch, reported_gib):
    """github.com/huggingface/trl/pull/6859"""
    result = predict("qwen3-8b", "h100-sxm", method="lora", batch=batch, loss="chunked", checkpointing=True)
    assert result.peak_memory_bytes / GIB == pytest.approx(reported_gib, rel=0.15)


def test_gpt_oss_trains_on_unpacked_weights():
    """Axolotl's examples/gpt-oss/README.md: about 44 GiB on one 48 GB card."""
    fields = {"method": "lora", "lora_rank": 8, "seq": 4096, "checkpointing": True, "loss": "fused"}
    result = predict("gpt-oss-20b", "l40s", offload="activations", **fields)
    assert result.fits
    assert result.reserved_memory_bytes / GIB == pytest.approx(44, rel=0.15)
    assert "flash kernel" in result.warnings[0]
    assert not predict("gpt-oss-20b", "l40s", attention="eager", **fields).fits


def test_evaluation_can_exhaust_memory_that_training_does_not():
    """github.com/unslothai/unsloth/pull/5168"""
    base = {"method": "qlora", "batch": 2, "checkpointing": True, "loss": "fused"}
    assert predict(device="rtx-4090", **base).fits
    evaluating = predict(device="rtx-4090", eval_batch=8, **base)
    assert not evaluating.fits
    assert "while evaluating" in evaluating.message


def test_qlora_says_that_it_assumes_the_k_bit_preparation():
    """github.com/bitsandbytes-foundation/bitsandbytes/issues/1569"""
    explanation = steptime.explain(train(method="qlora"))
    assert "k-bit preparation" in explanation.assumptions[0]
    assert explanation.memory["weights"] > 4 * 2 * 128256 * 4096 + 0.5 * 6.97e9


def test_grouped_attention_without_a_flash_kernel_writes_out_its_scores():
    def attention_kinds(device):
        stages = prepare(train("llama-3.2-1b", device, precision="fp16")).graph.stages
        return {type(op).__name__ for stage in stages for op, role, _ in stage.launches if role == "attention"}

    assert "FusedAttention" in attention_kinds("l4")
    assert "FusedAttention" not in attention_kinds("t4")


def test_remedies_fit_and_have_nothing_to_spare():
    case = train(device="h100-sxm", method="lora", batch=8)
    found = steptime.remedies(case)
    assert found[0].changes == {"batch": 2, "accumulation": 4}
    assert {"checkpointing": True} in [remedy.changes for remedy in found]
    assert all(steptime.predict(case.replace(**remedy.changes)).fits for remedy in found)
    assert not steptime.predict(case.replace(batch=4, accumulation=2)).fits
    assert steptime.remedies(case.replace(batch=1)) == []


def test_remedies_combine_when_no_single_change_is_enough():
    found = steptime.remedies(train("llama-3.1-405b", "rtx-3090"))
    assert found
    assert all(len(remedy.changes) > 1 and remedy.result.fits for remedy in found)


def test_a_job_far_too_large_gets_each_kind_of_remedy():
    changes = [remedy.changes for remedy in steptime.remedies(train(device="rtx-4090"))]
    assert {"method", "gpus", "device"} <= {name for change in changes for name in change}
    assert next(change for change in changes if "method" in change)["method"] == "lora"
    assert next(change for change in changes if "gpus" in change)["gpus"] <= 8


def test_a_sequence_past_the_context_is_a_warning():
    result = predict("gpt2", seq=2048)
    assert result.status == "ok"
    assert "context of 1,024" in result.warnings[0]


def test_one_bad_case_raises_alone_and_is_a_row_among_others():
    bad = train(lora_targets="q_prj", method="lora")
    with pytest.raises(SteptimeError, match=r"q_prj.*Did you mean q_proj"):
        steptime.predict(bad)
    assert [result.status for result in steptime.predict_cases([train("gpt2"), bad])] == ["ok", "error"]


@pytest.mark.parametrize(("device", "kernels"), [("h100-sxm", 1), ("a100-sxm-80gb", 128)])
def test_experts_are_launched_one_by_one_where_torch_has_no_grouped_kernel(device, kernels):
    stages = prepare(train("qwen3-30b-a3b", device, phase="forward")).graph.stages
    launches = [launch for stage in stages for launch in stage.launches if launch.role == "experts"]
    assert sum(launch.calls for launch in launches) == 48 * 2 * kernels


def test_fsdp_is_crowded_only_on_the_host_that_showed_it():
    # 8B parameters at 14 bytes each fill 65% of two 80 GB cards, and at 16 bytes 75%.
    crowded = {
        "engine_version": "4.48",
        "device": "a100-sxm-80gb",
        "gpus": 2,
        "checkpointing": True,
        "precision": "mixed-bf16",
    }
    assert "allocator's cache" in predict(**crowded, host="ibm-ado").warnings[0]
    assert not predict(**crowded | {"gpus": 4}, host="ibm-ado").warnings
    assert not predict(**crowded).warnings
    assert not predict(**crowded | {"engine_version": None}, host="ibm-ado").warnings


@pytest.mark.parametrize(("device", "relative"), [("h200-sxm", "h100-sxm"), ("gb200", "b200"), ("b300", "b200")])
def test_a_chips_larger_version_trains_about_as_fast_or_faster(device, relative):
    larger, smaller = (predict(device=name, batch=4, checkpointing=True) for name in (device, relative))
    assert larger.tokens_per_s > 0.97 * smaller.tokens_per_s


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        ("llama-3-8b", {"sharding": "zero2"}, "use precision mixed-bf16"),
        # 48 layers of 128 experts of 3 x 2048 x 768 weights, at 0.516 bytes in place of 2.
        ("qwen3-30b-a3b", {"method": "qlora"}, "which saves 40 GiB"),
        ("gemma-4-26b-a4b", {"method": "lora", "attention": "flash"}, "wider than 256"),
    ],
)
def test_an_answer_that_the_usual_tools_would_not_reach_says_so(model, fields, words):
    assert words in " ".join(predict(model, **fields).warnings)


def test_the_bound_on_deepspeeds_extra_state_is_rounded_up():
    # 124M parameters at 12 more bytes, over 8 GPUs, are 0.17 GiB.
    result = steptime.predict(steptime.Train(model="gpt2", device="l4", seq=512, gpus=8, sharding="zero2"))
    assert any("needs up to 1 GiB more" in warning for warning in result.warnings)
