"""Builds a transformers model one layer at a time, so that it can be quantised or sharded before it is whole."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from steptime.spec.errors import SteptimeError
from steptime.spec.models.families.registry import MEASURED_AS
from steptime.spec.models.load import hub_id_of, load_architecture, load_config
from steptime.spec.paths import user_path

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# A prime, so that repeats of the block never line up with a matrix's rows.
_BLOCK = 1_000_003


def build_skeleton(
    model: str, dtype: torch.dtype, attention: str | None, *, layers: int | None = None, real_weights: bool = False
) -> Any:
    """The model before it reaches a device: on the meta device, or mapped from its checkpoint.

    `layers` keeps only the first few. `attention` None takes transformers' own choice.
    """
    torch.manual_seed(0)
    options = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": False}
    try:
        if real_weights:
            return _pretrained(model, layers, options)
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(_shortened(_config(model), layers), **options)
    except ValueError as error:
        if attention and "scaled_dot_product_attention" in str(error):
            raise SteptimeError(f"transformers has no SDPA for {model}; use attention eager") from None
        raise


def _config(model: str) -> Any:
    fields = dict(load_config(model))
    # Training dequantises a checkpoint, and generation quantises for itself.
    fields.pop("quantization_config", None)
    fields["model_type"] = MEASURED_AS.get(fields["model_type"], fields["model_type"])
    fields["tie_word_embeddings"] = load_architecture(model).tied
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise SteptimeError(f"transformers {transformers.__version__} has no {fields['model_type']}; upgrade it")
    config = transformers.AutoConfig.for_model(**fields)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise SteptimeError(f"transformers cannot build {model}'s language model by itself; it can only be predicted")
    return config


def _shortened(config: Any, layers: int | None) -> Any:
    if layers and layers < (depth := config.num_hidden_layers):
        for name, value in list(vars(config).items()):
            if isinstance(value, list) and len(value) == depth and name != "architectures":
                setattr(config, name, value[:layers])
        # Some families derive their depth from such a list.
        with suppress(AttributeError):
            config.num_hidden_layers = layers
    return config


def _pretrained(model: str, layers: int | None, options: dict[str, Any]) -> Any:
    if load_config(model).get("quantization_config"):
        raise SteptimeError(f"{model} is a quantised checkpoint, whose real weights cannot be loaded; use random ones")
    path = user_path(model)
    source = str(path.parent if path.is_file() else path) if path.exists() else hub_id_of(model) or model
    try:
        # The checkpoint's own config, since the catalogue holds only what sets time and memory.
        config = _shortened(
            transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).get_text_config(), layers
        )
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            source, config=config, use_safetensors=True, output_loading_info=True, **options
        )
    except OSError:
        raise SteptimeError(
            f"found no safetensors weights for {model}; give a checkpoint's folder or Hub id, or use random weights"
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise SteptimeError(f"the checkpoint of {model} lacks {missing[0]}; use random weights")
    return loaded


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def count_params(model: nn.Module) -> int:
    """Tied weights once. Call it before quantising, which packs several values in a byte."""
    return sum(parameter.numel() for parameter in model.parameters())


def place_outer(model: Any, device: torch.device) -> None:
    """Put everything but the decoder layers on `device`."""
    inner = {module for layer in decoder_layers(model) for module in layer.modules()}
    outer = [module for module in model.modules() if module not in inner]
    head = model.get_output_embeddings()
    if tied := head.weight is model.get_input_embeddings().weight:
        outer.remove(head)
    _place(model, outer, device)
    if tied:
        head.weight = model.get_input_embeddings().weight


def place_layer(model: Any, layer: nn.Module, device: torch.device) -> None:
    """Put one decoder layer of `model` on `device`, with random weights wherever it has none."""
    _place(model, list(layer.modules()), device)


def _place(model: Any, modules: list[nn.Module], device: torch.device) -> None:
    empty = False
    for module in modules:
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(tensor.is_meta for tensor in tensors):
            module.to_empty(device=device, recurse=False)
            if type(module).__module__ == "transformers.activations":
                # A learnt activation, such as xIELU, sets its values only in its constructor.
                module.load_state_dict(type(module)().state_dict())
            empty = True
        elif any(tensor.device.type != device.type for tensor in tensors):
            module._apply(lambda tensor: tensor.to(device), recurse=False)  # type: ignore[no-untyped-call]
    if not empty:
        return
    with torch.no_grad(), _QuickNormal():
        # Children first, as in transformers, since a parent may set their weights.
        for module in reversed(modules):
            model._init_weights(module)


class _QuickNormal(TorchFunctionMode):
    """On a CPU, fills a large tensor by repeating one random block. Drawing a billion values takes ten seconds."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.Tensor.normal_, nn.init.normal_):
            return func(*args, **kwargs)
        options = dict(kwargs)
        tensor, *rest = args or (options.pop("tensor"),)
        if not (tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > _BLOCK):
            return func(*args, **kwargs)
        block = func(torch.empty(_BLOCK), *rest, **options).to(tensor.dtype)
        for part in tensor.view(-1).split(_BLOCK):
            part.copy_(block[: len(part)])
        return tensor


def quantise_layer(layer: nn.Module, bits: int, compute: torch.dtype) -> None:
    """Swap a placed layer's linears for bitsandbytes': NF4 with double quantisation, or LLM.int8()."""
    import bitsandbytes as bnb
    from transformers.pytorch_utils import Conv1D

    for name, linear in list(layer.named_modules()):
        if type(linear) not in (nn.Linear, Conv1D):
            continue
        weight = linear.weight.data.T.contiguous() if isinstance(linear, Conv1D) else linear.weight.data
        # Backward unpacks to the format that was packed, so fp32 here would add a cast of every weight.
        weight = weight.to(compute)
        outputs, inputs = weight.shape
        with torch.device("meta"):
            if bits == 4:
                packed = bnb.nn.Linear4bit(inputs, outputs, False, compute, compress_statistics=True, quant_type="nf4")
            else:
                packed = bnb.nn.Linear8bitLt(inputs, outputs, False, has_fp16_weights=False, threshold=6.0)
        # bitsandbytes quantises as a weight moves, and int8 only as it leaves the host.
        if bits == 4:
            packed.weight = bnb.nn.Params4bit(weight, compress_statistics=True, quant_type="nf4", module=packed)
        else:
            packed.weight = bnb.nn.Int8Params(weight.cpu(), requires_grad=False, has_fp16_weights=False)
        packed.bias = linear.bias
        layer.set_submodule(name, packed.to(weight.device))
