"""Times the native engine and its peers in one process, in shuffled rounds, and prints each target with its verdict.

    python benchmarks/native.py cpu     SmolLM2-135M against transformers and llama.cpp
    python benchmarks/native.py gpu     Llama 1B and 8B against transformers and the copy bandwidth, then operators.py

Without a GPU, `gpu --small MODEL --large MODEL` rehearses the second on small models.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import operators
import torch
import transformers

from steptime import Generate
from steptime.measurement.environment import cpu_name, synchronize, torch_device
from steptime.measurement.generate import Generation
from steptime.measurement.native import NativeGeneration
from steptime.measurement.timer import time_calls
from steptime.reporting.tables import Format, write_rows
from steptime.runtime.native.check import check_logits
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.files import find_model
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.runtime.native.weights import load_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Tell a long story about a lighthouse keeper."
#: Our quantization and llama.cpp's formats at each width.
WIDTHS = {16: ("none", ("F16", "BF16")), 8: ("int8", ("Q8_0",)), 4: ("int4", ("Q4_0",))}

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

    def rows(self) -> list[dict]:
        return [
            {
                "engine": name,
                "tokens/s": self.rate(name),
                "slowest": min(rates),
                "fastest": max(rates),
                "ttft_ms": self.first_token_ms(name),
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


def stream_native(engine: NativeEngine, prompt: list[int], new_tokens: int, first_token: Callable[[], None]) -> list[int]:
    """Reads each token, as the peers do."""
    stream = engine.generate([prompt], new_tokens)
    tokens = next(stream)
    first_token()
    return tokens + [token for [token] in stream]


def stream_transformers(model, prompt: list[int], new_tokens: int, first_token: Callable[[], None]) -> list[int]:
    def never_stop(tokens, scores, **_):
        if tokens.shape[1] == len(prompt) + 1:
            first_token()
        return torch.zeros(1, dtype=torch.bool)

    inputs, criteria = torch.tensor([prompt]), transformers.StoppingCriteriaList([never_stop])
    output = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=new_tokens, stopping_criteria=criteria
    )
    return output[0, len(prompt) :].tolist()


def cpu(options: argparse.Namespace) -> None:
    import llamacpp

    files, new_tokens, threads = find_model(SMOLLM2), options.new_tokens or 64, torch.get_num_threads()
    tokenizer = Tokenizer(files.folder)
    prompt = tokenizer.encode_chat(QUESTION)
    while len(prompt) < (options.prompt or 0):
        prompt = (prompt * 2)[-options.prompt :]
    capacity, contestants = len(prompt) + new_tokens, {}
    print(f"{cpu_name()}, {threads} threads, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{llamacpp.build_flags()}\n{len(prompt)} prompt tokens, {new_tokens} new, {options.rounds} rounds\n")

    for bits, (quantization, _) in WIDTHS.items():
        model = load_model(files.config, files.checkpoint(), torch.device("cpu"), torch.bfloat16, quantization)
        engine = NativeEngine(model, 1, capacity)
        require_right(engine, torch.tensor([prompt]))
        contestants[f"native {bits}-bit, {engine.mode}"] = partial(stream_native, engine, prompt, new_tokens)
    peer = transformers.AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.bfloat16)
    peer.generation_config = transformers.GenerationConfig(do_sample=False)
    contestants["transformers bf16"] = partial(stream_transformers, peer, prompt, new_tokens)
    with tempfile.TemporaryDirectory() as folder:
        for name, path in llamacpp.write_ggufs(files.folder, Path(folder)).items():
            for flash in (False, True):
                peer = llamacpp.Peer(path, capacity, threads, flash)
                contestants[f"llama.cpp {name}{', flash' * flash}"] = partial(peer.generate, prompt, new_tokens)
        race = Race(contestants, new_tokens, options.rounds)

    texts = ("".join(tokenizer.stream(tokens[:10], [])) for tokens in map(race.outputs.get, contestants))
    show([row | {"begins": text} for row, text in zip(race.rows(), texts, strict=True)])
    ours = {bits: race.rate(race.fastest(f"native {bits}-")) for bits in WIDTHS}
    targets = [target("16-bit over transformers bf16", ours[16] / race.rate("transformers bf16"), 2)]
    for bits, (_, formats) in WIDTHS.items():
        best = race.fastest(*(f"llama.cpp {name}" for name in formats))
        targets.append(target(f"{bits}-bit over {best}", ours[bits] / race.rate(best), 0.85))
    show(targets)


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
    case = Generate(model=model, engine="transformers", prompt=options.long_prompt, new_tokens=2)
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
    parser.add_argument("--prompt", type=int, help="tokens before decoding; by default a short question's")
    parser.add_argument("--new-tokens", type=int, help="64 on a CPU and 128 on a GPU by default")
    parser.add_argument("--long-prompt", type=int, default=2048, help="gpu: tokens before the timed first token")
    parser.add_argument("--small", help="gpu: a model in place of llama-3.2-1b")
    parser.add_argument("--large", help="gpu: a model in place of llama-3.1-8b")
    parser.add_argument("--no-operators", action="store_true", help="gpu: leave out the rows of operators.py")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    (cpu if options.where == "cpu" else gpu)(options)


if __name__ == "__main__":
    main()
