"""The job that a config describes: its size, and what flags that change its method or objective make of it."""

import pytest
import yaml

from steptime import Train, plan, predict, read_config, remedies

AXOLOTL = {"base_model": "llama-3.2-1b", "adapter": "lora", "sequence_len": 1024, "micro_batch_size": 2}
FACTORY = {"model_name_or_path": "qwen3-8b", "stage": "sft", "do_train": True, "template": "qwen3", "bf16": True}
TRL = {"model_name_or_path": "llama-3.2-1b", "dataset_name": "mine", "num_train_epochs": 1, "use_peft": True}
SWIFT = {"model": "llama-3.2-1b", "dataset": "mine", "num_train_epochs": 1, "max_length": 2048}
TUNE = {
    "model": {"_component_": "torchtune.models.llama3_2.lora_llama3_2_1b"},
    "tokenizer": {"max_seq_len": 512},
    "optimizer": {"_component_": "torch.optim.AdamW"},
    "batch_size": 2,
    "epochs": 2,
}
GRPO = TRL | {"num_generations": 16, "per_device_train_batch_size": 16, "max_completion_length": 100}


@pytest.fixture
def config(tmp_path):
    def read(settings):
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
        return read_config(path)

    return read


def steps(config, **fields):
    (case,) = config.cases(device="h100-sxm", **fields)
    result = predict(case)
    return result.hours * 3.6e6 / result.step_ms


@pytest.mark.parametrize(
    ("settings", "fields", "expected"),
    [
        (GRPO, {"samples": 1000}, 1000 * 16 / 16),
        (GRPO | {"num_generations": 4, "num_train_epochs": 2}, {"samples": 1000}, 2 * 1000 * 4 / 16),
        (GRPO | {"max_steps": 7}, {"samples": 1000}, 7),
        (AXOLOTL | {"max_steps": 500, "num_epochs": 3}, {"samples": 10**6, "mean_seq": 600}, 500),
        (AXOLOTL | {"max_steps": 500}, {"samples": 10}, 500),
        (AXOLOTL | {"max_steps": 500}, {"samples": 10, "epochs": 3}, 3 * 10 / 2),
        (TUNE | {"max_steps_per_epoch": 100}, {"samples": 10**6}, 2 * 100),
        (TUNE | {"max_steps_per_epoch": 100}, {"samples": 50}, 2 * 50 / 2),
        (TUNE | {"max_steps_per_epoch": 100}, {"epochs": 10}, 10 * 100),
        (TUNE | {"max_steps_per_epoch": None}, {"samples": 1000}, 2 * 1000 / 2),
    ],
)
def test_the_job_has_as_many_steps_as_the_trainer_would_run(config, settings, fields, expected):
    assert steps(config(settings), **fields) == pytest.approx(expected)


def test_without_a_config_grpos_samples_are_said_to_be_completions(config):
    typed = Train(model="llama-3.2-1b", device="h100-sxm", objective="grpo", samples=1000)
    (read,) = config(GRPO).cases(device="h100-sxm", samples=1000)
    assert ["counts completions" in " ".join(predict(case).warnings) for case in (typed, read)] == [True, False]


@pytest.mark.parametrize(
    ("settings", "seq"),
    [
        (GRPO | {"max_completion_length": 1000}, 512 + 1000),
        (GRPO | {"max_prompt_length": 50}, 50 + 100),
        (SWIFT | {"rlhf_type": "grpo", "max_completion_length": 2000}, 2048 + 2000),
    ],
)
def test_a_completion_takes_no_room_from_its_prompt(config, settings, seq):
    assert config(settings).fields["seq"] == seq


@pytest.mark.parametrize(
    ("settings", "flag", "edit"),
    [
        (FACTORY | {"finetuning_type": "lora"}, {"method": "full"}, {"finetuning_type": "full"}),
        (FACTORY | {"finetuning_type": "full"}, {"method": "lora"}, {"finetuning_type": "lora"}),
        (TRL | {"fsdp": "full_shard", "dtype": "bfloat16"}, {"method": "full"}, {"use_peft": False}),
        (TRL | {"max_completion_length": 4096}, {"objective": "grpo"}, {"num_generations": 8}),
        (FACTORY | {"quantization_bit": 4}, {"method": "lora"}, {"quantization_bit": None}),
        (FACTORY | {"stage": "dpo", "packing": True}, {"objective": "sft", "mean_seq": 300}, {"stage": "sft"}),
        (AXOLOTL | {"rl": "dpo", "pad_to_sequence_len": True}, {"objective": "sft", "mean_seq": 300}, {"rl": None}),
        (TRL | {"use_vllm": True}, {"objective": "sft"}, {"use_vllm": None}),
    ],
)
def test_a_flag_gives_the_answer_of_the_file_edited_to_match(config, settings, flag, edit):
    job = {"device": "h100-sxm", "gpus": 2, "samples": 1000}
    job |= {name: value for name, value in flag.items() if name not in ("method", "objective")}
    (flagged,), (edited,) = config(settings).cases(**job | flag), config(settings | edit).cases(**job)
    assert predict(flagged).metrics == predict(edited).metrics


def test_each_method_of_a_sweep_or_a_plan_has_its_own_precision(config):
    factory, expected = config(FACTORY), [("lora", "bf16"), ("full", "amp-bf16")]
    assert [(case.method, case.precision) for case in factory.cases(method="lora,full")] == expected
    plans = plan(factory, method="lora,full", price="b200:5", gpus=1).workloads
    assert [(one.best.case.method, one.best.case.precision) for one in plans] == expected


@pytest.mark.parametrize(
    ("settings", "pads"),
    [
        (AXOLOTL | {"rl": "dpo", "pad_to_sequence_len": True}, False),
        (AXOLOTL | {"reward_model": True}, True),
        (AXOLOTL | {"reward_model": True, "pad_to_sequence_len": False}, False),
    ],
)
def test_axolotl_pads_for_reward_models_and_never_for_preferences(config, settings, pads):
    assert config(settings).pads_to_cap == pads


@pytest.mark.parametrize(
    ("settings", "packs"),
    [
        (TUNE | {"dataset": [{"packed": True}, {"packed": True}]}, True),
        (TUNE | {"dataset": [{"source": "mine"}]}, False),
        (FACTORY | {"packing": True}, True),
        (FACTORY | {"packing": True, "stage": "dpo"}, False),
    ],
)
def test_samples_are_packed_only_where_the_tool_packs_them(config, settings, packs):
    assert config(settings).fields["packing"] == packs


def test_another_reference_beside_qlora_may_take_16_bits_a_weight(config):
    read = config(
        FACTORY | {"stage": "dpo", "quantization_bit": 4, "ref_model": "mine", "per_device_train_batch_size": 1}
    )
    result = read.qualify(predict(*read.cases(device="rtx-4090")))
    assert result.metrics["reserved_memory_bytes_high"] >= result.reserved_memory_bytes + 2 * result.params
    assert result.fits is None


@pytest.mark.parametrize(
    "settings",
    [GRPO, AXOLOTL | {"max_steps": 50}, AXOLOTL | {"pad_to_sequence_len": True}, TUNE | {"max_steps_per_epoch": 9}],
)
def test_a_plan_is_for_the_job_that_predict_answers(config, settings):
    read, job = config(settings), {"device": "h100-sxm", "gpus": 1, "samples": 1000, "mean_seq": 300}
    assert plan(read, price=2, **job).best.hours == pytest.approx(predict(*read.cases(**job)).hours)


def test_the_order_of_a_list_does_not_change_a_plans_job(config):
    read = config(AXOLOTL | {"max_steps": 50})
    sizes = [plan(read, price="l40s:1", gpus=gpus).best.case.tokens for gpus in ("1,8", "8,1")]
    assert sizes == [50 * 2 * 1024] * 2


@pytest.mark.parametrize(("engine", "has_it"), [("axolotl", True), ("llama-factory", False)])
def test_quantising_the_experts_is_a_remedy_only_where_the_tool_can(engine, has_it):
    case = Train(model="qwen3-30b-a3b", device="l40s", engine=engine, method="qlora", batch=1)
    assert any("quantize_experts" in remedy.changes for remedy in remedies(case)) == has_it


def test_a_flag_for_a_rollout_server_is_enough_to_get_one(config):
    (case,) = config(TRL).cases(device="h100-sxm", objective="grpo", gpus=2, generation_gpus=1)
    assert predict(case).case.generation_engine == "vllm"


def test_steps_of_a_global_batch_size_a_plan_that_spreads_its_experts(config):
    read = config(AXOLOTL | {"base_model": "qwen3-30b-a3b", "expert_parallel_size": 4, "max_steps": 50})
    assert plan(read, price="b200:5", global_batch=64).best.case.tokens == 50 * 64 * 1024


def test_packed_and_padded_rows_are_each_planned_for_their_own_tokens(config):
    read = config(AXOLOTL | {"pad_to_sequence_len": True})
    plans = plan(read, price="l40s:1", gpus=1, packing="false,true", samples=1000, mean_seq=300).workloads
    assert [one.best.case.job_tokens for one in plans] == [1000 * 1024, 1000 * 300]


def test_a_config_with_max_steps_leaves_a_large_engine_its_lists_of_sizes(config):
    read, flags = config(AXOLOTL | {"max_steps": 50}), {"engine": "megatron", "method": "full", "sharding": "zero1"}
    assert plan(read, price="h100-sxm:2", gpus=8, tensor_parallel="1,2", **flags).best.fits
