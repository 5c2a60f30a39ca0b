"""The time of any step of a replica, from its parts priced once on grids."""

from itertools import islice
from math import inf

from steptime.graph.engines.server import StepWork
from steptime.graph.graph import Graph, HostWork, Stage
from steptime.graph.launches import Launches
from steptime.graph.workloads.serve_passes import ServerPasses
from steptime.prediction.interpolation import Curve, Surface, doublings, locate
from steptime.prediction.job import Job
from steptime.prediction.timeline import Timeline
from steptime.serving.steps import DecodeLine, StepShape
from steptime.spec.constant import Constants

# Up to this many tokens, matmuls and experts bend from memory-bound to compute-bound, and get a node between doublings.
_CURVED_TOKENS = 700
_NO_LAUNCHES = Launches.of([])


def stage_times_us(job: Job, stages: list[Stage], constants: Constants) -> list[float]:
    graph = Graph(stages, job.graph.memory, 0)
    times: list[float] = Timeline([job._replace(graph=graph)]).stage_times(constants).total.tolist()
    return times


def host_us(work: HostWork, constants: Constants) -> float:
    return sum(units * constants[name] for name, units in work.items())


class PricedSteps:
    """Past the last node of a grid, time grows in a straight line."""

    def __init__(self, job: Job, passes: ServerPasses, constants: Constants, most_context: int) -> None:
        self._passes, self._constants = passes, constants
        self._sharpness = max(constants["queue_sharpness"], 1)
        self._lines: dict[tuple[int, int], tuple[float, float]] = {}
        self._hosts: dict[tuple[int, int], tuple[float, float]] = {}

        chunk, ranks = min(passes.capacity.chunk, 2**15), passes.replica.setup.parallel.dp
        tokens, routed_tokens = _token_nodes(chunk), _token_nodes(chunk * ranks)
        requests, contexts = doublings(1, min(passes.capacity.max_requests, 1024)), [1, *doublings(128, most_context)]
        prompt_tokens, keys = doublings(2, chunk, factor=4), doublings(4, most_context, factor=4)
        parts = [
            *(self._part(passes.tokenwise(count)) for count in tokens),
            *(self._part(passes.routed(count)) for count in routed_tokens),
            *(self._part(passes.head(count)) for count in requests),
            *(self._part(passes.decode_attention(n, context), n * context) for n in requests for context in contexts),
            *(self._part(passes.prompt_attention(count, seen)) for count in prompt_tokens for seen in keys),
        ]
        times = iter(stage_times_us(job, parts, constants))
        self._tokenwise = Curve(tokens, list(islice(times, len(tokens))))
        self._routed = Curve(routed_tokens, list(islice(times, len(routed_tokens))))
        self._head = Curve(requests, list(islice(times, len(requests))))
        self._decode = Surface(requests, contexts, list(islice(times, len(requests) * len(contexts))))
        self._prompt = Surface(prompt_tokens, keys, list(times))

    def _part(self, launches: Launches, held_tokens: int = 0) -> Stage:
        passes = self._passes
        work = passes.engine.kernel_work(launches.calls, held_tokens)
        return Stage("part", launches, blocking=work, ratios=passes.engine.ratios(passes.replica))

    def mixed_us(self, step: StepShape) -> float:
        decoding, tokens, rows, routed_tokens = self._passes.sizes(step)
        kernels_us = self._tokenwise[tokens] + self._routed[routed_tokens] + self._head[rows]
        if decoding:
            kernels_us += self._decode.at(decoding, step.context)
        if step.prompts:
            kernels_us += self._prompt.at(step.busiest_tokens, step.keys)
        queued_us, blocking_us = self._host_us(decoding, step.busiest_tokens)
        sharpness = self._sharpness
        return float((kernels_us**sharpness + queued_us**sharpness) ** (1 / sharpness)) + blocking_us

    def decode(self, requests: int, context: float) -> DecodeLine:
        contexts = self._decode.columns
        at, _ = locate(contexts, context)
        if (line := self._lines.get((requests, at))) is None:
            start_us, end_us = (self.mixed_us(StepShape(requests, node)) for node in contexts[at : at + 2])
            line = self._lines[requests, at] = start_us, max(end_us - start_us, 0) / (contexts[at + 1] - contexts[at])
        start_us, us_per_token = line
        until_context = contexts[at + 1] if at + 2 < len(contexts) else inf
        return DecodeLine(start_us + us_per_token * (context - contexts[at]), us_per_token, until_context)

    def _host_us(self, decoding: int, prompt_tokens: int) -> tuple[float, float]:
        """The host's work depends on a prompt's tokens only by whether a CUDA graph holds them."""
        key = (decoding, (prompt_tokens + decoding - 1).bit_length() if prompt_tokens else -1)
        if (times := self._hosts.get(key)) is None:
            stage = self._passes.with_host(_NO_LAUNCHES, StepWork(decoding, 0, prompt_tokens))
            times = self._hosts[key] = host_us(stage.queued, self._constants), host_us(stage.blocking, self._constants)
        return times


def _token_nodes(most: int) -> list[int]:
    return sorted(doublings(1, most) + doublings(3, min(most, _CURVED_TOKENS)))
