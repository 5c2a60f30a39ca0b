"""Peak memory inside the steps of a run that is someone else's, whose own counters must not be disturbed."""

from typing import Any

import torch

from steptime.measurement.memory import CpuTensorPeak
from steptime.measurement.optimizers import state_tensors


class PeakMemory:
    """CUDA's counter is reset once, to forget loading, and then only read, since the user's logging reads it too.

    So a peak counts when it rose during a step, and one that evaluation set does not. A CPU has no such counter, and
    there one untimed step is profiled.
    """

    def __init__(self, device_type: str, model: Any, optimizer: Any) -> None:
        self._device_type, self._model, self._optimizer = device_type, model, optimizer
        self._before = 0
        self._on_cpu: CpuTensorPeak | None = None
        self.peak_bytes: int | None = None
        if device_type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def begin(self, *, untimed: bool) -> None:
        if self._device_type == "cuda":
            self._before = torch.cuda.max_memory_allocated()
        elif self._device_type == "cpu" and untimed and not torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
            self._on_cpu = CpuTensorPeak([*self._model.parameters(), *state_tensors(self._optimizer)])

    def end(self) -> None:
        if self._device_type == "cuda" and (peak := torch.cuda.max_memory_allocated()) > self._before:
            self.peak_bytes = peak
        self.close()

    def close(self) -> None:
        on_cpu, self._on_cpu = self._on_cpu, None
        if on_cpu:
            self.peak_bytes = on_cpu.stop()
