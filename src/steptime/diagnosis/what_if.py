"""Asks the predictor what a run's step should take, and what other settings would gain."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from steptime.prediction.explain import explain_job
from steptime.prediction.job import prepare
from steptime.prediction.memory import verdict
from steptime.prediction.predictor import predict_jobs
from steptime.prediction.profile import Profile
from steptime.spec.case import Train
from steptime.spec.device import Device
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

_BATCH_MULTIPLES = (2, 4, 8, 16, 32, 64)
# A batch is large enough once its time for each token is within this factor of the best batch's.
_NEAR_THE_BEST = 1.05
_MIN_SAVING = 0.05


class SettingTrial(NamedTuple):
    changes: dict[str, Any]
    #: The share of the step's time for each token that it saves.
    saving: float


class WhatIf:
    """Gains are ratios of two predictions, so an error that both share cancels."""

    def __init__(self, case: Train, device: Device, profile: Profile) -> None:
        self._device, self._profile = device, profile
        self._job = prepare(case, device)
        assert isinstance(self._job.case, Train)
        self.case = self._job.case
        self.predicted: Result = predict_jobs([self._job], profile)[0]

    def share_of(self, group: str) -> float:
        """Of the predicted step: operators, communication or host."""
        parts = explain_job(self._job, self._profile).time
        return sum(part.time_us for part in parts if part.group == group) / sum(part.time_us for part in parts)

    def trial(self, **changes: Any) -> SettingTrial | None:
        """None if the changed case cannot run, or does not fit with room to spare."""
        try:
            job = prepare(self.case.replace(**changes), self._device)
        except SteptimeError:
            return None
        if not (memory := verdict(job)).fits or memory.narrow:
            return None
        rate = predict_jobs([job], self._profile)[0].metrics["tokens_per_s"]
        return SettingTrial(changes, 1 - self.predicted.metrics["tokens_per_s"] / rate)

    def larger_batches(self) -> list[SettingTrial]:
        """The smallest that gains nearly all there is, and before it one that keeps a step's samples, if any does."""
        batch, accumulation, trials = self.case.batch, self.case.accumulation, []
        for multiple in sorted({*_BATCH_MULTIPLES, accumulation} - {1}):
            fewer = {"accumulation": max(accumulation // multiple, 1)} if accumulation > 1 else {}
            if (trial := self.trial(batch=batch * multiple, **fewer)) is None:
                break
            trials.append(trial)
        same_step = [trial for trial in trials if self.keeps_samples(trial)]
        chosen = [_smallest_near_best(group) for group in (same_step, trials) if group]
        return [trial for place, trial in enumerate(chosen) if trial.saving > 0 and trial not in chosen[:place]]

    def keeps_samples(self, trial: SettingTrial) -> bool:
        changed = self.case.replace(**trial.changes)
        return changed.batch * changed.accumulation == self.case.batch * self.case.accumulation

    def faster_settings(self) -> list[SettingTrial]:
        trials = (self.trial(**changes) for changes in self._other_settings())
        return [trial for trial in trials if trial and trial.saving >= _MIN_SAVING]

    def _other_settings(self) -> Iterator[dict[str, Any]]:
        case = self.case
        if case.checkpointing:
            yield {"checkpointing": False}
        if case.optimizer == "adamw":
            yield {"optimizer": "adamw-fused"}
        if case.attention == "eager":
            yield {"attention": "sdpa"}
        if case.precision in ("fp32", "tf32") and self._device.type == "gpu":
            yield {"precision": "amp-bf16" if self._device.supports("bf16") else "amp-fp16"}
        if case.offload != "none":
            yield {"offload": "none"}
        if case.gpus > 1 and case.sharding != "ddp":
            yield {"sharding": "ddp"}
        if case.gpus > 1 and case.sharding == "zero3":
            yield {"sharding": "zero2"}


def _smallest_near_best(trials: list[SettingTrial]) -> SettingTrial:
    best = max(trial.saving for trial in trials)
    return next(trial for trial in trials if 1 - trial.saving <= _NEAR_THE_BEST * (1 - best))
