"""What engines for large runs share: fused kernels, fp32 master weights, and a launch cost of their own."""

from collections.abc import Iterator

from steptime.graph.data_parallel import Scheme
from steptime.graph.engines.base import Launching, Remarks, TrainEngine
from steptime.graph.graph import HostWork
from steptime.graph.parallel import Parallelism
from steptime.graph.setup import Kernels, PassSetup, check_flash
from steptime.graph.targets import adapters_of
from steptime.graph.weights import Weights
from steptime.spec.architecture import Architecture
from steptime.spec.case import Train
from steptime.spec.constant import Constant
from steptime.spec.device import Device
from steptime.spec.dtypes import PRECISIONS
from steptime.spec.errors import SteptimeError, either

# Kernel benchmarks last milliseconds. Hours of training on a full node run at whatever its power and cooling allow.
_SHARED_CONSTANTS = (
    Constant("long_job_ratio", "ratio", 1.05, 0.12, "device", "Time of 16-bit matmuls in pre-training against alone."),
    Constant("long_job_fp8_ratio", "ratio", 1, 0.12, "device", "The same in fp8, whose benchmarks were of inference."),
    Constant("training_experts_ratio", "ratio", 1.1, 0.2, "engine", "The same for the grouped matmuls of experts."),
)
_OF_FINE_TUNERS = (
    *("fused_kernels", "fused_lora", "dora", "modules_to_save", "quantization", "quantize_experts"),
    *("sync_each_batch", "optimizer_in_backward"),
)


def pretraining_constants(engine: str, dispatch_us: float) -> tuple[Constant, ...]:
    return (
        *_SHARED_CONSTANTS,
        Constant(f"{engine}_attention_ratio", "ratio", 1.05, 0.2, "engine", "Its attention against the kernel alone."),
        Constant(
            f"{engine}_dispatch_us", "us", dispatch_us, 0.2, "engine", "Host time for each kernel that it launches."
        ),
        Constant(f"{engine}_exposed_share", "share", 0.2, 0.5, "engine", "Of overlapped data-parallel transfers.", 1),
        Constant(f"{engine}_micro_step_us", "us", 500, 0.7, "engine", "Its Python between two micro-batches."),
    )


class PretrainingEngine(TrainEngine):
    #: The values that it can run, of the fields that have several. The first is its default.
    supported: tuple[tuple[str, tuple[str, ...]], ...]
    #: `compile` changes its kernels.
    compiles = False

    def defaults(self, case: Train, architecture: Architecture, device: Device) -> dict[str, object]:
        firsts: dict[str, object] = {field: values[0] for field, values in self.supported}
        return firsts | {"precision": "mixed-bf16", "sequence_parallel": case.tensor_parallel > 1}

    def check(self, case: Train, architecture: Architecture, device: Device) -> None:
        """Raises `SteptimeError` for what it cannot run."""
        for field, values in self.supported:
            if (value := getattr(case, field)) not in values:
                raise SteptimeError(f"{self.name} has no {field} {value}; use {either(values)}")
        for field in _OF_FINE_TUNERS:
            if getattr(case, field):
                raise SteptimeError(f"{self.name} has no {field}; use a fine-tuning engine, such as trl")
        if case.precision.startswith("amp-"):
            raise SteptimeError(f"{self.name} keeps 16-bit weights beside fp32 ones; use mixed-{case.precision[4:]}")
        if case.attention in ("flash", "flash3", "cudnn"):
            check_flash(device, PRECISIONS[case.precision].activations)

    def kernels(self, case: Train, device: Device) -> Kernels:
        raise NotImplementedError

    def setup(self, case: Train, architecture: Architecture, device: Device, scheme: Scheme) -> PassSetup:
        self.check(case, architecture, device)
        formats, adapters = PRECISIONS[case.precision], None
        if case.method == "lora":
            dropout = case.lora_dropout > 0
            adapters = adapters_of(architecture, case.lora_targets, case.lora_rank, dropout, formats.weights)
            adapters = adapters._replace(expert_ranks=(0, 0), routers=False)
        return PassSetup(
            self.kernels(case, device),
            dtype=formats.activations,
            matmul=formats.matmul,
            weight_dtype=formats.weights,
            training=True,
            trains_weights=adapters is None,
            adapters=adapters,
        )

    def launching(self, case: Train, model: Architecture, setup: PassSetup, scheme: Scheme) -> Launching:
        dispatch = f"{self.name}_dispatch_us"
        ratios = (
            ("matmul", "long_job_fp8_ratio" if setup.matmul == "fp8" else "long_job_ratio"),
            ("attention", f"{self.name}_attention_ratio"),
            ("experts", "training_experts_ratio"),
        )
        return Launching(
            dispatch,
            dispatch,
            "slowest_gpu_ratio" if case.gpus > 1 else None,
            f"{self.name}_exposed_share",
            ratios=ratios,
        )

    def between_micro_steps(self, weights: Weights) -> HostWork:
        return {f"{self.name}_micro_step_us": 1}

    def remarks(
        self, case: Train, architecture: Architecture, setup: PassSetup, scheme: Scheme, weights: Weights
    ) -> Remarks:
        return Remarks(tuple(self.assumptions(case, setup.parallel)), tuple(self._warnings(case, architecture)))

    def _warnings(self, case: Train, architecture: Architecture) -> Iterator[str]:
        if architecture.has_experts:
            yield "Tokens are taken to spread evenly over the experts, as in benchmarks; real routing is slower."
        if case.compile and not self.compiles:
            yield f"compile is not modelled for {self.name}, so this answer is as without it."

    def assumptions(self, case: Train, parallel: Parallelism) -> Iterator[str]:
        yield from ()


def option_words(options: dict[str, object]) -> list[str]:
    """As command-line flags: True is a bare flag, and False and None are left out."""
    words = []
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif value is not False and value is not None:
            words += [f"--{name}", str(value)]
    return words
