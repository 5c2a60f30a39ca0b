"""Peak memory of training: the largest of the few moments at which it can fall."""

from collections.abc import Iterator
from typing import NamedTuple

from steptime.graph.batch import Batch
from steptime.graph.blocks.loss import WHOLE_LOSSES, LogitBytes, evaluation_logit_bytes
from steptime.graph.graph import Memory
from steptime.graph.passes import TrainingPass, inference_pass
from steptime.graph.workloads.train.lengths import split_context
from steptime.graph.workloads.train.run import TrainingRun
from steptime.spec.case import Train


class Moment(NamedTuple):
    """Bytes that are live then, beyond those that always are."""

    when: str
    gradients: float = 0
    activations: float = 0
    logits: float = 0
    buffers: float = 0
    weights: float = 0
    optimizer: float = 0

    def total(self) -> float:
        return self.gradients + self.activations + self.logits + self.buffers + self.weights + self.optimizer


def peak_memory(case: Train, run: TrainingRun, traced: TrainingPass, batch: Batch) -> Memory:
    """In the steady state, when the optimizer's state exists. `batch` has the longest sequences."""
    scheme, saved = run.scheme, traced.saved.at(batch)
    update = run.update if case.phase == "step" else run.update._replace(state_bytes=0, paged_bytes=0, host_bytes=0)
    # Offload keeps about one layer's tensors in flight.
    kept = saved / max(run.model.depth, 1) if "activations" in case.offload else saved
    moments = list(_in_passes(case, run, traced, batch, kept))
    if run.in_flight > 1:
        # Later micro-batches wait in the pipeline throughout.
        waiting = (run.in_flight - 1) * kept
        moments = [moment._replace(activations=moment.activations + waiting) for moment in moments]
    if case.phase == "step":
        reduced = _gradient_bytes(case, run) / (scheme.optimizer_shards if scheme.gathers else scheme.gradient_shards)
        moments.append(Moment("in the optimizer step", gradients=reduced, optimizer=update.scratch_bytes))
    if case.eval_batch:
        moments.append(_evaluating(run, traced, split_context(case.eval_batch, case.seq, case.context_parallel)))
    peak = max(moments, key=Moment.total)
    shard = run.weights.weight_bytes / scheme.weight_shards
    parts = {
        "weights": peak.weights + (0 if "parameters" in case.offload else shard),
        "gradients": peak.gradients,
        "optimizer": peak.optimizer + update.state_bytes,
        "activations": peak.activations,
        "logits": peak.logits,
        "buffers": peak.buffers + run.buffer_bytes,
    }
    on_host = update.host_bytes + (shard if "parameters" in case.offload else 0)
    if "activations" in case.offload:
        on_host += saved * run.in_flight
    host_bytes = on_host * (case.gpus // case.node_count)
    when = f"{peak.when} of pipeline stage {run.pipeline_rank + 1}" if case.pipeline_parallel > 1 else peak.when
    held = {part: size for part, size in parts.items() if size}
    return Memory(held, when, host_bytes, update.paged_bytes, run.loading_host_bytes)


def _in_passes(case: Train, run: TrainingRun, traced: TrainingPass, batch: Batch, kept: float) -> Iterator[Moment]:
    model, scheme, setup = run.model, run.scheme, traced.setup
    outer = run.weights.outer.weight_bytes if scheme.gathers else 0
    if scheme.tables_apart and not model.tied:
        outer /= 2
    gradients = _gradient_bytes(case, run) / scheme.gradient_shards
    earlier = gradients if case.micro_steps > 1 or scheme.flat_buffers else 0
    at_loss = kept + traced.ends_saved.at(batch) + _residual_bytes(run, batch)
    logits = traced.loss.held_bytes(batch.tokens) if run.has_head else LogitBytes(0, 0)
    cached_casts = 0.0
    if case.checkpointing and not scheme.gathers:
        # Checkpointing drops autocast's copies of the weights from the graph, but its cache keeps them until the loss.
        cached_casts = sum(tape.layers * tape.footprint.cast_bytes for tape in traced.layers)
    yield Moment("in the loss", earlier, at_loss, logits.forward, outer, weights=cached_casts)
    if case.phase == "forward":
        return
    yield Moment("in the loss", earlier, at_loss, logits.backward, outer)

    has_table = run.has_head or run.pipeline_rank == 0
    table = model.vocab * model.hidden * setup.weight_size if setup.trains_head and has_table else 0
    if table and run.has_head:
        logit_gradient = batch.tokens * model.vocab * setup.size if run.loss in WHOLE_LOSSES else 0
        yield Moment("in the LM head's backward pass", earlier + table, at_loss, logit_gradient, outer)
    between_tables = Moment("", gradients=earlier, buffers=0 if scheme.tables_apart else outer)
    yield from _in_layers(case, run, traced, batch, kept, between_tables, table)
    # The embedding's new gradient is whole, and so is each tensor that it then goes into or comes from.
    tied_sum = 2 * table if model.tied else 0
    added_to_earlier = table if earlier else 0
    scattered = 2 * table if scheme.gathers else 0
    yield Moment("at the end of the backward pass", gradients + tied_sum + added_to_earlier + scattered, buffers=outer)


def _in_layers(
    case: Train, run: TrainingRun, traced: TrainingPass, batch: Batch, kept: float, before: Moment, table: float
) -> Iterator[Moment]:
    """The backward pass of each kind of layer, were it the first or the last. `table` is the LM head's gradient."""
    scheme, weights, tied = run.scheme, run.weights, run.model.tied
    residual, gradients = _residual_bytes(run, batch), _gradient_bytes(case, run) / scheme.gradient_shards
    # The head's gradient waits for the embedding's when the two are tied or share an FSDP unit.
    at_start = before.gradients + (table if tied or scheme.gathers or not before.gradients else 0)
    # The incoming gradient. Adapters peak while a checkpoint replays, when the residual stream is live as well.
    streams = 2 * residual if case.checkpointing and case.method != "full" else residual
    left_over = 2 * kept if scheme.keeps_checkpoints else residual if case.checkpointing else 0
    # At the last layer the embedding has no gradient yet. In its place may be the head's, still whole.
    unfinished = -table / scheme.gradient_shards
    if scheme.gathers:
        unfinished += table - table / scheme.gradient_shards
    elif tied:
        unfinished += table
    for tape, unit in zip(traced.layers, weights.layers, strict=True):
        footprint = tape.footprint
        gathered = unit.weight_bytes if scheme.gathers else 0
        reducing = footprint.gradient_bytes if scheme.gathers or scheme.gradient_shards > 1 else 0
        adds_in_place = before.gradients and not reducing
        working = streams + (
            footprint.backward_peak.at(batch) if adds_in_place else footprint.growing_peak_bytes(batch)
        )
        others = (
            kept
            if run.recompute not in ("none", "attention") or "activations" in case.offload
            else kept - footprint.saved.at(batch)
        )
        yield Moment("early in the backward pass", at_start, others + working, buffers=before.buffers + 2 * gathered)
        done = gradients * (1 - unit.trainable_params / (weights.trainable_params or 1)) + unfinished
        yield Moment(
            "late in the backward pass",
            gradients=at_start if before.gradients else max(done, 0),
            activations=working + left_over,
            buffers=before.buffers + gathered + reducing,
        )


def _evaluating(run: TrainingRun, traced: TrainingPass, batch: Batch) -> Moment:
    kernels = traced.setup.kernels
    if kernels.compiled:
        kernels = kernels._replace(norm="eager", rope="eager", activation="eager", compiled=False)
    setup, weights = traced.setup._replace(kernels=kernels, training=False), run.weights
    residual, in_layers = _residual_bytes(run, batch), inference_pass(run.model, setup).live_bytes(batch)
    logits = evaluation_logit_bytes(traced.loss.model, setup, batch.tokens)
    if kernels.evaluates_through_loss:
        logits = min(logits, traced.loss.held_bytes(batch.tokens).forward)
    gathered = 0.0
    if run.scheme.gathers:
        gathered = weights.outer.weight_bytes + 2 * max(unit.weight_bytes for unit in weights.layers)
    if logits > in_layers + residual:
        return Moment("while evaluating", activations=residual, logits=logits, buffers=gathered)
    return Moment("while evaluating", activations=in_layers + 2 * residual, buffers=gathered)


def _residual_bytes(run: TrainingRun, batch: Batch) -> float:
    return batch.tokens * run.model.hidden * run.setup.weight_size * run.parallel.token_share


def _gradient_bytes(case: Train, run: TrainingRun) -> float:
    """All the gradients that stay on the GPUs."""
    return 0 if case.updates_on_host or case.optimizer_in_backward else run.weights.gradient_bytes
