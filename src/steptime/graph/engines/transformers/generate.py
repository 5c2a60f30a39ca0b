"""transformers' generate(): the layers of a training pass without autograd, over a cache that is copied as it grows."""

from collections.abc import Iterator

from steptime.graph.batch import Batch
from steptime.graph.engines.base import GenerateEngine, Remarks, Room
from steptime.graph.graph import Memory, Stage
from steptime.graph.passes import InferencePass, inference_pass
from steptime.graph.replica import Replica
from steptime.graph.setup import Kernels, filled_window, has_flash, has_grouped_mm, lacks_sdpa
from steptime.graph.storage import Storage, Unpacking, fp8_products, requested_storage
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Attention, LatentAttention, Mixer
from steptime.spec.case import Generate
from steptime.spec.constant import Constant
from steptime.spec.device import Device

# Positions, the rotary tables and the stopping criteria.
_BOOKKEEPING = 32
# A static cache adds its positions and builds its mask.
_STATIC_CACHE_BOOKKEEPING = _BOOKKEEPING + 7
# bitsandbytes 0.50 reads 4-bit weights directly up to between 4 and 128 rows, by GPU and shape
# (_gemm_4bit_use_custom_cuda). For more it writes them out in 16 bits.
_NF4_UNPACKING = Unpacking(("nf4",), direct_rows=16)


class TransformersGeneration(GenerateEngine):
    name = "transformers"
    loads_tower = True
    constants = (
        Constant("generate_step_us", "us", 500, 0.5, "host", "One turn of generate()'s loop, after it syncs."),
        Constant("generate_layer_us", "us", 200, 0.5, "host", "Its Python for each layer, beyond launching kernels."),
        Constant("quantized_linear_us", "us", 60, 0.5, "host", "Python around a quantised layer in transformers."),
        Constant("llm_int8_linear_us", "us", 300, 0.5, "host", "The same for LLM.int8(), which waits on outliers."),
    )

    def storage(self, architecture: Architecture, device: Device, quantization: str | None) -> Storage:
        storage = requested_storage(architecture, quantization)
        if quantization in ("int8", "int4") and quantization != architecture.quantization:
            # bitsandbytes replaces Linear modules, which stacked experts are not.
            storage = Storage("nf4" if quantization == "int4" else "int8", frozenset({"mixer", "mlp"}))
        return storage._replace(
            products=fp8_products(device), quantized_inputs=("int8", "fp8"), unpacking=_NF4_UNPACKING
        )

    def kernels(self, architecture: Architecture, device: Device, dtype: str, storage: Storage) -> Kernels:
        return Kernels(
            attention="eager" if lacks_sdpa(architecture) else "sdpa",
            has_flash=has_flash(device, dtype),
            cache="growing",
            # Quantised experts bring a kernel of their own.
            experts="grouped" if has_grouped_mm(device, dtype) or storage.format_of("experts") else "looped",
            bookkeeping=_BOOKKEEPING,
            sampling=2,
        )

    def prefill(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        return _eager_stage("prefill", replica, batch)

    def decode(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        if not case.compile:
            return _eager_stage("decode", replica, batch)
        kernels = replica.setup.kernels.under_compile()._replace(cache="static", bookkeeping=_STATIC_CACHE_BOOKKEEPING)
        static = inference_pass(replica.model, replica.setup._replace(kernels=kernels, masked=True))
        launches = static.program.over(Batch.of(batch.sequences, 1, case.longest_request - 1))
        if replica.device.type == "gpu":
            # A CUDA graph launches them all.
            return Stage("decode", launches, blocking={"generate_step_us": 1, "graph_kernel_us": launches.calls})
        return Stage("decode", launches, 1, {"compiled_dispatch_us": launches.calls}, {"generate_step_us": 1})

    def room(self, case: Generate, replica: Replica) -> Room:
        cache = "static, and the decode step is compiled" if case.compile else "dynamic, so each step copies it"
        attention = replica.setup.kernels.attention
        assumption = f"generate() runs {attention} attention and greedy sampling. The KV cache is {cache}."
        return Room(_memory(case, replica), case.batch, Remarks((assumption,), tuple(_warnings(replica))))


def _eager_pass(replica: Replica, batch: Batch) -> InferencePass:
    window = filled_window(replica.model, max(group.kv_len() for group in batch.groups))
    return inference_pass(replica.model, replica.setup._replace(filled_window=window)) if window else replica.forward


def _eager_stage(name: str, replica: Replica, batch: Batch) -> Stage:
    traced = _eager_pass(replica, batch)
    launches = traced.program.over(batch)
    wrapper = "llm_int8_linear_us" if replica.setup.storage.format == "int8" else "quantized_linear_us"
    queued = {
        "dispatch_us": launches.calls,
        "generate_layer_us": replica.model.depth,
        wrapper: traced.quantized_matmuls,
    }
    return Stage(name, launches, 1, queued, {"generate_step_us": 1})


def _memory(case: Generate, replica: Replica) -> Memory:
    cache, model, size = replica.request, replica.model, replica.setup.size
    length = case.longest_request if case.compile else case.prompt + case.new_tokens - 1
    # A dynamic sliding layer's window is a view, which keeps the whole prompt's keys alive until the first step.
    after_prefill = cache.bytes_at(length) if case.compile else cache.bytes_at(case.prompt, beyond_window=case.prompt)
    prompts = Batch.of(case.batch, case.prompt)
    # The embeddings, the layer's input, the residual and the block's normed input stay referenced throughout.
    in_prefill = _eager_pass(replica, prompts).live_bytes(prompts) + 4 * prompts.tokens * model.hidden * size
    repeats_heads = replica.setup.kernels.attention == "eager" or case.compile
    copies = max(_copied_values(layer.mixer, length, repeats_heads) for layer, _ in model.layers) * size
    # This step's logits, and an fp32 copy of both them and the last step's.
    logits = model.vocab * replica.setup.parallel.tp * (size + 2 * 4)
    moments = (
        (case.batch * after_prefill, in_prefill, "in the last layer of prefill"),
        (case.batch * cache.bytes_at(length), case.batch * max(copies, logits), "at the last token"),
    )
    kv_cache, activations, moment = max(moments, key=lambda held: held[0] + held[1])
    return Memory({"weights": replica.weight_bytes, "kv_cache": kv_cache, "activations": activations}, moment)


def _copied_values(mixer: Mixer | None, length: int, repeats_heads: bool) -> float:
    """What a decode step makes of one layer's cache: a longer copy of its keys, or keys and values for every head."""
    if isinstance(mixer, LatentAttention):
        return length * mixer.heads * (2 * mixer.nope_dim + mixer.rope_dim + mixer.v_dim)
    if not isinstance(mixer, Attention):
        return 0
    heads = 2 * mixer.heads if repeats_heads and mixer.heads > mixer.kv_heads else mixer.kv_heads
    return min(length, mixer.window or length) * heads * mixer.head_dim


def _warnings(replica: Replica) -> Iterator[str]:
    setup = replica.setup
    if replica.model.has_experts and setup.storage.format and not setup.storage.format_of("experts"):
        yield "bitsandbytes leaves transformers' stacked experts unquantised, and they are most of the model."
    if setup.storage.format == "nvfp4":
        yield "This assumes a kernel that reads nvfp4 weights as they are; transformers may unpack them as it loads."
    if setup.kv_dtype != setup.dtype:
        yield f"transformers has no KV cache in {setup.kv_dtype}; this is what one would reach."


ENGINE = TransformersGeneration()
