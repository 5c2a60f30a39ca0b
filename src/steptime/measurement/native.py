"""Measures generation on the native engine, once its logits agree with the reference operators'."""

from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor

from steptime.measurement.environment import synchronize, torch_device
from steptime.measurement.memory import cpu_tensor_peak
from steptime.measurement.summary import generation_result
from steptime.measurement.timer import Rule, time_generation
from steptime.measurement.watch import Watch
from steptime.runtime.check import DTYPES
from steptime.runtime.native.check import check_logits
from steptime.runtime.native.checkpoint import Checkpoint, RandomCheckpoint
from steptime.runtime.native.config import decoder_config
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.files import find_model
from steptime.runtime.native.kernels import choose
from steptime.runtime.native.perplexity import perplexity
from steptime.runtime.native.tokenizer import Tokenizer
from steptime.runtime.native.weights import Quantization, load_model
from steptime.runtime.registry import load_backend
from steptime.spec.case import Generate
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError
from steptime.spec.models.load import load_architecture, load_config
from steptime.spec.result import Result

# The second step reads what the first one wrote, and so catches a replay that does not advance.
CHECKED_STEPS = 2


class NativeGeneration:
    """Call it to generate exactly `new_tokens` for each prompt. It does not wait for the device."""

    def __init__(self, case: Generate, *, real_weights: bool = False) -> None:
        self.case, self.device = case, torch.device(torch_device())
        self.files = find_model(case.model) if real_weights else None
        config = self.files.config if self.files else decoder_config(load_config(case.model))
        dtype, quantization = _formats(case)
        choose(case.backend, self.device, compile=case.compile)  # refuses a bad choice before the long load
        if self.device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = False
        checkpoint: Checkpoint = self.files.checkpoint() if self.files else RandomCheckpoint(self.device)
        model = load_model(config, checkpoint, self.device, dtype, quantization)
        capacity = case.max_len or case.prompt + case.new_tokens
        self.engine = NativeEngine(model, case.batch, capacity, backend=case.backend, compile=case.compile)
        self.params = load_architecture(case.model).params
        self._random = torch.Generator().manual_seed(0)
        self.load_batches()

    def load_batches(self) -> None:
        """Draw fresh random prompts for the next call."""
        shape = (self.case.batch, self.case.prompt)
        self.prompts = torch.randint(self.engine.model.config.vocab, shape, generator=self._random)

    def __call__(self, first_token: Callable[[], None] = lambda: None) -> None:
        self.engine.prefill(self.prompts)
        first_token()
        for _ in range(self.case.new_tokens - 1):
            self.engine.step()

    def tensors(self) -> list[Tensor]:
        """What stays in memory between calls."""
        cache = self.engine.cache
        return [*self.engine.model.tensors, *cache.keys, *cache.values, cache.cos, cache.sin]


def measure_native(case: Generate, rule: Rule, *, real_weights: bool = False) -> Result:
    watch = Watch()
    run = NativeGeneration(case, real_weights=real_weights)
    engine = run.engine
    check = check_logits(engine, run.prompts, min(CHECKED_STEPS, case.new_tokens - 1))
    if check.fault:
        result = Result(case, "measured", "failed", message=check.fault)
    elif simulated := [name for name in engine.choice.backends if load_backend(name).simulated(run.device)]:
        warning = f"Backend {simulated[0]} is only simulated on this device, so it was checked and not timed."
        result = Result(case, "measured", warnings=(warning,))
    else:
        result = _timed(run, rule, watch)
    result.metrics |= {"checks": len(check.errors), "checks_passed": check.passed, "params": run.params}
    result.tags |= {"decode_step": engine.mode, "gemv_backend": engine.choice.decode[_gemv_name(case)]}
    if engine.choice.warning:
        result.warnings += (engine.choice.warning,)
    if "ttft_ms" in result.metrics and case.quantization in ("int8", "int4"):
        _add_perplexity(result, run)
    return result


def _formats(case: Generate) -> tuple[torch.dtype, Quantization]:
    if case.gpus > 1:
        raise SteptimeError("the native engine runs on one device; use gpus 1")
    if case.precision not in DTYPES:
        raise SteptimeError(f"the native engine runs in fp32, bf16 or fp16, not in {case.precision}")
    if case.kv_dtype not in (None, PRECISIONS[case.precision].activations):
        raise SteptimeError(f"the native engine's cache is in its precision, {case.precision}; leave kv_dtype out")
    if case.quantization is None and (stored := load_architecture(case.model).quantization):
        raise SteptimeError(f"{case.model}'s {stored} weights cannot be run; set quantization none, int8 or int4")
    for weights in get_args(Quantization):
        if weights == (case.quantization or "none"):
            return DTYPES[case.precision], weights
    raise SteptimeError(f"the native engine has no {case.quantization} weights; use quantization none, int8 or int4")


def _gemv_name(case: Generate) -> str:
    return f"gemv_{case.quantization}" if case.quantization in ("int8", "int4") else "gemv"


def _timed(run: NativeGeneration, rule: Rule, watch: Watch) -> Result:
    if run.device.type == "cuda":
        torch.cuda.empty_cache()  # the reference's fp32 temporaries are not the engine's
    timing = time_generation(run, watch.lengthen(rule), sync=synchronize, before=run.load_batches, watch=watch)
    result = generation_result(run.case, timing)
    if run.case.compile:
        result.metrics["compile_ms"] = run.engine.record_s * 1e3
    if result.tpot_ms:
        result.metrics["gbps"] = run.engine.model.bytes_per_step / result.tpot_ms / 1e6
    prefill_peak = None
    if run.device.type == "cpu":
        prefill_peak = cpu_tensor_peak(lambda: run.engine.prefill(run.prompts), run.tensors())
    watch.annotate(result, timing, prefill_peak)
    return result


def _add_perplexity(result: Result, run: NativeGeneration) -> None:
    """Last, since the unquantised weights would raise the peak memory."""
    if not (files := run.files):
        return
    model = run.engine.model
    try:
        tokenizer = Tokenizer(files.folder)
        result.metrics["perplexity"] = perplexity(model, tokenizer)
        unquantised = load_model(files.config, files.checkpoint(), model.device, model.dtype)
        result.metrics["perplexity_change"] = result.metrics["perplexity"] / perplexity(unquantised, tokenizer) - 1
    except (SteptimeError, torch.OutOfMemoryError) as error:
        reason = error if isinstance(error, SteptimeError) else "the unquantised weights do not fit"
        result.warnings += (f"The change in perplexity is unknown: {reason}.",)
