"""What servers share: chunked prefill, then decode steps replayed from CUDA graphs, over a paged cache."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from steptime.graph.batch import Batch
from steptime.graph.engines.base import GenerateEngine, Remarks, Room
from steptime.graph.engines.capacity import Capacity, ServerOptions, start_verdict
from steptime.graph.graph import KERNEL_KINDS, HostWork, Memory, Ratios, Stage
from steptime.graph.launches import Launches
from steptime.graph.replica import Replica
from steptime.graph.setup import FUSED_DECODER, Kernels
from steptime.graph.storage import Storage, requested_storage, server_products, weights_in
from steptime.graph.verdict import Verdict
from steptime.serving.policy import Policy
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Experts, LatentAttention
from steptime.spec.case import Generate, Serve
from steptime.spec.device import Device
from steptime.spec.dtypes import DTYPE_BYTES
from steptime.spec.engines import GGUF_ENGINE
from steptime.spec.errors import SteptimeError
from steptime.spec.models.load import hub_id_of, load_architecture

_FP8_BLOCK = 128
# Requests favour the same experts, so n tokens touch as many as n to this power would if each chose at random.
# It was chosen against the public serving runs. It decides which kernels run, so it cannot be a fitted constant.
_ROUTING_EXPONENT = 0.7


class StepWork(NamedTuple):
    """What the host of one rank has to do for a step."""

    decoding: int
    #: That those requests hold.
    held_tokens: float
    prompt_tokens: int = 0


class ServerEngine(GenerateEngine):
    loads_tower = honours_kv_format = True
    #: Steps with prompts replay CUDA graphs between their attention kernels, up to this many tokens: a power of two.
    piecewise_tokens = 0

    @abstractmethod
    def size_cache(self, replica: Replica, options: ServerOptions) -> Capacity:
        """How it divides the GPU's memory as it starts, with its defaults for the options that are not given."""

    @abstractmethod
    def policy(self, options: ServerOptions) -> Policy:
        """How it schedules. The caller fills in the limits."""

    @abstractmethod
    def launch_command(self, case: Serve) -> list[str]:
        """The words of the command that starts one of the case's main replicas."""

    def capacity(self, replica: Replica, options: ServerOptions) -> Capacity:
        return _capacity(self, replica, options)

    def logged_tokens(self, replica: Replica, capacity: Capacity, max_len: int) -> float:
        """The size of the cache as its log gives it."""
        return capacity.requests(max_len) * capacity.paged(max_len)

    def start_warnings(self, replica: Replica, capacity: Capacity, max_len: int | None) -> Iterator[str]:
        """Flags that it needs in order to start, although the case fits. `max_len` is the one that was given."""
        yield from ()

    def verdict(
        self,
        replica: Replica,
        capacity: Capacity,
        memory: Memory,
        longest: int,
        max_len: int | None,
        warnings: Iterable[str] = (),
    ) -> Verdict:
        """`warnings` are given only if it starts."""
        kv_tokens = self.logged_tokens(replica, capacity, longest)
        warnings = (*warnings, *_start_warnings(self, replica, capacity.options, max_len))
        return start_verdict(self.name, capacity, memory, longest, kv_tokens, warnings)

    def checkpoint(self, case: Generate | Serve, quantizes: tuple[str, ...] = ()) -> str:
        """The model as a command names it. `quantizes` has the formats that the engine can make as it loads."""
        model = hub_id_of(case.model) or case.model
        if case.quantization not in (None, "none", *quantizes, load_architecture(case.model).quantization):
            return f"YOUR_{str(case.quantization).upper()}_CHECKPOINT"
        if model.endswith(".json"):
            return "YOUR_CHECKPOINT"
        return f"./{model}" if model.startswith("-") else model

    def defaults(self, case: Generate, replica: Replica) -> dict[str, object]:
        if "memory_utilization" in case.model_fields_set:
            return {}
        return {"memory_utilization": self.capacity(replica, options_of(case)).share}

    def storage(self, architecture: Architecture, device: Device, quantization: str | None) -> Storage:
        return requested_storage(architecture, quantization)._replace(products=server_products(device))

    def kernels(self, architecture: Architecture, device: Device, dtype: str, storage: Storage) -> Kernels:
        if device.type != "gpu":
            raise SteptimeError(
                f"{self.name} is modelled on GPUs only;"
                f" `predict generate` can use engine {GGUF_ENGINE}, transformers or native"
            )
        return FUSED_DECODER._replace(
            residual_in_norm=True,
            attention="serving",
            cache="paged",
            sampling=3,
            all_reduce="custom",
            routing_exponent=_ROUTING_EXPONENT,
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

    def ratios(self, replica: Replica) -> Ratios:
        return _ratios(self.name, replica)

    def intake(self, requests: int, prompt: float) -> HostWork:
        name = self.name
        return {f"{name}_arrival_us": 1, f"{name}_request_us": requests, "server_token_us": requests * prompt}

    def kernel_work(self, calls: float, held_tokens: float) -> dict[str, float]:
        """The waits that grow with a step's kernels and with the cache that they read."""
        return {"server_kernel_us": calls, f"{self.name}_context_us": held_tokens / 1000}

    def step(self, replica: Replica, options: ServerOptions, launches: Launches, work: StepWork) -> Stage:
        name = self.name
        blocking = self.kernel_work(launches.calls, work.held_tokens) | {
            f"{name}_gap_us": 1,
            f"{name}_broadcast_us": 1 if replica.setup.parallel.gpus > 1 else 0,
            f"{name}_sequence_us": work.decoding,
        }
        queued = self._launching(replica, work.decoding + work.prompt_tokens) if work.prompt_tokens else {}
        if _overlaps(self, options):
            queued[f"{name}_step_us"] = 1
        else:
            blocking |= {f"{name}_step_us": 1, "server_serial_us": work.decoding}
        return Stage(
            "prefill" if work.prompt_tokens else "decode", launches, 1, queued, blocking, ratios=self.ratios(replica)
        )

    def _launching(self, replica: Replica, tokens: int, passes: int = 1) -> dict[str, float]:
        """Passes that hold prompts are launched from Python, a layer at a time."""
        model = replica.model
        if tokens <= self.piecewise_tokens:
            return {"server_piece_us": passes * model.depth}
        return {f"{self.name}_layer_us": passes * model.depth, f"{self.name}_experts_us": passes * model.expert_layers}

    def prefill(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        chunk = self.capacity(replica, options_of(case)).chunk
        launches = replica.forward.program.over(batch, chunk)
        queued = self._launching(replica, batch.tokens, passes=ceil(batch.tokens / chunk))
        # A fixed batch comes as token ids.
        blocking = {**self.intake(batch.sequences, 0), "server_kernel_us": launches.calls}
        return Stage("prefill", launches, 1, queued, blocking, ratios=self.ratios(replica))

    def decode(self, case: Generate, replica: Replica, batch: Batch) -> Stage:
        held_tokens = sum(group.size * (group.cached_tokens + (group.steps + 1) / 2) for group in batch.groups)
        work = StepWork(batch.sequences, held_tokens)
        return self.step(replica, options_of(case), replica.forward.program.over(batch), work)

    def room(self, case: Generate, replica: Replica) -> Room:
        capacity = _capacity(self, replica, options_of(case))
        batch, length, longest = case.batch, case.prompt + case.new_tokens, case.longest_request
        memory, running = _memory(capacity, batch, length, longest), batch
        # With no room for a cache at all, times are those of the whole batch.
        if capacity.pool_bytes > 0:
            running = max(1, min(batch, int(capacity.concurrency(length))))
        verdict = self.verdict(replica, capacity, memory, longest, case.max_len, _wave_warning(batch, running))
        assumptions = (
            f"Prompts are prefilled {capacity.chunk:,} tokens at a time, and share no part of the cache.",
            f"The server holds requests of up to {longest:,} tokens (max_len).",
        )
        return Room(memory, running, Remarks(assumptions, _support_warnings(self, replica)), verdict)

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


def options_of(case: Generate) -> ServerOptions:
    given = "memory_utilization" in case.model_fields_set
    return _options(case.engine_version, case.memory_utilization if given else None)


_options = lru_cache(maxsize=256)(ServerOptions)


def command_words(flags: Mapping[str, object]) -> list[str]:
    """Flags that are None or False are left out, and those that are True take no value."""
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


@lru_cache(maxsize=1024)
def _capacity(engine: ServerEngine, replica: Replica, options: ServerOptions) -> Capacity:
    return engine.size_cache(replica, options)._replace(options=options)


@lru_cache(maxsize=1024)
def _start_warnings(
    engine: ServerEngine, replica: Replica, options: ServerOptions, max_len: int | None
) -> tuple[str, ...]:
    return tuple(engine.start_warnings(replica, _capacity(engine, replica, options), max_len))


@lru_cache(maxsize=1024)
def _support_warnings(engine: ServerEngine, replica: Replica) -> tuple[str, ...]:
    return tuple(engine.support_warnings(replica))


@lru_cache(maxsize=256)
def _overlaps(engine: ServerEngine, options: ServerOptions) -> bool:
    return engine.policy(options).overlaps


@lru_cache(maxsize=1024)
def _ratios(engine: str, replica: Replica) -> Ratios:
    ratios = [(kind, f"{engine}_{kind}_ratio") for kind in KERNEL_KINDS]
    if replica.setup.storage.format_of("experts") == "fp8":
        ratios.append(("experts", "server_fp8_experts_ratio"))
    if replica.device.vendor == "amd":
        ratios += [(kind, "server_rocm_ratio") for kind in KERNEL_KINDS]
    if replica.setup.parallel.shares_experts:
        ratios.append(("collective", "server_exchange_ratio"))
    if any(isinstance(layer.mixer, LatentAttention) for layer, _ in replica.model.layers):
        ratios.append(("attention", "server_latent_ratio"))
    return tuple(ratios)


def _memory(capacity: Capacity, batch: int, length: int, longest: int) -> Memory:
    """What the batch needs of the cache, not the whole pool that the server claims."""
    in_use = capacity.bytes_for(batch, length)
    if capacity.pool_bytes > 0:
        in_use = min(in_use, capacity.pool_bytes)
    parts = {
        "weights": capacity.weight_bytes,
        "kv_cache": max(in_use, capacity.bytes_for(1, longest)),
        "activations": capacity.activation_bytes,
    }
    return Memory(parts, "with every request at its full length")


def _wave_warning(batch: int, running: int) -> Iterator[str]:
    if running < batch:
        yield (
            f"The KV cache holds {running:,} of the {batch:,} requests, so they run in"
            f" {ceil(batch / running):,} waves; TTFT includes the last wave's wait."
        )
