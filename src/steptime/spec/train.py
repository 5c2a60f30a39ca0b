"""The case of one training step."""

from itertools import filterfalse
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from steptime.spec.base_case import MODEL_HELP, BaseCase, Count, Positive
from steptime.spec.engines import GENERATE_ENGINES, TRAIN_ENGINES, TrainEngineName

Phase = Literal["forward", "forward-backward", "step"]
Sharding = Literal["ddp", "zero1", "zero2", "fsdp", "hsdp", "zero3"]
Optimizer = Literal[
    "adamw", "adamw-fused", "adamw-8bit", "adamw-4bit", "paged-adamw", "paged-adamw-8bit", "adafactor", "muon", "sgd"
]
Offload = Literal["none", "optimizer", "parameters", "activations", "optimizer+activations", "parameters+activations"]
SavedModules = Literal["embed_tokens", "lm_head", "embed_tokens+lm_head"]
Objective = Literal["sft", "dpo", "kto", "reward", "grpo"]
ROLLOUT_FIELDS = (
    *("rollouts", "new_tokens", "generation_engine", "generation_tensor_parallel", "generation_gpus"),
    *("memory_utilization", "sleep_mode"),
)
_ADAPTER_FIELDS = ("lora_rank", "lora_targets", "lora_dropout", "dora", "fused_lora", "modules_to_save", "quantization")
# Off in every engine unless asked for, so an answer names them only when they are on.
#: To set one of these is to ask for a server to generate.
ROLLOUT_SERVER_FIELDS = ("generation_gpus", "memory_utilization", "sleep_mode")
_RARE_SWITCHES = ("dora", "sync_each_batch", "optimizer_in_backward")
LAYOUT_FIELDS = ("tensor_parallel", "pipeline_parallel", "virtual_stages", "context_parallel", "expert_parallel")


def _offloads_in_order(value: object) -> object:
    """Parts may come in any order. Offloading the parameters implies the optimizer."""
    if not isinstance(value, str):
        return value
    parts = {part.strip() for part in value.split("+")}
    return "+".join(sorted(parts - {"optimizer"} if "parameters" in parts else parts, reverse=True))


def _modules_in_order(value: object) -> object:
    return "+".join(sorted({part.strip() for part in value.split("+")})) if isinstance(value, str) else value


class Train(BaseCase):
    """Training or fine-tuning. The GPUs that the other kinds of parallelism leave are data-parallel replicas."""

    kind: Literal["train"] = "train"
    model: str = Field(description=MODEL_HELP)
    engine: TrainEngineName = Field(default="transformers", description="The training code.")
    method: Literal["full", "lora", "qlora"] = Field(default="full", description="Which weights train.")
    objective: Objective = Field(default="sft", description="What is learnt from; sft includes pre-training.")
    phase: Phase = Field(default="step", description="How much of a step is timed.")
    batch: Count = Field(default=1, description="Samples in one replica's micro-step; pairs, for dpo and reward.")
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
    attention: Literal["sdpa", "flash", "flash3", "cudnn", "eager"] = Field(
        default="sdpa", description="The attention kernel."
    )
    optimizer: Optimizer = Field(default="adamw-fused", description="The optimizer.")
    loss: Literal["plain", "chunked", "fused"] = Field(default="plain", description="How the logits become a loss.")
    fused_kernels: bool = Field(default=False, description="Liger's kernels for the norms, RoPE and gated MLP.")
    compile: bool | Literal["layers"] = Field(
        default=False, description="Run under torch.compile; layers: each layer by itself, and not the loss."
    )
    lora_rank: Count = Field(default=16, description="The adapters' rank.")
    lora_targets: str = Field(default="all-linear", description="all-linear, or module names joined by +.")
    lora_dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout on the adapters' input.")
    dora: bool = Field(default=False, description="The adapters are DoRA's.")
    fused_lora: bool = Field(default=False, description="Adapters run in Unsloth's or Axolotl's own kernels.")
    modules_to_save: Annotated[SavedModules | None, BeforeValidator(_modules_in_order)] = Field(
        default=None, description="Trained in full beside the adapters."
    )
    quantization: Literal["none", "int8", "int4", "nvfp4"] | None = Field(
        default=None, description="Format of the frozen weights under lora; by default as in the config."
    )
    quantize_experts: bool = Field(default=False, description="Quantising the frozen weights includes stacked experts.")
    autocast: bool = Field(
        default=False, description="LoRA on 16-bit weights runs under autocast, as with Trainer's bf16=True."
    )
    offload: Annotated[Offload, BeforeValidator(_offloads_in_order)] = Field(
        default="none", description="What is kept in host memory."
    )
    sync_each_batch: bool = Field(default=False, description="Reduce gradients in every micro-step.")
    optimizer_in_backward: bool = Field(default=False, description="Update each weight as soon as it has a gradient.")
    mean_seq: Positive | None = Field(default=None, description="Mean real length of a sample, at most seq.")
    packing: bool = Field(default=False, description="Pack samples into sequences of seq tokens.")
    images: int = Field(default=0, ge=0, le=10_000, description="Images in a sample; seq counts their tokens.")
    image_tokens: Count | None = Field(default=None, description="Tokens of one image; by default the model's own.")
    train_vision: bool = Field(default=False, description="The vision tower trains too.")
    reference: bool | None = Field(
        default=None, description="A frozen model scores each sample too; by default for dpo and kto."
    )
    rollouts: Count | None = Field(default=None, description="grpo: completions in a step; by default one update's.")
    new_tokens: Count | None = Field(default=None, description="grpo: a completion's tokens; with mean_seq, its mean.")
    generation_engine: Literal["transformers", "vllm"] | None = Field(default=None, description="grpo: what generates.")
    generation_tensor_parallel: Count = Field(default=1, description="grpo: GPUs that split each of vLLM's replicas.")
    generation_gpus: Count | None = Field(
        default=None, description="grpo: those of gpus that only run vLLM; by default it shares them all."
    )
    memory_utilization: float | None = Field(default=None, gt=0, le=1, description="grpo: vLLM's share of a GPU.")
    sleep_mode: bool = Field(default=False, description="grpo: vLLM frees its share while the model trains.")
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
        if self.optimizer_in_backward and self.accumulation > 1:
            raise ValueError("optimizer_in_backward keeps no gradients to accumulate, so accumulation must be 1")
        return self

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        tp, pp, cp, ep = self.tensor_parallel, self.pipeline_parallel, self.context_parallel, self.expert_parallel
        if (gpus := self.training_gpus) < 1:
            raise ValueError(f"gpus counts generation_gpus too, so it must be more than {self.generation_gpus}")
        if gpus % (tp * pp * cp):
            raise ValueError(
                f"gpus {gpus} must be a multiple of tensor_parallel x pipeline_parallel x context_parallel,"
                f" which is {tp * pp * cp}"
            )
        if gpus // pp % ep:
            raise ValueError(f"expert_parallel {ep} must divide the {gpus // pp} GPUs of a pipeline stage")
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
    def training_gpus(self) -> int:
        return self.gpus - (self.generation_gpus or 0) if self.objective == "grpo" else self.gpus

    @property
    def generates_with_server(self) -> bool:
        return self.generation_engine is not None and GENERATE_ENGINES[self.generation_engine].is_server

    @property
    def updates_on_host(self) -> bool:
        return self.offload.startswith(("optimizer", "parameters"))

    @property
    def sample_sequences(self) -> int:
        """A preference is a chosen and a rejected sequence."""
        return 2 if self.objective in ("dpo", "reward") else 1

    @property
    def data_parallel(self) -> int:
        return self.training_gpus // (self.tensor_parallel * self.pipeline_parallel * self.context_parallel)

    @property
    def job_tokens(self) -> float:
        """Real tokens in the whole job, or 0 if its size was not given."""
        return self.tokens or (self.samples or 0) * self.sample_sequences * self.epochs * (self.mean_seq or self.seq)

    @property
    def micro_steps(self) -> int:
        """Forward passes in one timed step. The shorter phases time a single pass."""
        return self.accumulation if self.phase == "step" else 1

    def _idle_fields(self) -> set[str]:
        idle = set() if self.samples else {"epochs"}
        if not self.images:
            idle |= {"images", "image_tokens", "train_vision"}
        if self.method == "full":
            idle.update(_ADAPTER_FIELDS)
        if self.method != "qlora" and self.quantization is None:
            idle.add("quantize_experts")
        idle.update(filterfalse(self.__dict__.get, _RARE_SWITCHES))
        if self.method != "lora" or self.precision not in ("bf16", "fp16"):
            idle.add("autocast")
        if self.gpus == 1:
            idle.add("sharding")
        if not TRAIN_ENGINES[self.engine].is_large_scale:
            idle.update(name for name in LAYOUT_FIELDS if self.__dict__[name] == 1)
        if self.objective in ("sft", "reward"):
            idle.add("reference")
        if self.objective != "grpo":
            idle.update(ROLLOUT_FIELDS)
        elif self.generation_engine and not self.generates_with_server:
            idle.update(("generation_tensor_parallel", "memory_utilization", "sleep_mode"))
        if self.tensor_parallel == 1:
            idle.add("sequence_parallel")
        return idle
