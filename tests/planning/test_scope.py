"""What a plan chooses and what it must serve, how far it searches, and when it refuses to."""

import pytest
import yaml

import steptime
from steptime import Generate, SteptimeError, Train
from steptime.spec.device import all_devices

CHAT = Generate(model="llama-3.1-8b", device="h100-sxm")
JOB = Train(model="llama-3.2-1b", device="h100-sxm")
ONE_TO_99 = ",".join(map(str, range(1, 100)))


@pytest.mark.parametrize(
    ("workload", "field", "values"),
    [
        (CHAT, "prompt", [500, 8000]),
        (CHAT, "new_tokens", [1000, 10]),
        (CHAT, "model", ["llama-3.2-1b", "llama-3.1-8b"]),
        (JOB, "seq", [512, 4096]),
        (JOB, "tokens", [10**8, 10**9]),
        (JOB.replace(method="lora"), "lora_rank", [8, 64]),
    ],
)
def test_each_needed_workload_gets_the_plan_that_it_gets_alone(workload, field, values):
    together = steptime.plan(workload, gpus=[1, 2], **{field: values})
    alone = [steptime.plan(workload, gpus=[1, 2], **{field: value}) for value in values]
    assert [each.workload for each in together.workloads] == [{field: value} for value in values]
    assert [each.choices for each in together.workloads] == [each.choices for each in alone]
    assert together.choices == alone[0].choices + alone[1].choices
    assert together.best.cost == max(each.best.cost for each in alone)


def test_a_list_of_choices_is_one_search():
    found = steptime.plan(JOB, gpus=1, method=["full", "lora"], loss=["plain", "fused"])
    assert len(found.workloads) == 1
    assert {"method", "loss"} <= set(found.searched)


@pytest.mark.parametrize("format", ["table", "markdown", "csv"])
def test_a_workload_that_cannot_be_served_is_not_hidden_by_one_that_can(cli, format):
    command = "plan generate llama-3.1-8b --device l4 --gpus 1 --rate 1 --max-ttft 1s --prompt 100,30000"
    outcome = cli(command, "--format", format)
    words = (outcome.out + outcome.err).replace("\\", "")
    assert "[100 tokens in] Cheapest" in words
    assert "[30,000 tokens in] Nothing meets the TTFT limit" in words


def test_no_winner_is_claimed_while_a_workload_has_none():
    found = steptime.plan(JOB, gpus=1, tokens=[10**6, 10**12], deadline="1h")
    assert (found.best, found.binding, found.workload) == (None, ("hours",), {"tokens": 10**12})
    assert {choice.case.tokens for choice in found.choices} == {10**6}


def test_a_configs_steps_size_each_workload(cli, tmp_path):
    settings = {"base_model": "llama-3.2-1b", "micro_batch_size": 2, "max_steps": 100}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(settings))
    rows = cli("plan train --device l40s --gpus 1 --seq 512,1024 --format json --from-config", tmp_path / "a.yaml").json
    assert [(row["seq"], row["tokens"]) for row in rows] == [(seq, 100 * 2 * seq) for seq in (512, 1024)]


def test_the_gpu_range_widens_to_meet_a_deadline():
    job = JOB.replace(model="llama-3.1-8b", seq=8192, tokens=2 * 10**12)
    capped = steptime.plan(job, deadline="30d", gpus=[32, 64])
    assert (capped.best, capped.caps) == (None, ("GPU counts up to 64 were searched, as set by --gpus.",))
    assert steptime.plan(job, deadline="30d").best == steptime.plan(job, deadline="30d", gpus=[64, 128, 256]).best


def test_many_cheap_gpus_can_beat_the_few_that_meet_the_deadline():
    job, prices = Train(model="llama-3.2-1b", tokens=10**11), {"h100-sxm": 100, "a100-sxm-80gb": 1}
    hours = steptime.plan(job, gpus=64, price={"h100-sxm": 100}).best.hours
    best = steptime.plan(job, deadline=f"{hours * 1.01}h", price=prices).best
    assert (best.case.device, best.case.gpus > 64) == ("a100-sxm-80gb", True)


def test_a_global_batch_widens_over_its_divisors_and_is_named_as_the_cap():
    assert steptime.plan(JOB, global_batch=96, batch=1, accumulation=1).best.case.gpus == 96
    late = steptime.plan(JOB, global_batch=24, tokens=10**13, deadline="1h")
    assert "global batch of 24, and went up to 24" in late.caps[0]


def test_the_gpu_range_widens_until_the_model_fits():
    # A trillion weights of a byte each overflow 8 GPUs of 80 GB.
    assert steptime.plan(CHAT, model="kimi-k2", rate=5).best.case.gpus == 16


def test_only_machines_that_exist_are_proposed():
    # A GB200 node holds four GPUs, and a laptop one.
    assert max(choice.case.gpus for choice in steptime.plan(JOB, device="gb200", nodes=2, price=1).choices) == 8
    laptop = next(device for device in all_devices() if device.runs_cuda_kernels and "laptop" in device.name)
    assert (
        steptime.plan(JOB, model="llama-3.1-70b", device=laptop.name, precision="fp16", price=1).closest.case.gpus == 1
    )


def test_free_memory_is_that_of_the_size_given():
    device = next(device for device in all_devices() if device.runs_cuda_kernels and device.other_sizes)
    small = device.with_memory(device.sizes_gb[0])
    job = JOB.replace(model="gpt2", seq=128, batch=1, gpus=1, precision="fp32", memory_gb=small.memory_gb)
    best = steptime.plan(job, device=device.name, price=1).best
    assert best.tags["headroom"] == pytest.approx(1 - best.reserved_memory_bytes / small.memory_bytes)


def test_a_verdict_leads_and_names_the_cap_that_remains(cli):
    out = " ".join(cli("plan train llama-3.1-8b --device l4 --tokens 1e14 --deadline 1h").out.split())
    assert out.startswith("Nothing meets the deadline")
    assert out.index("up to 16,384 were searched") < out.index("device gpus") < out.index("Assumes")


def test_a_device_that_is_merely_too_small_is_not_called_left_out():
    # 28 heads do not split over 8 GPUs, which is no reason to say that the device could not be predicted.
    found = steptime.plan(Generate(model="qwen2.5-7b"), batch=10**5, device="l4")
    assert found.binding == ("memory",)
    assert not [note for note in found.notes if note.startswith("Left out")]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (f"train llama-3.1-8b --batch {ONE_TO_99} --accumulation {ONE_TO_99}", "99 batch x 99 accumulation"),
        (f"train llama-3.1-8b --gpus {ONE_TO_99} --nodes 1 --loss plain,fused --method full,lora,qlora", "set-ups"),
        (f"generate llama-3.1-8b --batch {ONE_TO_99} --gpus {ONE_TO_99}", "99 gpus x 99 batch"),
        (f"generate llama-3.1-8b --prompt {ONE_TO_99} --new-tokens {ONE_TO_99}", "9,801 workloads"),
    ],
    ids=["splits", "other lists", "generation", "workloads"],
)
def test_an_absurd_grid_is_refused_before_any_prediction(cli, monkeypatch, flags, complaint):
    for planner in ("training", "generation"):
        monkeypatch.delattr(f"steptime.planning.{planner}.prepare")
    outcome = cli(f"plan {flags}")
    assert outcome.status == 2
    assert complaint in outcome.err


def test_a_global_batch_is_written_as_any_other_count(cli):
    rows = cli("plan train llama-3.2-1b --device l40s --global-batch 1e3 --format json").json
    assert {row["global_batch"] for row in rows} == {1000}
    assert steptime.plan(JOB, global_batch=1e3).best.tags["global_batch"] == 1000
    with pytest.raises(SteptimeError, match="counts sequences"):
        steptime.plan(JOB, global_batch=2.5)


def test_a_plan_prints_on_one_line():
    found = steptime.plan(JOB, gpus=1, tokens=[10**8, 10**12], deadline="10h")
    assert repr(found).startswith(
        f"<Plan: [a job of 100M tokens] Cheapest: 1 x h100-sxm, for ${found.choices[0].cost:.2f} in "
    )
    assert "[a job of 1T tokens] Nothing meets the deadline of 10 h" in repr(found)
