"""The kernels of a stretch of the model, recorded once and then sized for any batch.

Most kernels treat each token alone, so one record scales to any number of tokens, and the timeline sizes thousands of
them at once as arrays. The few whose shape follows the batch in other ways are recorded as functions of it.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from math import ceil
from typing import NamedTuple, overload

from steptime.graph.batch import Batch
from steptime.graph.graph import Launch
from steptime.ops.collective import Collective
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Access, Stream


class TokenStream(NamedTuple):
    """A memory-bound kernel that moves `token_bytes` for each token, and `fixed_bytes` besides."""

    token_bytes: float
    fixed_bytes: float = 0
    access: Access = "contiguous"
    new_share: float = 0.5


class Deferred(NamedTuple):
    """`function(batch, *arguments)` gives the launches, or with `by_tokens`, `function(tokens, *arguments)`."""

    function: Callable[..., Iterable[Launch]]
    arguments: tuple[Hashable, ...]
    by_tokens: bool


#: A matmul has one token here: in m, or for a weight's gradient (layout tn) in k. A collective has one token's bytes.
Work = Gemm | TokenStream | Collective | Deferred


class Recorded(NamedTuple):
    work: Work
    role: str
    calls: float


class Program:
    """Recorded kernels, with equal ones merged. Compared by identity."""

    def __init__(self, records: Iterable[Recorded], sampling: "Program | None" = None) -> None:
        #: It follows the others, and takes only the last token of each sequence.
        self.sampling = sampling
        self._merged: dict[tuple[Work, str], float] = defaultdict(float)
        for work, role, calls in records:
            self._merged[work, role] += calls
        self.gemms: list[tuple[Gemm, str, float]] = []
        self.streams: list[tuple[TokenStream, str, float]] = []
        self.collectives: list[tuple[Collective, str, float]] = []
        self._by_tokens: list[tuple[Deferred, float]] = []
        self._by_batch: list[tuple[Deferred, float]] = []
        for (work, role), calls in self._merged.items():
            if isinstance(work, TokenStream):
                self.streams.append((work, role, calls))
            elif isinstance(work, Gemm):
                self.gemms.append((work, role, calls))
            elif isinstance(work, Collective):
                self.collectives.append((work, role, calls))
            else:
                (self._by_tokens if work.by_tokens else self._by_batch).append((work, calls))
        self._scaled_calls = sum(calls for _, _, calls in (*self.gemms, *self.streams, *self.collectives))

    def split(self, roles: Container[str]) -> tuple["Program", "Program"]:
        """The kernels that have one of `roles`, and the rest. Neither samples."""
        records = [Recorded(work, role, calls) for (work, role), calls in self._merged.items()]
        chosen = Program(record for record in records if record.role in roles)
        return chosen, Program(record for record in records if record.role not in roles)

    def over(self, batch: Batch, chunk_tokens: int | None = None) -> "Launches":
        """One pass, or as many as `chunk_tokens` at a time takes. Chunks see the same query-key pairs as the whole."""
        tokens = batch.tokens
        if chunk_tokens is None or tokens <= chunk_tokens:
            parts = [_tokenwise(self, tokens, 1)]
        else:
            full, rest = divmod(tokens, chunk_tokens)
            parts = [_tokenwise(self, chunk_tokens, full)]
            if rest:
                parts.append(_tokenwise(self, rest, 1))
        if self.sampling:
            parts.append(_tokenwise(self.sampling, batch.sequences, 1))
        whole = self.sequencewise(batch)
        for part in parts:
            whole.scaled += part.scaled
            whole.lists += part.lists
            whole.calls += part.calls
        return whole

    def tokenwise(self, tokens: float, passes: float = 1) -> "Launches":
        """Only the kernels that treat each token alone."""
        return _tokenwise(self, tokens, passes)

    def sequencewise(self, batch: Batch) -> "Launches":
        """Only those that mix the tokens of a sequence: attention and scans."""
        listed: list[Launch] = []
        calls = 0.0
        for (function, arguments, _), layers in self._by_batch:
            calls += _extend(listed, function(batch, *arguments), layers)
        return Launches([], [listed] if listed else [], calls)


@lru_cache(maxsize=4096)
def _tokenwise(program: Program, tokens: float, passes: float) -> "Launches":
    """Decode steps, sampling and whole chunks come in few sizes, however the cases' lengths vary."""
    listed: list[Launch] = []
    calls = passes * program._scaled_calls
    scaled = [Scaled(program, tokens, passes)] if calls else []
    for (function, arguments, _), layers in program._by_tokens:
        calls += _extend(listed, function(tokens, *arguments), layers * passes)
    return Launches(scaled, [listed] if listed else [], calls)


def _extend(listed: list[Launch], launches: Iterable[Launch], times: float) -> float:
    added = 0.0
    for op, role, calls in launches:
        listed.append(Launch(op, role, calls * times))
        added += calls * times
    return added


class Scaled(NamedTuple):
    """A program's matmuls, streams and collectives, run `passes` times over `tokens` tokens."""

    program: Program
    tokens: float
    passes: float

    def launches(self) -> Iterator[Launch]:
        rows = ceil(self.tokens)
        for gemm, role, calls in self.program.gemms:
            sized = gemm._replace(k=rows) if gemm.layout == "tn" else gemm._replace(m=rows)
            yield Launch(sized, role, calls * self.passes)
        for stream, role, calls in self.program.streams:
            moved = stream.token_bytes * self.tokens + stream.fixed_bytes
            yield Launch(Stream(moved, stream.access, new_share=stream.new_share), role, calls * self.passes)
        for collective, role, calls in self.program.collectives:
            yield Launch(collective._replace(bytes=collective.bytes * self.tokens), role, calls * self.passes)


class Launches(Sequence[Launch]):
    """Reads as a plain list of launches, which it spells out only when it is read."""

    __slots__ = ("calls", "lists", "scaled")

    def __init__(self, scaled: list[Scaled], lists: list[Sequence[Launch]], calls: float) -> None:
        self.scaled, self.lists = scaled, lists
        #: Kernels that the host must launch.
        self.calls = calls

    @classmethod
    def of(cls, launches: Sequence[Launch]) -> "Launches":
        return cls([], [launches] if launches else [], sum(launch.calls for launch in launches))

    def __add__(self, other: "Launches") -> "Launches":
        return Launches(self.scaled + other.scaled, self.lists + other.lists, self.calls + other.calls)

    def __iter__(self) -> Iterator[Launch]:
        for scaled in self.scaled:
            yield from scaled.launches()
        for launches in self.lists:
            yield from launches

    def __bool__(self) -> bool:
        return bool(self.scaled or self.lists)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @overload
    def __getitem__(self, index: int) -> Launch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Launch]: ...
    def __getitem__(self, index: int | slice) -> Launch | list[Launch]:
        return list(self)[index]
