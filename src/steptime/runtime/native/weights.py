"""A model's weights as the decoder wants them: fused, on their device, and quantised if asked."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from steptime.ops.rowwise import DEQUANT_GROUP as GROUP
from steptime.runtime.native.checkpoint import Checkpoint
from steptime.runtime.native.config import DecoderConfig
from steptime.runtime.native.huge_pages import HugePages
from steptime.runtime.native.quantized import quantize_int8
from steptime.runtime.operators.dequant import pack_int4
from steptime.spec.errors import SteptimeError

Quantization = Literal["none", "int8", "int4"]


class LinearWeights(NamedTuple):
    #: [outputs, inputs] as floats or int8, or [outputs, inputs / 2] as uint8 that hold two 4-bit values.
    weight: Tensor
    #: int8: one for each output. int4: one for each 32 weights.
    scales: Tensor | None = None
    bias: Tensor | None = None

    @property
    def is_int4(self) -> bool:
        return self.weight.dtype == torch.uint8


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    qkv: LinearWeights
    q_norm: Tensor | None
    k_norm: Tensor | None
    window: int | None
    output: LinearWeights
    mlp_norm: Tensor
    gate_up: LinearWeights
    down: LinearWeights


@dataclass(frozen=True)
class Model:
    config: DecoderConfig
    embedding: Tensor
    layers: tuple[LayerWeights, ...]
    norm: Tensor
    head: LinearWeights

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def linears(self) -> Iterator[LinearWeights]:
        for layer in self.layers:
            yield from (layer.qkv, layer.output, layer.gate_up, layer.down)
        yield self.head

    @property
    def tensors(self) -> list[Tensor]:
        parts = chain((self.embedding, self.norm), *self.layers, *self.linears)
        return [part for part in parts if isinstance(part, Tensor)]

    @property
    def bytes_per_step(self) -> int:
        """Of the projections' weights, which each decode step reads once."""
        return sum(tensor.nbytes for linear in self.linears for tensor in linear if tensor is not None)


def load_model(
    config: DecoderConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    quantization: Quantization = "none",
) -> Model:
    """Converts one projection at a time, so a quantised model never needs room for its unquantised self."""
    widths = (config.hidden, config.mlp_width, config.heads * config.head_dim)
    if quantization == "int4" and (odd := [width for width in widths if width % GROUP]):
        raise SteptimeError(f"int4 needs widths that are multiples of {GROUP}, and this model has {odd[0]}; use int8")
    loader = _Loader(config, checkpoint, device, dtype, quantization, HugePages())
    embedding = head = loader.tensor("model.embed_tokens.weight", config.vocab, config.hidden)
    if not config.tied or "lm_head.weight" in checkpoint:
        head = loader.tensor("lm_head.weight", config.vocab, config.hidden)
        if config.tied and torch.equal(head, embedding):
            head = embedding
    # The logits suffer most from rounding, so the head keeps 8 bits.
    stored_head = loader.stored(head, "int8" if quantization == "int4" else quantization)
    return Model(
        config,
        stored_head.weight if head is embedding and quantization == "none" else embedding,
        tuple(map(loader.layer, range(len(config.windows)))),
        loader.tensor("model.norm.weight", config.hidden),
        stored_head,
    )


@dataclass(frozen=True)
class _Loader:
    config: DecoderConfig
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    quantization: Quantization
    pages: HugePages

    def stored(self, weight: Tensor, quantization: Quantization) -> LinearWeights:
        if quantization == "none":
            return LinearWeights(self.pages.place(weight))
        return LinearWeights(*map(self.pages.place, (pack_int4 if quantization == "int4" else quantize_int8)(weight)))

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(name, *shape).to(self.device, self.dtype, copy=True)

    def linear(self, block: str, outputs: dict[str, int], inputs: int, bias: bool) -> LinearWeights:
        """The projections named in `outputs`, stacked into one."""
        weight = torch.cat([self.tensor(f"{block}.{name}_proj.weight", rows, inputs) for name, rows in outputs.items()])
        biases = [self.tensor(f"{block}.{name}_proj.bias", rows) for name, rows in outputs.items() if bias]
        return self.stored(weight, self.quantization)._replace(bias=torch.cat(biases) if bias else None)

    def layer(self, index: int) -> LayerWeights:
        config, prefix = self.config, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        return LayerWeights(
            attention_norm=self.tensor(f"{prefix}.input_layernorm.weight", config.hidden),
            qkv=self.linear(attention, {"q": queries, "k": keys, "v": keys}, config.hidden, config.qkv_bias),
            q_norm=self.tensor(f"{attention}.q_norm.weight", config.head_dim) if config.qk_norm else None,
            k_norm=self.tensor(f"{attention}.k_norm.weight", config.head_dim) if config.qk_norm else None,
            window=config.windows[index],
            output=self.linear(attention, {"o": config.hidden}, queries, config.output_bias),
            mlp_norm=self.tensor(f"{prefix}.post_attention_layernorm.weight", config.hidden),
            gate_up=self.linear(mlp, dict.fromkeys(("gate", "up"), config.mlp_width), config.hidden, config.mlp_bias),
            down=self.linear(mlp, {"down": config.hidden}, config.mlp_width, config.mlp_bias),
        )
