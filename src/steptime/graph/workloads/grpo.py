"""One step of GRPO: generate completions, score them, learn from them, and hand the new weights to the generator."""

from collections.abc import Collection
from math import ceil

from steptime.graph.engines import train_engine
from steptime.graph.engines.base import RolloutHabits
from steptime.graph.flops import matmul_params
from steptime.graph.graph import Graph, Launch, Memory, Stage
from steptime.graph.parallel import Parallelism
from steptime.graph.workloads.preference import with_reference, with_scoring
from steptime.graph.workloads.rollouts import Rollouts, lower_rollouts
from steptime.graph.workloads.train.run import TrainingRun, training_run
from steptime.graph.workloads.train.step import lower_train
from steptime.ops.collective import HostCopy
from steptime.ops.stream import Stream
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device
from steptime.spec.engines import GENERATE_ENGINES
from steptime.spec.errors import SteptimeError
from steptime.spec.train import ROLLOUT_SERVER_FIELDS

# TRL's max_completion_length, and a prompt as long.
_NEW_TOKENS = _PROMPT_TOKENS = 512
# A cast, two matmuls, a scaling and a sum for each pair of adapter matrices.
_KERNELS_PER_ADAPTER_TENSOR = 2.5
_SAMPLES_WARNING = "Under grpo, samples counts completions: the dataset's prompts times the generations of each."


def defaults(case: Train, given: Collection[str]) -> dict[str, object]:
    """`case` has its engine's defaults already, and `given` names the fields that the user set."""
    habits, replicas = train_engine(case.engine).rollout_habits, case.data_parallel
    found: dict[str, object] = {"reference": habits.reference}
    room = int(case.mean_seq or case.seq) // 2 if case.mean_seq or "seq" in given else _NEW_TOKENS
    found["new_tokens"] = max(min(_NEW_TOKENS, room), 1)
    if not case.mean_seq:
        found["seq"] = (case.new_tokens or _NEW_TOKENS) + _PROMPT_TOKENS
    if case.rollouts:
        found["batch"] = batch = case.batch if "batch" in given else max(min(case.batch, case.rollouts // replicas), 1)
        found["accumulation"] = max(case.rollouts // (batch * replicas), 1)
    else:
        found["rollouts"] = case.batch * case.accumulation * replicas
    needs_vllm = case.generation_tensor_parallel > 1 or any(getattr(case, name) for name in ROLLOUT_SERVER_FIELDS)
    found["generation_engine"] = generator = case.generation_engine or (
        "vllm" if needs_vllm else habits.generation_engine
    )
    if GENERATE_ENGINES[generator].is_server and not case.generation_gpus:
        found |= {"memory_utilization": habits.memory_utilization, "sleep_mode": habits.sleep_mode}
    return {name: value for name, value in found.items() if name not in given or getattr(case, name) is None}


def lower(case: Train, architecture: Architecture, device: Device) -> Graph:
    training, habits = _training_case(case), train_engine(case.engine).rollout_habits
    if case.phase != "step":
        graph = lower_train(training, architecture, device)
        return graph._replace(assumptions=(*graph.assumptions, "This phase leaves out generating and scoring."))
    run = training_run(training, architecture, device)
    graph = _updates(case, training, architecture, device)
    adapter_kernels = _KERNELS_PER_ADAPTER_TENSOR * run.weights.trainable_tensors if run.setup.adapters else 0
    rollouts = lower_rollouts(case, architecture, device, adapter_kernels)
    graph = graph._replace(
        stages=[*rollouts.stages, *graph.stages, *_weight_sync(case, run, rollouts, habits)],
        model_flops=graph.model_flops + graph.tokens * 2 * matmul_params(architecture),
        assumptions=(*graph.assumptions, _lengths_note(case), "Computing the rewards takes no time or memory."),
        warnings=(*graph.warnings, _SAMPLES_WARNING) if case.samples else graph.warnings,
    )
    if (verdict := rollouts.room.verdict) and not verdict.fits:
        needed = {"reserved_memory_bytes": verdict.metrics["reserved_memory_bytes"]}
        verdict = verdict._replace(message=f"vLLM cannot start: {verdict.message}", metrics=needed)
        return graph._replace(memory=rollouts.room.memory, verdict=verdict)
    return graph._replace(memory=_memory(case, graph.memory, run, rollouts, habits, device))


def _training_case(case: Train) -> Train:
    if not case.generation_gpus:
        return case
    nodes = ceil(case.training_gpus / (case.gpus / case.node_count))
    return case.model_copy(update={"gpus": case.training_gpus, "nodes": nodes, "generation_gpus": None})


def _updates(case: Train, training: Train, architecture: Architecture, device: Device) -> Graph:
    """All that the trainer does with one step's rollouts."""
    assert case.rollouts
    samples = case.batch * case.accumulation * case.data_parallel
    if case.rollouts < samples:
        raise SteptimeError(
            f"one update takes {samples} samples (batch x accumulation x replicas); raise rollouts to that"
        )
    updates, graph = case.rollouts / samples, lower_train(training, architecture, device)
    # The policy's own scores are needed beforehand once it moves within a step, or another engine did the sampling.
    if updates > 1 or case.generates_with_server:
        graph = with_scoring(graph, "scoring", training, architecture, device)
    graph = with_reference(graph, training, architecture, device)
    return graph._replace(
        stages=[stage._replace(repeats=stage.repeats * updates) for stage in graph.stages],
        model_flops=graph.model_flops * updates,
        tokens=graph.tokens * updates,
    )


def _weight_sync(case: Train, run: TrainingRun, rollouts: Rollouts, habits: RolloutHabits) -> list[Stage]:
    replica, launches = rollouts.replica, []
    whole_bytes = replica.architecture.params * replica.setup.size
    is_split = run.scheme.weight_shards > 1 or case.data_parallel < case.training_gpus
    if is_split or case.generation_gpus:
        everyone = Parallelism(dp=case.gpus, gpus_per_node=case.gpus / case.node_count)
        launches.append(Launch(everyone.collective("dp", "all_gather", whole_bytes), "all_gather"))
    if case.generates_with_server and not habits.shares_weights:
        launches.append(Launch(Stream(2 * replica.weight_bytes), "weight sync"))
    if _steps_aside(case, habits):
        launches.append(Launch(HostCopy(_resident_bytes(case, run)), "offload", 2))
    host_work: dict[str, float] = {}
    if habits.steps_aside and case.generates_with_server:
        # Between processes, weights travel under their names in the checkpoint, where each expert has its own.
        matrices = ((count, layer.matrices()) for layer, count in replica.architecture.layers)
        host_work["refit_tensor_us"] = sum(count * copies for count, each in matrices for _, copies in each)
        host_work["hand_over_us"] = 1 if _steps_aside(case, habits) else 0
    return [Stage("weight sync", launches, blocking=host_work)] if launches else []


def _memory(
    case: Train, training: Memory, run: TrainingRun, rollouts: Rollouts, habits: RolloutHabits, device: Device
) -> Memory:
    """The larger of the two phases."""
    if case.generation_gpus:
        return training
    resident = {"weights": _resident_bytes(case, run) - run.update.state_bytes, "optimizer": run.update.state_bytes}
    resident["reference"] = training.parts.get("reference", 0)
    if not case.generates_with_server:
        own = rollouts.room.memory.parts
        gathered = run.weights.weight_bytes if run.scheme.gathers else 0
        parts = resident | {"kv_cache": own["kv_cache"], "activations": own["activations"], "buffers": gathered}
    else:
        assert case.memory_utilization
        shared = rollouts.replica.weight_bytes if habits.shares_weights else 0
        generator = {"generator": case.memory_utilization * device.memory_bytes - shared}
        if not case.sleep_mode:
            return training._replace(parts={**training.parts, **generator})
        parts = generator if _steps_aside(case, habits) else resident | generator
    generating = training._replace(
        parts={part: size for part, size in parts.items() if size}, moment="while generating"
    )
    return max(training, generating, key=lambda memory: memory.peak_bytes)


def _steps_aside(case: Train, habits: RolloutHabits) -> bool:
    return habits.steps_aside and case.generates_with_server and case.sleep_mode and not case.generation_gpus


def _resident_bytes(case: Train, run: TrainingRun) -> float:
    """What the trainer holds on a GPU between its passes."""
    weights = 0 if "parameters" in case.offload else run.weights.weight_bytes / run.scheme.weight_shards
    return weights + run.update.state_bytes


def _lengths_note(case: Train) -> str:
    if case.mean_seq:
        return "Completions vary in length, and the step waits for the longest."
    return "Every completion runs to new_tokens; give mean_seq, and their mean as new_tokens, if most stop sooner."
