"""The tokens of one pass through the model. Training, prefill, decode and their mixes are all batches."""

from math import ceil
from typing import NamedTuple, Self

from steptime.ops.attention import visible_pairs


class Sequences(NamedTuple):
    """`size` equal sequences, each of which feeds `new_tokens` that follow its `cached_tokens`."""

    size: int
    new_tokens: int
    cached_tokens: int = 0
    #: Above 1, the group stands for the average of this many consecutive decode steps.
    steps: int = 1
    #: Keys that a query reaches when several samples are packed into each sequence.
    packed_reach: int | None = None

    @property
    def tokens(self) -> int:
        return self.size * self.new_tokens

    @property
    def decodes(self) -> bool:
        return self.new_tokens == 1 and self.cached_tokens > 0

    def kv_len(self, window: int | None = None) -> int:
        """Keys in each sequence. A decode step reads only those in `window`.

        A decode step's cost is linear in the keys that it reads, so their mean number stands for several steps.
        """
        if not self.decodes:
            return self.cached_tokens + self.new_tokens
        if window is None:
            return self.cached_tokens + 1 + self.steps // 2
        read = visible_pairs(self.steps, self.cached_tokens + self.steps, True, window)
        return ceil(read / self.steps - 1e-6)


class Batch:
    __slots__ = ("groups", "pairs", "sequences", "tokens")

    def __init__(self, *groups: Sequences) -> None:
        self.groups = groups
        self.sequences = self.tokens = 0
        #: Query-key pairs before any mask: the size of one head's score matrix.
        self.pairs = 0
        for group in groups:
            tokens = group.size * group.new_tokens
            self.sequences += group.size
            self.tokens += tokens
            self.pairs += tokens * (group.cached_tokens + group.new_tokens)

    @classmethod
    def of(cls, sequences: int, new_tokens: int, cached_tokens: int = 0) -> Self:
        return cls(Sequences(sequences, new_tokens, cached_tokens))

    def __repr__(self) -> str:
        return f"Batch({', '.join(map(repr, self.groups))})"
