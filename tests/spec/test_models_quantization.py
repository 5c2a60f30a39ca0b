"""Quantised checkpoints: which weights are in which format, and their bytes."""

import json
from math import prod
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steptime import SteptimeError
from steptime.spec.models.load import architecture_from_config, load_architecture
from steptime.spec.models.quantization.apply import quantized_weights

FIXTURES = Path(__file__).parents[1] / "fixtures" / "models"
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def tiny(family="llama", **changes):
    return json.loads((FIXTURES / f"{family}.json").read_text()) | changes


def read(quantization, family="llama", **changes):
    return architecture_from_config(tiny(family, quantization_config=quantization, **changes))


def compressed(kind, bits, group=None, inputs=None, **more):
    weights = {"type": kind, "num_bits": bits, "group_size": group}
    group_0 = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group_0}} | more


def formats(model, index):
    """Of one layer, by name. The routed experts' come last, and so stand for those of the same name."""
    layer, _ = model.layers[model.order[index]]
    return {linear.name: linear.stored and linear.stored.name for linear, _ in layer.matrices()}


def weight_bytes(model):
    return 2 * model.params + sum((stored.bytes - 2) * count for stored, count in quantized_weights(model))


MX = {"dtype": "fp4", "group_size": 32}
FP4_INPUTS = {"type": "float", "num_bits": 4}


@pytest.mark.parametrize(
    ("quantization", "name", "bits", "activations"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "int4", 4 + (16 + 4) / 128, None),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, "int4", 4 + (16 + 4) / 32, None),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8", 8, None),
        ({"quant_method": "auto-round", "bits": 4, "group_size": 64}, "int4", 4 + (16 + 4) / 64, None),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp", "act_bits": 4}, "mxfp4", 4.25, "fp4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "nf4", 4.5, None),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, "nf4", 4 + 8 / 64 + 32 / 64 / 256, None),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8", 8 + 32 / 128**2, "fp8"),
        ({"quant_algo": "FP8"}, "fp8", 8, "fp8"),
        (NVFP4, "nvfp4", 4.5, "fp4"),
        (NVFP4 | {"quant_algo": "W4A16_NVFP4"}, "nvfp4", 4.5, None),
        ({"quant_method": "quark", "global_quant_config": {"weight": MX, "input_tensors": MX}}, "mxfp4", 4.25, "fp4"),
        (compressed("int", 4, 32), "int4", 4.5, None),
        (compressed("int", 8, inputs={"type": "int", "num_bits": 8}), "int8", 8, "int8"),
        (compressed("float", 8), "fp8", 8, None),
        (compressed("float", 4, 16, FP4_INPUTS), "nvfp4", 4.5, "fp4"),
        (compressed("float", 4, 32), "mxfp4", 4.25, None),
    ],
)
def test_each_format_has_its_bits_and_its_activations(quantization, name, bits, activations):
    model = read(quantization)
    assert {stored for stored, _ in quantized_weights(model)} == {(name, bits / 8, activations)}
    assert (model.quantization, model.head_format) == (name, None)


@pytest.mark.parametrize(
    "skipped",
    [
        {"modules_to_not_convert": ["self_attn", "gate", "lm_head"]},
        {"ignore": ["model.layers.*.self_attn"]},
        {"ignore": ["re:.*self_attn.*"]},
        {"ignore": [r"re:model\.language_model\.layers\.\d+\.self_attn"]},
        {"exclude_modules": [f"language_model.model.layers.{index}.self_attn*" for index in (0, 1)]},
    ],
)
def test_every_way_to_skip_attention(skipped):
    found = formats(read(NVFP4 | skipped), 1)
    assert {name for name, stored in found.items() if stored} == {"gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("model.layers.1", [1]),
        ("model.layers.1.*", [1]),
        ("model.layers.1*", [1, 10, 11]),
        ("*.layers.11.mlp.*", [11]),
        (r"re:.*layers\.[0-2]\.", [0, 1, 2]),
        (r"re:.*layers\.\d\d\.", [10, 11]),
        ("model.visual.blocks.1.mlp", []),
        ("mtp.layers.0*", []),
    ],
)
def test_a_skip_list_may_name_single_layers(pattern, layers):
    model = read(NVFP4 | {"ignore": [pattern]}, num_hidden_layers=12)
    assert [index for index in range(12) if not formats(model, index)["up_proj"]] == layers


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("gpt_oss", {"quant_method": "mxfp4"}),
        ("gemma4_text", NVFP4 | {"ignore": ["model.layers.*.mlp*", "self_attn"]}),
        ("nemotron_h", NVFP4 | {"ignore": [r"re:backbone.*mixer\.\w+_proj", "shared_experts"]}),
        ("deepseek_v3", NVFP4 | {"ignore": ["re:.*self_attn", "re:.*shared_experts", r"re:.*mlp\.\w+_proj"]}),
        ("qwen3_moe", {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {"group_size": 64}}}),
        ("mixtral", {"quant_method": "auto-round", "extra_config": {r".*self_attn\..*": {"bits": 16}}}),
    ],
)
def test_only_the_routed_experts(family, quantization):
    matrices = [matrix for layer, _ in read(quantization, family).layers for matrix in layer.matrices()]
    assert {(copies > 1, linear.stored is not None) for linear, copies in matrices} == {(True, True), (False, False)}


def test_modelopt_mixes_formats_and_may_quantise_the_head():
    layers = {"model.layers.0.self_attn.q_proj": "FP8", "model.layers.0.mlp": "NVFP4", "lm_head": "W4A16_NVFP4"}
    listed = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    model = read({"quant_algo": "MIXED_PRECISION", "quantized_layers": listed})
    assert [formats(model, 0)[name] for name in ("q_proj", "k_proj", "up_proj")] == ["fp8", None, "nvfp4"]
    assert not any(formats(model, 1).values())
    assert model.head_format.name == model.quantization == "nvfp4"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is not modelled"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "3-bit"),
        ({"quantization_config": {"quant_method": "auto-round", "bits": 2}}, "2-bit"),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "quant_method None"),
        ({"quantization_config": {"quant_method": "modelopt"}}, "quant_algo is missing"),
        ({"quantization_config": {"quant_algo": "FP6"}}, "'FP6' is not modelled"),
        ({"quantization_config": {"quant_algo": "MIXED_PRECISION"}}, "quantized_layers is missing"),
        ({"quantization_config": compressed("float", 4, 64)}, "groups of 64"),
        ({"quantization_config": NVFP4 | {"ignore": ["re:("]}}, "not a regular expression"),
        ({"quantization_config": {"quant_method": "quark"}}, "no single format"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "no config_groups"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_quantisation_is_never_read_as_16_bit(changes, words):
    with pytest.raises(SteptimeError, match=words):
        architecture_from_config(tiny(**changes))


def folder(path, config, **files):
    for name, content in {"config": config, **files}.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return str(path)


@pytest.mark.parametrize(
    ("files", "weights", "cache"),
    [
        ({"hf_quant_config": {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}}, "fp8", "fp8"),
        ({"hf_quant_config": {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}}, None, "fp8"),
        ({"hf_quant_config": NVFP4 | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}, "nvfp4", "fp8"),
        ({"quantize_config": {"bits": 4, "group_size": 128}}, "int4", None),
        ({"quant_config": {"w_bit": 4, "q_group_size": 128}}, "int4", None),
    ],
)
def test_a_quantisers_own_file(tmp_path, files, weights, cache):
    assert load_architecture(folder(tmp_path, tiny())).quantization is None
    for model in (folder(tmp_path, tiny(), **files), str(tmp_path / "config.json")):
        assert (load_architecture(model).quantization, load_architecture(model).kv_format) == (weights, cache)


@pytest.mark.parametrize("content", ["", "[]", "{}"])
def test_a_broken_side_file_is_named(tmp_path, content):
    (tmp_path / "hf_quant_config.json").write_text(content)
    with pytest.raises(SteptimeError, match=r"hf_quant_config\.json"):
        load_architecture(folder(tmp_path, tiny()))


def save_header(path, tensors):
    """Returns the tensors' bytes. They are not written, since only the header may be read."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + prod(shape) * {"BF16": 2, "F32": 4}.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return end


def llama_tensors(packed):
    """The tiny Llama with 16-bit attention, and an MLP whose tensors `packed` gives."""
    tensors = {"model.embed_tokens.weight": ("BF16", 320, 64), "lm_head.weight": ("BF16", 320, 64)}
    tensors["model.norm.weight"] = ("BF16", 64)
    for layer in ("model.layers.0", "model.layers.1"):
        tensors |= {f"{layer}.{name}_layernorm.weight": ("BF16", 64) for name in ("input", "post_attention")}
        for name, rows in {"q": 64, "k": 32, "v": 32, "o": 64}.items():
            tensors[f"{layer}.self_attn.{name}_proj.weight"] = ("BF16", rows, 64)
        for name in ("gate", "up", "down"):
            tensors |= {f"{layer}.mlp.{name}_proj.{suffix}": tensor for suffix, tensor in packed.items()}
    return tensors


PACKED = {"weight": ("U8", 160, 32), "weight_scale": ("F8_E4M3", 160, 4), "weight_scale_2": ("F32", 1)}


def test_headers_settle_what_is_quantised_and_its_bytes(tmp_path):
    total = save_header(tmp_path / "model-00001-of-00002.safetensors", llama_tensors(PACKED))
    unloaded = ("mtp.fc.weight", "model.layers.2.mlp.up_proj.weight", "model.visual.merger.weight")
    save_header(tmp_path / "model-00002-of-00002.safetensors", dict.fromkeys(unloaded, ("BF16", 999, 999)))
    save_header(tmp_path / "consolidated.safetensors", llama_tensors(PACKED))
    model = load_architecture(folder(tmp_path, tiny(quantization_config=NVFP4)))
    assert weight_bytes(model) == pytest.approx(total, abs=1e-6)
    assert (formats(model, 0)["q_proj"], formats(model, 0)["up_proj"], model.approximations) == (None, "nvfp4", ())

    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert formats(load_architecture(str(tmp_path)), 0)["q_proj"] == "nvfp4"


def test_headers_reveal_what_the_config_does_not_say(tmp_path):
    total = save_header(tmp_path / "model.safetensors", llama_tensors({"weight": ("F8_E4M3", 160, 64)}))
    model = load_architecture(folder(tmp_path, tiny()))
    assert (model.quantization, weight_bytes(model)) == ("fp8", total)

    save_header(tmp_path / "model.safetensors", llama_tensors(PACKED))
    with pytest.raises(SteptimeError, match="no quantization_config describes"):
        load_architecture(str(tmp_path))


def test_files_that_are_not_the_models_weights_are_a_warning(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "config.json alone" in load_architecture(folder(tmp_path, tiny())).approximations[0]
    save_header(tmp_path / "model.safetensors", {"lm_head.weight": ("BF16", 320, 64)})
    assert "the same model" in load_architecture(str(tmp_path)).approximations[0]


def test_no_quantised_checkpoint_is_read_as_16_bit(shared):
    for path in [*(shared / "checkpoints").glob("*FP[48]*"), shared / "faults" / "setups" / "modelopt-fp8-70b"]:
        model = load_architecture(str(path))
        assert weight_bytes(model) < 1.1 * model.params, path.name


JUNK = st.sampled_from([None, True, -1, 0, 3, 10**30, 1.5, "", "x", [], [1], [[]], {}, {"a": 1}, {"a": {"weights": 1}}])
METHODS = ["gptq", "auto-round", "fp8", "modelopt", "compressed-tensors", "bitsandbytes", None]
KEYS = "bits group_size dynamic extra_config weight_block_size quant_algo quantized_layers config_groups ignore"


@settings(max_examples=300)
@given(st.sampled_from(METHODS), st.dictionaries(st.sampled_from([*KEYS.split(), "kv_cache_scheme"]), JUNK, max_size=2))
def test_any_setting_is_answered_or_refused_in_one_line(method, junk):
    try:
        outcome = weight_bytes(read({"quant_method": method} | junk)) > 0
    except SteptimeError as error:
        outcome = "\n" not in str(error)
    assert outcome
