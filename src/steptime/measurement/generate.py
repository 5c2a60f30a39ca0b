"""Runs and measures greedy generation on transformers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves

from steptime.measurement import models
from steptime.measurement.environment import synchronize, torch_device
from steptime.measurement.memory import cpu_tensor_peak
from steptime.measurement.summary import confirm_compiled, generation_result
from steptime.measurement.timer import Rule, time_generation
from steptime.measurement.watch import Watch
from steptime.spec.case import Generate
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

_BITS = {"int8": 8, "int4": 4}
# What newer versions of transformers call past_key_values, and what Mamba calls it in older ones.
_CACHE_KEYWORDS = ("cache", "cache_params")


class Generation:
    """Call it to generate exactly `new_tokens` for each prompt. It returns them, and does not wait for the device."""

    def __init__(self, case: Generate, *, layers: int | None = None, real_weights: bool = False) -> None:
        self.case, self.device = case, torch.device(torch_device())
        if self.device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = case.precision == "tf32"
        dtype = models.DTYPES[PRECISIONS[case.precision].weights]
        self.model = models.build_skeleton(case.model, dtype, None, layers=layers, real_weights=real_weights).eval()
        self.params = models.count_params(self.model)
        models.place_outer(self.model, self.device)
        for layer in models.decoder_layers(self.model):
            models.place_layer(self.model, layer, self.device)
            if bits := _BITS.get(case.quantization or ""):
                models.quantise_layer(layer, bits, dtype)
        self.model.generation_config = self._settings()
        self._caches = self._static_cache() if case.compile else {}
        self._random = torch.Generator().manual_seed(0)
        self.load_batches()

    def _settings(self) -> Any:
        case = self.case
        # With no end-of-sequence token, no run ends early. A config may also have turned the cache off.
        settings = transformers.GenerationConfig(max_new_tokens=case.new_tokens, do_sample=False, use_cache=True)
        if case.compile:
            # transformers then compiles the decode step, under CUDA graphs on a GPU, and leaves prefill eager.
            settings.compile_config = transformers.CompileConfig()
            settings.compile_config._compile_all_devices = True
        return settings

    def _static_cache(self) -> dict[str, Any]:
        """By its keyword. transformers would make one for each call, and new addresses record the CUDA graph again."""
        length = max(self.case.prompt + self.case.new_tokens - 1, self.case.max_len or 0)
        taken = inspect.signature(self.model.forward).parameters
        keyword = next((name for name in _CACHE_KEYWORDS if name in taken), "past_key_values")
        return {keyword: transformers.StaticCache(config=self.model.config, max_cache_len=length)}

    def load_batches(self) -> None:
        """Draw fresh random prompts for the next call."""
        shape = (self.case.batch, self.case.prompt)
        self._prompts = torch.randint(self.model.config.vocab_size, shape, generator=self._random).to(self.device)
        self._mask = torch.ones_like(self._prompts)

    def __call__(self, first_token: Callable[[], None] = lambda: None) -> Tensor:
        """`first_token` runs once the first new token of every prompt has been queued."""
        criteria = transformers.StoppingCriteriaList([_FirstToken(first_token, self.case.batch, self.device)])
        for cache in self._caches.values():
            cache.reset()
        output: Tensor = self.model.generate(
            self._prompts, attention_mask=self._mask, stopping_criteria=criteria, **self._caches
        )
        if (made := output.shape[1] - self.case.prompt) != self.case.new_tokens:
            raise SteptimeError(f"transformers made {made} tokens instead of {self.case.new_tokens}")
        return output[:, self.case.prompt :]

    def tensors(self) -> list[Tensor]:
        """What stays in memory between calls."""
        cached = tree_leaves([vars(layer) for cache in self._caches.values() for layer in cache.layers])
        return [*self.model.parameters(), *self.model.buffers(), *filter(torch.is_tensor, cached)]


def measure_generation(case: Generate, rule: Rule, real_weights: bool) -> Result:
    if case.compile and case.new_tokens == 1:
        raise SteptimeError("transformers compiles only the tokens after the first; raise new_tokens")
    watch = Watch()
    run = Generation(case, real_weights=real_weights)
    timing = time_generation(run, watch.lengthen(rule), sync=synchronize, before=run.load_batches, watch=watch)
    result = generation_result(case, timing)
    result.metrics["params"] = run.params
    watch.annotate(result, timing, cpu_tensor_peak(run, run.tensors()) if run.device.type == "cpu" else None)
    if case.quantization in ("int8", "int4"):
        result.tags["quantizer"] = "bitsandbytes"
    if case.compile:
        confirm_compiled(result)
    return result


class _FirstToken:
    """A stopping criterion that never stops. A streamer would also see tokens, but copies each to the host."""

    def __init__(self, announce: Callable[[], None], batch: int, device: torch.device) -> None:
        self._announce: Callable[[], None] | None = announce
        self._never = torch.zeros(batch, dtype=torch.bool, device=device)

    def __call__(self, *_: object, **__: object) -> Tensor:
        if self._announce:
            self._announce()
            self._announce = None
        return self._never
