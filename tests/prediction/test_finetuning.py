"""The fine-tuning tools and their options, against sizes worked out by hand and against public reports."""

import json

import pytest

from steptime import SteptimeError, Train, explain, predict
from steptime.prediction.job import prepare
from steptime.spec.models.load import load_architecture

GIB = 2**30
LLAMA = load_architecture("llama-3.1-8b")
TABLE = LLAMA.vocab * LLAMA.hidden
IN_LAYERS = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
NF4 = 0.5 + 1 / 64 + 4 / 64 / 256


def case(model="llama-3.1-8b", **fields):
    return Train(model=model, **{"device": "h100-sxm", "batch": 1, "seq": 2048} | fields)


def parts(model="llama-3.1-8b", **fields):
    return explain(case(model, **fields)).memory


def launches(model="llama-3.1-8b", **fields):
    return [launch for stage in prepare(case(model, **fields)).graph.stages for launch in stage.launches]


def adapter_params(model="llama-3.1-8b", **fields):
    """AdamW keeps 8 bytes for each."""
    return parts(model, method="lora", **fields)["optimizer"] / 8


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("trl", {"method": "full", "batch": 8, "seq": 1024, "checkpointing": True, "precision": "amp-bf16"}),
        ("axolotl", {"method": "full", "batch": 1, "seq": 512, "checkpointing": False, "loss": "plain"}),
        ("llama-factory", {"method": "lora", "lora_rank": 8, "batch": 8, "checkpointing": True}),
        ("ms-swift", {"method": "lora", "accumulation": 16, "lora_dropout": 0.05}),
        ("torchtune", {"batch": 2, "loss": "chunked", "checkpointing": True}),
        ("unsloth", {"method": "qlora", "optimizer": "adamw-8bit", "offload": "activations", "fused_lora": True}),
    ],
)
def test_an_engine_supplies_only_the_fields_not_given(engine, expected):
    fields = predict(Train(model="qwen3-0.6b", device="l40s", engine=engine)).case.effective()
    assert {name: fields[name] for name in expected} == expected
    given = predict(Train(model="qwen3-0.6b", device="l40s", engine=engine, batch=3, checkpointing=False)).case
    assert (given.batch, given.checkpointing) == (3, False)


@pytest.mark.parametrize(
    ("engine", "packed", "others"), [("transformers", NF4, 4), ("llama-factory", NF4, 2), ("trl", 0.5625, 2)]
)
def test_only_a_bare_loop_upcasts_what_qlora_leaves_unquantised(engine, packed, others):
    weights = parts(engine=engine, method="qlora", lora_rank=1)["weights"]
    assert weights == pytest.approx(IN_LAYERS * packed + 2 * TABLE * others, rel=0.005)


def test_stacked_experts_stay_in_16_bits_unless_the_tool_quantises_them():
    """unslothai/unsloth issue 5344 saw 46 GB after loading, before Unsloth learnt to quantise them."""
    gemma = {"model": "gemma-4-26b-a4b", "method": "qlora"}
    assert parts(**gemma)["weights"] == pytest.approx(46e9, rel=0.15)
    params = load_architecture(gemma["model"]).params
    for fields in ({"engine": "unsloth"}, {"engine": "axolotl", "quantize_experts": True}):
        assert params * NF4 < parts(**gemma, **fields)["weights"] < 1.25 * params * NF4


def test_adapters_on_a_packed_base_leave_it_packed(tmp_path):
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
    config |= {"num_hidden_layers": 8, "num_attention_heads": 32}
    config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_architecture(str(tmp_path))
    packed = model.params - model.outer_params
    expected = packed * (0.5 + 2.5 / 128) + 2 * model.outer_params
    assert parts(str(tmp_path), method="lora", lora_rank=1)["weights"] == pytest.approx(expected, rel=0.01)
    assert parts(str(tmp_path), device="b200")["weights"] == 2 * model.params
    assert parts(method="lora", lora_rank=1, quantization="int8")["weights"] == pytest.approx(
        IN_LAYERS + 4 * TABLE, rel=0.005
    )


def test_a_path_in_a_target_spares_the_routed_experts():
    next80 = "qwen3-next-80b-a3b"
    assert adapter_params(next80, lora_targets="shared_expert.down_proj") == 48 * 16 * (512 + 2048)
    assert adapter_params(next80, lora_targets="experts.down_proj") == 512 * 48 * 16 * (512 + 2048)
    assert adapter_params(next80, lora_targets="down_proj") == 513 * 48 * 16 * (512 + 2048)


def test_a_target_that_the_model_lacks_is_passed_over_and_a_slip_is_not():
    assert adapter_params(lora_targets="q_proj+in_proj") == 32 * 16 * 2 * 4096
    assert "has no in_proj" in predict(case(method="lora", lora_targets="q_proj+in_proj")).warnings[0]
    for targets in ("q_proj+v_prj", "in_proj"):
        with pytest.raises(SteptimeError, match="not a linear layer"):
            predict(case(method="lora", lora_targets=targets))


def test_dora_trains_a_magnitude_for_each_output():
    assert adapter_params(lora_targets="q_proj", dora=True) == 32 * (16 * 2 * 4096 + 4096)


def test_saved_modules_are_copied_and_trained():
    plain, saved = parts(method="lora"), parts(method="lora", modules_to_save="lm_head+embed_tokens")
    assert saved["weights"] - plain["weights"] == pytest.approx(2 * TABLE * 2)
    assert saved["optimizer"] - plain["optimizer"] == pytest.approx(2 * TABLE * 2 * 2)


@pytest.mark.parametrize(
    ("optimizer", "state_bytes"), [("adamw-4bit", LLAMA.params * (1 + 8 / 128)), ("muon", 2 * LLAMA.params + 4 * TABLE)]
)
def test_optimizer_state(optimizer, state_bytes):
    assert parts(optimizer=optimizer)["optimizer"] == pytest.approx(state_bytes, rel=1e-4)


def test_paged_state_gives_way_to_tensors_and_costs_its_transfers():
    paged = {"optimizer": "paged-adamw", "checkpointing": True, "loss": "fused"}
    roomy, tight = predict(case(**paged, device="h200-sxm")), predict(case(**paged))
    assert (roomy.fits, tight.fits, "host_memory_bytes" in roomy.metrics) == (True, True, False)
    # Weights, gradients and fp32 state are 12 bytes a parameter, and the card has 79.6 GiB.
    assert tight.metrics["host_memory_bytes"] > 12 * LLAMA.params - 79.6 * GIB
    assert tight.step_ms > roomy.step_ms + 2 * tight.metrics["host_memory_bytes"] / 64e6


def test_offloads_combine_in_any_order():
    both = case(offload="activations+optimizer", checkpointing=True)
    hosts = [predict(both.replace(offload=each)).metrics["host_memory_bytes"] for each in ("optimizer", "activations")]
    assert (both.offload, predict(both).metrics["host_memory_bytes"]) == ("optimizer+activations", sum(hosts))
    with pytest.raises(SteptimeError, match="offload cannot be"):
        case(offload="none+activations")


def test_each_process_loads_a_whole_model_before_fsdp_shards_it():
    assert predict(case(gpus=4)).metrics["loading_host_memory_bytes"] == 4 * 2 * LLAMA.params


def test_syncing_each_batch_keeps_gradients_sharded():
    fields = {"gpus": 8, "accumulation": 2, "seq": 8192}
    assert parts(**fields)["gradients"] == 8 * parts(**fields, sync_each_batch=True)["gradients"]


def test_fsdp2_gathers_a_layer_at_once_and_fsdp1_each_adapter_too():
    def gathers(version):
        graph = prepare(case(method="lora", gpus=8, engine_version=version)).graph
        forward = next(stage for stage in graph.stages if stage.name == "forward")
        return forward.queued["gather_unit_us"]

    assert (gathers(None), gathers("4.48")) == (32, 32 * (1 + 2 * 7))


@pytest.mark.parametrize(
    ("fields", "kernel"),
    [
        ({}, "cudnn"),
        ({"engine_version": "4.48"}, "flash2"),
        ({"device": "a100-sxm-80gb"}, "flash2"),
        ({"model": "gpt-oss-20b", "engine": "llama-factory", "attention": "sdpa"}, "flash3"),
    ],
)
def test_the_attention_kernel(fields, kernel):
    assert {launch.op.kernel for launch in launches(**fields) if hasattr(launch.op, "kernel")} == {kernel}


def test_sdpa_on_hopper_lies_between_the_two_kernels_that_it_may_pick():
    cudnn, sdpa, flash = (predict(case(seq=32768, attention=name)) for name in ("cudnn", "sdpa", "flash"))
    assert sdpa.interval("step_ms")[0] < cudnn.step_ms < sdpa.step_ms < flash.step_ms < sdpa.interval("step_ms")[1]


def test_compiling_each_layer_leaves_the_loss_as_it_was():
    eager, layers, whole = (parts(seq=8192, compile=how) for how in (False, "layers", True))
    assert whole["logits"] < layers["logits"] == eager["logits"]
    assert layers["activations"] == whole["activations"] < eager["activations"]


def test_trl_trains_and_evaluates_on_tiles_of_logits():
    fields = {"engine": "trl", "method": "lora", "precision": "bf16"}
    assert {launch.op.n for launch in launches(**fields) if launch.role == "lm_head"} == {32768, 128256 % 32768, 4096}
    assert predict(case(**fields, eval_batch=8)).peak_memory_bytes < 2 * LLAMA.params + 8 * 2048 * LLAMA.vocab * 2


@pytest.mark.parametrize(
    ("fields", "tokens_per_s", "gib"),
    [
        ({"checkpointing": False, "loss": "plain"}, 7075, 60.0),
        ({"compile": True}, 7210, 24.9),
        ({"compile": True, "optimizer_in_backward": True, "offload": "activations"}, 7301, 21.8),
        ({"compile": True, "method": "qlora", "offload": "activations"}, 8035, 4.6),
        ({"compile": True, "model": "llama-3.1-70b", "gpus": 8, "offload": "parameters", "seq": 2048}, 1568, 13.9),
    ],
)
def test_the_runs_in_torchtunes_readme(fields, tokens_per_s, gib):
    usual = {"model": "llama-3.2-3b", "device": "a100-sxm-80gb", "batch": 2, "seq": 4096, "packing": True}
    result = predict(case(engine="torchtune", **usual | fields))
    assert result.tokens_per_s == pytest.approx(tokens_per_s, rel=0.25)
    assert result.peak_memory_bytes / GIB == pytest.approx(gib, rel=0.15)


def test_trls_qlora_notebook_on_a_t4_emulates_bf16():
    """It reports 142 s a step and 14.0 GiB."""
    fields = {"engine": "trl", "method": "qlora", "device": "t4", "seq": 1024, "accumulation": 4, "lora_rank": 32}
    result = predict(case("qwen3-14b", **fields, precision="bf16", lora_targets="all-linear"))
    assert (result.fits, result.step_ms) == (True, pytest.approx(142e3, rel=0.25))
    assert result.reserved_memory_bytes / GIB == pytest.approx(14.0, rel=0.15)
    assert "emulates" in result.warnings[0]
    assert predict(case("qwen3-14b", **fields)).case.precision == "fp16"


def test_an_answer_for_no_engine_shows_what_the_tools_need(cli):
    command = "predict train llama-3.1-8b --device rtx-4090 --method qlora"
    bare, named = cli(command).out, cli(f"{command} --engine trl,axolotl,unsloth").out
    assert all(
        words in bare for words in ("bare transformers loop", "--engine trl", "--engine axolotl", "--engine unsloth")
    )
    assert "bare" not in named
    assert all(words in " ".join(named.split()) for words in ("memory", "fits", "unsloth uses", "accumulation 2"))


def test_trl_pads_for_cudnn_and_leaves_the_padding_out_of_its_loss():
    rows = {
        (launch.role, launch.op.m)
        for launch in launches(engine="trl", method="lora", mean_seq=100)
        if hasattr(launch.op, "m")
    }
    assert {("o_proj", 128), ("lm_head", 100)} <= rows


def test_trls_tiles_need_no_narrow_copy_of_the_lm_head():
    fields = {"engine": "trl", "method": "lora", "precision": "amp-bf16", "seq": 16}
    tiled, plain = (predict(case(**fields, loss=loss)).peak_memory_bytes for loss in ("chunked", "plain"))
    assert tiled < 4 * LLAMA.params + 2 * TABLE < plain


def test_a_sharded_trainer_runs_amp_as_mixed_precision():
    sharded = {"engine": "trl", "gpus": 4, "sharding": "fsdp"}
    assert parts(**sharded, precision="amp-bf16") == parts(**sharded, precision="mixed-bf16")
    assert parts(**sharded, objective="dpo")["buffers"] == 2 * 2 * LLAMA.params
