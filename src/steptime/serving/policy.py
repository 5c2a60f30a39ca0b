"""The settings in which engines' schedulers differ."""

from typing import NamedTuple


class Policy(NamedTuple):
    #: Over all lanes.
    max_requests: int = 1
    #: In one step of one lane.
    max_tokens: int = 1
    lanes: int = 1
    #: Prompts share a step with decoding requests. Otherwise they go first, and decoding waits.
    mixes: bool = True
    #: A prompt is cut to fill a step. Otherwise only one that no step could hold is cut.
    cuts_prompts: bool = True
    #: A step is scheduled while the one before runs, so it sees only what arrived before that one began.
    overlaps: bool = True
    #: Of the tokens that a request will generate, the share for which it needs KV room to be admitted.
    reserved_share: float = 0
    #: What a decoding request puts into a step, and expects from it. Both exceed 1 with speculation.
    tokens_fed: int = 1
    tokens_gained: float = 1
