"""Prompts of a given number of tokens, written without the server's tokenizer."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from steptime.serving.kv_cache import BLOCK_TOKENS

# Common enough to be one token in most vocabularies, and of one length, for those that spell words out.
_WORDS = """
    able also area away back ball bank base best blue body book both call card care case city club code cold come cost
    dark data date deal deep door down draw each east easy edge else even ever face fact fall farm fast feel file film
    find fine fire fish five food foot form four free full game girl give goal gold good grow half hand hard head hear
    heat help high hold home hope hour idea join just keep kind king know lake land last late lead left less life
    line list live long look lose love main make many mark meet mind miss more most move much name near need news next
    note once only open over page park part past plan play poor post race rate read real rest rich rise risk road rock
    role room rule safe same save ship shop show side sign site size skin slow snow soft song soon sort star stay step
    stop such sure take talk team tell term test text than time town tree true turn type unit user very view wait walk
    wall want warm wave week well west wide wife wind wood word work year
""".split()  # noqa: SIM905
# This many random words make the start of a text unlike any other. A prefix cache matches only from the start.
_HEAD_WORDS = 8
_FILLER_WORDS = 2**14


class Tokenizing(NamedTuple):
    """A prompt's tokens as a straight line in its words."""

    #: Of the chat template, or the one that starts a text.
    added_tokens: float = 0
    tokens_per_word: float = 1


class PromptWriter:
    """Its randomness is not seeded: a second load test would find the first one's prompts in the server's cache."""

    def __init__(self, tokenizing: Tokenizing) -> None:
        self._tokenizing = tokenizing
        self._random = random.Random()
        self._salt = self._random.getrandbits(64)
        self._filler = self._random.choices(_WORDS, k=_FILLER_WORDS)

    def write(self, tokens: int, shared_tokens: int = 0, blocks: Sequence[int] = ()) -> str:
        """Prompts agree in their first `shared_tokens`, or in the blocks that have the same names, and no further."""
        length = max(self._words(tokens), 1)
        words: list[str] = []
        for count, name in enumerate(blocks, 1):
            words += self._passage(self._named(name), self._words(count * BLOCK_TOKENS) - len(words))
        if shared_tokens and not blocks:
            words = self._passage(self._named("prefix"), self._words(shared_tokens))
        words += self._passage(self._random, length - len(words))
        return " ".join(words[:length])

    def _words(self, tokens: int) -> int:
        return round((tokens - self._tokenizing.added_tokens) / self._tokenizing.tokens_per_word)

    def _named(self, name: object) -> random.Random:
        return random.Random(f"{self._salt} {name}")

    def _passage(self, source: random.Random, length: int) -> list[str]:
        """Only the head is drawn word by word, since a long draw would hold up the timing of other streams."""
        words = source.choices(_WORDS, k=_HEAD_WORDS)
        while len(words) < length:
            start = source.randrange(_FILLER_WORDS)
            words += self._filler[start : start + length - len(words)]
        return words[: max(length, 0)]
