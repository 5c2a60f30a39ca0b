"""A replica's KV cache: how much room is left, and which prefixes it still holds."""

from collections import OrderedDict
from math import inf
from typing import NamedTuple

from steptime.serving.request import LiveRequest

#: The size of a block that a trace names, as in Mooncake's traces.
BLOCK_TOKENS = 512


class KvPool(NamedTuple):
    #: Over all data-parallel ranks.
    size_bytes: float = inf
    #: For each token, in the layers that keep them all.
    token_bytes: float = 1
    #: Sliding layers: each window with its bytes for a token.
    windows: tuple[tuple[int, float], ...] = ()
    #: For each request, whatever its length.
    state_bytes: float = 0
    page_tokens: int = 1
    #: A prefix that every request starts with, and that each rank stores once. It is not part of `size_bytes`.
    shared_tokens: int = 0

    def fixed_bytes(self, final_tokens: float) -> float:
        """What a request holds besides `token_bytes` a token. Its last page is half empty on average."""
        total = self.state_bytes + self.token_bytes * ((self.page_tokens - 1) / 2 - self.shared_tokens)
        for window, size in self.windows:
            total += size * min(final_tokens, window)
        return total

    def requests(self, tokens: float) -> float:
        """How many it holds of that length."""
        return self.size_bytes / max(self.fixed_bytes(tokens) + self.token_bytes * tokens, 1)


class KvCache:
    """`reserved_share` of the tokens that a request has yet to generate are set aside for it."""

    def __init__(self, pool: KvPool, reserved_share: float) -> None:
        self._pool = pool
        self._reserved_bytes = pool.token_bytes * reserved_share
        #: What one more token of a running request takes from the free bytes.
        self.growth_bytes = pool.token_bytes - self._reserved_bytes
        self.free_bytes = pool.size_bytes
        self.tokens_written = 0.0
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._most_blocks = pool.requests(BLOCK_TOKENS + pool.shared_tokens)

    def held_bytes(self, request: LiveRequest, context: float) -> float:
        final = request.prompt + request.new_tokens
        return self._pool.fixed_bytes(final) + self._reserved_bytes * final + self.growth_bytes * context

    def hit_tokens(self, request: LiveRequest, context: int) -> int:
        """Tokens that need no prefill: whole pages, and never the last token, whose logits are wanted."""
        hit = request.cached
        if request.blocks:
            known = next((at for at, name in enumerate(request.blocks) if name not in self._blocks), None)
            hit = request.prompt if known is None else known * BLOCK_TOKENS
        if request.preempted_at is not None:
            # Its freed pages stay valid until they are written over, which starts from its end.
            hit = max(hit, int(context - (self.tokens_written - request.preempted_at)))
        hit = min(hit, context - 1)
        return hit - hit % self._pool.page_tokens

    def remember(self, request: LiveRequest) -> None:
        """The least recently used blocks go first, and a prompt's end before its start."""
        blocks = self._blocks
        for name in reversed(request.blocks):
            blocks[name] = None
            blocks.move_to_end(name)
        while len(blocks) > self._most_blocks:
            blocks.popitem(last=False)
