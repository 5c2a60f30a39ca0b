"""The one timer behind every measurement. It needs no torch, and its clock can be replaced."""

import math
import statistics
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from steptime.spec.errors import SteptimeError

#: Returns seconds.
Clock = Callable[[], float]
#: The seconds of one run of the work, whole or as consecutive parts.
Lap = float | tuple[float, ...]
#: Runs the work once.
Sampler = Callable[[], Lap]

# Two stretches of samples whose medians differ by less than this are taken as equal.
SETTLED_WITHIN = 0.02
# A median known less well than this earns a warning.
NOISY_ABOVE = 0.05
_Z_95 = 1.96


class Rule(NamedTuple):
    """When to stop. The first call is never a sample and counts against no budget, since it may compile."""

    #: Warm up for at least this long, then until times settle or `max_warmup_s` ends.
    min_warmup_s: float = 0.2
    max_warmup_s: float = 2.0
    #: Sample for at least this long, then until the median is known within `precision` or `max_time_s` ends.
    min_time_s: float = 0.5
    max_time_s: float = 8.0
    precision: float = 0.01
    min_samples: int = 3
    max_samples: int = 1000

    def within(self, seconds: float) -> "Rule":
        """This rule with every time scaled so that warm-up and sampling take `seconds` at most."""
        scale = seconds / (self.max_warmup_s + self.max_time_s)
        return self._replace(
            min_warmup_s=self.min_warmup_s * min(1, 3 * scale),
            max_warmup_s=self.max_warmup_s * scale,
            min_time_s=self.min_time_s * min(1, 3 * scale),
            max_time_s=self.max_time_s * scale,
        )


DEFAULT_RULE = Rule()


@dataclass(frozen=True)
class Timing:
    """Raw times in seconds, in the order taken."""

    warmup: list[float]
    #: Each sample's parts.
    laps: list[tuple[float, ...]]

    @property
    def seconds(self) -> list[float]:
        return [sum(lap) for lap in self.laps]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def startup_s(self) -> float:
        """What warming up took beyond its share of steady work: the compile time of compiled work."""
        return max(0.0, sum(self.warmup) - len(self.warmup) * self.median)

    @property
    def warnings(self) -> tuple[str, ...]:
        if _is_drifting(self.seconds, NOISY_ABOVE):
            return ("Times were still drifting; raise --max-time.",)
        if _median_error(self.seconds) > NOISY_ABOVE:
            return (f"Noisy: the median may be over {NOISY_ABOVE:.0%} off; quieten the machine or raise --max-time.",)
        return ()


def check_seconds(name: str, seconds: float) -> None:
    """Refuses a time limit that the user gave as `name`, unless it is usable."""
    if not 0 < seconds <= 1e6:
        raise SteptimeError(f"{name} cannot be {seconds:g}: it should be over 0 seconds, and at most a million")


def _nothing() -> None:
    pass


def time_calls(
    work: Callable[[], object],
    rule: Rule = DEFAULT_RULE,
    *,
    sync: Callable[[], object] = _nothing,
    before: Callable[[], object] = _nothing,
    clock: Clock = time.perf_counter,
    agree: Callable[[bool], bool] = bool,
    watch: Callable[[], object] = _nothing,
) -> Timing:
    """Time `work` by the host's clock.

    `sync` waits for the device. `before` runs ahead of each call and outside the timed region: flush a cache or
    rotate inputs there. The rest is as in `collect`.
    """

    def sample() -> float:
        before()
        sync()
        start = clock()
        work()
        sync()
        return clock() - start

    return collect(sample, rule, clock=clock, agree=agree, watch=watch)


def time_generation(
    generate: Callable[[Callable[[], None]], object],
    rule: Rule = DEFAULT_RULE,
    *,
    sync: Callable[[], object] = _nothing,
    before: Callable[[], object] = _nothing,
    clock: Clock = time.perf_counter,
    agree: Callable[[bool], bool] = bool,
    watch: Callable[[], object] = _nothing,
) -> Timing:
    """Time `generate(first_token)`, which calls `first_token()` once the whole batch has its first token.

    Prefill and decode come from the same run, so neither is a difference of two noisy times.
    """

    def sample() -> tuple[float, float]:
        marks: list[float] = []

        def first_token() -> None:
            sync()
            marks.append(clock())

        before()
        sync()
        start = clock()
        generate(first_token)
        sync()
        end = clock()
        if len(marks) != 1:
            raise SteptimeError(f"the engine announced its first token {len(marks)} times, so it cannot be timed")
        return marks[0] - start, end - marks[0]

    return collect(sample, rule, clock=clock, agree=agree, watch=watch)


def collect(
    sample: Sampler,
    rule: Rule = DEFAULT_RULE,
    *,
    clock: Clock = time.perf_counter,
    agree: Callable[[bool], bool] = bool,
    watch: Callable[[], object] = _nothing,
) -> Timing:
    """Warm up and sample work that times itself, as with CUDA events.

    `agree` turns this process's wish to stop into the decision of all ranks. `watch` runs when warm-up ends and
    after each sample.
    """
    collector = collecting(rule, clock=clock, agree=agree, watch=watch)
    next(collector)
    while True:
        lap = sample()
        try:
            collector.send(lap)
        except StopIteration as done:
            timing: Timing = done.value
            return timing


def collecting(
    rule: Rule,
    *,
    clock: Clock = time.perf_counter,
    agree: Callable[[bool], bool] = bool,
    watch: Callable[[], object] = _nothing,
) -> Generator[None, Lap, Timing]:
    """`collect` for work whose loop is someone else's: start it, then send it each lap until it returns."""
    warmup = [sum(_checked((yield)))]
    warmup += yield from _warm_up(rule, clock, agree)
    laps: list[tuple[float, ...]] = []
    watch()
    start, next_look, not_before = clock(), rule.min_samples, rule.min_time_s
    while True:
        laps.append(_checked((yield)))
        watch()
        elapsed = clock() - start
        done = len(laps) >= rule.min_samples and elapsed >= rule.max_time_s
        if not done and (len(laps) >= rule.max_samples or (len(laps) >= next_look and elapsed >= not_before)):
            seconds = [sum(lap) for lap in laps]
            if _is_drifting(seconds, SETTLED_WITHIN):
                # Clocks and temperature move more slowly than warm-up can see. The next look spans a longer time,
                # or the same drift would pass for settled.
                not_before = 2 * elapsed
                warmup += seconds[: len(laps) // 2]
                del laps[: len(laps) // 2]
            else:
                done = len(laps) >= rule.max_samples or _median_error(seconds) <= rule.precision
            next_look = max(rule.min_samples, math.ceil(len(laps) * 1.2))
        if agree(done):
            return Timing(warmup, laps)


def _warm_up(rule: Rule, clock: Clock, agree: Callable[[bool], bool]) -> Generator[None, Lap, list[float]]:
    times: list[float] = []
    start, next_look = clock(), 2
    while True:
        times.append(sum(_checked((yield))))
        elapsed = clock() - start
        done = elapsed >= rule.max_warmup_s
        if not done and elapsed >= rule.min_warmup_s and len(times) >= next_look:
            third = max(1, len(times) // 3)
            earlier, later = statistics.median(times[-2 * third : -third]), statistics.median(times[-third:])
            done = abs(earlier / later - 1) <= SETTLED_WITHIN
            next_look = math.ceil(len(times) * 1.2)
        if agree(done):
            return times


def _checked(sample: Lap) -> tuple[float, ...]:
    lap = sample if isinstance(sample, tuple) else (sample,)
    if not (all(part >= 0 for part in lap) and 0 < sum(lap) < math.inf):
        raise SteptimeError(f"the clock gave an impossible time, {min(lap):g} s; the work may be too short to time")
    return lap


def _median_interval(values: Sequence[float]) -> tuple[float, float]:
    """About 95%, from order statistics, so it assumes no distribution. Under 8 values it is their range."""
    ordered = sorted(values)
    rank = max(0, math.floor((len(ordered) - _Z_95 * math.sqrt(len(ordered))) / 2))
    return ordered[rank], ordered[-1 - rank]


def _median_error(values: Sequence[float]) -> float:
    low, high = _median_interval(values)
    return (high - low) / 2 / statistics.median(values)


def _is_drifting(values: Sequence[float], tolerance: float) -> bool:
    """Whether the two halves differ by more than both `tolerance` and their noise."""
    if len(values) < 8:
        return False
    first, second = values[: len(values) // 2], values[len(values) // 2 :]
    (first_low, first_high), (second_low, second_high) = _median_interval(first), _median_interval(second)
    apart = first_low > second_high or second_low > first_high
    return apart and abs(statistics.median(first) / statistics.median(second) - 1) > tolerance
