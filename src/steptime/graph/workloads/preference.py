"""DPO, KTO and reward models: a training step, and the passes that score its samples without gradients."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

from steptime.graph.engines import train_engine
from steptime.graph.flops import matmul_params
from steptime.graph.graph import Graph, Memory
from steptime.graph.workloads.train.lengths import lengths_of, split_context
from steptime.graph.workloads.train.run import TrainingRun, training_run
from steptime.graph.workloads.train.stages import scoring_stages
from steptime.graph.workloads.train.step import lower_train, on_labels
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device

_PAIRS = "A sample is a chosen and a rejected sequence, of up to seq tokens each."


def defaults(case: Train, given: Collection[str]) -> dict[str, object]:
    return {"reference": True} if case.reference is None and case.objective != "reward" else {}


def lower(case: Train, architecture: Architecture, device: Device) -> Graph:
    if case.objective == "reward":
        architecture = _without_lm_head(architecture)
    if case.sample_sequences == 2:
        # The two sequences of a pair are rows of one batch.
        case = case.model_copy(update={"batch": 2 * case.batch, "eval_batch": case.eval_batch and 2 * case.eval_batch})
    graph = lower_train(case, architecture, device)
    if case.sample_sequences == 2:
        graph = graph._replace(assumptions=(*graph.assumptions, _PAIRS))
    if case.objective == "reward":
        return graph
    # KTO estimates its KL term on a second batch, of mismatched completions, which both models score.
    is_kto = case.objective == "kto"
    if is_kto:
        graph = with_scoring(graph, "KL estimate", case, architecture, device)
    return with_reference(graph, case, architecture, device, passes=2 if is_kto else 1)


def with_reference(graph: Graph, case: Train, architecture: Architecture, device: Device, passes: int = 1) -> Graph:
    if not case.reference:
        return graph
    graph = with_scoring(graph, "reference", case, architecture, device, passes=passes, adapted=False)
    if case.method != "full":
        return graph._replace(assumptions=(*graph.assumptions, "The reference is the model with its adapters off."))
    run, memory = training_run(case, architecture, device), graph.memory
    copy_bytes = run.weights.weight_bytes / run.scheme.weight_shards
    swapped_in = case.objective == "grpo" and train_engine(case.engine).rollout_habits.steps_aside
    if swapped_in or "parameters" in case.offload:
        memory = memory._replace(host_bytes=memory.host_bytes + copy_bytes * (case.gpus // case.node_count))
    else:
        memory = memory._replace(parts={**memory.parts, "reference": copy_bytes})
    if run.scheme.weight_shards > 1 and case.sharding != "zero3" and train_engine(case.engine).gathers_whole_reference:
        memory = max(memory, _while_gathered(memory, case, run), key=lambda each: each.peak_bytes)
    note = "The reference is a frozen copy of the model; if its scores are precomputed, set reference false."
    return graph._replace(memory=memory, assumptions=(*graph.assumptions, note))


def _while_gathered(memory: Memory, case: Train, run: TrainingRun) -> Memory:
    """The reference runs between the model's forward and backward passes."""
    lengths, weights = lengths_of(case), run.weights
    longest = split_context(case.batch, case.seq, case.context_parallel)
    parts = {
        **{part: memory.parts.get(part, 0) for part in ("weights", "reference")},
        "optimizer": run.update.state_bytes,
        "gradients": weights.gradient_bytes / run.scheme.gradient_shards if case.micro_steps > 1 else 0,
        "activations": run.pass_over(case.seq, masked=lengths.ragged).saved.at(longest),
        # The all-gather's output, and the weights that are copied out of it.
        "buffers": 2 * weights.weight_bytes,
    }
    return memory._replace(parts={part: size for part, size in parts.items() if size}, moment="in the reference pass")


def with_scoring(
    graph: Graph,
    name: str,
    case: Train,
    architecture: Architecture,
    device: Device,
    *,
    passes: int = 1,
    adapted: bool = True,
) -> Graph:
    """Adds `passes` over each of the step's samples."""
    run = training_run(case, architecture, device)
    lengths = lengths_of(case, run.row_multiple)
    traced = on_labels(run.scoring_pass(lengths.row, masked=lengths.ragged, adapted=adapted), case, lengths)
    # A pipeline must first fill.
    micro_steps = case.micro_steps + (case.pipeline_parallel - 1) / case.virtual_stages
    stages = scoring_stages(name, run, traced, lengths.batch(case.batch, case.context_parallel), passes * micro_steps)
    flops = passes * graph.tokens * 2 * matmul_params(architecture)
    return graph._replace(stages=[*stages, *graph.stages], model_flops=graph.model_flops + flops)


@lru_cache(maxsize=256)
def _without_lm_head(architecture: Architecture) -> Architecture:
    """Of the two tables only the embedding is left, as in a model that ties them."""
    return replace(architecture, tied=True)
