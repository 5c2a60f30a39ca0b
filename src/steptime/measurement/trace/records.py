"""What a trace holds. Importing this loads no torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from steptime.formats.launch import ProfiledLaunch
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.stream import Stream
from steptime.spec.case import Generate, Train
from steptime.spec.result import Cell

#: AgentPerfBench's names, where they differ from the module's.
SHORT_ROLES = {"gate_proj": "gate", "up_proj": "up"}
#: Names an empty range that follows an operator which an exception cut short.
INTERRUPTED = "interrupted"


class Call(NamedTuple):
    """An operator's call. What the profiler did not record is None."""

    family: str
    dtype: str | None = None
    #: Of its largest tensor, for operators other than GEMMs and attention.
    numel: int | None = None
    work: Gemm | FusedAttention | Stream | None = None


class PackedWeight(NamedTuple):
    """A quantised Linear's real shape, which its tensor of bytes does not show."""

    outputs: int
    inputs: int
    dtype: str


class Mark(NamedTuple):
    """What a range in the profile says of everything inside it. An inner range overrides what it sets."""

    stage: str | None = None
    role: str | None = None
    module: str | None = None
    #: How many such ranges the whole model has for each one traced.
    scale: float | None = None
    #: Set for an operator that torch does not dispatch, and whose shapes the profiler therefore lacks.
    call: Call | None = None
    packed: PackedWeight | None = None


@dataclass(frozen=True)
class TracedKernel:
    """One launch on a GPU, or one outermost operator on a CPU."""

    launch: ProfiledLaunch
    call: Call
    #: prefill, decode, forward, backward or optimizer.
    stage: str
    #: None inside a compiled region.
    role: str | None
    module: str | None = None
    #: How many launches of the whole model it stands for.
    scale: float = 1.0
    #: False for all but one of the kernels of a call, so that the call's work counts once.
    leads: bool = True
    #: The device's wait before it started.
    idle_us: float = 0.0
    #: profiler; ncu, at base clocks; or ncu-unlocked.
    timer: str = "profiler"


class TraceTotal(NamedTuple):
    """The sum of a group of kernels, scaled to the whole model."""

    #: What the kernels share: role, family or stage.
    by: str
    #: None when the group spans stages.
    stage: str | None
    role: str | None
    family: str | None
    calls: float
    time_us: float
    #: Of the step, idle time included.
    share: float
    #: None when the device's peaks or the kernels' work are unknown.
    roofline_share: float | None = None
    predicted_us: float | None = None


@dataclass(frozen=True)
class Trace:
    case: Train | Generate
    #: In the order of launch.
    kernels: list[TracedKernel]
    totals: list[TraceTotal] = field(default_factory=list)
    #: What a reader must know: scaling, overheads, and what is missing.
    notes: tuple[str, ...] = ()

    def rows(self) -> list[dict[str, Cell]]:
        """One for each kernel: AgentPerfBench's 22 columns, then ours."""
        return [self._row(kernel) for kernel in self.kernels]

    def _row(self, kernel: TracedKernel) -> dict[str, Cell]:
        case, launch, call = self.case, kernel.launch, kernel.call
        gemm = call.work if isinstance(call.work, Gemm) else None
        attention = call.work if isinstance(call.work, FusedAttention) else None
        if isinstance(case, Train):
            tokens = case.seq if case.packing else round(case.mean_seq or case.seq)
        else:
            tokens = case.prompt if kernel.stage == "prefill" else 1
        return {
            "source": f"{case.model}_{kernel.stage}",
            "gpu": case.device,
            "model": case.model,
            "kernel_family": call.family,
            "kernel_name": launch.name,
            "dtype": call.dtype,
            "held_out": False,
            "M": gemm.m if gemm else None,
            "N": gemm.n if gemm else None,
            "K": gemm.k if gemm else None,
            "bs": attention.batch if attention else case.batch,
            "seq": attention.q_len if attention else tokens,
            "n_heads": attention.heads if attention else None,
            "head_dim": attention.head_dim if attention else None,
            "kv_heads": attention.kv_heads if attention else None,
            "numel": call.numel,
            "op_type": kernel.role,
            "gpu_time_duration_ms": round(launch.time_us / 1e3, 9),
            "launch_block_size": launch.block_size,
            "launch_grid_size": launch.grid_size,
            "dram_bytes_sum": None if launch.dram_bytes is None else round(launch.dram_bytes),
            "launch_registers_per_thread": launch.registers,
            "stage": kernel.stage,
            "module": kernel.module,
            "layout": gemm.layout if gemm else None,
            "batch_count": gemm.batch if gemm else None,
            "kv_len": attention.kv_len if attention else None,
            "timer": kernel.timer,
            "scale": kernel.scale,
        }
