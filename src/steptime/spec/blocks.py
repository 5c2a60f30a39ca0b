"""The blocks that a decoder layer is made of. Linear layers carry their names in transformers, for LoRA to target."""

from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple

from steptime.spec.dtypes import WeightFormat


class Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int
    bias: bool = False
    #: The checkpoint's format for this weight, if it is quantised.
    stored: WeightFormat | None = None

    @property
    def params(self) -> int:
        return self.outputs * (self.inputs + self.bias)


@dataclass(frozen=True)
class Indexer:
    """Scores every key cheaply, so that attention reads only the best `top_k` (DeepSeek-V3.2, section 2.1).

    One with no heads and no linears reuses an earlier layer's choice.
    """

    heads: int
    head_dim: int
    top_k: int
    linears: tuple[Linear, ...]
    other_params: int


@dataclass(frozen=True)
class Attention:
    """Multi-head or grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    #: Input projections, whether apart (q_proj, k_proj, v_proj) or fused (qkv_proj, c_attn), then the output's.
    linears: tuple[Linear, ...]
    #: Parameters outside `linears`: QK norms and sinks.
    other_params: int = 0
    #: Rotated width of a head; 0 with learned or no positions.
    rotary_dim: int = 0
    #: Keys that a query sees under a sliding window or chunked attention.
    window: int | None = None
    qk_norm: bool = False
    v_norm: bool = False
    #: q_proj is twice as wide, and its second half gates the output.
    output_gate: bool = False
    sinks: bool = False
    softcap: bool = False
    dropout: float = 0.0
    #: The window is a fixed chunk of positions (Llama 4), so a query sees half of it on average.
    chunked: bool = False
    #: The width of a value, where it is not `head_dim`.
    v_dim: int | None = None
    #: Reads an earlier layer's keys and values, and caches none of its own (Gemma 4 E2B).
    borrows_kv: bool = False
    #: One cached vector serves as both key and value (DeepSeek-V4).
    keys_are_values: bool = False
    #: Beside its window, a query sees one pooled key for each `compression` earlier tokens (DeepSeek-V4).
    compression: int | None = None
    #: Chooses the keys to read: among the pooled ones under `compression`, and otherwise among all.
    indexer: Indexer | None = None
    #: A query sees later keys too, as in a vision tower.
    bidirectional: bool = False

    @property
    def value_dim(self) -> int:
        return self.v_dim or self.head_dim

    @property
    def fuses_qkv(self) -> bool:
        return len(self.linears) == 2 and not (self.borrows_kv or self.keys_are_values)

    def reach(self, position: float) -> int | None:
        """The most keys that a query reads, or None for all. Under `compression` that grows with its `position`."""
        if self.compression and self.window:
            pooled = ceil(position / self.compression)
            return self.window + (min(pooled, self.indexer.top_k) if self.indexer else pooled)
        return self.indexer.top_k if self.indexer else self.window


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (DeepSeek-V2, section 2.1). Servers cache `kv_rank + rope_dim` values a token."""

    heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    #: q_proj or (q_a_proj, q_b_proj), then kv_a_proj_with_mqa, kv_b_proj and o_proj.
    linears: tuple[Linear, ...]
    other_params: int
    indexer: Indexer | None = None
    dropout: float = 0.0


@dataclass(frozen=True)
class Recurrent:
    """A mixer whose state has a fixed size: Mamba-2, Gated DeltaNet's linear attention, or a gated convolution."""

    #: A short_conv (LFM2) has no scan: each channel is a head whose `state_dim` is 0.
    kind: Literal["mamba2", "gated_delta", "short_conv"]
    heads: int
    #: Each head's state is `state_dim` by `head_dim`.
    head_dim: int
    state_dim: int
    conv_channels: int
    conv_kernel: int
    #: Tokens that the parallel scan handles at once.
    chunk: int
    #: Input projections, then the output's.
    linears: tuple[Linear, ...]
    other_params: int


@dataclass(frozen=True)
class Mlp:
    width: int
    gated: bool
    #: As in transformers: silu, gelu, gelu_new, gelu_pytorch_tanh, relu, relu2; or clamped_silu, as in gpt-oss.
    activation: str
    #: Input projections, whether apart (gate_proj, up_proj) or fused (gate_up_proj), then the output's.
    linears: tuple[Linear, ...]
    other_params: int = 0


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. transformers stacks the routed experts' weights, so they are not Linear modules."""

    count: int
    active: int
    expert: Mlp
    router: Linear
    #: Runs for every token.
    shared: Mlp | None = None
    other_params: int = 0
    #: Linear modules that every token passes through besides: Qwen's gate on the shared expert, or Nemotron's
    #: projections into and out of the narrower width that its routed experts work in.
    linears: tuple[Linear, ...] = ()
    #: The router is a Linear module (Llama 4, Gemma 4) rather than a bare weight.
    linear_router: bool = False


@dataclass(frozen=True)
class Extras:
    """What a layer has beyond its blocks' input and output projections: low-rank stages, gates and the like.

    Every token passes through each of these linear layers, in a matmul of its own.
    """

    #: Tensor parallelism splits these by their outputs.
    split: tuple[Linear, ...] = ()
    #: Every GPU holds these whole.
    whole: tuple[Linear, ...] = ()
    other_params: int = 0

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.split + self.whole


Mixer = Attention | LatentAttention | Recurrent
FeedForward = Mlp | Experts
Block = Mixer | FeedForward


def block_params(block: Block | Extras, *, active: bool = False) -> int:
    """All of a block's parameters, or with `active` those that one token passes through."""
    total = sum(linear.params for linear in block.linears) + block.other_params
    if isinstance(block, Experts):
        total += (block.active if active else block.count) * block_params(block.expert) + block.router.params
        total += block_params(block.shared) if block.shared else 0
    if isinstance(block, Attention | LatentAttention) and block.indexer:
        total += sum(linear.params for linear in block.indexer.linears) + block.indexer.other_params
    return total
