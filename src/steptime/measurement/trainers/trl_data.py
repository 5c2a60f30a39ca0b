"""Random samples in the forms that TRL's trainers read, and a tokenizer for them that needs no files."""

import random
from collections.abc import Callable
from typing import Any

from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import PreTrainedTokenizerFast

from steptime.graph.workloads.train.lengths import lengths_of
from steptime.spec.case import Train

_END = "<end>"
# The model keeps its own vocabulary. Samples use only the start of it, since a whole one takes seconds to build.
_MAX_WORDS = 8192
# TRL's num_generations.
_USUAL_GROUP = 8
Examples = list[dict[str, Any]]


def number_tokenizer(vocab: int) -> Any:
    """Each token is written as its own id."""
    words = {_END: 0} | {str(token): token for token in range(1, min(vocab, _MAX_WORDS))}
    tokenizer = Tokenizer(WordLevel(words, unk_token=_END))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, padding_side="left")


def group_size(rollouts: int) -> int:
    """Completions for each prompt. The work of a step does not depend on it."""
    return next((size for size in range(_USUAL_GROUP, 1, -1) if rollouts % size == 0), rollouts)


def random_dataset(case: Train, rows: int, words: int) -> Any:
    """Samples that fill `rows` rows of seq tokens; for grpo, the prompts of `rows` completions."""
    draw = random.Random(0)

    def text(tokens: int) -> str:
        return "".join(f" {token}" for token in draw.choices(range(1, words), k=tokens))

    if case.objective == "grpo":
        prompts = rows // group_size(rows)
        return Dataset.from_list([{"prompt": text(case.seq - (case.new_tokens or 0))} for _ in range(prompts)])
    # TRL ends each sample with one more token.
    if case.objective == "dpo":
        # The prompt is one token, since a prediction has the head score all of a sequence.
        pairs = [{"prompt": text(1), "chosen": text(case.seq - 2), "rejected": text(case.seq - 2)} for _ in range(rows)]
        return Dataset.from_list(pairs)
    sample = round(lengths_of(case).sample) if case.packing else case.seq
    whole, rest = divmod(case.seq, sample)
    lengths = [sample] * whole + ([rest] if rest else [])
    return Dataset.from_list([{"text": text(length - 1)} for length in lengths * rows])


def row_lengths(case: Train) -> list[int]:
    """The real tokens in each sample of a typical batch: the longest that a prediction expects, and the rest."""
    if case.packing:
        return [case.seq] * case.batch
    lengths = lengths_of(case.replace(batch=case.batch * case.sample_sequences))
    others = case.batch - 1
    shorter = round((lengths.real * case.batch - lengths.row) / others) if others else 0
    return [lengths.row, *[max(2, shorter)] * others]


class ShorteningCollator:
    """Cuts samples of seq tokens to their `row_lengths` before TRL pads them, until `at_cap` is set."""

    def __init__(self, collate: Callable[[Examples], Any], case: Train) -> None:
        self._collate, self._excess = collate, [case.seq - length for length in row_lengths(case)]
        self.at_cap = False

    def __call__(self, examples: Examples) -> Any:
        if not self.at_cap:
            examples = [_cut(example, excess) for example, excess in zip(examples, self._excess, strict=True)]
        return self._collate(examples)


def _cut(example: dict[str, Any], excess: int) -> dict[str, Any]:
    return {name: ids if name == "prompt_ids" else ids[: len(ids) - excess] for name, ids in example.items()}
