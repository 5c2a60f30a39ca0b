"""The shared blocks' kernels as ggml runs them: on the GPU or the CPU, over packed weights, a ubatch at a time."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from steptime.graph.batch import Batch, Sequences
from steptime.graph.blocks.head import sampling_program, trace_final_norm
from steptime.graph.blocks.layer import trace_layer
from steptime.graph.engines.llama_cpp.loaded import SETUP, LayerGroup, LoadedModel
from steptime.graph.engines.llama_cpp.memory import CELL_PADDING
from steptime.graph.graph import Launch
from steptime.graph.launches import Program
from steptime.graph.tape import Tape
from steptime.ops.attention import FusedAttention, visible_pairs
from steptime.ops.gemm import Gemm
from steptime.ops.ggml import Build, GgmlAttention, GgmlCopy, GgmlMatmul, GgmlStream, Packing
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Experts
from steptime.spec.gguf_types import TENSOR_TYPES

# From this many tokens, the GPU multiplies by the CPU's weights too, after copying them (GGML_OP_OFFLOAD_MIN_BATCH).
_LEAST_OFFLOADED_TOKENS = 32
# The most tokens that go to the matrix-vector kernels. Metal keeps routed experts there for longer.
_VECTOR_TOKENS, _METAL_ROUTED_VECTOR_TOKENS = 8, 31
# Of the time that perfectly pipelined GPUs would save, what they do save. An estimate.
_PIPELINE_SHARE = 0.6
_FP32, _FP16 = Packing(4), Packing(2)


class _Site(NamedTuple):
    """Where one group of layers runs in one pass."""

    build: Build
    dense: Packing
    experts_build: Build
    experts: Packing = _FP16
    block: Experts | None = None


def pass_launches(loaded: LoadedModel, batch: Batch, ram_gbps: float | None) -> list[Launch]:
    """For a batch of equal sequences. `ram_gbps` is the bandwidth that the CPU's kernels get, where it is known."""
    ubatch = min(loaded.settings.ubatch, batch.tokens)
    full, rest = divmod(batch.tokens, ubatch)
    cpu = loaded.settings.build._replace(backend="cpu", ram_gbps=ram_gbps)
    launches: list[Launch] = []
    for group in loaded.groups:
        program = _layer_program(loaded.model, group.layer)
        for tokens, passes in ((ubatch, full), (rest, 1)) if rest else ((ubatch, full),):
            site = _site(loaded, group, tokens, cpu)
            kernels = [*_as_ggml(loaded, program.tokenwise(tokens), site, tokens), *_copies(loaded, group, tokens)]
            launches += _repeated(kernels, group.layers * passes)
        site, mixing = _site(loaded, group, ubatch, cpu), list(program.sequencewise(batch))
        kernels = list(_as_ggml(loaded, mixing, site, ubatch))
        for op, _, calls in mixing:
            if isinstance(op, FusedAttention):
                kernels += _repeated(_attention(loaded, op, site.build, batch.groups[0]), calls)
        launches += _repeated(kernels, group.layers)
    build = cpu if loaded.head_gpu is None else loaded.settings.build
    head = _Site(build, loaded.weights.head.packing, build)
    launches += _as_ggml(loaded, _head_program(loaded.model).over(Batch.of(batch.sequences, 1)), head, batch.sequences)
    ubatches = ceil(batch.tokens / ubatch)
    if handovers := max(loaded.gpus_in_use - 1, 0):
        launches.append(Launch(GgmlCopy(4 * ubatch * loaded.model.hidden), "handover", 2 * handovers * ubatches))
    return _repeated(launches, _pipelined_share(loaded.gpus_in_use, ubatches)) if loaded.is_pipelined else launches


def _pipelined_share(gpus: int, ubatches: int) -> float:
    """Of the time that the GPUs would take in turn. A full pipeline takes `ubatches + gpus - 1` slots."""
    return 1 - _PIPELINE_SHARE * (1 - (ubatches + gpus - 1) / (ubatches * gpus))


def _repeated(launches: Iterable[Launch], times: float) -> list[Launch]:
    return [Launch(op, role, calls * times) for op, role, calls in launches]


@lru_cache(maxsize=1024)
def _layer_program(model: Architecture, layer: Layer) -> Program:
    return Program(trace_layer(model, layer, 1, SETUP).forward.records)


@lru_cache(maxsize=1024)
def _head_program(model: Architecture) -> Program:
    tape = Tape(SETUP)
    trace_final_norm(tape, model)
    return Program(tape.forward.records, sampling_program(model, SETUP))


def _is_offloaded(loaded: LoadedModel, tokens: int) -> bool:
    return tokens >= _LEAST_OFFLOADED_TOKENS and loaded.settings.build.backend != "cpu"


def _site(loaded: LoadedModel, group: LayerGroup, tokens: int, cpu: Build) -> _Site:
    gpu, offloaded, block = loaded.settings.build, _is_offloaded(loaded, tokens), group.layer.feed_forward
    return _Site(
        gpu if group.on_gpu or offloaded else cpu,
        group.dense.packing,
        gpu if group.experts_on_gpu or offloaded else cpu,
        group.experts.packing,
        block if isinstance(block, Experts) else None,
    )


def _copies(loaded: LoadedModel, group: LayerGroup, tokens: int) -> Iterator[Launch]:
    """For one layer: the CPU's weights where the GPU runs them, or else the activations to the CPU and back."""
    block = group.layer.feed_forward
    if not _is_offloaded(loaded, tokens):
        if isinstance(block, Experts) and group.on_gpu and not group.experts_on_gpu:
            yield Launch(GgmlCopy(4 * tokens * loaded.model.hidden), "handover", 2)
        return
    if not group.on_gpu:
        yield Launch(GgmlCopy(group.dense.bytes / group.layers), "copy weights")
    if isinstance(block, Experts) and not group.experts_on_gpu:
        yield Launch(GgmlCopy(group.experts.bytes / group.layers, tokens, block.count, block.active), "copy weights")


def _as_ggml(loaded: LoadedModel, launches: Iterable[Launch], site: _Site, tokens: int) -> Iterator[Launch]:
    """Leaves out attention."""
    for op, role, calls in launches:
        if isinstance(op, Gemm):
            yield from _repeated(_unpacked(loaded, _matmul(op, role, site, tokens), role), calls)
        elif not isinstance(op, FusedAttention):
            yield Launch(GgmlStream(site.build, op.bytes), role, calls)


def _unpacked(loaded: LoadedModel, matmul: GgmlMatmul, role: str) -> list[Launch]:
    reads_packed = matmul.by_vector or role == "experts" or not loaded.settings.unpacks_first
    if reads_packed or matmul.packing.size >= _FP16.size:
        return [Launch(matmul, role)]
    moved = matmul.matrices * matmul.outputs * matmul.inputs * (matmul.packing.size + _FP16.size)
    return [Launch(GgmlStream(matmul.build, moved), "dequantize"), Launch(matmul._replace(packing=_FP16), role)]


def _matmul(gemm: Gemm, role: str, site: _Site, tokens: int) -> GgmlMatmul:
    if role == "experts" and site.block:
        most = _METAL_ROUTED_VECTOR_TOKENS if site.experts_build.backend == "metal" else _VECTOR_TOKENS
        count, active = site.block.count, site.block.active
        return GgmlMatmul(site.experts_build, tokens, gemm.n, gemm.k, site.experts, tokens <= most, count, active)
    packing = _FP32 if role in ("router", "scan") else site.dense
    return GgmlMatmul(site.build, gemm.m, gemm.n, gemm.k, packing, gemm.m <= _VECTOR_TOKENS, gemm.batch, gemm.batch)


def _attention(loaded: LoadedModel, op: FusedAttention, build: Build, sequences: Sequences) -> Iterator[Launch]:
    """All the queries of a pass, in a kernel for each ubatch."""
    flash, ubatch = loaded.settings.flash, loaded.settings.ubatch
    queries = min(ubatch, op.q_len)
    if op.window and sequences.decodes and build.backend != "metal":
        # A sliding layer's cache has room for a ubatch beside its window. Only Metal skips the masked cells.
        pairs: float = sequences.kv_len(op.window + ubatch)
    else:
        pairs = visible_pairs(op.q_len, op.kv_len, causal=True, window=op.window)
    if not flash:
        # Plain matmuls skip nothing that is masked: the rest of the ubatch, and the padding of the cache.
        pairs += op.q_len * max(queries, CELL_PADDING) / 2
    width = op.head_dim + (op.v_dim or op.head_dim)
    # A quantised cache has fewer bytes but must be unpacked, so it is taken to be no faster than one in 16 bits.
    value_bytes = max(TENSOR_TYPES[loaded.settings.cache_type].size, _FP16.size)
    cache_bytes = op.batch * pairs / queries * op.kv_heads * (op.head_dim if op.shared_kv else width) * value_bytes
    scores, calls = op.batch * op.heads * pairs, ceil(op.batch * op.q_len / ubatch)
    kernel = GgmlAttention(build, scores / calls, width, cache_bytes / calls, flash, decodes=op.q_len == 1)
    yield Launch(kernel, "attention", calls)
    if not flash:
        # The softmax, the second matmul and a transpose are launched apart. Between them they move the output twice.
        output_bytes = op.batch * op.q_len * op.heads * op.head_dim * _FP32.size
        yield Launch(GgmlStream(build, 2 * output_bytes / (3 * calls)), "attention", 3 * calls)
