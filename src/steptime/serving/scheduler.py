"""One replica's scheduler: continuous batching, chunked prefill, admission by KV room, and preemption.

Decoding requests are kept as sums and a heap of finishing steps, so a step costs the same whatever the batch. A run
of steps that only decode is taken as one piece of work, which an arrival cuts short.
"""

from collections import deque
from heapq import heapify, heappop, heappush, heapreplace
from math import ceil, inf, sqrt
from typing import Literal, NamedTuple

from steptime.serving.kv_cache import KvCache, KvPool
from steptime.serving.policy import Policy
from steptime.serving.request import LiveRequest
from steptime.serving.steps import Intake, StepShape, StepTimes

#: With disaggregation, a replica only prefills or only decodes.
Role = Literal["both", "prefill", "decode"]


class Pool(NamedTuple):
    """Equal replicas."""

    policy: Policy
    kv: KvPool
    times: StepTimes
    intake: Intake = Intake()
    replicas: int = 1


class Work(NamedTuple):
    """Steps of one shape that a scheduler ran."""

    steps: int
    time_us: float
    #: The time that requests spent waiting for their first token meanwhile, summed over them.
    awaited_us: float
    step: StepShape


class Scheduler:
    """Call `advance` at `until_us`, which `submit` may bring forward."""

    def __init__(self, pool: Pool, role: Role = "both") -> None:
        self.policy, self._times, self._intake, self._role = pool.policy, pool.times, pool.intake, role
        self._kv = KvCache(pool.kv, pool.policy.reserved_share)
        self.until_us = inf
        self.log: list[Work] = []
        self.preemptions = 0
        #: Time in steps that left a request waiting, or a prompt unfinished.
        self.backlog_us = 0.0

        self._waiting: deque[LiveRequest] = deque()
        self._prefilling: list[LiveRequest] = []
        #: In order of admission.
        self._decoding: dict[LiveRequest, None] = {}
        self._endings: list[tuple[int, int, LiveRequest]] = []
        self._context_tokens = 0.0
        self._decode_steps = 0
        self._intake_free_us = 0.0
        #: Requests with no token yet. Their summed wait at time t, less what is logged, is count x t + offset.
        self._awaiting, self._awaited_offset_us = 0, 0.0

        # The work in progress. Its first step takes `_first_us`, and each later one `_growth_us` more.
        self._step: StepShape | None = None
        self._steps = 0
        self._start_us = self._first_us = self._growth_us = 0.0
        self._chunks: list[tuple[LiveRequest, int]] = []
        self._is_blocked = False

    def submit(self, request: LiveRequest, now_us: float) -> None:
        intake = self._intake
        start_us, own_us = max(self._intake_free_us, now_us), intake.request_us + intake.token_us * request.prompt
        self._intake_free_us = start_us + own_us / intake.workers
        request.ready_us = start_us + own_us + intake.latency_us
        self._waiting.append(request)
        self._awaiting += 1
        self._awaited_offset_us -= now_us
        if len(self._waiting) > 1:
            return
        if self._step is None:
            self.until_us = request.ready_us
        elif self._steps > 1:
            self._stop_for(request)

    def advance(self) -> list[LiveRequest]:
        """Ends the work in progress and starts the next. Returns the requests that this replica is done with."""
        now_us = seen_us = self.until_us
        done: list[LiveRequest] = []
        if self._step is not None:
            self._end_work(self._step, now_us, done)
            if self.policy.overlaps and (self._decoding or self._prefilling):
                seen_us = self._start_us + self._run_us(self._steps - 1)
        self._preempt()
        self._start_work(now_us, seen_us, done)
        return done

    def _start_work(self, now_us: float, seen_us: float, done: list[LiveRequest]) -> None:
        waiting = self._waiting
        step = None
        if self._prefilling or (waiting and waiting[0].ready_us <= seen_us):
            step = self._schedule_prompts(now_us, seen_us, done)
        self._start_us = now_us
        self._is_blocked = bool(waiting) and waiting[0].ready_us <= seen_us
        if step:
            self._step, self._steps, self._first_us, self._growth_us = step, 1, self._times.mixed_us(step), 0
            self.until_us = now_us + self._first_us
        elif self._decoding:
            self._start_decoding()
            if waiting and not self._is_blocked and self._steps > 1:
                self._stop_for(waiting[0])
        else:
            self._step = None
            self.until_us = waiting[0].ready_us if waiting else inf

    def _schedule_prompts(self, now_us: float, seen_us: float, done: list[LiveRequest]) -> StepShape | None:
        """Fills the lanes with prompt tokens, each chunk going to the lane with the fewest."""
        policy, chunks = self.policy, self._chunks
        decoding = len(self._decoding) if policy.mixes else 0
        budget = policy.max_tokens - ceil(decoding / policy.lanes) * policy.tokens_fed
        lanes, unfinished = [0] * policy.lanes, iter(self._prefilling.copy())
        tokens = pairs = 0.0
        while (room := budget - lanes[0]) > 0:
            request = next(unfinished, None) or self._admit(seen_us, room, budget)
            if request is None:
                break
            if not request.to_prefill:
                self._prefilled(request, now_us, done)
                continue
            chunk = min(request.to_prefill, room)
            chunks.append((request, chunk))
            heapreplace(lanes, lanes[0] + chunk)
            tokens += chunk
            pairs += chunk * (request.prompt + int(request.generated) - request.to_prefill + chunk / 2)
        if not chunks:
            return None
        decoding = len(self._decoding) if policy.mixes else 0
        context = self._context_tokens / decoding if decoding else 0
        return StepShape(decoding, context, len(chunks), int(tokens), max(lanes), pairs / tokens)

    def _admit(self, seen_us: float, room: int, budget: int) -> LiveRequest | None:
        """The first waiting request, if the step can see it and the replica has room for it."""
        running = len(self._decoding) + len(self._prefilling)
        if not self._waiting or self._waiting[0].ready_us > seen_us or running >= self.policy.max_requests:
            return None
        request, kv = self._waiting[0], self._kv
        needed = kv.held_bytes(request, request.prompt + request.generated + 1)
        if running and needed + kv.growth_bytes * self.policy.tokens_gained * (running + 1) > kv.free_bytes:
            return None
        if self._role == "decode" and request.preempted_at is None:
            to_prefill = 0
        else:
            context = request.prompt + int(request.generated)
            to_prefill = context - kv.hit_tokens(request, context)
            if not self.policy.cuts_prompts and room < to_prefill <= budget:
                return None
            if request.blocks and not request.generated:
                request.cached = context - to_prefill
                kv.remember(request)
        kv.free_bytes -= needed
        kv.tokens_written += to_prefill
        request.to_prefill = to_prefill
        self._prefilling.append(self._waiting.popleft())
        return request

    def _start_decoding(self) -> None:
        """As many steps as pass before a request ends, the cache fills, or the line that gives their time ends."""
        requests, gained = len(self._decoding), self.policy.tokens_gained
        context = self._context_tokens / requests
        self._first_us, us_per_token, until_context = self._times.decode(requests, context)
        self._growth_us = us_per_token * gained
        steps = min(self._endings[0][0] - self._decode_steps, (until_context - context) / gained)
        if requests > 1 and self._kv.growth_bytes:
            steps = min(steps, self._kv.free_bytes / (self._kv.growth_bytes * gained * requests))
        self._step, self._steps = StepShape(requests, context), max(int(steps), 1)
        self.until_us = self._start_us + self._run_us(self._steps)

    def _run_us(self, steps: int) -> float:
        return steps * (self._first_us + self._growth_us * (steps - 1) / 2)

    def _stop_for(self, request: LiveRequest) -> None:
        """Ends a run of decode steps before the first step that sees `request`."""
        if request.ready_us >= self.until_us:
            return
        # The root of _run_us(steps) = wait, in the form that stays exact as the growth goes to zero.
        wait_us, linear_us = max(request.ready_us - self._start_us, 0), self._first_us - self._growth_us / 2
        steps = ceil(2 * wait_us / (linear_us + sqrt(linear_us**2 + 2 * self._growth_us * wait_us)))
        if self.policy.overlaps:
            steps += 1
        self._steps = min(self._steps, max(steps, 1))
        self.until_us = self._start_us + self._run_us(self._steps)

    def _end_work(self, step: StepShape, now_us: float, done: list[LiveRequest]) -> None:
        time_us, awaited_us = now_us - self._start_us, self._awaiting * now_us + self._awaited_offset_us
        self._awaited_offset_us -= awaited_us
        self.log.append(Work(self._steps, time_us, awaited_us, step))
        if step.decoding:
            self._decoded(step.decoding, now_us, done)
        for request, chunk in self._chunks:
            request.to_prefill -= chunk
            if not request.to_prefill:
                self._prefilled(request, now_us, done)
        self._chunks.clear()
        if self._is_blocked or self._prefilling:
            self.backlog_us += time_us

    def _decoded(self, requests: int, now_us: float, done: list[LiveRequest]) -> None:
        kv, endings = self._kv, self._endings
        tokens = requests * self._steps * self.policy.tokens_gained
        self._decode_steps += self._steps
        self._context_tokens += tokens
        kv.tokens_written += tokens
        kv.free_bytes -= kv.growth_bytes * tokens
        while endings and endings[0][0] <= self._decode_steps:
            request = heappop(endings)[2]
            del self._decoding[request]
            self._stop_decoding(request)
            self._finish(request, now_us, done)

    def _prefilled(self, request: LiveRequest, now_us: float, done: list[LiveRequest]) -> None:
        self._prefilling.remove(request)
        if not request.generated:
            request.first_token_us = now_us
            self._awaiting -= 1
            self._awaited_offset_us += now_us
        request.generated += 1
        if self._role == "prefill" or request.generated >= request.new_tokens:
            self._finish(request, now_us, done)
            return
        request.first_step = self._decode_steps
        request.last_step = self._decode_steps + ceil(
            (request.new_tokens - request.generated) / self.policy.tokens_gained
        )
        self._decoding[request] = None
        self._context_tokens += request.prompt + request.generated
        heappush(self._endings, (request.last_step, request.number, request))

    def _stop_decoding(self, request: LiveRequest) -> None:
        request.generated += (self._decode_steps - request.first_step) * self.policy.tokens_gained
        self._context_tokens -= request.prompt + request.generated

    def _finish(self, request: LiveRequest, now_us: float, done: list[LiveRequest]) -> None:
        self._kv.free_bytes += self._kv.held_bytes(request, request.prompt + request.generated)
        if request.blocks:
            self._kv.remember(request)
        request.finish_us = now_us
        done.append(request)

    def _preempt(self) -> None:
        """The newest requests give up their room until the rest can take a step, and are prefilled again later."""
        kv, decoding = self._kv, self._decoding
        while len(decoding) > 1 and kv.free_bytes < kv.growth_bytes * self.policy.tokens_gained * len(decoding):
            request, _ = decoding.popitem()
            self._endings.remove((request.last_step, request.number, request))
            heapify(self._endings)
            self._stop_decoding(request)
            kv.free_bytes += kv.held_bytes(request, request.prompt + request.generated)
            request.preempted_at = kv.tokens_written
            self._waiting.appendleft(request)
            self.preemptions += 1
