"""Lower bounds on a training job's GPU-hours on one device, which spare a search most of its grid."""

from collections.abc import Sequence

from steptime.planning.training_grid import Checkpointing
from steptime.prediction.job import Job, prepare
from steptime.prediction.predictor import predict_jobs
from steptime.prediction.profile import Profile
from steptime.spec.case import Train
from steptime.spec.device import device_of
from steptime.spec.dtypes import PRECISIONS


class LeastGpuHours:
    """A rough bound that costs little, and closer ones that are predicted when they are first asked for."""

    def __init__(self, start: Train, batches: Sequence[int], profile: Profile) -> None:
        """Raises `SteptimeError` if the device cannot run the job."""
        self.start, self._batches, self._profile = start, batches, profile
        self._device = device_of(start)
        self._of_passes: dict[Checkpointing, dict[int, float]] = {}
        job = self._passes_alone(batches[0], start.checkpointing)
        case, graph = job.case, job.graph
        assert isinstance(case, Train)
        peak_flops = self._device.peak_flops(graph.fastest_matmul or PRECISIONS[case.precision].matmul)
        #: The model's FLOPs at the datasheet's rate.
        self.at_peak = (case.job_tokens or 0) / graph.tokens * graph.model_flops / peak_flops / 3600

    def of_passes(self, checkpointing: Checkpointing) -> dict[int, float]:
        """For each micro-batch, the job's passes alone on one GPU. Updates and transfers only add."""
        if self.start.method == "qlora" or self.start.gpus > 1:
            # Sharding changes QLoRA's kernels, and some jobs cannot run on one GPU. Only the datasheet's bound is sure.
            return dict.fromkeys(self._batches, self.at_peak)
        if checkpointing not in self._of_passes:
            probes = predict_jobs([self._passes_alone(batch, checkpointing) for batch in self._batches], self._profile)
            # A fit may find that kernels run faster on several GPUs than on one.
            gain = min(self._profile.constants(self._device, self.start.host)["slowest_gpu_ratio"], 1)
            hours = (probe.metrics["hours"] * gain for probe in probes)
            self._of_passes[checkpointing] = dict(zip(self._batches, hours, strict=True))
        return self._of_passes[checkpointing]

    def _passes_alone(self, batch: int, checkpointing: Checkpointing) -> Job:
        phase = "forward" if self.start.phase == "forward" else "forward-backward"
        case = self.start.replace(batch=batch, checkpointing=checkpointing, phase=phase, offload="none")
        return prepare(case, self._device)
