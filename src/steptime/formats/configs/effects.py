"""Which way a setting that no field describes can move memory, and how far.

Where an end of the range is a case that can be predicted, it is that case. The bare factors are judgement.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Extreme(NamedTuple):
    """One end of a range: the case with `changes`, and its memory then scaled."""

    changes: Mapping[str, object] = {}
    weights: float = 1
    #: Gradients, optimizer state, activations and buffers.
    working: float = 1


class Effect(NamedTuple):
    least: Extreme = Extreme()
    most: Extreme = Extreme()
    #: The setting no longer matters once this field is overridden.
    settled_by: str | None = None


UNKNOWN = Effect(Extreme(weights=0.5, working=0.5), Extreme(weights=2, working=2))
ONLY_TIME = Effect()
OTHER_KERNEL = Effect(Extreme(working=0.85), Extreme(working=1.15))
FUSED_KERNELS = Effect(Extreme({"fused_kernels": True}, working=0.85))
FEWER_ACTIVATIONS = Effect(Extreme(working=0.5))
SMALLER_BATCH = Effect(Extreme({"batch": 1}))
NO_LENGTH_CAP = Effect(Extreme({"seq": 128, "mean_seq": None}), Extreme({"seq": 32768}), settled_by="seq")
MORE_ACTIVATIONS = Effect(most=Extreme(working=1.5))
FEWER_CHECKPOINTS = Effect(most=Extreme({"checkpointing": False}))
#: A loss of the tool's own needs all the logits, and some fp32 copies of them.
WHOLE_LOGITS = Effect(most=Extreme({"loss": "plain"}, working=1.5))
SECOND_MODEL = Effect(most=Extreme({"loss": "plain"}, weights=2, working=1.5))
#: Fake quantisation makes a copy of each weight, which autograd may keep.
WEIGHT_COPIES = Effect(most=Extreme(weights=2))
#: A second model in 16 bits, even beside a quantised one. A full run has its reference counted already.
UNQUANTIZED_COPY = Effect(most=Extreme({"method": "lora", "quantization": "none"}, weights=2))
FEWER_BITS = Effect(Extreme(weights=0.5))
#: 4.13 bits a weight, not 4.5.
NESTED_SCALES = Effect(Extreme(weights=0.92))
PARTLY_FROZEN = Effect(Extreme({"method": "lora", "lora_rank": 1, "lora_targets": "all-linear", "precision": "bf16"}))
FEWER_ADAPTERS = Effect(Extreme({"lora_rank": 1}))
OTHER_ADAPTERS = Effect(Extreme({"lora_rank": 1}), Extreme(working=1.5))
LESS_STATE = Effect(Extreme({"optimizer": "sgd"}))
LAYERWISE_UPDATE = Effect(Extreme({"optimizer": "sgd", "optimizer_in_backward": True, "accumulation": 1}))
OTHER_OPTIMIZER = Effect(LESS_STATE.least, Extreme({"optimizer": "adamw"}, working=1.5))
LESS_OFFLOAD = Effect(most=Extreme({"offload": "none"}))
MORE_OFFLOAD = Effect(Extreme({"offload": "parameters+activations"}))
LESS_SHARDING = Effect(most=Extreme({"sharding": "zero2"}))
#: Over at most the 8 GPUs of a node.
MORE_SHARDING = Effect(Extreme(weights=1 / 8, working=1 / 8))
IMAGES = Effect(most=Extreme({"train_vision": True}, working=1.25))


class Label(NamedTuple):
    """What a key that is not read stands for."""

    meaning: str
    effect: Effect
