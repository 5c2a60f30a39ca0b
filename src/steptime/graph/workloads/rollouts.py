"""Generating the completions of one reinforcement-learning step, on one replica of the generator."""

from math import ceil
from statistics import NormalDist
from typing import NamedTuple, cast

from steptime.graph.batch import Batch, Sequences
from steptime.graph.engines import generate_engine
from steptime.graph.engines.base import Room
from steptime.graph.graph import Stage
from steptime.graph.replica import Replica
from steptime.graph.workloads.generate import replica_of
from steptime.graph.workloads.train.lengths import LENGTH_SPREAD
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate, Precision, Train
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError

GENERATION = "generation"
# Completions of varying length are priced as this many groups that each end together.
_GROUPS = 6


class Rollouts(NamedTuple):
    stages: list[Stage]
    room: Room
    replica: Replica


def lower_rollouts(case: Train, architecture: Architecture, device: Device, adapter_kernels: float) -> Rollouts:
    """`adapter_kernels` are those that unmerged adapters add to each pass of transformers' generate()."""
    generation = _generation(case)
    engine, replica = generate_engine(generation.engine), replica_of(generation, architecture, device)
    generation = generation.model_copy(update=engine.defaults(generation, replica))
    room = engine.room(generation, replica)
    waves = generation.batch / room.requests
    stages = [engine.prefill(generation, replica, Batch.of(room.requests, generation.prompt))._replace(repeats=waves)]
    done = 1
    for length, unfinished_share in _endings(case, generation):
        if length > done:
            # generate() keeps finished rows in its batch, and a server drops them.
            waiting = ceil(generation.batch * unfinished_share) if generation.is_server else generation.batch
            running, steps = min(waiting, room.requests), length - done
            step = engine.decode(generation, replica, Batch(Sequences(running, 1, generation.prompt + done - 1, steps)))
            stages.append(step._replace(repeats=steps * waiting / running))
            done = length
    if not generation.is_server:
        stages = [_with_kernels(stage, adapter_kernels) for stage in stages]
    return Rollouts([stage._replace(name=GENERATION) for stage in stages], room, replica)


def _generation(case: Train) -> Generate:
    assert case.rollouts
    assert case.new_tokens
    assert case.generation_engine
    gpus, ranks = case.generation_gpus or case.gpus, case.generation_tensor_parallel
    prompt = round((case.mean_seq or case.seq) - case.new_tokens)
    if prompt < 1:
        length = "mean_seq" if case.mean_seq else "seq"
        raise SteptimeError(
            f"{length} counts a prompt and its completion, so it must exceed new_tokens {case.new_tokens}"
        )
    if gpus % ranks:
        raise SteptimeError(f"generation_tensor_parallel {ranks} must divide the {gpus} GPUs that generate")
    generation = Generate(
        model=case.model,
        engine=case.generation_engine,
        gpus=ranks,
        nodes=ceil(ranks / (case.gpus / case.node_count)),
        precision=cast(Precision, PRECISIONS[case.precision].activations),
        quantization="int4" if case.method == "qlora" else None,
        batch=ceil(case.rollouts * ranks / gpus),
        prompt=prompt,
        new_tokens=case.new_tokens,
        max_len=max(case.seq, prompt + case.new_tokens),
    )
    if not generation.is_server:
        if ranks > 1 or case.generation_gpus:
            raise SteptimeError("transformers generates on the GPUs that train, unsplit; use generation_engine vllm")
        # Every row's cache grows until the longest ends.
        return generation.replace(new_tokens=max(case.seq - prompt, 1))
    return generation.replace(memory_utilization=case.memory_utilization) if case.memory_utilization else generation


def _endings(case: Train, generation: Generate) -> list[tuple[int, float]]:
    """Lengths at which completions end, each with the share that runs until then."""
    assert case.rollouts
    assert case.new_tokens
    mean, cap = case.new_tokens, case.seq - generation.prompt
    if not case.mean_seq:
        return [(mean, 1)]

    def length(quantile: float) -> int:
        return min(round(mean * (1 + LENGTH_SPREAD * NormalDist().inv_cdf(quantile))), cap)

    groups = min(_GROUPS, case.rollouts)
    endings = [(length((group + 0.5) / groups), 1 - group / groups) for group in range(groups)]
    # The step waits for the longest of all, by Blom's (1958) approximation.
    draws = min(case.rollouts, 10**9)
    return [*endings, (length((draws - 0.375) / (draws + 0.25)), 1 / (4 * groups))]


def _with_kernels(stage: Stage, kernels: float) -> Stage:
    return stage._replace(queued={**stage.queued, "dispatch_us": stage.queued["dispatch_us"] + kernels})
