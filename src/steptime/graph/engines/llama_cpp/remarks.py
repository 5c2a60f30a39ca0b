"""What an answer for llama.cpp says about itself."""

from collections.abc import Iterator

from steptime.graph.engines.base import Remarks
from steptime.graph.engines.llama_cpp.loaded import LoadedModel
from steptime.graph.engines.llama_cpp.memory import GIB, Allocations, context_cells, host_ram_gb
from steptime.spec.case import Generate
from steptime.spec.gguf_types import PUBLISHERS_MIXES, names_gguf_file

# Two channels of DDR5-8000.
_MOST_DESKTOP_GBPS = 128


def remarks(case: Generate, loaded: LoadedModel, taken: Allocations) -> Remarks:
    return Remarks(tuple(_assumptions(case, loaded, taken)), tuple(_warnings(case, loaded, taken)))


def _assumptions(case: Generate, loaded: LoadedModel, taken: Allocations) -> Iterator[str]:
    settings, weights, depth = loaded.settings, loaded.weights, loaded.model.depth
    bits = 8 * weights.tensor_bytes / loaded.model.params
    yield f"The file takes {weights.file_bytes / 1e9:,.2f} GB, at {bits:.2f} bits a weight."
    cells = f"{context_cells(case):,} tokens a request (max_len)"
    yield f"The KV cache is {settings.cache_type}, allocated whole for {cells}: {taken.cache_bytes / GIB:,.2f} GiB."
    yield f"The activations are llama.cpp's compute buffer, for {settings.ubatch:,} tokens at a time (ubatch)."
    if settings.build.backend != "cpu" and (loaded.cpu_layers or settings.cpu_experts):
        yield f"The CPU holds {loaded.cpu_layers} of {depth} layers, and the experts of {settings.cpu_experts} more."
    if loaded.gpus_in_use > 1:
        yield "The GPUs share the layers and decode in turn, so they add memory but no decoding speed."
    if settings.cache_type not in ("f32", "f16", "bf16"):
        yield f"A cache in {settings.cache_type} is taken to be read as fast as one in f16."
    if loaded.model.vision:
        yield "The vision tower is in a file of its own (mmproj), which is not loaded."


def _warnings(case: Generate, loaded: LoadedModel, taken: Allocations) -> Iterator[str]:
    settings, device = loaded.settings, loaded.device
    if settings.file_type in PUBLISHERS_MIXES and not (case.weights_bytes or names_gguf_file(case.model)):
        yield f"{settings.file_type} is a publisher's own mix, so its size is a guess; give weights_bytes or the file."
    if case.node_count > 1:
        yield "llama.cpp joins machines through RPC, whose network time is not counted."
    if (loaded.cpu_layers or settings.cpu_experts) and not device.memory_is_ram:
        if not case.ram_gbps:
            yield "Uncalibrated, the CPU's part assumes two channels of DDR5; DDR4 is half as fast. Set ram_gbps."
        elif case.ram_gbps > _MOST_DESKTOP_GBPS:
            yield (
                f"Uncalibrated, the CPU is taken to be a desktop's, which cannot use all of {case.ram_gbps:g} GB/s."
                " One with many cores can be several times as fast."
            )
        if not host_ram_gb(case, loaded):
            needed = taken.host_bytes or sum(taken.fullest.values())
            yield f"The host needs {needed / GIB:,.1f} GiB of free RAM, which is checked only against ram_gb."
