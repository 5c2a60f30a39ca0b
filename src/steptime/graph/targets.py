"""Which weights get adapters: `lora_targets`, as peft matches it against a model."""

import re
from functools import lru_cache

from steptime.graph.quirks import quirks_of
from steptime.graph.setup import Adapters
from steptime.graph.weights import linear_modules
from steptime.spec.architecture import Architecture
from steptime.spec.errors import SteptimeError, suggest

# One list of targets serves many models, so peft passes over the names that a model lacks. Any other is a slip.
_USUAL_NAME = re.compile(r"(\w+_)?proj(_\w+)?|w[123qkvo]|fc\d?|c_\w+|dense\w*|query\w*|key|value|router|\w*gate")
# peft's target_parameters, for the stack of gate and up projections and for that of down projections.
_STACKS = ("experts.gate_up_proj", "experts.down_proj")


@lru_cache(maxsize=256)
def adapters_of(
    architecture: Architecture,
    lora_targets: str,
    rank: int,
    dropout: bool,
    dtype: str,
    all_reaches_experts: bool = True,
) -> Adapters:
    """A name with a path, such as shared_expert.up_proj, leaves the routed experts alone."""
    linears = linear_names(architecture)
    routed = quirks_of(architecture).expert_targets or ()
    converted = {*routed, "gate"} if routed else set()
    names = {name.strip() for name in lora_targets.split("+")}
    if "all-linear" in names:
        names = names - {"all-linear"} | linears
        on_experts = converted if all_reaches_experts else set()
    else:
        on_experts = {name.removeprefix("experts.") for name in names} & converted
    stacks = [stack in names and architecture.has_experts for stack in _STACKS]
    leaves = {name.rpartition(".")[2] for name in names if not name.startswith("experts.")}
    targets, absent = leaves & linears, sorted(leaves - linears - on_experts)
    slips = [name for name in absent if not _USUAL_NAME.fullmatch(name)]
    if slips or not (targets or on_experts or any(stacks)):
        known, name = linears | converted, (slips or absent or sorted(names))[0]
        raise SteptimeError(
            f"lora_targets names {name!r}, which is not a linear layer in {architecture.family}'s blocks."
            f"{suggest(name, known)} Choose from {'+'.join(sorted(known))}, or all-linear"
        )
    # The experts' gate and up projections are one weight, which takes both their ranks.
    inputs = len(on_experts.intersection(routed[:2])) or (1 if stacks[0] else 0)
    outputs = 1 if stacks[1] or on_experts.intersection(routed[2:]) else 0
    ranks = (rank * inputs, rank * outputs)
    return Adapters(rank, frozenset(targets), dropout, dtype, ranks, "gate" in on_experts, absent=tuple(absent))


@lru_cache(maxsize=256)
def linear_names(architecture: Architecture) -> frozenset[str]:
    return frozenset(linear.name for layer, _ in architecture.layers for linear in linear_modules(layer))


def default_targets(architecture: Architecture) -> str:
    """peft's own choice: queries and values, or the projection that holds them."""
    names = linear_names(architecture)
    choices = ({"q_proj", "v_proj"}, {"qkv_proj"}, {"c_attn"})
    return next(("+".join(sorted(choice)) for choice in choices if choice <= names), "all-linear")
