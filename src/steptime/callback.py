"""A Trainer callback that stores the step time and peak memory of a real run, and where its other time goes."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from steptime.measurement.provenance import Provenance
from steptime.spec.errors import SteptimeError, require_extra
from steptime.spec.paths import PathLike

require_extra("measure", "torch", "transformers", "accelerate", "psutil")

import torch  # noqa: E402
from transformers import TrainerCallback  # noqa: E402

from steptime.dryrun.recording import DRY_RUN_VARIABLE  # noqa: E402
from steptime.measurement import environment  # noqa: E402
from steptime.measurement.nvml import GpuWatch  # noqa: E402
from steptime.measurement.observed.pauses import Pauses  # noqa: E402
from steptime.measurement.observed.peak import PeakMemory  # noqa: E402
from steptime.measurement.observed.recording import ObservedBatch, ObservedStep, observed_result  # noqa: E402
from steptime.measurement.observed.setup import Setup, describe_setup  # noqa: E402
from steptime.measurement.observed.surroundings import surroundings  # noqa: E402
from steptime.reporting.run_summary import run_summary  # noqa: E402
from steptime.spec.case import Train  # noqa: E402
from steptime.spec.result import Result  # noqa: E402
from steptime.store import Store  # noqa: E402

_log = logging.getLogger("steptime")


class SteptimeCallback(TrainerCallback):  # type: ignore[misc]
    """Times `steps` optimizer steps after the first `warmup`, stores one result, and then does nothing more.

    A shorter run is stored when it ends, and a summary is printed then. `fields` override what is read from the run,
    such as `host` or `name`. Once training has begun, a fault in here is logged and never raised.
    """

    def __init__(self, store: PathLike | None = None, *, warmup: int = 2, steps: int = 100, **fields: Any) -> None:
        if warmup < 0 or steps < 1:
            raise SteptimeError(f"warmup must be at least 0 and steps at least 1, not {warmup} and {steps}")
        # A misspelt field should stop the script now, not lose the result hours later.
        Train(model="any", seq=10**9).replace(**fields)
        self._store, self._warmup, self._wanted, self._fields = Store(store), warmup, steps, fields
        #: The latest run's result, even if the store refused it.
        self.result: Result | None = None
        self._hook: Any = None
        self._setup: Setup | None = None
        self._steps: list[ObservedStep] = []
        self._batches: list[ObservedBatch] = []
        self._started: float | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        with self._guard():
            self._detach()
            self.result, self._steps = None, []
            # A dry run's times mean nothing.
            if state.is_world_process_zero and DRY_RUN_VARIABLE not in os.environ:
                self._setup = describe_setup(args, trainer["model"], trainer["optimizer"], self._fields.get("model"))
                self._memory = PeakMemory(args.device.type, trainer["model"], trainer["optimizer"])
                self._pauses, self._gpu, self._provenance = Pauses(), GpuWatch.at_hand(), Provenance()
                # A compiled model would otherwise trace the hook, and recompile as its list grows.
                hook = torch.compiler.disable(self._see_batch)  # type: ignore[no-untyped-call]
                self._hook = trainer["model"].register_forward_pre_hook(hook, with_kwargs=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._hook:
            with self._guard():
                environment.synchronize()
                self._pauses.next_step()
                self._memory.begin(untimed=len(self._steps) == self._warmup - 1)
                self._batches, self._started = [], time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        """Trainer logs, evaluates, saves and loads data after this call, so none of that is in `step_ms`."""
        if self._hook and self._started is not None:
            with self._guard():
                environment.synchronize()
                seconds, self._started = time.perf_counter() - self._started, None
                self._memory.end()
                self._steps.append(ObservedStep.of(seconds, self._batches))
                if len(self._steps) >= self._warmup + self._wanted:
                    self._record(args, state)
                elif len(self._steps) >= self._warmup:
                    self._gpu()
                    self._pauses.start()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **trainer: Any) -> None:
        if self._hook:
            # An evaluation logs its metrics before it says that it has ended.
            evaluated = any(str(name).startswith("eval_") for name in logs or ())
            self._pauses.ended("evaluating" if evaluated else "logging")

    def on_evaluate(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._hook:
            self._pauses.ended("evaluating")

    def on_save(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._hook:
            self._pauses.ended("saving")

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if self._hook:
            with self._guard():
                self._record(args, state)
        if self.result:
            print(run_summary(self.result), file=sys.stderr)

    def _see_batch(self, model: Any, positional: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        # Generating, and scoring as a reference, also call the model, without gradients.
        if self._started is not None and model.training and torch.is_grad_enabled():
            with self._guard():
                self._batches.append(ObservedBatch.of(positional, inputs))

    def _record(self, args: Any, state: Any) -> None:
        self._detach()
        assert self._setup is not None
        self.result = observed_result(self._setup, self._steps, self._warmup, self._memory.peak_bytes, self._fields)
        self.result.tags |= self._pauses.tags(args, state) | surroundings(args)
        self._gpu.annotate(self.result, self.result.metrics["step_ms"] / 1e3)
        # One rank's power, pauses included, is not a step's energy.
        self.result.metrics.pop("energy_j", None)
        self._store.add([self._provenance.stamp(self.result)])

    def _detach(self) -> None:
        if self._hook:
            self._hook.remove()
            self._memory.close()
        self._hook, self._started, self._batches = None, None, []

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._detach()
            _log.warning("steptime stored nothing, and training goes on: %s", error)
