"""Data parallelism and offload: what each replica holds, and what it sends in a step."""

from typing import NamedTuple

from steptime.graph.graph import Launch
from steptime.graph.parallel import Parallelism
from steptime.graph.weights import Unit, Weights
from steptime.ops.collective import HostCopy
from steptime.spec.case import Train

# DistributedDataParallel's bucket_cap_mb, and DeepSpeed's reduce_bucket_size.
DDP_BUCKET_BYTES = 25 * 2**20
ZERO_BUCKET_PARAMS = 5e8


class Scheme(NamedTuple):
    """Each replica holds one part in this many of the weights, the gradients and the optimizer's state."""

    weight_shards: int
    gradient_shards: int
    optimizer_shards: int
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


class Transfers(NamedTuple):
    #: Beside the layers' compute, in each micro-step.
    forward: tuple[Launch, ...] = ()
    backward: tuple[Launch, ...] = ()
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


def transfers_of(case: Train, parallel: Parallelism, scheme: Scheme, weights: Weights) -> Transfers:
    """All but those of offloaded activations, which follow the batch."""
    transfers = Transfers()
    if scheme.weight_shards > 1:
        transfers = _sharded(parallel, scheme, weights)
    elif parallel.dp > 1:
        transfers = _replicated(case, parallel, weights)
    depth = sum(unit.copies for unit in weights.layers)
    if case.offload == "parameters":
        transfers = transfers.with_host_copies(weights.weight_bytes / scheme.weight_shards, depth)
        transfers = transfers._replace(units=transfers.units or depth)
    if case.offload in ("optimizer", "parameters"):
        to_host = Launch(HostCopy(weights.gradient_bytes / scheme.optimizer_shards / depth), "offload", depth)
        transfers = transfers._replace(reduce=(*transfers.reduce, to_host))
    return transfers._replace(tensors=sum(unit.copies * unit.tensors for unit in weights.layers))


def buffer_bytes(case: Train, parallel: Parallelism, scheme: Scheme, weights: Weights) -> float:
    """Gradient buckets that stay allocated."""
    if case.offload == "optimizer" or (parallel.dp > 1 and case.sharding.startswith("zero")):
        return min(weights.trainable_params, ZERO_BUCKET_PARAMS) * weights.trainable_size
    if parallel.dp > 1 and not scheme.gathers:
        # Without gradient_as_bucket_view, DDP's buckets are a second copy of the gradients.
        return weights.gradient_bytes
    return 0


def _replicated(case: Train, parallel: Parallelism, weights: Weights) -> Transfers:
    def in_buckets(op: str, total: float, bucket: float) -> tuple[Launch, ...]:
        calls = max(1, round(total / bucket))
        return (Launch(parallel.collective("dp", op, total / calls), op, calls),) if total else ()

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


def _sharded(parallel: Parallelism, scheme: Scheme, weights: Weights) -> Transfers:
    def own_units(unit: Unit) -> int:
        return unit.trainable_tensors if scheme.adapter_units else 0

    def collectives(op: str, units: tuple[Unit, ...]) -> tuple[Launch, ...]:
        launches = []
        for unit in units:
            trainable, pieces = unit.trainable_params * weights.trainable_size, own_units(unit) or 1
            frozen = unit.weight_bytes - trainable if op == "all_gather" else 0
            for size, calls in ((trainable / pieces, pieces), (frozen, 1)):
                if size > 0:
                    launches.append(Launch(parallel.collective("dp", op, size), op, unit.copies * calls))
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
