"""A mixture of experts: route, sort the tokens by expert, run two grouped matmuls, unsort and sum.

The unfused form follows transformers' integrations/moe.py, and the fused one vLLM's fused_moe.
"""

from math import ceil, log, sqrt
from typing import NamedTuple

from steptime.graph.blocks.collectives import trace_expert_exchange
from steptime.graph.blocks.linear import trace_linears
from steptime.graph.blocks.matmul import (
    gradient_gemms,
    packed,
    product_launches,
    trace_input_quantizing,
    trace_matmul,
    unpack_rows,
)
from steptime.graph.blocks.mlp import trace_mlp
from steptime.graph.blocks.norm import trace_norm
from steptime.graph.blocks.pointwise import trace_activation, trace_residual
from steptime.graph.footprint import Bytes
from steptime.graph.graph import Launch
from steptime.graph.quirks import Quirks
from steptime.graph.setup import PassSetup
from steptime.graph.tape import KernelRow, Tape, stream_launches
from steptime.ops.gemm import Gemm
from steptime.spec.blocks import Experts, Linear
from steptime.spec.dtypes import DTYPE_BYTES, WeightFormat


class Routing(NamedTuple):
    """How tokens reach the experts that one GPU holds."""

    local_experts: int
    #: The chance that a token chooses a given expert.
    chance: float
    #: Tokens that choose among these experts, for each token of this GPU's own batch.
    senders: float = 1
    #: `Kernels.routing_exponent`.
    exponent: float = 1

    @property
    def rows_per_token(self) -> float:
        return self.senders * self.local_experts * self.chance

    def touched(self, tokens: float) -> float:
        """The expected number of these experts that get any token."""
        return float(self.local_experts * (1 - (1 - self.chance) ** ((tokens * self.senders) ** self.exponent)))


class _Grouped(NamedTuple):
    """One projection of every expert."""

    setup: PassSetup
    routing: Routing
    linear: Linear
    dtype: str
    #: All experts multiply in one kernel.
    together: bool
    #: Of an adapter, which is merged into a copy of every expert's weight on each pass (peft's ParamWrapper).
    rank: int

    @property
    def stored(self) -> WeightFormat | None:
        return self.setup.storage.stored("experts", self.linear)

    @property
    def trains(self) -> bool:
        return self.setup.trains_weights or self.rank > 0


def trace_experts(tape: Tape, block: Experts, quirks: Quirks, input_size: float) -> None:
    setup, expert, parallel = tape.setup, block.expert, tape.setup.parallel
    fused = tape.kernels.experts == "fused"
    if _hand_written(tape):
        quirks = Quirks()
    chance = 1 if quirks.dense_experts else block.active / (block.count * parallel.ep)
    routing = Routing(block.count, chance, parallel.ep * parallel.etp / parallel.tp, tape.kernels.routing_exponent)
    hidden, rows = expert.linears[0].inputs, routing.rows_per_token
    stored = setup.storage.stored("experts", expert.linears[0])
    input_saved = _trace_router(tape, block, quirks, input_size)
    for linear in block.linears:
        reads_input = linear.inputs == block.router.inputs
        trace_linears(tape, (linear,), "router", input_size, input_saved=input_saved and reads_input)

    # grouped_mm is not autocast, so fp32 weights multiply in fp32.
    in_fp32 = tape.weight_size != tape.size and not (stored or quirks.dense_experts)
    dtype, size = ("fp32", 4.0) if in_fp32 else (setup.plain_matmul, tape.size)
    if tape.kernels.experts == "permuted":
        dtype = setup.matmul
    together = tape.kernels.experts != "looped" or quirks.dense_experts
    ranks = setup.adapters.expert_ranks if setup.adapters else (0, 0)
    up, down = (
        _Grouped(setup, routing, linear, dtype, together, rank)
        for linear, rank in zip(expert.linears, ranks, strict=True)
    )
    # A server quantises each token before it sends it.
    sent_size = DTYPE_BYTES[setup.storage.multiplied_in(stored, dtype)] if fused and stored else tape.size
    trace_expert_exchange(tape, rows, ceil(hidden * sent_size / tape.size), block.active)
    if tape.kernels.experts == "permuted":
        # Once to send them, and once more to sort what arrives by expert.
        sorts = 2 if parallel.ep > 1 else 1
        tape.both("router", rows * hidden, KernelRow("permute, and back", size, size, calls=2 * sorts - 1))
    elif not fused:
        tape.forward.streams("router", rows * hidden, KernelRow("gather by expert", size, size, "strided"))
        tape.backward.streams("router", rows * hidden, KernelRow("scatter and add", 2 * size, size, "strided", 2))
    # The fused kernel gathers its own rows, so each token is quantised only once.
    trace_input_quantizing(tape, stored, hidden * (routing.senders if fused else rows))
    _trace_grouped(tape, up)
    activation = quirks.expert_activation or expert.activation
    trace_activation(tape, activation, rows * expert.width, size, gated=expert.gated, halves=expert.gated)
    trace_input_quantizing(tape, stored, rows * expert.width)
    _trace_grouped(tape, down)
    trace_expert_exchange(tape, rows, hidden, block.active)
    _trace_combine(tape, routing, hidden, size, quirks)
    if block.shared:
        trace_mlp(tape, block.shared, input_size, input_saved=input_saved and not quirks.normed_router)
    if block.shared and fused:
        trace_residual(tape, block.router.inputs)


def _hand_written(tape: Tape) -> bool:
    return tape.kernels.experts in ("permuted", "fused")


def _trace_router(tape: Tape, block: Experts, quirks: Quirks, input_size: float) -> bool:
    """Returns whether the block's input was saved for the backward pass."""
    setup, router = tape.setup, block.router
    trains = setup.trains_weights or bool(setup.adapters and setup.adapters.routers)
    copied = quirks.fp32_router and input_size != 4
    if quirks.normed_router:
        trace_norm(tape, "rms_fp32", 1, router.inputs, input_size)
    if block.linear_router:
        trace_linears(tape, (router,), "router", input_size, joined_name="router")
    else:
        trace_matmul(
            tape, "router", router.outputs, router.inputs, "fp32" if copied else setup.plain_matmul, trains=trains
        )
        if trains:
            tape.hold(saved=router.inputs * (4 if copied else tape.size))
    if _hand_written(tape):
        tape.both("router", router.outputs, KernelRow("choose, count, sort", tape.size, tape.size, "reduction", 3))
    else:
        tape.both("router", router.outputs, KernelRow("softmax, top-k, normalise", 4, 4, "reduction", 3))
        tape.forward.tiny("router", 10)
        tape.backward.tiny("router", 6)
    # Probabilities in fp32, and for each routed row its weight and three int64 indices.
    tape.hold(saved=router.outputs * 4 + block.active * 32)
    return trains and not copied and input_size == tape.size


def _trace_grouped(tape: Tape, grouped: _Grouped) -> None:
    linear, rank, size = grouped.linear, grouped.rank, DTYPE_BYTES[grouped.dtype]
    experts, rows = grouped.routing.local_experts, grouped.routing.rows_per_token
    weights, adapter_params = linear.inputs * linear.outputs, experts * rank * (linear.inputs + linear.outputs)
    stack = experts * weights * size
    if grouped.stored:
        tape.quantized_matmuls += 1
    if grouped.dtype == "fp8":
        cast = KernelRow("cast, plain and transposed", reads=2, writes=2)
        tape.forward.streams("cast", rows * linear.inputs, cast)
        tape.backward.streams("cast", rows * linear.outputs, cast)
    if rank:
        tape.forward.on_weights("lora", experts * weights, KernelRow("merge the adapter", size, size))
    # Without grouped_mm, autocast keeps a 16-bit copy of the weights.
    casts = tape.weight_size > max(size, 2) and not grouped.stored
    copy = Bytes(fixed=stack if rank or casts or (grouped.stored and tape.setup.storage.unpacking.whole_stacks) else 0)
    unpacked = weights * size if tape.setup.storage.unpacking.covers(grouped.stored) else 0
    operands = Bytes(rows * (linear.inputs + linear.outputs) * size, fixed=unpacked)
    weight_gradient = experts * weights * tape.weight_size if tape.setup.trains_weights else 0
    tape.hold(
        saved=Bytes(rows * linear.inputs * size if grouped.trains else 0, fixed=adapter_params * size) + copy,
        live=operands + copy,
        scratch=operands + Bytes(fixed=stack if rank else 0),
        gradient=weight_gradient + adapter_params * 4,
    )
    tape.forward.by_tokens("experts", _forward_launches, grouped)
    tape.backward.by_tokens("experts", _backward_launches, grouped)
    if linear.bias and tape.kernels.experts != "fused":
        gather = KernelRow("gather each row's bias", size, size, "strided")
        tape.forward.streams("experts", rows * linear.outputs, gather, KernelRow("add it", 2 * size, size, "strided"))
        if grouped.trains:
            tape.backward.streams("experts", rows * linear.outputs, gather._replace(name="scatter to the biases"))


def _forward_launches(tokens: float, grouped: _Grouped) -> list[Launch]:
    """Only the experts that get a token are read."""
    setup, linear = grouped.setup, grouped.linear
    if setup.kernels.experts == "fused":
        touched = grouped.routing.touched(tokens)
        rows = max(tokens * grouped.routing.rows_per_token / touched, 1)
        busiest = _on_busiest_rank(touched, grouped.routing.local_experts, setup.parallel.ep)
        gemm = Gemm(rows, linear.outputs, linear.inputs, grouped.dtype, batch=max(round(busiest), 1), uneven=True)
        return [Launch(packed(setup, gemm, grouped.stored), "experts")]
    gemm, calls = _even_gemm(tokens, grouped)
    if unpack := _unpack_each_expert(grouped, gemm.batch * calls):
        launches = [*unpack, Launch(gemm, "experts", calls)]
    else:
        launches = [launch._replace(calls=calls) for launch in product_launches(setup, "experts", gemm, grouped.stored)]
    return [*launches, Launch(_merging_gemm(grouped), "lora")] if grouped.rank else launches


def _on_busiest_rank(touched: float, local_experts: int, ranks: int) -> float:
    """All ranks wait for the one that touches the most experts. Each one's count is binomial.

    The expected greatest of n normal values is near sqrt(ln n) deviations above their mean: 1.42 for 8, 2.07 for 32.
    """
    deviation = sqrt(touched * (1 - touched / local_experts))
    return min(touched + deviation * sqrt(log(ranks)), local_experts)


def _backward_launches(tokens: float, grouped: _Grouped) -> list[Launch]:
    gemm, calls = _even_gemm(tokens, grouped)
    launches = _unpack_each_expert(grouped, gemm.batch * calls)
    launches += [Launch(gradient, "experts", calls) for gradient in gradient_gemms(gemm, trains=grouped.trains)]
    if grouped.rank:
        launches += [Launch(gradient, "lora") for gradient in gradient_gemms(_merging_gemm(grouped), trains=True)]
    return launches


def _even_gemm(tokens: float, grouped: _Grouped) -> tuple[Gemm, int]:
    """The matmul and its calls, with the rows split evenly over the experts that get any."""
    experts = max(1, round(grouped.routing.touched(tokens)))
    rows = ceil(tokens * grouped.routing.rows_per_token / experts - 1e-9)
    batch, calls = (experts, 1) if grouped.together else (1, experts)
    return Gemm(rows, grouped.linear.outputs, grouped.linear.inputs, grouped.dtype, batch=batch), calls


def _unpack_each_expert(grouped: _Grouped, experts: int) -> list[Launch]:
    """Where no kernel reads the packed weights, they are unpacked in both passes: each expert by itself, or all."""
    setup, stored = grouped.setup, grouped.stored
    if not stored or not setup.storage.unpacking.covers(stored) or setup.storage.unpacking.direct_rows:
        return []
    if setup.storage.unpacking.whole_stacks:
        stack = grouped.routing.local_experts * grouped.linear.inputs * grouped.linear.outputs
        return stream_launches("dequantize", stack, *unpack_rows(setup, stored))
    rows = (row._replace(calls=row.calls * experts) for row in unpack_rows(setup, stored))
    return stream_launches("dequantize", grouped.linear.inputs * grouped.linear.outputs, *rows)


def _merging_gemm(grouped: _Grouped) -> Gemm:
    """lora_B @ lora_A for every expert."""
    linear = grouped.linear
    return Gemm(linear.outputs, linear.inputs, grouped.rank, grouped.dtype, batch=grouped.routing.local_experts)


def _trace_combine(tape: Tape, routing: Routing, hidden: int, size: float, quirks: Quirks) -> None:
    """Each token's rows are weighted and summed."""
    elements = routing.rows_per_token * hidden
    if _hand_written(tape):
        tape.both(
            "router",
            elements + min(routing.senders, routing.rows_per_token) * hidden,
            KernelRow("sum", size, access="reduction"),
        )
        # The routing weights were applied with the activation, so these rows need no saving.
        tape.hold(live=elements * size, scratch=elements * size)
        return
    # Routing weights are fp32, so the weighted rows are too.
    tape.both("router", elements, KernelRow("unsort", size, size, "strided"))
    tape.both("router", elements, KernelRow("weigh", size, 4, "strided"), KernelRow("sum", 4, access="reduction"))
    tape.backward.streams("router", elements, KernelRow("routing weights' gradient", size + 4, 4, "strided", 2))
    saved_tensors = 1 if quirks.dense_experts else 2
    tape.hold(saved=saved_tensors * elements * size, live=elements * (2 * size + 4), scratch=elements * 8)
