"""Says what was assumed about transformers and peft, where the case's fields leave a choice."""

from steptime.graph.data_parallel import Scheme
from steptime.graph.quirks import quirks_of
from steptime.graph.setup import PassSetup, lacks_sdpa
from steptime.graph.weights import Weights
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Attention, Recurrent
from steptime.spec.case import Train
from steptime.spec.dtypes import DTYPE_BYTES

# For each parameter: fp32 weights and gradients, and two optimizer states widened from 16 bits.
_MASTER_COPY_BYTES = 4 + 4 + 2 * 2


def assumptions_of(case: Train, architecture: Architecture, setup: PassSetup, scheme: Scheme) -> tuple[str, ...]:
    notes = []
    if setup.storage.format:
        notes.append(
            "NF4 weights; sharding skips peft's k-bit preparation, so the rest stays 16-bit."
            if scheme.gathers
            else "NF4 weights with peft's k-bit preparation, which makes embeddings, norms and residuals fp32."
        )
    elif architecture.quantization:
        notes.append(f"The checkpoint's {architecture.quantization} weights are unpacked to {setup.weight_dtype}.")
    if case.method == "lora" and setup.adapters and setup.adapters.dtype != setup.weight_dtype and not case.autocast:
        notes.append("Adapters multiply in fp32; Trainer's bf16=True is faster, and is --autocast.")
    if case.method == "full" and case.gpus > 1 and case.sharding == "fsdp" and scheme.gradient_shards == 1:
        notes.append("While it accumulates, FSDP keeps whole gradients on each GPU (Trainer's no_sync).")
    if architecture.has_experts:
        notes += _expert_notes(architecture, setup)
    if case.offload in ("optimizer", "parameters"):
        notes.append("Host RAM is for the steady state; loading and saving have been seen to take three times as much.")
    if case.eval_batch:
        notes.append("Evaluation holds all its logits; its time is not counted.")
    return tuple(notes)


def warnings_of(case: Train, architecture: Architecture, setup: PassSetup, weights: Weights) -> tuple[str, ...]:
    notes = []
    if case.attention == "sdpa" and lacks_sdpa(architecture):
        notes.append(
            f"transformers has no SDPA for {architecture.family}, so eager attention is assumed; flash needs less."
        )
    elif case.attention == "flash" and lacks_sdpa(architecture):
        notes.append(
            f"{architecture.family} needs a flash kernel installed and chosen;"
            f" transformers' default for it is eager, which needs more memory."
        )
    if weights.quantized_expert_params:
        extra_gib = weights.quantized_expert_params * (setup.weight_size - DTYPE_BYTES["nf4"]) / 2**30
        notes.append(
            "This holds only if the experts are quantised, as by transformers 4 or Axolotl's quantize_moe_experts."
            f" transformers 5 and peft leave them in {setup.weight_dtype}, which takes {extra_gib:.0f} GiB more."
        )
    if _may_mean_deepspeed(case):
        extra_gib = weights.trainable_params * _MASTER_COPY_BYTES / case.gpus / 2**30
        notes.append(
            f"This keeps all state in 16 bits. DeepSpeed does not, and needs up to {extra_gib:.0f} GiB more a GPU;"
            f" for it, use precision mixed-{case.precision}."
        )
    mixers = (layer.mixer for layer, _ in architecture.layers)
    if case.attention == "flash" and any(isinstance(one, Attention) and one.head_dim > 256 for one in mixers):
        notes.append("FlashAttention refuses heads wider than 256, which this model has; use attention sdpa.")
    if any(isinstance(layer.mixer, Recurrent) and layer.mixer.state_dim for layer, _ in architecture.layers):
        notes.append(
            "Recurrent layers are assumed to run on flash-linear-attention or mamba-ssm;"
            " without those, transformers needs several times the time and memory."
        )
    return tuple(notes)


def _may_mean_deepspeed(case: Train) -> bool:
    pure = case.precision in ("bf16", "fp16") and case.offload not in ("optimizer", "parameters")
    return pure and case.sharding.startswith("zero") and case.method == "full" and case.phase == "step"


def _expert_notes(architecture: Architecture, setup: PassSetup) -> list[str]:
    dense = quirks_of(architecture).dense_experts
    notes = ["transformers runs every expert on every token." if dense else "Tokens spread evenly over the experts."]
    if setup.adapters and any(setup.adapters.expert_ranks):
        notes.append("peft adapts the routed experts too, and copies their weights on each pass.")
    elif setup.adapters:
        notes.append("Routed experts get no adapter.")
    return notes
