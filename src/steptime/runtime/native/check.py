"""Checks an engine's logits against the same weights run through the reference operators in fp32.

No fixed tolerance suits 16-bit formats, since a trained model magnifies rounding several times more than a random
one. So the reference also runs with its results rounded, and the error that this causes sets the allowance.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from steptime.runtime.native import decoder
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.kernels import choose, load_kernels
from steptime.runtime.native.weights import Model

#: Allowed in any format. It covers the order of sums, and cpp's 16-bit activations in quantised products.
LEAST_TOLERANCE = 2e-3
#: Kernels may round intermediate values too, and by chance one rounding of a model can be twice as far off as another.
ROUNDING_FACTOR = 4
#: However sensitive the model, logits of zero (an error of 1) must fail.
MOST_TOLERANCE = 0.5
#: A position is allowed the typical rounding error of this many, or its own where that is larger.
ROUNDING_SAMPLES = 16
#: The reference takes this many tokens at a time, which bounds its memory.
CHUNK = 512


class LogitCheck(NamedTuple):
    """For the prefill and then each step, of the sequence that came nearest to failing."""

    #: |logits - reference| / |reference|.
    errors: list[float]
    tolerances: list[float]

    @property
    def passed(self) -> int:
        return sum(error <= allowed for error, allowed in zip(self.errors, self.tolerances, strict=True))

    @property
    def fault(self) -> str | None:
        for step, (error, allowed) in enumerate(zip(self.errors, self.tolerances, strict=True)):
            logits = f"the logits of {f'decode step {step}' if step else 'the prefill'}"
            if not math.isfinite(error + allowed):
                return f"{logits} are not finite"
            if error > allowed:
                return f"{logits} are {error:.1%} off the reference operators'; rounding allows {allowed:.1%}"
        return None


def check_logits(engine: NativeEngine, prompts: Tensor, steps: int) -> LogitCheck:
    """Prefill, then replay `steps` steps as a timed run would, and compare the first and last sequences.

    The reference is fed the tokens that the engine chose.
    """
    model, rows = engine.model, sorted({0, len(prompts) - 1})
    engine.prefill(prompts)
    actual, inputs = [engine.logits[rows]], [prompts[rows].to(model.device)]
    for _ in range(steps):
        inputs.append(engine.tokens[rows])
        engine.step()
        actual.append(engine.logits[rows])
    tokens, last = torch.cat(inputs, 1), max(ROUNDING_SAMPLES, len(actual))
    exact = _reference_logits(model, tokens, last, torch.float32)
    rounded = exact if model.dtype == torch.float32 else _reference_logits(model, tokens, last, model.dtype)
    rounding = _errors(rounded, exact)
    tolerances = (ROUNDING_FACTOR * rounding.maximum(rounding.median())).clamp(LEAST_TOLERANCE, MOST_TOLERANCE)
    tolerances, errors = tolerances[:, -len(actual) :], _errors(torch.stack(actual, 1), exact[:, -len(actual) :])
    worst = (errors / tolerances).nan_to_num(math.inf).argmax(0, keepdim=True)
    return LogitCheck(errors.gather(0, worst)[0].tolist(), tolerances.gather(0, worst)[0].tolist())


def _errors(logits: Tensor, exact: Tensor) -> Tensor:
    """Relative, and about the mean, since adding a constant to all logits changes no probability."""
    return (logits - exact).std(-1) / exact.std(-1)


def _reference_logits(model: Model, tokens: Tensor, last: int, dtype: torch.dtype) -> Tensor:
    """At the `last` positions. A reference operator's result takes the dtype of its first argument."""
    plain = load_kernels(choose("reference", model.device).decode, model.device)
    ops = plain._replace(
        gather=lambda table, rows: plain.gather(table, rows).to(torch.promote_types(table.dtype, dtype))
    )
    batch, length = tokens.shape
    cache = decoder.new_cache(model, batch, length, dtype)
    positions = torch.arange(length, device=model.device).repeat(batch, 1)
    hidden = [
        decoder.hidden_states(model, ops, cache, tokens[:, part], positions[:, part], positions[:, part][:, -1] + 1)
        for part in (slice(start, start + CHUNK) for start in range(0, length, CHUNK))
    ]
    return decoder.logits(model, ops, torch.cat(hidden, 1)[:, -last:])
