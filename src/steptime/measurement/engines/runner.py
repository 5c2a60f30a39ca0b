"""What measuring and tracing need to know about a generation engine."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from steptime.spec.architecture import Architecture
from steptime.spec.case import Generate
from steptime.spec.result import Result

if TYPE_CHECKING:
    from steptime.measurement.timer import Rule
    from steptime.measurement.trace.subjects import Subject


class GenerationRunner(NamedTuple):
    """`measure` and `trace_subject` import torch when called. The rest also runs where torch is absent."""

    #: Takes the case, when to stop timing, and whether to load real weights.
    measure: Callable[[Generate, "Rule", bool], Result]
    #: Takes the case, and how many layers to trace or None for all.
    trace_subject: Callable[[Generate, int | None], "Subject"]
    #: Why it cannot run a case, on any hardware.
    refusals: Callable[[Generate, Architecture], Iterable[str]] = lambda case, architecture: ()
    #: The values of `quantization` that it leaves to bitsandbytes.
    bitsandbytes_formats: tuple[str, ...] = ()
    #: Why it cannot trace only some layers, if it cannot.
    layers_refusal: str | None = None
    #: Shown under the trace of a step that is not compiled.
    trace_notes: tuple[str, ...] = ()
    #: Fills in the defaults that measuring it applies.
    settled: Callable[[Generate], Generate] = lambda case: case
