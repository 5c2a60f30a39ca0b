"""How an engine runs a pass: the kernels and formats that every block is traced with. It holds no batch size."""

from functools import lru_cache
from typing import Literal, NamedTuple

from steptime.graph.parallel import ONE_GPU, Parallelism
from steptime.graph.storage import UNQUANTIZED, Storage
from steptime.spec.architecture import Architecture
from steptime.spec.blocks import Attention
from steptime.spec.device import Device
from steptime.spec.dtypes import DTYPE_BYTES
from steptime.spec.errors import SteptimeError

#: eager: one kernel for each torch operator. compiled: as torch.compile fuses them. fused: one hand-written kernel.
Fusion = Literal["eager", "compiled", "fused"]


class Kernels(NamedTuple):
    """An engine's choices. The defaults are those of eager transformers."""

    norm: Fusion = "eager"
    rope: Fusion = "eager"
    activation: Fusion = "eager"
    #: Casts, dropout, adapters' arithmetic, residual adds and the loss join their neighbours' kernels.
    compiled: bool = False
    #: Only the layers are compiled.
    eager_loss: bool = False
    #: The caller holds on to the 16-bit logits through the backward pass, as a plain loop does and Trainer does not.
    keeps_logits: bool = True
    #: Evaluation runs the training loss, and so holds no more logits than that does.
    evaluates_through_loss: bool = False
    #: The residual is added inside the next block's norm.
    residual_in_norm: bool = False
    #: Projections of one input, such as q, k and v, are one matmul.
    joins_projections: bool = False
    #: A bias is added by a kernel of its own, not by the matmul.
    separate_bias: bool = False
    #: flash, flash3 or cudnn through their own interfaces, which skip padding and what a window hides; sdpa; eager.
    #: With an in-place cache, `FusedAttention.kernel`.
    attention: str = "sdpa"
    #: The device has a fused kernel for grouped-query attention in this format.
    has_flash: bool = True
    #: SDPA tries cuDNN before its own kernels.
    prefers_cudnn: bool = False
    #: growing: copied whole at each step. static: written in place and read whole, under a mask. contiguous and paged:
    #: attention reads just what it needs in place, and the paged kernel writes the new keys too.
    cache: Literal["none", "growing", "static", "contiguous", "paged"] = "none"
    #: looped: a matmul for each expert. grouped: one for all, between torch's gathers. permuted: the same
    #: between hand-written ones. fused: the matmul's kernel gathers too.
    experts: Literal["looped", "grouped", "permuted", "fused"] = "grouped"
    #: Below 1, tokens favour the same experts: n of them touch as many as n to this power would at random.
    routing_exponent: float = 1
    #: Kernels on a few values each in one pass: positions, rotary tables, labels or stopping criteria.
    bookkeeping: int = 0
    #: Passes over the fp32 logits to choose the next tokens.
    sampling: int = 0
    #: `Collective.library` for the sums of tensor parallelism.
    all_reduce: str = "nccl"
    #: The axes whose transfers run beside compute, a piece at a time.
    overlapped_axes: tuple[str, ...] = ()
    #: Under sequence parallelism a block saves only its own tokens' input, and gathers it again for the backward pass.
    regathers_input: bool = False
    #: separate: each fp8 operand is scanned for its scale and then cast. fused: one kernel, and weights once a step.
    fp8_casts: Literal["separate", "fused"] = "separate"

    @property
    def reads_cache_in_place(self) -> bool:
        return self.cache in ("contiguous", "paged")

    def under_compile(self) -> "Kernels":
        return self._replace(norm="compiled", rope="compiled", activation="compiled", compiled=True)


#: What inference engines share: every norm, rotation, activation and layer of experts is one kernel.
FUSED_DECODER = Kernels(norm="fused", rope="fused", activation="fused", joins_projections=True, experts="fused")


class Adapters(NamedTuple):
    rank: int
    targets: frozenset[str]
    dropout: bool
    dtype: str
    #: The ranks on the routed experts' input and output projections, or 0, and whether routers are adapted too.
    expert_ranks: tuple[int, int] = (0, 0)
    routers: bool = False
    dora: bool = False
    #: One autograd function for each block, as in Unsloth's fast_lora.py.
    fused: bool = False
    #: embed_tokens or lm_head, each of which peft copies and trains in full.
    saved_modules: frozenset[str] = frozenset()
    #: Targets that the model does not have, which peft passes over.
    absent: tuple[str, ...] = ()


class PassSetup(NamedTuple):
    kernels: Kernels
    #: The format of matmul outputs.
    dtype: str
    #: The format that linear layers multiply in.
    matmul: str
    #: The format of unquantised weights and of the residual stream. Wider than `dtype` means autocast.
    weight_dtype: str
    storage: Storage = UNQUANTIZED
    parallel: Parallelism = ONE_GPU
    kv_dtype: str = "bf16"
    #: Padding, packing or a static cache makes the model build an attention mask.
    masked: bool = False
    #: The longest sliding window that the sequences fill, or 0. SDPA needs a mask for those up to it.
    filled_window: int = 0
    #: Dropout is on, and autograd saves tensors.
    training: bool = False
    trains_weights: bool = False
    adapters: Adapters | None = None
    #: Adapters multiply in `dtype` however they are stored.
    autocast: bool = False

    @property
    def size(self) -> float:
        """Bytes in one element of a matmul's output."""
        return DTYPE_BYTES[self.dtype]

    @property
    def weight_size(self) -> float:
        return DTYPE_BYTES[self.weight_dtype]

    @property
    def trains_head(self) -> bool:
        return self.trains_weights or bool(self.adapters and "lm_head" in self.adapters.saved_modules)

    @property
    def plain_matmul(self) -> str:
        """The format of products that fp8 training leaves alone: attention, adapters, experts and the LM head."""
        return self.dtype if self.matmul == "fp8" else self.matmul


def has_grouped_mm(device: Device, dtype: str) -> bool:
    return device.generation in ("hopper", "blackwell") and dtype == "bf16"


def has_flash(device: Device, dtype: str) -> bool:
    """FlashAttention needs 16-bit inputs and Ampere or later, which is also when GPUs gained bf16."""
    return device.type != "gpu" or (dtype != "fp32" and device.supports("bf16"))


def prefers_cudnn(device: Device, dtype: str) -> bool:
    """torch's check_prefer_cudnn_attention: data-centre Hopper and Blackwell, in builds with cuDNN 9.15.1 or later."""
    return device.generation in ("hopper", "blackwell") and dtype != "fp32"


def check_flash(device: Device, dtype: str) -> None:
    if not has_flash(device, dtype):
        cause = "needs a 16-bit precision" if device.supports("bf16") else f"does not run on {device.name}"
        raise SteptimeError(f"flash attention {cause}; use attention sdpa")


@lru_cache(maxsize=256)
def lacks_sdpa(architecture: Architecture) -> bool:
    """SDPA can express neither attention sinks (gpt-oss) nor a soft cap on the scores (Gemma 2)."""
    return any(block.sinks or block.softcap for block in attention_blocks(architecture))


def filled_window(architecture: Architecture, kv_len: int) -> int:
    """The longest of the model's sliding windows that `kv_len` keys fill, or 0."""
    for window in _windows(architecture):
        if window <= kv_len:
            return window
    return 0


def attention_blocks(architecture: Architecture) -> list[Attention]:
    return [layer.mixer for layer, _ in architecture.layers if isinstance(layer.mixer, Attention)]


@lru_cache(maxsize=256)
def _windows(architecture: Architecture) -> list[int]:
    return sorted({block.window for block in attention_blocks(architecture) if block.window}, reverse=True)
