"""Generation for a fixed batch: one prefill, then a decode step that is recorded once and replayed."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from steptime.runtime import cuda_graph
from steptime.runtime.cpp.library import CallTape
from steptime.runtime.native import decoder
from steptime.runtime.native.kernels import choose, load_kernels
from steptime.runtime.native.sampling import Sampling
from steptime.runtime.native.weights import Model
from steptime.spec.errors import SteptimeError

GREEDY = Sampling()


class Engine:
    """Holds `batch` sequences of up to `capacity` tokens. A step changes its tensors in place and reads none."""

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
        self.choice = choose(backend, model.device, model.dtype, compile=compile)
        self._prefill_ops = load_kernels(self.choice.prefill, model.device)
        self._decode_ops = load_kernels(self.choice.decode, model.device)
        self.cache = decoder.new_cache(model, batch, capacity)
        #: Each sequence's newest token [B, 1], which the next step takes in.
        self.tokens = torch.zeros((batch, 1), dtype=torch.int64, device=model.device)
        #: What that token was chosen from, [B, vocab].
        self.logits = torch.empty(0)
        #: How a step runs: CUDA graph, tape or eager.
        self.mode = "eager"
        # Two rows of one tensor, so that one kernel advances both.
        self._counters = torch.zeros((2, batch), dtype=torch.int64, device=model.device)
        self._positions, self._lengths = self._counters[0].unsqueeze(1), self._counters[1]
        self._draws = sampling.draws(batch, capacity + 1).to(model.device)
        self._steps_left = 0
        self._forward = torch.compile(self._decode, fullgraph=True, dynamic=False) if compile else self._decode
        start = time.perf_counter()
        self._replay = self._record(compile)
        #: Spent compiling and recording the step.
        self.record_s = time.perf_counter() - start

    def prefill(self, prompts: Sequence[Sequence[int]] | Tensor) -> None:
        """Start again from `prompts`, which may differ in length, and choose each one's first token."""
        tokens, lengths = self._padded(prompts)
        batch, longest = tokens.shape
        ops, device = self._prefill_ops, self.model.device
        tokens, lengths = tokens.to(device), lengths.to(device)
        positions = torch.arange(longest, device=device).repeat(batch, 1)
        # Padding is on the right, where no real token sees it, and later steps overwrite it in the cache.
        hidden = decoder.hidden_states(self.model, ops, self.cache, tokens, positions)
        last = ops.gather(hidden.flatten(0, 1), torch.arange(batch, device=device) * longest + lengths - 1)
        self._counters.copy_(torch.stack((lengths - 1, lengths)))
        self.logits = self._advance(decoder.logits(self.model, ops, last))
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

    def _decode(self) -> Tensor:
        ops = self._decode_ops
        hidden = decoder.hidden_states(self.model, ops, self.cache, self.tokens, self._positions, self._lengths)
        return decoder.logits(self.model, ops, hidden)[:, 0]

    def _advance(self, logits: Tensor) -> Tensor:
        self._counters += 1
        if self.sampling.temperature:
            self.tokens.copy_(self.sampling.choose(logits, self._draws.gather(1, self._positions)))
        elif logits.is_cpu:
            # torch's argmax is not vectorised, and would take 6% of a small model's step.
            logits.float().numpy().argmax(1, keepdims=True, out=self.tokens.numpy())
        else:
            torch.argmax(logits, -1, keepdim=True, out=self.tokens)
        return logits

    def _whole_step(self) -> Tensor:
        return self._advance(self._forward())

    def _record(self, compiled: bool) -> Callable[[], Tensor]:
        """The fastest way to repeat a step. What it leaves in the cache, a prefill overwrites."""
        self._lengths.fill_(1)
        if self.model.device.type == "cuda":
            self.mode = "CUDA graph"
            return _cuda_graph(self._whole_step)
        # Another backend's kernel could bypass torch, and the tape would not know that it had missed it.
        if {"cpp"} <= set(self.choice.decode.values()) <= {"cpp", "torch"}:
            tape = CallTape()
            with tape.record():
                logits = self._forward()
            if not tape.missed:
                self.mode = "tape"

                def replay() -> Tensor:
                    tape.replay()
                    return self._advance(logits)

                return replay
        if compiled:
            self._forward()
        return self._whole_step


def _cuda_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    with cuda_graph.capture(warm_up=step) as graph:
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay
