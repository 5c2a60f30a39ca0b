"""Pipeline parallelism: which layers each rank holds, and how many micro-batches it keeps in flight."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from steptime.spec.architecture import Architecture
from steptime.spec.errors import SteptimeError


class PipelineRank(NamedTuple):
    #: Its layers, each as a place in `Architecture.layers` with a count.
    layers: tuple[tuple[int, int], ...]
    has_embedding: bool
    has_head: bool

    @classmethod
    def of(cls, kinds: Iterable[int], has_embedding: bool, has_head: bool) -> "PipelineRank":
        return cls(tuple(sorted(Counter(kinds).items())), has_embedding, has_head)

    def model(self, whole: Architecture) -> Architecture:
        """`whole` with only this rank's layers."""
        return _with_layers(whole, self.layers)

    def weighed(self, model: Architecture) -> Architecture:
        """`model` with only the tables that this rank stores. Tied tables on two ranks are two copies."""
        return model if self.has_embedding and self.has_head else _with_table(model, self.has_embedding, self.has_head)


@lru_cache(maxsize=4096)
def _with_layers(whole: Architecture, layers: tuple[tuple[int, int], ...]) -> Architecture:
    """Architectures are cache keys by identity, so equal ranks must get the same one."""
    return replace(whole, layers=tuple((whole.layers[kind][0], count) for kind, count in layers), order=())


@lru_cache(maxsize=4096)
def _with_table(model: Architecture, embedding: bool, head: bool) -> Architecture:
    return replace(
        model, tied=True, vocab=model.vocab if embedding or head else 0, vision=model.vision if embedding else None
    )


def even_chunks(depth: int, chunks: int) -> list[int]:
    """Layers in each chunk. Where they do not divide, the ends go short first, since they also hold the tables."""
    if chunks > depth + 2:
        raise SteptimeError(
            f"pipeline_parallel x virtual_stages makes {chunks} stages, more than the model's {depth} layers"
            " with its embedding and head"
        )
    sizes = [ceil(depth / chunks)] * chunks
    from_the_ends = [chunks - 1 - turn // 2 if turn % 2 == 0 else turn // 2 for turn in range(chunks)]
    for chunk in from_the_ends[: sum(sizes) - depth]:
        sizes[chunk] -= 1
    return sizes


def deal_chunks(model: Architecture, chunk_sizes: Sequence[int], ranks: int) -> list[PipelineRank]:
    """Consecutive chunks go to the ranks in turn (Narayanan et al. 2021, section 2.2.2)."""
    order = model.order or tuple(kind for kind, (_, count) in enumerate(model.layers) for _ in range(count))
    held: list[list[int]] = [[] for _ in range(ranks)]
    start = 0
    for chunk, size in enumerate(chunk_sizes):
        held[chunk % ranks] += order[start : start + size]
        start += size
    return [PipelineRank.of(kinds, rank == 0, rank == ranks - 1) for rank, kinds in enumerate(held)]


def joined(ranks: Sequence[PipelineRank]) -> PipelineRank:
    kinds = (kind for rank in ranks for kind, count in rank.layers for _ in range(count))
    return PipelineRank.of(kinds, any(rank.has_embedding for rank in ranks), any(rank.has_head for rank in ranks))


def in_flight(rank: int, ranks: int, virtual_stages: int, micro_batches: int) -> float:
    """Micro-batches whose activations a rank holds at its peak: its warm-up passes, and one more.

    The warm-ups are those of Megatron-LM's get_pp_rank_microbatches. Under interleaving each is of one chunk.
    """
    later = ranks - rank - 1
    warm_up = later if virtual_stages == 1 else 2 * later + (virtual_stages - 1) * ranks
    return min((warm_up + 1) / virtual_stages, micro_batches)
