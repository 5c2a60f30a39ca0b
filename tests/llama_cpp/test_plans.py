"""Plans for a personal machine, against a search of every set-up."""

import shlex

import pytest
from gguf_files import Shape

import steptime
from steptime import Generate, SteptimeError

ROOM_BYTES = 2**29


def plan(model, device="rtx-3060", **options):
    return steptime.plan(Generate(model=model, engine="llama.cpp"), device=device, **options)


def has_room(case, **changes):
    result = steptime.predict(case.replace(**changes))
    return result.fits and result.reserved_memory_bytes + ROOM_BYTES <= steptime.devices(case.device)[0].usable_bytes


def flag(found, name):
    words = shlex.split(found.commands[0])
    return words[words.index(name) + 1]


def test_the_fewest_experts_are_moved_and_the_command_says_so():
    found = plan("gpt-oss-20b", max_len=16384)
    best = found.best.case
    assert best.cpu_experts == min(count for count in range(25) if has_room(best, cpu_experts=count))
    assert [flag(found, name) for name in ("-c", "-ngl", "--n-cpu-moe")] == ["16384", "25", str(best.cpu_experts)]
    assert found.best.cost is None


def test_a_dense_model_keeps_as_many_layers_as_fit():
    best = plan("qwen3-32b").best.case
    assert best.quantization == "q4_k_m"
    assert best.gpu_layers == max(count for count in range(66) if has_room(best, gpu_layers=count))


def test_n_cpu_moe_counts_the_cpus_own_layers_too():
    found = plan("qwen3-30b-a3b", gpu_layers=41, quantization="q4_k_m")
    assert int(flag(found, "--n-cpu-moe")) == 8 + found.best.case.cpu_experts


def test_the_largest_file_that_the_gpu_holds_wins_and_its_context_is_the_longest():
    best = plan("qwen3-14b").best
    types = ("q8_0", "q6_k", "q5_k_m", "q4_k_m")
    assert best.case.quantization == next(name for name in types if has_room(best.case, quantization=name))
    longest = best.tags["longest_context"]
    assert (has_room(best.case, max_len=longest), has_room(best.case, max_len=longest + 256)) == (True, False)


def test_a_limit_gets_the_largest_file_that_meets_it_or_the_nearest_miss():
    loose, tight, impossible = (plan("qwen3-32b", max_tpot=limit) for limit in ("10s", "150ms", "1ms"))
    assert tight.best.tpot_ms <= 150
    assert tight.best.file_bytes < loose.best.file_bytes
    assert (impossible.best, impossible.binding) == (None, ("tpot_ms",))


def test_ram_bounds_what_can_be_offloaded():
    assert plan("gpt-oss-120b").binding == ("memory",)
    assert plan("gpt-oss-120b", ram_gb=64).best.fits


def test_a_price_gives_the_cost_of_a_million_tokens():
    best = plan("qwen3-8b", price=0.36).best
    assert best.cost == pytest.approx(0.0001 * best.total_ms / 1e3 / 128 * 1e6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": None}, "name it with --device"),
        ({"budget": 1}, "needs a price"),
        ({"rate": 1}, "does not apply"),
        ({"engine": "vllm,llama.cpp"}, "make two plans"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(options, cause):
    with pytest.raises(SteptimeError, match=cause):
        plan("qwen3-8b", **options)


@pytest.mark.parametrize("format", ["table", "markdown", "csv"])
def test_a_files_plan_names_the_file(cli, tmp_path, format):
    file = Shape().write(tmp_path / "my model.gguf")
    outcome = cli(f"plan generate --device m4-10c --max-len 1024,2048 --format {format}", file)
    assert (outcome.out + outcome.err).count(f"llama-server -m '{file}' -c") == 2


def test_the_list_of_models_agrees_with_their_plans(cli):
    names = ["qwen3-30b-a3b", "qwen3-14b", "llama-3.2-1b"]
    rows = cli("models --device rtx-3060 --max-len 4096 --format json deepseek-v3", *reversed(names)).json
    assert [row["model"] for row in rows] == names
    for row in rows:
        best = plan(row["model"], max_len=4096).best
        assert (row["quantization"], row["tokens_per_s"]) == (best.case.quantization, best.tokens_per_s)
    assert cli("models --max-len 4096").status == 2


@pytest.mark.parametrize(
    ("model", "gpus", "ram_gb"), [("gpt-oss-120b", 2, 32), ("gpt-oss-120b", 2, 64), ("qwen3-235b-a22b", 4, 96)]
)
def test_a_plan_for_several_gpus_is_no_slower_than_moving_whole_layers(model, gpus, ram_gb):
    options = {"gpus": gpus, "ram_gb": ram_gb, "quantization": "mxfp4" if model.startswith("gpt") else "q4_k_m"}
    free, layers_only = plan(model, "rtx-3090", **options), plan(model, "rtx-3090", cpu_experts=0, **options)
    assert free.best.tokens_per_s >= layers_only.best.tokens_per_s


@pytest.mark.parametrize(("device", "fields"), [("rtx-3060", {"backend": "cpu", "ram_gb": 64}), ("ryzen-9-7950x", {})])
def test_with_no_gpu_the_list_and_the_plan_both_choose_the_usual_file(device, fields):
    (listed,) = steptime.runnable_models(device, "qwen3-14b", **fields)
    assert listed.case.quantization == plan("qwen3-14b", device, **fields).best.case.quantization == "q4_k_m"


def test_the_list_accounts_for_every_model_that_was_named(cli):
    out = cli("models gemma-2-2b deepseek-r1 --device rtx-3060 --max-len 16384").out
    assert "deepseek-r1 does not fit" in out
    assert "past gemma-2-2b's context of 8,192" in out
    assert "32 GB of RAM" in cli("models deepseek-r1 --device rtx-3060").err


def test_a_setting_for_experts_lists_only_models_that_have_them():
    listed = steptime.runnable_models("rtx-3060", quantization="mxfp4")
    assert listed
    assert all(model.active_params < model.params for model in steptime.models(*(one.case.model for one in listed)))


@pytest.mark.parametrize("command", ["plan", "predict"])
def test_a_home_machine_with_no_engine_named_is_pointed_to_llama_cpp(cli, command):
    outcome = cli(f"{command} generate qwen3-8b --device m4-pro-20c")
    assert (outcome.status, "engine llama.cpp" in outcome.err) == (2, True)


def test_an_8_bit_cache_is_used_where_it_keeps_the_experts_on_the_gpu_or_is_the_only_way():
    whole = plan("mixtral-8x7b", "rtx-5090", max_len=32768).best.case
    assert (whole.quantization, whole.kv_dtype, whole.cpu_experts) == ("q4_k_m", "q8_0", None)
    assert not has_room(whole, kv_dtype="f16")
    assert plan("qwen3-32b", "rtx-4060", ram_gb=16, quantization="q4_k_m").best.case.kv_dtype == "q8_0"


def test_one_size_of_ram_describes_a_cpu_and_the_gpu_beside_it():
    assert plan("llama-3.1-70b", "ryzen-9-7950x,rtx-3090", ram_gb=64).best.case.device == "rtx-3090"
