"""Traces the native engine. A replayed step shows nothing of its parts, so the same kernels run one by one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steptime.measurement.trace.records import Call, Mark
from steptime.measurement.trace.roles import Marker, replaced
from steptime.ops.attention import FusedAttention
from steptime.ops.gemm import Gemm
from steptime.ops.rowwise import ROW_WISE, rowwise
from steptime.runtime.backend import Kernel
from steptime.runtime.check import DTYPES
from steptime.runtime.native import decoder
from steptime.runtime.native.engine import NativeEngine
from steptime.runtime.native.kernels import DecoderKernels, load_kernels
from steptime.runtime.native.weights import LinearWeights, Model

#: Generates, and calls its argument once the first token is there.
Generator = Callable[[Callable[[], None]], object]

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PROJECTIONS = {"qkv": "qkv_proj", "output": "o_proj", "gate_up": "gate_up_proj", "down": "down_proj"}
# Each operator's role and family. A product takes its role from its weights.
_OPERATORS = {
    "rms_norm": ("norm", "norm"),
    "rope": ("rope", "elementwise"),
    "attention": ("attention", "attention"),
    "swiglu": ("activation", "elementwise"),
    "add": ("residual", "elementwise"),
    "dequant": ("dequantize", "dequantize"),
    "gather": ("embedding", "index"),
    "store_kv": ("kv_cache", "copy"),
}


def marked_generation(engine: NativeEngine, prompts: Tensor, new_tokens: int, marker: Marker) -> Generator:
    """Inputs are made here, so that no bookkeeping of ours shows among the kernels."""
    model, (batch, length) = engine.model, prompts.shape
    roles = {id(getattr(layer, name)): role for layer in model.layers for name, role in _PROJECTIONS.items()}
    positions, project = torch.arange(length, device=model.device).repeat(batch, 1), decoder.project
    steps: list[tuple[DecoderKernels, Tensor, Tensor, Tensor | None]] = [
        (_marked_kernels(model, engine.choice.prefill, length, marker), prompts.to(model.device), positions, None)
    ]
    for keys in range(length + 1, length + new_tokens):
        lengths = torch.full((batch,), keys, device=model.device)
        ops = _marked_kernels(model, engine.choice.decode, keys, marker)
        steps.append((ops, torch.zeros_like(lengths[:, None]), lengths[:, None] - 1, lengths))
    ends = torch.arange(length - 1, batch * length, length, device=model.device)

    def marked_project(ops: DecoderKernels, x: Tensor, linear: LinearWeights) -> Tensor:
        role = roles.get(id(linear), "lm_head")
        with marker.range(role, Mark(role=role)):
            return project(ops, x, linear)

    def generate(first_token: Callable[[], None]) -> None:
        with replaced(decoder, "project", marked_project):
            for ops, tokens, places, lengths in steps:
                wanted = ends if lengths is None else None
                hidden = decoder.hidden_states(model, ops, engine.cache, tokens, places, lengths, wanted=wanted)
                decoder.logits(model, ops, hidden.view(batch, -1)).argmax(-1)
                if lengths is None:
                    first_token()

    return generate


def _marked_kernels(model: Model, backends: dict[str, str], keys: int, marker: Marker) -> DecoderKernels:
    """`keys` is how many attention will see, which otherwise only the device knows."""

    def marked(op: str, kernel: Kernel) -> Kernel:
        role, family = _OPERATORS.get(op, (None, "gemm"))
        if backends[op] in ("torch", "reference"):
            return marker.wrap(kernel, op, Mark(role=role))

        def call(*arguments: Any, **options: Any) -> Tensor:
            shapes = ["x".join(map(str, tensor.shape)) for tensor in arguments[:2]]
            name = " ".join([f"{backends[op]}::{op}", *shapes, *([f"keys={keys}"] if op == "attention" else [])])
            with marker.range(name, Mark(role=role, call=_describe(op, family, arguments, keys, model))):
                return kernel(*arguments, **options)

        return call

    kernels = load_kernels(backends, model.device)
    return kernels._replace(**{op: marked(op, kernel) for op, kernel in kernels._asdict().items() if kernel})


def _describe(op: str, family: str, arguments: tuple[Any, ...], keys: int, model: Model) -> Call:
    x, second, dtype = arguments[0], arguments[1], _DTYPE_NAMES[model.dtype]
    if family == "gemm":
        stored, k = op.partition("_")[2] or None, x.shape[-1]
        return Call(family, dtype, work=Gemm(x.numel() // k, len(second), k, dtype, weight_dtype=stored))
    if family == "attention":
        batch, tokens, heads, head_dim = x.shape
        return Call(family, dtype, work=FusedAttention(batch, heads, second.shape[1], head_dim, tokens, keys, dtype))
    if op not in ROW_WISE:
        return Call(family, dtype)
    cols = x.shape[-1] * (2 if op == "dequant" else 1)
    rows = x.numel() // x.shape[-1]
    return Call(family, dtype, rows * cols, rowwise(op, rows, cols, dtype))
