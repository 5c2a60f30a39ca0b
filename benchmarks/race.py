"""Times engines against each other, for native.py and native_cpu.py."""

import random
import statistics
import time
from collections.abc import Callable

import torch

from steptime.measurement.environment import synchronize
from steptime.reporting.tables import Format, write_rows
from steptime.runtime.native.check import check_logits
from steptime.runtime.native.engine import NativeEngine

#: Generates, and calls its argument when the first token is there.
Contestant = Callable[[Callable[[], None]], object]


class Race:
    """Each contestant's times over shuffled rounds, after warming up."""

    def __init__(self, contestants: dict[str, Contestant], new_tokens: int, rounds: int, warmups: int = 1) -> None:
        self.ttft_ms: dict[str, list[float]] = {name: [] for name in contestants}
        self.tokens_per_s: dict[str, list[float]] = {name: [] for name in contestants}
        self.outputs = {}
        order = random.Random(0)
        for round_ in range(-warmups, rounds):
            for name in order.sample(list(contestants), len(contestants)):
                marks = [_now()]
                self.outputs[name] = contestants[name](lambda marks=marks: marks.append(_now()))
                start, first, end = *marks, _now()
                if round_ >= 0:
                    self.ttft_ms[name].append((first - start) * 1e3)
                    self.tokens_per_s[name].append((new_tokens - 1) / (end - first))

    def rate(self, name: str) -> float:
        return statistics.median(self.tokens_per_s[name])

    def first_token_ms(self, name: str) -> float:
        return statistics.median(self.ttft_ms[name])

    def fastest(self, *prefixes: str) -> str:
        return max((name for name in self.tokens_per_s if name.startswith(prefixes)), key=self.rate)

    def soonest(self, *prefixes: str) -> str:
        return min((name for name in self.ttft_ms if name.startswith(prefixes)), key=self.first_token_ms)

    def rows(self) -> list[dict]:
        return [
            {
                "engine": name,
                "tokens/s": self.rate(name),
                "slowest": min(rates),
                "fastest": max(rates),
                "ttft_ms": self.first_token_ms(name),
                "soonest": min(self.ttft_ms[name]),
                "latest": max(self.ttft_ms[name]),
            }
            for name, rates in self.tokens_per_s.items()
        ]


def _now() -> float:
    synchronize()
    return time.perf_counter()


def show(rows: list[dict]) -> None:
    write_rows(rows, Format.MARKDOWN)
    print(flush=True)


def target(work: str, ratio: float, wanted: float) -> dict:
    return {"work": work, "reached": f"{ratio:.2f}", "target": f"{wanted:.2f}", "met": ratio >= wanted}


def require_right(engine: NativeEngine, prompts: torch.Tensor) -> None:
    if fault := check_logits(engine, prompts, steps=2).fault:
        raise SystemExit(f"the native engine is wrong: {fault}")
