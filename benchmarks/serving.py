"""How fast `predict serve` is, beside `predict generate` and as its requests grow: python benchmarks/serving.py

Times are CPU time. Each size of run has a process of its own, whose peak memory is read as it ends.
"""

import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from steptime import Generate, Serve, predict

SERVER = {"model": "qwen3-32b", "device": "h100-sxm", "gpus": 2, "new_tokens": 200}
SPREAD = {"prompt_std": 300, "new_tokens_std": 60}
LOADS = {"closed loop of 32": {"concurrency": 32}, "Poisson, 4 a second": {"rate": 4}}
ROUNDS = 15


def cpu_ms(case: Generate | Serve) -> float:
    start = time.process_time()
    predict(case)
    return 1e3 * (time.process_time() - start)


def beside_generate() -> None:
    """The two alternate, and no prompt length repeats. The first call of each also loads the model and the profile."""
    print("| 1,000 requests | serve | a lone generate | ratio | target |\n|---|--:|--:|--:|--:|")
    for name, load in LOADS.items():
        pairs = [
            (
                cpu_ms(Serve(**SERVER, **SPREAD, **load, prompt=prompt, requests=1000)),
                cpu_ms(Generate(**SERVER, batch=32, prompt=prompt)),
            )
            for prompt in range(1000, 1001 + ROUNDS)
        ]
        serve, generate = (statistics.median(times) for times in zip(*pairs[1:], strict=True))
        print(f"| {name} | {serve:.0f} ms | {generate:.2f} ms | {serve / generate:.0f} | 30 |")


def long_run(requests: int) -> tuple[float, float]:
    case = Serve(**SERVER, **SPREAD, prompt=1000, rate=4, requests=requests)
    predict(case.replace(requests=10))
    return cpu_ms(case), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def growth() -> None:
    print("\n| Poisson requests | time | for each | peak memory |\n|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for requests in (10_000, 30_000, 100_000):
            time_ms, megabytes = pool.submit(long_run, requests).result()
            print(f"| {requests:,} | {time_ms / 1e3:.2f} s | {1e3 * time_ms / requests:.0f} us | {megabytes:.0f} MB |")


if __name__ == "__main__":
    beside_generate()
    growth()
