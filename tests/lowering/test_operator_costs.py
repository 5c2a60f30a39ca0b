"""The time of single operators, against what the hardware's figures imply."""

import pytest

from steptime.ops.attention import FusedAttention
from steptime.ops.collective import Collective, HostCopy
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Stream
from steptime.prediction.cost.table import KernelTable
from steptime.prediction.profile import load_profile
from steptime.spec.device import load_device

# NVIDIA's A100 SXM 80GB datasheet. Links are in one direction.
SMS, FLOPS_PER_US, DRAM_BYTES_PER_US, NVLINK_BYTES_PER_US, PCIE_BYTES_PER_US = 108, 312e6, 2039e3, 300e3, 32e3


def times_us(*operators, timer="step"):
    device = load_device("a100-sxm-80gb")
    return KernelTable(operators, device, timer).time_us(load_profile().constants(device, None))


def test_a_large_gemm_runs_near_the_tensor_peak():
    (time_us,) = times_us(Gemm(8192, 8192, 8192, "bf16"))
    assert 0.65 < 2 * 8192**3 / FLOPS_PER_US / time_us < 1


def test_one_tile_more_than_a_wave_costs_far_more_than_its_share():
    """NVIDIA's Matrix Multiplication Background, figure 8: 9 by 12 tiles of 256 x 128 fill the SMs exactly."""
    nearly_full, full, over = times_us(*(Gemm(2304, n, 4096, "bf16") for n in (1528, 1536, 1544)), timer="ncu")
    assert SMS == (2304 // 256) * (1536 // 128)
    # Each step of 8 columns is 0.5% more work.
    assert full < 1.01 * nearly_full
    assert 1.1 * full < over < 2 * full


@pytest.mark.parametrize(("weight_dtype", "size"), [(None, 2), ("int8", 1)])
def test_a_one_row_gemm_takes_the_time_to_read_its_weights(weight_dtype, size):
    (time_us,) = times_us(Gemm(1, 32768, 16384, "bf16", weight_dtype=weight_dtype))
    assert 0.55 < 32768 * 16384 * size / DRAM_BYTES_PER_US / time_us < 1


def test_a_long_stream_runs_near_the_dram_rate_and_a_tiny_one_costs_a_launch():
    long, tiny = times_us(Stream(4e9), Stream(64))
    assert 0.75 < 4e9 / DRAM_BYTES_PER_US / long < 1
    assert 1 < tiny < 6


def test_long_attention_reaches_the_rates_of_flash_attention_2():
    """Dao 2023, section 4.1: about half of an A100's peak and at most 73%, with 2.5 times the FLOPs in backward."""
    op = FusedAttention(2, 16, 16, 128, 8192, 8192, "bf16")
    forward, backward, unmasked = times_us(op, op._replace(backward=True), op._replace(causal=False))
    assert 0.4 < 2 * 16 * (8192**2 / 2) * 4 * 128 / FLOPS_PER_US / forward < 0.73
    assert 2.5 <= backward / forward < 3.3
    assert unmasked / forward == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("kernel", ["flash2", "serving"])
def test_decode_attention_takes_the_time_to_read_each_kv_head_once(kernel):
    (time_us,) = times_us(FusedAttention(64, 32, 8, 128, 1, 8192, "bf16", kernel=kernel))
    assert 0.45 < 64 * 8192 * 8 * 2 * 128 * 2 / DRAM_BYTES_PER_US / time_us < 1


@pytest.mark.parametrize("gpus", [2, 4, 8])
@pytest.mark.parametrize(("name", "passes"), [("all_gather", 1), ("reduce_scatter", 1), ("all_reduce", 2)])
def test_a_ring_sends_all_but_its_own_share_in_each_pass(name, passes, gpus):
    op = Collective(name, 2**32, gpus)
    sent = passes * 2**32 * (gpus - 1) / gpus
    assert op.bus_bytes == sent
    assert 0.5 < sent / NVLINK_BYTES_PER_US / times_us(op)[0] < 1


def test_a_small_all_reduce_waits_for_each_hop():
    two, four, eight = times_us(*(Collective("all_reduce", 8, gpus) for gpus in (2, 4, 8)))
    # A ring has 2 (n - 1) hops: 2, 6 and 14.
    assert (eight - four) / (four - two) == pytest.approx((14 - 6) / (6 - 2), rel=0.02)


def test_between_nodes_the_network_sets_the_pace():
    one_node, two_nodes = times_us(Collective("all_reduce", 2**30, 2, 1), Collective("all_reduce", 2**30, 2, 2))
    # Each of the two sends the buffer's size, through an adapter of 100 to 400 Gb/s.
    assert 2**30 / 50e3 < two_nodes < 2**30 / 10e3
    assert two_nodes > 3 * one_node


def test_an_all_to_all_shares_no_adapter():
    gather, exchange = times_us(*(Collective(op, 2**32, 16, 2) for op in ("all_gather", "all_to_all")))
    # A node's eight adapters share an all-gather's 15/16 of the buffer. Each sends half of its own GPU's all-to-all.
    assert exchange / gather > 0.9 * (1 / 2) / (15 / 16 / 8)


def test_a_token_for_several_experts_of_one_node_crosses_the_network_once():
    each_row, each_token = times_us(*(Collective("all_to_all", 2**32, 16, 2, fanout=rows) for rows in (1, 8)))
    # Half of a token's eight rows are for the other node, which all but 1 token in 256 reaches.
    assert each_row / each_token == pytest.approx(4 / (255 / 256), rel=0.01)


def test_a_send_moves_its_whole_message():
    # One 200 Gbit/s adapter.
    assert 0.7 < 2**30 / 25e3 / times_us(Collective("send", 2**30, 2, 2))[0] < 1


def test_a_copy_to_the_host_runs_near_the_pcie_rate():
    assert 0.5 < 1e9 / PCIE_BYTES_PER_US / times_us(HostCopy(1e9))[0] < 1


def test_on_hopper_cudnn_and_flash_attention_3_reach_their_published_rates():
    """Shah et al. 2024, figure 5, causal at 16k: FlashAttention-2 335 TFLOP/s, cuDNN 539, FlashAttention-3 640."""
    device, op = load_device("h100-sxm"), FusedAttention(1, 16, 16, 128, 16384, 16384, "bf16")
    operators = [op._replace(kernel=kernel) for kernel in ("flash2", "cudnn", "flash3")]
    times = KernelTable(operators, device, "graph").time_us(load_profile().constants(device, None))
    assert list(op.flops / times / 1e6) == pytest.approx([335, 539, 640], rel=0.2)


def test_on_ampere_they_have_no_newer_instructions_to_use():
    op = FusedAttention(1, 16, 16, 128, 16384, 16384, "bf16")
    flash2, cudnn, flash3 = times_us(*(op._replace(kernel=kernel) for kernel in ("flash2", "cudnn", "flash3")))
    assert flash2 == cudnn == flash3
