"""The cpp backend's kernels and the engine's own operators, on awkward shapes."""

import re
from types import SimpleNamespace

import pytest
import torch

from steptime import Op, SteptimeError
from steptime.runtime import triton_launch
from steptime.runtime.check import DTYPES, ROUNDING, Trial, mismatch
from steptime.runtime.cpp import kernels as cpp_kernels
from steptime.runtime.native import indexing, quantized
from steptime.runtime.native.kernels import ENGINE_KERNELS
from steptime.runtime.operators.attention import attention
from steptime.runtime.operators.dequant import pack_int4
from steptime.runtime.registry import definitions

ROWS = [{"rows": 1, "cols": 1}, {"rows": 5, "cols": 75}]
SHAPES = {
    **dict.fromkeys(("copy", "add", "swiglu", "rms_norm"), ROWS),
    "rope": [{"rows": 3, "cols": 2}, {"rows": 5, "cols": 384}],
    "dequant": [{"rows": 1, "cols": 32}, {"rows": 7, "cols": 288}],
    "gemv": [{"n": 1, "k": 1}, {"m": 3, "n": 51, "k": 203}, {"m": 2, "n": 293, "k": 70}],
    "gemm": [{"m": 1, "n": 1, "k": 1}, {"m": 283, "n": 157, "k": 531}, {"m": 5, "n": 18, "k": 16, "layout": "tn"}],
    "attention": [
        {"heads": 1, "head_dim": 3, "q_len": 1},
        {"batch": 2, "heads": 14, "kv_heads": 2, "head_dim": 64, "q_len": 1, "kv_len": 9},
        {"batch": 2, "heads": 6, "kv_heads": 2, "head_dim": 76, "q_len": 5, "kv_len": 43},
        {"heads": 2, "head_dim": 128, "q_len": 9, "kv_len": 7, "causal": False},
        {"batch": 2, "heads": 6, "kv_heads": 2, "head_dim": 21, "q_len": 107},
        {"heads": 1, "head_dim": 128, "q_len": 17, "kv_len": 101, "causal": False},
    ],
}
QUANTIZERS = {"gemv_int8": quantized.quantize_int8, "gemv_int4": pack_int4}


def expanded(levels, scales):
    if levels.dtype == torch.int8:
        return levels.double() * scales[:, None]
    return definitions()["dequant"].reference(levels, scales.double())


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def kernel_of(request):
    def kernel_of(backend, op):
        if backend == "cpp":
            request.getfixturevalue("cpp")
            return cpp_kernels.BACKEND.kernels[op]
        if backend == "triton":
            pytest.importorskip("triton")
        return ENGINE_KERNELS[backend][op]

    torch.manual_seed(0)
    return kernel_of


@pytest.mark.parametrize("op", sorted(cpp_kernels.BACKEND.kernels.keys() & definitions().keys()))
def test_cpp_operators_pass_the_librarys_check(cpp, threads, op):
    for shape in SHAPES[op]:
        for precision in DTYPES:
            trial = Trial(definitions()[op], Op(op=op, precision=precision, **shape), torch.device("cpu"))
            assert trial.fault(cpp_kernels.BACKEND.kernels[op](*trial.inputs())) is None, (shape, precision)


@pytest.mark.parametrize("window", [None, 1, 6, 100])
def test_cpp_attention_follows_lengths_and_windows(cpp, threads, window):
    torch.manual_seed(0)
    q, (k, v), lengths = 30 * torch.randn(3, 2, 4, 16), torch.randn(2, 3, 2, 21, 16), torch.tensor([2, 21, 9])
    actual = cpp_kernels.attention(q, k, v, lengths, window=window)
    torch.testing.assert_close(actual, attention(q, k, v, lengths, window=window), atol=1e-4, rtol=0)


@pytest.mark.parametrize("window", [None, 1, 6, 50])
def test_cpp_attention_over_many_queries_follows_lengths_windows_and_strides(cpp, threads, window):
    torch.manual_seed(0)
    q, lengths = 30 * torch.randn(3, 70, 8, 16)[:, :, :6], torch.tensor([70, 150, 97])
    k, v = torch.randn(2, 3, 150, 2, 16).transpose(2, 3)
    expected = attention(q.double(), k.double(), v.double(), lengths, window=window)
    actual = cpp_kernels.attention(q, k, v, lengths, window=window)
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=0)


def test_cpp_attention_keeps_an_overflow_in_its_own_query(cpp):
    q, cache = torch.ones(1, 20, 1, 8), torch.ones(1, 1, 20, 8)
    q[0, 3, 0, 0] = torch.nan
    assert cpp_kernels.attention(q, cache, cache).isnan().any(-1).flatten().nonzero().tolist() == [[3]]


def test_cpp_swiglu_survives_extreme_gates(cpp):
    gate = torch.tensor([-1e4, -100, 0, 100, 1e4, torch.nan])
    expected = torch.nn.functional.silu(gate)
    torch.testing.assert_close(cpp_kernels.swiglu(gate, torch.ones(6)), expected, equal_nan=True)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("backend", ["torch", "triton", "cpp", "reference"])
@pytest.mark.parametrize("op", QUANTIZERS)
def test_quantised_products_equal_products_with_the_expanded_weights(kernel_of, op, backend, precision):
    kernel = kernel_of(backend, op)
    for m, n, k in [(1, 3, 32), (3, 21, 96), (1, 7, 2080), (2, 147, 288), *([(2, 5, 37)] if op == "gemv_int8" else [])]:
        x = torch.randn(m, 1, k + 8).to(DTYPES[precision])[..., :k]
        levels, scales = QUANTIZERS[op](torch.randn(n, k).to(x.dtype))
        actual = kernel(x, levels, scales)
        assert actual.dtype == x.dtype
        assert mismatch(actual, x.double() @ expanded(levels, scales).T, max(ROUNDING[precision], 3e-4)) is None


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("bits", [8, 4])
def test_cpp_multiplies_many_rows_by_quantised_weights(kernel_of, threads, bits, precision):
    """The shapes end inside a panel, a strip and a block, and rows of x differ 1,000 times in size."""
    for m, n, k in [(1, 1, 32), (39, 50, 576), (283, 157, 1120), *([(17, 7, 549)] if bits == 8 else [])]:
        sizes = torch.logspace(-2, 1, m).unsqueeze(1)
        x = (torch.randn(m, k) * sizes).to(DTYPES[precision])
        levels, scales = QUANTIZERS[f"gemv_int{bits}"]((torch.randn(n, k) * torch.rand(n, 1).add(1)).to(x.dtype))
        actual = kernel_of("cpp", f"gemm_int{bits}")(x, levels, scales)
        expected = x.double() @ expanded(levels, scales).T
        assert actual.dtype == x.dtype
        assert mismatch(actual / sizes, expected / sizes, max(ROUNDING[precision], 3e-4)) is None


@pytest.mark.parametrize("level", [-128, 127])
def test_cpp_int8_sums_do_not_overflow_at_the_extremes(kernel_of, level):
    x, levels = torch.ones(17, 4096), torch.full((7, 4096), level, dtype=torch.int8)
    actual = kernel_of("cpp", "gemm_int8")(x, levels, torch.ones(7))
    torch.testing.assert_close(actual, torch.full((17, 7), 4096.0 * level))


def test_cpp_rounds_activations_more_finely_than_bf16_even_beside_an_outlier(kernel_of):
    x, weights = torch.randn(20, 2048), quantized.quantize_int8(torch.randn(64, 2048))
    x[:, 0] = 1000
    exact = x.double() @ expanded(*weights).T
    assert (kernel_of("cpp", "gemm_int8")(x, *weights) - exact).norm() < (exact.bfloat16() - exact).norm() / 3


def test_int8_is_within_half_a_step_and_keeps_a_row_of_zeros():
    weight = torch.randn(4, 50, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0], [1e-3], [1], [1e3]])
    levels, scales = quantized.quantize_int8(weight)
    assert levels.abs().amax(1).tolist() == [0, 127, 127, 127]
    assert ((levels * scales[:, None] - weight).abs() <= scales[:, None] * 0.501).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("op", ["gemv_int4", "gemm_int4", "gemm_int8"])
def test_cpp_does_not_hide_an_overflow_when_it_rounds_activations(kernel_of, op, bad):
    x = torch.zeros(2, 64)
    x[0, 5] = bad
    out = kernel_of("cpp", op)(x, *QUANTIZERS[op.replace("gemm", "gemv")](torch.ones(3, 64)))
    assert not out[0].isfinite().any()
    assert out[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("backend", ["torch", "triton", "cpp"])
def test_store_kv_writes_each_token_to_its_own_slot_and_nowhere_else(kernel_of, backend):
    kernel = kernel_of(backend, "store_kv")
    k, v = torch.randn(2, 3, 9, 10).bfloat16()[:, :, 3:].chunk(2, dim=2)
    positions = torch.tensor([[0, 1, 2], [6, 4, 5]])
    caches = torch.randn(2, 2, 3, 7, 10).bfloat16()
    expected = caches.clone()
    for sequence, slots in enumerate(positions):
        for token, slot in enumerate(slots):
            expected[:, sequence, :, slot] = torch.stack((k[sequence, token], v[sequence, token]))
    kernel(*caches, k, v, positions)
    assert torch.equal(caches, expected)


def test_cpp_reads_no_memory_that_its_arguments_do_not_cover(cpp):
    rows = cpp_kernels.gather(torch.ones(3, 4), torch.tensor([-1, 2, 3]))
    assert rows.isnan().all(1).tolist() == [True, False, True]
    for weight in (torch.ones(4, 7), torch.ones(4, 8).half(), torch.ones(4, 8, device="meta")):
        with pytest.raises(SteptimeError, match=r"backend cpp expected torch.float32 \[4, 8\] on the CPU"):
            cpp_kernels.gemv(torch.ones(1, 8), weight)
    with pytest.raises(SteptimeError, match="takes fp32, bf16 or fp16"):
        cpp_kernels.copy(torch.ones(2).double())


@pytest.mark.parametrize("batch", [1, 4])
def test_the_engines_triton_kernels_compile_for_sm_90_with_wide_loads(monkeypatch, batch):
    triton = pytest.importorskip("triton")
    if triton.knobs.runtime.interpret:
        pytest.skip("TRITON_INTERPRET turns the compiler off")
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: "sm_90", get_current_stream=lambda device: 0
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled = []

    def compile_launch(kernel, grid, *arguments, **settings):
        compiled.append(kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **settings))

    monkeypatch.setattr(triton_launch, "_interpret", compile_launch)
    with torch.device("meta"):
        x, weight = torch.empty(batch, 1, 4096).bfloat16(), torch.empty(6144, 4096).bfloat16()
        for op, quantize in QUANTIZERS.items():
            ENGINE_KERNELS["triton"][op](x, *quantize(weight))
        cache, new = torch.empty(batch, 8, 640, 128).bfloat16(), x.view(batch, 1, 32, 128)[:, :, :8]
        indexing.triton_store_kv(cache, cache, new, new, torch.empty(batch, 1).long())
    assert len(compiled) == 3
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert re.search(r"ld\.global\.v4", kernel.asm["ptx"])
        assert not re.search(r"ld\.global\.[bu]8", kernel.asm["ptx"])
