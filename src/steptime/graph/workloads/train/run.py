"""All of a training run that does not depend on its batch size or length. Sweeps and plans share it."""

from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter

from steptime.graph.data_parallel import Scheme, Transfers, buffer_bytes, transfers_of
from steptime.graph.engines import train_engine
from steptime.graph.engines.base import Remarks
from steptime.graph.graph import HostWork
from steptime.graph.optimizer import Update, lower_update
from steptime.graph.parallel import Parallelism
from steptime.graph.passes import TrainingPass, training_pass
from steptime.graph.setup import PassSetup, filled_window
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
    model: Architecture
    parallel: Parallelism
    scheme: Scheme
    setup: PassSetup
    loss: str
    weights: Weights
    update: Update
    transfers: Transfers
    buffer_bytes: float
    between_micro_steps: HostWork
    remarks: Remarks
    _passes: dict[tuple[bool, int], TrainingPass] = field(default_factory=dict)

    def pass_over(self, seq: int, *, masked: bool) -> TrainingPass:
        """Only masks and sliding windows make the kernels differ from one batch to another."""
        key = masked, filled_window(self.model, seq)
        if key not in self._passes:
            setup = self.setup._replace(masked=masked, filled_window=key[1])
            self._passes[key] = training_pass(self.model, setup, self.loss)
        return self._passes[key]


def training_run(case: Train, architecture: Architecture, device: Device) -> TrainingRun:
    return _training_run(_settings_of(case.__dict__), architecture, device)


@lru_cache(maxsize=2048)
def _training_run(settings: tuple[object, ...], architecture: Architecture, device: Device) -> TrainingRun:
    # A case that lacks its sizes, so that reading one fails here and cannot leak into another case's answer.
    case = Train.__new__(Train)
    case.__dict__.update(zip(_SETTINGS, settings, strict=True))
    device.peak_flops(PRECISIONS[case.precision].matmul)
    engine = train_engine(case.engine)
    parallel = Parallelism(dp=case.gpus, gpus_per_node=case.gpus / case.node_count)
    scheme = engine.scheme(case)
    setup = engine.setup(case, architecture, device, scheme)
    weights = with_tower_weights(weigh(architecture, setup), case, architecture, setup)
    return TrainingRun(
        model=architecture,
        parallel=parallel,
        scheme=scheme,
        setup=setup,
        loss=case.loss,
        weights=weights,
        update=lower_update(case, weights, scheme.optimizer_shards),
        transfers=transfers_of(case, parallel, scheme, weights),
        buffer_bytes=buffer_bytes(case, parallel, scheme, weights),
        between_micro_steps=engine.between_micro_steps(weights),
        remarks=engine.remarks(case, architecture, setup, scheme, weights),
    )
