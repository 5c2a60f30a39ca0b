"""GGUF's names: the types of tensors, and the types of files, each of which is a mix of those."""

from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from steptime.spec.base_case import KvDtype, Quantization
from steptime.spec.errors import either, suggest


class TensorType(NamedTuple):
    """As in ggml-common.h."""

    block_weights: int
    block_bytes: int
    #: How a kernel recovers a weight. scaled: times its block's scale. nested: the scales are quantised too (K-quants).
    #: codebook: groups of weights are looked up in a table (I-quants).
    coding: Literal["plain", "scaled", "nested", "codebook"]

    @property
    def size(self) -> float:
        """Bytes for each weight."""
        return self.block_bytes / self.block_weights


TENSOR_TYPES = {
    "f32": TensorType(1, 4, "plain"),
    "f16": TensorType(1, 2, "plain"),
    "bf16": TensorType(1, 2, "plain"),
    "q8_0": TensorType(32, 34, "scaled"),
    "q5_1": TensorType(32, 24, "scaled"),
    "q5_0": TensorType(32, 22, "scaled"),
    "q4_1": TensorType(32, 20, "scaled"),
    "q4_0": TensorType(32, 18, "scaled"),
    "iq4_nl": TensorType(32, 18, "scaled"),
    "mxfp4": TensorType(32, 17, "scaled"),
    "q6_k": TensorType(256, 210, "nested"),
    "q5_k": TensorType(256, 176, "nested"),
    "q4_k": TensorType(256, 144, "nested"),
    "iq4_xs": TensorType(256, 136, "nested"),
    "q3_k": TensorType(256, 110, "nested"),
    "q2_k": TensorType(256, 84, "nested"),
    "iq3_s": TensorType(256, 110, "codebook"),
    "iq3_xxs": TensorType(256, 98, "codebook"),
    "iq2_s": TensorType(256, 82, "codebook"),
    "iq2_xs": TensorType(256, 74, "codebook"),
    "iq2_xxs": TensorType(256, 66, "codebook"),
    "iq1_m": TensorType(256, 56, "codebook"),
    "iq1_s": TensorType(256, 50, "codebook"),
    "tq2_0": TensorType(256, 66, "nested"),
    "tq1_0": TensorType(256, 54, "nested"),
}

#: llama-quantize's types of file, with the type that each gives to most tensors.
FILE_TYPES = {
    **{name: name for name in TENSOR_TYPES if name not in ("q3_k", "q4_k", "q5_k")},
    **{f"q{bits}_k_{size}": f"q{bits}_k" for bits in (5, 4, 3) for size in "ms"},
    "q3_k_l": "q3_k",
    "q2_k_s": "q2_k",
    "iq3_m": "iq3_s",
    "iq3_xs": "iq3_s",
    "iq2_m": "iq2_s",
    "iq2_s": "iq2_xs",
}
_PLAIN_K = {"q2_k": "q2_k", "q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m", "q6_k": "q6_k", "q8_k": "q8_0"}
#: Publishers' own mixes, with the type of file that each starts from.
PUBLISHERS_MIXES = {
    f"{stem}_{suffix}": base
    for stem, base in (_PLAIN_K | {"iq4_nl": "iq4_nl"}).items()
    for suffix in ("l", "xl", "p")
    if f"{stem}_{suffix}" not in FILE_TYPES
}
_OTHER_NAMES = {"mxfp4_moe": "mxfp4", "q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
CACHE_TYPES = ("f32", "f16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")

if TYPE_CHECKING:
    AnyQuantization = str
    AnyKvDtype = str
else:
    AnyQuantization, AnyKvDtype = Literal[Quantization, *FILE_TYPES, *PUBLISHERS_MIXES], Literal[KvDtype, *CACHE_TYPES]


class GgufTensor(NamedTuple):
    #: Without its layer and ".weight": token_embd, attn_v, ffn_down_exps, attn_q.bias, ...
    name: str
    layer: int | None
    #: Inputs first, then outputs, then experts.
    shape: tuple[int, ...]
    type: str
    params: int
    bytes: float


def usual_spelling(name: object) -> object:
    """A type as files are named, such as UD-Q4_K_XL, in our spelling. Anything else is left for pydantic to judge."""
    if not isinstance(name, str):
        return name
    plain = name.lower().replace("-", "_").removeprefix("ud_")
    return _OTHER_NAMES.get(plain, plain)


def known_quantization(name: object) -> object:
    """There are too many to list in a message."""
    known = get_args(AnyQuantization)
    spelt = usual_spelling(name)
    if isinstance(spelt, str) and spelt not in known:
        usual = either(map(repr, get_args(Quantization)))
        raise ValueError(f"it should be {usual}, or a GGUF type such as 'q4_k_m'.{suggest(spelt, known)}")
    return spelt


def names_gguf_file(model: str) -> bool:
    """Ollama keeps its GGUF files under their digests."""
    return model.lower().endswith(".gguf") or "blobs/sha256-" in model.replace("\\", "/")
