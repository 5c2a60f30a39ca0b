"""The load generator's latencies against those that a mock server logs for the same requests.

python benchmarks/load_generator.py [STREAMS] [TTFT_MS] [TPOT_MS]

The mock runs in a process of its own, so both need an idle core. The exit status is 1 past 2% or 1 ms.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np

from steptime import measure_serve

MOCK = Path(__file__).parents[1] / "tests" / "load_test" / "mock_server.py"
NEW_TOKENS, ROUNDS = 100, 3


def main(streams=256, ttft_ms=200, tpot_ms=20):
    command = [sys.executable, MOCK, str(ttft_ms), str(tpot_ms)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as mock:
        url, requests = mock.stdout.readline().strip(), ROUNDS * streams
        with tempfile.TemporaryDirectory() as folder:
            load = {"concurrency": streams, "requests": requests, "prompt": 1000, "new_tokens": NEW_TOKENS}
            (result,) = measure_serve(url, api_key="none", store=Path(folder) / "results.db", **load)
        came, first, last = (
            1e3 * np.array(json.load(build_opener(ProxyHandler({})).open(f"{url}/v1/log"))[-requests:]).T
        )
    logged = {"ttft": first - came, "tpot": (last - first) / (NEW_TOKENS - 1), "total": last - came}
    print(f"{streams} streams; the client used {result.tags['client_cpu_share']:.0%} of a core.", *result.warnings)
    print("\n| metric | the mock's log | measured | error | within 2% or 1 ms |\n|---|--:|--:|--:|---|")
    misses = 0
    for name, times in logged.items():
        for suffix, true in (("", times.mean()), ("_p50", np.median(times)), ("_p99", np.percentile(times, 99))):
            measured = result.metrics[metric := f"{name}{suffix}_ms"]
            is_within = abs(measured - true) <= max(0.02 * true, 1)
            misses += 0 if is_within else 1
            verdict = "yes" if is_within else "no"
            print(f"| {metric} | {true:.2f} | {measured:.2f} | {measured / true - 1:+.2%} | {verdict} |")
    return 1 if misses or result.status != "ok" else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
