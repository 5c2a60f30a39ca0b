"""SGLang."""

from math import inf

from steptime.graph.cache import RequestCache
from steptime.graph.engines.base import is_older
from steptime.graph.engines.capacity import (
    CUDA_CONTEXT_BYTES,
    GIB,
    Capacity,
    ServerOptions,
    activation_bytes,
    library_bytes,
    stage_request,
    stage_weight_bytes,
)
from steptime.graph.engines.server import ServerEngine, command_words
from steptime.graph.engines.server_constants import server_constants
from steptime.graph.replica import Replica
from steptime.serving.policy import Policy
from steptime.spec.blocks import LatentAttention
from steptime.spec.models.load import load_architecture
from steptime.spec.serve import Serve

# For a GPU with less than this many GiB: chunked_prefill_size, and the largest batch in a CUDA graph on fewer than four
# GPUs and on more (srt/arg_groups/memory_hook.py). Before 1.0, the small chunk went up to 35 GiB.
_TIERS = ((20, 2048, 8, 8), (60, 4096, 128, 160), (160, 8192, 256, 512), (inf, 16384, 512, 512))
_OLD_TIERS = ((20, 2048, 8, 8), (35, 2048, 24, 80), *_TIERS[1:])
# swa_full_tokens_ratio and mamba_full_memory_ratio.
_WINDOW_SHARE, _STATE_RATIO = 0.8, 0.9
# The recurrent states that its prefix cache keeps for a request, from 1.0 and before.
_STATES_A_REQUEST, _OLD_STATES_A_REQUEST = 5, 3
# Its new_token_ratio starts at 0.7, decays to 0.1, and rises again when requests are retracted. This is the middle.
_RESERVED_SHARE = 0.4
_MAX_REQUESTS = 2048


class Sglang(ServerEngine):
    name = "sglang"
    constants = server_constants(name)

    def size_cache(self, replica: Replica, options: ServerOptions) -> Capacity:
        """mem_fraction_static is a share of what is free before the weights load, for them and the cache alone."""
        usable, unmanaged = replica.device.usable_bytes, CUDA_CONTEXT_BYTES + library_bytes(replica)
        parallel, is_old = replica.setup.parallel, is_older(options.engine_version, 1)
        _, usual_chunk, few, many = next(tier for tier in (_OLD_TIERS if is_old else _TIERS) if usable < tier[0] * GIB)
        # Data-parallel ranks share the chunk.
        chunk = options.max_batch_tokens or max(usual_chunk // parallel.dp, 1)
        graph_batch = few if parallel.tp * parallel.dp < 4 else many
        share = options.memory_utilization or _usual_share(replica, chunk, graph_batch, graphs_prefill=not is_old)
        weights = stage_weight_bytes(replica)
        pool = share * (usable - unmanaged) - weights
        states = _OLD_STATES_A_REQUEST if is_old else _STATES_A_REQUEST
        request, state_slots = _in_pools(stage_request(replica), replica.model.family, pool, states)
        return Capacity(
            request=request,
            share=share,
            chunk=chunk,
            max_requests=options.max_batch or _MAX_REQUESTS,
            page=1,
            usable_bytes=usable,
            weight_bytes=weights,
            activation_bytes=activation_bytes(replica, chunk, sampled_rows=0),
            unmanaged_bytes=unmanaged,
            pool_bytes=pool,
            state_slots=state_slots,
        )

    def policy(self, options: ServerOptions) -> Policy:
        return Policy(mixes=False, reserved_share=_RESERVED_SHARE)

    def logged_tokens(self, replica: Replica, capacity: Capacity, max_len: int) -> float:
        """Its max_total_num_tokens."""
        return max(capacity.pool_bytes, 0) / max(capacity.request.bytes_at(1), 1)

    def launch_command(self, case: Serve) -> list[str]:
        """Its tensor-parallel size and its limits count all data-parallel ranks."""
        ranks, architecture = case.data_parallel, load_architecture(case.model)
        shares_experts = ranks > 1 and architecture.has_experts
        together = ranks if shares_experts else 1
        flags = {
            "model-path": self.checkpoint(case, quantizes=("fp8",)),
            "tp-size": (case.tensor_parallel or 1) * together,
            "dp-size": ranks if ranks > 1 else None,
            "enable-dp-attention": shares_experts,
            "pp-size": case.pipeline_parallel if case.pipeline_parallel > 1 else None,
            "ep-size": case.expert_parallel if case.expert_parallel > 1 else None,
            "context-length": case.max_len,
            "max-running-requests": case.max_batch and case.max_batch * together,
            "chunked-prefill-size": case.max_batch_tokens and case.max_batch_tokens * together,
            "mem-fraction-static": case.memory_utilization,
            "kv-cache-dtype": "fp8_e4m3" if case.kv_dtype == "fp8" else None,
            "quantization": "fp8" if case.quantization == "fp8" != architecture.quantization else None,
        }
        return ["python", "-m", "sglang.launch_server", *command_words(flags)]


def _usual_share(replica: Replica, chunk: int, graph_batch: int, *, graphs_prefill: bool) -> float:
    """All but what it reckons, in MiB, for activations and CUDA graphs (srt/arg_groups/memory_hook.py)."""
    parallel, memory_mib = replica.setup.parallel, replica.device.memory_mib
    reserved = 512 + 1.5 * max(chunk, 2048) + 128 * parallel.gpus + 2 * graph_batch
    if parallel.dp > 1:
        reserved += graph_batch * parallel.dp * (4.5 if graph_batch > 300 else 3)
    if graphs_prefill:
        is_latent = any(isinstance(layer.mixer, LatentAttention) for layer, _ in replica.model.layers)
        reserved += 1536 if is_latent else 400
    if memory_mib > 60 * 1024:
        reserved = max(reserved, 10 * 1024)
    return max(round(1 - reserved / memory_mib, 3), 0.01)


def _in_pools(request: RequestCache, family: str, pool_bytes: float, states: int) -> tuple[RequestCache, float]:
    """It splits its cache in fixed shares as it starts, so a token takes its part of every pool."""
    # Sliding layers get a pool of their own only beside full ones, and not in Gemma 2 and 3.
    apart = len(request.token_bytes) > 1 and family not in ("gemma2", "gemma3_text")
    token = sum(size * (_WINDOW_SHARE if window and apart else 1) for window, size in request.token_bytes)
    if not request.state_bytes:
        return RequestCache(((None, token),), 0), inf
    whole = 1 + _STATE_RATIO
    slots = pool_bytes * _STATE_RATIO / whole / (states * request.state_bytes)
    return RequestCache(((None, token * whole),), 0), max(slots, 1)


ENGINE = Sglang()
