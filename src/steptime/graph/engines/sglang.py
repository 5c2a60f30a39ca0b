"""SGLang."""

from functools import lru_cache
from math import inf

from steptime.graph.cache import RequestCache
from steptime.graph.engines.capacity import CUDA_CONTEXT_BYTES, GIB, Capacity, activation_bytes, library_bytes
from steptime.graph.engines.server import ServerEngine, host_constants
from steptime.graph.replica import Replica

# chunked_prefill_size for a GPU with less than this many GiB (srt/server_args.py).
_CHUNKS = ((35, 2048), (60, 4096), (160, 8192), (inf, 16384))
# swa_full_tokens_ratio and mamba_full_memory_ratio, and the states that its prefix cache keeps for a request.
_WINDOW_SHARE, _STATE_RATIO, _STATES_A_REQUEST = 0.8, 0.9, 3


class Sglang(ServerEngine):
    name = "sglang"
    constants = host_constants(name)

    def capacity(self, replica: Replica, memory_utilization: float) -> Capacity:
        return _capacity(replica, memory_utilization)


@lru_cache(maxsize=1024)
def _capacity(replica: Replica, share: float) -> Capacity:
    """mem_fraction_static is a share of what is free before the weights load, and covers them and the cache only."""
    usable, unmanaged = replica.device.usable_bytes, CUDA_CONTEXT_BYTES + library_bytes(replica)
    chunk = next(tokens for gib, tokens in _CHUNKS if usable < gib * GIB)
    pool = share * (usable - unmanaged) - replica.weight_bytes
    request, state_slots = _in_pools(replica.request, replica.model.family, pool)
    return Capacity(
        request=request,
        share=share,
        chunk=chunk,
        page=1,
        usable_bytes=usable,
        weight_bytes=replica.weight_bytes,
        activation_bytes=activation_bytes(replica, chunk, sampled_rows=0),
        unmanaged_bytes=unmanaged,
        pool_bytes=pool,
        state_slots=state_slots,
    )


def _in_pools(request: RequestCache, family: str, pool_bytes: float) -> tuple[RequestCache, float]:
    """It splits its cache in fixed shares as it starts, so a token takes its part of every pool."""
    # Sliding layers get a pool of their own only beside full ones, and not in Gemma 2 and 3.
    apart = len(request.token_bytes) > 1 and family not in ("gemma2", "gemma3_text")
    token = sum(size * (_WINDOW_SHARE if window and apart else 1) for window, size in request.token_bytes)
    if not request.state_bytes:
        return RequestCache(((None, token),), 0), inf
    whole = 1 + _STATE_RATIO
    slots = pool_bytes * _STATE_RATIO / whole / (_STATES_A_REQUEST * request.state_bytes)
    return RequestCache(((None, token * whole),), 0), max(slots, 1)


ENGINE = Sglang()
