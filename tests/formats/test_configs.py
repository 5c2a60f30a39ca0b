import json
import pickle
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from steptime import SteptimeError, Train, predict, read_config
from steptime.spec.models.catalogue import name_of_hub_id

RECIPES = Path(__file__).parents[3] / "shared" / "recipes"
AXOLOTL = {"base_model": "llama-3.2-1b", "datasets": [{"path": "mine"}], "learning_rate": "2e-4"}
FACTORY = {"model_name_or_path": "llama-3.2-1b", "stage": "sft", "do_train": True, "template": "llama3", "bf16": True}
TRL = {"model_name_or_path": "llama-3.2-1b", "dataset_name": "mine"}
TRAINER = {"model_name_or_path": "llama-3.2-1b", "block_size": 256}
AXOLOTL_LORA = AXOLOTL | {"adapter": "lora", "lora_r": 32, "lora_target_linear": True}
SWIFT = {"model": "llama-3.2-1b", "dataset": "mine", "num_train_epochs": 1, "max_length": 2048}
V1 = {"model": "llama-3.2-1b", "peft_config": {"name": "lora", "r": 4}, "dist_config": {"name": "fsdp2"}}
TUNE = {
    "model": {
        "_component_": "torchtune.models.llama3_2.qlora_llama3_2_1b",
        "lora_attn_modules": ["q_proj", "output_proj"],
    },
    "tokenizer": {"max_seq_len": 512},
    "dataset": {"packed": True},
    "optimizer": {"_component_": "torch.optim.AdamW", "fused": True},
    "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
}
CPU = {"device": "cpu", "pin_memory": True}


def zero(stage, **more):
    return {"bf16": {"enabled": "auto"}, "train_batch_size": "auto", "zero_optimization": {"stage": stage} | more}


@pytest.fixture
def write(tmp_path):
    def write(settings, name="config.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(settings) if name.endswith(".json") else yaml.safe_dump(settings))
        return path

    return write


def parse(text):
    return {name: yaml.safe_load(value) for name, value in (pair.split("=") for pair in text.split())}


@pytest.mark.parametrize(
    ("settings", "tool", "expected"),
    [
        (AXOLOTL, "Axolotl", "method=full batch=1 seq=512 checkpointing=no precision=bf16 loss=plain epochs=1"),
        (
            FACTORY,
            "LLaMA",
            "method=lora lora_rank=8 lora_targets=all-linear batch=8 seq=2048 checkpointing=yes epochs=3",
        ),
        (TRL, "TRL", "method=full batch=8 seq=1024 checkpointing=yes precision=amp-bf16 loss=chunked"),
        (TRAINER, "Trainer", "method=full batch=8 seq=256 checkpointing=no precision=bf16 loss=plain"),
    ],
)
def test_omitted_keys_take_the_tools_own_defaults(write, settings, tool, expected):
    config = read_config(write(settings))
    expected = parse(expected + " optimizer=adamw-fused sharding=ddp accumulation=1 attention=sdpa")
    assert config.tool.startswith(tool)
    assert {name: config.fields[name] for name in expected} == expected
    assert config.unmodelled == ()
    assert f"batch {expected['batch']}" in config.notes()[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (AXOLOTL_LORA | {"lora_dropout": 0.05}, "method=lora lora_rank=32 lora_targets=all-linear lora_dropout=0.05"),
        (
            AXOLOTL | {"adapter": "qlora", "lora_target_modules": ["q_proj", "mlp.up_proj"]},
            "lora_targets=q_proj+up_proj",
        ),
        (AXOLOTL | {"adapter": None, "lora_r": 8, "load_in_8bit": False, "wandb_project": None}, "method=full"),
        (AXOLOTL | {"micro_batch_size": 2, "batch_size": 16}, "batch=2 accumulation=8"),
        (AXOLOTL | {"micro_batch_size": 2, "val_set_size": 0.05}, "eval_batch=2"),
        (AXOLOTL | {"sample_packing": True, "flash_attention": True}, "packing=yes attention=flash"),
        (AXOLOTL | {"attn_implementation": "kernels-community/flash-attn3"}, "attention=flash3"),
        (AXOLOTL | {"optimizer": "paged_adamw_8bit", "fp16": True}, "optimizer=paged-adamw-8bit precision=fp16"),
        (AXOLOTL | {"bf16": False, "tf32": True}, "precision=tf32"),
        (AXOLOTL | {"plugins": ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]}, "loss=fused"),
        (AXOLOTL | {"plugins": ["a.LigerPlugin"], "liger_fused_linear_cross_entropy": True}, "loss=fused"),
        (AXOLOTL | {"liger_fused_linear_cross_entropy": True}, "loss=plain"),
        (AXOLOTL | {"chunked_cross_entropy": True}, "loss=chunked"),
        (AXOLOTL | {"gradient_checkpointing": "offload"}, "checkpointing=yes offload=activations"),
        (AXOLOTL | {"deepspeed": zero(2)}, "sharding=zero2 precision=mixed-bf16"),
        (AXOLOTL | {"fsdp_version": 2, "fsdp_config": {"offload_params": True}}, "precision=bf16 offload=parameters"),
        (
            AXOLOTL | {"fsdp": ["full_shard", "auto_wrap"], "fsdp_config": {"fsdp_activation_checkpointing": True}},
            "sharding=fsdp precision=mixed-bf16 checkpointing=yes",
        ),
        (FACTORY | {"finetuning_type": "full"}, "method=full precision=amp-bf16"),
        (FACTORY | {"finetuning_type": "full", "pure_bf16": True}, "precision=bf16"),
        (FACTORY | {"finetuning_type": "full", "deepspeed": zero(3)}, "precision=mixed-bf16 sharding=zero3"),
        (FACTORY | {"deepspeed": zero(2, offload_optimizer=CPU)}, "offload=optimizer"),
        (FACTORY | {"deepspeed": zero(3, offload_optimizer=CPU, offload_param=CPU)}, "offload=parameters"),
        (FACTORY | {"quantization_bit": 4, "lora_target": "q_proj,v_proj"}, "method=qlora lora_targets=q_proj+v_proj"),
        (FACTORY | {"gradient_checkpointing": False, "flash_attn": "fa2"}, "checkpointing=yes attention=flash"),
        (FACTORY | {"disable_gradient_checkpointing": True}, "checkpointing=no"),
        (FACTORY | {"stage": "pt", "enable_liger_kernel": True}, "packing=yes loss=fused precision=bf16"),
        (FACTORY | {"val_size": 0.1, "eval_strategy": "steps"}, "eval_batch=8"),
        (TRL | {"use_peft": True}, "method=lora lora_rank=16 lora_dropout=0.05 lora_targets=q_proj+v_proj"),
        (TRL | {"lora_r": 8}, "method=full"),
        (TRL | {"torch_dtype": "bfloat16", "max_seq_length": 4096}, "precision=bf16 seq=4096"),
        (
            TRL | {"model_init_kwargs": {"dtype": "bfloat16", "attn_implementation": "eager"}},
            "precision=bf16 attention=eager",
        ),
        (TRL | {"fp16": True, "activation_checkpointing": False}, "precision=amp-fp16 checkpointing=no"),
        (TRL | {"accelerate_config": "zero3"}, "sharding=zero3 gpus=8 precision=mixed-bf16"),
        (TRL | {"accelerate_config": "fsdp2", "num_processes": 4}, "sharding=fsdp gpus=4"),
        (
            TRL | {"activation_offloading": True, "use_liger_kernel": True},
            "offload=activations loss=chunked fused_kernels=yes",
        ),
        (
            TRAINER | {"bf16": "true", "optim": "adamw_torch", "torch_compile": True},
            "precision=bf16 optimizer=adamw compile=yes",
        ),
        (
            TRAINER | {"bf16": True, "dtype": "bfloat16", "fsdp": "shard_grad_op auto_wrap"},
            "precision=mixed-bf16 sharding=zero2",
        ),
        (TRAINER | {"bf16": True, "dtype": "float32"}, "precision=amp-bf16 engine=transformers"),
        (TRAINER | {"fsdp": "hybrid_shard"}, "sharding=hsdp"),
        (
            TRAINER | {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}},
            "sync_each_batch=yes",
        ),
        (TRL | {"pad_to_multiple_of": "auto"}, "engine=trl objective=sft"),
        (TRL | {"use_peft": True, "use_dora": True, "load_in_8bit": True}, "method=lora dora=yes quantization=int8"),
        (TRL | {"gradient_checkpointing_kwargs": {"selective": True}}, "checkpointing=selective"),
        (TRL | {"beta": 0.1}, "objective=dpo"),
        (TRL | {"output_dir": "llama-sft-dpo", "precompute_ref_log_probs": True}, "objective=dpo reference=no"),
        (TRL | {"desirable_weight": 2}, "objective=kto"),
        (
            TRL | {"num_generations": 8, "max_completion_length": 256, "max_prompt_length": 128, "use_vllm": True},
            "objective=grpo seq=384 new_tokens=256 reference=no generation_engine=vllm memory_utilization=0.3",
        ),
        (TRL | {"beta": 0.04, "use_vllm": True, "vllm_mode": "server"}, "reference=yes generation_gpus=1 gpus=2"),
        (AXOLOTL | {"rl": "orpo"}, "engine=axolotl objective=dpo reference=no"),
        (AXOLOTL | {"rl": "grpo", "trl": {"max_completion_length": 100}}, "objective=grpo new_tokens=100"),
        (AXOLOTL | {"reward_model": True}, "objective=reward"),
        (AXOLOTL | {"context_parallel_size": 2, "dp_shard_size": 4}, "context_parallel=2 gpus=8"),
        (AXOLOTL | {"optimizer": "muon"}, "optimizer=muon"),
        (AXOLOTL | {"bf16": False}, "precision=tf32"),
        (
            AXOLOTL | {"activation_offloading": True, "fsdp_config": {"offload_params": True}},
            "offload=parameters+activations",
        ),
        (AXOLOTL_LORA | {"lora_modules_to_save": ["lm_head", "embed_tokens"]}, "modules_to_save=embed_tokens+lm_head"),
        (AXOLOTL_LORA | {"gptq": True, "lora_mlp_kernel": False}, "method=lora quantization=int4 fused_lora=no"),
        (
            AXOLOTL_LORA
            | {"load_in_4bit": True, "quantize_moe_experts": True, "lora_target_parameters": ["mlp.experts.down_proj"]},
            "method=qlora quantize_experts=yes lora_targets=all-linear+experts.down_proj",
        ),
        (
            AXOLOTL | {"adapter": "lora", "lora_target_modules": ["linear_attn.out_proj", "shared_expert.up_proj"]},
            "lora_targets=out_proj+shared_expert.up_proj",
        ),
        (
            AXOLOTL | {"adapter": "lora", "lora_target_modules": r"model.layers.[\d]+.(mlp|self_attn).(up|q)_proj"},
            "lora_targets=mlp.up_proj+q_proj",
        ),
        (FACTORY | {"stage": "rm"}, "engine=llama-factory objective=reward"),
        (FACTORY | {"use_unsloth": True}, "engine=unsloth loss=fused offload=activations"),
        (SWIFT, "engine=ms-swift method=lora lora_rank=8 lora_dropout=0.05 batch=1 checkpointing=yes precision=bf16"),
        (
            SWIFT | {"tuner_type": "full", "deepspeed": "zero3_offload"},
            "sharding=zero3 offload=parameters precision=mixed-bf16",
        ),
        (
            SWIFT | {"quant_bits": 4, "rlhf_type": "dpo", "attn_impl": "flash_attn"},
            "method=qlora objective=dpo attention=flash",
        ),
        (V1, "engine=llama-factory method=lora lora_rank=4 sharding=fsdp seq=2048 checkpointing=yes optimizer=adamw"),
        (V1 | {"peft_config": None, "cp_size": 2}, "method=full precision=mixed-bf16 context_parallel=2"),
        (
            TUNE,
            "engine=torchtune model=llama-3.2-1b method=qlora lora_targets=q_proj+o_proj loss=chunked seq=512",
        ),
        (
            TUNE | {"model": {"_component_": "torchtune.models.qwen2_5.qwen2_5_0_5b"}, "optimizer_in_bwd": True},
            "model=qwen2.5-0.5b method=full optimizer=adamw-fused optimizer_in_backward=yes",
        ),
        (TRAINER | {"deepspeed": {"fp16": {"enabled": True}}}, "precision=mixed-fp16 sharding=ddp"),
    ],
)
def test_settings_become_fields(write, settings, expected):
    config, expected = read_config(write(settings)), parse(expected)
    assert {name: config.fields.get(name) for name in expected} == expected
    assert config.unmodelled == ()
    assert len(config.cases()) == 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (AXOLOTL_LORA | {"unsloth_lora_mlp": True}, "Unsloth"),
        (AXOLOTL | {"processor_type": "AutoProcessor"}, "images"),
        (AXOLOTL | {"plugins": ["mine.DistilPlugin"]}, "DistilPlugin"),
        (AXOLOTL | {"optimizer": "came_pytorch"}, "came_pytorch"),
        (AXOLOTL | {"flex_attention": True}, "flex"),
        (AXOLOTL | {"speculative_draft_heads": 4}, "speculative_draft_heads"),
        (AXOLOTL_LORA | {"lora_modules_to_save": ["mlp"]}, "lora_modules_to_save"),
        (FACTORY | {"template": "qwen2_vl"}, "images"),
        (FACTORY | {"finetuning_type": "freeze"}, "freeze"),
        (FACTORY | {"lora_target": "q_proj,lm_head"}, "lm_head"),
        (FACTORY | {"deepspeed": zero(3, offload_param={"device": "nvme"})}, "nvme"),
        (FACTORY | {"deepspeed": zero(3, zero_quantized_weights=True)}, "deepspeed.zero_optimization.zero_quantized"),
        (TRL | {"max_length": None}, "no cap"),
        (TRAINER | {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (TRAINER | {"fsdp": "hybrid_shard_zero2"}, "hybrid_shard_zero2"),
        (TRAINER | {"activation_checkpointing_kwargs": {"every_n_layers": 2}}, "every_n_layers"),
    ],
)
def test_what_is_not_modelled_is_named(write, settings, named):
    assert named in " ".join(read_config(write(settings)).unmodelled)


@pytest.mark.parametrize(
    ("settings", "name", "complaint"),
    [
        (AXOLOTL | {"rl": "ebft"}, "a.yaml", "EBFT"),
        (FACTORY | {"stage": "ppo"}, "a.yaml", "PPO"),
        (TRL, "my-ppo.yaml", "PPO"),
        (SWIFT | {"tuner_type": "ful"}, "a.yaml", "tuner_type is 'ful'"),
        (FACTORY | {"finetuning_type": "ful"}, "a.yaml", "finetuning_type is 'ful'"),
        (TRL | {"use_lora": True, "max_seq_length": 4096}, "a.yaml", "not read, since TRL 1.20 has no use_lora"),
        (TRL | {"colour": "red", "shape": "round"}, "a.yaml", "not read.*colour, shape"),
        ({"model": {"path": "gpt2"}, "max_length": 512}, "a.yaml", "a tool that is not read"),
        ({"pretrain": "gpt2", "max_length": 512}, "a.yaml", "not read"),
        (FACTORY | {"use_peft": True}, "a.yaml", "ambiguous.*trl:"),
        (zero(2), "a.json", "a DeepSpeed config"),
        ({"colour": "red"}, "a.yaml", "no key of"),
        ([1, 2], "a.yaml", "no settings"),
        (TRL | {"deepspeed": "missing.json"}, "a.yaml", "deepspeed points to missing.json"),
        (TRL | {"deepspeed": zero(4)}, "a.yaml", "zero_optimization.stage is 4"),
        (TRL | {"packing": "maybe"}, "a.yaml", "packing is 'maybe'"),
        (AXOLOTL | {"sequence_len": "4,096"}, "a.yaml", "sequence_len is '4,096'"),
        (AXOLOTL | {"micro_batch_size": 0}, "a.yaml", "at least 1"),
    ],
)
def test_refusals_name_their_cause(write, settings, name, complaint):
    with pytest.raises(SteptimeError, match=complaint):
        read_config(write(settings, name))


def test_each_setting_left_out_bounds_the_memory_by_a_case(write):
    """Frozen layers need no more than a full run, and no less than the thinnest adapter."""
    config = read_config(write(FACTORY | {"finetuning_type": "freeze", "per_device_train_batch_size": 1}))
    (case,) = config.cases(device="l4")
    result = config.qualify(predict(case))
    thinnest = predict(case.replace(method="lora", lora_rank=1, precision="bf16"))
    assert result.interval("reserved_memory_bytes") == (thinnest.reserved_memory_bytes, result.reserved_memory_bytes)
    assert "(freeze). That can lower memory by" in result.warnings[-1]
    verdicts = [config.qualify(predict(*config.cases(device=name))).fits for name in ("h100-sxm", "rtx-4080")]
    assert verdicts == [True, None]


@pytest.mark.parametrize(
    "settings", [AXOLOTL | {"adapter": "lora", "lora_target_linear": True}, FACTORY, TRL | {"use_peft": True}, SWIFT]
)
def test_a_file_and_the_engine_flag_take_the_same_defaults(write, settings):
    (case,) = read_config(write(settings)).cases(device="h100-sxm", gpus=2)
    flags = Train(model=case.model, device=case.device, gpus=2, engine=case.engine, method="lora")
    assert predict(case).case.effective() == predict(flags).case.effective()


def test_a_trl_file_that_names_no_trainer_says_what_it_assumes(write):
    assert "Assuming SFT" in read_config(write(TRL)).notes()[1]
    assert read_config(write(TRL, "my-dpo.yaml")).fields["objective"] == "dpo"


def test_an_axolotl_file_for_fsdp1_is_answered_for_a_release_that_runs_it(write):
    config = read_config(write(AXOLOTL_LORA | {"fsdp": ["full_shard"]}))
    result = config.qualify(predict(*config.cases(device="l40s", gpus=2)))
    assert (result.case.engine_version, "will not start" in result.warnings[-1]) == ("0.13", True)


def test_a_multimodal_run_gets_one_image_where_the_model_has_a_tower(write):
    config = read_config(write(FACTORY | {"template": "qwen3_vl"}))
    assert [config.cases(model=name, device="l40s")[0].images for name in ("qwen3-vl-8b", "qwen3-8b")] == [1, 0]


@pytest.mark.skipif(not RECIPES.is_dir(), reason="needs the tools' example configs")
def test_most_of_the_tools_own_examples_get_a_verdict(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    paths, verdicts = [path for path in RECIPES.rglob("*.y*ml") if path.parent.name != "accelerate"], 0
    for path in paths:
        with suppress(SteptimeError):
            config = read_config(path)
            model = name_of_hub_id(str(config.fields["model"])) or "llama-3.1-8b"
            verdicts += config.qualify(predict(*config.cases(model=model, device="h100-sxm"))).fits is not None
    assert verdicts >= 0.85 * len(paths)


def test_a_prefix_settles_which_tool(write):
    assert read_config(f"trl:{write(TRAINER)}").fields["loss"] == "chunked"


@pytest.mark.parametrize("name", ["training_args.bin", "renamed.yaml"])
def test_a_pickle_is_never_opened(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(TRL))
    with pytest.raises(SteptimeError, match=f"{name} is a pickle"):
        read_config(tmp_path / name)


def test_yaml_cannot_build_objects(tmp_path):
    (tmp_path / "a.yaml").write_text("base_model: !!python/object/apply:os.getcwd []")
    with pytest.raises(SteptimeError, match="line 1: not plain YAML"):
        read_config(tmp_path / "a.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("base_model: gpt2\r\n# café\r\nsequence_len: 64\r\n".encode(encoding))
    assert read_config(tmp_path / "a.yaml").cases()[0].seq == 64


def test_files_are_found_above_the_config(write):
    write(zero(1), "deepspeed/z1.json")
    plugin = {"deepspeed_config_file": "deepspeed/z1.json"}
    write(
        {"distributed_type": "DEEPSPEED", "num_processes": 16, "num_machines": 4, "deepspeed_config": plugin},
        "launch.yaml",
    )
    config = read_config(write(TRL | {"accelerate_config": "launch.yaml"}, "recipes/sft.yaml"))
    (case,) = config.cases()
    assert (case.sharding, case.gpus, case.nodes, config.unmodelled) == ("zero1", 16, 4, ())


def test_a_dump_of_real_training_arguments_has_nothing_unmodelled(tmp_path):
    transformers = pytest.importorskip("transformers")
    args = transformers.TrainingArguments(str(tmp_path), per_device_train_batch_size=3, eval_strategy="epoch")
    (tmp_path / "args.json").write_text(args.to_json_string())
    config = read_config(tmp_path / "args.json")
    assert (config.cases(model="gpt2")[0].batch, config.fields["eval_batch"], config.unmodelled) == (3, 8, ())
    with pytest.raises(SteptimeError, match="names no model"):
        config.cases()


def test_flags_override_the_file_and_max_steps_sizes_the_job(write):
    config = read_config(write(TRL | {"max_steps": 10, "gradient_accumulation_steps": 2}))
    assert [case.tokens for case in config.cases(batch="1,4", gpus=2)] == [10 * 2 * 2 * 1024, 10 * 4 * 2 * 2 * 1024]
    assert read_config(write(TRL)).cases(tokens=100)[0].tokens == 100


@pytest.mark.parametrize(
    ("settings", "fits"),
    [
        (AXOLOTL_LORA, True),
        (AXOLOTL_LORA | {"base_model": "llama-3.1-70b"}, False),
        (AXOLOTL_LORA | {"my_own_trick": True}, True),
        (AXOLOTL_LORA | {"base_model": "qwen3-14b", "my_own_trick": True}, None),
        (AXOLOTL_LORA | {"base_model": "llama-3.1-70b", "my_own_trick": True}, False),
    ],
)
def test_predict_leaves_fits_undecided_only_when_it_is(cli, write, settings, fits):
    outcome = cli("predict train --device l40s --format json --from-config", write(settings))
    (row,) = outcome.json
    assert (outcome.status, row.get("fits"), row["lora_rank"]) == (0, fits, 32)
    assert ("my_own_trick" in outcome.err) == ("my_own_trick" in settings)


@pytest.mark.parametrize(
    ("settings", "autocast"),
    [(AXOLOTL_LORA, True), (FACTORY, True), (FACTORY | {"bf16": False}, False), (AXOLOTL, False)],
)
def test_lora_on_16_bit_weights_runs_under_the_trainers_autocast(write, settings, autocast):
    (case,) = read_config(write(settings)).cases()
    assert case.autocast == autocast


@pytest.mark.parametrize(
    "settings", [AXOLOTL | {"sequence_len": 4096, "pad_to_sequence_len": True}, TRL | {"pad_to_multiple_of": 1024}]
)
def test_rows_padded_to_the_cap_take_as_long_as_full_ones(write, settings):
    config = read_config(write(settings))
    (short,), (full,) = (config.cases(device="h100-sxm", samples=5000, mean_seq=mean) for mean in (300, None))
    assert predict(short).hours == predict(full).hours
    (by_tokens,) = config.cases(device="h100-sxm", tokens=round(5000 * 300 * full.epochs), mean_seq=300)
    assert predict(by_tokens).hours == pytest.approx(predict(full).hours)


def test_settings_that_change_the_padding_or_the_sample_count_are_not_passed_over(write):
    assert read_config(write(TRL | {"padding_free": True})).savings == ("padding_free",)
    assert read_config(write(TRL | {"pad_to_multiple_of": 256})).unmodelled == ("pad_to_multiple_of",)
    capped = read_config(write(FACTORY | {"max_samples": 1000}))
    assert "max_samples keeps 1,000 samples" in capped.remarks[-1]
    assert len(set(capped.assumed)) == len(capped.assumed)
