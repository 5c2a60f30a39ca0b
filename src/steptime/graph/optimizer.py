"""The optimizer step: its state, its scratch memory and its passes over the weights."""

from typing import NamedTuple

from steptime.graph.graph import Graph, Launch, Stage
from steptime.graph.weights import Weights
from steptime.ops.collective import HostCopy
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Stream
from steptime.spec.case import Train
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS


class _Recipe(NamedTuple):
    #: In tensors of the weights' size: state kept, scratch during the step, and traffic of one step.
    states: int
    scratch: int
    traffic: int
    kernels: int
    #: Bytes of state for each parameter that do not follow the weights' format.
    fixed_state_bytes: float = 0
    #: The kernels run once for each tensor, not once for all.
    per_tensor: bool = False


# adamw is torch's foreach path: eight kernels, one of which writes the square root of the second moment to a
# temporary. The 8-bit states carry an fp32 scale for each 256 values. Adafactor's factored state is negligible.
_EIGHT_BIT = _Recipe(states=0, scratch=0, traffic=3, kernels=1, fixed_state_bytes=2 + 8 / 256, per_tensor=True)
_RECIPES = {
    "adamw": _Recipe(states=2, scratch=1, traffic=20, kernels=8),
    "adamw-fused": _Recipe(states=2, scratch=0, traffic=7, kernels=1),
    "adamw-8bit": _EIGHT_BIT,
    # torchao's 4-bit states have an fp32 scale for each 128 values.
    "adamw-4bit": _EIGHT_BIT._replace(fixed_state_bytes=1 + 8 / 128),
    "paged-adamw": _EIGHT_BIT._replace(fixed_state_bytes=8),
    "paged-adamw-8bit": _EIGHT_BIT,
    # One momentum for each matrix of the layers. All else falls to AdamW, and has two.
    "muon": _Recipe(states=1, scratch=0, traffic=14, kernels=8, per_tensor=True),
    "adafactor": _Recipe(states=0, scratch=0, traffic=18, kernels=18, per_tensor=True),
    "sgd": _Recipe(states=0, scratch=0, traffic=3, kernels=1),
}
# Adafactor holds an fp32 gradient, weight, update and square of the tensor that it is updating.
_ADAFACTOR_SCRATCH_BYTES = 16
_NEWTON_SCHULZ_STEPS = 5
# The update is bound by host memory, of which one process reaches about a third on a server.
_PARALLEL_HOST_UPDATES = 3
# What paged state leaves free: the CUDA context, and the allocator's slack as a share of the tensors.
_PAGING_HEADROOM_BYTES, _PAGING_HEADROOM_SHARE = 1.5 * 2**30, 0.03


class Update(NamedTuple):
    stage: Stage
    state_bytes: float = 0
    scratch_bytes: float = 0
    #: State in unified memory, which torch's allocator does not count.
    paged_bytes: float = 0
    #: For each GPU.
    host_bytes: float = 0


def lower_update(case: Train, weights: Weights, shards: float) -> Update:
    """The step on one GPU, which holds the state of one in `shards` parameters."""
    recipe, params = _RECIPES[case.optimizer], weights.trainable_params / shards
    if case.updates_on_host:
        return _on_host(case, recipe, weights, params)
    master = PRECISIONS[case.precision].master_copy
    size = 4.0 if master else weights.trainable_size
    state = params * (recipe.states * size + recipe.fixed_state_bytes)
    scratch = params * recipe.scratch * size
    if case.optimizer == "adafactor":
        scratch += min(weights.largest_trainable, params) * _ADAFACTOR_SCRATCH_BYTES
    if case.optimizer == "muon":
        state += weights.outer.trainable_params / shards * size
    if case.optimizer_in_backward:
        scratch = min(scratch, weights.largest_trainable * _ADAFACTOR_SCRATCH_BYTES)
    calls = recipe.kernels * (weights.trainable_tensors if recipe.per_tensor else 1)
    traffic = params * (recipe.traffic * size + 2 * recipe.fixed_state_bytes)
    launches = [Launch(Stream(traffic / calls, new_share=0), "optimizer", calls)]
    if case.optimizer == "muon":
        launches += _newton_schulz(weights, shards, PRECISIONS[case.precision].activations)
    master_bytes = params * 4 if master else 0
    if master:
        # Gradients are cast up before the step, and weights down after it.
        launches.append(Launch(Stream(params * (4 + weights.trainable_size), "strided"), "optimizer", 2))
        scratch += params * 4
    if case.precision.endswith("-fp16"):
        # Loss scaling: the gradients are unscaled and checked for infinities.
        launches.append(Launch(Stream(params * 8), "optimizer"))
    queued = {
        "optimizer_tensor_us": weights.trainable_tensors / (3 if recipe.kernels == 1 else 1),
        "dispatch_us": calls,
    }
    stage = Stage("optimizer", launches, queued=queued, scaled_by="optimizer_factor", queued_early=True)
    paged = state if case.optimizer.startswith("paged") else 0
    return Update(stage, state - paged + master_bytes, scratch, paged)


def with_paging(graph: Graph, device: Device) -> Graph:
    """The driver evicts paged state to the host when tensors need its room, and fetches it for each update."""
    memory = graph.memory
    room = device.memory_bytes - _PAGING_HEADROOM_BYTES - (1 + _PAGING_HEADROOM_SHARE) * memory.peak_bytes
    evicted = memory.unmanaged_bytes - max(room, 0)
    if evicted <= 0:
        return graph
    warning = f"{evicted / 2**30:.1f} GiB of the paged optimizer moves to the host and back in every step."
    return graph._replace(
        stages=[*graph.stages, Stage("optimizer", (Launch(HostCopy(evicted), "offload", 2),))],
        memory=memory._replace(unmanaged_bytes=max(room, 0), host_bytes=memory.host_bytes + evicted),
        warnings=(*graph.warnings, warning),
    )


def _newton_schulz(weights: Weights, shards: float, dtype: str) -> list[Launch]:
    """Each step on an m x n update X, m <= n, is A = X X', then B = bA + cAA, then X = aX + BX."""
    launches = []
    for rows, columns, copies in weights.trained_matrices:
        short, long = sorted((rows, columns))
        gemms = (
            Gemm(short, short, long, dtype),
            Gemm(short, short, short, dtype),
            Gemm(short, long, short, dtype, "nn"),
        )
        launches += [Launch(gemm, "optimizer", _NEWTON_SCHULZ_STEPS * copies / shards) for gemm in gemms]
    return launches


def _on_host(case: Train, recipe: _Recipe, weights: Weights, params: float) -> Update:
    """ZeRO-Offload updates fp32 copies on the CPU, and sends new weights back. FSDP updates its shards as they are."""
    in_place = "parameters" in case.offload and case.sharding != "zero3" and not PRECISIONS[case.precision].master_copy
    size, own_copy = (weights.trainable_size, 0) if in_place else (4, 4)
    turns = max(case.gpus // case.node_count / _PARALLEL_HOST_UPDATES, 1)
    launches = [] if "parameters" in case.offload else [Launch(HostCopy(params * weights.trainable_size), "offload")]
    stage = Stage("optimizer", launches, blocking={"cpu_optimizer_us": params * size / 4 * turns / 1e6})
    return Update(stage, host_bytes=params * (own_copy + size * (1 + recipe.states) + recipe.fixed_state_bytes))
