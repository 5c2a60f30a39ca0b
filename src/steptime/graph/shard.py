"""The part of each layer that one GPU holds, as a narrower model (Megatron-LM, section 3; GShard)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil

from steptime.graph.parallel import Parallelism
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, LatentAttention, Linear, Mixer, Mlp, Recurrent
from steptime.spec.errors import SteptimeError, either

# Latent attention's down-projections feed every head, so each GPU computes them whole.
_REPLICATED = ("q_a_proj", "kv_a_proj_with_mqa")


def shard(architecture: Architecture, parallel: Parallelism, field: str = "gpus") -> Architecture:
    """Heads, MLP widths, experts and the vocabulary are split. KV heads are copied once there are fewer than GPUs.

    `field` is what an error tells the user to change.
    """
    if parallel.tp == parallel.ep == parallel.etp == 1:
        return architecture
    return _shard(architecture, parallel.tp, parallel.ep, parallel.etp, field)


@lru_cache(maxsize=512)
def _shard(architecture: Architecture, tp: int, ep: int, etp: int, field: str) -> Architecture:
    if ep > 1 and not architecture.has_experts:
        raise SteptimeError("this model has no experts, so expert_parallel must be 1")
    layers = []
    for layer, count in architecture.layers:
        mixer, block = layer.mixer, layer.feed_forward
        if undivided := _undivided(layer, tp):
            sizes = [str(n) for n in range(1, 65) if splits_over(architecture, n)]
            raise SteptimeError(
                f"{undivided} are not divisible by the tensor-parallel size {tp}; set {field} to {either(sizes)}"
            )
        if block:
            block = _experts(block, tp, ep, etp) if isinstance(block, Experts) else _mlp(block, tp)
        extras = layer.extras and replace(layer.extras, split=_columns(layer.extras.split, tp))
        layers.append((replace(layer, mixer=mixer and _mixer(mixer, tp), feed_forward=block, extras=extras), count))
    return replace(architecture, layers=tuple(layers), vocab=ceil(architecture.vocab / tp))


def splits_over(architecture: Architecture, gpus: int) -> bool:
    return not any(_undivided(layer, gpus) for layer, _ in architecture.layers)


def _undivided(layer: Layer, gpus: int) -> str:
    mixer, block = layer.mixer, layer.feed_forward
    if mixer and mixer.heads % gpus:
        return f"the model's {mixer.heads} heads"
    if isinstance(mixer, Attention) and mixer.kv_heads % gpus and gpus % mixer.kv_heads:
        return f"the model's {mixer.kv_heads} KV heads"
    if isinstance(block, Mlp) and block.width % gpus:
        return f"the {block.width:,} columns of the model's MLP"
    return ""


def _mixer(mixer: Mixer, gpus: int) -> Mixer:
    if isinstance(mixer, Attention):
        return _attention(mixer, gpus)
    linears = _split(mixer.linears, gpus)
    if isinstance(mixer, LatentAttention):
        return replace(mixer, heads=mixer.heads // gpus, linears=linears)
    return _recurrent(mixer, linears, gpus)


def _attention(block: Attention, gpus: int) -> Attention:
    heads, kv_heads = block.heads // gpus, max(block.kv_heads // gpus, 1)
    *inputs, output = block.linears
    queries, keys = heads * block.head_dim * (1 + block.output_gate), kv_heads * block.head_dim
    widths = [queries + 2 * keys] if block.fuses_qkv else [queries, keys, kv_heads * block.value_dim]
    split = (linear._replace(outputs=width) for linear, width in zip(inputs, widths, strict=False))
    return replace(
        block, heads=heads, kv_heads=kv_heads, linears=(*split, output._replace(inputs=output.inputs // gpus))
    )


def _recurrent(block: Recurrent, linears: tuple[Linear, ...], gpus: int) -> Recurrent:
    channels, other_params = ceil(block.conv_channels / gpus), block.other_params // gpus
    return replace(block, heads=block.heads // gpus, conv_channels=channels, linears=linears, other_params=other_params)


def _experts(block: Experts, tp: int, ep: int, etp: int) -> Experts:
    """`count` becomes the experts on this GPU. The router still scores them all."""
    if block.count % ep:
        raise SteptimeError(f"expert_parallel {ep} must divide the model's {block.count} experts")
    shared = _mlp(block.shared, tp) if block.shared else None
    return replace(block, count=block.count // ep, expert=_mlp(block.expert, etp), shared=shared)


def _mlp(block: Mlp, gpus: int) -> Mlp:
    return replace(block, width=ceil(block.width / gpus), linears=_split(block.linears, gpus))


def _split(linears: tuple[Linear, ...], gpus: int) -> tuple[Linear, ...]:
    """The input projections by columns and the output's by rows, which leaves one sum over the GPUs."""
    *inputs, output = linears
    return (*_columns(inputs, gpus), output._replace(inputs=ceil(output.inputs / gpus)))


def _columns(linears: Sequence[Linear], gpus: int) -> tuple[Linear, ...]:
    return tuple(one if one.name in _REPLICATED else one._replace(outputs=ceil(one.outputs / gpus)) for one in linears)
