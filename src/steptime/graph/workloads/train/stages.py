"""Orders a micro-step's kernels, transfers and host work into the stages of a training step."""

from math import ceil
from typing import NamedTuple

from steptime.graph.batch import Batch
from steptime.graph.data_parallel import Transfers
from steptime.graph.graph import NO_WORK, HostWork, Launch, Ramp, Stage
from steptime.graph.launches import Launches, Program
from steptime.graph.passes import TrainingPass
from steptime.graph.workloads.train.run import TrainingRun
from steptime.ops.stream import Stream
from steptime.spec.case import Train
from steptime.spec.device import Device

_CROWDED = (
    "Weights, gradients and optimizer state nearly fill each GPU, and on this host FSDP then loses time in every step"
    " freeing the allocator's cache. More GPUs avoid that."
)
_NO_LAUNCHES = Launches.of(())


class _MicroStep(NamedTuple):
    run: TrainingRun
    traced: TrainingPass
    batch: Batch
    transfers: Transfers
    repeats: int
    #: The layers' forward kernels, as `TrainingPass` splits them.
    replayed: Launches
    skipped: Launches
    loss_chunks: int


def step_stages(case: Train, run: TrainingRun, traced: TrainingPass, batch: Batch, device: Device) -> list[Stage]:
    """Of the busiest rank."""
    transfers = run.transfers
    if "activations" in case.offload:
        transfers = transfers.with_host_copies(traced.saved.at(batch), max(run.model.depth, 1))
    stages = _passes(case, _micro_step(run, traced, batch, transfers, case.micro_steps))
    if case.phase == "step":
        stages.append(run.update.stage)
        if transfers.each_step:
            stages.append(Stage("communication", transfers.each_step))
        if run.scheme.stream_pools:
            stages.append(_allocator(run, device))
    return stages


def pipeline_stages(case: Train, rest: TrainingRun, traced: TrainingPass, batch: Batch) -> list[Stage]:
    """What the busiest rank waits for: the first micro-batch on its way in, and the last on its way out.

    Between them they pass every other rank once in each direction, or with interleaving one chunk of each
    (Narayanan et al. 2021, section 2.2).
    """
    parallel, chunks = rest.parallel, case.virtual_stages
    passing = _passes(case, _micro_step(rest, traced, batch, Transfers(), repeats=1))
    bubble = [stage._replace(name="bubble", repeats=stage.repeats / chunks) for stage in passing]
    # Under sequence parallelism each rank sends only its own tokens.
    message_bytes = batch.tokens * rest.model.hidden * rest.setup.weight_size * parallel.token_share
    send = parallel.collective("pp", "send", message_bytes)._replace(
        exposed_by="pp_exposed_share" if chunks > 1 else None
    )
    sends = (1 if case.phase == "forward" else 2) * (case.micro_steps * chunks + parallel.pp - 1)
    return [*bubble, Stage("communication", (Launch(send, "pp send"),), sends)]


def scoring_stages(name: str, run: TrainingRun, traced: TrainingPass, batch: Batch, passes: float) -> list[Stage]:
    """Forward passes that keep no gradients."""
    step = _micro_step(run, traced, batch, run.transfers._replace(first_forward=()), repeats=1)
    return [stage._replace(name=name, repeats=passes, blocking=NO_WORK) for stage in _forward(step)]


def _micro_step(run: TrainingRun, traced: TrainingPass, batch: Batch, transfers: Transfers, repeats: int) -> _MicroStep:
    labelled = ceil(batch.tokens * traced.loss.token_share)
    chunks = ceil(labelled / traced.loss.chunk_tokens(labelled))
    replayed = _NO_LAUNCHES if run.recompute == "none" else traced.replayed.over(batch)
    return _MicroStep(run, traced, batch, transfers, repeats, replayed, traced.skipped.over(batch), chunks)


def _passes(case: Train, step: _MicroStep) -> list[Stage]:
    return _forward(step) if case.phase == "forward" else _forward(step) + _backward(step)


def _forward(step: _MicroStep) -> list[Stage]:
    run, transfers, repeats = step.run, step.transfers, step.repeats
    dispatch, layers = run.launching.forward, step.replayed + step.skipped
    queued = {dispatch: layers.calls, **run.launching.each_pass, **_gathering(transfers, passes=1)}
    stages = [Stage("communication", transfers.each_micro_step, repeats)] if transfers.each_micro_step else []
    stage = _over_layers(run, "forward", layers, repeats, queued, transfers.forward, run.between_micro_steps)
    if transfers.first_forward:
        stages.append(stage._replace(repeats=1, overlapped=transfers.forward + transfers.first_forward))
        stage = stage._replace(repeats=repeats - 1)
    stages.append(stage)
    if run.has_head:
        stages.append(_at_the_ends(step, step.traced.ends_forward, step.traced.loss.forward, dispatch))
    return stages


def _backward(step: _MicroStep) -> list[Stage]:
    """The last is the final micro-step's pass over the layers."""
    run, traced, transfers, repeats = step.run, step.traced, step.transfers, step.repeats
    launching, layers = run.launching, traced.backward.over(step.batch)
    stages = (
        [_at_the_ends(step, traced.ends_backward, traced.loss.backward, launching.backward)] if run.has_head else []
    )
    queued = {launching.backward: layers.calls, **launching.each_pass}
    queued |= _gathering(transfers, passes=1 if run.recompute == "none" else 2)
    if run.recompute != "none":
        queued[launching.forward] = queued.get(launching.forward, 0) + step.replayed.calls
        layers = step.replayed + layers
    if run.recompute == "until_saved":
        # A reentrant checkpoint does not stop there. Which kind runs depends on the host's software.
        queued[launching.forward] += step.skipped.calls
        stages.append(Stage("backward", step.skipped, repeats, scaled_by="replay_tail_share"))
    # With one buffer and no gradients of autograd's own, each matmul adds to the sum itself.
    if repeats > 1 and run.weights.trainable_tensors and (run.scheme.narrow_gradients or not run.scheme.flat_buffers):
        stages.append(Stage("backward", (_accumulation(run),), repeats - 1))
    reductions = repeats if run.scheme.reduces_always else 1
    if transfers.each_reduction:
        stages.append(Stage("communication", transfers.each_reduction, reductions))
    if repeats > reductions:
        stages.append(_over_layers(run, "backward", layers, repeats - reductions, queued, transfers.backward, {}))
    stages.append(_over_layers(run, "backward", layers, reductions, queued, transfers.backward + transfers.reduce, {}))
    return stages


def _at_the_ends(step: _MicroStep, ends: Program, loss: Program, dispatch: str) -> Stage:
    chunk_tokens = step.batch.tokens * step.traced.loss.token_share / step.loss_chunks
    launches = ends.over(step.batch) + loss.tokenwise(chunk_tokens, step.loss_chunks)
    return Stage("loss", launches, step.repeats, {dispatch: launches.calls}, ratios=step.run.launching.ratios)


def _over_layers(
    run: TrainingRun,
    name: str,
    launches: Launches,
    repeats: int,
    queued: HostWork,
    overlapped: tuple[Launch, ...],
    blocking: HostWork,
) -> Stage:
    how = run.launching
    return Stage(
        name, launches, repeats, queued, blocking, overlapped, how.exposed_by, how.scaled_by, ratios=how.ratios
    )


def _gathering(transfers: Transfers, passes: int) -> dict[str, float]:
    if not transfers.units:
        return {}
    return {"gather_unit_us": passes * transfers.units, "gather_tensor_us": passes * transfers.tensors}


def _accumulation(run: TrainingRun) -> Launch:
    """Each new gradient is added to the sum in place: two reads and a write."""
    tensors = run.weights.trainable_tensors
    tensor_bytes = run.weights.gradient_bytes / run.scheme.gradient_shards / tensors
    return Launch(Stream(3 * tensor_bytes, new_share=0), "accumulate", tensors)


def _allocator(run: TrainingRun, device: Device) -> Stage:
    """Once long-lived tensors leave the streams' pools no room side by side, every step frees and refills them."""
    weights, scheme = run.weights, run.scheme
    gradients = weights.gradient_bytes / scheme.gradient_shards
    long_lived = weights.weight_bytes / scheme.weight_shards + gradients + run.update.state_bytes
    crowding = Ramp(long_lived / device.memory_bytes, "crowded_share", "crowded_width_share", _CROWDED)
    return Stage("allocator", (), blocking={"cache_flush_us": device.memory_mib / 1024}, ramp=crowding)
