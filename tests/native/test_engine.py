"""Recording and replaying a step, choosing kernels, and sampling."""

import gc
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from steptime import SteptimeError
from steptime.runtime import triton_launch
from steptime.runtime.cpp import kernels as cpp_kernels
from steptime.runtime.cpp.library import CallTape
from steptime.runtime.native import decoder
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.huge_pages import HugePages
from steptime.runtime.native.kernels import choose, load_kernels
from steptime.runtime.native.sampling import Sampling

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SAMPLED = Sampling(temperature=0.8, top_k=50, top_p=0.9, seed=1)


class Log(TorchDispatchMode):
    """Each operator and launch with all that a CUDA graph would freeze: shapes, strides and host values."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, name, *arguments):
        def frozen(value):
            if not isinstance(value, torch.Tensor):
                return value
            assert value.is_meta, f"{name} takes a tensor from the host"
            return value.shape, value.stride(), value.storage_offset(), value.dtype

        self.calls.append((name, tree_map(frozen, arguments)))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.note(func.__name__, args, kwargs)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("sampling", [Sampling(), SAMPLED])
@pytest.mark.parametrize(
    ("backend", "quantization"), [("torch", "none"), ("triton", "none"), ("triton", "int8"), ("triton", "int4")]
)
def test_a_step_can_be_captured_as_a_cuda_graph(save_model, load, monkeypatch, backend, quantization, sampling):
    """Meta tensors have no values, so any wait for the device raises. Then every step must make the same calls."""
    pytest.importorskip("triton")
    folder, _ = save_model(model_type="qwen3", head_dim=16, attention_bias=True, num_hidden_layers=1)
    model = load(folder, torch.bfloat16, quantization, "meta")
    engine = NativeEngine(model, 2, 100, backend=backend, sampling=sampling)
    log = Log()
    monkeypatch.setattr(
        triton_launch, "_interpret", lambda kernel, *rest, **more: log.note(kernel.__name__, rest, more)
    )
    state = [engine.tokens, *engine.cache.keys, *engine.cache.values]
    steps = []
    for prompt in ([1], [1] * 70):
        engine.prefill([prompt, [2]])
        for _ in range(2):
            log.calls = []
            with log:
                engine.step()
            steps.append(log.calls.copy())
    assert steps == [steps[0]] * 4
    assert ("_store_kv_kernel" if backend == "triton" else "scatter_.src") in dict(steps[0])
    assert list(map(id, state)) == list(map(id, [engine.tokens, *engine.cache.keys, *engine.cache.values]))
    with pytest.raises((RuntimeError, NotImplementedError)):
        engine.tokens.tolist()


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("fields", [{"model_type": "qwen2"}, {"model_type": "qwen3", "head_dim": 32}])
def test_on_a_cpu_a_step_is_one_tape(cpp, save_model, load, fields, quantization):
    model = load(save_model(**fields)[0], quantization=quantization)
    taped, eager = NativeEngine(model, 3, 30), NativeEngine(model, 3, 30, backend="torch")
    assert (taped.mode, eager.mode) == ("tape", "eager")
    # The shorter prompts come second, so they would see what the first left in the cache.
    for prompts in ([[5] * 12] * 3, [[1, 2, 3], [4], [5, 6]]):
        assert list(taped.generate(prompts, 10)) == list(eager.generate(prompts, 10))


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize(
    ("fields", "recorded"),
    [
        ({"model_type": "qwen3", "head_dim": 32, "attention_bias": True}, 1),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}, 2),
    ],
)
def test_a_short_prefill_repeats_one_layers_tape(cpp, save_model, load, monkeypatch, fields, recorded, quantization):
    model = load(save_model(num_hidden_layers=5, **fields)[0], quantization=quantization)
    taped, eager = (NativeEngine(model, 2, 30, backend="cpp") for _ in range(2))
    prompts, launched, launch = [list(range(21)), [7, 8]], [], cpp_kernels.launch
    monkeypatch.setattr(cpp_kernels, "launch", lambda name, *rest: (launched.append(name), launch(name, *rest)))
    taped.prefill(prompts)
    # The last layer is not on a tape, since it finishes only each prompt's last token.
    assert launched.count("swiglu") == recorded + 1
    monkeypatch.setattr("steptime.runtime.native.engine.TAPED_TOKENS", 0)
    eager.prefill(prompts)
    assert launched.count("swiglu") == recorded + 1 + 5
    assert torch.equal(taped.logits, eager.logits)
    assert all(map(torch.equal, taped.cache.keys + taped.cache.values, eager.cache.keys + eager.cache.values))


def test_a_prefill_runs_every_layer_itself_when_the_tape_missed_an_operator(cpp, folder, load, monkeypatch):
    model = load(folder)
    expected = list(NativeEngine(model, 1, 30, backend="torch").generate([[1, 2, 3]], 5))
    monkeypatch.setitem(cpp_kernels.BACKEND.kernels, "add", torch.add)
    assert list(NativeEngine(model, 1, 30, backend="cpp").generate([[1, 2, 3]], 5)) == expected


def test_one_torch_operator_turns_the_tape_off(cpp, folder, load):
    assert NativeEngine(load(folder), 1, 4, backend="swiglu:torch").mode == "eager"


def test_a_tape_replays_on_new_values_and_refuses_if_it_missed_a_copy(cpp):
    x, whole, partial = torch.ones(2, 3), CallTape(), CallTape()
    with whole.record():
        out = cpp_kernels.add(cpp_kernels.add(x, x), x[:1])
    x.fill_(2)
    whole.replay()
    assert out.tolist() == [[6] * 3] * 2
    with partial.record(), torch.inference_mode():
        cpp_kernels.copy(x.T)
    with pytest.raises(RuntimeError, match="the tape lacks"):
        partial.replay()


def test_a_full_cache_and_bad_prompts_are_refused(folder, load):
    engine = NativeEngine(load(folder), 1, 4)
    assert len(list(engine.generate([[1, 2]], 3))) == 3
    with pytest.raises(SteptimeError, match="room in the cache"):
        engine.step()
    for prompts in ([[]], [[1] * 5], [[1], [1]], [[258]], [[-1]]):
        with pytest.raises(SteptimeError, match=r"1 prompts of 1 to 4 tokens|vocabulary of 258"):
            engine.prefill(prompts)


@pytest.fixture
def toolchain(monkeypatch, tmp_path):
    """What Triton builds its launcher with, whether or not this machine has it."""
    if pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("TRITON_INTERPRET turns the compiler off")
    (tmp_path / "gcc").touch(mode=0o700)
    (tmp_path / "Python.h").touch()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(triton_launch, "sysconfig", SimpleNamespace(get_path=lambda *_: tmp_path))
    return tmp_path


@pytest.mark.parametrize(("file", "cause"), [("gcc", "needs a C compiler"), ("Python.h", "needs Python's headers")])
def test_a_gpu_falls_back_to_torch_where_triton_cannot_build_its_launcher(toolchain, file, cause):
    (toolchain / file).unlink()
    choice = choose(None, CUDA)
    assert (choice.backends, cause in choice.warning) == ({"torch"}, True)
    for backend, compile in (("triton", False), ("compile", False), (None, True)):
        with pytest.raises(SteptimeError, match=cause):
            choose(backend, CUDA, compile=compile)
    assert "triton" in choose("triton", CPU).backends


def test_a_gpu_takes_triton_between_cublas_products(toolchain):
    choice = choose(None, CUDA)
    in_torch = {"add", "gemm", "gemm_int8", "gemm_int4", "gemv", "gather"}
    assert {op for op, name in choice.decode.items() if name == "torch"} == in_torch
    assert choice.prefill == choice.decode | {"attention": "torch"}


@pytest.mark.parametrize(("capability", "in_torch"), [("AVX2", set()), ("AVX512", {"gemm", "attention"})])
def test_a_cpu_prefills_with_cpp_except_where_torch_has_wider_floats(cpp, monkeypatch, capability, in_torch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert {op for op, name in choose(None, CPU).prefill.items() if name != "cpp"} == in_torch


def test_named_backends_override_the_defaults_and_reach_the_engines_own_operators(cpp):
    pytest.importorskip("triton")
    decode = choose("rms_norm:triton+gemv:torch", CPU).decode
    assert [decode[op] for op in ("rms_norm", "gemv", "gemv_int4", "rope")] == ["triton", "torch", "torch", "cpp"]
    assert choose("torch", CPU).backends == {"torch"}
    with pytest.raises(SteptimeError, match="backend cpp runs on cpu, not on cuda"):
        choose("cpp", CUDA)
    with pytest.raises(SteptimeError, match="cannot see into cpp"):
        choose("gemv:cpp", CPU, compile=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.0, 0.3, 0.2]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 9 / 30, 4 / 30]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7, 0]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.75}, [0, 4 / 9, 0, 3 / 9, 2 / 9]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
    ],
)
def test_sampling_gives_each_token_its_share(settings, expected):
    draws = torch.arange(1000).unsqueeze(1) / 1000
    logits = torch.tensor([0.1, 0.4, 0.0, 0.3, 0.2]).log().expand(1000, -1)
    shares = Sampling(**settings).choose(logits, draws).flatten().bincount(minlength=5) / 1000
    assert shares.tolist() == pytest.approx(expected, abs=0.002)


def test_a_seed_repeats_and_sequences_sample_apart(folder, load):
    model = load(folder)

    def sample(seed):
        engine = NativeEngine(model, 2, 20, sampling=Sampling(temperature=1, seed=seed))
        return list(zip(*engine.generate([[1, 2]] * 2, 18), strict=True))

    assert sample(1) == sample(1)
    assert len({*sample(1), *sample(2), *sample(None), *sample(None)}) == 8


def test_weights_on_huge_pages_keep_their_values_and_outlive_the_arena():
    originals = [torch.randn(3, 5), torch.arange(7, dtype=torch.int8), torch.randn(4, 6).bfloat16().T]
    placed = list(map(HugePages().place, originals))
    gc.collect()
    assert all(map(torch.equal, placed, originals))
    assert [tensor.data_ptr() % 64 for tensor in placed] == [0, 0, 0]


def test_the_first_engine_of_a_process_is_freed_without_the_collector(cpp):
    """A lazy import inside torch can keep the frames that called it."""
    script = """
import gc, torch, weakref
from steptime.runtime.native import checkpoint, config, engine, weights
from steptime.spec.models.load import load_config
gc.disable()
cpu, fields = torch.device("cpu"), load_config("smollm2-135m") | {"num_hidden_layers": 1, "vocab_size": 8}
model = weights.load_model(config.decoder_config(fields), checkpoint.RandomCheckpoint(cpu), cpu, torch.float32)
assert engine.NativeEngine(model, 1, 4).mode == "tape"
model = weakref.ref(model)
assert model() is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_prefill_runs_the_last_mlp_only_on_each_prompts_last_token(save_model, load, layers):
    model = load(save_model(num_hidden_layers=layers)[0])
    ops, rows = load_kernels(choose("torch", CPU).prefill, CPU), []
    counting = ops._replace(swiglu=lambda gate, up: (rows.append(gate[..., 0].numel()), ops.swiglu(gate, up))[1])
    tokens, positions, ends = torch.arange(40).view(2, 20), torch.arange(20).repeat(2, 1), torch.tensor([19, 24])
    caches = [decoder.new_cache(model, 2, 20) for _ in range(2)]
    every = decoder.hidden_states(model, ops, caches[0], tokens, positions)
    wanted = decoder.hidden_states(model, counting, caches[1], tokens, positions, wanted=ends)
    assert rows == [40] * (layers - 1) + [2]
    torch.testing.assert_close(wanted, every[[0, 1], [19, 4]])
    torch.testing.assert_close(caches[0], caches[1])
