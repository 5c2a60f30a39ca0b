"""Makes the choices that torch makes differently on CUDA: autocast's formats, and the fused kernels."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from steptime.dryrun.patching import Function, wrap
from steptime.dryrun.recorder import StepRecorder
from steptime.dryrun.shapes import map_tensors

aten = torch.ops.aten
# What CUDA's autocast runs in fp32 and the CPU's does not (AT_FORALL_FP32 and its kin in ATen/autocast_mode.h).
_IN_FP32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt"),
    *("sinh", "tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus", "layer_norm", "group_norm"),
    *("cosine_similarity", "logsumexp", "upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"),
)
_GIVE_FP32 = ("softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "cumsum", "cumprod", "linalg_vector_norm")
_HALVES = (torch.float16, torch.bfloat16)
_FLASH_MAX_HEAD_DIM = 256
_BIAS_ALIGNMENT = 8
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def choose_cuda_kernels(recorder: StepRecorder) -> Any:
    """Returns the registrations, which last only as long as they are referenced."""
    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        wrap(torch, name, _on_cpu_autocast)
    torch.set_autocast_dtype("cuda", torch.float16)
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings(action="ignore"):
        for names, rule in ((_IN_FP32, _run_in_fp32), (_GIVE_FP32, _give_fp32)):
            for name in names:
                packet, _, overload = name.partition(".")
                library.impl(name, partial(rule, getattr(getattr(aten, packet), overload or "default")), "AutocastCPU")
    wrap(functional, "scaled_dot_product_attention", partial(_attend, recorder))
    wrap(functional, "dropout", _drop_out)
    wrap(functional, "rms_norm", _rms_norm)
    wrap(torch, "rms_norm", _rms_norm)
    wrap(torch.nn.RNNBase, "flatten_parameters", partial(_unrolled, recorder))
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    return library


def _on_cpu_autocast(function: Function, *args: Any) -> Any:
    """Without a device type these functions mean CUDA."""
    if args and isinstance(args[0], str):
        return function("cpu" if args[0] == "cuda" else args[0], *args[1:])
    return function("cpu", *args)


def _run_in_fp32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operator(*map_tensors(lambda x: x.float() if x.dtype in _HALVES else x, args), **kwargs)


def _give_fp32(operator: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.dtype in _HALVES and not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        kwargs["dtype"] = torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operator(tensor, *args, **kwargs)


def _drop_out(dropout: Function, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """CUDA keeps a mask of one byte an element, where the CPU keeps one in the input's format."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return dropout(input, p, training, inplace)


def _rms_norm(_: Function, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    """CUDA's fused kernel is layer norm's with no mean."""
    return torch.layer_norm(input, normalized_shape, weight)


def _unrolled(recorder: StepRecorder, *_: Any) -> None:
    recorder.warn("Recurrent layers are priced one time step after another. cuDNN fuses them, so time errs high.")


def _attend(
    recorder: StepRecorder,
    _: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The first of the flash, memory-efficient and math kernels that accepts the call (torch's sdp_utils.cpp)."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    elif attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype)
    backends, fusable = torch.backends.cuda, query.ndim == key.ndim == 4
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        if (
            fusable
            and backends.flash_sdp_enabled()  # type: ignore[no-untyped-call]
            and attn_mask is None
            and query.dtype in _HALVES
            and query.shape[3] == value.shape[3] <= _FLASH_MAX_HEAD_DIM
            and (not is_causal or query.shape[2] == key.shape[2])
            and recorder.ask("has_bf16")
        ):
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if fusable and backends.mem_efficient_sdp_enabled() and query.shape[1] == key.shape[1]:  # type: ignore[no-untyped-call]
            bias = None if attn_mask is None else _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
            trains = torch.is_grad_enabled()
            attend = aten._scaled_dot_product_efficient_attention
            return attend(query, key, value, bias, trains, dropout_p, is_causal, scale=scale)[0]
        attend = aten._scaled_dot_product_attention_math
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _aligned(bias: Tensor) -> Tensor:
    keys = bias.shape[-1]
    return functional.pad(bias, (0, -keys % _BIAS_ALIGNMENT))[..., :keys] if keys % _BIAS_ALIGNMENT else bias
