"""Generation of a fixed batch: a prefill and its decode steps, in as many waves as the engine's cache needs."""

from functools import lru_cache

from steptime.graph.batch import Batch, Sequences
from steptime.graph.engines import generate_engine
from steptime.graph.engines.base import GenerateEngine
from steptime.graph.flops import matmul_params, mixing_flops
from steptime.graph.graph import Graph, Stage
from steptime.graph.parallel import ONE_GPU, Parallelism
from steptime.graph.replica import Replica
from steptime.graph.setup import PassSetup
from steptime.graph.shard import shard
from steptime.graph.storage import IN_LAYERS, matrices
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS

EARLIER_WAVES = "earlier waves"


def lower_generate(case: Generate, replica: Replica) -> Graph:
    """The stage named decode holds every token after the first; TTFT is all the others."""
    engine, architecture = generate_engine(case.engine), replica.architecture
    room = engine.room(case, replica)
    stages = _wave(engine, case, replica, room.requests)
    # The wave that is not full goes first, so that TPOT is that of a full one.
    full_waves, rest = divmod(case.batch, room.requests)
    earlier = _wave(engine, case, replica, rest) if rest else []
    if full_waves > 1:
        earlier += [stage._replace(repeats=stage.repeats * (full_waves - 1)) for stage in stages]
    return Graph(
        stages=[stage._replace(name=EARLIER_WAVES) for stage in earlier] + stages if earlier else stages,
        memory=room.memory,
        model_flops=case.batch * _request_flops(case, architecture),
        tokens=float(room.requests) * (case.new_tokens - 1),
        assumptions=(*(() if case.reads_gguf else weight_assumptions(replica)), *room.remarks.assumptions),
        warnings=(*architecture.approximations, *room.remarks.warnings),
        verdict=room.verdict,
        fastest_matmul=replica.fastest_matmul,
    )


def replica_of(case: Generate, architecture: Architecture, device: Device) -> Replica:
    engine = generate_engine(case.engine)
    if replica := engine.own_replica(case, architecture, device):
        return replica
    parallel = _tensor_parallel(case.gpus, case.node_count)
    return load_replica(engine, architecture, device, parallel, case.precision, case.quantization, case.kv_dtype)


@lru_cache(maxsize=256)
def _tensor_parallel(gpus: int, nodes: int) -> Parallelism:
    return Parallelism(tp=gpus, gpus_per_node=gpus / nodes) if gpus > 1 else ONE_GPU


@lru_cache(maxsize=1024)
def load_replica(
    engine: GenerateEngine,
    architecture: Architecture,
    device: Device,
    parallel: Parallelism,
    precision: str,
    quantization: str | None,
    kv_dtype: str | None,
) -> Replica:
    formats = PRECISIONS[precision]
    device.peak_flops(formats.matmul)
    dtype, matmul = formats.activations, formats.matmul
    if matmul == "fp8":
        # For inference, that precision means fp8 weights in an otherwise 16-bit model.
        matmul, quantization = dtype, quantization or "fp8"
    model, storage = shard(architecture, parallel), engine.storage(architecture, device, quantization)
    kernels = engine.kernels(architecture, device, dtype, storage)
    if engine.honours_kv_format and _kv_format(architecture, quantization) == "fp8":
        kv_dtype = kv_dtype or "fp8"
    setup = PassSetup(kernels, dtype, matmul, dtype, storage, parallel, kv_dtype or dtype)
    weight_bytes = storage.weight_bytes(model, setup.size) + engine.padding_bytes(model, storage)
    # Towers are left unquantised, and split over the GPUs as the language model is.
    tower = architecture.vision if engine.loads_tower else None
    tower_bytes = tower.params * setup.size / parallel.tp if tower else 0
    return Replica(architecture, model, device, setup, weight_bytes + tower_bytes, tower_bytes)


def _kv_format(architecture: Architecture, quantization: str | None) -> str | None:
    """What the checkpoint asks for. No server makes nvfp4 as it loads, and NVIDIA's nearly all ask for fp8."""
    if quantization in (None, architecture.quantization):
        return architecture.kv_format
    return "fp8" if quantization == "nvfp4" else None


@lru_cache(maxsize=1024)
def weight_assumptions(replica: Replica) -> tuple[str, ...]:
    setup, asked = replica.setup, replica.architecture.kv_format
    notes = [f"Weights {_formats_in_words(replica)} and the KV cache is {setup.kv_dtype}."]
    if asked not in (None, setup.kv_dtype):
        notes.append(f"The checkpoint asks for a KV cache in {asked}, which this prediction does not use.")
    if setup.storage.format == "nvfp4" and not setup.storage.from_checkpoint and setup.kv_dtype == "fp8":
        notes.append("Most published nvfp4 checkpoints ask for an fp8 cache; kv_dtype chooses another.")
    if replica.tower_bytes:
        notes.append(f"The weights include {replica.tower_bytes / 2**30:.2g} GiB of a vision tower, which stays idle.")
    return tuple(notes)


def _formats_in_words(replica: Replica) -> str:
    storage, matmul = replica.setup.storage, replica.setup.matmul
    if not storage.format:
        return f"are {replica.setup.dtype}"
    places = {"mixer": "attention", "mlp": "the MLPs", "experts": "the routed experts"}
    present = {part for part, _, _ in matrices(replica.model)} & IN_LAYERS
    listed = " and ".join(place for part, place in places.items() if part in storage.parts & present)
    formats = (f"{one.name}, multiplied in {storage.multiplied_in(one, matmul)}," for one in replica.weight_formats)
    return f"in {'the layers' if present <= storage.parts else listed} are {' or '.join(dict.fromkeys(formats))}"


def _wave(engine: GenerateEngine, case: Generate, replica: Replica, requests: int) -> list[Stage]:
    cached = _cached_tokens(case)
    stages = [engine.prefill(case, replica, Batch.of(requests, case.prompt - cached, cached))]
    if steps := case.new_tokens - 1:
        average_step = Batch(Sequences(requests, 1, case.prompt, steps))
        stages.append(engine.decode(case, replica, average_step)._replace(repeats=steps))
    return stages


def _cached_tokens(case: Generate) -> int:
    """The last token of a prompt is always computed, since its logits are wanted."""
    return min(case.prefix_tokens, case.prompt - 1)


def _request_flops(case: Generate, architecture: Architecture) -> float:
    """The last new token is never fed back, and only a prompt's last position gets logits."""
    length = case.prompt + case.new_tokens - 1
    fed, head = length - _cached_tokens(case), architecture.vocab * architecture.hidden
    matmuls = fed * (matmul_params(architecture) - head) + case.new_tokens * head
    return 2 * matmuls + mixing_flops(architecture, fed, length)
