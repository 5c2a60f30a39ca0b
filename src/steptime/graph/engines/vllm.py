"""vLLM."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import ceil, floor, inf

from steptime.graph.engines.base import is_older
from steptime.graph.engines.capacity import (
    CUDA_CONTEXT_BYTES,
    GIB,
    GRAPH_BYTES,
    Capacity,
    ServerOptions,
    activation_bytes,
    library_bytes,
    stage_request,
    stage_weight_bytes,
)
from steptime.graph.engines.server import ServerEngine, command_words, options_of
from steptime.graph.engines.server_constants import server_constants
from steptime.graph.replica import Replica
from steptime.graph.workloads.generate import replica_of
from steptime.serving.policy import Policy
from steptime.spec.blocks import Attention, Recurrent
from steptime.spec.case import Generate, Serve
from steptime.spec.device import Device, device_of
from steptime.spec.models.load import load_architecture

# The first release that does each of these.
_OVERLAPS_STEPS = (0, 14)
_COUNTS_GRAPHS = (0, 20)
_LOGS_WHOLE_REQUESTS = (0, 21)
_HAS_LARGEST_CHUNK = (0, 28)
_MEASURES_FREE_MEMORY = (0, 34)

_PAGE_TOKENS = 16
# What it leaves free once it has measured: 1 GiB, or this share of the activations (v1/worker/extensible_kv_cache.py).
_MARGIN_SHARE = 0.75
# With its prefix cache on, a request holds its latest recurrent state and a saved one.
_STATES_A_REQUEST = 2
# Logs of hybrid models show up to a quarter fewer blocks of state than their weights and activations leave room for.
_SURE_BLOCK_SHARE = 0.75


class Vllm(ServerEngine):
    name = "vllm"
    constants = server_constants(name)
    piecewise_tokens = 512

    def size_cache(self, replica: Replica, options: ServerOptions) -> Capacity:
        """Its share covers all but the CUDA context, and in older releases the CUDA graphs."""
        version, usable, libraries = options.engine_version, replica.device.usable_bytes, library_bytes(replica)
        usual_chunk, usual_requests = _batch_defaults(replica.device, version)
        chunk, requests = options.max_batch_tokens or usual_chunk, options.max_batch or usual_requests
        weights, activations = stage_weight_bytes(replica), activation_bytes(replica, chunk, sampled_rows=requests)
        if is_older(version, *_COUNTS_GRAPHS):
            usual_share, graphs = 0.9, 0.0
        else:
            usual_share, graphs = 0.92 if is_older(version, *_MEASURES_FREE_MEMORY) else 1.0, GRAPH_BYTES
        share = options.memory_utilization or usual_share
        budget = share * usable
        if not is_older(version, *_MEASURES_FREE_MEMORY):
            budget = min(budget, usable - CUDA_CONTEXT_BYTES - max(GIB, _MARGIN_SHARE * activations))
        return Capacity(
            request=stage_request(replica),
            share=share,
            chunk=chunk,
            max_requests=requests,
            page=_PAGE_TOKENS,
            usable_bytes=usable,
            weight_bytes=weights,
            activation_bytes=activations,
            unmanaged_bytes=CUDA_CONTEXT_BYTES + libraries,
            pool_bytes=budget - weights - activations - libraries - graphs,
        )

    def policy(self, options: ServerOptions) -> Policy:
        return Policy(overlaps=not is_older(options.engine_version, *_OVERLAPS_STEPS))

    def logged_tokens(self, replica: Replica, capacity: Capacity, max_len: int) -> float:
        """Its "GPU KV cache size" (v1/core/kv_cache_utils.py).

        Layers form equal groups, each of one kind, and a request takes blocks for every group from one pool.
        """
        group_layers, groups = _layer_groups(replica)
        token_bytes = sum(size for _, size in capacity.request.token_bytes)
        if not token_bytes:
            return super().logged_tokens(replica, capacity, max_len)
        group_token_bytes = token_bytes * group_layers / _count_layers(replica, recurrent=False)
        pool = max(capacity.pool_bytes, 0)
        if is_older(capacity.options.engine_version, *_LOGS_WHOLE_REQUESTS):
            return pool / (group_token_bytes * sum(groups.values()))
        # Now it is max_len times the requests of that length that fit, each with two steps' tokens past its window.
        tokens = capacity.paged(max_len)
        request_bytes = _STATES_A_REQUEST * capacity.request.state_bytes + group_token_bytes * sum(
            count * min(tokens, window + 2 * capacity.chunk) for window, count in groups.items() if window
        )
        return pool / request_bytes * tokens

    def start_warnings(self, replica: Replica, capacity: Capacity, max_len: int | None) -> Iterator[str]:
        context = replica.model.context
        if not max_len and context and capacity.requests(context) < 1:
            yield (
                f"vLLM starts only with --max-model-len {capacity.longest_request(below=context)} or less: its default,"
                f" the model's {context:,} tokens, is more than the cache holds."
            )
        if (blocks := _sure_state_blocks(replica, capacity)) < capacity.max_requests:
            yield (
                f"vLLM may need a --max-num-seqs of about {blocks} or less to start: it wants a block of recurrent"
                f" state for each, and would ask for {capacity.max_requests}."
            )

    def benchmark_command(self, case: Generate) -> list[str] | None:
        """With the limits of the server, since the benchmark's own are larger."""
        if case.prefix_tokens:
            return None
        replica = replica_of(case, load_architecture(case.model), device_of(case))
        capacity = self.capacity(replica, options_of(case))
        requests = min(max(capacity.max_requests, case.batch), _sure_state_blocks(replica, capacity))
        flags = {
            "model": self.checkpoint(case, quantizes=("fp8",)),
            "input-len": case.prompt,
            "output-len": case.new_tokens,
            "batch-size": case.batch,
            "tensor-parallel-size": case.gpus,
            "max-model-len": case.longest_request,
            "max-num-seqs": requests,
            "max-num-batched-tokens": max(capacity.chunk, requests),
            "gpu-memory-utilization": None if capacity.share == 1 else capacity.share,
            "output-json": "latency.json",
        }
        return ["vllm", "bench", "latency", *command_words(flags | _format_flags(case))]

    def launch_command(self, case: Serve) -> list[str]:
        flags = {
            "tensor-parallel-size": case.tensor_parallel,
            "data-parallel-size": case.data_parallel if case.data_parallel > 1 else None,
            "pipeline-parallel-size": case.pipeline_parallel if case.pipeline_parallel > 1 else None,
            "enable-expert-parallel": case.expert_parallel > 1,
            "max-model-len": case.max_len,
            "max-num-seqs": case.max_batch,
            "max-num-batched-tokens": case.max_batch_tokens,
            "gpu-memory-utilization": case.memory_utilization,
        }
        return ["vllm", "serve", self.checkpoint(case, quantizes=("fp8",)), *command_words(flags | _format_flags(case))]


def _format_flags(case: Generate | Serve) -> dict[str, object]:
    flags: dict[str, object] = {"kv-cache-dtype": "fp8" if case.kv_dtype == "fp8" else None}
    if case.quantization == "fp8" != load_architecture(case.model).quantization:
        flags["quantization"] = "fp8" if is_older(case.engine_version, *_MEASURES_FREE_MEMORY) else "fp8_per_tensor"
    return flags


def _batch_defaults(device: Device, version: str | None) -> tuple[int, int]:
    """The tokens and requests in a step of `vllm serve` (engine/arg_utils.py), which goes by the device's name."""
    if device.usable_bytes >= 160 * GIB and not is_older(version, *_HAS_LARGEST_CHUNK):
        return 16384, 1024
    is_large = device.usable_bytes >= 70 * GIB and "a100" not in device.name.lower() and not device.unified_memory
    return (8192, 1024) if is_large else (2048, 256)


@lru_cache(maxsize=1024)
def _layer_groups(replica: Replica) -> tuple[int, dict[float, int]]:
    """The layers in a group, and the groups by window: infinite for full attention, and 0 for a recurrent state."""
    layers: Counter[float] = Counter()
    for layer, count in replica.model.layers:
        if isinstance(mixer := layer.mixer, Recurrent):
            layers[0] += count
        elif mixer:
            layers[mixer.window if isinstance(mixer, Attention) and mixer.window else inf] += count
    least, most = min(layers.values()), max(layers.values())
    size = most if most < 1.5 * least else least
    return size, {window: ceil(count / size) for window, count in layers.items()}


@lru_cache(maxsize=1024)
def _count_layers(replica: Replica, *, recurrent: bool) -> int:
    mixers = [(layer.mixer, count) for layer, count in replica.model.layers if layer.mixer]
    return sum(count for mixer, count in mixers if isinstance(mixer, Recurrent) == recurrent)


def _sure_state_blocks(replica: Replica, capacity: Capacity) -> float:
    """A block holds the state of one group of layers."""
    if not capacity.request.state_bytes:
        return inf
    block_bytes = capacity.request.state_bytes * _layer_groups(replica)[0] / _count_layers(replica, recurrent=True)
    return max(1, floor(_SURE_BLOCK_SHARE * capacity.pool_bytes / block_bytes))


ENGINE = Vllm()
