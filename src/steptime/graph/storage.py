"""How an engine stores a model's weights, and how it multiplies by the quantised ones."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from steptime.ops.stream import Access
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Experts, LatentAttention, Linear
from steptime.spec.dtypes import DTYPE_BYTES

#: router: a layer of experts' own Linear modules, outside its experts.
Part = Literal["mixer", "mlp", "experts", "router", "head"]
IN_LAYERS: frozenset[Part] = frozenset({"mixer", "mlp", "experts"})


class Unpacking(NamedTuple):
    """Weights in `formats` are written out in 16 bits before a matmul of more than `direct_rows` rows."""

    formats: tuple[str, ...] = ()
    direct_rows: int = 0
    access: Access = "strided"
    #: Further kernels that first unpack the scales, where those are quantised too.
    scale_kernels: int = 0


class Storage(NamedTuple):
    #: The format of `parts`. All else is unquantised.
    format: str | None = None
    parts: frozenset[Part] = frozenset()
    #: Bytes for each weight with its scales, where the engine's layout is not the usual one.
    own_bytes: float | None = None
    #: The formats that the device multiplies by fp8 activations. Kernels widen all others.
    fp8_formats: tuple[str, ...] = ()
    #: The formats whose matmul needs its input quantised first.
    quantized_inputs: tuple[str, ...] = ()
    unpacking: Unpacking = Unpacking()

    def format_of(self, part: Part) -> str | None:
        if part not in self.parts:
            return None
        return "int8" if part == "head" else self.format

    def multiplied_in(self, stored: str | None, matmul: str) -> str:
        return "fp8" if stored in self.fp8_formats else matmul

    def weight_bytes(self, model: Architecture, size: float) -> float:
        """`size` is the bytes in an unquantised weight."""
        total = model.params * size
        for part, params in matrix_params(model).items():
            if stored := self.format_of(part):
                own = self.own_bytes if stored == self.format else None
                total += params * (own or DTYPE_BYTES[stored])
                # A quantised LM head can no longer share the embedding's weights, so those stay.
                if not (part == "head" and model.tied):
                    total -= params * size
        return total


UNQUANTIZED = Storage()


def requested_storage(architecture: Architecture, asked: str | None) -> Storage:
    """The checkpoint's own format, unless another is asked for."""
    if asked == "none" or not (asked or architecture.quantization):
        return UNQUANTIZED
    if asked in (None, architecture.quantization):
        return Storage(architecture.quantization, IN_LAYERS - architecture.unquantized)
    return Storage(asked, IN_LAYERS)


def matrix_params(model: Architecture) -> dict[Part, int]:
    params: dict[Part, int] = {"mixer": 0, "mlp": 0, "experts": 0, "head": model.vocab * model.hidden}
    for layer, count in model.layers:
        mixer, mlp = layer.mixer, layer.feed_forward
        if mixer:
            indexer = mixer.indexer if isinstance(mixer, LatentAttention) else None
            params["mixer"] += count * weights_in(mixer.linears + (indexer.linears if indexer else ()))
        if isinstance(mlp, Experts):
            params["experts"] += count * mlp.count * weights_in(mlp.expert.linears)
            mlp = mlp.shared
        if mlp:
            params["mlp"] += count * weights_in(mlp.linears)
    return params


def weights_in(linears: Iterable[Linear]) -> int:
    return sum(linear.inputs * linear.outputs for linear in linears)
