"""Number formats, and what each `precision` stores and computes in."""

from typing import NamedTuple

# Quantised sizes include their scales. nf4: 4 bits, an 8-bit scale for each 64 and an fp32 one for each 256 of those
# (QLoRA, section 3). int4: a 16-bit scale and a 4-bit zero for each 128 (GPTQ, AWQ).
# mxfp4: an 8-bit scale for each 32 (OCP Microscaling Formats). nvfp4: an fp8 scale for each 16.
# fp4 is what the inputs of those two are multiplied in.
DTYPE_BYTES = {
    "fp32": 4.0,
    "tf32": 4.0,
    "fp16": 2.0,
    "bf16": 2.0,
    "fp8": 1.0,
    "int8": 1.0,
    "int4": 0.5 + 2.5 / 128,
    "nf4": 0.5 + 1 / 64 + 4 / (64 * 256),
    "mxfp4": 0.5 + 1 / 32,
    "nvfp4": 0.5 + 1 / 16,
    "fp4": 0.5,
}
#: Our name for each of torch's, which configs and other tools' tables use.
TORCH_DTYPE_NAMES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


class WeightFormat(NamedTuple):
    """How a quantised weight matrix is stored, and how it is meant to be multiplied."""

    #: A key of `DTYPE_BYTES`.
    name: str
    #: For each weight, with its share of the scales and zero points.
    bytes: float
    #: What the inputs are quantised to, on a device that can multiply them so: fp8, int8 or fp4.
    activations: str | None = None


class Formats(NamedTuple):
    weights: str
    activations: str
    matmul: str
    #: Weights stay fp32 and are cast for each matmul.
    autocast: bool = False
    #: The optimizer keeps an fp32 copy of the weights, and fp32 state.
    master_copy: bool = False


PRECISIONS = {
    "fp32": Formats("fp32", "fp32", "fp32"),
    "tf32": Formats("fp32", "fp32", "tf32"),
    "fp16": Formats("fp16", "fp16", "fp16"),
    "bf16": Formats("bf16", "bf16", "bf16"),
    "amp-bf16": Formats("fp32", "bf16", "bf16", autocast=True),
    "amp-fp16": Formats("fp32", "fp16", "fp16", autocast=True),
    "mixed-bf16": Formats("bf16", "bf16", "bf16", master_copy=True),
    "mixed-fp16": Formats("fp16", "fp16", "fp16", master_copy=True),
    "fp8": Formats("bf16", "bf16", "fp8", master_copy=True),
}
