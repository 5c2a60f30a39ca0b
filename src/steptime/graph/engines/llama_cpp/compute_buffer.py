"""The size of llama.cpp's compute buffer: its graph for one full ubatch, replayed through its allocator.

Gaps between tensors are up to a third of the buffer, so the tensors that are alive together do not give its size.
Sizes are in fp32 values for each token. The graph follows src/llama-graph.cpp, and the allocator ggml-alloc.c.
"""

from collections import Counter
from functools import lru_cache
from math import inf
from typing import NamedTuple

from steptime.graph.engines.llama_cpp.mixes import layers_in_order
from steptime.spec.architecture import Architecture, Layer
from steptime.spec.blocks import Attention, Experts, LatentAttention, Mlp, Recurrent

# The gaps settle within a few layers.
_REPLAYED_LAYERS = 6


class CacheCells(NamedTuple):
    """The positions that one sequence's attention spans."""

    full: int
    sliding: int


class _Node(NamedTuple):
    size: float
    sources: tuple[int, ...]
    #: It may overwrite a source of its own size that nothing else needs.
    in_place: bool


@lru_cache(maxsize=4096)
def compute_values(model: Architecture, cells: CacheCells, *, flash: bool, with_head: bool) -> float:
    first = layers_in_order(model)[:_REPLAYED_LAYERS]
    graph = _GgmlGraph(model, cells, flash)
    hidden = graph.add(model.hidden)
    *earlier, last = (*first, *(layer for layer, _ in model.layers if not any(layer is one for one in first)))
    for layer in earlier:
        hidden = graph.layer(layer, hidden)
    hidden = graph.layer(last, hidden, is_last=True)
    if with_head:
        # The final norm's output is kept, in case embeddings are wanted.
        normed = graph.add(model.hidden, hidden, in_place=True)
        graph.add(0, normed, graph.add(model.vocab, normed))
    return _high_water(graph.nodes, graph.inputs)


class _GgmlGraph:
    def __init__(self, model: Architecture, cells: CacheCells, flash: bool) -> None:
        self.hidden, self.cells, self.flash = model.hidden, cells, flash
        self.nodes: list[_Node] = []
        #: Allocated before all else.
        self.inputs: list[int] = []
        #: The inputs of attention, for the layers that slide and for those that do not.
        self._masks: dict[bool, tuple[int, ...]] = {}
        # Room for embeddings that are given in place of tokens.
        self._input(model.hidden)
        # Positions, and the cache's indices.
        self._input(4)

    def add(self, size: float, *sources: int, in_place: bool = False) -> int:
        self.nodes.append(_Node(size, sources, in_place))
        return len(self.nodes) - 1

    def _input(self, size: float) -> int:
        self.inputs.append(self.add(size))
        return self.inputs[-1]

    def layer(self, layer: Layer, residual: int, *, is_last: bool = False) -> int:
        for block in filter(None, (layer.mixer, layer.feed_forward)):
            normed = self.add(self.hidden, residual)
            match block:
                case Attention():
                    output = self._attention(block, normed)
                case LatentAttention():
                    output = self._latent_attention(block, normed)
                case Recurrent():
                    output = self._recurrent(block, normed)
                case Mlp():
                    output = self._mlp(block, normed)
                case Experts():
                    output = self._experts(block, normed)
            if is_last and block is layer.mixer:
                # Only the rows that need logits go on, and the worst case is all of them.
                rows = self._input(1)
                output, residual = self.add(self.hidden, output, rows), self.add(self.hidden, residual, rows)
            residual = self.add(self.hidden, output, residual, in_place=True)
        return residual

    def _attention(self, block: Attention, normed: int) -> int:
        def rotated(width: int) -> int:
            # A reshaped tensor is a view, which cannot be overwritten. With a norm, the rotation overwrites that.
            return self.add(width, self.add(width, normed))

        v_dim = block.v_dim or block.head_dim
        queries = rotated(block.heads * block.head_dim)
        values = self.add(block.kv_heads * v_dim, normed)
        keys = rotated(block.kv_heads * block.head_dim)
        self.add(0, keys, values)
        return self._scores(queries, block.heads, v_dim, block.kv_heads * v_dim, slides=block.window is not None)

    def _latent_attention(self, block: LatentAttention, normed: int) -> int:
        queries = self.add(block.heads * (block.nope_dim + block.rope_dim), normed)
        absorbed = self.add(block.heads * block.kv_rank, queries)
        joined = self.add(block.heads * (block.kv_rank + block.rope_dim), absorbed, queries)
        self.add(0, self.add(block.kv_rank + block.rope_dim, normed))
        return self._scores(joined, block.heads, block.kv_rank, 0, slides=False)

    def _scores(self, queries: int, heads: int, v_dim: int, cached_values: int, *, slides: bool) -> int:
        cells = self.cells.sliding if slides else self.cells.full
        if slides not in self._masks and self.flash:
            self._masks[slides] = (self.add(cells / 2, self._input(cells)),)
        elif slides not in self._masks:
            # Values are cached transposed, so each one has a 64-bit index.
            self._masks[slides] = (self._input(2 * cached_values), self._input(cells))
        if self.flash:
            return self.add(self.hidden, self.add(heads * v_dim, queries, *self._masks[slides]))
        weights = self.add(heads * cells, self.add(heads * cells, queries), *self._masks[slides], in_place=True)
        by_head = self.add(heads * v_dim, weights)
        return self.add(self.hidden, self.add(heads * v_dim, by_head))

    def _recurrent(self, block: Recurrent, normed: int) -> int:
        projected = self.add(sum(linear.outputs for linear in block.linears[:-1]), normed)
        convolved = self.add(block.conv_channels, self.add(block.conv_channels, projected))
        width = block.heads * block.head_dim
        return self.add(self.hidden, self.add(width, self.add(width, convolved), projected))

    def _mlp(self, block: Mlp, normed: int, rows: int = 1) -> int:
        projected = [self.add(rows * block.width, normed) for _ in range(2 if block.gated else 1)]
        activated = self.add(rows * block.width, *projected, in_place=not block.gated)
        return self.add(rows * block.linears[-1].outputs, activated)

    def _experts(self, block: Experts, normed: int) -> int:
        order = self.add(block.count, self.add(block.count, normed))
        rows = self._mlp(block.expert, normed, block.active)
        summed = self.add(self.hidden, rows, order)
        return self.add(self.hidden, summed, self._mlp(block.shared, normed), in_place=True) if block.shared else summed


def _high_water(nodes: list[_Node], inputs: list[int]) -> float:
    arena = _Arena()
    readers = Counter(source for node in nodes for source in node.sources)
    offsets = {number: arena.take(nodes[number].size) for number in inputs}
    for number, node in enumerate(nodes):
        spent = (source for source in node.sources if readers[source] == 1 and nodes[source].size == node.size)
        overwritten = next(spent, None) if node.in_place else None
        if number not in offsets:
            offsets[number] = arena.take(node.size) if overwritten is None else offsets[overwritten]
        for source in node.sources:
            readers[source] -= 1
            if not readers[source] and source != overwritten:
                arena.free(offsets[source], nodes[source].size)
    return arena.high_water


class _Arena:
    """A tensor takes the smallest gap that holds it, or else the end."""

    def __init__(self) -> None:
        #: Offsets and sizes.
        self._gaps: dict[float, float] = {0: inf}
        self.high_water = 0.0

    def take(self, size: float) -> float:
        room, offset = min((room, -offset) for offset, room in self._gaps.items() if room >= size)
        offset = -offset
        del self._gaps[offset]
        if room > size:
            self._gaps[offset + size] = room - size
        self.high_water = max(self.high_water, offset + size)
        return offset

    def free(self, offset: float, size: float) -> None:
        if size:
            size += self._gaps.pop(offset + size, 0)
            start = next((start for start, room in self._gaps.items() if start + room == offset), offset)
            self._gaps[start] = offset - start + size
