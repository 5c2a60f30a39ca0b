"""How kernels, transfers and host work add up to the time of a step or a request."""

import pytest
import small_models as m

from steptime import Generate, Train, predict
from steptime.graph.graph import Launch, Stage
from steptime.ops.collective import HostCopy
from steptime.ops.gemm import Gemm
from steptime.prediction.cost.table import KernelTable
from steptime.prediction.job import prepare
from steptime.prediction.profile import load_profile
from steptime.prediction.timeline import Timeline
from steptime.spec.device import load_device

DEVICE = "a100-sxm-80gb"
GEMM, COPY = Gemm(4096, 4096, 4096, "bf16"), HostCopy(2**24)


@pytest.fixture
def constants():
    return load_profile().constants(load_device(DEVICE), None)


@pytest.fixture
def step_us(model_file, constants):
    """The time of a training step made of the given stages."""
    job = prepare(Train(model=model_file(m.LLAMA), device=DEVICE))

    def time_us(*stages):
        timeline = Timeline([job._replace(graph=job.graph._replace(stages=stages))])
        return 1e3 * timeline.metrics(constants)["step_ms"][0]

    return time_us


@pytest.fixture
def alone_us(constants):
    gemm_us, copy_us = KernelTable([GEMM, COPY], load_device(DEVICE), "step").time_us(constants)
    return {GEMM: gemm_us, COPY: copy_us}


def test_calls_repeats_and_stages_add_up(step_us, alone_us):
    first, second = Stage("forward", [Launch(GEMM, "up", 3)], 2), Stage("backward", [Launch(COPY, "offload", 5)])
    assert step_us(first, second) == pytest.approx(2 * 3 * alone_us[GEMM] + 5 * alone_us[COPY])


@pytest.mark.parametrize("copies", [0.1, 1, 10])
def test_overlap_takes_longer_than_either_part_and_less_than_both(step_us, alone_us, copies):
    time_us = step_us(Stage("forward", [Launch(GEMM, "up")], overlapped=[Launch(COPY, "offload", copies)]))
    parts = (alone_us[GEMM], copies * alone_us[COPY])
    assert max(parts) < time_us < max(parts) + 0.9 * min(parts)


def test_the_slower_of_the_host_and_the_device_sets_the_pace(step_us, alone_us, constants):
    level = alone_us[GEMM] / constants["dispatch_us"]
    device_bound, host_bound = (
        step_us(Stage("forward", [Launch(GEMM, "up")], queued={"dispatch_us": level * ratio})) for ratio in (0.1, 10)
    )
    assert device_bound == pytest.approx(alone_us[GEMM], rel=0.01)
    assert host_bound == pytest.approx(10 * alone_us[GEMM], rel=0.01)


def test_blocking_host_work_is_never_hidden(step_us, alone_us, constants):
    stage = Stage("forward", [Launch(GEMM, "up")], blocking={"dispatch_us": 2})
    assert step_us(stage) == pytest.approx(alone_us[GEMM] + 2 * constants["dispatch_us"])


def test_a_tiny_eager_step_takes_the_hosts_time_whatever_its_length(model_file):
    short, long = (predict(Train(model=model_file(m.LLAMA), device=DEVICE, seq=seq)).step_ms for seq in (8, 32))
    assert long == pytest.approx(short, rel=0.03)


def test_training_throughput_counts_every_gpu_and_micro_step(model_file):
    result = predict(Train(model=model_file(m.LLAMA), device=DEVICE, gpus=2, batch=3, seq=512, accumulation=5))
    assert result.tokens_per_s == pytest.approx(2 * 3 * 512 * 5 / (result.step_ms / 1e3))


@pytest.mark.parametrize("engine", ["vllm", "sglang", "transformers", "native"])
def test_a_request_is_its_first_token_and_then_one_step_for_each_other(model_file, engine):
    result = predict(Generate(model=model_file(m.LLAMA), device=DEVICE, engine=engine, batch=4, new_tokens=11))
    assert result.total_ms == pytest.approx(result.ttft_ms + 10 * result.tpot_ms)
    assert result.tokens_per_s == pytest.approx(4 / (result.tpot_ms / 1e3))


def test_kernels_sized_as_arrays_cost_what_they_do_one_by_one(constants):
    """The other tests here read a graph's launches as a list, which the timeline itself never does."""
    cases = [
        Train(model="llama-3.2-1b", batch=3, seq=700, loss="chunked", checkpointing=True),
        Train(model="llama-3.2-1b", batch=1, seq=300, method="qlora", gpus=2),
        Train(model="qwen3-30b-a3b", engine="megatron", gpus=8, tensor_parallel=2, expert_parallel=4, seq=512),
        Generate(model="mixtral-8x7b", gpus=4, batch=9, prompt=3000),
        Generate(model="gemma-3-1b", engine="transformers", batch=2, prompt=900, quantization="int4"),
    ]
    jobs = [prepare(case.replace(device=DEVICE)) for case in cases]
    spelled_out = [
        job._replace(graph=job.graph._replace(stages=[s._replace(launches=list(s.launches)) for s in job.graph.stages]))
        for job in jobs
    ]
    as_arrays, one_by_one = (Timeline(each).stage_times(constants).total for each in (jobs, spelled_out))
    assert as_arrays == pytest.approx(one_by_one, rel=1e-9)
