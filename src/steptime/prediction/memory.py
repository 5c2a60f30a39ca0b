"""From the bytes that tensors take to the bytes that the driver sees, and whether those fit."""

from steptime.graph.verdict import Verdict
from steptime.prediction.job import Job
from steptime.spec.result import Result

GIB = 2**30
# What a torch process takes before any tensor: the CUDA context, loaded kernels, workspaces and the driver's own.
TORCH_PROCESS_BYTES = 1.0 * GIB
# NCCL's buffers for each communicator.
COLLECTIVE_BYTES = 0.5 * GIB
# The caching allocator cannot reuse every gap between tensors that come and go. Long-lived ones pack tightly.
SLACK_SHARE = 0.03
# Fragmentation is sometimes far worse: public runs have failed with a fifth of those tensors' size unused.
WORST_SLACK_SHARE = 0.2
_LONG_LIVED = ("weights", "reference", "generator", "gradients", "optimizer", "kv_cache", "operands")
_TIGHT = (
    "It fits narrowly, and fragmentation could still exhaust memory. Try a few steps first, with"
    " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)


def _overhead(job: Job, transient_bytes: float) -> dict[str, float]:
    parts = {"paged optimizer": job.graph.memory.unmanaged_bytes, "allocator slack": SLACK_SHARE * transient_bytes}
    if job.device.type == "gpu":
        parts["context"] = TORCH_PROCESS_BYTES + (COLLECTIVE_BYTES if job.case.gpus > 1 else 0)
    return {part: size for part, size in parts.items() if size}


def verdict(job: Job) -> Verdict:
    """Needs no profile and no timing, so searches can call it cheaply."""
    if job.graph.verdict:
        return job.graph.verdict
    memory, device = job.graph.memory, job.device
    transient_bytes = sum(size for part, size in memory.parts.items() if part not in _LONG_LIVED)
    overhead = _overhead(job, transient_bytes)
    reserved = memory.peak_bytes + sum(overhead.values())
    metrics: dict[str, float] = {"reserved_memory_bytes": round(reserved)}
    if reserved <= device.memory_bytes:
        risk = max(0.03 * reserved, (WORST_SLACK_SHARE - SLACK_SHARE) * transient_bytes)
        narrow = reserved + risk > device.memory_bytes
        return Verdict(True, "", (_TIGHT,) if narrow else (), metrics, overhead, narrow)
    message = f"needs {reserved / GIB:,.1f} GiB {memory.moment}; {device.name} has {device.memory_bytes / GIB:.1f} GiB"
    return Verdict(False, message, (), metrics, overhead)


def is_narrow_fit(result: Result) -> bool:
    return _TIGHT in result.warnings
