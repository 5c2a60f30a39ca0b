"""Data parallelism and offload: what each replica holds, and what it sends in a step."""

from math import ceil
from typing import Literal, NamedTuple

from steptime.graph.graph import Launch
from steptime.graph.parallel import Parallelism, RankGroup
from steptime.graph.weights import Unit, Weights
from steptime.ops.collective import HostCopy
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Experts, block_params
from steptime.spec.case import Train

# DistributedDataParallel's bucket_cap_mb, and DeepSpeed's reduce_bucket_size.
DDP_BUCKET_BYTES = 25 * 2**20
ZERO_BUCKET_PARAMS = 5e8
# Megatron's buckets grow with the group, so that each rank's piece of a ring stays large.
_FLAT_BUCKET_PARAMS, _FLAT_PIECE_PARAMS = 40e6, 1e6


class Scheme(NamedTuple):
    """Each replica holds one part in this many of the weights, the gradients and the optimizer's state."""

    weight_shards: float
    gradient_shards: float
    optimizer_shards: float
    #: Each layer's weights are assembled just before use, from other GPUs or from the host.
    gathers: bool
    #: Gradients are reduced after every micro-step, not only after the last.
    reduces_always: bool
    #: Every adapter matrix is gathered as a unit of its own, as under peft's wrapping policy for FSDP1.
    adapter_units: bool = False
    #: Each checkpoint and its gradient stay to the end of the backward pass. FSDP1's hook on a frozen layer does that
    #: under reentrant checkpointing (_register_post_backward_reshard_only_hook).
    keeps_checkpoints: bool = False
    #: Gathers run on streams that each have their own pool of cached blocks, as FSDP's do.
    stream_pools: bool = False
    #: Bytes in a gradient as it is summed and reduced, where that is not the weight's.
    gradient_size: float | None = None
    #: Gradients live in one buffer that is never freed, and go out once a step: beside compute, or after it.
    flat_buffers: Literal["overlapped", "exposed"] | None = None
    #: Autograd's own 16-bit gradients stay too, and every replica receives the whole sum.
    narrow_gradients: bool = False
    #: The 16-bit weights are cast from the optimizer's fp32 ones as they are gathered, and have no shard of their own.
    casts_weights: bool = False
    #: The embedding and the LM head are each gathered only while they run, not for the whole step.
    tables_apart: bool = False


class Holders(NamedTuple):
    """The GPUs that hold the same `share` of a rank's parameters."""

    share: float
    group: RankGroup


def holders_of(model: Architecture, parallel: Parallelism, *, trains_experts: bool) -> list[Holders]:
    """Experts that are spread over several replicas have fewer copies than the other weights."""
    dense = parallel.group("dp")
    if not (parallel.shares_experts and model.has_experts and trains_experts):
        return [Holders(1, dense)]
    blocks = ((layer.feed_forward, count) for layer, count in model.layers)
    routed = sum(count * one.count * block_params(one.expert) for one, count in blocks if isinstance(one, Experts))
    return [Holders(1 - routed / model.params, dense), Holders(routed / model.params, parallel.group("edp"))]


def mean_replicas(holders: list[Holders]) -> float:
    """Sharding over each group leaves one part in this many."""
    return holders[0].group.ranks if len(holders) == 1 else 1 / sum(share / group.ranks for share, group in holders)


def sharded_within(case: Train, replicas: float) -> float:
    """HSDP shards over the replicas in one node, and copies that across nodes."""
    if case.sharding != "hsdp":
        return replicas
    return min(replicas, max(case.gpus // case.node_count // case.tensor_parallel, 1))


class Transfers(NamedTuple):
    #: Beside the layers' compute, in each micro-step.
    forward: tuple[Launch, ...] = ()
    backward: tuple[Launch, ...] = ()
    #: Beside the forward pass of the first micro-step only.
    first_forward: tuple[Launch, ...] = ()
    #: Beside the backward pass of the micro-steps that reduce gradients.
    reduce: tuple[Launch, ...] = ()
    #: With nothing to hide behind: in each micro-step, in each that reduces, and once a step.
    each_micro_step: tuple[Launch, ...] = ()
    each_reduction: tuple[Launch, ...] = ()
    each_step: tuple[Launch, ...] = ()
    #: Groups of weights that the host gathers and frees in one pass.
    units: int = 0
    #: Parameters in those groups, each of which is pointed at the gathered buffer.
    tensors: int = 0

    def with_host_copies(self, pass_bytes: float, layers: int) -> "Transfers":
        """Each pass also moves `pass_bytes` to or from the host, a layer at a time."""
        copy = Launch(HostCopy(pass_bytes / layers), "offload", layers)
        return self._replace(forward=(*self.forward, copy), backward=(*self.backward, copy))


def transfers_of(case: Train, holders: list[Holders], scheme: Scheme, weights: Weights) -> Transfers:
    """All but those of offloaded activations, which follow the batch."""
    transfers = Transfers()
    if scheme.weight_shards > 1:
        transfers = _sharded(case, holders, scheme, weights)
    elif scheme.flat_buffers:
        transfers = _flat(holders, scheme, weights)
    elif holders[0].group.ranks > 1:
        transfers = _replicated(case, holders, weights)
    depth = max(sum(unit.copies for unit in weights.layers), 1)
    if "parameters" in case.offload:
        transfers = transfers.with_host_copies(weights.weight_bytes / scheme.weight_shards, depth)
        transfers = transfers._replace(units=transfers.units or depth)
    if case.updates_on_host:
        to_host = Launch(HostCopy(weights.gradient_bytes / scheme.optimizer_shards / depth), "offload", depth)
        transfers = transfers._replace(reduce=(*transfers.reduce, to_host))
    return transfers._replace(tensors=sum(unit.copies * unit.tensors for unit in weights.layers))


def buffer_bytes(case: Train, replicas: float, scheme: Scheme, weights: Weights) -> float:
    """Gradient buckets that stay allocated."""
    if scheme.flat_buffers:
        return weights.trainable_params * weights.trainable_size if scheme.narrow_gradients else 0
    if "optimizer" in case.offload or (replicas > 1 and case.sharding.startswith("zero")):
        return min(weights.trainable_params, ZERO_BUCKET_PARAMS) * weights.trainable_size
    if replicas > 1 and not scheme.gathers:
        # Without gradient_as_bucket_view, DDP's buckets are a second copy of the gradients.
        return weights.gradient_bytes
    return 0


def _among(holders: list[Holders], op: str, size_bytes: float, calls: float) -> tuple[Launch, ...]:
    """Each group moves its own share."""
    return tuple(
        Launch(group.collective(op, share * size_bytes), op, calls)
        for share, group in holders
        if group.ranks > 1 and size_bytes > 0
    )


def _flat(holders: list[Holders], scheme: Scheme, weights: Weights) -> Transfers:
    bucket_params = max(_FLAT_BUCKET_PARAMS, _FLAT_PIECE_PARAMS * holders[0].group.ranks)
    buckets, sharded = max(round(weights.trainable_params / bucket_params), 1), scheme.optimizer_shards > 1
    op = "reduce_scatter" if sharded and not scheme.narrow_gradients else "all_reduce"
    gradients = weights.gradient_bytes / buckets
    new_weights = weights.trainable_params * weights.trainable_size / buckets if sharded else 0
    hidden = buckets - 1 if scheme.flat_buffers == "overlapped" else 0
    # The last bucket of gradients and the first of weights have no compute to hide behind.
    return Transfers(
        first_forward=_among(holders, "all_gather", new_weights, hidden),
        reduce=_among(holders, op, gradients, hidden),
        each_reduction=_among(holders, op, gradients, buckets - hidden),
        each_step=_among(holders, "all_gather", new_weights, buckets - hidden),
    )


def _replicated(case: Train, holders: list[Holders], weights: Weights) -> Transfers:
    def in_buckets(op: str, total: float, bucket: float) -> tuple[Launch, ...]:
        calls = max(1, round(total / bucket)) if total else 1
        return _among(holders, op, total / calls, calls)

    gradients = weights.gradient_bytes
    op = "reduce_scatter" if case.sharding == "zero2" else "all_reduce"
    bucket = DDP_BUCKET_BYTES if case.sharding == "ddp" else ZERO_BUCKET_PARAMS * weights.trainable_size
    # The embedding's gradient comes last, when there is no compute left to hide it.
    last = min(gradients, max(weights.outer.trainable_params * weights.trainable_size / 2, DDP_BUCKET_BYTES))
    return Transfers(
        reduce=in_buckets(op, gradients - last, bucket),
        each_reduction=in_buckets(op, last, last),
        each_step=() if case.sharding == "ddp" else in_buckets("all_gather", gradients, bucket),
    )


def _sharded(case: Train, holders: list[Holders], scheme: Scheme, weights: Weights) -> Transfers:
    sharers = holders
    copies: list[Holders] = []
    if case.sharding == "hsdp":
        within = [(share, group, min(group.ranks, ceil(scheme.weight_shards))) for share, group in holders]
        sharers = [Holders(share, group._replace(ranks=ranks)) for share, group, ranks in within]
        copies = [
            Holders(share / ranks, group._replace(ranks=group.ranks // ranks, stride=group.stride * ranks))
            for share, group, ranks in within
        ]

    def own_units(unit: Unit) -> int:
        return unit.trainable_tensors if scheme.adapter_units else 0

    def collectives(op: str, units: tuple[Unit, ...]) -> tuple[Launch, ...]:
        launches: list[Launch] = []
        for unit in units:
            trainable, pieces = unit.trainable_params * weights.trainable_size, own_units(unit) or 1
            if op == "all_gather":
                launches += _among(sharers, op, trainable / pieces, unit.copies * pieces)
                launches += _among(sharers, op, unit.weight_bytes - trainable, unit.copies)
            else:
                piece = unit.trainable_params * (scheme.gradient_size or weights.trainable_size) / pieces
                launches += _among(sharers, op, piece, unit.copies * pieces)
                launches += _among(copies, "all_reduce", piece, unit.copies * pieces)
        return tuple(launches)

    gathers = collectives("all_gather", weights.layers)
    return Transfers(
        forward=gathers,
        backward=gathers,
        reduce=collectives("reduce_scatter", weights.layers),
        each_micro_step=collectives("all_gather", (weights.outer,)),
        each_reduction=collectives("reduce_scatter", (weights.outer,)),
        units=sum(unit.copies * (1 + own_units(unit)) for unit in weights.layers),
    )
