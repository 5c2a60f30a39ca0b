"""One request on its way through a server."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class LiveRequest:
    number: int
    prompt: int
    new_tokens: int
    #: Tokens of the prompt that the prefix cache holds.
    cached: int = 0
    #: Names of the prompt's blocks. Two prompts share as long a prefix as their names agree.
    blocks: Sequence[int] = ()
    #: In a closed loop, who sent it; otherwise its number.
    client: int = 0

    arrival_us: float = 0
    #: When it has passed the intake, and a scheduler can see it.
    ready_us: float = 0
    first_token_us: float | None = None
    finish_us: float = 0

    #: Tokens so far; while it decodes, as of when it began to. Speculation makes this an expected value.
    generated: float = 0
    to_prefill: int = 0
    #: The scheduler's count of decode steps when it began to decode, and when it will end.
    first_step: int = 0
    last_step: int = 0
    #: The cache's count of tokens written when it was last preempted.
    preempted_at: float | None = None
