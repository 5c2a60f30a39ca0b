"""The registry of engines. Each has a module in `steptime.graph.engines`, which holds all else about it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple


class EngineEntry(NamedTuple):
    module: str
    #: Of the fields that only some engines read, this one's.
    fields: tuple[str, ...] = ()
    #: It schedules requests over a pool of cache, and so answers `serve` cases too.
    is_server: bool = False
    #: It trains with every kind of parallelism, so `plan` searches its layouts.
    is_large_scale: bool = False
    #: An answer for a bare loop shows what it would need too.
    is_popular: bool = False
    #: It takes GGUF's files and types, and runs kernels of its own on any device.
    reads_gguf: bool = False


#: Fields that would make another engine's answer wrong, were it to ignore them.
GGUF_FIELDS = ("gpu_layers", "cpu_experts", "weights_bytes", "ram_gb", "ram_gbps")

TRAIN_ENGINES = {
    "transformers": EngineEntry("transformers.train"),
    "trl": EngineEntry("trl", is_popular=True),
    "axolotl": EngineEntry("axolotl", is_popular=True),
    "llama-factory": EngineEntry("llama_factory"),
    "ms-swift": EngineEntry("ms_swift"),
    "torchtune": EngineEntry("torchtune"),
    "unsloth": EngineEntry("unsloth", is_popular=True),
    "megatron": EngineEntry("megatron", is_large_scale=True),
    "torchtitan": EngineEntry("torchtitan", is_large_scale=True),
    "nanotron": EngineEntry("nanotron", is_large_scale=True),
}
GENERATE_ENGINES = {
    "vllm": EngineEntry("vllm", ("memory_utilization",), is_server=True),
    "sglang": EngineEntry("sglang", ("memory_utilization",), is_server=True),
    "trtllm": EngineEntry("trtllm", ("memory_utilization",), is_server=True),
    "transformers": EngineEntry("transformers.generate", ("compile",)),
    "native": EngineEntry("native", ("compile", "backend")),
    "llama.cpp": EngineEntry("llama_cpp.engine", ("backend", "attention", "ubatch", *GGUF_FIELDS), reads_gguf=True),
}
GGUF_ENGINE = next(name for name, entry in GENERATE_ENGINES.items() if entry.reads_gguf)

if TYPE_CHECKING:
    TrainEngineName = str
    GenerateEngineName = str
    ServerEngineName = str
else:
    TrainEngineName, GenerateEngineName = Literal[*TRAIN_ENGINES], Literal[*GENERATE_ENGINES]
    ServerEngineName = Literal[*(name for name, entry in GENERATE_ENGINES.items() if entry.is_server)]


def unread_fields(engines: Mapping[str, EngineEntry], name: str) -> set[str]:
    """The fields that other engines read, and this one does not."""
    return {field for entry in engines.values() for field in entry.fields}.difference(engines[name].fields)
