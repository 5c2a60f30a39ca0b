"""steptime's own decoder: an eager prefill, then one recorded step over a static cache."""

from functools import lru_cache

from steptime.graph.batch import Batch
from steptime.graph.engines.base import GenerateEngine, Remarks, Room
from steptime.graph.engines.capacity import forward_bytes, workspace_bytes
from steptime.graph.graph import Memory, Stage
from steptime.graph.launches import Deferred, Program
from steptime.graph.passes import inference_pass
from steptime.graph.replica import Replica
from steptime.graph.setup import FUSED_DECODER, Kernels, PassSetup
from steptime.graph.storage import IN_LAYERS, Storage, Unpacking, fp8_products, requested_storage
from steptime.ops.gemm import Gemm
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.constant import Constant
from steptime.spec.device import Device
from steptime.spec.errors import either

#: The families that the decoder in runtime/native runs.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
#: On a GPU, its kernels read quantised weights directly up to this many rows, and above it unpack them first.
GEMV_ROWS = 16
# Its 4-bit weights have a 16-bit scale for each 32, four times as many scales as GPTQ's.
_INT4_BYTES = 0.5 + 2 / 32


class Native(GenerateEngine):
    name = "native"
    constants = (
        Constant("native_step_us", "us", 60, 0.6, "host", "Replaying the native engine's recorded step."),
        Constant("native_launch_us", "us", 25, 0.5, "host", "Launching one of its kernels from Python."),
    )

    def storage(self, architecture: Architecture, device: Device, quantization: str | None) -> Storage:
        storage = requested_storage(architecture, quantization)
        if quantization in ("int8", "int4") and quantization != architecture.quantization:
            storage = Storage(quantization, IN_LAYERS | {"head"})
        # The cpp backend unpacks weights in the cache, however many the rows.
        unpacked = (storage.format, "int8") if storage.format and device.type != "cpu" else ()
        return storage._replace(
            own_bytes=_INT4_BYTES if storage.format == "int4" else None,
            products=fp8_products(device),
            unpacking=Unpacking(unpacked, GEMV_ROWS, "contiguous"),
        )

    def kernels(self, architecture: Architecture, device: Device, dtype: str, storage: Storage) -> Kernels:
        return FUSED_DECODER._replace(
            separate_bias=True, attention="flash2", cache="contiguous", bookkeeping=2, sampling=3, all_reduce="custom"
        )

    def prefill(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        every_token, last_token = _prefill_programs(replica.model, replica.setup)
        launches = every_token.over(batch) + last_token.tokenwise(batch.sequences)
        return Stage("prefill", launches, queued={"native_launch_us": launches.calls})

    def decode(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        """A GPU replays a CUDA graph, and a CPU a tape of its C++ kernels. Any other step launches each kernel."""
        launches, device_type = replica.forward.program.over(batch), replica.device.type
        if device_type == "gpu":
            return Stage("decode", launches, 1, {"native_step_us": 1}, {"graph_kernel_us": launches.calls})
        recorded = case.compile or (device_type == "cpu" and case.backend in (None, "cpp"))
        return Stage(
            "decode", launches, 1, {"native_step_us": 1, "native_launch_us": 0 if recorded else launches.calls}
        )

    def room(self, case: Generate, replica: Replica) -> Room:
        tokens, length = case.batch * case.prompt, case.longest_request
        parts = {
            "weights": replica.weight_bytes,
            "kv_cache": case.batch * replica.request.bytes_at(length, beyond_window=length),
            "activations": tokens * _token_bytes(replica) + _unpacked_bytes(replica, tokens),
        }
        assumptions = (f"The cache is allocated whole, for {length:,} tokens a request (max_len).",)
        return Room(Memory(parts, "in the MLP of a prefill"), case.batch, Remarks(assumptions, _warnings(replica)))


@lru_cache(maxsize=1024)
def _token_bytes(replica: Replica) -> float:
    return forward_bytes(replica, 1) + workspace_bytes(replica, 1)


@lru_cache(maxsize=256)
def _prefill_programs(model: Architecture, setup: PassSetup) -> tuple[Program, Program]:
    """What every token needs, and what follows the last layer's attention, which only a prompt's last token does."""
    forward = inference_pass(model, setup)
    *earlier, final = forward.layers
    last_layer = final.forward.repeated(1 / final.layers).records
    others = [record for tape in (*earlier, forward.ends) for record in tape.forward.records]
    if final.layers > 1:
        others += final.forward.repeated((final.layers - 1) / final.layers).records
    # Only the kernels that mix a sequence's tokens are recorded as functions of the batch.
    mixes = [isinstance(work, Deferred) and not work.by_tokens for work, _, _ in last_layer]
    cut = max((place + 1 for place, is_mixing in enumerate(mixes) if is_mixing), default=0)
    return Program([*others, *last_layer[:cut]], forward.program.sampling), Program(last_layer[cut:])


def _unpacked_bytes(replica: Replica, tokens: int) -> float:
    """The 16-bit copy of the largest weight."""
    if not replica.setup.storage.unpacking.formats or tokens <= GEMV_ROWS:
        return 0
    gemms = (op for op, _, _ in replica.forward.program.tokenwise(tokens) if isinstance(op, Gemm) and op.batch == 1)
    return max(gemm.n * gemm.k for gemm in gemms) * replica.setup.size


@lru_cache(maxsize=1024)
def _warnings(replica: Replica) -> tuple[str, ...]:
    setup, family = replica.setup, replica.model.family
    lacking = {
        f"{family} models": family not in FAMILIES,
        "several GPUs": setup.parallel.gpus > 1,
        f"{setup.storage.format} weights": setup.storage.format not in (None, "int8", "int4"),
        f"a KV cache in {setup.kv_dtype}": setup.kv_dtype != setup.dtype,
    }
    if missing := [feature for feature, lacks in lacking.items() if lacks]:
        return (f"The native engine cannot run {either(missing)}; this is what its design would reach if it could.",)
    return ()


ENGINE = Native()
