"""What workloads ask of an engine."""

import re
from abc import ABC, abstractmethod
from typing import NamedTuple

from steptime.graph.batch import Batch
from steptime.graph.data_parallel import Scheme
from steptime.graph.graph import NO_WORK, HostWork, Memory, Ratios, Stage
from steptime.graph.pipeline import even_chunks
from steptime.graph.recompute import Recompute
from steptime.graph.replica import Replica
from steptime.graph.setup import Kernels, PassSetup
from steptime.graph.storage import Storage
from steptime.graph.verdict import Verdict
from steptime.graph.weights import Weights
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate, Train
from steptime.spec.constant import Constant
from steptime.spec.device import Device


class Remarks(NamedTuple):
    """As in `Graph`."""

    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Engine:
    name: str
    #: Those that its stages name, beyond the ones in `prediction/host.py`.
    constants: tuple[Constant, ...] = ()


class Launching(NamedTuple):
    """The constants that price a pass over the layers, beyond its kernels."""

    #: For each kernel launched.
    forward: str
    backward: str
    #: As in `Stage`.
    scaled_by: str | None
    exposed_by: str
    #: Further host work in each pass, forward or backward.
    each_pass: HostWork = NO_WORK
    ratios: Ratios = ()


class RolloutHabits(NamedTuple):
    """How a trainer runs GRPO unless told otherwise. The defaults are NeMo-RL's."""

    generation_engine: str = "vllm"
    memory_utilization: float = 0.6
    sleep_mode: bool = True
    reference: bool = True
    #: While vLLM generates, the trainer's weights and optimizer wait in host memory.
    steps_aside: bool = True
    #: vLLM reads the trainer's own copy of the frozen weights.
    shares_weights: bool = False


class TrainEngine(Engine, ABC):
    """One answer serves all sizes, so a case comes without batch, seq and the like, except where it is said."""

    rollout_habits = RolloutHabits()
    #: FSDP wraps a reference model as one unit, so its pass gathers every weight at once.
    gathers_whole_reference = False
    #: It has a setting for `quantize_experts`.
    quantizes_experts = False

    def defaults(self, case: Train, architecture: Architecture, device: Device) -> dict[str, object]:
        """Values for fields that a whole `case` does not give, where they differ from the field's own default."""
        return {}

    @abstractmethod
    def scheme(self, case: Train, replicas: float) -> Scheme:
        """How `replicas` GPUs that hold the same weights share them, their gradients and the optimizer's state."""

    def precision(self, case: Train) -> str:
        """What the case's precision comes to in this engine. The other methods get a case that has it."""
        return case.precision

    def loss(self, case: Train) -> str:
        """`LossPass.kind`."""
        return case.loss

    def recompute(self, case: Train) -> Recompute:
        if case.checkpointing == "selective":
            return "alternate_matmuls"
        return "until_saved" if case.checkpointing else "none"

    def row_multiple(self, setup: PassSetup) -> int:
        """Batches of short samples are padded to a multiple of this."""
        return 1

    def loaded_copies(self, case: Train) -> float:
        """Whole copies of the weights in one node's host memory while they load."""
        return 0

    def chunk_sizes(self, case: Train, architecture: Architecture) -> list[int]:
        """The layers in each stage of a pipeline."""
        return even_chunks(architecture.depth, case.pipeline_parallel * case.virtual_stages)

    def launching(self, case: Train, model: Architecture, setup: PassSetup, scheme: Scheme) -> Launching:
        """`model` is one GPU's share."""
        prices = ("compiled_dispatch_us",) * 2 if setup.kernels.compiled else ("dispatch_us", "backward_dispatch_us")
        # Adapters' own small gathers queue on the stream ahead of the next layer's, which then starts late.
        exposed_by = "adapter_exposed_share" if scheme.adapter_units else "exposed_share"
        return Launching(prices[0], prices[1], "slowest_gpu_ratio" if case.gpus > 1 else None, exposed_by)

    def launch_flags(self, case: Train, architecture: Architecture) -> list[str]:
        """The layout and batch of a whole `case`, in the engine's own settings."""
        return []

    @abstractmethod
    def setup(self, case: Train, architecture: Architecture, device: Device, scheme: Scheme) -> PassSetup:
        """Its kernels and formats. Raises `SteptimeError` for what it cannot run."""

    @abstractmethod
    def between_micro_steps(self, weights: Weights) -> HostWork:
        """Host work that the device waits for."""

    @abstractmethod
    def remarks(
        self, case: Train, architecture: Architecture, setup: PassSetup, scheme: Scheme, weights: Weights
    ) -> Remarks: ...


class Room(NamedTuple):
    """How an engine holds a generation's requests."""

    memory: Memory
    #: Requests that run together. The rest wait for a later wave.
    requests: int
    remarks: Remarks
    #: Set by an engine that manages the device's memory itself.
    verdict: Verdict | None = None


class GenerateEngine(Engine, ABC):
    #: A multimodal model's vision tower is loaded with it, whether or not a request has images.
    loads_tower: bool = False
    #: It caches in the format that a checkpoint asks for.
    honours_kv_format: bool = False

    @abstractmethod
    def storage(self, architecture: Architecture, device: Device, quantization: str | None) -> Storage:
        """How it holds the weights. `quantization` is None for the checkpoint's own format."""

    @abstractmethod
    def kernels(self, architecture: Architecture, device: Device, dtype: str, storage: Storage) -> Kernels:
        """Raises `SteptimeError` where it cannot run at all."""

    def own_replica(self, case: Generate, architecture: Architecture, device: Device) -> Replica | None:
        """For an engine that places a model in its own way, without tensor parallelism."""
        return None

    def remedies(self, case: Generate, replica: Replica) -> list[list[dict[str, object]]] | None:
        """Its own ways to use less memory, if it has any. Each is a list of changes, from the mildest."""
        return None

    def padding_bytes(self, model: Architecture, storage: Storage) -> float:
        """What its kernels' layouts add to one GPU's weights."""
        return 0

    def defaults(self, case: Generate, replica: Replica) -> dict[str, object]:
        """The values that it takes for fields that were not given, where they differ from the field's own default."""
        return {}

    @abstractmethod
    def room(self, case: Generate, replica: Replica) -> Room: ...

    @abstractmethod
    def prefill(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        """Whole prompts, up to their first tokens."""

    @abstractmethod
    def decode(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        """One step."""

    def benchmark_command(self, case: Generate) -> list[str] | None:
        """The words of its own command that times `case`, if it has one."""
        return None


def is_older(engine_version: str | None, *release: int) -> bool:
    """Whether a version comes before `release`. A label that cannot be placed, such as nightly, is the newest."""
    found = re.match(r"[vb]?(\d+(?:\.\d+)*)(?![\da-f]{5})", engine_version or "")
    if not found:
        return False
    numbers = [int(part) for part in found[1].split(".")]
    return tuple(numbers + [0] * len(release))[: len(release)] < release
