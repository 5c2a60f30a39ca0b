"""Times the native engine and its peers in one process, in shuffled rounds, and prints each target with its verdict.

    python benchmarks/native.py cpu     SmolLM2-135M and Llama 1B against llama.cpp, and the first against transformers
    python benchmarks/native.py gpu     Llama 1B and 8B against transformers and the copy bandwidth, then operators.py

Without a GPU, `gpu --small MODEL --large MODEL` rehearses the second on small models.
"""

import argparse
import gc
from functools import partial
from pathlib import Path

import native_cpu
import operators
import torch
import transformers
from race import Race, require_right, show, target

from steptime import Generate
from steptime.measurement.environment import cpu_name, synchronize, torch_device
from steptime.measurement.generate import Generation
from steptime.measurement.native import NativeGeneration
from steptime.measurement.timer import time_calls


def copy_gbps() -> float:
    """Bytes read plus bytes written."""
    source = torch.rand(2**28 if torch.cuda.is_available() else 2**25, device=torch_device())
    copy = torch.empty_like(source)
    timing = time_calls(lambda: [copy.copy_(source) for _ in range(10)], sync=synchronize)
    return 10 * 2 * source.nbytes / timing.median / 1e9


def checked_native(case: Generate, **fields) -> NativeGeneration:
    run = NativeGeneration(case.replace(engine="native", **fields))
    require_right(run.engine, run.prompts)
    return run


def gpu_decode(model: str, share: float, options: argparse.Namespace, bandwidth: float) -> list[dict]:
    case = Generate(
        model=model, engine="transformers", prompt=options.prompt or 32, new_tokens=options.new_tokens or 128
    )
    native = checked_native(case)
    contestants = {"native": native, "native, gemv:triton": checked_native(case, backend="gemv:triton")}
    if not torch.cuda.is_available():
        del contestants["native, gemv:triton"]  # it is only simulated
    contestants["transformers, static cache and compiled"] = Generation(case.replace(compile=True))
    # Compiled transformers captures its CUDA graphs on later calls.
    race = Race(contestants, case.new_tokens, options.rounds, warmups=3)
    gigabytes = native.engine.model.bytes_per_step / 1e9
    show([{"model": model, **row, "gbps": row["tokens/s"] * gigabytes} for row in race.rows()])
    ours = race.rate("native")
    return [
        target(f"{model} decode, share of the copy bandwidth", ours * gigabytes / bandwidth, share),
        target(f"{model} decode over compiled transformers", ours / race.rate(race.fastest("transformers")), 1),
    ]


def gpu_first_token(model: str, options: argparse.Namespace) -> list[dict]:
    case = Generate(model=model, engine="transformers", prompt=options.long_prompt or 2048, new_tokens=2)
    race = Race({"native": checked_native(case), "transformers": Generation(case)}, 2, options.rounds, warmups=3)
    show([{"model": model, "engine": name, "ttft_ms": race.first_token_ms(name)} for name in race.ttft_ms])
    speedup = race.first_token_ms("transformers") / race.first_token_ms("native")
    return [target(f"{model} first token of {case.prompt}, over transformers", speedup, 1.2)]


def gpu(options: argparse.Namespace) -> None:
    if torch.cuda.is_available():
        name = torch.cuda.get_device_name()
    elif options.small and options.large:
        name = f"A rehearsal on {cpu_name()}, which says nothing about a GPU"
    else:
        raise SystemExit("there is no CUDA GPU here; to rehearse, give small models as --small and --large")
    small, large, bandwidth = options.small or "llama-3.2-1b", options.large or "llama-3.1-8b", copy_gbps()
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"bf16, batch 1, random weights; copies run at {bandwidth:,.0f} GB/s\n")
    targets = []
    for part in (
        partial(gpu_decode, small, 0.6, options, bandwidth),
        partial(gpu_first_token, small, options),
        partial(gpu_decode, large, 0.8, options, bandwidth),
    ):
        targets += part()
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    show(targets)
    if not options.no_operators:
        show(operators.run(quick=not torch.cuda.is_available()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("where", choices=("cpu", "gpu"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--long-rounds", type=int, default=3, help="cpu: rounds on the long prompt")
    parser.add_argument("--prompt", type=int, help="tokens of the short prompt: 39 on a CPU and 32 on a GPU by default")
    parser.add_argument("--long-prompt", type=int, help="1024 on a CPU and 2048 on a GPU by default")
    parser.add_argument("--new-tokens", type=int, help="by default 128 on a GPU, and on a CPU 64, or 16 of Llama 1B")
    parser.add_argument("--files", type=Path, help="cpu: a folder in which to keep the GGUF files (8 GB) between runs")
    parser.add_argument("--small", help="gpu: a model in place of llama-3.2-1b")
    parser.add_argument("--large", help="a model in place of llama-3.1-8b, or on a CPU of llama-3.2-1b")
    parser.add_argument("--no-operators", action="store_true", help="gpu: leave out the rows of operators.py")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    (native_cpu.run if options.where == "cpu" else gpu)(options)


if __name__ == "__main__":
    main()
