"""Perplexity on a fixed English text, to show what quantising a model's weights costs."""

import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

from steptime.runtime.native import decoder
from steptime.runtime.native.kernels import choose, load_kernels
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.runtime.native.weights import Model

#: Chapters of the language reference that ships with Python, so nothing is downloaded.
CHAPTERS = ("objects", "naming", "exceptions", "import")
WINDOW = 512


def sample_texts() -> list[str]:
    return [" ".join(topics[chapter].split()) for chapter in CHAPTERS]


def perplexity(model: Model, tokenizer: Tokenizer) -> float:
    """Over the first `WINDOW` tokens of each chapter."""
    ops = load_kernels(choose(None, model.device).prefill, model.device)
    cache = decoder.new_cache(model, 1, WINDOW)
    losses = []
    for text in sample_texts():
        tokens = torch.tensor(tokenizer.encode(text)[: min(WINDOW, model.config.context)], device=model.device)
        positions = torch.arange(len(tokens), device=model.device)
        hidden = decoder.hidden_states(model, ops, cache, tokens[None], positions[None])
        losses.append(F.cross_entropy(decoder.logits(model, ops, hidden[0, :-1]).float(), tokens[1:], reduction="none"))
    return math.exp(torch.cat(losses).mean())
