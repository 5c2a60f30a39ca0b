"""Turns the steps of a watched run into one result."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from steptime.measurement.observed.setup import Setup
from steptime.spec.case import Case, Custom, Train
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Cell, Result
from steptime.spec.samples import summarise

_MEDIA_INPUTS = ("pixel_values", "pixel_values_videos", "input_features")


class ObservedBatch(NamedTuple):
    """One micro-batch. Its tensors are only read once the step is over, since reading waits for the device."""

    rows: int
    length: int
    mask: torch.Tensor | None
    positions: torch.Tensor | None
    has_media: bool

    @classmethod
    def of(cls, positional: Sequence[Any], inputs: Mapping[str, Any]) -> Self:
        candidates = (inputs.get("input_ids"), inputs.get("inputs_embeds"), *positional[:1])
        rows, length = next(tensor for tensor in candidates if tensor is not None).shape[:2]
        mask, positions = (
            tensor if isinstance(tensor, torch.Tensor) and tensor.ndim == 2 else None
            for tensor in (inputs.get("attention_mask"), inputs.get("position_ids"))
        )
        return cls(rows, length, mask, positions, any(inputs.get(name) is not None for name in _MEDIA_INPUTS))

    @property
    def tokens(self) -> int:
        return self.rows * self.length if self.mask is None else int(self.mask.count_nonzero())

    @property
    def samples(self) -> int:
        """Each packed sample restarts the positions. Padding may sit at position 0 too, but never at 1."""
        if self.positions is None or len(self.positions) != self.rows:
            return self.rows
        return max(self.rows, int((self.positions == 1).sum()))


class ObservedStep(NamedTuple):
    seconds: float
    #: Of each micro-batch.
    rows: tuple[int, ...]
    lengths: tuple[int, ...]
    #: Without padding.
    tokens: int
    samples: int
    has_media: bool

    @classmethod
    def of(cls, seconds: float, batches: Sequence[ObservedBatch]) -> Self:
        rows, lengths = tuple(batch.rows for batch in batches), tuple(batch.length for batch in batches)
        tokens, samples = sum(batch.tokens for batch in batches), sum(batch.samples for batch in batches)
        return cls(seconds, rows, lengths, tokens, samples, any(batch.has_media for batch in batches))


def observed_result(
    setup: Setup, steps: Sequence[ObservedStep], warmup: int, peak_bytes: int | None, overrides: Mapping[str, Any]
) -> Result:
    """An epoch's last step may be short of samples, so only steps of the fullest shape count."""
    if len(steps) <= warmup:
        raise SteptimeError(f"the run ended within its {warmup} warm-up steps")
    shape = max((step.rows for step in steps), key=sum)
    if not shape:
        raise SteptimeError("the trainer never called the model itself, so its batches could not be seen")
    timed = [step for step in steps[warmup:] if step.rows == shape]
    if not timed:
        raise SteptimeError("no step after warm-up had a whole batch")

    sizes = _shape_fields(timed)
    if setup.fields.get("objective") == "dpo":
        # A pair is two rows.
        sizes["batch"] //= 2
    case = Train(**setup.fields | sizes | dict(overrides))
    times = [step.seconds * 1e3 for step in timed]
    # Ranks draw from the same shuffled data, so each sees as many tokens on average.
    rates = [step.tokens * case.gpus / step.seconds for step in timed]
    metrics = summarise("step_ms", times) | summarise("tokens_per_s", rates)
    if peak_bytes:
        metrics["peak_memory_bytes"] = peak_bytes
    unmodelled = [*setup.unmodelled, *(["images or audio"] if any(step.has_media for step in timed) else [])]
    tags: dict[str, Cell] = {"recorded_by": "callback", "steps": len(timed)}
    positions = sum(rows * length for step in timed for rows, length in zip(step.rows, step.lengths, strict=True))
    tags["padding_share"] = 1 - sum(step.tokens for step in timed) / positions
    tags["padded_seq"] = positions / sum(sum(step.rows) for step in timed)
    return Result(
        _tracked_only(case) if unmodelled else case,
        "measured",
        metrics=metrics,
        fits=True,
        warnings=(f"Not modelled, so not used to calibrate: {', '.join(unmodelled)}.",) if unmodelled else (),
        samples={"step_ms": times},
        versions=setup.versions,
        tags=tags,
    )


def _shape_fields(steps: Sequence[ObservedStep]) -> dict[str, Any]:
    seq = max(length for step in steps for length in step.lengths)
    rows, samples = sum(sum(step.rows) for step in steps), sum(step.samples for step in steps)
    fields: dict[str, Any] = {"batch": max(steps[0].rows), "accumulation": len(steps[0].rows), "seq": seq}
    if (mean := sum(step.tokens for step in steps) / samples) < seq:
        fields["mean_seq"] = max(1, round(mean))
    if samples > rows:
        # Packed rows are all work, however full, so their mean length describes them better than their longest.
        seq = round(statistics.fmean(length for step in steps for length in step.lengths))
        fields |= {"packing": True, "seq": seq}
    return fields


def _tracked_only(case: Train) -> Case:
    """A run that the fields misdescribe would bend a calibration, but it can still be compared with itself."""
    name = case.name or f"train {case.model} {case.method} {case.batch}x{case.seq}x{case.accumulation}"
    return Custom(name=name, device=case.device, host=case.host, gpus=case.gpus, precision=case.precision)
