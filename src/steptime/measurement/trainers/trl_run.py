"""Times the steps of a TRL trainer from inside its own loop."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback

from steptime.measurement import ranks
from steptime.measurement.environment import synchronize, torch_device
from steptime.measurement.memory import CpuTensorPeak
from steptime.measurement.optimizers import local, state_tensors
from steptime.measurement.timer import Rule, Timing, collecting
from steptime.measurement.train import attention_backend
from steptime.measurement.trainers.loop_run import diverged, training_result
from steptime.measurement.trainers.trl_build import build_model, build_trainer
from steptime.measurement.trainers.trl_data import ShorteningCollator, row_lengths
from steptime.measurement.watch import Watch
from steptime.spec.case import Train
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result


def measure_trl(case: Train, rule: Rule, real_weights: bool) -> Result:
    watch = Watch()
    model = build_model(case, real_weights)
    with tempfile.TemporaryDirectory(prefix="steptime-") as folder, attention_backend(case):
        trainer = build_trainer(case, model, folder)
        timer = _StepTimer(trainer, case, watch.lengthen(rule), watch)
        if case.objective == "grpo":
            model.generate = timer.timed(model.generate)
        trainer.add_callback(timer)
        trainer.train()
        if case.eval_batch:
            trainer.evaluate()
    peak = timer.cpu_peak.stop() if timer.cpu_peak else None
    assert timer.timing
    result = training_result(case, timer.timing, _step_tokens(case), load_architecture(case.model).params)
    watch.annotate(result, timer.timing, peak)
    # Trainer hides a loss that is not finite from its logs, but the weights show it.
    finite = all(local(weight).isfinite().all() for weight in model.parameters() if weight.requires_grad)
    return diverged(case) if ranks.largest(float(not finite)) else result


def _step_tokens(case: Train) -> int:
    if case.objective == "grpo":
        assert case.rollouts
        return case.rollouts * case.seq
    return case.gpus * case.accumulation * case.sample_sequences * sum(row_lengths(case))


class _StepTimer(TrainerCallback):  # type: ignore[misc]
    """An epoch is one step of the case. Once the timer has enough of them, a last one at the cap sets the peak memory.

    As in `SteptimeCallback`, loading data and logging lie outside the timed region.
    """

    def __init__(self, trainer: Any, case: Train, rule: Rule, watch: Watch) -> None:
        self._trainer, self._collator = trainer, None
        if case.mean_seq and not case.packing:
            trainer.data_collator = self._collator = ShorteningCollator(trainer.data_collator, case)
        self._collector = collecting(rule, agree=ranks.agree, watch=watch)
        next(self._collector)
        self._started = self._step_s = self._generation_s = 0.0
        self.timing: Timing | None = None
        self.cpu_peak: CpuTensorPeak | None = None

    def timed(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        def timed_generate(*arguments: Any, **options: Any) -> Any:
            start = _when_idle()
            output = generate(*arguments, **options)
            self._generation_s += _when_idle() - start
            return output

        return timed_generate

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ranks.barrier()
        self._started = _when_idle()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step_s += _when_idle() - self._started

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.timing:
            control.should_training_stop = True
            return
        try:
            self._collector.send((self._generation_s, self._step_s - self._generation_s))
        except StopIteration as done:
            self.timing = done.value
            self._prepare_last_step()
        self._step_s = self._generation_s = 0.0

    def _prepare_last_step(self) -> None:
        if self._collator:
            self._collator.at_cap = True
        if torch_device() == "cpu":
            self.cpu_peak = CpuTensorPeak(resident_tensors(self._trainer))


def resident_tensors(trainer: Any) -> list[torch.Tensor]:
    """What a trainer keeps between steps."""
    held = [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
    weights = [tensor for model in held for tensor in (*model.parameters(), *model.buffers())]
    return [*weights, *state_tensors(trainer.optimizer)]


def _when_idle() -> float:
    synchronize()
    return time.perf_counter()
