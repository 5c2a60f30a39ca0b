"""The engine. Its constants are in prediction/cost/ggml.py, so that predicting for others need not import it."""

from steptime.graph.batch import Batch
from steptime.graph.engines.base import GenerateEngine, Room
from steptime.graph.engines.llama_cpp.launches import pass_launches
from steptime.graph.engines.llama_cpp.loaded import KERNELS, LoadedModel, load_model
from steptime.graph.engines.llama_cpp.memory import allocations, context_cells, memory_and_verdict
from steptime.graph.engines.llama_cpp.remarks import remarks
from steptime.graph.engines.llama_cpp.remedies import memory_savers
from steptime.graph.engines.llama_cpp.settings import USUAL_FILE_TYPE, settings_of
from steptime.graph.engines.llama_cpp.weights import weights_of
from steptime.graph.graph import Stage
from steptime.graph.replica import Replica
from steptime.graph.setup import Kernels
from steptime.graph.storage import UNQUANTIZED, Storage
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.device import Device


class LlamaCpp(GenerateEngine):
    name = "llama.cpp"

    def storage(self, architecture: Architecture, device: Device, quantization: str | None) -> Storage:
        """Blocks are traced unquantised, since a tensor's type also depends on its layer."""
        return UNQUANTIZED

    def kernels(self, architecture: Architecture, device: Device, dtype: str, storage: Storage) -> Kernels:
        return KERNELS

    def own_replica(self, case: Generate, architecture: Architecture, device: Device) -> LoadedModel:
        settings = settings_of(case, architecture, device)
        weights = weights_of(case.model, architecture, settings.file_type or USUAL_FILE_TYPE, case.weights_bytes)
        return load_model(architecture, device, settings, weights)

    def defaults(self, case: Generate, replica: Replica) -> dict[str, object]:
        settings = _loaded(replica).settings
        taken = {
            "backend": settings.build.backend,
            "quantization": settings.file_type,
            "attention": "flash" if settings.flash else "eager",
            "ubatch": settings.ubatch,
        }
        return {name: value for name, value in taken.items() if getattr(case, name) is None and value}

    def room(self, case: Generate, replica: Replica) -> Room:
        loaded = _loaded(replica)
        taken = allocations(loaded, case.batch, context_cells(case))
        memory, verdict = memory_and_verdict(case, loaded, taken)
        return Room(memory, case.batch, remarks(case, loaded, taken), verdict)

    def prefill(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        return _stage("prefill", case, _loaded(replica), batch)

    def decode(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        return _stage("decode", case, _loaded(replica), batch)

    def remedies(self, case: Generate, replica: Replica) -> list[list[dict[str, object]]]:
        return memory_savers(case, _loaded(replica))


def _stage(name: str, case: Generate, loaded: LoadedModel, batch: Batch) -> Stage:
    step = f"ggml_{loaded.settings.build.backend}_step_us"
    return Stage(name, pass_launches(loaded, batch, case.ram_gbps), blocking={step: 1})


def _loaded(replica: Replica) -> LoadedModel:
    assert isinstance(replica, LoadedModel)
    return replica


ENGINE = LlamaCpp()
