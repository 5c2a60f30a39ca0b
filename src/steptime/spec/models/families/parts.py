"""Builders of the blocks that several families share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from steptime.spec.architecture import Architecture, Layer, tally
from steptime.spec.blocks import Attention, Experts, FeedForward, Linear, Mlp, Recurrent
from steptime.spec.errors import SteptimeError
from steptime.spec.models.config import MAX_POSITIONS, ModelConfig

FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR = "linear_attention"


class Convolution(NamedTuple):
    """A depthwise convolution over the last few tokens."""

    kernel: int
    bias: bool

    def params(self, channels: int) -> int:
        return channels * (self.kernel + 1 if self.bias else self.kernel)


def decoder(config: ModelConfig, layers: Iterable[Layer]) -> Architecture:
    distinct, order = tally(layers)
    return Architecture(
        family=config.get("model_type"),
        hidden=config.hidden,
        vocab=config.size("vocab_size"),
        layers=distinct,
        order=order,
        tied=config.flag("tie_word_embeddings"),
        context=_context(config),
    )


def _context(config: ModelConfig) -> int | None:
    """The position limit, or what YaRN stretches it to: Qwen's users add the scaling and leave the limit."""
    limit, rope = config.optional_size("max_position_embeddings", most=MAX_POSITIONS), _rope(config)
    if limit and rope.get("rope_type", rope.get("type")) == "yarn":
        return max(limit, int(rope.number("factor", 1) * rope.number("original_max_position_embeddings", limit)))
    return limit


def _rope(config: ModelConfig) -> ModelConfig:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def rotary_fraction(config: ModelConfig, default: float = 1.0) -> float:
    return _rope(config).fraction("partial_rotary_factor", config.fraction("partial_rotary_factor", default))


def attention(
    config: ModelConfig, *, bias: bool = False, kv_heads: int | None = None, head_dim: int | None = None
) -> Attention:
    """Llama's attention: four projections, and RoPE on the whole head."""
    hidden, heads = config.hidden, config.heads
    kv_heads = kv_heads or config.optional_size("num_key_value_heads") or heads
    head_dim = head_dim or config.optional_size("head_dim") or even_head_dim(config)
    if heads % kv_heads:
        raise SteptimeError(f"num_attention_heads {heads} is not a multiple of the {kv_heads} KV heads; correct one")
    linears = (
        Linear("q_proj", hidden, heads * head_dim, bias),
        Linear("k_proj", hidden, kv_heads * head_dim, bias),
        Linear("v_proj", hidden, kv_heads * head_dim, bias),
        Linear("o_proj", heads * head_dim, hidden, bias),
    )
    dropout = config.fraction("attention_dropout")
    return Attention(heads, kv_heads, head_dim, linears, rotary_dim=head_dim, dropout=dropout)


def even_head_dim(config: ModelConfig) -> int:
    if config.hidden % config.heads:
        raise SteptimeError(f"hidden_size {config.hidden} is not a multiple of the {config.heads} heads; correct one")
    return config.hidden // config.heads


def with_qk_norm(block: Attention) -> Attention:
    return replace(block, qk_norm=True, other_params=block.other_params + 2 * block.head_dim)


def with_wide_qk_norm(block: Attention) -> Attention:
    """QK norms that span all heads rather than one."""
    return replace(block, qk_norm=True, other_params=(block.heads + block.kv_heads) * block.head_dim)


def with_qkv_bias(block: Attention, bias: bool = True) -> Attention:
    *inputs, output = block.linears
    return replace(block, linears=(*(linear._replace(bias=bias) for linear in inputs), output))


def with_partial_rope(config: ModelConfig, block: Attention, default: float = 1.0) -> Attention:
    return replace(block, rotary_dim=int(block.head_dim * rotary_fraction(config, default)))


def rope_layers(config: ModelConfig) -> Sequence[int]:
    """Whether each layer uses RoPE. Despite its name, no_rope_layers holds 1 for those that do."""
    interval = config.size("no_rope_layer_interval", 4)
    return config.per_layer("no_rope_layers", (0, 1), [(index + 1) % interval != 0 for index in range(config.depth)])


def rope_only_in_windows(blocks: Iterable[Attention]) -> list[Attention]:
    return [block if block.window else replace(block, rotary_dim=0) for block in blocks]


def window(config: ModelConfig) -> int | None:
    return config.optional_size("sliding_window", most=MAX_POSITIONS)


def every(config: ModelConfig, interval: int, kind: str, otherwise: str) -> list[str]:
    """`kind` for each `interval`th layer."""
    return [otherwise if (index + 1) % interval else kind for index in range(config.depth)]


def windowed(config: ModelConfig, block: Attention, default_types: Sequence[str]) -> list[Attention]:
    """Each layer's attention, with the sliding window where `layer_types` asks for it."""
    types = config.per_layer("layer_types", (FULL, SLIDING), default_types)
    sliding = replace(block, window=config.size("sliding_window", most=MAX_POSITIONS)) if SLIDING in types else block
    return [sliding if kind == SLIDING else block for kind in types]


def gated_mlp(hidden: int, width: int, activation: str, *, bias: bool = False, fused: bool = False) -> Mlp:
    apart = (Linear("gate_proj", hidden, width, bias), Linear("up_proj", hidden, width, bias))
    inputs = (Linear("gate_up_proj", hidden, 2 * width, bias),) if fused else apart
    return Mlp(width, True, activation, (*inputs, Linear("down_proj", width, hidden, bias)))


def plain_mlp(hidden: int, width: int, activation: str, names: tuple[str, str], *, bias: bool = False) -> Mlp:
    up, down = names
    return Mlp(width, False, activation, (Linear(up, hidden, width, bias), Linear(down, width, hidden, bias)))


def renamed(linears: Iterable[Linear], *names: str) -> tuple[Linear, ...]:
    return tuple(linear._replace(name=name) for linear, name in zip(linears, names, strict=True))


def llama_mlp(config: ModelConfig, key: str = "intermediate_size", *, bias: bool = False) -> Mlp:
    return gated_mlp(config.hidden, config.size(key), config.activation(), bias=bias)


def stacked_expert(config: ModelConfig, key: str, *, bias: bool = False) -> Mlp:
    return gated_mlp(config.hidden, config.size(key), config.activation(), bias=bias, fused=True)


def experts(config: ModelConfig, count_key: str, expert: Mlp, active_key: str = "num_experts_per_tok") -> Experts:
    count = config.size(count_key)
    return Experts(count, config.size(active_key, most=count), expert, Linear("gate", config.hidden, count))


def with_shared_experts(config: ModelConfig, block: Experts, count_key: str, *, bias: bool = False) -> Experts:
    """DeepSeek's shared experts, which transformers joins into one wider MLP."""
    width = config.size(count_key, least=0) * block.expert.width
    return replace(block, shared=gated_mlp(config.hidden, width, config.activation(), bias=bias)) if width else block


def dense_then_sparse(config: ModelConfig, dense: Mlp, sparse: Experts, first_sparse: int) -> list[FeedForward]:
    """Each layer's feed-forward block, unless mlp_layer_types lists them."""
    blocks: dict[str, FeedForward] = {"dense": dense, "sparse": sparse}
    default = ["dense" if index < first_sparse else "sparse" for index in range(config.depth)]
    return [blocks[kind] for kind in config.per_layer("mlp_layer_types", blocks, default)]


def mamba2(
    hidden: int, heads: int, head_dim: int, state_dim: int, *, groups: int, conv: Convolution, chunk: int, bias: bool
) -> Recurrent:
    inner = heads * head_dim
    channels = inner + 2 * groups * state_dim
    linears = (Linear("in_proj", hidden, inner + channels + heads, bias), Linear("out_proj", inner, hidden, bias))
    # Each head's dt_bias, A_log and D, and the gated norm.
    other_params = conv.params(channels) + 3 * heads + inner
    return Recurrent("mamba2", heads, head_dim, state_dim, channels, conv.kernel, chunk, linears, other_params)
