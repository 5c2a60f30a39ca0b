"""What servers share: chunked prefill, then decode steps replayed from CUDA graphs, over a paged cache."""

from abc import abstractmethod
from collections.abc import Iterator
from math import ceil

from steptime.graph.batch import Batch
from steptime.graph.engines.base import GenerateEngine, Remarks, Room
from steptime.graph.engines.capacity import Capacity, start_verdict
from steptime.graph.graph import Memory, Stage
from steptime.graph.replica import Replica
from steptime.graph.setup import FUSED_DECODER, Kernels
from steptime.graph.storage import Storage, requested_storage, server_products, weights_in
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Experts
from steptime.spec.case import Generate
from steptime.spec.constant import Constant
from steptime.spec.device import Device
from steptime.spec.dtypes import DTYPE_BYTES
from steptime.spec.errors import SteptimeError

_FP8_BLOCK = 128


def host_constants(engine: str) -> tuple[Constant, ...]:
    """Today's servers schedule a step while the previous one runs, so little of their work makes the GPU wait."""
    return (
        Constant(f"{engine}_step_us", "us", 1200, 0.8, "host", "Scheduling a decode step, beside the GPU's work."),
        Constant(f"{engine}_gap_us", "us", 120, 1.0, "host", "The GPU's wait between two decode steps."),
        Constant(f"{engine}_broadcast_us", "us", 80, 1.2, "host", "The further wait to hand a step to several GPUs."),
        Constant(f"{engine}_sequence_us", "us", 4, 1.2, "host", "The further wait for each running request."),
        Constant(f"{engine}_context_us", "us", 0.5, 1.5, "host", "The further wait for each 1,000 tokens they hold."),
        Constant(f"{engine}_layer_us", "us", 350, 0.5, "host", "Launching one layer of a prefill pass."),
        Constant(f"{engine}_experts_us", "us", 600, 0.6, "host", "The further time to launch a layer of experts."),
        Constant(f"{engine}_arrival_us", "us", 5000, 0.6, "host", "From a batch's arrival to its first pass."),
        Constant(f"{engine}_request_us", "us", 300, 0.8, "host", "Admitting one request."),
    )


class ServerEngine(GenerateEngine):
    loads_tower = honours_kv_format = True

    @abstractmethod
    def capacity(self, replica: Replica, memory_utilization: float) -> Capacity:
        """How it divides the GPU's memory as it starts."""

    def start_warnings(self, case: Generate, replica: Replica, capacity: Capacity) -> Iterator[str]:
        """Flags that it needs in order to start, although the case fits."""
        yield from ()

    def storage(self, architecture: Architecture, device: Device, quantization: str | None) -> Storage:
        return requested_storage(architecture, quantization)._replace(products=server_products(device))

    def kernels(self, architecture: Architecture, device: Device, dtype: str, storage: Storage) -> Kernels:
        if device.type != "gpu":
            raise SteptimeError(f"{self.name} is modelled on GPUs only; use engine transformers or native")
        return FUSED_DECODER._replace(
            residual_in_norm=True, attention="serving", cache="paged", sampling=3, all_reduce="custom"
        )

    def padding_bytes(self, model: Architecture, storage: Storage) -> float:
        """MXFP4 experts are padded to the kernel's tiles: 256 wide and 128 deep (vLLM's quantization/mxfp4.py)."""
        if storage.format_of("experts") != "mxfp4":
            return 0
        padding = 0.0
        for layer, count in model.layers:
            if isinstance(block := layer.feed_forward, Experts):
                hidden, width = model.hidden, block.expert.width
                growth = ceil(hidden / 256) * 256 * ceil(width / 128) * 128 / (hidden * width) - 1
                padding += count * block.count * weights_in(block.expert.linears) * growth
        return padding * DTYPE_BYTES["mxfp4"]

    def prefill(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        name, model = self.name, replica.model
        chunk = self.capacity(replica, case.memory_utilization).chunk
        passes = ceil(batch.tokens / chunk)
        expert_layers = sum(count for layer, count in model.layers if isinstance(layer.feed_forward, Experts))
        queued = {f"{name}_layer_us": passes * model.depth, f"{name}_experts_us": passes * expert_layers}
        blocking = {f"{name}_arrival_us": 1, f"{name}_request_us": batch.sequences}
        return Stage("prefill", replica.forward.program.over(batch, chunk), 1, queued, blocking)

    def decode(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        name, launches = self.name, replica.forward.program.over(batch)
        held_tokens = sum(group.size * (group.cached_tokens + (group.steps + 1) / 2) for group in batch.groups)
        blocking = {
            "graph_kernel_us": launches.calls,
            f"{name}_gap_us": 1,
            f"{name}_broadcast_us": 1 if replica.setup.parallel.gpus > 1 else 0,
            f"{name}_sequence_us": batch.sequences,
            f"{name}_context_us": held_tokens / 1000,
        }
        return Stage("decode", launches, 1, {f"{name}_step_us": 1}, blocking)

    def room(self, case: Generate, replica: Replica) -> Room:
        capacity = self.capacity(replica, case.memory_utilization)
        memory, running = _memory(case, capacity), case.batch
        # With no room for a cache at all, times are those of the whole batch.
        if capacity.pool_bytes > 0:
            running = max(1, min(case.batch, int(capacity.concurrency(case.prompt + case.new_tokens))))
        verdict = start_verdict(self.name, capacity, memory, case.longest_request)
        if verdict.fits:
            warnings = (*_wave_warning(case, running), *self.start_warnings(case, replica, capacity))
            verdict = verdict._replace(warnings=warnings + verdict.warnings)
        assumptions = (
            f"Prompts are prefilled {capacity.chunk:,} tokens at a time, and share no prefix.",
            f"The server holds requests of up to {case.longest_request:,} tokens (max_len).",
        )
        return Room(memory, running, Remarks(assumptions, tuple(self.support_warnings(replica))), verdict)

    def support_warnings(self, replica: Replica) -> Iterator[str]:
        device, model, setup = replica.device, replica.model, replica.setup
        if device.generation in ("pascal", "volta"):
            yield f"{self.name} does not run on a GPU as old as {device.name}; this is what it would reach."
        if setup.storage.format in ("mxfp4", "nvfp4") and not device.supports("bf16"):
            yield f"{self.name} needs Ampere or later for fp4 weights; this is what it would reach."
        if setup.dtype == "fp16" and model.family in ("gemma2", "gemma3_text"):
            yield "Gemma overflows in fp16, and vLLM refuses that; use precision bf16 or fp32."
        if setup.parallel.tp > 1 and model.quantization == setup.storage.format == "fp8":
            blocks = [layer.feed_forward for layer, _ in model.layers if layer.feed_forward]
            widths = [(block.expert if isinstance(block, Experts) else block).width for block in blocks]
            if ragged := [width for width in widths if width % _FP8_BLOCK]:
                yield (
                    f"{setup.parallel.tp} GPUs leave each an MLP width of {ragged[0]}. If the checkpoint is scaled in"
                    f" blocks of {_FP8_BLOCK}, as most fp8 ones are, {self.name} refuses that; use fewer GPUs."
                )


def _memory(case: Generate, capacity: Capacity) -> Memory:
    """What the batch needs of the cache, not the whole pool that the server claims."""
    in_use = capacity.bytes_for(case.batch, case.prompt + case.new_tokens)
    if capacity.pool_bytes > 0:
        in_use = min(in_use, capacity.pool_bytes)
    parts = {
        "weights": capacity.weight_bytes,
        "kv_cache": max(in_use, capacity.bytes_for(1, case.longest_request)),
        "activations": capacity.activation_bytes,
    }
    return Memory(parts, "with every request at its full length")


def _wave_warning(case: Generate, running: int) -> Iterator[str]:
    if running < case.batch:
        yield (
            f"The KV cache holds {running:,} of the {case.batch:,} requests, so they run in"
            f" {ceil(case.batch / running):,} waves; TTFT includes the last wave's wait."
        )
