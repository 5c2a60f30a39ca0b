"""The passes of one replica of a loaded server, in parts that each depend on one or two sizes.

A simulation prices each part on a grid, and adds them up for every step.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

from steptime.graph.batch import Batch
from steptime.graph.engines.capacity import Capacity, ServerOptions
from steptime.graph.engines.server import ServerEngine, StepWork
from steptime.graph.graph import Launch, Stage
from steptime.graph.launches import Launches, Program
from steptime.graph.replica import Replica
from steptime.serving.steps import StepShape

_ROUTED_ROLES = ("experts", "all_to_all", "all_gather")


class PartSizes(NamedTuple):
    """Of the busiest lane, which the others wait for."""

    decoding: int
    tokens: int
    #: Those whose logits are wanted.
    rows: int
    #: Experts serve all data-parallel ranks, so this counts the tokens of them all.
    routed_tokens: int


@dataclass(frozen=True, eq=False)
class ServerPasses:
    """Compared by identity. A pass crosses every layer, so with a pipeline its time is that of a whole round."""

    engine: ServerEngine
    replica: Replica
    options: ServerOptions
    speculative_tokens: int = 0

    @cached_property
    def capacity(self) -> Capacity:
        return self.engine.capacity(self.replica, self.options)

    @cached_property
    def lanes(self) -> int:
        parallel = self.replica.setup.parallel
        return parallel.dp * parallel.pp

    @cached_property
    def _program(self) -> Program:
        return self.replica.forward.program

    @cached_property
    def _routed_and_rest(self) -> tuple[Program, Program]:
        return self._program.split(_ROUTED_ROLES)

    def sizes(self, step: StepShape) -> PartSizes:
        lanes, fed = self.lanes, 1 + self.speculative_tokens
        decoding = ceil(step.decoding / lanes)
        return PartSizes(
            decoding,
            decoding * fed + step.busiest_tokens,
            decoding * fed + ceil(step.prompts / lanes),
            ceil((step.decoding * fed + step.prompt_tokens) / self.replica.setup.parallel.pp),
        )

    def stage(self, step: StepShape) -> Stage:
        sizes = self.sizes(step)
        launches = self.tokenwise(sizes.tokens) + self.routed(sizes.routed_tokens) + self.head(sizes.rows)
        if step.decoding:
            launches += self.decode_attention(sizes.decoding, max(round(step.context), 1))
        if step.prompts:
            launches += self.prompt_attention(step.busiest_tokens, max(round(step.keys), 1))
        return self.with_host(launches, StepWork(sizes.decoding, sizes.decoding * step.context, step.busiest_tokens))

    def with_host(self, launches: Launches, work: StepWork) -> Stage:
        return self.engine.step(self.replica, self.options, launches, work)

    def tokenwise(self, tokens: int) -> Launches:
        launches, parallel = self._routed_and_rest[1].tokenwise(tokens), self.replica.setup.parallel
        if parallel.pp == 1:
            return launches
        # Each stage hands on the residual stream and the last block's output.
        send = parallel.collective("pp", "send", 2 * tokens * self.replica.model.hidden * self.replica.setup.size)
        return launches + Launches.of([Launch(send, "send", parallel.pp - 1)])

    def routed(self, tokens: int) -> Launches:
        return self._routed_and_rest[0].tokenwise(tokens / self.replica.setup.parallel.dp)

    def head(self, rows: int) -> Launches:
        assert self._program.sampling
        return self._program.sampling.tokenwise(rows)

    def decode_attention(self, requests: int, context: int) -> Launches:
        """Drafted tokens are checked in the same read of the cache. The drafting itself is counted here too."""
        attention = self._program.sequencewise(Batch.of(requests, 1, context))
        if not (drafts := self.speculative_tokens):
            return attention
        # An EAGLE or multi-token-prediction head is one more layer, which runs once for each drafted token.
        layers = (*self._program.tokenwise(requests), *attention)
        drafting = [Launch(op, "draft", calls * drafts / self.replica.model.depth) for op, _, calls in layers]
        drafting += [Launch(op, "draft", calls * drafts) for op, _, calls in self.head(requests)]
        return attention + Launches.of(drafting)

    def prompt_attention(self, tokens: int, keys: int) -> Launches:
        """The simplest batch of `tokens` in which a token sees `keys` keys on average."""
        if 2 * keys < tokens:
            return self._program.sequencewise(Batch.of(round(tokens / (2 * keys)), 2 * keys))
        return self._program.sequencewise(Batch.of(1, tokens, keys - tokens // 2))
