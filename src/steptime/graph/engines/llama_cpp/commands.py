"""llama.cpp's own commands for a case whose defaults are filled in."""

from pathlib import PurePath

from steptime.graph.engines.llama_cpp.memory import context_cells
from steptime.graph.engines.llama_cpp.settings import USUAL_UBATCH, gguf_name
from steptime.spec.case import Generate
from steptime.spec.gguf_types import names_gguf_file

# A ubatch is a part of a batch, which has this size unless it is raised.
_USUAL_BATCH = 2048


def server_command(case: Generate, depth: int) -> list[str]:
    """`depth` counts the model's layers. The context is for all the slots together."""
    context = ["-c", str(case.batch * context_cells(case)), "-np", str(case.batch)]
    flash = ["-fa", "off" if case.attention == "eager" else "on"]
    no_gpu = ["-dev", "none"] if case.backend == "cpu" else []
    return ["llama-server", "-m", _file_name(case), *context, *flash, *_loading_flags(case, depth), *no_gpu]


def bench_flags(case: Generate, depth: int) -> list[str]:
    """For llama-bench, but for its tests and devices."""
    return ["-m", _file_name(case), "-fa", "0" if case.attention == "eager" else "1", *_loading_flags(case, depth)]


def _file_name(case: Generate) -> str:
    if names_gguf_file(case.model):
        return case.model
    path = PurePath(case.model)
    name = path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")
    return f"{name or 'model'}-{str(case.quantization).upper()}.gguf"


def _loading_flags(case: Generate, depth: int) -> list[str]:
    gpu_layers = 0 if case.backend == "cpu" else depth + 1 if case.gpu_layers is None else case.gpu_layers
    flags = ["-ngl", str(gpu_layers)]
    if case.cpu_experts:
        # It counts from the first layer, and so includes those that are wholly on the CPU.
        flags += ["--n-cpu-moe", str(min(max(depth + 1 - gpu_layers, 0) + case.cpu_experts, depth))]
    if (cache_type := gguf_name(case.kv_dtype or "f16")) != "f16":
        flags += ["-ctk", cache_type, "-ctv", cache_type]
    if case.ubatch not in (None, USUAL_UBATCH):
        flags += ["-ub", str(case.ubatch)]
    if (case.ubatch or 0) > _USUAL_BATCH:
        flags += ["-b", str(case.ubatch)]
    return flags
