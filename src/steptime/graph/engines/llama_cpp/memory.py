"""What llama.cpp allocates on each GPU and in the host: weights, the KV cache and a compute buffer."""

from collections import defaultdict
from typing import NamedTuple

from steptime.graph.cache import further_token_bytes, state_bytes, token_bytes
from steptime.graph.engines.llama_cpp.compute_buffer import CacheCells, compute_values
from steptime.graph.engines.llama_cpp.loaded import LoadedModel
from steptime.graph.graph import Memory
from steptime.graph.setup import attention_blocks
from steptime.graph.verdict import Verdict
from steptime.spec.blocks import Attention, Mixer, Recurrent
from steptime.spec.case import Generate
from steptime.spec.gguf_types import TENSOR_TYPES

GIB, MIB = 2**30, 2**20
CELL_PADDING = 256
# The driver's context and scratch pools, which llama.cpp logs as "unaccounted". ROCm's and Vulkan's are what is left
# over in strix-halo-testing's runs. CUDA's is an estimate.
_RUNTIME_BYTES = {"cuda": 300 * MIB, "rocm": 180 * MIB, "vulkan": 100 * MIB, "metal": 0, "cpu": 0}
# Less room than this is often taken by a desktop.
_NARROW_BYTES = 0.5 * GIB
# What the system and its desktop keep of the host's memory. An estimate.
SYSTEM_BYTES = 2.5 * GIB
# Pipelined GPUs keep this many copies of the graph's inputs (GGML_SCHED_MAX_COPIES).
_PIPELINE_COPIES = 4
_NARROW = "It fits with under 0.5 GiB to spare, which a desktop on the same GPU can take."


class Allocations(NamedTuple):
    #: Bytes by part on the fullest GPU, or in all where there is none.
    fullest: dict[str, float]
    host_bytes: float
    #: Over the GPUs and the host.
    cache_bytes: float


def context_cells(case: Generate) -> int:
    """For each request. Its last token is never fed back."""
    return _padded(case.max_len or case.prompt + case.new_tokens - 1)


def _padded(cells: int) -> int:
    return -(-cells // CELL_PADDING) * CELL_PADDING


def allocations(loaded: LoadedModel, requests: int, context: int) -> Allocations:
    settings, weights = loaded.settings, loaded.weights
    window = max((block.window or 0 for block in attention_blocks(loaded.model)), default=0)
    cells = CacheCells(context, _padded(min(context, window + settings.ubatch)))
    # By GPU, and under None for the host.
    held: dict[int | None, float] = defaultdict(float)
    cached: dict[int | None, float] = defaultdict(float)
    layer_cache = {id(layer): _cache_bytes(loaded, layer.mixer, cells) for layer, _ in loaded.model.layers}
    for layer, tensors, gpu, experts_on_gpu in loaded.placed:
        held[gpu] += tensors.dense.bytes + tensors.other_bytes
        held[gpu if experts_on_gpu else None] += tensors.experts.bytes
        cached[gpu] += requests * layer_cache[id(layer)]
    # A GPU gets its own copy of a tied head. Metal and the CPU read both uses from the one mapped file.
    if not weights.tied or (loaded.head_gpu is not None and settings.build.backend != "metal"):
        held[loaded.head_gpu] += weights.head.bytes
    # With unified memory the embedding takes the same memory as the GPU's layers.
    held[0 if loaded.device.unified_memory and loaded.gpus_in_use else None] += weights.embedding_bytes

    def parts(gpu: int | None) -> dict[str, float]:
        compute = _compute_bytes(loaded, cells, requests, gpu)
        return {"weights": held[gpu], "kv_cache": cached[gpu], "activations": compute}

    if settings.build.backend == "cpu":
        return Allocations(parts(None), 0, cached[None])
    # Even with no layer, a GPU reads the prompt.
    gpus = {0, *(gpu for gpu in held if gpu is not None)}
    fullest = max(map(parts, gpus), key=lambda sizes: sum(sizes.values()))
    return Allocations(fullest, held[None] + cached[None], sum(cached.values()))


def _cache_bytes(loaded: LoadedModel, mixer: Mixer | None, cells: CacheCells) -> float:
    if isinstance(mixer, Recurrent):
        return state_bytes(loaded.setup, mixer)
    if mixer is None:
        return 0
    length = cells.sliding if isinstance(mixer, Attention) and mixer.window else cells.full
    f16_bytes = length * token_bytes(loaded.setup, mixer)
    if isinstance(mixer, Attention):
        f16_bytes += cells.full * further_token_bytes(loaded.setup, mixer)
    return f16_bytes / TENSOR_TYPES["f16"].size * TENSOR_TYPES[loaded.settings.cache_type].size


def _compute_bytes(loaded: LoadedModel, cells: CacheCells, requests: int, gpu: int | None) -> float:
    settings = loaded.settings
    with_head = gpu == loaded.head_gpu or not settings.gpu_layers
    values = compute_values(loaded.model, cells, flash=settings.flash, with_head=with_head)
    if loaded.is_pipelined:
        mask = cells.full / 2 if settings.flash else cells.full
        values += (_PIPELINE_COPIES - 1) * (mask + loaded.model.hidden)
    size = 4 * values * min(settings.ubatch, requests * cells.full)
    if gpu != 0 or loaded.device.unified_memory:
        return size
    # To read a prompt, the first GPU takes in the CPU's matrices one at a time. A layer has three of experts.
    copied = (one.weights.experts.bytes or one.weights.dense.bytes for one in loaded.placed if not one.experts_on_gpu)
    if not (largest := max(copied, default=0) / 3):
        return size
    return max(
        size, largest + 4 * settings.ubatch * compute_values(loaded.model, cells, flash=settings.flash, with_head=False)
    )


def memory_and_verdict(case: Generate, loaded: LoadedModel, taken: Allocations) -> tuple[Memory, Verdict]:
    device, backend = loaded.device, loaded.settings.build.backend
    memory = Memory(taken.fullest, "once the model is loaded", taken.host_bytes)
    overhead = {"context": float(_RUNTIME_BYTES[backend])} if _RUNTIME_BYTES[backend] else {}
    reserved = memory.peak_bytes + sum(overhead.values())
    metrics: dict[str, float] = {
        "reserved_memory_bytes": round(reserved),
        "file_bytes": round(loaded.weights.file_bytes),
    }
    in_host = reserved if backend == "cpu" or device.unified_memory else 0
    ram_gb = host_ram_gb(case, loaded)
    if backend != "cpu" and reserved > device.usable_bytes:
        where = " on the fullest GPU" if loaded.gpus_in_use > 1 else ""
        limit = f"lets its GPU use {device.usable_bytes / GIB:.1f} GiB of its {device.nominal_gb:g} GB"
        has = limit if device.unified_memory else f"has {device.usable_bytes / GIB:.1f} GiB for programs"
        return memory, Verdict(
            False, f"needs {reserved / GIB:,.1f} GiB{where}; {device.name} {has}", (), metrics, overhead
        )
    if ram_gb and in_host + taken.host_bytes > ram_gb * GIB - SYSTEM_BYTES:
        message = (
            f"needs {(in_host + taken.host_bytes) / GIB:,.1f} GiB of RAM beside the system's; there are {ram_gb:g} GB"
        )
        return memory, Verdict(False, message, (), metrics, overhead)
    narrow = backend != "cpu" and not device.unified_memory and reserved + _NARROW_BYTES > device.usable_bytes
    return memory, Verdict(True, "", (_NARROW,) if narrow else (), metrics, overhead, narrow)


def host_ram_gb(case: Generate, loaded: LoadedModel) -> float | None:
    """None where it is not known."""
    return loaded.device.nominal_gb if loaded.device.memory_is_ram else case.ram_gb
