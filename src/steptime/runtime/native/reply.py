"""One prompt, and the text that a model streams in answer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from steptime.runtime.check import DTYPES
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.files import find_model
from steptime.runtime.native.kernels import choose
from steptime.runtime.native.sampling import Sampling
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.runtime.native.weights import Quantization, load_model
from steptime.runtime.registry import load_backend
from steptime.spec.errors import SteptimeError


class Reply:
    """Iterate for the text as it is generated, or read `text` for all of it. The counts and times grow meanwhile."""

    def __init__(
        self, engine: NativeEngine, tokenizer: Tokenizer, prompt: list[int], chat: bool, warnings: list[str]
    ) -> None:
        self.prompt_tokens = prompt
        #: Those generated so far, the one that ended the reply included.
        self.tokens: list[int] = []
        self.warnings = warnings
        self._stop_tokens = tokenizer.stop_tokens
        self._seconds: list[float] = []
        self._pieces: list[str] = []
        self._simulated = any(load_backend(name).simulated(engine.model.device) for name in engine.choice.backends)
        # No method of this class: its frame would hold the reply in a cycle, and with it the weights.
        generated = _generate(engine, prompt, self._stop_tokens, self.tokens, self._seconds)
        self._stream = tokenizer.stream(generated, [] if chat else prompt)

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        self._pieces.append(next(piece for piece in self._stream if piece))
        return self._pieces[-1]

    @property
    def text(self) -> str:
        """Generates whatever is left."""
        self._pieces += self._stream
        return "".join(self._pieces)

    @property
    def finished(self) -> bool:
        """Whether the model ended the reply itself, as opposed to running out of tokens."""
        return bool(self.tokens) and self.tokens[-1] in self._stop_tokens

    @property
    def ttft_ms(self) -> float | None:
        """Of one cold run. `measure` gives figures to rely on."""
        return self._seconds[0] * 1e3 if self._seconds and not self._simulated else None

    @property
    def tokens_per_s(self) -> float | None:
        """After the first token, including the time that the reader took."""
        if len(self._seconds) < 2 or self._simulated:
            return None
        return (len(self._seconds) - 1) / (self._seconds[-1] - self._seconds[0])


def _generate(
    engine: NativeEngine, prompt: list[int], stop_tokens: set[int], tokens: list[int], seconds: list[float]
) -> Iterator[int]:
    """Appends each token to `tokens`, and when it came to `seconds`. A stop token is not yielded."""
    start = time.perf_counter()
    with _memory_errors():
        for [token] in engine.generate([prompt], engine.capacity - len(prompt)):
            # The largest of NaNs is the first, so an overflow shows as token 0, and other tokens need no check.
            if not token and not engine.logits.isfinite().all():
                raise SteptimeError("the model's logits are not finite; try --precision bf16 or fp32")
            seconds.append(time.perf_counter() - start)
            tokens.append(token)
            if token in stop_tokens:
                return
            yield token


def start_reply(
    model: str,
    text: str,
    *,
    system: str | None,
    chat: bool,
    new_tokens: int,
    sampling: Sampling,
    device: str,
    precision: str,
    quantization: Quantization,
    backend: str | None,
) -> Reply:
    """Everything that can be refused is, before the weights are downloaded and loaded."""
    files = find_model(model)
    choice = choose(backend, torch.device(device))
    warnings = [choice.warning] if choice.warning else []
    tokenizer = Tokenizer(files.folder)
    if chat and not tokenizer.has_chat_template:
        warnings.append(f"{model} has no chat template, so it continues the text.")
        chat = False
    if system is not None and not chat:
        raise SteptimeError("a system message needs a chat template; drop it, or use an instruction-tuned model")
    prompt = tokenizer.encode_chat(text, system) if chat else tokenizer.encode(text)
    context = files.config.context
    if not prompt:
        raise SteptimeError("the text is empty; give the model something to continue")
    if len(prompt) >= context:
        raise SteptimeError(f"the prompt has {len(prompt)} tokens and {model} takes {context} in all; shorten it")
    if len(prompt) + new_tokens > context:
        warnings.append(f"The model's context of {context} tokens leaves room for {context - len(prompt)} new ones.")
    with _memory_errors():
        loaded = load_model(files.config, files.checkpoint(), torch.device(device), DTYPES[precision], quantization)
        engine = NativeEngine(loaded, 1, min(len(prompt) + new_tokens, context), backend=backend, sampling=sampling)
    return Reply(engine, tokenizer, prompt, chat, warnings)


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        raise SteptimeError("out of memory; try --precision bf16, --quantization int4 or fewer tokens") from None
