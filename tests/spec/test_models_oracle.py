"""Each family's reading of a config, against the model that transformers builds from it."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from steptime import SteptimeError
from steptime.graph.workloads.generate import replica_of
from steptime.spec.blocks import Attention, Experts
from steptime.spec.case import Generate
from steptime.spec.device import load_device
from steptime.spec.models.catalogue import catalogue_names
from steptime.spec.models.families.registry import MEASURED_AS, NOT_IN_TRANSFORMERS, all_families
from steptime.spec.models.load import architecture_from_config, load_architecture, load_config
from steptime.spec.models.multimodal import MULTIMODAL

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FIXTURES = Path(__file__).parents[1] / "fixtures" / "models"
BUILDABLE = sorted(all_families().keys() - NOT_IN_TRANSFORMERS)
# AutoModelForCausalLM has no class for these, which transformers builds only inside a multimodal model.
HEADLESS = {*MEASURED_AS, "step3p5"}
E2B = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320}
E2B |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "use_double_wide_mlp": True}
VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "num_key_value_heads": None}),
    ("llama", {"tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 8}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    ("qwen2", {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 0}),
    ("qwen3", {"attention_bias": True}),
    ("phi3", {"sliding_window": 8}),
    ("gpt2", {"n_inner": 96, "tie_word_embeddings": False}),
    ("gpt_bigcode", {"multi_query": False}),
    ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}),
    ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False}),
    ("qwen3_moe", {"mlp_only_layers": [1], "num_hidden_layers": 4, "decoder_sparse_step": 2}),
    ("llama4_text", {"moe_layers": [0], "no_rope_layers": [0, 0]}),
    ("deepseek_v3", {"attention_bias": True, "first_k_dense_replace": 0}),
    ("glm_moe_dsa", {"indexer_types": ["full", "shared"]}),
    ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True}),
    ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 8, "qkv_bias": False}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 8}),
    ("gemma4_text", E2B),
    ("phimoe", {"lm_head_bias": True, "attention_bias": True}),
    ("nemotron_h", {"moe_latent_size": 24, "use_bias": True, "mlp_bias": True, "use_conv_bias": False}),
]
TINY = [pytest.param(family, {}, id=family) for family in BUILDABLE] + [
    pytest.param(family, changes, id=f"{family}-{next(iter(changes))}") for family, changes in VARIANTS
]


def tiny(family, changes=()):
    return json.loads(next(FIXTURES.rglob(f"{family}.json")).read_text()) | dict(changes)


def their_config(fields):
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {fields['model_type']}")
    return transformers.AutoConfig.for_model(**{k: v for k, v in fields.items() if k != "quantization_config"})


def build(fields, device="meta"):
    config = their_config(fields)
    with torch.device(device):
        if config.model_type not in HEADLESS:
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model = getattr(transformers, type(config).__name__.replace("Config", "Model"))(config)
        model.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if getattr(config, "tie_word_embeddings", False):
            model.lm_head.weight = model.embed_tokens.weight
        return model


def count_params(model):
    return sum(parameter.numel() for parameter in model.parameters())


def their_linears(model):
    found = Counter()
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D) and path not in (
            "lm_head",
            "model.per_layer_model_projection",
        ):
            shape = module.weight.shape if isinstance(module, transformers.Conv1D) else module.weight.T.shape
            found[path.rpartition(".")[2], *shape, module.bias is not None] += 1
    return found


def our_linears(architecture):
    found = Counter()
    for layer, count in architecture.layers:
        linears = [linear for linear, copies in layer.matrices() if copies == 1]
        if isinstance(experts := layer.feed_forward, Experts) and experts.linear_router:
            linears.append(experts.router)
        for linear in linears:
            found[linear.name, linear.inputs, linear.outputs, linear.bias] += count
    return found


def held_bytes(holder, seen):
    """Bytes of the floating-point tensors that a cache object reaches."""
    if id(holder) in seen:
        return 0
    seen.add(id(holder))
    if isinstance(holder, torch.Tensor):
        return holder.nbytes * holder.is_floating_point()
    if isinstance(holder, dict):
        return sum(held_bytes(value, seen) for value in holder.values())
    if isinstance(holder, list | tuple):
        return sum(held_bytes(value, seen) for value in holder)
    return held_bytes(vars(holder), seen) if hasattr(holder, "__dict__") and not isinstance(holder, type) else 0


@pytest.mark.parametrize(("family", "changes"), TINY)
def test_parameters_and_linear_layers_match(family, changes):
    fields = tiny(family, changes)
    ours, theirs = architecture_from_config(fields), build(fields)
    assert ours.params == count_params(theirs)
    assert our_linears(ours) == their_linears(theirs)


# transformers also keeps the buffers of DeepSeek-V4's pooling, and its keys twice.
@pytest.mark.parametrize(("family", "changes"), [one for one in TINY if one.id != "deepseek_v4"])
def test_the_cache_after_a_prompt_matches(family, changes):
    fields, length = tiny(family, changes), 40
    with torch.no_grad():
        output = build(fields, "cpu").eval()(torch.randint(3, 300, (1, length)), use_cache=True)
    theirs = next(value for value in output.values() if isinstance(value, transformers.Cache))
    architecture = architecture_from_config(fields)
    case = Generate(model=family, engine="transformers", precision="fp32")
    ours = replica_of(case, architecture, load_device("h100-sxm")).request
    # Between steps, a sliding layer leaves room in its window for the next token.
    assert ours.bytes_at(length, beyond_window=-1) == held_bytes(theirs.layers, set())


@pytest.mark.parametrize("family", BUILDABLE)
def test_omitted_keys_take_the_defaults_of_transformers(family):
    """Only the width and the depth are given. Reading all that transformers then fills in must change nothing."""
    fields = {"model_type": family, "hidden_size": 768, "num_hidden_layers": 6}
    fields |= {
        "deepseek_v2": {"num_experts_per_tok": 2},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
        "llama4_text": {"hidden_size": 640},
        "ministral": {"head_dim": 24},
        "hunyuan_v1_dense": {"head_dim": 24},
        "hunyuan_v1_moe": {"head_dim": 24},
        "ernie4_5_moe": {"hidden_size": 640},
        "nemotron_h": {"num_hidden_layers": 4},
    }.get(family, {})
    ours = architecture_from_config(fields)
    saved = architecture_from_config(json.loads(their_config(fields).to_json_string(use_diff=False)))
    assert vars(ours) == vars(saved)
    assert ours.params == count_params(build(fields))


def test_gemma_3_slides_in_five_layers_of_six():
    layers = load_architecture("gemma-3-27b").layers
    types = their_config(load_config("gemma-3-27b")).layer_types
    assert all(isinstance(layer.mixer, Attention) for layer, _ in layers)
    assert {layer.mixer.window: count for layer, count in layers} == {
        1024: types.count("sliding_attention"),
        None: types.count("full_attention"),
    }


def test_transformers_accepts_every_catalogue_config():
    for name in catalogue_names():
        family = load_architecture(name).family
        if family in transformers.CONFIG_MAPPING:
            saved = json.loads(their_config(load_config(name)).to_json_string(use_diff=False))
            assert architecture_from_config(saved).params == load_architecture(name).params, name


def test_published_configs_have_the_parameters_of_transformers(shared):
    checked = 0
    for path in sorted((shared / "configs").glob("*.json")):
        architecture = load_architecture(str(path))
        if architecture.family in transformers.CONFIG_MAPPING:
            assert architecture.params == count_params(build(load_config(str(path)))), path.name
            checked += 1
    assert checked >= 45


def test_real_checkpoints_have_the_parameters_of_transformers(shared):
    answered, seen = 0, set()
    for folder in sorted((shared / "checkpoints").glob("*--*")):
        with suppress(SteptimeError):
            model = load_architecture(str(folder))
            answered += 1
            # One of each family, since building the largest takes a second.
            if model.family in transformers.CONFIG_MAPPING and model.family not in seen:
                seen.add(model.family)
                assert model.params == count_params(build(load_config(str(folder)))), folder.name
    assert answered == 84


VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
TOWERS = [
    ("qwen2_vl", {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}, {}),
    ("qwen2_5_vl", QWEN_VISION | {"fullatt_block_indexes": [1]}, {}),
    ("qwen3_vl", QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}, {}),
    ("qwen3_vl_moe", QWEN_VISION, {}),
    ("qwen3_5", QWEN_VISION, {}),
    ("qwen3_5_moe", QWEN_VISION, {}),
    ("gemma3", VISION, {}),
    ("gemma3", VISION | {"vision_use_head": False, "image_size": 896, "patch_size": 14}, {}),
    ("gemma4", VISION | {"num_key_value_heads": 2}, {}),
    ("gemma4_unified", {}, {"audio_config": {}}),
    ("mistral3", VISION, {}),
    ("llava", VISION, {}),
    ("llava", VISION | {"model_type": "pixtral"}, {}),
    ("internvl", VISION, {}),
    ("internvl", VISION | {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": True}, {}),
    ("llama4", VISION, {}),
    ("kimi_k25", VISION, {"projection_hidden_size": 32}),
]


def tower_params(outer, vision, more):
    fields = {"text_config": tiny(MULTIMODAL[outer].text_type), "vision_config": vision} | more
    ours = architecture_from_config({"model_type": outer} | fields)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(their_config({"model_type": outer} | fields))
    text = ("language_model", "lm_head")
    return ours.vision.params, sum(
        one.numel() for name, one in model.named_parameters() if not any(map(name.count, text))
    )


@pytest.mark.parametrize(("outer", "vision", "more"), TOWERS, ids=[outer for outer, *_ in TOWERS])
def test_a_tower_has_the_parameters_of_transformers(outer, vision, more):
    ours, theirs = tower_params(outer, vision, more)
    assert ours == theirs


def test_gemma_4_loads_an_audio_encoder_too():
    ours, theirs = tower_params("gemma4", {}, {"audio_config": {}})
    assert ours == pytest.approx(theirs, rel=1e-3)
