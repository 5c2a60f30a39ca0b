"""Reads the quantization_config of each tool into a `QuantizationScheme`."""

from collections import defaultdict
from collections.abc import Callable
from math import prod

from steptime.spec.dtypes import DTYPE_BYTES, WeightFormat
from steptime.spec.models.config import ModelConfig
from steptime.spec.models.quantization.scheme import QuantizationScheme, fp4, fp8, integers, mxfp8, not_modelled

_SKIP_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "llm_int8_skip_modules",
    "exclude_modules",
    "exclude",
)
_ROUTED_EXPERTS = ["experts"]


def read_scheme(config: ModelConfig) -> QuantizationScheme:
    method = _method(config)
    if method not in _READERS:
        raise not_modelled(f"quant_method {method!r}")
    scheme = _READERS[method](config)
    if config.get("quant_algo") == "MIXED_PRECISION":
        # ModelOpt's skip list then says only what it did not touch, which may be fp8 already (DeepSeek-V4).
        return _with_modelopt_layers(scheme, config)
    return scheme.with_rule((name for key in _SKIP_KEYS for name in config.names(key)), None)


def _method(config: ModelConfig) -> str | None:
    method = config.get("quant_method")
    if method is not None:
        return "modelopt" if str(method).startswith("modelopt") else str(method).lower()
    if config.flag("load_in_4bit") or config.flag("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if config.get("quant_algo") or config.get("kv_cache_quant_algo") else None


def _bitsandbytes(config: ModelConfig) -> QuantizationScheme:
    if config.flag("load_in_8bit"):
        return QuantizationScheme(WeightFormat("int8", 1))
    if not config.flag("load_in_4bit"):
        raise config.fault("load_in_4bit", "true, unless load_in_8bit is")
    # Without double quantisation, each 64 weights keep their scale in fp32.
    return QuantizationScheme(
        WeightFormat("nf4", DTYPE_BYTES["nf4"] if config.flag("bnb_4bit_use_double_quant") else 0.5 + 4 / 64)
    )


def _fp8(config: ModelConfig) -> QuantizationScheme:
    scheme = QuantizationScheme(fp8(_block(config, "weight_block_size")))
    experts = config.get("expert_dtype") or config.get("store_dtype")
    if experts in ("fp4", "mxfp4"):
        return scheme.with_rule(_ROUTED_EXPERTS, fp4("mxfp4", "fp8"))
    if experts not in (None, "fp8"):
        raise not_modelled(f"expert_dtype {experts!r}")
    return scheme


def _block(config: ModelConfig, key: str) -> int | None:
    sides = config.get(key)
    if sides is not None and not isinstance(sides, list):
        raise config.fault(key, "the two sides of a block")
    return prod(ModelConfig({key: side}, {}).size(key) for side in sides) if sides else None


def _mxfp4(_: ModelConfig) -> QuantizationScheme:
    """gpt-oss. Blackwell's kernel for it takes fp8 activations."""
    return QuantizationScheme(None).with_rule(_ROUTED_EXPERTS, fp4("mxfp4", "fp8"))


def _group(config: ModelConfig, default: int = 128) -> int | None:
    """-1 stands for a whole row."""
    return max(config.size("group_size", default, least=-1), 0) or None


def _gptq(config: ModelConfig) -> QuantizationScheme:
    def format_of(settings: ModelConfig) -> WeightFormat:
        return integers(str(config.get("quant_method")), settings.size("bits", 4), _group(settings), zeros=True)

    default = format_of(config)
    scheme = QuantizationScheme(default).with_rule(["lm_head"] if config.flag("lm_head") else [], default)
    # GPTQModel's settings by module. Each key is a regular expression, after -: if the modules are left out.
    dynamic = config.section("dynamic")
    for key in reversed(list(dynamic)):
        own = None if key.startswith("-:") else format_of(dynamic.section(key, config.values()))
        scheme = scheme.with_rule([f"re:{key.removeprefix('-:').removeprefix('+:')}"], own)
    return scheme


def _auto_round(config: ModelConfig) -> QuantizationScheme:
    overrides, by_format = config.section("extra_config"), defaultdict(list)
    for key in overrides:
        is_expression = ".*" in key or "\\" in key
        by_format[_auto_round_format(overrides.section(key, config.values()))].append(
            f"re:{key}" if is_expression else key
        )
    scheme = QuantizationScheme(_auto_round_format(config))
    for format, modules in by_format.items():
        scheme = scheme.with_rule(modules, format)
    return scheme


def _auto_round_format(settings: ModelConfig) -> WeightFormat | None:
    bits, kind = settings.size("bits", 4), str(settings.get("data_type", "int"))
    if bits >= 16:
        return None
    activations = {4: "fp4", 8: "fp8"}.get(settings.optional_size("act_bits") or 16)
    if kind.startswith("int"):
        return integers("auto-round", bits, _group(settings), zeros=True)
    if bits == 4 and kind.startswith(("mx_fp", "nv_fp")):
        return fp4(f"{kind[:2]}fp4", activations)
    if bits == 8 and kind.startswith(("mx_fp", "fp")):
        return mxfp8() if kind.startswith("mx") else fp8(activations=activations)
    raise not_modelled(f"auto-round with {bits}-bit {kind!r} weights")


def _compressed_tensors(config: ModelConfig) -> QuantizationScheme:
    if config.section("sparsity_config").get("format", "dense") != "dense":
        raise not_modelled("sparse compression")
    groups, scheme = config.section("config_groups"), QuantizationScheme(None, kv_format=_kv_format(config))
    if not groups.values() and not scheme.kv_format:
        raise not_modelled("compressed-tensors with no config_groups")
    for name in reversed(list(groups)):
        group = groups.section(name)
        format, targets = _compressed_format(group), group.names("targets") or ["Linear"]
        if "Linear" in targets:
            scheme = scheme._replace(default=format)
        scheme = scheme.with_rule((target for target in targets if target != "Linear"), format)
    return scheme


def _compressed_format(group: ModelConfig) -> WeightFormat | None:
    if group.get("weights") is None:
        return None
    weights, inputs = group.section("weights"), group.section("input_activations")
    kind, bits, size = weights.get("type"), weights.size("num_bits"), weights.get("group_size") and _group(weights)
    activations = _ACTIVATIONS.get((str(inputs.get("type")), inputs.optional_size("num_bits")))
    if kind == "int":
        zeros = weights.get("symmetric") is False
        return integers("compressed-tensors", bits, size, zeros=zeros, activations=activations)
    if (kind, bits) == ("float", 8):
        return mxfp8() if size == 32 else fp8(size or _block(weights, "block_structure"), activations)
    if (kind, bits) == ("float", 4) and size in _FP4_GROUPS:
        return fp4(_FP4_GROUPS[size], activations)
    raise not_modelled(f"compressed-tensors with {bits}-bit {kind!r} weights in groups of {size or 'a row'}")


_ACTIVATIONS: dict[tuple[str, int | None], str] = {("float", 8): "fp8", ("float", 4): "fp4", ("int", 8): "int8"}
_FP4_GROUPS = {16: "nvfp4", 32: "mxfp4"}


def _kv_format(config: ModelConfig) -> str | None:
    scheme = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        scheme = f"{'fp' if scheme.get('type') == 'float' else 'int'}{scheme.get('num_bits')}"
    return str(scheme).lower() if scheme and str(scheme).lower() != "none" else None


def _modelopt(config: ModelConfig) -> QuantizationScheme:
    has_one_format = config.get("quant_algo") not in (None, "MIXED_PRECISION")
    if not config.get("quant_algo") and not _kv_format(config):
        raise config.fault("quant_algo", "ModelOpt's name for the format, here or in hf_quant_config.json")
    return QuantizationScheme(_modelopt_format(config) if has_one_format else None, kv_format=_kv_format(config))


def _modelopt_format(settings: ModelConfig) -> WeightFormat:
    algorithm = str(settings.get("quant_algo")).upper()
    if algorithm in ("INT4_AWQ", "W4A16_AWQ", "W4A8_AWQ"):
        activations = "fp8" if algorithm == "W4A8_AWQ" else None
        return integers("ModelOpt", 4, _group(settings), zeros=settings.flag("has_zero_point"), activations=activations)
    if algorithm not in _MODELOPT:
        raise not_modelled(f"ModelOpt's quant_algo {algorithm[:40]!r}")
    return _MODELOPT[algorithm]


_MODELOPT = {
    "FP8": fp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8(),
    "FP8_PB_WO": fp8(128 * 128),
    "MXFP8": mxfp8(),
    "NVFP4": fp4("nvfp4", "fp4"),
    "NVFP4_AWQ": fp4("nvfp4", "fp4"),
    "W4A16_NVFP4": fp4("nvfp4", None),
    "W4A8_NVFP4_FP8": fp4("nvfp4", "fp8"),
    "MXFP4": fp4("mxfp4", "fp4"),
    "W4A8_MXFP4_FP8": fp4("mxfp4", "fp8"),
    "W8A8_SQ_PER_CHANNEL": WeightFormat("int8", 1, "int8"),
}


def _with_modelopt_layers(scheme: QuantizationScheme, config: ModelConfig) -> QuantizationScheme:
    layers, by_format = config.section("quantized_layers"), defaultdict(list)
    if not layers.values():
        raise config.fault("quantized_layers", "the format of each module, since quant_algo is MIXED_PRECISION")
    for name in layers:
        by_format[_modelopt_format(layers.section(name))].append(name)
    for format, modules in by_format.items():
        scheme = scheme.with_rule(modules, format)
    return scheme


def _quark(config: ModelConfig) -> QuantizationScheme:
    """AMD's. Its settings by module are under wildcards, and the first that fits applies."""
    caches_in_fp8 = bool(config.section("export").get("kv_cache_group"))
    scheme = QuantizationScheme(
        _quark_format(config.section("global_quant_config")), kv_format="fp8" if caches_in_fp8 else None
    )
    layers = config.section("layer_quant_config")
    for pattern in reversed(list(layers)):
        scheme = scheme.with_rule([pattern], _quark_format(layers.section(pattern)))
    return scheme


def _quark_format(settings: ModelConfig) -> WeightFormat:
    if not isinstance(settings.get("weight"), dict):
        raise not_modelled("Quark with no single format for its weights")
    weight, inputs = settings.section("weight"), str(settings.section("input_tensors").get("dtype"))
    activations = {"fp8_e4m3": "fp8", "fp4": "fp4"}.get(inputs)
    if weight.get("dtype") == "fp8_e4m3":
        return fp8(activations=activations)
    if weight.get("dtype") == "fp4" and weight.get("group_size") == 32:
        return fp4("mxfp4", activations)
    raise not_modelled(f"Quark with {str(weight.get('dtype'))[:40]!r} weights")


_READERS: dict[str | None, Callable[[ModelConfig], QuantizationScheme]] = {
    "auto-round": _auto_round,
    "auto_round": _auto_round,
    "intel/auto-round": _auto_round,
    "awq": _gptq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "quark": _quark,
    "mxfp8": lambda _: QuantizationScheme(mxfp8()),
}
