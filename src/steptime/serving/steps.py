"""The interface through which the simulator gets the time of a step."""

from typing import NamedTuple, Protocol


class StepShape(NamedTuple):
    """One pass of a replica. A lane is a data-parallel rank or a pipeline's micro-batch; lanes step together."""

    #: Requests that decode, over all lanes, and the mean tokens that they hold.
    decoding: int
    context: float
    #: Prompts, or chunks of them, over all lanes, and their tokens.
    prompts: int = 0
    prompt_tokens: int = 0
    #: The prompt tokens of the lane that has the most.
    busiest_tokens: int = 0
    #: The keys that a prompt token attends to, on average.
    keys: float = 0


class DecodeLine(NamedTuple):
    """The time of a step that only decodes, as a straight line in the mean context."""

    time_us: float
    us_per_token: float
    #: The line holds for contexts below this.
    until_context: float


class StepTimes(Protocol):
    def decode(self, requests: int, context: float) -> DecodeLine: ...

    def mixed_us(self, step: StepShape) -> float:
        """A step that holds at least one prompt token."""


class Intake(NamedTuple):
    """The way from a client to a scheduler: HTTP and tokenising, or the transfer of a prefilled KV cache."""

    #: Requests spend this side by side.
    latency_us: float = 0
    #: They queue for these, which each of the workers does for one request at a time.
    request_us: float = 0
    token_us: float = 0
    workers: int = 1
