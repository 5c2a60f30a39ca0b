import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steptime
from steptime import SteptimeError
from steptime.spec.models.catalogue import FOLDER, catalogue_names
from steptime.spec.models.config import NotModelledError
from steptime.spec.models.families.registry import NOT_IN_TRANSFORMERS, all_families
from steptime.spec.models.load import architecture_from_config, hub_id_of, load_architecture, load_config

FIXTURES = Path(__file__).parents[1] / "fixtures" / "models"
FAMILIES = all_families()


def tiny(family="llama", **changes):
    return json.loads(next(FIXTURES.rglob(f"{family}.json")).read_text()) | changes


def refusal(load, source):
    with pytest.raises(SteptimeError) as caught:
        load(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_every_family_has_a_tiny_config():
    assert {path.stem for path in FIXTURES.rglob("*.json")} == FAMILIES.keys() - NOT_IN_TRANSFORMERS


@pytest.mark.parametrize(
    ("name", "params"),
    [("gpt2", 124_439_808), ("llama-3.1-8b", 8_030_261_248), ("granite-13b-v2", 13_077_390_336)],
)
def test_published_parameter_counts(name, params):
    assert load_architecture(name).params == params


def test_a_searched_model_has_a_shape_for_each_layer():
    model = load_architecture("nemotron-super-49b")
    assert round(model.params / 1e9, 1) == 49.9
    assert sum(count for layer, count in model.layers if layer.mixer) == 49
    assert max(layer.feed_forward.width for layer, _ in model.layers) == 28672
    assert "never run" in refusal(load_config, "nemotron-super-49b")


def test_the_catalogue_agrees_with_published_configs(shared):
    renamed = {"gemma-3": "gemma-3-27b", "phi-3": "phi-3-mini-128k"}
    paths = sorted((shared / "configs").glob("*.json"))
    assert len(paths) > 50
    for path in paths:
        name = path.stem.removesuffix(".reconstructed")
        published, ours = load_architecture(str(path)), load_architecture(renamed.get(name, name))
        # Some of these configs were trimmed to their language model.
        for field in published.__dataclass_fields__.keys() - ({"vision"} if published.vision is None else set()):
            assert getattr(ours, field) == getattr(published, field), (name, field)


def test_names_and_known_hub_ids_need_no_network():
    model = load_architecture("llama-3.1-8b")
    assert load_architecture("Llama-3.1-8B") is model
    assert load_architecture("meta-llama/llama-3.1-8b-instruct") is model
    assert hub_id_of("llama-3.1-8b") == "meta-llama/Llama-3.1-8B"
    assert hub_id_of("cs336-small") is hub_id_of("llama-3.1") is None
    names, ids = zip(*map(str.split, (FOLDER / "hub_ids.txt").read_text().lower().splitlines()), strict=True)
    assert len(ids) == len(set(ids))
    assert set(names) <= set(catalogue_names())


@pytest.mark.parametrize("model", ["qwen3-8b", "Qwen/Qwen3-8B"])
def test_finding_a_model_opens_no_other_models_file(model):
    program = f"""
import sys
from steptime.spec.models.load import load_architecture
sys.addaudithook(lambda event, args: event in ("open", "os.scandir", "os.listdir") and print(args[0]))
load_architecture({model!r})
"""
    opened = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    in_catalogue = {path.name for path in map(Path, opened.splitlines()) if path.is_relative_to(FOLDER)}
    assert in_catalogue - {"hub_ids.txt"} == {"qwen3-8b.toml"}


@pytest.mark.parametrize("name", ["llama-3.1", "llama-3.1-8", "llama-3.1-8b-awq", "8b"])
def test_part_of_a_name_is_only_a_suggestion(name):
    message = refusal(load_architecture, name)
    assert message.startswith(f"unknown model {name!r}. Did you mean")


def test_a_file_and_its_folder_are_one_model_until_it_is_edited(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(tiny()))
    assert load_architecture(str(tmp_path)) is load_architecture(str(path))
    path.write_text(json.dumps(tiny(num_hidden_layers=10)))
    assert load_architecture(str(tmp_path)).depth == 10


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(tiny()), encoding=encoding)
    assert load_architecture(str(tmp_path)).hidden == 64


def test_a_loaded_config_is_the_callers_own():
    load_config("gpt-oss-20b")["quantization_config"].clear()
    assert load_config("gpt-oss-20b")["quantization_config"] == {"quant_method": "mxfp4"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"model_type": "llama",\n', "line 2"),
        (b"\x80\x02\xff\xfe\x00\x00", "not JSON text"),
        (b"[" * 100_000, "not JSON text"),
        (b"[]", "names no model_type"),
        (b'{"model_type": "llama"}', "hidden_size is missing"),
        (b" " * 5 * 2**20, "too large"),
    ],
    ids=["empty", "cut", "binary", "deep", "list", "bare", "huge"],
)
def test_broken_files(tmp_path, content, words):
    (tmp_path / "config.json").write_bytes(content)
    message = refusal(load_architecture, str(tmp_path))
    assert words in message
    assert str(tmp_path) in message


def test_paths_without_a_config(tmp_path):
    for path in ("configs/missing.json", "./missing", str(tmp_path / "missing"), "a/\0", "/" + "x" * 5000):
        assert "no file or folder" in refusal(load_architecture, path)
    assert "has no config.json" in refusal(load_architecture, str(tmp_path))
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "base model" in refusal(load_architecture, str(tmp_path))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (tiny(model_type="falcon"), "'falcon' is not modelled"),
        (tiny(model_type="minimax"), "'minimax' is not modelled"),
        (tiny(model_type="bert"), "'bert' has an encoder"),
        (tiny(model_type="t5", is_encoder_decoder=True), "'t5' has an encoder"),
        ({"model_type": "mllama", "text_config": tiny()}, "'mllama' is not modelled"),
        ({"model_type": "gemma3", "text_config": tiny(model_type="olmo")}, "'olmo' is not modelled"),
        ({"model_type": "gemma3"}, "text_config is missing"),
        (tiny(architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (tiny(hidden_act="xielu"), "xielu"),
        (tiny(per_layer_config={"0": {"intermediate_size": 8}}), "per_layer_config"),
        (tiny("qwen3", layer_types=["full_attention", "mamba"]), "mamba"),
        (tiny("qwen3", layer_types=["full_attention"]), "each of the 2 layers"),
        (tiny("gpt2", add_cross_attention=True), "add_cross_attention"),
        (tiny("gemma3_text", use_bidirectional_attention=True), "Bidirectional"),
        (tiny("gemma4_text", num_kv_shared_layers=2), "num_kv_shared_layers"),
        (tiny("deepseek_v3", moe_layer_freq=2), "moe_layer_freq"),
        (tiny("nemotron_h", hybrid_override_pattern="M?"), "'?'"),
        (tiny(hidden_size=0), "hidden_size is 0"),
        (tiny(hidden_size="64"), 'hidden_size is "64"'),
        (tiny(hidden_size=66), "not a multiple of the 4 heads"),
        (tiny(num_key_value_heads=3), "3 KV heads"),
        (tiny(num_hidden_layers=10**9), "num_hidden_layers is 1000000000"),
        (tiny(vocab_size=None), "vocab_size is null"),
        (tiny(tie_word_embeddings="false"), "true or false"),
        (tiny("mixtral", num_experts_per_tok=5), "from 1 to 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_modelled_is_refused_by_name(config, words):
    assert words in refusal(architecture_from_config, config)


def test_a_multimodal_config_lends_its_text_model_the_outer_settings():
    text = {key: value for key, value in tiny("qwen3_vl_text").items() if key != "model_type"}
    outer = {"tie_word_embeddings": True, "quantization_config": {"quant_method": "fp8"}}
    model = architecture_from_config({"model_type": "qwen3_vl", "text_config": text} | outer)
    assert (model.family, model.hidden, model.tied, model.quantization) == ("qwen3_vl_text", 64, True, "fp8")


def test_yarn_stretches_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400}
    assert architecture_from_config(tiny("qwen3", rope_scaling=yarn)).context == 1600


JUNK = st.sampled_from([None, True, -1, 0, 1, 3, 10**30, 1.5, float("nan"), "", "x", [], [1], [[]], {}, {"a": 1}])
EXTRA_KEYS = ["quantization_config", "rope_scaling", "layer_types", "architectures", "text_config", "per_layer_config"]


@settings(max_examples=600)
@given(st.sampled_from(sorted(FAMILIES.keys() - NOT_IN_TRANSFORMERS)), st.data(), JUNK)
def test_any_value_is_answered_or_refused_in_one_line(family, data, junk):
    config = tiny(family)
    config[data.draw(st.sampled_from([*config, *FAMILIES[family].defaults, *EXTRA_KEYS]))] = junk
    try:
        outcome = architecture_from_config(config).params > 0
    except SteptimeError as error:
        outcome = "\n" not in str(error)
    assert outcome


def test_the_models_command(cli):
    rows = {row["name"]: row for row in cli("models --format json").json}
    assert len(rows) >= 40
    assert rows["llama-3.1-8b"]["kv_bytes_per_token"] == 2 * 32 * 8 * 128 * 2
    assert rows["deepseek-v3"]["kv_bytes_per_token"] == 61 * (512 + 64) * 2
    assert rows["mixtral-8x7b"]["active_params"] == pytest.approx(12.9e9, rel=0.01)
    assert rows["qwen3-next-80b-a3b"]["state_bytes"] == 36 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)
    table = cli("models").out.splitlines()
    assert len(table) == len(rows) + 1
    assert max(map(len, table)) <= 80
    assert cli("models --format csv", FIXTURES / "llama.json").csv[0]["hidden"] == "64"
    assert [row["model_type"] for row in cli("models --families --format json").json] == steptime.model_families()
    assert cli("models lama").status == 2


def test_a_flat_config_keeps_its_language_model_at_the_top():
    flat = tiny("qwen2_5_vl_text", model_type="qwen2_5_vl", vision_config={"hidden_size": 32})
    model = architecture_from_config(flat)
    assert (model.family, model.hidden, model.vision.hidden) == ("qwen2_5_vl_text", 64, 32)


@pytest.mark.parametrize("changes", [{"model_type": "falcon"}, {"hidden_act": "xielu"}])
def test_a_decoder_that_is_not_modelled_comes_back_with_its_config(tmp_path, changes):
    (tmp_path / "config.json").write_text(json.dumps(tiny(**changes)))
    with pytest.raises(NotModelledError, match=re.escape(str(tmp_path))) as caught:
        load_architecture(str(tmp_path))
    assert caught.value.config == tiny(**changes)


@pytest.mark.parametrize(
    ("name", "file_bytes"),
    [("gemma-4-e2b", 10_246_357_958), ("gemma-4-12b", 23_919_460_448), ("lfm2-350m", 708_967_936)],
)
def test_weights_and_towers_add_up_to_the_published_files(name, file_bytes):
    (model,) = steptime.models(name)
    assert model.weight_bytes + 2 * model.vision_params == pytest.approx(file_bytes, rel=0.005)
