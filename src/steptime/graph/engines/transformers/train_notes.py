"""Says what was assumed about transformers and peft, where the case's fields leave a choice."""

from math import ceil

from steptime.graph.blocks.sdpa import may_pick_cudnn
from steptime.graph.data_parallel import Scheme
from steptime.graph.quirks import quirks_of
from steptime.graph.setup import PassSetup, lacks_sdpa
from steptime.graph.weights import Weights, routed_params
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Attention, Recurrent
from steptime.spec.case import Train
from steptime.spec.dtypes import DTYPE_BYTES

# For each parameter: fp32 weights and gradients, and two optimizer states widened from 16 bits.
_MASTER_COPY_BYTES = 4 + 4 + 2 * 2


def assumptions_of(case: Train, architecture: Architecture, setup: PassSetup, scheme: Scheme) -> tuple[str, ...]:
    notes = []
    if case.method == "qlora" and setup.weight_dtype == "fp32" and not case.precision.startswith("amp-"):
        notes.append("NF4 weights with peft's k-bit preparation, which makes embeddings, norms and residuals fp32.")
    elif setup.storage.format:
        notes.append(f"Frozen weights stay in {setup.storage.format}, and are unpacked for each matmul.")
    elif architecture.quantization:
        notes.append(f"The checkpoint's {architecture.quantization} weights are unpacked to {setup.weight_dtype}.")
    if case.method == "lora" and setup.adapters and setup.adapters.dtype != setup.weight_dtype and not case.autocast:
        notes.append("Adapters multiply in fp32; Trainer's bf16=True is faster, and is --autocast.")
    if case.method == "full" and case.gpus > 1 and case.sharding == "fsdp" and scheme.gradient_shards == 1:
        notes.append("While it accumulates, FSDP keeps whole gradients on each GPU unless sync_each_batch is set.")
    if may_pick_cudnn(architecture, setup.kernels):
        notes.append(
            "SDPA runs cuDNN or the slower FlashAttention 2, by torch's build, and is timed between the two;"
            " attention cudnn or flash gives either."
        )
    if architecture.has_experts:
        notes += _expert_notes(architecture, setup)
    if case.gpus > 1 and case.sharding in ("fsdp", "hsdp"):
        notes.append("With cpu_ram_efficient_loading, only one process of a node holds the model while it loads.")
    if case.updates_on_host:
        notes.append("Host RAM is for the steady state; saving has been seen to take three times as much.")
    if case.eval_batch:
        whole = not setup.kernels.evaluates_through_loss
        notes.append(
            f"Evaluation {'holds all its logits' if whole else 'runs the same loss'}; its time is not counted."
        )
    return tuple(notes)


def warnings_of(case: Train, architecture: Architecture, setup: PassSetup, weights: Weights) -> tuple[str, ...]:
    notes = []
    if case.attention == "sdpa" and setup.kernels.attention == "eager":
        notes.append(
            f"transformers has no SDPA for {architecture.family}, so eager attention is assumed; flash needs less."
        )
    elif case.attention == setup.kernels.attention == "flash" and lacks_sdpa(architecture):
        notes.append(
            f"{architecture.family} needs a flash kernel installed and chosen;"
            f" transformers' default for it is eager, which needs more memory."
        )
    if setup.storage.format and architecture.has_experts and not setup.storage.format_of("experts"):
        saving_gib = routed_params(architecture) * (setup.weight_size - DTYPE_BYTES[setup.storage.format]) / 2**30
        notes.append(
            f"transformers 5 leaves stacked experts in {setup.weight_dtype}. Axolotl's quantize_moe_experts and Unsloth"
            f" quantise them too, which saves {saving_gib:.0f} GiB: use one of them, with quantize_experts."
        )
    if setup.adapters and setup.adapters.absent:
        notes.append(
            f"{architecture.family} has no {' or '.join(setup.adapters.absent)}, so peft adapts the other targets."
        )
    if _may_mean_deepspeed(case):
        extra_gib = ceil(weights.trainable_params * _MASTER_COPY_BYTES / case.gpus / 2**30)
        notes.append(
            f"This keeps all state in 16 bits. DeepSpeed does not, and needs up to {extra_gib} GiB more a GPU;"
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
    pure = case.precision in ("bf16", "fp16") and not case.updates_on_host
    return pure and case.sharding.startswith("zero") and case.method == "full" and case.phase == "step"


def _expert_notes(architecture: Architecture, setup: PassSetup) -> list[str]:
    dense = quirks_of(architecture).dense_experts
    notes = ["transformers runs every expert on every token." if dense else "Tokens spread evenly over the experts."]
    if setup.adapters and any(setup.adapters.expert_ranks):
        notes.append("peft adapts the routed experts too, and copies their weights on each pass.")
    elif setup.adapters:
        notes.append("Routed experts get no adapter.")
    return notes
