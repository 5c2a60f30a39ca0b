"""A whole model's pass, traced once for each set-up and then sized for any batch."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from steptime.graph.batch import Batch
from steptime.graph.blocks.head import sampling_program, trace_embedding, trace_final_norm
from steptime.graph.blocks.layer import trace_layer
from steptime.graph.blocks.loss import WHOLE_LOSSES, LossPass, trace_loss
from steptime.graph.footprint import Bytes
from steptime.graph.launches import Program
from steptime.graph.recompute import Recompute, checkpoint
from steptime.graph.setup import PassSetup
from steptime.graph.tape import Tape
from steptime.spec.architecture import Architecture


class InferencePass(NamedTuple):
    """From token ids to the next tokens."""

    layers: list[Tape]
    #: The embedding and the final norm.
    ends: Tape
    program: Program

    def live_bytes(self, batch: Batch) -> float:
        """The most that any layer holds at once, beside the weights, the cache and the residual stream."""
        return max(tape.footprint.inference_peak.at(batch) for tape in self.layers)

    @property
    def quantized_matmuls(self) -> float:
        return sum(tape.layers * tape.quantized_matmuls for tape in self.layers)


class TrainingPass(NamedTuple):
    setup: PassSetup
    layers: list[Tape]
    #: The layers' forward kernels: those that checkpointing runs again, and the rest.
    replayed: Program
    skipped: Program
    backward: Program
    #: What all the layers keep from the forward pass.
    saved: Bytes
    #: The embedding and the final norm, with what they and the LM head save.
    ends_forward: Program
    ends_backward: Program
    ends_saved: Bytes
    loss: LossPass


@lru_cache(maxsize=1024)
def inference_pass(model: Architecture, setup: PassSetup) -> InferencePass:
    layers, ends = _trace_layers(model, setup), _trace_ends(model, setup)
    records = (record for tape in (*layers, ends) for record in tape.forward.records)
    return InferencePass(layers, ends, Program(records, sampling_program(model, setup)))


@lru_cache(maxsize=1024)
def training_pass(model: Architecture, setup: PassSetup, loss: str, recompute: Recompute = "none") -> TrainingPass:
    layers, ends = _trace_layers(model, setup), _trace_ends(model, setup)
    layer_input = Bytes(model.hidden * setup.weight_size * setup.parallel.token_share)
    checkpoints = [checkpoint(tape, recompute, layer_input) for tape in layers]
    if setup.trains_head or loss not in WHOLE_LOSSES:
        # The LM head's input, for its weight's gradient or to compute the logits again.
        ends.hold(saved=model.hidden * setup.size * ends.saved_input_share)
    # The tiled loss casts the LM head a tile at a time, so autocast keeps no copy of it.
    ends_saved = replace(ends.footprint.saved, fixed=0) if loss == "tiled" else ends.footprint.saved
    return TrainingPass(
        setup,
        layers,
        replayed=Program(record for each in checkpoints for record in each.replayed),
        skipped=Program(record for each in checkpoints for record in each.skipped),
        backward=Program(record for tape in layers for record in tape.backward.records),
        saved=sum((each.kept * tape.layers for each, tape in zip(checkpoints, layers, strict=True)), Bytes()),
        ends_forward=Program(ends.forward.records),
        ends_backward=Program(ends.backward.records),
        ends_saved=ends_saved,
        loss=trace_loss(model, setup, loss),
    )


def _trace_layers(model: Architecture, setup: PassSetup) -> list[Tape]:
    return [trace_layer(model, layer, count, setup) for layer, count in model.layers]


def _trace_ends(model: Architecture, setup: PassSetup) -> Tape:
    tape = Tape(setup)
    trace_embedding(tape, model)
    trace_final_norm(tape, model)
    return tape
