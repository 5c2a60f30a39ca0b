"""Diagnoses a run from its step time, and from what the Trainer callback recorded around its steps."""

from math import ceil

from steptime.diagnosis import findings
from steptime.diagnosis.advice import PROFILE_IT, batch_advice, more_workers, setting_advice
from steptime.diagnosis.findings import Advice, Cause, Diagnosis, ranked_causes, ranked_changes, speedup
from steptime.diagnosis.spelling import spell
from steptime.diagnosis.what_if import WhatIf
from steptime.prediction.profile import Profile
from steptime.spec.case import Train
from steptime.spec.device import Device, device_of
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result

_PAUSES = (findings.LOGGING, findings.EVALUATING, findings.SAVING)
# Pauses are spaced out until they take this share of the run, and at least tenfold.
_WANTED_PAUSE_SHARE = 0.01
# No run needs a checkpoint or an evaluation in every step, so even a small cost is named.
_EVERY_STEP_SHARE = 0.005
# A CPU's cache and cores are not probed. They matter little to a ratio of two predictions.
_PROBED_CPU = {"type": "cpu", "generation": "cpu", "sms": 1, "l2_mb": 16}


def diagnose_run(run: Result, subject: str, profile: Profile) -> Diagnosis:
    return _RunDiagnoser(run, profile).diagnosis(subject)


class _RunDiagnoser:
    """Takes the measured time apart in order: the time between steps, then padding, then what is predicted."""

    def __init__(self, run: Result, profile: Profile) -> None:
        self._run, self._tool = run, str(run.tags.get("tool") or "")
        self._step_ms = run.metrics.get("step_ms_mean", run.metrics["step_ms"])
        between = {findings.DATA: "data_wait_ms", **{pause: f"{pause}_ms" for pause in _PAUSES}}
        self._parts = {"step": self._step_ms} | {
            part: self._number(tag) for part, tag in between.items() if tag in run.tags
        }
        self._whole_ms = sum(self._parts.values())
        self._causes: list[Cause] = []
        self._changes: list[Advice] = []
        self._notes = list(run.warnings)
        self._probed = False
        self._what_if = self._predictor(profile)

    def diagnosis(self, subject: str) -> Diagnosis:
        self._between_steps()
        excess_ms = self._excess_ms()
        unexplained_ms = excess_ms - self._slowed_device(excess_ms)
        expected_ms = self._step_ms - excess_ms
        padding_ms = self._padding(expected_ms)
        if self._what_if:
            self._predicted_costs(self._what_if, expected_ms - padding_ms)
        causes = ranked_causes(self._causes, self._whole_ms - unexplained_ms)
        if self._what_if:
            found = {cause.name for cause in causes}
            self._changes += setting_advice(self._what_if, self._tool, expected_ms, self._whole_ms, found)
        self._say_what_to_record(unexplained_ms)
        return Diagnosis(
            subject=subject,
            measured_ms=self._whole_ms,
            parts=self._parts,
            predicted=self._what_if.predicted if self._what_if else None,
            causes=causes,
            changes=ranked_changes(self._changes, causes),
            unexplained_ms=unexplained_ms,
            notes=tuple(self._notes),
        )

    def _number(self, tag: str) -> float:
        value = self._run.tags.get(tag) or 0
        try:
            return max(float(value), 0)
        except ValueError:
            raise SteptimeError(f"the run's {tag} should be a number, not {value!r}") from None

    def _predictor(self, profile: Profile) -> WhatIf | None:
        case = self._run.case
        if not isinstance(case, Train):
            self._notes.append("The run cannot be predicted, so only measured causes are found.")
            return None
        if (padded := round(self._number("padded_seq"))) and not case.packing:
            case = case.replace(seq=padded, mean_seq=None)
        try:
            return WhatIf(case, self._device(case), profile)
        except SteptimeError as error:
            self._notes.append(f"The run cannot be predicted, so only measured causes are found: {error}")
            return None

    def _device(self, case: Train) -> Device:
        try:
            return device_of(case)
        except SteptimeError:
            if not self._number("probe_tflops"):
                raise
        self._probed = True
        self._notes.append(
            "This CPU is not calibrated, so the prediction is rough. Run `steptime calibrate` to fix that."
        )
        rates = dict.fromkeys(("fp32_tflops", "bf16_tflops", "fp16_tflops"), self._number("probe_tflops"))
        figures = {"memory_gbps": self._number("probe_gbps"), "memory_mib": round(self._number("probe_memory_mib"))}
        return Device.model_validate({"name": case.device, **_PROBED_CPU, **rates, **figures})

    def _between_steps(self) -> None:
        if wait_ms := self._parts.get(findings.DATA):
            workers = round(self._number("loader_workers"))
            evidence = (
                f"Measured before each step, with {workers} loader workers. A slow callback would count here too."
            )
            self._causes.append(Cause(findings.DATA, wait_ms, evidence))
            self._changes.append(more_workers(self._tool, wait_ms, self._whole_ms, workers))
        for pause in _PAUSES:
            if pause_ms := self._parts.get(pause):
                every = max(self._number(f"{pause}_every"), 1)
                often = "every step" if every < 1.5 else f"every {every:.0f} steps"
                usual = _EVERY_STEP_SHARE if every == 1 and pause != findings.LOGGING else None
                self._causes.append(Cause(pause, pause_ms, f"Measured: {pause_ms * every:,.0f} ms, {often}.", usual))
                spacing = pause_ms / (_WANTED_PAUSE_SHARE * (self._whole_ms - pause_ms))
                wanted = _rounded_up(every * max(spacing, 10))
                gain = speedup(self._whole_ms, pause_ms * (1 - every / wanted))
                self._changes.append(Advice(spell(self._tool, {pause: wanted}), gain, pause))

    def _excess_ms(self) -> float:
        """Time beyond the prediction, if the step is slower than its whole interval."""
        if not self._what_if or self._probed:
            return 0
        metrics = self._what_if.predicted.metrics
        if self._step_ms < metrics["step_ms_low"]:
            self._notes.append("The step is faster than predicted. Check that the fields describe the run.")
        return self._step_ms - metrics["step_ms"] if self._step_ms > metrics["step_ms_high"] else 0

    def _slowed_device(self, excess_ms: float) -> float:
        """The part of `excess_ms` that the GPU's own reports account for."""
        # A healthy card meets its power cap, and the prediction allows for that.
        reasons = set(str(self._run.tags.get("throttled") or "no").split("+")) - {"no", "power-cap"}
        others = round(self._number("other_gpu_processes"))
        if not (reasons or others) or not self._what_if:
            return 0
        lost_ms = max(self._step_ms - self._what_if.predicted.metrics["step_ms"], 0)
        if reasons:
            evidence = f"The GPU reported throttling ({', '.join(sorted(reasons))}), and ran slower than predicted."
            fix = "check the GPU's cooling and power supply, or move to another"
        else:
            evidence, fix = f"{others} other process(es) held the GPU.", "stop the other processes on this GPU"
        self._causes.append(Cause(findings.THROTTLING, lost_ms, evidence))
        self._changes.append(Advice(fix, speedup(self._whole_ms, lost_ms), findings.THROTTLING))
        return excess_ms

    def _padding(self, step_ms: float) -> float:
        share, evidence = self._number("padding_share"), "of the positions in its batches are padding"
        what_if = self._what_if
        if "padding_share" not in self._run.tags and what_if and what_if.case.mean_seq and not what_if.case.packing:
            # Rows of the mean length hold the same tokens and no padding.
            exact = what_if.trial(seq=max(round(what_if.case.mean_seq), 1), mean_seq=None)
            share, evidence = max(exact.saving, 0) if exact else 0, "of the step is predicted to go on padding"
        self._causes.append(Cause(findings.PADDING, share * step_ms, f"{share:.0%} {evidence}."))
        caveat = "The gain assumes rows as long as now, full of real tokens. Use flash attention to keep samples apart."
        gain = speedup(self._whole_ms, share * self._step_ms)
        self._changes.append(Advice(spell(self._tool, {"packing": True}), gain, findings.PADDING, caveat))
        return share * step_ms

    def _predicted_costs(self, what_if: WhatIf, step_ms: float) -> None:
        case, cause = what_if.case, findings.SMALL_BATCH
        transfers = what_if.share_of("communication")
        evidence = f"Predicted: {transfers:.0%} of the step is transfers that compute does not hide."
        self._causes.append(Cause(findings.COMMUNICATION, transfers * step_ms, evidence))
        saving = max((trial.saving for trial in what_if.larger_batches()), default=0)
        if transfers > saving / 2:
            # A larger batch then helps mostly by giving the transfers more compute to hide behind.
            cause = findings.COMMUNICATION
        else:
            evidence = (
                f"Predicted: with {case.batch} x {case.seq} tokens in a pass, {saving:.0%} of the step is fixed cost,"
                " such as launching kernels and updating the weights."
            )
            self._causes.append(Cause(cause, saving * step_ms, evidence))
        self._changes += batch_advice(what_if, self._tool, step_ms, self._whole_ms, cause)

    def _say_what_to_record(self, unexplained_ms: float) -> None:
        watched = findings.DATA in self._parts
        if not watched:
            self._notes.append(
                "Nothing says how long the run waited for data, logged, evaluated or saved. To record those and its"
                " padding, add steptime.SteptimeCallback() to the Trainer's callbacks."
            )
        if unexplained_ms:
            suspects = ["the host", "synchronisation", *(["communication"] if self._run.case.gpus > 1 else [])]
            self._notes.append(
                f"A step time cannot tell {', '.join(suspects)} and slow kernels apart. To do so, {PROFILE_IT}."
            )


def _rounded_up(steps: float) -> int:
    """To one significant digit."""
    scale = 10 ** (len(str(ceil(steps))) - 1)
    return int(ceil(steps / scale) * scale)
