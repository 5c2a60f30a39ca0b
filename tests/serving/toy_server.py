"""A server whose times are simple enough to work out by hand, and a plain simulation of it."""

from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from steptime.serving.cluster import Deployment
from steptime.serving.kv_cache import KvPool
from steptime.serving.load import Load
from steptime.serving.policy import Policy
from steptime.serving.scheduler import Pool
from steptime.serving.steps import DecodeLine, Intake, StepShape


@dataclass
class LinearTimes:
    step_us: float = 1000
    request_us: float = 0
    cached_token_us: float = 0
    prompt_token_us: float = 0
    pair_us: float = 0

    def decode(self, requests, context):
        return DecodeLine(self.mixed_us(StepShape(requests, context)), self.cached_token_us * requests, inf)

    def mixed_us(self, step):
        decoding = step.decoding * (self.request_us + self.cached_token_us * step.context)
        prompts = step.busiest_tokens * self.prompt_token_us + step.prompt_tokens * step.keys * self.pair_us
        return self.step_us + decoding + prompts


def pool(times=None, kv=None, intake=None, replicas=1, max_requests=1000, max_tokens=10**6, **policy):
    return Pool(
        Policy(max_requests, max_tokens, **policy), kv or KvPool(), times or LinearTimes(), intake or Intake(), replicas
    )


def server(*args, **options):
    return Deployment(pool(*args, **options))


def load_of(prompt, new_tokens, arrival_us=None, **rest):
    arrivals = None if arrival_us is None else np.array(arrival_us, dtype=float)
    return Load(np.array(prompt), np.array(new_tokens), np.zeros(len(prompt), dtype=int), arrivals, **rest)


@dataclass(eq=False)
class Plain:
    prompt: int
    new_tokens: int
    arrival: float = 0
    ready: float = 0
    first: float | None = None
    finish: float = 0
    generated: float = 0
    to_prefill: int = 0
    preempted_at: float | None = None


def step_by_step(replica, load):  # noqa: C901  (one loop, to be read from top to bottom)
    """One replica, one step at a time, with every sum taken afresh. A token takes one byte of its cache."""
    policy, intake, room = replica.policy, replica.intake, replica.kv.size_bytes
    requests = [Plain(*sizes) for sizes in zip(load.prompt.tolist(), load.new_tokens.tolist(), strict=True)]
    unsent, waiting, prefilling, decoding = list(requests), [], [], []
    now = last_start = intake_free = written = 0

    def send(at):
        nonlocal intake_free
        request = unsent.pop(0)
        intake_free = max(intake_free, at) + intake.request_us + intake.token_us * request.prompt
        request.arrival, request.ready = at, intake_free + intake.latency_us
        waiting.append(request)

    def held(request, tokens):
        return tokens + policy.reserved_share * (request.prompt + request.new_tokens - tokens)

    def free():
        promised = sum(held(one, one.prompt + one.generated + 1) for one in prefilling)
        return room - promised - sum(held(one, one.prompt + one.generated) for one in decoding)

    for at in [0] * load.clients if load.clients else load.arrival_us.tolist():
        send(at)
    growth = (1 - policy.reserved_share) * policy.tokens_gained
    while waiting or prefilling or decoding:
        if prefilling or decoding:
            seen = last_start if policy.overlaps else now
        else:
            seen = now = max(now, waiting[0].ready)
        while len(decoding) > 1 and free() < growth * len(decoding):
            waiting.insert(0, decoding.pop())
            waiting[0].preempted_at = written

        budget = policy.max_tokens - (ceil(len(decoding) / policy.lanes) * policy.tokens_fed if policy.mixes else 0)
        lanes, chunks = [0] * policy.lanes, {}
        while (space := budget - min(lanes)) > 0:
            if len(chunks) == len(prefilling):
                running = len(prefilling) + len(decoding)
                if not waiting or waiting[0].ready > seen or running == policy.max_requests:
                    break
                new = waiting[0]
                if running and held(new, new.prompt + new.generated + 1) + growth * (running + 1) > free():
                    break
                context = new.to_prefill = new.prompt + int(new.generated)
                if new.preempted_at is not None:
                    new.to_prefill -= min(max(int(context - (written - new.preempted_at)), 0), context - 1)
                if not policy.cuts_prompts and space < new.to_prefill <= budget:
                    break
                written += new.to_prefill
                prefilling.append(waiting.pop(0))
            request = prefilling[len(chunks)]
            chunks[request] = min(request.to_prefill, space)
            lanes[lanes.index(min(lanes))] += chunks[request]

        stepping = list(decoding) if policy.mixes or not chunks else []
        context = sum(one.prompt + one.generated for one in stepping) / max(len(stepping), 1)
        pairs = sum(n * (one.prompt + int(one.generated) - one.to_prefill + n / 2) for one, n in chunks.items())
        step = StepShape(len(stepping), context, len(chunks), sum(lanes), max(lanes), pairs / max(sum(lanes), 1))
        last_start, now = now, now + replica.times.mixed_us(step)

        for request in stepping:
            request.generated += policy.tokens_gained
            written += policy.tokens_gained
        for request, chunk in chunks.items():
            request.to_prefill -= chunk
            if not request.to_prefill:
                request.first = request.first or now
                request.generated += 1
                prefilling.remove(request)
                decoding.append(request)
        for request in [one for one in decoding if one.generated >= one.new_tokens]:
            request.finish = now
            decoding.remove(request)
            if load.clients and unsent:
                send(now)
    return np.array([(one.arrival, one.first, one.finish) for one in requests]).T
