"""An architecture from a GGUF header. Blocks are told by their tensors, so a family needs no reader of its own."""

from collections import defaultdict
from typing import Any

from steptime.spec.architecture import Architecture, Layer, tally
from steptime.spec.blocks import Attention, Experts, FeedForward, LatentAttention, Linear, Mixer, Mlp, Recurrent
from steptime.spec.errors import SteptimeError
from steptime.spec.gguf_types import GgufTensor
from steptime.spec.models.gguf.header import GgufHeader

# Where the file does not say: of each run of this many layers, the last sees everything (llama.cpp's src/models/).
_WINDOW_PERIODS = {
    "gemma2": 2,
    "gpt-oss": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "cohere2": 4,
    "olmo2": 4,
    "exaone4": 4,
    "llama4": 4,
}
_LLAMA4_CHUNK = 8192
_SCAN_CHUNK = 64
_MOST_LAYERS = 1024
_NORMS = ("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm")

Tensors = dict[str, GgufTensor]


class _Metadata:
    """The keys of the file's own architecture."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields, self.family = fields, str(fields.get("general.architecture", ""))

    def get(self, key: str, layer: int = 0) -> int:
        """0 where it is absent. A list has an item for each layer."""
        value = self.fields.get(f"{self.family}.{key}", 0)
        if isinstance(value, list) and layer < len(value):
            value = value[layer]
        if not isinstance(value, int) or value < 0:
            raise SteptimeError(f"its GGUF header is damaged ({self.family}.{key} is not a count)")
        return int(value)

    def need(self, key: str, layer: int = 0) -> int:
        if not (value := self.get(key, layer)):
            raise SteptimeError(f"its GGUF header gives no {self.family}.{key}")
        return value

    def window(self, layer: int) -> int | None:
        size = self.get("attention.sliding_window") or (_LLAMA4_CHUNK if self.family == "llama4" else 0)
        pattern = self.get("attention.sliding_window_pattern", layer)
        if isinstance(self.fields.get(f"{self.family}.attention.sliding_window_pattern"), list):
            return size if pattern and size else None
        period = pattern or _WINDOW_PERIODS.get(self.family)
        return size if size and period and (layer + 1) % period else None


def architecture_of(header: GgufHeader) -> Architecture:
    metadata = _Metadata(header.fields)
    by_layer: dict[int | None, Tensors] = defaultdict(dict)
    for tensor in header.tensors:
        by_layer[tensor.layer][tensor.name] = tensor
    outer = by_layer[None]
    if "token_embd" not in outer or ("output_norm" not in outer and "token_embd_norm" not in outer):
        kind = header.fields.get("general.type", metadata.family or "unnamed")
        raise SteptimeError(
            f"this GGUF file ({kind}) holds no language model; give the model, not a projector or adapter"
        )
    if not metadata.get("attention.causal") and f"{metadata.family}.attention.causal" in header.fields:
        raise SteptimeError(f"{metadata.family} is an encoder, which generates nothing")
    # Layers that draft further tokens are in the file, but llama.cpp does not run them.
    depth = metadata.need("block_count") - metadata.get("nextn_predict_layers")
    if not 0 < depth <= _MOST_LAYERS:
        raise SteptimeError(f"its GGUF header is damaged (it claims {depth:,} layers)")
    embedding = _linear(outer, "token_embd")
    layers, order = tally(_layer(metadata, by_layer[number], number) for number in range(depth))
    return Architecture(
        metadata.family.replace("-", "_"),
        hidden=embedding.inputs,
        vocab=embedding.outputs,
        layers=layers,
        order=order,
        tied="output" not in outer,
        context=metadata.get("context_length") or None,
        other_params=sum(tensor.params for name, tensor in outer.items() if name.startswith("per_layer")),
    )


def _layer(metadata: _Metadata, tensors: Tensors, number: int) -> Layer:
    mixer, feed_forward = _mixer(metadata, tensors, number), _feed_forward(metadata, tensors)
    if not (mixer or feed_forward):
        raise SteptimeError(f"layer {number} of this {metadata.family} model has no tensors of a kind that is modelled")
    blocks = sum(block is not None for block in (mixer, feed_forward))
    return Layer(mixer, feed_forward, norms=max(sum(name in tensors for name in _NORMS), blocks))


def _mixer(metadata: _Metadata, tensors: Tensors, number: int) -> Mixer | None:
    if "ssm_out" in tensors or "shortconv.conv" in tensors:
        return _recurrent(metadata, tensors)
    if "attn_kv_a_mqa" in tensors:
        return _latent_attention(metadata, tensors, number)
    if "attn_output" not in tensors:
        if any(name.startswith("time_mix") for name in tensors):
            raise SteptimeError(f"{metadata.family}'s recurrent layers are not modelled")
        return None
    heads, output = metadata.need("attention.head_count", number), _linear(tensors, "attn_output")
    inputs = _linears(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v") or (_linear(tensors, "attn_q"),)
    kv_heads, v_dim = metadata.get("attention.head_count_kv", number) or heads, output.inputs // heads
    head_dim = _linear(tensors, "attn_k").outputs // kv_heads if "attn_k" in tensors else v_dim
    if not (head_dim and v_dim):
        raise SteptimeError("its GGUF header is damaged (it has more heads than its tensors are wide)")
    return Attention(
        heads,
        kv_heads,
        head_dim,
        (*inputs, output),
        rotary_dim=min(metadata.get("rope.dimension_count") or head_dim, head_dim),
        window=metadata.window(number),
        chunked=metadata.family == "llama4",
        qk_norm="attn_q_norm" in tensors,
        output_gate="attn_q" in tensors and inputs[0].outputs == 2 * heads * head_dim,
        sinks="attn_sinks" in tensors,
        v_dim=None if v_dim == head_dim else v_dim,
        borrows_kv=number >= metadata.need("block_count") - metadata.get("attention.shared_kv_layers"),
    )


def _latent_attention(metadata: _Metadata, tensors: Tensors, number: int) -> LatentAttention:
    heads, rank = metadata.need("attention.head_count", number), metadata.need("attention.kv_lora_rank")
    queries = _linears(tensors, "attn_q_a", "attn_q_b") or (_linear(tensors, "attn_q"),)
    down, output = _linear(tensors, "attn_kv_a_mqa"), _linear(tensors, "attn_output")
    rope_dim, v_dim = down.outputs - rank, output.inputs // heads
    nope_dim = queries[-1].outputs // heads - rope_dim
    if min(rope_dim, v_dim, nope_dim) < 1:
        raise SteptimeError("its GGUF header is damaged (its latent attention does not match its tensors)")
    linears = (*queries, down, Linear("attn_kv_b", rank, heads * (nope_dim + v_dim)), output)
    q_rank = queries[0].outputs if len(queries) > 1 else None
    return LatentAttention(heads, q_rank, rank, nope_dim, rope_dim, v_dim, linears, other_params=0)


def _recurrent(metadata: _Metadata, tensors: Tensors) -> Recurrent:
    """A convolution's shape is its taps by its channels."""
    if "shortconv.conv" in tensors:
        conv = _linear(tensors, "shortconv.conv")
        linears = (_linear(tensors, "shortconv.in_proj"), _linear(tensors, "shortconv.out_proj"))
        return Recurrent("short_conv", conv.outputs, 1, 0, conv.outputs, conv.inputs, _SCAN_CHUNK, linears, conv.params)
    conv, output = _linear(tensors, "ssm_conv1d"), _linear(tensors, "ssm_out")
    inputs = _linears(tensors, "ssm_in", "attn_qkv", "attn_gate", "ssm_ba", "ssm_alpha", "ssm_beta")
    heads = min(metadata.need("ssm.time_step_rank"), output.inputs)
    return Recurrent(
        "mamba2" if "ssm_d" in tensors else "gated_delta",
        heads,
        head_dim=output.inputs // heads,
        state_dim=metadata.need("ssm.state_size"),
        conv_channels=conv.outputs,
        conv_kernel=conv.inputs,
        chunk=_SCAN_CHUNK,
        linears=(*(inputs or [_linear(tensors, "ssm_in")]), output),
        other_params=conv.params,
    )


def _feed_forward(metadata: _Metadata, tensors: Tensors) -> FeedForward | None:
    dense = _mlp(tensors, "") or _mlp(tensors, "_shexp")
    if not (expert := _mlp(tensors, "_exps")):
        return dense
    # The two input projections count as one, as they do in every other model's experts.
    *inputs, down = expert.linears
    joined = Linear("ffn_gate_up_exps", inputs[0].inputs, sum(linear.outputs for linear in inputs))
    router = _linear(tensors, "ffn_gate_inp")
    active = min(metadata.need("expert_used_count"), router.outputs)
    return Experts(router.outputs, active, Mlp(expert.width, expert.gated, "silu", (joined, down)), router, dense)


def _mlp(tensors: Tensors, suffix: str) -> Mlp | None:
    if f"ffn_down{suffix}" not in tensors:
        return None
    down = _linear(tensors, f"ffn_down{suffix}")
    inputs = _linears(tensors, f"ffn_gate{suffix}", f"ffn_gate_up{suffix}", f"ffn_up{suffix}")
    inputs = inputs or (_linear(tensors, f"ffn_up{suffix}"),)
    return Mlp(down.inputs, sum(linear.outputs for linear in inputs) > down.inputs, "silu", (*inputs, down))


def _linears(tensors: Tensors, *names: str) -> tuple[Linear, ...]:
    """Those that the layer has."""
    return tuple(_linear(tensors, name) for name in names if name in tensors)


def _linear(tensors: Tensors, name: str) -> Linear:
    if name not in tensors or len(tensors[name].shape) < 2:
        raise SteptimeError(f"the matrix {name} is missing, so the file is damaged or of a kind that is not modelled")
    inputs, outputs, *_ = tensors[name].shape
    return Linear(name, inputs, outputs, bias=f"{name}.bias" in tensors)
