"""Remedies that rearrange a training run's GPUs: replicas join into fewer, larger ones."""

from collections.abc import Iterator
from typing import Any

from steptime.graph.shard import splits_over
from steptime.prediction.job import Job
from steptime.spec.blocks import Experts
from steptime.spec.case import Train
from steptime.spec.engines import TRAIN_ENGINES

# Splitting a shorter sequence saves little that checkpointing does not.
_LEAST_CONTEXT_TOKENS = 8192


def wider_layouts(job: Job, case: Train) -> list[dict[str, Any]]:
    """Each doubles one axis of the one before, starting with the axes that cost least time."""
    changes: list[dict[str, Any]] = []
    change: dict[str, Any] = {}
    while field := next(_axes_with_room(job, case.model_copy(update=change)), None):
        change = change | {field: 2 * change.get(field, getattr(case, field))}
        if field == "tensor_parallel":
            change["sequence_parallel"] = True
        changes.append(change)
    return changes


def keeping_samples(case: Train, change: dict[str, Any]) -> dict[str, Any]:
    """`change`, with the accumulation that makes up for its smaller micro-batches and fewer replicas."""
    changed = case.model_copy(update={name: value for name, value in change.items() if name != "gpus"})
    fewer = case.batch * case.data_parallel // (changed.batch * changed.data_parallel)
    return change | {"accumulation": case.accumulation * fewer} if fewer > 1 else change


def _axes_with_room(job: Job, case: Train) -> Iterator[str]:
    model, tp, pp, cp = job.architecture, case.tensor_parallel, case.pipeline_parallel, case.context_parallel
    assert model
    has_replicas, stage_gpus = case.data_parallel % 2 == 0, case.gpus // pp
    if TRAIN_ENGINES[case.engine].is_large_scale:
        experts = [layer.feed_forward.count for layer, _ in model.layers if isinstance(layer.feed_forward, Experts)]
        if experts and not any(size % (2 * case.expert_parallel) for size in (*experts, stage_gpus)):
            yield "expert_parallel"
        within_node = 2 * tp <= job.device.gpus_per_node
        if has_replicas and within_node and splits_over(model, 2 * tp) and case.seq % (2 * tp * cp) == 0:
            yield "tensor_parallel"
        if (
            has_replicas
            and 2 * pp * case.virtual_stages <= model.depth
            and stage_gpus % (2 * case.expert_parallel) == 0
        ):
            yield "pipeline_parallel"
    if has_replicas and case.seq >= 2 * cp * _LEAST_CONTEXT_TOKENS and case.seq % (4 * cp * tp) == 0:
        yield "context_parallel"
