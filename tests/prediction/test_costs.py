from typing import NamedTuple

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from steptime import SteptimeError, expand, predict_cases
from steptime.ops.attention import FusedAttention
from steptime.ops.collective import Collective, HostCopy
from steptime.ops.gemm import Gemm
from steptime.ops.roofline import roofline_us
from steptime.ops.stream import Stream
from steptime.prediction.cost.table import KernelTable
from steptime.prediction.profile import load_profile
from steptime.spec.device import Device, all_devices, load_device

CPU = Device(
    name="cpu", type="cpu", generation="cpu", fp32_tflops=0.2, fp16_tflops=0.1, memory_mib=8000, memory_gbps=30, sms=2,
    l2_mb=32,
)  # fmt: skip
GPUS = [device for device in all_devices() if device.supports("fp16")]
timers = st.sampled_from(["graph", "cold", "ncu", "step"])
dtypes = st.sampled_from(["fp16", "fp32"])
widths = st.integers(1, 4096).map(lambda size: 8 * size)
gemms = st.builds(
    Gemm, widths, widths, widths, dtypes, st.sampled_from(["nt", "nn", "tn"]), st.sampled_from([1, 8]),
    st.sampled_from([None, "int4"]), own_weight_size=st.none(),
)  # fmt: skip
attentions = st.builds(
    FusedAttention, st.integers(1, 256), st.sampled_from([8, 32, 64]), st.sampled_from([1, 8]),
    st.sampled_from([64, 80, 128, 256]), st.sampled_from([1, 2, 100, 2048]), st.integers(4096, 30000), dtypes,
    causal=st.booleans(), window=st.sampled_from([None, 1024]), backward=st.booleans(),
    kernel=st.sampled_from(["flash2", "flash3", "cudnn", "efficient", "serving"]), v_dim=st.none(),
    kv_dtype=st.sampled_from([None, "fp8"]),
)  # fmt: skip
sizes = st.integers(1, 10**10)
streams = st.builds(Stream, sizes, st.sampled_from(["contiguous", "strided", "reduction"]), st.just(0.0))
collectives = st.builds(
    Collective, st.sampled_from(["all_reduce", "all_gather", "all_to_all", "send"]), sizes, st.sampled_from([2, 4, 8]),
    st.sampled_from([1, 2]), st.sampled_from(["nccl", "custom"]), fanout=st.sampled_from([1, 8]),
    exposed_by=st.sampled_from([None, "tp_exposed_share"]), spanned_nodes=st.sampled_from([0, 4]),
)  # fmt: skip
SIZES = {Gemm: ["m", "n", "k", "batch"], FusedAttention: ["batch", "heads", "head_dim", "q_len", "kv_len"]}


def times(device, *operators, timer="step"):
    device = load_device(device) if isinstance(device, str) else device
    return KernelTable(operators, device, timer).time_us(load_profile().constants(device, None))


@pytest.mark.parametrize("operators", [gemms, attentions, streams, collectives, st.builds(HostCopy, sizes)])
@given(data=st.data(), device=st.sampled_from([*GPUS, CPU]), timer=timers)
def test_more_work_never_takes_less_time(operators, data, device, timer):
    op = data.draw(operators)
    larger = [op._replace(**{size: 2 * getattr(op, size)}) for size in SIZES.get(type(op), ["bytes"])]
    larger += [op._replace(**{size: 8 + getattr(op, size)}) for size in SIZES.get(type(op), ["bytes"])]
    base, *others = times(device, op, *larger, timer=timer)
    assert min(others) >= base * (1 - 1e-9)


@given(gemms | attentions | streams, st.sampled_from(GPUS), timers)
def test_only_data_in_l2_beats_the_datasheet(op, device, timer):
    assume(op.bytes > device.l2_mb * 2**20)
    assert times(device, op, timer=timer)[0] >= roofline_us(op, device) * (1 - 1e-9)


BIG = Gemm(4096, 4096, 4096, "bf16")
PREFILL = FusedAttention(4, 32, 8, 128, 4096, 4096, "bf16")
REDUCE = Collective("all_reduce", 2**16, 8)


@pytest.mark.parametrize(
    ("fast", "slow", "least_ratio"),
    [
        (BIG._replace(dtype="fp8"), BIG, 1.3),
        (BIG, BIG._replace(dtype="tf32"), 1.7),
        (BIG._replace(dtype="tf32"), BIG._replace(dtype="fp32"), 5),
        (BIG, BIG._replace(n=4095), 1.3),
        (BIG._replace(m=1, weight_dtype="int4"), BIG._replace(m=1), 1.5),
        (PREFILL._replace(kernel="serving"), PREFILL, 1.4),
        (PREFILL, PREFILL._replace(kernel="efficient"), 1.3),
        (PREFILL, PREFILL._replace(backward=True), 2.4),
        (PREFILL, PREFILL._replace(causal=False), 1.7),
        (PREFILL._replace(window=256), PREFILL, 3),
        (PREFILL._replace(q_len=1), PREFILL._replace(q_len=1, kv_heads=32), 2),
        (REDUCE._replace(library="custom"), REDUCE, 2),
        (REDUCE._replace(bytes=2**30), REDUCE._replace(bytes=2**30, nodes=2), 1.2),
    ],
)
def test_each_field_counts(fast, slow, least_ratio):
    quick, long = times("h100-sxm", fast, slow)
    assert long > least_ratio * quick


def test_a_bridge_joins_only_pairs():
    pair, four = times("h100-nvl", *(Collective("all_reduce", 2**28, gpus) for gpus in (2, 4)))
    assert four > 4 * pair


def test_a_warm_cache_and_a_boost_clock_show():
    small, large = Stream(2**23), Gemm(8192, 8192, 8192, "bf16")
    assert times("l40s", small, timer="cold") > 1.5 * times("l40s", small, timer="graph")
    assert times("rtx-3090", large, timer="ncu") > 1.1 * times("rtx-3090", large, timer="graph")


def test_bounds_name_the_limit_in_the_order_given():
    operators = [BIG, Stream(8), REDUCE._replace(bytes=2**30), BIG._replace(m=1), REDUCE._replace(bytes=8), BIG]
    device = load_device("a100-sxm-80gb")
    bounds = KernelTable(operators, device, "step").bounds(load_profile().constants(device, None))
    assert bounds == ["compute", "launch", "link", "memory", "latency", "compute"]


def test_an_operator_with_no_cost_is_an_error():
    class Sort(NamedTuple):
        bytes: int

    with pytest.raises(SteptimeError, match="Sort has no cost model"):
        times("l40s", Sort(8))


@pytest.mark.parametrize("shape", [{"n": 16, "k": 4096}, {"n": 14336, "k": 16}])
def test_an_adapters_thin_fp32_gemm_is_faster_on_a_newer_gpu(shape):
    cases = expand(kind="op", op="gemm", precision="fp32", m=4096, device=["a100-sxm-80gb", "h100-sxm"], **shape)
    older, newer = predict_cases(cases)
    assert newer.time_us < 0.8 * older.time_us
