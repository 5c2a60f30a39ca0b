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
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS

EARLIER_WAVES = "earlier waves"


def lower_generate(case: Generate, architecture: Architecture, device: Device) -> Graph:
    """The stage named decode holds every token after the first; TTFT is all the others."""
    engine, replica = generate_engine(case.engine), replica_of(case, architecture, device)
    room, storage = engine.room(case, replica), replica.setup.storage
    stages = _wave(engine, case, replica, room.requests)
    # The wave that is not full goes first, so that TPOT is that of a full one.
    full_waves, rest = divmod(case.batch, room.requests)
    earlier = _wave(engine, case, replica, rest) if rest else []
    if full_waves > 1:
        earlier += [stage._replace(repeats=stage.repeats * (full_waves - 1)) for stage in stages]
    return Graph(
        stages=[stage._replace(name=EARLIER_WAVES) for stage in earlier] + stages,
        memory=room.memory,
        model_flops=case.batch * _request_flops(case, architecture),
        tokens=float(room.requests) * (case.new_tokens - 1),
        assumptions=(formats_in_words(replica.setup), *room.remarks.assumptions),
        warnings=room.remarks.warnings,
        verdict=room.verdict,
        fastest_matmul="fp8" if storage.format in storage.fp8_formats else None,
    )


def replica_of(case: Generate, architecture: Architecture, device: Device) -> Replica:
    parallel = Parallelism(tp=case.gpus, gpus_per_node=case.gpus / case.node_count) if case.gpus > 1 else ONE_GPU
    engine = generate_engine(case.engine)
    return load_replica(engine, architecture, device, parallel, case.precision, case.quantization, case.kv_dtype)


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
    setup = PassSetup(kernels, dtype, matmul, dtype, storage, parallel, kv_dtype or dtype)
    weight_bytes = storage.weight_bytes(model, setup.size) + engine.padding_bytes(model, storage)
    return Replica(architecture, model, device, setup, weight_bytes)


def formats_in_words(setup: PassSetup) -> str:
    storage, cache = setup.storage, f"the KV cache is {setup.kv_dtype}"
    if not storage.format:
        return f"Weights are {setup.dtype} and {cache}."
    where = "in the routed experts" if storage.parts == {"experts"} else "in the layers"
    how = storage.multiplied_in(storage.format, setup.matmul)
    return f"Weights {where} are {storage.format}, multiplied in {how}, and {cache}."


def _wave(engine: GenerateEngine, case: Generate, replica: Replica, requests: int) -> list[Stage]:
    stages = [engine.prefill(case, replica, Batch.of(requests, case.prompt))]
    if steps := case.new_tokens - 1:
        average_step = Batch(Sequences(requests, 1, case.prompt, steps))
        stages.append(engine.decode(case, replica, average_step)._replace(repeats=steps))
    return stages


def _request_flops(case: Generate, architecture: Architecture) -> float:
    """The last new token is never fed back, and only a prompt's last position gets logits."""
    fed, head = case.prompt + case.new_tokens - 1, architecture.vocab * architecture.hidden
    matmuls = fed * (matmul_params(architecture) - head) + case.new_tokens * head
    return 2 * matmuls + mixing_flops(architecture, fed, fed)
