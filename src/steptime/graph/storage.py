"""How an engine stores a model's weights, and how it multiplies by the quantised ones."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from steptime.ops.stream import Access
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Experts, Linear, Recurrent
from steptime.spec.device import Device
from steptime.spec.dtypes import DTYPE_BYTES, WeightFormat

#: router: a layer of experts' own Linear modules, outside its experts.
Part = Literal["mixer", "mlp", "experts", "router", "head"]
IN_LAYERS: frozenset[Part] = frozenset({"mixer", "mlp", "experts"})
#: The names of a weight format and of an activation format that one kernel multiplies as they are.
Product = tuple[str, str | None]
FP8_PRODUCT: Product = ("fp8", "fp8")

_FP4_FORMATS = ("nvfp4", "mxfp4")
# As in the checkpoints that are published most: NVIDIA's for fp8 and nvfp4, and gpt-oss for mxfp4.
_USUAL_ACTIVATIONS = {"fp8": "fp8", "nvfp4": "fp4", "mxfp4": "fp8"}


class Unpacking(NamedTuple):
    """Weights in `formats` are written out in 16 bits before a matmul of more than `direct_rows` rows."""

    formats: tuple[str, ...] = ()
    direct_rows: int = 0
    access: Access = "strided"
    #: Further kernels that first unpack the scales, where those are quantised too.
    scale_kernels: int = 0
    #: A layer's experts are one tensor, which is unpacked whole.
    whole_stacks: bool = False

    def covers(self, stored: WeightFormat | None) -> bool:
        return stored is not None and stored.name in self.formats


class Storage(NamedTuple):
    #: The format of `parts`. All else is unquantised.
    format: str | None = None
    parts: frozenset[Part] = frozenset()
    #: Bytes for each weight with its scales, where the engine's layout is not the usual one.
    own_bytes: float | None = None
    #: Each linear layer keeps its checkpoint's format, which `format` and `parts` then only summarise.
    from_checkpoint: bool = False
    #: What the device multiplies without widening. Kernels widen all other weights.
    products: tuple[Product, ...] = ()
    #: Further formats whose matmul needs its input quantised first.
    quantized_inputs: tuple[str, ...] = ()
    unpacking: Unpacking = Unpacking()

    def format_of(self, part: Part) -> str | None:
        if part not in self.parts:
            return None
        return "int8" if part == "head" else self.format

    def stored(self, part: Part, linear: Linear) -> WeightFormat | None:
        """The format of one linear layer, which belongs to `part`."""
        if self.from_checkpoint:
            return linear.stored
        if not (name := self.format_of(part)):
            return None
        usual = usual_format(name)
        return usual._replace(bytes=self.own_bytes) if self.own_bytes and name == self.format else usual

    def multiplied_in(self, stored: WeightFormat | None, matmul: str) -> str:
        if stored and stored.activations and (stored.name, stored.activations) in self.products:
            return stored.activations
        return matmul

    def quantizes_input(self, stored: WeightFormat) -> bool:
        return (stored.name, stored.activations) in self.products or stored.name in self.quantized_inputs

    def quantized_weights(self, model: Architecture) -> Iterator[tuple[Part, WeightFormat, int]]:
        """Each quantised matrix, with the number of weights in all its copies."""
        for part, linear, copies in matrices(model) if self.format else ():
            if stored := self.stored(part, linear):
                yield part, stored, copies * linear.inputs * linear.outputs

    def weight_bytes(self, model: Architecture, size: float) -> float:
        """Of the language model. `size` is the bytes in an unquantised weight."""
        total = model.params * size
        for part, stored, weights in self.quantized_weights(model):
            # A quantised LM head can no longer share the embedding's weights, so those stay.
            total += weights * (stored.bytes if part == "head" and model.tied else stored.bytes - size)
        return total


UNQUANTIZED = Storage()


def usual_format(name: str) -> WeightFormat:
    return WeightFormat(name, DTYPE_BYTES[name], _USUAL_ACTIVATIONS.get(name))


def requested_storage(architecture: Architecture, asked: str | None) -> Storage:
    """The checkpoint's own formats, unless another is asked for."""
    if asked == "none" or not (asked or architecture.quantization):
        return UNQUANTIZED
    if asked in (None, architecture.quantization):
        parts = frozenset(part for part, linear, _ in matrices(architecture) if linear.stored and part in IN_LAYERS)
        return Storage(architecture.quantization, parts, from_checkpoint=True)
    if asked in _FP4_FORMATS and architecture.has_experts:
        # Attention is a small share of such a model, and most of its published 4-bit checkpoints leave it alone.
        return Storage(asked, IN_LAYERS - {"mixer"})
    return Storage(asked, IN_LAYERS)


def fp8_products(device: Device) -> tuple[Product, ...]:
    return (FP8_PRODUCT,) if device.supports("fp8") else ()


def server_products(device: Device) -> tuple[Product, ...]:
    """Every Blackwell GPU multiplies nvfp4. Servers have mxfp4 kernels only for the data-centre ones."""
    products = fp8_products(device)
    if device.supports("fp4") and device.generation.startswith("blackwell"):
        products += (("nvfp4", "fp4"),)
    if device.supports("fp4") and device.generation != "blackwell-gddr":
        products += (("mxfp4", "fp4"), ("mxfp4", "fp8"))
    return products


def head_of(model: Architecture) -> Linear:
    return Linear("lm_head", model.hidden, model.vocab, stored=model.head_format)


def matrices(model: Architecture) -> Iterator[tuple[Part, Linear, int]]:
    """Each weight matrix that can be quantised, with its number of copies in the model."""
    for layer, count in model.layers:
        yield from ((part, linear, count * copies) for part, linear, copies in layer_matrices(layer))
    yield "head", head_of(model), 1


def layer_matrices(layer: Layer) -> Iterator[tuple[Part, Linear, int]]:
    mixer, block = layer.mixer, layer.feed_forward
    indexer = mixer.indexer if mixer and not isinstance(mixer, Recurrent) else None
    for holder in (mixer, indexer, layer.extras):
        yield from (("mixer", linear, 1) for linear in (holder.linears if holder else ()))
    if isinstance(block, Experts):
        yield from (("experts", linear, block.count) for linear in block.expert.linears)
        yield from (("router", linear, 1) for linear in block.linears)
        block = block.shared
    yield from (("mlp", linear, 1) for linear in (block.linears if block else ()))


def weights_in(linears: Iterable[Linear]) -> int:
    return sum(linear.inputs * linear.outputs for linear in linears)
