"""A loaded server: its replicas, their memory, and what is assumed of them. Its steps come from a simulation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import inf
from typing import NamedTuple

from steptime.graph.engines import server_engine
from steptime.graph.engines.capacity import ServerOptions
from steptime.graph.engines.server import ServerEngine
from steptime.graph.graph import Graph, Launch, Memory, Stage
from steptime.graph.parallel import Parallelism
from steptime.graph.replica import Replica
from steptime.graph.shard import shard
from steptime.graph.verdict import Verdict
from steptime.graph.workloads.generate import load_replica, weight_assumptions
from steptime.graph.workloads.serve_passes import ServerPasses
from steptime.ops.collective import Collective
from steptime.serving.kv_cache import KvPool
from steptime.serving.policy import Policy
from steptime.spec.architecture import Architecture
from steptime.spec.device import Device
from steptime.spec.errors import SteptimeError
from steptime.spec.serve import Serve

_MOST_TOKENS, _MOST_GPUS = 10**8, 4096


class ReplicaGroup(NamedTuple):
    passes: ServerPasses
    #: With a dense model's data-parallel ranks, which share nothing, counted as replicas.
    replicas: int


def replica_groups(case: Serve, architecture: Architecture, device: Device) -> list[ReplicaGroup]:
    """The main replicas, and then any that only prefill."""
    if case.speculative_tokens and case.acceptance is None:
        raise SteptimeError("speculative_tokens needs acceptance, the chance that a drafted token is kept, such as 0.7")
    if case.max_batch_tokens and case.max_batch_tokens <= case.speculative_tokens:
        raise SteptimeError("max_batch_tokens must exceed speculative_tokens, or no request could take a step")
    if (gpus := max(case.gpus, case.prefill_gpus or 0)) > _MOST_GPUS:
        raise SteptimeError(f"a replica of {gpus:,} GPUs is past the limit of {_MOST_GPUS:,}; use replicas")
    if case.pipeline_parallel > architecture.depth:
        raise SteptimeError(
            f"pipeline_parallel {case.pipeline_parallel} exceeds the model's {architecture.depth} layers"
        )
    assert case.tensor_parallel
    main = Parallelism(
        case.data_parallel,
        case.tensor_parallel,
        case.pipeline_parallel,
        ep=case.expert_parallel,
        gpus_per_node=case.gpus / case.node_count,
    )
    groups = [_group(case, architecture, device, main, prefills=False)]
    if case.prefill_replicas:
        assert case.prefill_gpus
        assert case.prefill_tensor_parallel
        prefill = Parallelism(
            case.prefill_data_parallel,
            case.prefill_tensor_parallel,
            ep=case.prefill_expert_parallel,
            gpus_per_node=case.prefill_gpus / device.nodes_for(case.prefill_gpus),
        )
        groups.append(_group(case, architecture, device, prefill, prefills=True))
    return groups


def _group(
    case: Serve, architecture: Architecture, device: Device, parallel: Parallelism, *, prefills: bool
) -> ReplicaGroup:
    replicas = case.prefill_replicas if prefills else case.replicas
    if architecture.has_experts:
        # Servers spread the experts over all the GPUs of a stage, splitting each as far as `ep` leaves to be done.
        parallel = parallel._replace(expert_tp=parallel.dp * parallel.tp // parallel.ep)
    else:
        replicas, parallel = replicas * parallel.dp, parallel._replace(dp=1)
    shard(architecture, parallel, "prefill_tensor_parallel" if prefills else "tensor_parallel")
    engine = server_engine(case.engine)
    replica = load_replica(engine, architecture, device, parallel, case.precision, case.quantization, case.kv_dtype)
    options = ServerOptions(case.engine_version, case.memory_utilization, case.max_batch, case.max_batch_tokens)
    return ReplicaGroup(_passes(engine, replica, options, 0 if prefills else case.speculative_tokens), replicas)


@lru_cache(maxsize=1024)
def _passes(engine: ServerEngine, replica: Replica, options: ServerOptions, speculative_tokens: int) -> ServerPasses:
    if speculative_tokens:
        # The draft head weighs about as much as one more layer.
        replica = replace(replica, weight_bytes=replica.weight_bytes * (1 + 1 / replica.model.depth))
    return ServerPasses(engine, replica, options, speculative_tokens)


def policy_of(case: Serve, passes: ServerPasses) -> Policy:
    capacity, drafts = passes.capacity, passes.speculative_tokens
    requests = min(capacity.max_requests, capacity.state_slots, capacity.chunk // (1 + drafts))
    return passes.engine.policy(passes.options)._replace(
        max_requests=max(int(requests), 1) * passes.replica.setup.parallel.dp,
        max_tokens=capacity.chunk,
        lanes=passes.lanes,
        tokens_fed=1 + drafts,
        # The n-th drafted token counts only if all before it were accepted (Leviathan et al. 2023, equation 1).
        tokens_gained=sum((case.acceptance or 0) ** n for n in range(drafts + 1)),
    )


def kv_pool_of(case: Serve, passes: ServerPasses) -> KvPool:
    """With no room for a cache at all, times are those that an unlimited one would give."""
    capacity = passes.capacity
    by_window = dict(capacity.request.token_bytes)
    token_bytes, shared = by_window.pop(None, 0), case.prefix_tokens - case.prefix_tokens % capacity.page
    own_bytes = max(capacity.pool_bytes - shared * token_bytes, 0) if capacity.pool_bytes > 0 else inf
    return KvPool(
        size_bytes=own_bytes * passes.replica.setup.parallel.dp,
        token_bytes=token_bytes,
        windows=tuple((window, size) for window, size in by_window.items() if window),
        state_bytes=capacity.request.state_bytes,
        page_tokens=capacity.page,
        shared_tokens=shared,
    )


def transfer_stage(case: Serve, decode: ServerPasses, prefill: ServerPasses, prompt: float) -> Stage:
    """Each decoding GPU of a rank fetches its part of one request's cache from the GPUs of a prefilling rank."""
    device = decode.replica.device
    readers = max(decode.replica.setup.parallel.tp / prefill.replica.setup.parallel.tp, 1)
    size_bytes = decode.replica.request.bytes_at(round(prompt)) * readers
    is_linked = case.total_gpus <= (device.nvlink_domain or device.gpus_per_node)
    send = Launch(Collective("send", size_bytes, 2, 1 if is_linked else 2), "kv_transfer")
    return Stage("transfer", [send], blocking={"kv_handoff_us": 1})


def lower_serve(case: Serve, architecture: Architecture, device: Device, longest_request: int) -> Graph:
    """A graph with no stages yet. Its memory is that of the main replicas, unless only the others fail to start."""
    if longest_request > _MOST_TOKENS:
        raise SteptimeError(f"a request of {longest_request:,} tokens is past the limit of {_MOST_TOKENS:,}")
    main, *others = (group.passes for group in replica_groups(case, architecture, device))
    memory, verdict = _start(case, main, longest_request)
    for prefill in others if verdict.fits else ():
        own_memory, own = _start(case, prefill, longest_request)
        if not own.fits:
            memory, verdict = own_memory, own._replace(message=f"on the replicas that prefill, {own.message}")
    assumptions = (*weight_assumptions(main.replica), *_assumptions(case, main, longest_request))
    warnings = (*main.engine.support_warnings(main.replica), *architecture.approximations)
    return Graph((), memory, 0, assumptions=assumptions, warnings=warnings, verdict=verdict)


def _start(case: Serve, passes: ServerPasses, longest_request: int) -> tuple[Memory, Verdict]:
    capacity = passes.capacity
    parts = {
        "weights": capacity.weight_bytes,
        "kv_cache": max(capacity.pool_bytes, capacity.bytes_for(1, longest_request)),
        "activations": capacity.activation_bytes,
    }
    memory = Memory(parts, "with the KV cache full")
    return memory, passes.engine.verdict(passes.replica, capacity, memory, longest_request, case.max_len)


def _assumptions(case: Serve, passes: ServerPasses, longest_request: int) -> Iterator[str]:
    capacity = passes.capacity
    yield (
        f"The server runs with memory_utilization {capacity.share:g}, max_batch {capacity.max_requests:,},"
        f" max_batch_tokens {capacity.chunk:,} and max_len {longest_request:,}."
    )
    if not case.trace and not (case.prompt_std or case.new_tokens_std):
        yield "All requests are equally long; prompt_std and new_tokens_std give them a spread."
    if case.prefix_tokens:
        yield "The shared prefix is cached before the first request."
    if case.speculative_tokens:
        yield "Tokens are drafted by one extra layer, as in EAGLE or multi-token prediction."
    if case.replicas + case.prefill_replicas > 1:
        yield "Replicas take requests in turn, whatever their caches hold."
