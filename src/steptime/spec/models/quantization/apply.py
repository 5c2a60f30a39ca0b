"""Gives each linear layer of an architecture the format that its checkpoint stores it in."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from steptime.spec.architecture import Architecture, Layer, tally
from steptime.spec.blocks import FeedForward, Linear, Mixer, Mlp, Recurrent
from steptime.spec.dtypes import WeightFormat
from steptime.spec.models.quantization.modules import Containers, containers_of
from steptime.spec.models.quantization.scheme import QuantizationScheme

#: Takes a linear layer and the paths, within its layer, of the module that holds it.
Choose = Callable[[Linear, Sequence[str]], WeightFormat | None]

# transformers stacks the experts' weights, which most checkpoints keep apart and under older names.
_EXPERT_NAMES = {"gate_up_proj": ("gate_proj", "w1"), "down_proj": ("w2",)}
_SHARED_EXPERTS = ("shared_experts", "shared_expert", "shared_mlp")


def quantized(architecture: Architecture, scheme: QuantizationScheme) -> Architecture:
    """Routers, norms and embeddings stay in 16 bits."""
    containers = containers_of(architecture.family)
    known: dict[Hashable, Layer] = {}

    def layer_at(index: int, place: int) -> Layer:
        def choose(linear: Linear, paths: Sequence[str]) -> WeightFormat | None:
            names = (linear.name, *_EXPERT_NAMES.get(linear.name, ()))
            spellings = [".".join(filter(None, (f"layers.{index}", path, name))) for path in paths for name in names]
            return scheme.format_of(spellings, scheme.default)

        key = (place, *(rule.modules.signature(index) for rule in scheme.rules))
        if key not in known:
            known[key] = with_formats(architecture.layers[place][0], choose, containers)
        return known[key]

    layers, order = tally(layer_at(index, place) for index, place in enumerate(architecture.order))
    head = scheme.format_of(["lm_head"], None)
    model = replace(architecture, layers=layers, order=order, head_format=head, kv_format=scheme.kv_format)
    weights: Counter[str] = Counter()
    for stored, count in quantized_weights(model):
        weights[stored.name] += count
    main = max(weights, key=weights.__getitem__, default=None)
    return replace(model, quantization=main)


def rescaled(architecture: Architecture, factor: float) -> Architecture:
    """With `factor` times the bytes in every quantised weight."""

    def scale(stored: WeightFormat | None) -> WeightFormat | None:
        return stored and stored._replace(bytes=stored.bytes * factor)

    layers = tuple((with_formats(layer, lambda one, _: scale(one.stored)), n) for layer, n in architecture.layers)
    return replace(architecture, layers=layers, head_format=scale(architecture.head_format))


def quantized_weights(architecture: Architecture) -> Iterator[tuple[WeightFormat, int]]:
    """The format of each quantised matrix, with the number of weights in all its copies."""
    for layer, count in architecture.layers:
        for linear, copies in layer.matrices():
            if linear.stored:
                yield linear.stored, count * copies * linear.inputs * linear.outputs
    if architecture.head_format:
        yield architecture.head_format, architecture.vocab * architecture.hidden


def with_formats(layer: Layer, choose: Choose, containers: Containers = Containers()) -> Layer:  # noqa: B008
    mixer, extras = layer.mixer, layer.extras
    paths = containers.recurrent if isinstance(mixer, Recurrent) else containers.attention
    if extras:
        extras = replace(extras, split=_store(extras.split, choose, paths), whole=_store(extras.whole, choose, paths))
    return replace(
        layer,
        mixer=mixer and _mixer(mixer, choose, paths),
        feed_forward=layer.feed_forward and _feed_forward(layer.feed_forward, choose, containers),
        extras=extras,
    )


def _mixer(block: Mixer, choose: Choose, paths: Sequence[str]) -> Mixer:
    block = replace(block, linears=_store(block.linears, choose, paths))
    if isinstance(block, Recurrent) or not block.indexer:
        return block
    linears = _store(block.indexer.linears, choose, [f"{path}.indexer" for path in paths])
    return replace(block, indexer=replace(block.indexer, linears=linears))


def _feed_forward(block: FeedForward, choose: Choose, containers: Containers) -> FeedForward:
    if isinstance(block, Mlp):
        return _mlp(block, choose, containers.mlp)
    shared = containers.shared or [f"{path}.{name}" for path in containers.moe for name in _SHARED_EXPERTS]
    routed = [f"{path}.{name}".lstrip(".") for path in containers.moe for name in ("experts", "experts.0")]
    return replace(
        block,
        expert=_mlp(block.expert, choose, routed),
        shared=block.shared and _mlp(block.shared, choose, shared),
        linears=_store(block.linears, choose, containers.moe),
    )


def _mlp(block: Mlp, choose: Choose, paths: Sequence[str]) -> Mlp:
    return replace(block, linears=_store(block.linears, choose, paths))


def _store(linears: Sequence[Linear], choose: Choose, paths: Sequence[str]) -> tuple[Linear, ...]:
    """A gate with a single output is too narrow for any quantised kernel."""
    return tuple(one._replace(stored=choose(one, paths)) if one.outputs > 1 else one for one in linears)
