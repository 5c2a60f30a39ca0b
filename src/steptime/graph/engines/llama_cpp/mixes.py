"""The type that llama-quantize gives to each tensor of a model, for each type of file (src/llama-quant.cpp)."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from steptime.graph.setup import attention_blocks
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, Linear, Mlp, Recurrent
from steptime.spec.gguf_types import FILE_TYPES, PUBLISHERS_MIXES, TENSOR_TYPES, GgufTensor

_NAMES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v"} | dict.fromkeys(
    ("qkv_proj", "c_attn", "in_proj_qkv", "in_proj_qkvz"), "attn_qkv"
)
_VALUES = ("attn_v", "attn_qkv")
# For a matrix whose rows do not divide into blocks of 256. The I-quants all become iq4_nl.
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "tq1_0": "q4_0",
    "tq2_0": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}
_TWO_BITS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m")
_EMBEDDINGS = dict.fromkeys(_TWO_BITS, "q2_k") | dict.fromkeys(("iq2_s", "iq2_m", "iq3_xxs"), "iq3_s")
_EMBEDDINGS |= {"tq1_0": "q4_k", "tq2_0": "q4_k"}
_KEYS_AND_QUERIES = {"iq3_xs": "iq3_xxs", "iq3_xxs": "iq2_s"}
_ATTENTION_OUTPUTS = {
    "iq1_s": "iq2_xxs", "iq1_m": "iq2_xxs", "iq2_s": "iq3_s", "iq2_m": "iq3_s", "q2_k": "q3_k", "iq3_xxs": "iq3_s",
    "iq3_m": "q4_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k",
}  # fmt: skip
# With exactly 8 experts attention is a small part of the model, so these types of file give it more bits.
_WIDENED_FOR_8_EXPERTS = (
    *_TWO_BITS, "q2_k", "iq3_xxs", "iq3_xs", "iq3_s", "iq3_m", "q3_k_s", "q3_k_m", "iq4_nl", "iq4_xs", "q4_k_s",
    "q4_k_m",
)  # fmt: skip


class _Place(NamedTuple):
    """A tensor's place among those of its kind."""

    number: int
    total: int

    @property
    def is_early(self) -> bool:
        return self.number < self.total // 8

    @property
    def is_outer(self) -> bool:
        return self.is_early or self.number >= 7 * self.total // 8

    @property
    def gets_more_bits(self) -> bool:
        """The first and last eighths, and every third one between them."""
        return self.is_outer or (self.number - self.total // 8) % 3 == 2


def planned_tensors(model: Architecture, file_type: str) -> list[GgufTensor]:
    """The tensors of the file that quantising `model` would make."""
    mix, layers = _Mix(model, file_type), layers_in_order(model)
    of_layer = {id(layer): list(_matrices(layer)) for layer, _ in model.layers}
    matrices = [(number, *matrix) for number, layer in enumerate(layers) for matrix in of_layer[id(layer)]]
    values = [number for number, name, _ in matrices if name in _VALUES]
    tensors = []
    for number, name, shape in matrices:
        place = _Place(values.index(number), len(values)) if name in _VALUES else _Place(number, len(layers))
        tensors.append(_tensor(name, number, shape, mix.type_of(name, place)))
    # Norms, biases, routers and convolutions stay in 32 bits.
    rest = {
        id(layer): model.layer_params(layer) - sum(prod(shape) for _, shape in of_layer[id(layer)])
        for layer, _ in model.layers
    }
    tensors += (_tensor("unquantized", number, (rest[id(layer)],), "f32") for number, layer in enumerate(layers))
    table = (model.hidden, model.vocab)
    tensors.append(_tensor("token_embd", None, table, mix.head() if model.tied else mix.embedding()))
    if not model.tied:
        tensors.append(_tensor("output", None, table, mix.head()))
    if model.other_params:
        tensors.append(_tensor("per_layer_token_embd", None, (model.other_params,), mix.embedding()))
    tensors.append(_tensor("position_embd", None, (model.learned_positions * model.hidden,), "f32"))
    return [*tensors, _tensor("output_norm", None, (model.norm_params,), "f32")]


def layers_in_order(model: Architecture) -> list[Layer]:
    if model.order:
        return [model.layers[place][0] for place in model.order]
    return [layer for layer, count in model.layers for _ in range(count)]


def _matrices(layer: Layer) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Those that are quantised, under the names that the rules go by."""

    def of_mlp(mlp: Mlp, suffix: str, *experts: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        *inputs, down = mlp.linears
        yield from ((f"ffn_up{suffix}", (linear.inputs, linear.outputs, *experts)) for linear in inputs)
        yield f"ffn_down{suffix}", (down.inputs, down.outputs, *experts)

    mixer, block = layer.mixer, layer.feed_forward
    others: list[Linear] = list(layer.extras.linears if layer.extras else ())
    if mixer:
        *inputs, output = mixer.linears
        yield from ((_NAMES.get(linear.name, linear.name), (linear.inputs, linear.outputs)) for linear in inputs)
        yield "ssm_out" if isinstance(mixer, Recurrent) else "attn_output", (output.inputs, output.outputs)
        if not isinstance(mixer, Recurrent) and mixer.indexer:
            others += mixer.indexer.linears
    if isinstance(block, Experts):
        yield from of_mlp(block.expert, "_exps", block.count)
        others += (linear for linear in block.linears if linear.outputs > 1)
        block = block.shared
    if block:
        yield from of_mlp(block, "")
    yield from (("other", (linear.inputs, linear.outputs)) for linear in others)


def _tensor(name: str, layer: int | None, shape: tuple[int, ...], kind: str) -> GgufTensor:
    if shape[0] % TENSOR_TYPES[kind].block_weights:
        kind = "f16" if shape[0] % 32 else _FALLBACKS.get(kind, "iq4_nl")
    return GgufTensor(name, layer, shape, kind, prod(shape), prod(shape) * TENSOR_TYPES[kind].size)


class _Mix:
    """With an importance matrix only for the types that cannot be made without one."""

    def __init__(self, model: Architecture, file_type: str) -> None:
        self.model, self.name = model, PUBLISHERS_MIXES.get(file_type, file_type)
        self.usual = FILE_TYPES[self.name]
        self.suffix = file_type.rpartition("_")[2] if file_type in PUBLISHERS_MIXES else None
        blocks = [layer.feed_forward for layer, _ in model.layers]
        self.experts = max((block.count for block in blocks if isinstance(block, Experts)), default=0)
        first: Attention | None = next(iter(attention_blocks(model)), None)
        self.group = first.heads // first.kv_heads if first else 1

    def embedding(self) -> str:
        if self.suffix == "l" or self.name == "mxfp4":
            return "q8_0"
        return _EMBEDDINGS.get(self.name, self.usual)

    def head(self) -> str:
        if TENSOR_TYPES[self.usual].coding == "plain":
            return self.usual
        if self.suffix == "l" or self.name in ("mxfp4", "q8_0") or self.model.hidden % 256:
            return "q8_0"
        return "q5_k" if self.name in (*_TWO_BITS, "iq3_xxs") else "q6_k"

    def type_of(self, name: str, place: _Place) -> str:
        if name.endswith("_exps") and "mxfp4" in (self.name, self.model.quantization):
            return "mxfp4"
        if self.name == "mxfp4":
            return "q8_0"
        if TENSOR_TYPES[self.usual].coding == "plain":
            return self.usual
        chosen = self._wider(name, place) or self.usual
        # The "dynamic" mixes spend bits outside the experts, where they cost little. Each file's choice differs.
        if self.suffix == "xl" and self.experts and not name.endswith("_exps"):
            return max(chosen, "q6_k", key=lambda kind: TENSOR_TYPES[kind].size)
        return chosen

    def _wider(self, name: str, place: _Place) -> str | None:
        """The tensor's type, where it is not the file's usual one."""
        if name in _VALUES:
            return self._values(place)
        if name.startswith("ffn_down"):
            return self._down(place)
        if name.startswith("ffn_up"):
            return "iq3_xxs" if self.name == "iq3_xs" and not place.is_outer else None
        if name == "attn_k" and self.experts == 8:
            return "q4_k" if self.name in _TWO_BITS else "q8_0"
        if name in ("attn_q", "attn_k"):
            return _KEYS_AND_QUERIES.get(self.name)
        if name == "attn_output" and self.experts == 8:
            return "q5_k" if self.name in _WIDENED_FOR_8_EXPERTS else None
        return _ATTENTION_OUTPUTS.get(self.name) if name == "attn_output" else None

    def _values(self, place: _Place) -> str:
        grouped = self.group >= 4
        if self.name in _TWO_BITS:
            return "q4_k" if grouped or self.experts >= 4 else self._two_bits_wider()
        if self.experts == 8:
            return "q8_0"
        chosen = self.usual
        match self.name:
            case "q2_k" | "q2_k_s" | "iq3_xxs" | "iq3_xs" | "iq3_s" if grouped:
                chosen = "q4_k"
            case "q2_k":
                chosen = "q3_k"
            case "iq3_m" | "q3_k_m":
                chosen = "q5_k" if self.name == "q3_k_m" and place.number < 2 else "q4_k"
            case "q3_k_l":
                chosen = "q5_k"
            case "iq4_nl" | "iq4_xs" if grouped:
                chosen = "q5_k"
            case "q4_k_s" if place.number < 4:
                chosen = "q5_k"
            case "q4_k_m" | "q5_k_m" if place.gets_more_bits:
                chosen = "q6_k"
        # llama.cpp knows a 70B model by its 80 layers of grouped attention.
        return "q5_k" if chosen in ("q3_k", "q4_k") and self.model.depth == 80 and self.group > 1 else chosen

    def _down(self, place: _Place) -> str | None:
        if self.name in _TWO_BITS:
            return self._two_bits_wider() if place.is_early else None
        match self.name:
            case "q2_k":
                return "q3_k"
            case "q2_k_s" | "iq3_m" if place.is_early:
                return "q4_k"
            case "iq3_m" if self.experts == 8 and place.gets_more_bits:
                return "q4_k"
            case "q3_k_m":
                return "q5_k" if place.number < place.total // 16 else "q4_k"
            case "q3_k_l":
                return "q5_k"
            case "iq4_nl" | "iq4_xs" | "q4_k_s" if place.is_early:
                return "q5_k"
            case "q4_k_m" | "q5_k_m" if place.gets_more_bits:
                return "q6_k"
        return None

    def _two_bits_wider(self) -> str:
        return "iq3_s" if self.name in ("iq2_s", "iq2_m") else "q2_k"
