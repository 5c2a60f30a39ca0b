"""Plans for the engines that run at scale."""

from itertools import product

import pytest

from steptime import SteptimeError, Train, plan, predict_cases, remedies

JOB = Train(model="llama-3.1-70b", engine="megatron", device="h100-sxm", seq=4096, tokens=10**11)


def every_layout(gpus, global_batch):
    for tp, pp, chunks, batch, checkpointing in product(
        (1, 2, 4, 8), (1, 2, 4, 8, 16), (1, 2, 5, 10), (1, 2, 4), (False, True)
    ):
        if gpus % (tp * pp) == 0 and (chunks == 1 or pp > 1):
            accumulation, rest = divmod(global_batch, gpus // (tp * pp) * batch)
            if not rest and (chunks == 1 or accumulation % pp == 0):
                layout = {"tensor_parallel": tp, "pipeline_parallel": pp, "virtual_stages": chunks}
                yield JOB.replace(
                    gpus=gpus, batch=batch, accumulation=accumulation, checkpointing=checkpointing, **layout
                )


def test_the_winner_is_as_fast_as_any_roomy_layout_of_a_whole_grid():
    best = plan(JOB, gpus=64, global_batch=256, price=2).best
    answers = predict_cases(every_layout(64, 256))
    roomy = [answer.hours for answer in answers if answer.fits and "narrowly" not in " ".join(answer.warnings)]
    assert best.fits
    assert best.hours <= 1.01 * min(roomy)
    assert best.case.batch * best.case.accumulation * best.case.data_parallel == 256


def test_the_winner_is_printed_as_the_engines_own_flags():
    found = plan(JOB, gpus=64, global_batch=256, price=2, tensor_parallel=4, pipeline_parallel=4, virtual_stages=5)
    (flags,) = found.commands
    assert "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 4" in flags
    assert "--num-virtual-stages-per-pipeline-rank 5" in flags
    assert "--global-batch-size 256" in flags


@pytest.mark.parametrize(
    ("engine", "key"), [("torchtitan", "parallelism.tensor_parallel_degree=2"), ("nanotron", "parallelism.tp=2")]
)
def test_other_engines_print_their_configs_keys(engine, key):
    job = JOB.replace(model="llama-3.1-8b", engine=engine)
    assert key in plan(job, gpus=8, price=2, tensor_parallel=2).commands[0].split()


def test_experts_are_spread_when_one_gpu_cannot_hold_them():
    # 30B parameters at 6 bytes each are more than a GPU has, and one stage leaves only experts to split.
    best = plan(JOB.replace(model="qwen3-30b-a3b"), gpus=16, price=2, tensor_parallel=1, pipeline_parallel=1).best
    assert best.case.expert_parallel >= 8


def test_a_deadline_sets_the_gpu_count():
    # 6 x 70e9 x 1e11 FLOPs take 11,800 GPU-hours at an H100's peak, so two days need over 245 GPUs.
    best = plan(JOB, deadline="2d", price=2).best
    assert best.hours <= 48
    assert 256 < best.case.gpus <= 2048


@pytest.mark.parametrize("deadline", [None, "30d"])
@pytest.mark.parametrize(
    ("model", "engine", "seq"), [("qwen2.5-32b", "megatron", 4096), ("llama-3.1-8b", "torchtitan", 8192)]
)
def test_the_cheapest_count_wins_even_if_fewer_gpus_would_do(model, engine, seq, deadline):
    job, options = JOB.replace(model=model, engine=engine, seq=seq, tokens=10**10), {"price": 2, "global_batch": 256}
    each_count = (plan(job, gpus=2**power, **options).best for power in range(2, 8))
    assert plan(job, deadline=deadline, **options).best.cost == min(best.cost for best in each_count if best)


def test_a_deadline_that_only_narrow_layouts_meet_gets_more_gpus():
    job, options = JOB.replace(model="qwen2.5-32b", tokens=10**12), {"price": 2, "global_batch": 1536}
    roomy_hours = plan(job, gpus=256, **options).best.hours
    assert plan(job, deadline=f"{0.99 * roomy_hours:.0f}h", **options).best.case.gpus == 512


def test_sizes_that_cannot_divide_the_gpus_are_refused():
    with pytest.raises(SteptimeError, match="do not divide 12 GPUs"):
        plan(JOB, gpus=12, tensor_parallel=8, price=2)


def test_a_model_too_large_for_the_gpus_says_so():
    found = plan(JOB.replace(model="llama-3.1-405b"), gpus=8, price=2)
    assert (found.best, found.binding) == (None, ("memory",))


@pytest.mark.parametrize("engine", ["megatron", "nanotron"])
def test_a_remedy_widens_the_replicas_and_keeps_the_steps_samples(engine):
    case = Train(model="llama-3.1-70b", engine=engine, device="h100-sxm", gpus=128, seq=4096, batch=2, accumulation=4)
    remedy = remedies(case)[0].result
    assert remedy.fits
    assert remedy.case.gpus == 128
    assert remedy.case.tensor_parallel > 1
    assert remedy.case.batch * remedy.case.accumulation * remedy.case.data_parallel == 2 * 4 * 128


def test_a_remedy_splits_a_sequence_that_no_gpu_can_hold():
    case = Train(model="qwen3-8b", device="h100-sxm", gpus=16, seq=262144, checkpointing=True, loss="fused")
    assert remedies(case)[0].changes.keys() == {"context_parallel", "accumulation"}


@pytest.mark.parametrize("limits", [{}, {"deadline": "100h"}])
def test_a_device_with_a_low_mfu_hides_no_cheaper_one(limits):
    job = Train(model="qwen3-8b", engine="torchtitan", seq=4096, tokens=10**11)
    alone, both = (plan(job, price=price, **limits) for price in ("a100-sxm-80gb:1.4", "l40s:0.9+a100-sxm-80gb:1.4"))
    assert both.best.cost == alone.best.cost <= plan(job, price="a100-sxm-80gb:1.4", gpus=[128, 256]).best.cost
