"""Measuring transformers' generate()."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from steptime.measurement.engines.runner import GenerationRunner
from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.result import Result

if TYPE_CHECKING:
    from steptime.measurement.timer import Rule
    from steptime.measurement.trace.subjects import Subject


def _measure(case: Generate, rule: "Rule", real_weights: bool) -> Result:
    from steptime.measurement.generate import measure_generation

    return measure_generation(case, rule, real_weights)


def _trace_subject(case: Generate, layers: int | None) -> "Subject":
    from steptime.measurement.trace.subjects import transformers_subject

    return transformers_subject(case, layers)


def _refusals(case: Generate, architecture: Architecture) -> Iterator[str]:
    if case.gpus > 1:
        yield "tensor parallelism is predicted only; measure generation with gpus 1"
    if case.quantization not in (None, "none", "int8", "int4"):
        yield f"quantization {case.quantization} is predicted only; use none, int8 or int4"
    if case.quantization is None and architecture.quantization:
        yield f"{case.model}'s {architecture.quantization} weights cannot be run; set quantization none, int8 or int4"
    if case.kv_dtype not in (None, weights := PRECISIONS[case.precision].weights):
        yield f"kv_dtype {case.kv_dtype} cannot be measured, since transformers caches in {weights}; leave it out"
    if 0 < architecture.learned_positions < case.prompt + case.new_tokens - 1:
        yield f"{case.model} has only {architecture.learned_positions} learned positions; lower prompt or new_tokens"


RUNNER = GenerationRunner(_measure, _trace_subject, _refusals, bitsandbytes_formats=("int8", "int4"))
