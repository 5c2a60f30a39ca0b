"""The `cpu` half of native.py: first tokens and decoding beside llama.cpp, at 16, 8 and 4 bits."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from race import Contestant, Race, require_right, show, target

from steptime.measurement.environment import cpu_name
from steptime.runtime.native.checkpoint import Checkpoint, RandomCheckpoint
from steptime.runtime.native.config import DecoderConfig, decoder_config
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.files import find_model
from steptime.runtime.native.huge_pages import HugePages
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.runtime.native.weights import load_model
from steptime.spec.models.load import load_config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Tell a long story about a lighthouse keeper."
CPU = torch.device("cpu")
#: Our quantization and llama.cpp's formats at each width.
WIDTHS = {16: ("none", ("F16", "BF16")), 8: ("int8", ("Q8_0",)), 4: ("int4", ("Q4_0",))}
NATIVE = {bits: f"native {bits}-bit" for bits in WIDTHS}
PEERS = {bits: tuple(f"llama.cpp {name}" for name in formats) for bits, (_, formats) in WIDTHS.items()}


def stream_native(
    engine: NativeEngine, prompt: list[int], new_tokens: int, first_token: Callable[[], None]
) -> list[int]:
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


class Entrants(NamedTuple):
    """One model in every engine."""

    model: str
    new_tokens: int
    #: Each takes a prompt, the number of new tokens, and what to call at the first.
    engines: dict[str, Callable]
    gigabytes_per_step: dict[int, float]

    def contestants(self, prompt: list[int], names: list[str]) -> dict[str, Contestant]:
        return {name: partial(self.engines[name], prompt, self.new_tokens) for name in names}


def load(
    model: str, config: DecoderConfig, checkpoint: Checkpoint, prompts: list[list[int]], new_tokens: int, folder: Path
) -> Entrants:
    """The native engines' logits are checked on the first prompt."""
    import llamacpp

    capacity, engines, gigabytes = max(map(len, prompts)) + new_tokens, {}, {}
    for name, path in llamacpp.write_ggufs(config, checkpoint, folder / Path(model).name).items():
        weights = llamacpp.load(path)
        for suffix, flash in (("", False), (", flash", True)):
            peer = llamacpp.Peer(weights, capacity, torch.get_num_threads(), flash)
            engines[f"llama.cpp {name}{suffix}"] = peer.generate
    for bits, (quantization, _) in WIDTHS.items():
        engine = NativeEngine(load_model(config, checkpoint, CPU, torch.bfloat16, quantization), 1, capacity)
        require_right(engine, torch.tensor(prompts[:1]))
        engines[NATIVE[bits]], gigabytes[bits] = partial(stream_native, engine), engine.model.bytes_per_step / 1e9
    return Entrants(Path(model).name, new_tokens, engines, gigabytes)


def read_gbps() -> float:
    """The median rate at which torch sums 1 GB that lies on huge pages, as the weights do."""
    values, seconds = HugePages().place(torch.ones(2**28)), []
    for _ in range(15):
        start = time.perf_counter()
        values.sum()
        seconds.append(time.perf_counter() - start)
    return values.nbytes / statistics.median(seconds) / 1e9


def verdicts(entrants: Entrants, race: Race, prompt: list[int], bandwidth: float) -> list[dict]:
    """Against llama.cpp's best setting for each figure. Decoding must be 1.2 times as fast, or near the bandwidth."""
    rows = []
    for bits, ours in NATIVE.items():
        soonest, fastest = race.soonest(*PEERS[bits]), race.fastest(*PEERS[bits])
        prefill, decode = race.first_token_ms(soonest) / race.first_token_ms(ours), race.rate(ours) / race.rate(fastest)
        share = race.rate(ours) * entrants.gigabytes_per_step[bits] / bandwidth
        rows.append(
            {"model": entrants.model, "bits": bits, "prompt": len(prompt)}
            | {"prefill_ratio": f"{prefill:.2f}", "prefill_met": prefill >= 1}
            | {"decode_ratio": f"{decode:.2f}", "of_bandwidth": f"{share:.2f}"}
            | {"decode_met": decode >= 1.2 or share >= 0.9}
        )
    return rows


def run(options: argparse.Namespace) -> None:
    import llamacpp

    files, large_name = find_model(SMOLLM2), options.large or "llama-3.2-1b"
    tokenizer = Tokenizer(files.folder)
    question = tokenizer.encode_chat(QUESTION)
    lengths = (options.prompt or len(question), options.long_prompt or 1024)
    prompts = short, long = [(question * length)[-length:] for length in lengths]
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = options.files or Path(scratch), decoder_config(load_config(large_name))
        small = load(SMOLLM2, files.config, files.checkpoint(), prompts, options.new_tokens or 64, folder)
        large = load(large_name, config, RandomCheckpoint(CPU), prompts, options.new_tokens or 12, folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.bfloat16)
    peer.generation_config = transformers.GenerationConfig(do_sample=False)
    small.engines["transformers bf16"] = partial(stream_transformers, peer)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}", end=", ")
    print(f"transformers {transformers.__version__}\n{llamacpp.build_flags()}\n", flush=True)

    rows = []

    def heat(entrants: Entrants, prompt: list[int], names: list[str], rounds: int, warmups: int) -> Race:
        before = read_gbps()
        race = Race(entrants.contestants(prompt, names), entrants.new_tokens, rounds, warmups)
        bandwidth = max(before, read_gbps())
        print(f"{entrants.model}: {len(prompt)} tokens and {entrants.new_tokens} new, {rounds} rounds", end="; ")
        print(f"memory reads at {bandwidth:.1f} GB/s\n")
        show(race.rows())
        rows.extend(verdicts(entrants, race, prompt, bandwidth))
        return race

    first = heat(small, short, list(small.engines), options.rounds, warmups=1)
    show([{"engine": name, "begins": "".join(tokenizer.stream(out[:10], []))} for name, out in first.outputs.items()])
    heat(large, short, list(large.engines), options.rounds, warmups=1)
    # Every engine is warm by now. On the long prompt, the small model picks llama.cpp's settings for the large.
    trial = heat(small, long, list(large.engines), options.long_rounds, warmups=0)
    chosen = [*NATIVE.values(), *(trial.soonest(*names) for names in PEERS.values())]
    heat(large, long, chosen, options.long_rounds, warmups=0)
    show(rows)
    show([target("16-bit decoding over transformers", first.rate(NATIVE[16]) / first.rate("transformers bf16"), 2)])
