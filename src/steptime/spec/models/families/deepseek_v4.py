"""DeepSeek-V4: one KV head that is both key and value, a short window, and pooled keys for all that came before it."""

from collections.abc import Sequence
from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, Extras, Indexer, Linear
from steptime.spec.models.config import MAX_POSITIONS, ModelConfig
from steptime.spec.models.families import parts
from steptime.spec.models.families.family import ROUTED_EXPERTS, Family, routing, shape
from steptime.spec.models.families.parts import SLIDING, decoder

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RATES = {_SPARSE: 4, _HEAVY: 128}
_APPROXIMATION = (
    "No measurement has checked DeepSeek-V4. The pooling of its keys is costed as its projections alone, and training"
    " it with transformers keeps more activations than are counted here."
)


def deepseek_v4(config: ModelConfig) -> Architecture:
    experts = parts.experts(config, "n_routed_experts", parts.stacked_expert(config, "moe_intermediate_size"))
    experts = replace(experts, shared=parts.llama_mlp(config, "moe_intermediate_size", bias=config.flag("mlp_bias")))
    layers = {kind: _layer(config, kind, experts) for kind in (SLIDING, _SPARSE, _HEAVY)}
    streams = config.size("hc_mult")
    return replace(
        decoder(config, (layers[kind] for kind in _layer_types(config))),
        other_params=streams * (streams * config.hidden + 1) + 1,
        residual_streams=streams,
        approximations=(_APPROXIMATION,),
    )


def _layer_types(config: ModelConfig) -> Sequence[str]:
    by_ratio = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}
    default = [4 if index > 2 and index % 2 else 128 for index in range(config.depth)]
    config = config.without_mtp_layers("compress_ratios", "layer_types")
    types = [by_ratio[ratio] for ratio in config.per_layer("compress_ratios", by_ratio, default)]
    return config.per_layer("layer_types", by_ratio.values(), types)


def _layer(config: ModelConfig, kind: str, experts: Experts) -> Layer:
    hidden, heads, head_dim, q_rank = config.hidden, config.heads, config.size("head_dim"), config.size("q_lora_rank")
    groups = config.size("o_groups", most=heads)
    o_rank = groups * config.size("o_lora_rank")
    attention = Attention(
        heads=heads,
        kv_heads=1,
        head_dim=head_dim,
        linears=(Linear("q_b_proj", q_rank, heads * head_dim), Linear("o_b_proj", o_rank, hidden)),
        other_params=heads + q_rank + head_dim,
        rotary_dim=config.optional_size("qk_rope_head_dim") or head_dim // 8,
        window=config.size("sliding_window", most=MAX_POSITIONS),
        sinks=True,
        keys_are_values=True,
    )
    # Before each of the two blocks, a small matrix weighs the residual streams against each other.
    streams = config.size("hc_mult")
    mixing_params = 2 * ((2 + streams) * streams * (streams * hidden + 1) + 3)
    whole = (Linear("q_a_proj", hidden, q_rank), Linear("kv_proj", hidden, head_dim))
    extras = Extras((Linear("o_a_proj", heads * head_dim // groups, o_rank),), whole, mixing_params)
    if kind == SLIDING:
        return Layer(attention, experts, extras=extras)
    rate = config.section("compress_rates", _RATES).size(kind)
    # Under the sparse kind, each pool overlaps the one before it, which takes projections twice as wide.
    linears, params = _compressor(hidden, head_dim, rate, overlaps=kind == _SPARSE)
    attention = replace(attention, compression=rate, indexer=_indexer(config, rate) if kind == _SPARSE else None)
    return Layer(attention, experts, extras=replace(extras, whole=whole + linears, other_params=mixing_params + params))


def _compressor(hidden: int, head_dim: int, rate: int, *, overlaps: bool) -> tuple[tuple[Linear, ...], int]:
    """Its projections, and the parameters of its position bias and its norm."""
    width = 2 * head_dim if overlaps else head_dim
    return (Linear("kv_proj", hidden, width), Linear("gate_proj", hidden, width)), rate * width + head_dim


def _indexer(config: ModelConfig, rate: int) -> Indexer:
    heads, head_dim = config.size("index_n_heads"), config.size("index_head_dim")
    keys, params = _compressor(config.hidden, head_dim, rate, overlaps=True)
    queries = Linear("q_b_proj", config.size("q_lora_rank"), heads * head_dim)
    linears = (queries, *keys, Linear("weights_proj", config.hidden, heads))
    return Indexer(heads, head_dim, config.size("index_topk"), linears, params)


FAMILIES = {
    "deepseek_v4": Family(
        deepseek_v4,
        shape(129280, 4096, None, 43, 64, 1, 1048576, head_dim=512, sliding_window=128, hc_mult=4)
        | {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
        | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
        | routing("n_routed_experts", 256, 6, 2048),
        ROUTED_EXPERTS,
    )
}
