"""vLLM."""

from collections.abc import Iterator
from functools import lru_cache
from math import floor, inf

from steptime.graph.engines.capacity import CUDA_CONTEXT_BYTES, GIB, Capacity, activation_bytes, library_bytes
from steptime.graph.engines.server import ServerEngine, host_constants
from steptime.graph.replica import Replica
from steptime.spec.blocks import Recurrent
from steptime.spec.case import Generate
from steptime.spec.models.load import hub_id_of

_PAGE_TOKENS = 16


class Vllm(ServerEngine):
    name = "vllm"
    constants = host_constants(name)

    def capacity(self, replica: Replica, memory_utilization: float) -> Capacity:
        return _capacity(replica, memory_utilization)

    def start_warnings(self, case: Generate, replica: Replica, capacity: Capacity) -> Iterator[str]:
        context = replica.model.context
        if not case.max_len and context and capacity.requests(context) < 1:
            yield (
                f"vLLM starts only with --max-model-len {capacity.longest_request(below=context)} or less: its default,"
                f" the model's {context:,} tokens, is more than the cache holds."
            )
        if (blocks := _state_blocks(replica, capacity)) < capacity.default_requests:
            yield (
                f"vLLM starts only with a --max-num-seqs of about {max(1, floor(0.9 * blocks))} or less: it wants a"
                f" block of recurrent state for each, and its default is {capacity.default_requests}."
            )

    def benchmark_command(self, case: Generate) -> list[str]:
        flags: dict[str, object] = {
            "input-len": case.prompt,
            "output-len": case.new_tokens,
            "batch-size": case.batch,
            "tensor-parallel-size": case.gpus,
            "max-model-len": case.longest_request,
            "gpu-memory-utilization": case.memory_utilization,
            "output-json": "latency.json",
        }
        if case.kv_dtype == "fp8":
            flags["kv-cache-dtype"] = "fp8"
        model = hub_id_of(case.model) or case.model
        if model.endswith(".json"):
            model = "YOUR_CHECKPOINT"
        if case.quantization == "fp8":
            flags["quantization"] = "fp8"
        elif case.quantization not in (None, "none"):
            model = f"YOUR_{str(case.quantization).upper()}_CHECKPOINT"
        options = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        return ["vllm", "bench", "latency", "--model", f"./{model}" if model.startswith("-") else model, *options]


@lru_cache(maxsize=1024)
def _capacity(replica: Replica, share: float) -> Capacity:
    """With the defaults of `vllm serve` (engine/arg_utils.py). Its share covers all but the CUDA context."""
    usable, libraries = replica.device.usable_bytes, library_bytes(replica)
    large = usable >= 70 * GIB and "a100" not in replica.device.name.lower()
    chunk, requests = (8192, 1024) if large else (2048, 256)
    activations = activation_bytes(replica, chunk, sampled_rows=requests)
    return Capacity(
        request=replica.request,
        share=share,
        chunk=chunk,
        page=_PAGE_TOKENS,
        usable_bytes=usable,
        weight_bytes=replica.weight_bytes,
        activation_bytes=activations,
        unmanaged_bytes=CUDA_CONTEXT_BYTES + libraries,
        pool_bytes=share * usable - replica.weight_bytes - activations - libraries,
        default_requests=requests,
    )


def _state_blocks(replica: Replica, capacity: Capacity) -> float:
    """One block spans as many layers as the model has attention layers."""
    if not capacity.request.state_bytes:
        return inf
    mixers = [(layer.mixer, count) for layer, count in replica.model.layers if layer.mixer]
    recurrent = sum(count for mixer, count in mixers if isinstance(mixer, Recurrent))
    attending = sum(count for _, count in mixers) - recurrent
    return capacity.pool_bytes / (capacity.request.state_bytes * min(attending / recurrent or 1, 1))


ENGINE = Vllm()
