"""Lowers a training case to the stages of one step."""

from collections.abc import Iterator

from steptime.graph.flops import matmul_params, mixing_flops
from steptime.graph.graph import Graph
from steptime.graph.optimizer import with_paging
from steptime.graph.passes import TrainingPass
from steptime.graph.workloads.train.lengths import LENGTH_SPREAD, Lengths, lengths_of, split_context
from steptime.graph.workloads.train.memory import peak_memory
from steptime.graph.workloads.train.run import training_run
from steptime.graph.workloads.train.stages import pipeline_stages, step_stages
from steptime.graph.workloads.train.vision import with_images
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device


def lower_train(case: Train, architecture: Architecture, device: Device) -> Graph:
    run = training_run(case, architecture, device)
    lengths = lengths_of(case, run.row_multiple)
    # Work follows a typical row; memory follows the longest that the cap allows.
    typical = lengths.batch(case.batch, case.context_parallel)
    longest = typical if lengths.row == case.seq else split_context(case.batch, case.seq, case.context_parallel)
    tokens = case.batch * run.parallel.dp * case.micro_steps * lengths.real
    stages = step_stages(
        case, run, on_labels(run.pass_over(lengths.row, masked=lengths.ragged), case, lengths), typical, device
    )
    memory = peak_memory(case, run, run.pass_over(case.seq, masked=lengths.ragged), longest)
    if rest := run.rest_of_pipeline:
        stages = [*pipeline_stages(case, rest, rest.pass_over(lengths.row, masked=lengths.ragged), typical), *stages]
    for rank in run.other_ranks:
        other = peak_memory(case, rank, rank.pass_over(case.seq, masked=lengths.ragged), longest)
        memory = other if other.peak_bytes > memory.peak_bytes else memory
    graph = Graph(
        stages=stages,
        memory=memory,
        model_flops=tokens * _flops_per_token(case, architecture, run.trainable_params, lengths.sample),
        tokens=tokens,
        assumptions=(*run.remarks.assumptions, *_length_assumptions(case)),
        warnings=(*architecture.approximations, *run.remarks.warnings),
        fastest_matmul=run.setup.matmul,
    )
    graph = with_images(graph, case, architecture, run.setup, run.parallel.dp)
    return with_paging(graph, device) if memory.unmanaged_bytes else graph


def on_labels(traced: TrainingPass, case: Train, lengths: Lengths) -> TrainingPass:
    """TRL's tiled loss takes only the tokens that have a label: no padding, and in GRPO no prompt."""
    if traced.loss.kind != "tiled":
        return traced
    labelled = case.new_tokens if case.objective == "grpo" and case.new_tokens else lengths.real
    return traced._replace(loss=traced.loss._replace(token_share=labelled / lengths.row))


def _flops_per_token(case: Train, architecture: Architecture, trainable_params: float, sample_len: float) -> float:
    """A frozen weight needs no gradient, so its backward pass is one matmul and not two."""
    frozen = 2 * matmul_params(architecture)
    trained = mixing_flops(architecture, sample_len, sample_len) / sample_len
    if case.method == "full":
        frozen, trained = 0, trained + frozen
    else:
        trained += 2 * trainable_params
    return frozen + trained if case.phase == "forward" else 2 * frozen + 3 * trained


def _length_assumptions(case: Train) -> Iterator[str]:
    if case.mean_seq and not case.packing and case.batch * case.data_parallel > 1:
        yield f"Rows are padded to the longest sample; lengths vary by {LENGTH_SPREAD:.0%} of their mean."
    if case.samples and not case.mean_seq:
        yield "Every sample is seq tokens long; give mean_seq if they are shorter."
