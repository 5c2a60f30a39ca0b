"""The requests that a server is sent. The same arguments always give the same requests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Times = NDArray[np.float64]


class Load(NamedTuple):
    prompt: Counts
    new_tokens: Counts
    #: Tokens of each prompt that are already cached.
    cached: Counts
    #: An open loop's arrivals, in order.
    arrival_us: Times | None = None
    #: A closed loop's clients. Each sends its next request when its last one ends.
    clients: int = 0
    #: For each request, the names of its prompt's blocks.
    blocks: Sequence[Sequence[int]] = ()

    def take(self, places: Counts) -> "Load":
        return Load(
            self.prompt[places],
            self.new_tokens[places],
            self.cached[places],
            None if self.arrival_us is None else self.arrival_us[places],
            self.clients,
            [self.blocks[place] for place in places.tolist()] if self.blocks else (),
        )


class RequestLengths(NamedTuple):
    """Means and standard deviations, in tokens."""

    prompt: int
    new_tokens: int
    prompt_std: float = 0
    new_tokens_std: float = 0
    #: The start that all prompts share.
    prefix: int = 0
    #: No request is longer, with its answer.
    longest: int | None = None

    def draw(self, requests: int) -> Load:
        own = _lognormal(self.prompt - self.prefix, self.prompt_std, requests, seed=1)
        prompt = np.maximum(self.prefix + own, 1)
        new_tokens = np.maximum(_lognormal(self.new_tokens, self.new_tokens_std, requests, seed=2), 1)
        if self.longest:
            prompt = np.minimum(prompt, self.longest - 1)
            new_tokens = np.minimum(new_tokens, self.longest - prompt)
        return Load(prompt, new_tokens, np.full(requests, self.prefix))


def arrivals_us(rate: float, requests: int, *, poisson: bool, every: int = 1) -> Times:
    """Every `every`-th arrival of a stream at `rate`. The gaps are scaled to their exact mean, as benchmarks do."""
    gaps = _random(seed=3).gamma(every, size=requests) if poisson else np.ones(requests)
    times: Times = (np.cumsum(gaps) - gaps[0]) * (1e6 * every / rate / gaps.mean())
    return times


def resample(load: Load, requests: int) -> Load:
    """Lengths and prefix hits drawn from those of `load`."""
    order = np.resize(_random(seed=4).permutation(len(load.prompt)), requests)
    return Load(load.prompt, load.new_tokens, load.cached).take(order)


def _lognormal(mean: int, std: float, count: int, seed: int) -> Counts:
    """Nearly normal for a small spread, and with a long tail for a large one, as real lengths have."""
    if not (std and mean) or count == 1:
        return np.full(count, mean)
    normal = _random(seed).standard_normal(count)
    values = np.exp(np.sqrt(np.log1p((std / mean) ** 2)) * (normal - normal.mean()) / normal.std())
    lengths: Counts = np.rint(values * (mean / values.mean())).astype(np.int64)
    return lengths


def _random(seed: int) -> "np.random.RandomState":
    # numpy keeps this generator's streams the same in every release, which it does not promise for default_rng.
    return np.random.RandomState(seed)
