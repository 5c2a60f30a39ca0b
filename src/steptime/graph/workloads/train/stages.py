"""Orders a micro-step's kernels, transfers and host work into the stages of a training step."""

from math import ceil
from typing import NamedTuple

from steptime.graph.batch import Batch
from steptime.graph.data_parallel import Transfers
from steptime.graph.graph import HostWork, Launch, Ramp, Stage
from steptime.graph.launches import Launches
from steptime.graph.passes import TrainingPass
from steptime.graph.workloads.train.memory import saved_in_layers
from steptime.graph.workloads.train.run import TrainingRun
from steptime.ops.stream import Stream
from steptime.spec.case import Train
from steptime.spec.device import Device

_CROWDED = (
    "Weights, gradients and optimizer state nearly fill each GPU, and on this host FSDP then loses time in every step"
    " freeing the allocator's cache. More GPUs avoid that."
)


class _MicroStep(NamedTuple):
    case: Train
    run: TrainingRun
    traced: TrainingPass
    batch: Batch
    transfers: Transfers
    #: The layers' forward kernels, as `TrainingPass` splits them.
    replayed: Launches
    tail: Launches
    loss_chunks: int


def step_stages(case: Train, run: TrainingRun, traced: TrainingPass, batch: Batch, device: Device) -> list[Stage]:
    transfers = run.transfers
    if case.offload == "activations":
        transfers = transfers.with_host_copies(saved_in_layers(case, run, traced, batch), run.model.depth)
    chunks = ceil(batch.tokens / traced.loss.chunk_tokens(batch.tokens))
    step = _MicroStep(case, run, traced, batch, transfers, traced.replayed.over(batch), traced.tail.over(batch), chunks)
    stages = _forward(step)
    if case.phase != "forward":
        stages += _backward(step)
    if case.phase == "step":
        stages.append(run.update.stage)
        if transfers.each_step:
            stages.append(Stage("communication", transfers.each_step))
        if run.scheme.stream_pools:
            stages.append(_allocator(run, device))
    return stages


def _forward(step: _MicroStep) -> list[Stage]:
    traced, transfers, repeats = step.traced, step.transfers, step.case.micro_steps
    dispatch = "compiled_dispatch_us" if traced.setup.kernels.compiled else "dispatch_us"
    layers = step.replayed + step.tail
    queued = {dispatch: layers.calls, **_gathering(transfers, passes=1)}
    loss = traced.loss.forward.tokenwise(step.batch.tokens / step.loss_chunks, step.loss_chunks)
    ends = traced.ends_forward.over(step.batch) + loss
    stages = [Stage("communication", transfers.each_micro_step, repeats)] if transfers.each_micro_step else []
    return [
        *stages,
        _over_layers(step, "forward", layers, repeats, queued, transfers.forward, step.run.between_micro_steps),
        Stage("loss", ends, repeats, {dispatch: ends.calls}),
    ]


def _backward(step: _MicroStep) -> list[Stage]:
    """The last is the final micro-step's pass over the layers."""
    traced, transfers, repeats = step.traced, step.transfers, step.case.micro_steps
    compiled, layers = traced.setup.kernels.compiled, traced.backward.over(step.batch)
    dispatch = "compiled_dispatch_us" if compiled else "backward_dispatch_us"
    loss = traced.loss.backward.tokenwise(step.batch.tokens / step.loss_chunks, step.loss_chunks)
    ends = traced.ends_backward.over(step.batch) + loss
    stages = [Stage("loss", ends, repeats, {dispatch: ends.calls})]
    queued = {dispatch: layers.calls, **_gathering(transfers, passes=2 if step.case.checkpointing else 1)}
    if step.case.checkpointing:
        replay = "compiled_dispatch_us" if compiled else "dispatch_us"
        queued[replay] = queued.get(replay, 0) + step.replayed.calls + step.tail.calls
        layers = step.replayed + layers
        stages.append(Stage("backward", step.tail, repeats, scaled_by="replay_tail_share"))
    if repeats > 1:
        stages.append(Stage("backward", (_accumulation(step.run),), repeats - 1))
    reductions = repeats if step.run.scheme.reduces_always else 1
    if transfers.each_reduction:
        stages.append(Stage("communication", transfers.each_reduction, reductions))
    if repeats > reductions:
        stages.append(_over_layers(step, "backward", layers, repeats - reductions, queued, transfers.backward, {}))
    stages.append(_over_layers(step, "backward", layers, reductions, queued, transfers.backward + transfers.reduce, {}))
    return stages


def _over_layers(
    step: _MicroStep,
    name: str,
    launches: Launches,
    repeats: int,
    queued: HostWork,
    overlapped: tuple[Launch, ...],
    blocking: HostWork,
) -> Stage:
    # Adapters' own small gathers queue on the stream ahead of the next layer's, which then starts late.
    exposed_by = "adapter_exposed_share" if step.run.scheme.adapter_units else "exposed_share"
    scaled_by = "slowest_gpu_ratio" if step.case.gpus > 1 else None
    return Stage(name, launches, repeats, queued, blocking, overlapped, exposed_by, scaled_by)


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
