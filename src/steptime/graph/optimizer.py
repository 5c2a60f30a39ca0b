"""The optimizer step: its state, its scratch memory and its passes over the weights."""

from typing import NamedTuple

from steptime.graph.graph import Launch, Stage
from steptime.graph.weights import Weights
from steptime.ops.collective import HostCopy
from steptime.ops.stream import Stream
from steptime.spec.case import Train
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
    "paged-adamw-8bit": _EIGHT_BIT,
    "adafactor": _Recipe(states=0, scratch=0, traffic=18, kernels=18, per_tensor=True),
    "sgd": _Recipe(states=0, scratch=0, traffic=3, kernels=1),
}
# Adafactor holds an fp32 gradient, weight, update and square of the tensor that it is updating.
_ADAFACTOR_SCRATCH_BYTES = 16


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
    if case.offload in ("optimizer", "parameters"):
        return _on_host(case, recipe, weights, params)
    master = PRECISIONS[case.precision].master_copy
    size = 4.0 if master else weights.trainable_size
    state = params * (recipe.states * size + recipe.fixed_state_bytes)
    scratch = params * recipe.scratch * size
    if case.optimizer == "adafactor":
        scratch += min(weights.largest_trainable, params) * _ADAFACTOR_SCRATCH_BYTES
    calls = recipe.kernels * (weights.trainable_tensors if recipe.per_tensor else 1)
    traffic = params * (recipe.traffic * size + 2 * recipe.fixed_state_bytes)
    launches = [Launch(Stream(traffic / calls, new_share=0), "optimizer", calls)]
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
    paged = state if case.optimizer == "paged-adamw-8bit" else 0
    return Update(stage, state - paged + master_bytes, scratch, paged)


def _on_host(case: Train, recipe: _Recipe, weights: Weights, params: float) -> Update:
    """ZeRO-Offload: the CPU updates fp32 weights, gradients and state, and sends the new weights back."""
    gpus_per_node = case.gpus // case.node_count
    launches = [] if case.offload == "parameters" else [Launch(HostCopy(params * weights.trainable_size), "offload")]
    stage = Stage("optimizer", launches, blocking={"cpu_optimizer_us": params * gpus_per_node / 1e6})
    return Update(stage, host_bytes=params * (8 + 4 * recipe.states + recipe.fixed_state_bytes))
