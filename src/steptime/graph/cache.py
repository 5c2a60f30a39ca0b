"""What one request keeps on one GPU between steps: keys and values, latents, or a recurrent state."""

from collections import defaultdict
from typing import NamedTuple

from steptime.graph.setup import PassSetup
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Attention, LatentAttention, Mixer, Recurrent
from steptime.spec.dtypes import DTYPE_BYTES

# A recurrent state is summed into at every step, so it is kept in fp32.
STATE_SIZE = 4


class RequestCache(NamedTuple):
    #: Bytes for each token, summed over the layers that have each window.
    token_bytes: tuple[tuple[int | None, float], ...]
    state_bytes: float

    def bytes_at(self, length: int, beyond_window: int = 0) -> float:
        """A sliding layer holds its window, and `beyond_window` more tokens while it takes in a prompt."""
        total = self.state_bytes
        for window, size in self.token_bytes:
            total += size * (min(length, window + beyond_window) if window else length)
        return total


def request_cache(model: Architecture, setup: PassSetup) -> RequestCache:
    by_window: dict[int | None, float] = defaultdict(float)
    state = 0.0
    for layer, count in model.layers:
        mixer = layer.mixer
        if isinstance(mixer, Recurrent):
            state += count * state_bytes(setup, mixer)
        elif isinstance(mixer, Attention):
            by_window[mixer.window] += count * token_bytes(setup, mixer)
            if further := further_token_bytes(setup, mixer):
                by_window[None] += count * further
        elif mixer:
            by_window[None] += count * token_bytes(setup, mixer)
    return RequestCache(tuple(by_window.items()), state)


def token_bytes(setup: PassSetup, mixer: Mixer) -> float:
    size = DTYPE_BYTES[setup.kv_dtype]
    if isinstance(mixer, Attention):
        return 0 if mixer.borrows_kv else mixer.kv_heads * _head_bytes(mixer, size)
    if not isinstance(mixer, LatentAttention):
        return 0
    latent = (mixer.kv_rank + mixer.rope_dim) * size
    if not mixer.indexer:
        return latent
    if not setup.kernels.reads_cache_in_place:
        return latent + mixer.indexer.head_dim * size
    # Servers keep the indexer's keys in fp8 with an fp32 scale for each 128. Their sparse kernel's fp8 latent has such
    # scales too, and leaves the rotated part in 16 bits: 656 bytes for DeepSeek-V3.2 (vLLM's fp8_ds_mla).
    scaled = 1 + 4 / 128
    return (mixer.kv_rank * scaled + 2 * mixer.rope_dim if size == 1 else latent) + mixer.indexer.head_dim * scaled


def _head_bytes(mixer: Attention, size: float) -> float:
    if not mixer.keys_are_values:
        return (mixer.head_dim + mixer.value_dim) * size
    # In fp8, the rotated part stays in 16 bits and each 64 values have a scale: vLLM's 584 bytes for DeepSeek-V4.
    return mixer.head_dim * (1 + 1 / 64) + mixer.rotary_dim if size == 1 else mixer.head_dim * size


def further_token_bytes(setup: PassSetup, mixer: Attention) -> float:
    """What no window limits: pooled keys, and an indexer's keys."""
    pooled = token_bytes(setup, mixer) if mixer.compression else 0
    indexed = mixer.indexer.head_dim * DTYPE_BYTES[setup.kv_dtype] if mixer.indexer else 0
    return (pooled + indexed) / (mixer.compression or 1)


def state_bytes(setup: PassSetup, mixer: Recurrent) -> float:
    """The state, and the convolution's last inputs, of which torch's cache keeps one more than it needs."""
    inputs = mixer.conv_kernel - 1 if setup.kernels.reads_cache_in_place else mixer.conv_kernel
    return mixer.heads * mixer.head_dim * mixer.state_dim * STATE_SIZE + mixer.conv_channels * inputs * setup.size
