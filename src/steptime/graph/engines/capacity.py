"""How a server divides a GPU's memory, and how many requests its KV cache then holds.

The overheads are those that vLLM 0.19 logs on an H100, as published by the llm-d planner's accuracy study.
"""

from bisect import bisect_right
from math import ceil, floor, inf
from typing import NamedTuple

from steptime.graph.cache import RequestCache
from steptime.graph.graph import Memory
from steptime.graph.replica import Replica
from steptime.graph.verdict import Verdict
from steptime.spec.blocks import Experts

GIB = 2**30
CUDA_CONTEXT_BYTES = 0.51 * GIB
_LIBRARY_BYTES = 0.25 * GIB
# Over NVLink, and over PCIe, where vLLM's logs show far less (its issues 13061 and 15815).
_COMMUNICATION_BYTES, _PCIE_COMMUNICATION_BYTES = 1.85 * GIB, 0.1 * GIB
# vLLM sizes its cache after sampling for as many requests as it admits: 16-bit logits and three fp32 copies.
_SAMPLER_BYTES_PER_LOGIT = 14
# vLLM 0.19's CUDA graphs take 1 GiB typically, and 0.5 GiB at the least.
GRAPH_BYTES, _LEAST_GRAPH_BYTES = 1.0 * GIB, 0.5 * GIB
# vLLM's releases differ by up to 3 GiB in what they set aside on an 80 GB card.
_OVERHEAD_DOUBT = 0.04
_NARROW = "It starts narrowly, and another release of the server may set aside more memory and refuse to."


class ServerOptions(NamedTuple):
    """What a server is started with, named as in a case. None leaves it to the engine."""

    engine_version: str | None = None
    memory_utilization: float | None = None
    max_batch: int | None = None
    max_batch_tokens: int | None = None


class Capacity(NamedTuple):
    """Bytes are for one GPU."""

    request: RequestCache
    #: The memory_utilization that it started with.
    share: float
    #: Prompt tokens in one pass.
    chunk: int
    #: The most requests that it runs at once.
    max_requests: int
    #: Tokens in one page of the cache.
    page: int
    usable_bytes: float
    weight_bytes: float
    activation_bytes: float
    #: Outside torch's allocator: the CUDA context, libraries' workspaces and communication buffers.
    unmanaged_bytes: float
    #: What memory_utilization leaves for the KV cache. Negative when the weights and the rest exceed it.
    pool_bytes: float
    #: The most requests that a separate pool of recurrent states allows.
    state_slots: float = inf
    options: ServerOptions = ServerOptions()

    @property
    def claimed_bytes(self) -> float:
        """All that the server takes when it starts."""
        return self.weight_bytes + self.activation_bytes + self.unmanaged_bytes + self.pool_bytes

    def paged(self, length: int) -> int:
        return -(-length // self.page) * self.page

    def bytes_for(self, requests: int, length: int) -> float:
        """Sliding layers hold a whole chunk beyond their window, for the one request that is being prefilled."""
        tokens = self.paged(length)
        first = self.request.bytes_at(tokens, self.chunk)
        return first if requests == 1 else first + (requests - 1) * self.request.bytes_at(tokens)

    def requests(self, length: int) -> float:
        """How many of `length` tokens the cache holds. Below 1, a server refuses to start."""
        tokens = self.paged(length)
        first = self.request.bytes_at(tokens, self.chunk)
        if self.pool_bytes < first:
            return max(self.pool_bytes, 0) / max(first, 1)
        return 1 + (self.pool_bytes - first) / max(self.request.bytes_at(tokens), 1)

    def concurrency(self, length: int) -> float:
        return min(self.requests(length), self.state_slots)

    def longest_request(self, below: int) -> int:
        """The most tokens, under `below`, that one request can have."""
        return bisect_right(range(1, below), self.pool_bytes, key=lambda length: self.bytes_for(1, length))


def start_verdict(
    engine: str, capacity: Capacity, memory: Memory, max_len: int, kv_tokens: float, warnings: tuple[str, ...]
) -> Verdict:
    """Whether the server starts, for requests of up to `max_len` tokens. `warnings` are given only if it does."""
    spare = capacity.pool_bytes - memory.parts["kv_cache"]
    overhead = ({"spare kv_cache": spare} if spare > 0 else {}) | {
        "context": capacity.unmanaged_bytes + _LEAST_GRAPH_BYTES
    }
    metrics: dict[str, float] = {
        "reserved_memory_bytes": round(memory.peak_bytes + sum(overhead.values())),
        "kv_tokens": floor(kv_tokens),
        "max_concurrency": floor(capacity.concurrency(max_len)),
    }
    request_bytes = capacity.bytes_for(1, max_len)
    if message := _refusal(engine, capacity, max_len, request_bytes):
        return Verdict(False, message, (), metrics, overhead)
    narrow = capacity.pool_bytes - request_bytes < _OVERHEAD_DOUBT * capacity.usable_bytes
    return Verdict(True, "", (*warnings, _NARROW) if narrow else warnings, metrics, overhead, narrow)


def _refusal(engine: str, capacity: Capacity, max_len: int, request_bytes: float) -> str:
    share = capacity.share
    if capacity.pool_bytes <= 0:
        rest = max(
            share * capacity.usable_bytes - capacity.pool_bytes - capacity.weight_bytes, capacity.activation_bytes
        )
        return (
            f"{_gib(capacity.weight_bytes)} of weights and {_gib(rest)} of working memory leave no room for a KV cache"
            f" in {share:.0%} of {_gib(capacity.usable_bytes)}"
        )
    if capacity.pool_bytes < request_bytes:
        longest = capacity.longest_request(below=max_len)
        fix = f"max_len {longest} would fit" if longest else "use more GPUs or a smaller quantization"
        return (
            f"one request of {max_len:,} tokens (max_len) needs {_gib(request_bytes)} of KV cache,"
            f" and memory_utilization {share:g} leaves {_gib(capacity.pool_bytes)}; {fix}"
        )
    if (excess := capacity.claimed_bytes + _LEAST_GRAPH_BYTES - capacity.usable_bytes) > 0:
        most = floor(100 * (share - excess / (capacity.usable_bytes - capacity.unmanaged_bytes))) / 100
        return (
            f"memory_utilization {share:g} leaves too little for what {engine} keeps outside its share, such as"
            f" the CUDA context and graphs; lower it to {most:g}"
        )
    return ""


def _gib(size: float) -> str:
    return f"{size / GIB:,.{2 if size < 10 * GIB else 1}f} GiB"


def stage_weight_bytes(replica: Replica) -> float:
    """Of the fullest stage of a pipeline, which has its share of the layers and the embedding or the LM head."""
    model, stages = replica.model, replica.setup.parallel.pp
    if stages == 1:
        return replica.weight_bytes
    table_bytes = model.vocab * model.hidden * replica.setup.size
    return (replica.weight_bytes - model.outer_params * replica.setup.size) * _stage_share(replica) + table_bytes


def stage_request(replica: Replica) -> RequestCache:
    """What one request keeps in that stage."""
    whole, share = replica.request, _stage_share(replica)
    return RequestCache(tuple((window, size * share) for window, size in whole.token_bytes), whole.state_bytes * share)


def _stage_share(replica: Replica) -> float:
    return ceil(replica.model.depth / replica.setup.parallel.pp) / replica.model.depth


def library_bytes(replica: Replica) -> float:
    """Libraries' workspaces and communication buffers, outside torch's allocator."""
    parallel = replica.setup.parallel
    if parallel.gpus == parallel.pp:
        return _LIBRARY_BYTES
    return _LIBRARY_BYTES + (_PCIE_COMMUNICATION_BYTES if replica.device.link == "pcie" else _COMMUNICATION_BYTES)


def activation_bytes(replica: Replica, chunk: int, sampled_rows: int) -> float:
    """The peak of a pass over `chunk` tokens that then samples for `sampled_rows` requests."""
    model = replica.model
    sampling = sampled_rows * model.vocab * replica.setup.parallel.tp * _SAMPLER_BYTES_PER_LOGIT
    hidden_states = chunk * 3 * model.hidden * replica.setup.size
    return max(forward_bytes(replica, chunk), sampling + hidden_states) + workspace_bytes(replica, chunk)


def forward_bytes(replica: Replica, tokens: int) -> float:
    """The widest MLP's gate, up and product, beside four tensors of the model's width."""
    blocks = (layer.feed_forward for layer, _ in replica.model.layers)
    mlps = (block.shared if isinstance(block, Experts) else block for block in blocks)
    widest = max(((3 if mlp.gated else 2) * mlp.width for mlp in mlps if mlp), default=0)
    return tokens * (widest + 4 * replica.model.hidden) * replica.setup.size


def workspace_bytes(replica: Replica, tokens: int) -> float:
    """Two buffers with a row for each routed token, which all the layers of experts share."""
    hidden, widest = replica.model.hidden, 0
    for layer, _ in replica.model.layers:
        if isinstance(block := layer.feed_forward, Experts):
            row = max(block.expert.linears[0].outputs, hidden) + max(block.expert.width, hidden)
            widest = max(widest, block.active * row)
    return tokens * widest * replica.setup.size
