"""Cases: a workload on a device in a host.

Each field is declared once. Flags, TOML keys, CSV columns and help texts are derived from the declaration.
"""

from typing import Literal, Self

from pydantic import Field, model_validator

from steptime.spec.base_case import GPUS_PER_NODE as GPUS_PER_NODE
from steptime.spec.base_case import MODEL_HELP, CountOrZero, KvDtype, Positive
from steptime.spec.base_case import BaseCase as BaseCase
from steptime.spec.base_case import Count as Count
from steptime.spec.base_case import Precision as Precision
from steptime.spec.base_case import Quantization as Quantization
from steptime.spec.engines import GENERATE_ENGINES, TRAIN_ENGINES, GenerateEngineName, TrainEngineName, unread_fields
from steptime.spec.serve import Serve as Serve

Phase = Literal["forward", "forward-backward", "step"]
Sharding = Literal["ddp", "zero1", "zero2", "fsdp", "hsdp", "zero3"]
Optimizer = Literal["adamw", "adamw-fused", "adamw-8bit", "paged-adamw-8bit", "adafactor", "sgd"]
LAYOUT_FIELDS = ("tensor_parallel", "pipeline_parallel", "virtual_stages", "context_parallel", "expert_parallel")


class Train(BaseCase):
    """Training or fine-tuning. The GPUs that the other kinds of parallelism leave are data-parallel replicas."""

    kind: Literal["train"] = "train"
    model: str = Field(description=MODEL_HELP)
    engine: TrainEngineName = Field(default="transformers", description="The training code.")
    method: Literal["full", "lora", "qlora"] = Field(default="full", description="Which weights train.")
    phase: Phase = Field(default="step", description="How much of a step is timed.")
    batch: Count = Field(default=1, description="Sequences in one replica's micro-step.")
    seq: Count = Field(default=2048, description="Tokens in a sequence, or their cap.")
    accumulation: Count = Field(default=1, description="One replica's micro-steps in an optimizer step.")
    sharding: Sharding = Field(default="fsdp", description="How several GPUs share the model.")
    tensor_parallel: Count = Field(default=1, description="GPUs that split each layer.")
    sequence_parallel: bool = Field(default=False, description="Between blocks, those GPUs split the tokens.")
    pipeline_parallel: Count = Field(default=1, description="GPUs that hold different layers.")
    virtual_stages: Count = Field(default=1, description="Chunks of layers that each of those holds, interleaved.")
    context_parallel: Count = Field(default=1, description="GPUs that split each sequence.")
    expert_parallel: Count = Field(default=1, description="GPUs of a pipeline stage that hold different experts.")
    checkpointing: bool | Literal["selective"] = Field(
        default=False, description="Recompute each layer in the backward pass; selective: only part of it."
    )
    attention: Literal["sdpa", "flash", "flash3", "eager"] = Field(default="sdpa", description="The attention kernel.")
    optimizer: Optimizer = Field(default="adamw-fused", description="The optimizer.")
    loss: Literal["plain", "chunked", "fused"] = Field(default="plain", description="How the logits become a loss.")
    compile: bool = Field(default=False, description="Run under torch.compile.")
    lora_rank: Count = Field(default=16, description="The adapters' rank.")
    lora_targets: str = Field(default="all-linear", description="all-linear, or module names joined by +.")
    lora_dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout on the adapters' input.")
    autocast: bool = Field(
        default=False, description="LoRA on 16-bit weights runs under autocast, as with Trainer's bf16=True."
    )
    offload: Literal["none", "optimizer", "parameters", "activations"] = Field(
        default="none", description="What is kept in host memory."
    )
    mean_seq: Positive | None = Field(default=None, description="Mean real length of a sample, at most seq.")
    packing: bool = Field(default=False, description="Pack samples into sequences of seq tokens.")
    images: int = Field(default=0, ge=0, le=10_000, description="Images in a sample; seq counts their tokens.")
    image_tokens: Count | None = Field(default=None, description="Tokens of one image; by default the model's own.")
    train_vision: bool = Field(default=False, description="The vision tower trains too.")
    eval_batch: Count | None = Field(default=None, description="Sequences per GPU when evaluating.")
    tokens: Count | None = Field(default=None, description="The job's size in tokens.")
    samples: Count | None = Field(default=None, description="The job's size in samples an epoch.")
    epochs: Positive = Field(default=1.0, description="Passes over the samples.")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.tokens and self.samples:
            raise ValueError("tokens and samples both give the job's size; keep one")
        if self.tokens and self.epochs != 1:
            raise ValueError("tokens counts the whole job; multiply it by the epochs, or give samples instead")
        if self.mean_seq and not 1 <= self.mean_seq <= self.seq:
            raise ValueError(f"mean_seq {self.mean_seq:g} must lie between 1 and the cap, seq {self.seq}")
        return self

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        tp, pp, cp, ep = self.tensor_parallel, self.pipeline_parallel, self.context_parallel, self.expert_parallel
        if self.gpus % (tp * pp * cp):
            raise ValueError(
                f"gpus {self.gpus} must be a multiple of tensor_parallel x pipeline_parallel x context_parallel,"
                f" which is {tp * pp * cp}"
            )
        if self.gpus // pp % ep:
            raise ValueError(f"expert_parallel {ep} must divide the {self.gpus // pp} GPUs of a pipeline stage")
        if self.virtual_stages > 1 and pp == 1:
            raise ValueError("virtual_stages interleaves a pipeline, so it needs pipeline_parallel above 1")
        if self.virtual_stages > 1 and self.accumulation % pp:
            raise ValueError(f"with virtual_stages, accumulation must be a multiple of pipeline_parallel {pp}")
        if cp > 1 and self.seq % (2 * cp):
            raise ValueError(f"context_parallel balances two pieces on each GPU, so seq must be a multiple of {2 * cp}")
        if self.sequence_parallel and self.seq % (tp * cp):
            raise ValueError(
                f"with sequence_parallel, seq must be a multiple of tensor_parallel x context_parallel, {tp * cp}"
            )
        return self

    @property
    def data_parallel(self) -> int:
        return self.gpus // (self.tensor_parallel * self.pipeline_parallel * self.context_parallel)

    @property
    def job_tokens(self) -> float:
        """Real tokens in the whole job, or 0 if its size was not given."""
        return self.tokens or (self.samples or 0) * self.epochs * (self.mean_seq or self.seq)

    @property
    def micro_steps(self) -> int:
        """Forward passes in one timed step. The shorter phases time a single pass."""
        return self.accumulation if self.phase == "step" else 1

    def _idle_fields(self) -> set[str]:
        idle = set() if self.samples else {"epochs"}
        if not self.images:
            idle |= {"images", "image_tokens", "train_vision"}
        if self.method == "full":
            idle |= {"lora_rank", "lora_targets", "lora_dropout"}
        if self.method != "lora" or self.precision not in ("bf16", "fp16"):
            idle.add("autocast")
        if self.gpus == 1:
            idle.add("sharding")
        if not TRAIN_ENGINES[self.engine].is_large_scale:
            idle.update(name for name in LAYOUT_FIELDS if self.__dict__[name] == 1)
        if self.tensor_parallel == 1:
            idle.add("sequence_parallel")
        return idle


class Generate(BaseCase):
    """Generation of a fixed batch."""

    kind: Literal["generate"] = "generate"
    model: str = Field(description=MODEL_HELP)
    engine: GenerateEngineName = Field(
        default="vllm", description="The inference engine; transformers by default when measuring."
    )
    batch: Count = Field(default=1, description="Requests decoded together.")
    prompt: Count = Field(default=512, description="Tokens in each prompt.")
    new_tokens: Count = Field(default=128, description="Tokens generated for each request.")
    prefix_tokens: CountOrZero = Field(default=0, description="The part of prompt that is already cached.")
    quantization: Quantization | None = Field(default=None, description="Weight format; by default as in the config.")
    kv_dtype: KvDtype | None = Field(
        default=None, description="KV cache format; by default the checkpoint's, or that of precision."
    )
    memory_utilization: float = Field(
        default=0.9,
        gt=0,
        le=1,
        description="Share of GPU memory that a server takes; left out, the engine's own.",
    )
    max_len: Count | None = Field(default=None, description="Longest request that a server must hold.")
    compile: bool = Field(default=False, description="Run under torch.compile (transformers and native).")
    backend: str | None = Field(default=None, description="Native engine only: triton, or rms_norm:triton+gemv:torch.")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.precision.startswith(("amp-", "mixed-")):
            raise ValueError(f"precision {self.precision} is for training; use {self.precision[-4:]}")
        if self.prefix_tokens > self.prompt:
            raise ValueError(f"prefix_tokens {self.prefix_tokens} is a part of prompt, which is only {self.prompt}")
        if self.max_len and self.prompt + self.new_tokens > self.max_len:
            raise ValueError(f"prompt and new_tokens make {self.prompt + self.new_tokens} tokens; raise max_len")
        return self

    @property
    def longest_request(self) -> int:
        """The tokens that the engine must be able to hold for one request."""
        return self.max_len or self.prompt + self.new_tokens

    @property
    def is_server(self) -> bool:
        return GENERATE_ENGINES[self.engine].is_server

    def _idle_fields(self) -> set[str]:
        idle = unread_fields(GENERATE_ENGINES, self.engine)
        return idle if self.prefix_tokens else idle | {"prefix_tokens"}


class Op(BaseCase):
    """One call of one operator. `steptime.ops` says which shape fields each needs."""

    kind: Literal["op"] = "op"
    op: str = Field(description="The operator.")
    backend: str = Field(default="torch", description="torch, compile, triton, sglang, nccl, or a plug-in's name.")
    variant: str | None = Field(default=None, description="The backend's settings, such as tile:1024+warps:4.")
    timer: Literal["graph", "ncu"] = Field(default="graph", description="ncu means base clocks and a flushed cache.")
    m: Count | None = Field(default=None, description="GEMM: rows of the output.")
    n: Count | None = Field(default=None, description="GEMM: columns of the output.")
    k: Count | None = Field(default=None, description="GEMM: length of the reduction.")
    layout: Literal["nt", "nn", "tn"] = Field(default="nt", description="GEMM: nt is x @ W.T.")
    batch: Count = Field(default=1, description="Attention: sequences.")
    heads: Count | None = Field(default=None, description="Attention: query heads.")
    kv_heads: Count | None = Field(default=None, description="Attention: KV heads; by default heads.")
    head_dim: Count | None = Field(default=None, description="Attention: width of a head.")
    q_len: Count | None = Field(default=None, description="Attention: queries in a sequence.")
    kv_len: Count | None = Field(default=None, description="Attention: keys in a sequence; by default q_len.")
    causal: bool = Field(default=True, description="Attention: each query sees only earlier keys.")
    phase: Literal["forward", "forward-backward"] = Field(default="forward", description="Attention: what is timed.")
    rows: Count | None = Field(default=None, description="Row-wise operators: rows.")
    cols: Count | None = Field(default=None, description="Row-wise operators: columns.")
    bytes: Count | None = Field(default=None, description="Collectives: size of the whole buffer.")

    def _idle_fields(self) -> set[str]:
        idle = set() if self.op == "gemm" else {"layout"}
        return idle if self.op == "attention" else idle | {"batch", "causal", "phase"}


class _Named(BaseCase):
    """Tracked but never predicted, so no default is assumed on its behalf."""

    name: str = Field(min_length=1, description="What was measured.")

    def _idle_fields(self) -> set[str]:
        return {"gpus", "nodes", "precision"} - self.model_fields_set


class Kernel(_Named):
    """One traced launch. Its shapes and role are in the result's tags."""

    kind: Literal["kernel"] = "kernel"


class Custom(_Named):
    """Anything else that has a name and a metric."""

    kind: Literal["custom"] = "custom"


Case = Train | Generate | Serve | Op | Kernel | Custom
CASE_TYPES: dict[str, type[Case]] = {
    "train": Train,
    "generate": Generate,
    "serve": Serve,
    "op": Op,
    "kernel": Kernel,
    "custom": Custom,
}
FIELD_NAMES = frozenset(name for case_type in CASE_TYPES.values() for name in case_type.model_fields)
