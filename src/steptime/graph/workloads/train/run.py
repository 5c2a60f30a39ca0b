"""All of a training run that does not depend on its batch size or length. Sweeps and plans share it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from steptime.graph.data_parallel import Scheme, Transfers, buffer_bytes, holders_of, mean_replicas, transfers_of
from steptime.graph.engines import train_engine
from steptime.graph.engines.base import Launching, Remarks, TrainEngine
from steptime.graph.graph import HostWork
from steptime.graph.optimizer import Update, lower_update
from steptime.graph.parallel import Parallelism
from steptime.graph.passes import TrainingPass, training_pass
from steptime.graph.pipeline import PipelineRank, deal_chunks, in_flight, joined
from steptime.graph.recompute import Recompute
from steptime.graph.setup import PassSetup, filled_window
from steptime.graph.shard import shard
from steptime.graph.weights import Weights, weigh
from steptime.graph.workloads.train.vision import with_tower_weights
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS

_SIZES_AND_LABELS = ("batch", "seq", "mean_seq", "tokens", "samples", "epochs", "name", "host", "price")
_SETTINGS = tuple(name for name in Train.model_fields if name not in _SIZES_AND_LABELS)
_settings_of = itemgetter(*_SETTINGS)


@dataclass(frozen=True, eq=False)
class TrainingRun:
    """As one GPU sees it. In a pipeline that is the busiest rank, which also knows of the others."""

    #: This GPU's share.
    model: Architecture
    parallel: Parallelism
    scheme: Scheme
    setup: PassSetup
    loss: str
    recompute: Recompute
    weights: Weights
    #: Of the whole model.
    trainable_params: float
    update: Update
    transfers: Transfers
    buffer_bytes: float
    launching: Launching
    between_micro_steps: HostWork
    remarks: Remarks
    loading_host_bytes: float
    row_multiple: int
    pipeline_rank: int = 0
    has_head: bool = True
    #: Micro-batches whose activations it holds at once.
    in_flight: float = 1
    #: The other ranks as if they were one, and each of them that could need the most memory.
    rest_of_pipeline: "TrainingRun | None" = None
    other_ranks: tuple["TrainingRun", ...] = ()
    _passes: dict[tuple[bool, int], TrainingPass] = field(default_factory=dict)

    def pass_over(self, seq: int, *, masked: bool) -> TrainingPass:
        """Only masks and sliding windows make the kernels differ from one batch to another."""
        key = masked, filled_window(self.model, seq)
        if key not in self._passes:
            setup = self.setup._replace(masked=masked, filled_window=key[1])
            self._passes[key] = training_pass(self.model, setup, self.loss, self.recompute)
        return self._passes[key]

    def scoring_pass(self, seq: int, *, masked: bool, adapted: bool) -> TrainingPass:
        """A pass with no gradients. Without its adapters, a model is its own reference."""
        setup = self.pass_over(seq, masked=masked).setup._replace(training=False)
        return training_pass(self.model, setup if adapted else setup._replace(adapters=None), self.loss)


class _Common(NamedTuple):
    """What the ranks of a run share."""

    case: Train
    engine: TrainEngine
    parallel: Parallelism
    setup: PassSetup
    trainable_params: float
    remarks: Remarks


def training_run(case: Train, architecture: Architecture, device: Device) -> TrainingRun:
    return _training_run(_settings_of(case.__dict__), architecture, device)


@lru_cache(maxsize=2048)
def _training_run(settings: tuple[object, ...], architecture: Architecture, device: Device) -> TrainingRun:
    # A case that lacks its sizes, so that reading one fails here and cannot leak into another case's answer.
    case = Train.__new__(Train)
    case.__dict__.update(zip(_SETTINGS, settings, strict=True))
    parallel = Parallelism(
        dp=case.data_parallel,
        tp=case.tensor_parallel,
        pp=case.pipeline_parallel,
        cp=case.context_parallel,
        ep=case.expert_parallel,
        gpus_per_node=case.gpus / case.node_count,
        sequence_parallel=case.sequence_parallel and case.tensor_parallel > 1,
    )
    engine, model = train_engine(case.engine), shard(architecture, parallel, "tensor_parallel")
    case.__dict__["precision"] = engine.precision(case)
    scheme = engine.scheme(case, parallel.group("dp").ranks)
    setup = engine.setup(case, architecture, device, scheme)._replace(parallel=parallel.within_a_pass())
    device.peak_flops(setup.matmul)
    if case.compile == "layers":
        setup = setup._replace(kernels=setup.kernels._replace(eager_loss=True))
    whole = with_tower_weights(weigh(architecture, setup), case, architecture, setup)
    common = _Common(
        case, engine, parallel, setup, whole.trainable_params, engine.remarks(case, architecture, setup, scheme, whole)
    )
    if parallel.pp == 1:
        return _rank_run(common, model, model)
    ranks = deal_chunks(model, engine.chunk_sizes(case, architecture), parallel.pp)
    busiest = max(range(parallel.pp), key=lambda number: _matmul_params(model, ranks[number]))
    # Among ranks with the same layers, the earliest has the most micro-batches in flight.
    earliest = {rank: number for number, rank in reversed(list(enumerate(ranks)))}
    runs = {number: _pipeline_run(common, model, rank, number) for rank, number in earliest.items()}
    rest = _pipeline_run(common, model, joined(ranks[:busiest] + ranks[busiest + 1 :]), 0)
    return replace(runs.pop(busiest), rest_of_pipeline=rest, other_ranks=tuple(runs.values()))


def _matmul_params(model: Architecture, rank: PipelineRank) -> float:
    """A rank's work for each token."""
    head = model.vocab * model.hidden if rank.has_head else 0
    return head + sum(count * model.layer_params(model.layers[kind][0], active=True) for kind, count in rank.layers)


def _pipeline_run(common: _Common, model: Architecture, rank: PipelineRank, number: int) -> TrainingRun:
    case, own = common.case, rank.model(model)
    waiting = in_flight(number, case.pipeline_parallel, case.virtual_stages, case.micro_steps)
    run = _rank_run(common, own, rank.weighed(own))
    return replace(run, pipeline_rank=number, has_head=rank.has_head, in_flight=waiting)


def _rank_run(common: _Common, model: Architecture, weighed: Architecture) -> TrainingRun:
    case, engine, parallel, setup, trainable_params, remarks = common
    holders = holders_of(weighed, parallel, trains_experts=setup.trains_weights)
    replicas = mean_replicas(holders)
    scheme = engine.scheme(case, replicas)
    weights = with_tower_weights(weigh(weighed, setup), case, weighed, setup)
    weights = weights._replace(gradient_size=scheme.gradient_size)
    update = lower_update(case, weights, scheme.optimizer_shards)
    if scheme.gradient_size == 4 and case.optimizer == "adamw-fused":
        # The optimizer reads fp32 gradients as they are.
        update = update._replace(scratch_bytes=0)
    if scheme.casts_weights and PRECISIONS[case.precision].master_copy and update.state_bytes:
        narrow_shard = weights.trainable_params * weights.trainable_size / scheme.weight_shards
        update = update._replace(state_bytes=update.state_bytes - narrow_shard)
    return TrainingRun(
        model=model,
        parallel=parallel,
        scheme=scheme,
        setup=setup,
        loss="score" if case.objective == "reward" else engine.loss(case),
        recompute=engine.recompute(case),
        weights=weights,
        trainable_params=trainable_params,
        update=update,
        transfers=transfers_of(case, holders, scheme, weights),
        buffer_bytes=buffer_bytes(case, replicas, scheme, weights),
        launching=engine.launching(case, model, setup, scheme),
        between_micro_steps=engine.between_micro_steps(weights),
        remarks=remarks,
        loading_host_bytes=engine.loaded_copies(case) * weights.weight_bytes,
        row_multiple=engine.row_multiple(setup),
    )
