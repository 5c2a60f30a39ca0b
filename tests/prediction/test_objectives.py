"""Each objective against the passes that TRL's trainer for it runs."""

import pytest

from steptime import Generate, SteptimeError, Train, explain, predict
from steptime.spec.device import load_device
from steptime.spec.models.load import load_architecture

MODEL = load_architecture("llama-3.1-8b")
BASE = Train(model="llama-3.1-8b", device="h200-sxm", method="lora", batch=2, seq=4096, checkpointing=True)
GRPO = BASE.replace(objective="grpo", seq=1024, new_tokens=512, rollouts=32)


def stage_ms(case):
    times = {}
    for part in explain(case).time:
        times[part.stage] = times.get(part.stage, 0) + part.time_us / 1e3
    return times


def test_dpo_without_a_reference_is_a_batch_of_twice_the_rows():
    pairs, rows = predict(BASE.replace(objective="dpo", reference=False)), predict(BASE.replace(batch=4))
    assert (pairs.step_ms, pairs.peak_memory_bytes) == (rows.step_ms, rows.peak_memory_bytes)
    assert BASE.replace(objective="dpo", samples=10).job_tokens == 10 * 2 * 4096


def test_the_reference_pass_is_a_forward_pass_without_adapters():
    forward = predict(BASE.replace(method="full", phase="forward", batch=4, checkpointing=False))
    assert stage_ms(BASE.replace(objective="dpo"))["reference"] == pytest.approx(forward.step_ms, rel=0.02)


def test_kto_scores_each_sample_and_a_mismatched_one_with_the_reference():
    kto, dpo = (stage_ms(BASE.replace(objective=objective)) for objective in ("kto", "dpo"))
    assert kto["reference"] == pytest.approx(dpo["reference"], rel=0.05)
    assert kto["KL estimate"] == pytest.approx(kto["forward"], rel=0.15)


@pytest.mark.parametrize(("method", "gpus", "copies"), [("lora", 1, 0), ("full", 1, 1), ("full", 4, 1 / 4)])
def test_only_a_full_run_holds_a_second_model(method, gpus, copies):
    memory = explain(BASE.replace(objective="dpo", method=method, gpus=gpus)).memory
    assert memory.get("reference", 0) == pytest.approx(copies * 2 * MODEL.params)


def test_a_reward_model_has_no_lm_head_and_no_logits():
    reward, pairs = explain(BASE.replace(objective="reward")).memory, explain(BASE.replace(batch=4)).memory
    assert pairs["weights"] - reward["weights"] == pytest.approx(2 * MODEL.vocab * MODEL.hidden)
    assert reward.get("logits", 0) < 1e6


def test_a_grpo_step_is_a_generation_and_the_updates_on_it():
    result = predict(GRPO.replace(generation_engine="vllm"))
    alone = Generate(model=BASE.model, device=BASE.device, batch=32, prompt=512, new_tokens=512, memory_utilization=0.3)
    training = predict(BASE.replace(seq=1024, accumulation=16))
    assert result.metrics["generation_ms"] == pytest.approx(predict(alone).total_ms, rel=0.01)
    # Scoring adds one forward pass to the three that checkpointed LoRA runs.
    assert 1.2 < (result.step_ms - result.metrics["generation_ms"]) / training.step_ms < 1.4
    assert result.tokens_per_s == pytest.approx(32 * 1024 / result.step_ms * 1e3)


def test_colocated_vllm_keeps_its_share_unless_it_sleeps():
    training = predict(BASE.replace(seq=1024, accumulation=16)).peak_memory_bytes
    share = 0.4 * load_device(BASE.device).memory_bytes
    awake, asleep = (predict(GRPO.replace(memory_utilization=0.4, sleep_mode=sleeps)) for sleeps in (False, True))
    apart = predict(GRPO.replace(gpus=2, generation_gpus=1))
    assert awake.peak_memory_bytes == pytest.approx(training + share)
    assert asleep.peak_memory_bytes == pytest.approx(2 * MODEL.params + share, rel=0.01)
    assert apart.peak_memory_bytes == training


def test_a_share_too_small_for_the_weights_does_not_fit():
    result = predict(GRPO.replace(device="l40s", generation_engine="vllm"))
    assert (result.fits, result.message[:17]) == (False, "vLLM cannot start")


def test_uneven_completions_wait_for_the_longest():
    even, uneven = (GRPO.replace(seq=seq, mean_seq=mean, sleep_mode=True) for seq, mean in ((1024, None), (4096, 1024)))
    # The longest of 32 normal draws lies 2.07 deviations out, and a deviation is half the mean.
    assert 1.7 < predict(uneven).metrics["generation_ms"] / predict(even).metrics["generation_ms"] < 2.1


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"new_tokens": 1024}, "must exceed new_tokens"),
        ({"accumulation": 64}, "raise rollouts"),
        ({"gpus": 3, "generation_tensor_parallel": 2}, "must divide"),
        ({"generation_gpus": 1}, "gpus counts generation_gpus"),
        ({"gpus": 2, "generation_gpus": 1, "generation_engine": "transformers"}, "use generation_engine vllm"),
    ],
)
def test_impossible_rollouts_name_their_cause(fields, complaint):
    with pytest.raises(SteptimeError, match=complaint):
        predict(GRPO.replace(**fields))
