"""Generation for a fixed batch: one prefill, then a decode step that is recorded once and replayed."""

import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from steptime.runtime.native import decoder
from steptime.runtime.native.kernels import choose, load_kernels
from steptime.runtime.native.layer_tape import TAPED_TOKENS, repeat_first_layer
from steptime.runtime.native.sampling import Sampling
from steptime.runtime.native.step import DecodeStep, record
from steptime.runtime.native.weights import Model
from steptime.spec.errors import SteptimeError

GREEDY = Sampling()


class NativeEngine:
    """Holds `batch` sequences of up to `capacity` tokens."""

    def __init__(
        self,
        model: Model,
        batch: int,
        capacity: int,
        *,
        backend: str | None = None,
        sampling: Sampling = GREEDY,
        compile: bool = False,
    ) -> None:
        self.model, self.capacity, self.sampling = model, capacity, sampling
        self.choice = choose(backend, model.device, compile=compile)
        self._prefill_ops = load_kernels(self.choice.prefill, model.device)
        self._step = DecodeStep(model, load_kernels(self.choice.decode, model.device), batch, capacity, sampling)
        self.cache = self._step.cache
        #: Each sequence's newest token [B, 1], which the next step takes in.
        self.tokens = self._step.tokens
        #: What that token was chosen from, [B, vocab].
        self.logits = torch.empty(0)
        self._steps_left = 0
        start = time.perf_counter()
        #: How a step runs: CUDA graph, tape or eager.
        self.mode, self._replay = record(self._step, set(self.choice.decode.values()), compile=compile)
        #: Spent compiling and recording the step.
        self.record_s = time.perf_counter() - start

    def prefill(self, prompts: Sequence[Sequence[int]] | Tensor) -> None:
        """Start again from `prompts`, which may differ in length, and choose each one's first token."""
        tokens, lengths = self._padded(prompts)
        batch, longest = tokens.shape
        ops, device = self._prefill_ops, self.model.device
        tokens, lengths = tokens.to(device), lengths.to(device)
        positions = torch.arange(longest, device=device).repeat(batch, 1)
        taped = set(self.choice.prefill.values()) == {"cpp"} and batch * longest <= TAPED_TOKENS
        run_layers = repeat_first_layer if taped else decoder.one_by_one
        # Padding is on the right, where no real token sees it, and later steps overwrite it in the cache.
        ends = torch.arange(batch, device=device) * longest + lengths - 1
        last = decoder.hidden_states(self.model, ops, self.cache, tokens, positions, run_layers=run_layers, wanted=ends)
        self._step.start_at(lengths)
        self.logits = self._step.advance(decoder.logits(self.model, ops, last))
        self._steps_left = self.capacity - longest

    def step(self) -> None:
        """Choose one more token for each sequence. On a GPU this returns without waiting."""
        if not self._steps_left:
            raise SteptimeError(f"a step needs a prefill, and room in the cache of {self.capacity} tokens")
        self._steps_left -= 1
        self.logits = self._replay()

    def generate(self, prompts: Sequence[Sequence[int]] | Tensor, new_tokens: int) -> Iterator[list[int]]:
        """Yields one token of each sequence at a time."""
        self.prefill(prompts)
        for left in reversed(range(new_tokens)):
            if self.model.device.type == "cuda":
                # The next step is queued before these tokens are awaited, so the GPU never waits for the reader.
                tokens = self.tokens.to("cpu", non_blocking=True)
                copied = torch.cuda.current_stream().record_event()
                if left:
                    self.step()
                copied.synchronize()
                yield tokens.flatten().tolist()
            else:
                yield self.tokens.flatten().tolist()
                if left:
                    self.step()

    def _padded(self, prompts: Sequence[Sequence[int]] | Tensor) -> tuple[Tensor, Tensor]:
        rows = [torch.as_tensor(prompt, dtype=torch.int64) for prompt in prompts]
        if len(rows) != len(self.tokens) or not all(0 < len(row) <= self.capacity for row in rows):
            raise SteptimeError(f"this engine takes {len(self.tokens)} prompts of 1 to {self.capacity} tokens")
        tokens, vocab = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), self.model.config.vocab
        if tokens.min() < 0 or tokens.max() >= vocab:
            raise SteptimeError(f"a token lies outside the model's vocabulary of {vocab}; is the tokenizer its own?")
        return tokens, torch.tensor([len(row) for row in rows])
