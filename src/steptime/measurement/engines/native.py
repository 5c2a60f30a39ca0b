"""Measuring steptime's own decoder."""

from typing import TYPE_CHECKING

from steptime.measurement.engines.runner import GenerationRunner
from steptime.spec.case import Generate
from steptime.spec.result import Result

if TYPE_CHECKING:
    from steptime.measurement.timer import Rule
    from steptime.measurement.trace.subjects import Subject


def _measure(case: Generate, rule: "Rule", real_weights: bool) -> Result:
    from steptime.measurement.native import measure_native

    return measure_native(case, rule, real_weights=real_weights)


def _trace_subject(case: Generate, layers: int | None) -> "Subject":
    from steptime.measurement.trace.subjects import native_subject

    return native_subject(case)


RUNNER = GenerationRunner(
    _measure,
    _trace_subject,
    layers_refusal="the native engine loads whole models; drop --layers, or use engine transformers",
    trace_notes=("Decoding ran kernel by kernel to be traced; the engine itself replays a recorded step.",),
)
