"""The `cpu` half of native.py: first tokens and decoding beside llama.cpp, at 16, 8 and 4 bits."""

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from race import Contestant, Race, require_right, show, target

from steptime.measurement.environment import cpu_name
from steptime.runtime.native.checkpoint import Checkpoint, RandomCheckpoint
from steptime.runtime.native.config import DecoderConfig, decoder_config
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.files import ModelFiles, find_model
from steptime.runtime.native.huge_pages import HugePages
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.runtime.native.weights import load_model
from steptime.spec.models.load import load_config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Tell a long story about a lighthouse keeper."
CPU = torch.device("cpu")
#: Our quantization and llama.cpp's formats at each width.
WIDTHS = {16: ("none", ("F16", "BF16")), 8: ("int8", ("Q8_0",)), 4: ("int4", ("Q4_0",))}
FLASH = ", flash"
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


class DrawnOnce(RandomCheckpoint):
    """Keeps its weights in bf16, so that they are not drawn again for each width."""

    def __init__(self) -> None:
        super().__init__(CPU)
        self.tensors: dict[str, torch.Tensor] = {}

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self.tensors:
            self.tensors[name] = super().read(name, *shape).bfloat16()
        return self.tensors[name]


def load(
    model: str, config: DecoderConfig, checkpoint: Checkpoint, prompts: list[list[int]], new_tokens: int, folder: Path
) -> Entrants:
    """The native engines' logits are checked on the first prompt."""
    import llamacpp

    capacity, engines, gigabytes = max(map(len, prompts)) + new_tokens, {}, {}
    for name, path in llamacpp.write_ggufs(config, checkpoint, folder / Path(model).name).items():
        weights = llamacpp.load(path)
        for suffix, flash in (("", False), (FLASH, True)):
            peer = llamacpp.Peer(weights, capacity, torch.get_num_threads(), flash)
            engines[f"llama.cpp {name}{suffix}"] = peer.generate
    for bits, (quantization, _) in WIDTHS.items():
        engine = NativeEngine(load_model(config, checkpoint, CPU, torch.bfloat16, quantization), 1, capacity)
        require_right(engine, torch.tensor(prompts[:1]))
        engines[NATIVE[bits]], gigabytes[bits] = partial(stream_native, engine), engine.model.bytes_per_step / 1e9
    return Entrants(Path(model).name, new_tokens, engines, gigabytes)


@cache
def _gigabyte() -> torch.Tensor:
    return HugePages().place(torch.ones(1).expand(2**28))


def read_gbps() -> float:
    """The median rate at which torch reads 1 GB on huge pages, in the faster of two ways.

    A sum reads one run of memory, and a product with a vector several rows at once.
    """
    values, vector = _gigabyte(), torch.ones(2**15)
    reads = (values.sum, partial(torch.mv, values.view(-1, len(vector)), vector))
    seconds = min(statistics.median(timeit.repeat(read, number=1, repeat=9)) for read in reads)
    return values.nbytes / seconds / 1e9


def verdicts(entrants: Entrants, race: Race, prompt: list[int], bandwidth: float) -> Iterator[dict]:
    """Against llama.cpp's best setting for each figure. Decoding must be 1.2 times as fast, or near the bandwidth."""
    for bits, ours in NATIVE.items():
        our_ms, their_ms = race.first_token_ms(ours), race.first_token_ms(race.soonest(*PEERS[bits]))
        our_rate, their_rate = race.rate(ours), race.rate(race.fastest(*PEERS[bits]))
        share = our_rate * entrants.gigabytes_per_step[bits] / bandwidth
        yield {
            "model": entrants.model,
            "prompt": len(prompt),
            "bits": bits,
            "first token, ms": f"{our_ms:,.0f}",
            "llama.cpp, ms": f"{their_ms:,.0f}",
            "first token speed-up": f"{their_ms / our_ms:.2f}",
            "tokens/s": f"{our_rate:.1f}",
            "llama.cpp, tokens/s": f"{their_rate:.1f}",
            "decoding speed-up": f"{our_rate / their_rate:.2f}",
            "of bandwidth": f"{share:.0%}",
            "met": our_ms <= their_ms and (our_rate >= 1.2 * their_rate or share >= 0.9),
        }


def contenders(race: Race) -> list[str]:
    """Our engines, and each llama.cpp format that was its width's best at either figure, with and without flash.

    A format changes only the products with weights, which a longer prompt repeats. Flash attention's worth does
    depend on the length, so both settings stay.
    """
    best = {pick(*formats).removesuffix(FLASH) for formats in PEERS.values() for pick in (race.soonest, race.fastest)}
    return [*NATIVE.values(), *(name + suffix for name in sorted(best) for suffix in ("", FLASH))]


def heat(entrants: Entrants, prompt: list[int], names: list[str], rounds: int, warmups: int) -> tuple[Race, list[dict]]:
    before = read_gbps()
    race = Race(entrants.contestants(prompt, names), entrants.new_tokens, rounds, warmups)
    bandwidth = max(before, read_gbps())
    print(f"{entrants.model}: {len(prompt)} tokens and {entrants.new_tokens} new, {rounds} rounds", end="; ")
    print(f"memory reads at {bandwidth:.1f} GB/s\n")
    rows = list(verdicts(entrants, race, prompt, bandwidth))
    show(race.rows())
    show(rows)
    return race, rows


def both_heats(entrants: Entrants, prompts: list[list[int]], options: argparse.Namespace) -> tuple[Race, list[dict]]:
    """The short prompt's race, and the verdicts on both prompts. The first race warms the engines for the second."""
    short, long = prompts
    race, short_rows = heat(entrants, short, list(entrants.engines), options.rounds, warmups=1)
    _, long_rows = heat(entrants, long, contenders(race), options.long_rounds, warmups=0)
    return race, short_rows + long_rows


def small_model(files: ModelFiles, prompts: list[list[int]], options: argparse.Namespace, folder: Path) -> list[dict]:
    """With real weights, so it also shows what each engine writes, and transformers' speed."""
    entrants = load(SMOLLM2, files.config, files.checkpoint(), prompts, options.new_tokens or 64, folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.bfloat16)
    peer.generation_config = transformers.GenerationConfig(do_sample=False)
    entrants.engines["transformers bf16"] = partial(stream_transformers, peer)
    race, rows = both_heats(entrants, prompts, options)
    tokenizer = Tokenizer(files.folder)
    show([{"engine": name, "begins": "".join(tokenizer.stream(out[:10], []))} for name, out in race.outputs.items()])
    show([target("16-bit decoding over transformers", race.rate(NATIVE[16]) / race.rate("transformers bf16"), 2)])
    return rows


def large_model(prompts: list[list[int]], options: argparse.Namespace, folder: Path) -> list[dict]:
    name = options.large or "llama-3.2-1b"
    entrants = load(name, decoder_config(load_config(name)), DrawnOnce(), prompts, options.new_tokens or 16, folder)
    _, rows = both_heats(entrants, prompts, options)
    return rows


def run(options: argparse.Namespace) -> None:
    import llamacpp

    print(f"{cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}", end=", ")
    print(f"transformers {transformers.__version__}\n{llamacpp.build_flags()}\n", flush=True)
    files = find_model(SMOLLM2)
    question = Tokenizer(files.folder).encode_chat(QUESTION)
    lengths = (options.prompt or len(question), options.long_prompt or 1024)
    prompts = [(question * length)[-length:] for length in lengths]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.files or Path(scratch)
        show(small_model(files, prompts, options, folder) + large_model(prompts, options, folder))
