"""A decoder-only language model, as far as time and memory depend on it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from steptime.spec.blocks import Experts, Extras, FeedForward, Linear, Mixer, Recurrent, block_params
from steptime.spec.dtypes import WeightFormat


@dataclass(frozen=True)
class Layer:
    """A mixer and a feed-forward block, each on a residual branch. Hybrid models have layers with only one."""

    mixer: Mixer | None
    feed_forward: FeedForward | None
    #: Norms of the model's width: one before each block, and in Gemma more after them.
    norms: int = 2
    extras: Extras | None = None

    def params(self, norm_params: int, *, active: bool = False) -> int:
        blocks = (block for block in (self.mixer, self.feed_forward, self.extras) if block)
        return sum(block_params(block, active=active) for block in blocks) + self.norms * norm_params

    def matrices(self) -> Iterator[tuple[Linear, int]]:
        """Each weight matrix but the router's, with its number of copies: one for each routed expert."""
        mixer, block = self.mixer, self.feed_forward
        indexer = mixer.indexer if mixer and not isinstance(mixer, Recurrent) else None
        shared = block.shared if isinstance(block, Experts) else None
        for holder in (mixer, indexer, block, shared, self.extras):
            yield from ((linear, 1) for linear in (holder.linears if holder else ()))
        if isinstance(block, Experts):
            yield from ((linear, block.count) for linear in block.expert.linears)


@dataclass(frozen=True)
class VisionTower:
    """The encoder of a multimodal model, with the projector that turns its patches into the language model's tokens."""

    hidden: int
    #: As in `Architecture`. Attention sees both ways, and its `window` counts patches.
    layers: tuple[tuple[Layer, int], ...]
    norm: Literal["rms", "layer"]
    #: From a patch's pixels.
    embedding: Linear
    #: Patches that are merged or pooled into one token.
    patches_per_token: int
    #: Runs once for each token.
    projector: tuple[Linear, ...]
    #: Position tables, and norms outside the layers.
    other_params: int = 0
    #: The tokens of an image, where the model has a number of its own. Otherwise they follow the image's size.
    image_tokens: int | None = None
    #: A larger image is cut into tiles of `image_tokens`, which pass through the tower apart.
    tiled: bool = False
    #: An audio encoder that is loaded with the tower. Its work is not modelled.
    audio_params: int = 0

    @cached_property
    def params(self) -> int:
        norm_params = self.hidden * (2 if self.norm == "layer" else 1)
        layers = sum(count * layer.params(norm_params) for layer, count in self.layers)
        outer = sum(linear.params for linear in (self.embedding, *self.projector))
        return layers + outer + self.other_params + self.audio_params


@dataclass(frozen=True, eq=False)
class Architecture:
    """Compared by identity, which makes it a cheap cache key; loading a model twice gives the same object."""

    #: transformers' model_type of the text model.
    family: str
    hidden: int
    vocab: int
    #: Each distinct layer with its count, in order of first appearance.
    layers: tuple[tuple[Layer, int], ...]
    tied: bool
    context: int | None
    #: rms applies its weight after casting back (Llama), rms_fp32 before (Gemma).
    norm: Literal["rms", "rms_fp32", "layer"] = "rms"
    learned_positions: int = 0
    residual_dropout: float = 0.0
    embedding_dropout: float = 0.0
    #: What the logits pass through before the loss.
    logits: Literal["plain", "scaled", "softcap"] = "plain"
    #: The format that holds most of a quantised checkpoint's weights. Each `Linear` has its own.
    quantization: str | None = None
    #: The LM head's format, if the checkpoint quantises it.
    head_format: WeightFormat | None = None
    #: The KV cache's format, if the checkpoint asks for one.
    kv_format: str | None = None
    #: For each layer from first to last, its place in `layers`.
    order: tuple[int, ...] = ()
    #: Outside the layers, beyond embeddings, the final norm and the LM head: Gemma 4 E2B's embedding for each layer.
    other_params: int = 0
    #: Copies of the model's width that pass from layer to layer, and that each block mixes (DeepSeek-V4).
    residual_streams: int = 1
    #: Not counted in `params`.
    vision: VisionTower | None = None
    #: Sentences that every prediction repeats as warnings.
    approximations: tuple[str, ...] = ()

    @cached_property
    def depth(self) -> int:
        return sum(count for _, count in self.layers)

    @cached_property
    def expert_layers(self) -> int:
        return sum(count for layer, count in self.layers if isinstance(layer.feed_forward, Experts))

    @property
    def has_experts(self) -> bool:
        return self.expert_layers > 0

    @property
    def norm_params(self) -> int:
        return self.hidden * (2 if self.norm == "layer" else 1)

    def layer_params(self, layer: Layer, *, active: bool = False) -> int:
        return layer.params(self.norm_params, active=active)

    @cached_property
    def outer_params(self) -> int:
        """Embeddings, the final norm and the LM head, with tied weights once."""
        rows = self.vocab * (1 if self.tied else 2) + self.learned_positions
        return rows * self.hidden + self.norm_params + self.other_params

    @cached_property
    def params(self) -> int:
        return self.outer_params + sum(count * self.layer_params(layer) for layer, count in self.layers)

    @cached_property
    def active_params(self) -> int:
        return self.outer_params + sum(count * self.layer_params(layer, active=True) for layer, count in self.layers)


def tally(layers: Iterable[Layer]) -> tuple[tuple[tuple[Layer, int], ...], tuple[int, ...]]:
    """An architecture's `layers` and `order`, from its layers listed one by one."""
    places: dict[Layer, int] = {}
    order = tuple(places.setdefault(layer, len(places)) for layer in layers)
    counts = Counter(order)
    return tuple((layer, counts[place]) for layer, place in places.items()), order
