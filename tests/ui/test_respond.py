"""The function that answers the page, on a server and in a browser alike."""

import json
import os
import re
import shlex
import socket
from pathlib import Path

import pytest

from steptime.reporting.units import quantity
from steptime.spec.device import all_devices, load_device
from steptime.ui.form import describe_form
from steptime.ui.respond import respond
from steptime.ui.tabs import TABS

LLAMA = Path(__file__).parents[1] / "fixtures" / "models" / "llama.json"
CASE = {"model": "qwen3-8b", "device": "l40s"}
AXOLOTL = "base_model: Qwen/Qwen3-8B\nadapter: qlora\nload_in_4bit: true\nsequence_len: 4096\nmicro_batch_size: 2\n"
UNCAPPED = {"model_name_or_path": "Qwen/Qwen3-8B", "use_peft": True, "max_length": None, "packing": False}


def whole_chart(ask, kind, **fields):
    bars, start = [], 0
    while start is not None:
        part = ask(kind, "chart", start=start, **fields)
        bars, start = bars + part["bars"], part["next"]
    return {bar["device"]: bar for bar in bars}


@pytest.mark.parametrize("kind", TABS)
def test_the_form_has_each_flag_with_its_help(kind):
    tab, declared = describe_form(all_devices())["tabs"][kind], TABS[kind].case_type.model_fields
    fields = {field["name"]: field for field in tab["first"] + tab["rest"]}
    assert fields.keys() == declared.keys() - {"kind", "trace"}
    assert fields["price"]["help"] == declared["price"].description
    assert (fields["gpus"]["default"], fields["gpus"]["choices"]) == ("1", [])
    assert all(map(load_device, TABS[kind].compared_devices))


def test_choices_join_the_parts_of_a_union():
    fields = {field["name"]: field for field in describe_form([])["tabs"]["train"]["first"]}
    assert fields["checkpointing"]["choices"] == ["true", "false", "selective"]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("train", {"method": "lora", "checkpointing": "y", "tokens": " 1e8 ", "name": "it's $(x), `y` \\"}),
        ("train", {"model": "https://huggingface.co/Qwen/Qwen3-8B", "device": "NVIDIA L4", "name": "--help"}),
        ("train", {"method": "lora", "lora_targets": "q_proj+v_proj", "lora_dropout": "1e-5", "price": "0"}),
        ("serve", {"rate": "0.5", "tensor_parallel": "2", "requests": "50"}),
        ("generate", {"engine": "llama.cpp", "device": "m4-10c", "memory_gb": "16", "quantization": "Q5_K_M"}),
    ],
)
def test_the_command_gives_the_same_numbers(ask, run_command, kind, fields):
    answer = ask(kind, **CASE | fields)
    row = run_command(answer["command"])
    figures = answer["figures"] + answer["minor_figures"]
    assert [figure["value"] for figure in figures] == [quantity(one["metric"], row[one["metric"]]) for one in figures]
    assert (answer["fits"], answer["evidence"], row.get("name")) == (row["fits"], row["basis"], fields.get("name"))


@pytest.mark.parametrize(
    ("kind", "fields", "field", "cause"),
    [
        ("train", {"batch": "0"}, "batch", "greater than or equal to 1"),
        ("train", {"seq": "4,096"}, "seq", "no comma"),
        ("train", {"price": "nan"}, "price", "finite"),
        ("train", {"name": "a\0b"}, "name", "printable"),
        ("train", {"model": "qwen3-8"}, "model", "Did you mean qwen3-8b"),
        ("train", {"model": ""}, "model", "pick a model"),
        ("train", {"model": '{"model_type": "llama"'}, "model", "not valid JSON"),
        ("train", {"device": "h100"}, "device", "h100-sxm"),
        ("train", {"device": "t4"}, "precision", "no bf16"),
        ("train", {"tokens": "1e6", "samples": "5"}, "tokens", "keep one"),
        ("train", {"bacth": "4"}, None, "Did you mean batch"),
        ("serve", {"concurrency": "4", "rate": "2"}, "concurrency", "keep one"),
        ("generate", {"memory_gb": "7"}, "memory_gb", "comes with 48 GB"),
    ],
)
def test_bad_input_names_its_field_and_cause(ask, kind, fields, field, cause):
    error = ask(kind, **CASE | fields)["error"]
    assert (error["field"], cause in error["message"]) == (field, True), error


@pytest.mark.parametrize("text", ["", "[]", '{"ask": "answer", "kind": "op", "fields": {}}', "[" * 100_000])
def test_a_request_that_the_page_never_makes_is_refused(text):
    assert "not a request" in json.loads(respond(text))["error"]["message"]


def test_no_file_is_read_and_no_connection_made(ask, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("a socket was opened"))
    for folder in ("local", "org/model"):
        Path(folder).mkdir(parents=True)
        Path(folder, "config.json").write_text(LLAMA.read_text())
    Path("gpu.toml").write_text((Path(load_device.__code__.co_filename).with_name("devices") / "l4.toml").read_text())
    assert cli("predict train org/model --device gpu.toml --seq 64").status == 0
    for model in ("local", "org/model", str(LLAMA), "./local", "~", "model.gguf"):
        assert ask(**CASE | {"model": model})["error"]["field"] == "model"
    assert "opens no file" in ask(**CASE | {"device": "gpu.toml"})["error"]["message"]
    effects = {"effects": {"a setting": [[{"model": "./local"}, 1, 1], [{}, 1, 1], None]}}
    assert "damaged" in ask(**CASE, unmodelled=json.dumps(effects))["error"]["message"]
    assert "does not have" in ask("serve", **CASE, trace="requests.csv")["error"]["message"]


def test_an_unknown_family_gets_no_dry_run(ask):
    config = {"model_type": "opt", "hidden_size": 64, "num_hidden_layers": 2}
    assert "is not modelled" in ask(**CASE | {"model": json.dumps(config)})["error"]["message"]


def test_a_pasted_model_is_answered_as_its_file_is(ask, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = ask(**CASE | {"model": LLAMA.read_text(), "seq": "64"})
    Path(answer["model_file"]).write_text(LLAMA.read_text())
    assert os.sep not in answer["command"]
    assert answer["figures"][0]["value"] == quantity("step_ms", run_command(answer["command"])["step_ms"])


@pytest.mark.parametrize(("kind", "fields"), [("train", {}), ("serve", {"model": "qwen3-32b", "price": "1"})])
def test_each_remedy_fits_once_applied(ask, kind, fields):
    remedies = ask(kind, "remedies", **CASE | fields)["remedies"]
    assert (ask(kind, **CASE | fields)["verdict"]["headline"], bool(remedies)) == ("Does not fit", True)
    assert all(ask(kind, **CASE | fields | remedy["changes"])["fits"] for remedy in remedies)


def test_a_remedy_on_another_device_drops_the_old_devices_price(ask):
    fields = CASE | {"model": "llama-3.1-70b", "method": "lora", "price": "77"}
    (moved,) = (one["changes"] for one in ask(ask="remedies", **fields)["remedies"] if "device" in one["changes"])
    assert "--price 77" not in ask(**fields | moved)["command"]


@pytest.mark.parametrize("kind", TABS)
def test_the_verdict_and_the_assumptions_are_in_the_terminals_words(ask, cli, kind):
    answer = ask(kind, **TABS[kind].example)
    printed = " ".join(cli("", *shlex.split(answer["command"])[1:], "--explain").out.split())
    verdict, assumed = answer["verdict"], ask(kind, "assumptions", **TABS[kind].example)["assumptions"]
    assert printed.startswith(f"{verdict['headline']}: {verdict['detail']} {verdict['remarks']}".replace("\n", " "))
    assert assumed
    assert [line for line in assumed if line.replace(" ", "") not in printed.replace(" ", "")] == []


def test_memory_parts_fill_the_bar_when_it_overflows(ask):
    memory = ask(**CASE)["memory"]
    assert sum(part["share"] for part in memory["parts"]) == pytest.approx(1)
    assert memory["capacity"]["share"] < 1


def test_a_bar_is_the_answer_that_choosing_it_gives(ask):
    fields = CASE | {"method": "lora", "tokens": "1e8", "price": "77"}
    bars = whole_chart(ask, "train", **fields)
    assert bars.keys() == set(TABS["train"].compared_devices)
    assert (bars["l40s"]["price"], bars["l4"]["problem"]) == ("at $77.00/h", "Does not fit")
    figures = {one["metric"]: one["value"] for one in ask(**fields | bars["b200"]["changes"])["figures"]}
    assert (bars["b200"]["text"], bars["b200"]["cost"]) == (figures["tokens_per_s"], figures["cost"])
    assert bars["b200"]["price"] != "at $77.00/h"


def test_an_overloaded_server_is_not_called_a_fit(ask):
    fields = CASE | {"rate": "500", "requests": "600", "new_tokens": "16"}
    assert ask("serve", **fields)["verdict"]["headline"] == "Overloaded"
    assert ask("serve", "chart", **fields)["bars"][0]["problem"] == "Overloaded"


def test_a_price_that_was_not_given_says_where_it_is_from(ask):
    assert "from the examples" in ask(**CASE, tokens="1e6")["figures_note"]
    assert ask(**CASE, tokens="1e6", price="3")["figures_note"] == "Cost is at $3.00 a GPU-hour."


def test_a_field_that_does_not_apply_is_marked(ask):
    assert ask(**CASE, lora_rank="64")["unused"] == ["lora_rank"]
    assert ask(**CASE, lora_rank="64", method="lora")["unused"] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dropped_config_fills_the_form_as_from_config_reads_it(ask, cli, run_command, tmp_path, encoding):
    (path := tmp_path / "job.yaml").write_text(AXOLOTL + "max_steps: 100\n", encoding=encoding)
    read = ask("serve", "file", file=path.read_bytes(), device="l40s", concurrency="8")
    row = run_command(ask(read["kind"], **read["fields"])["command"])
    (expected,) = cli("predict train --device l40s --format json --from-config", path).json
    names = ("method", "seq", "step_ms", "hours", "reserved_memory_bytes")
    assert [row[name] for name in names] == [expected[name] for name in names]


@pytest.mark.parametrize(
    ("name", "text", "changes"),
    [
        ("job.yaml", AXOLOTL + "gradient_checkpointing: true\noptimizer: galore_adamw\n", {}),
        ("job.yaml", AXOLOTL + "eval_sequence_len: 65536\nval_set_size: 0.1\n", {"device": "h100-sxm"}),
        ("job.json", json.dumps(UNCAPPED), {}),
        ("job.json", json.dumps(UNCAPPED), {"seq": "512"}),
    ],
    ids=["optimizer", "evaluation", "no cap", "cap given"],
)
def test_what_a_config_leaves_open_stays_open_in_the_link(ask, cli, tmp_path, name, text, changes):
    (path := tmp_path / name).write_text(text)
    fields = ask(ask="file", file=text.encode(), **CASE)["fields"] | changes
    flags = [f"--{field}={value}" for field, value in ({"device": "l40s"} | changes).items()]
    outcome = cli("predict train --format json --from-config", path, *flags)
    answer = ask(**fields)
    assert fields["unmodelled"]
    assert answer["fits"] == outcome.json[0].get("fits")
    assert answer["warnings"] == re.findall("^warning: (.*)", outcome.err, re.MULTILINE)


def test_paths_in_a_dropped_config_are_not_opened(ask, tmp_path):
    (deepspeed := tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    (tmp_path / "config.json").write_text(LLAMA.read_text())
    text = f"{AXOLOTL}deepspeed: {deepspeed}\n"
    read = ask(ask="file", file=text.encode(), **CASE)
    assert read["fields"].get("sharding") != "zero3"
    assert any("not opened" in note for note in read["notes"])
    answer = ask(**read["fields"])
    assert (answer["fits"], "ds.json" in answer["warnings"][-1]) == (None, True)

    read = ask(ask="file", file=AXOLOTL.replace("Qwen/Qwen3-8B", str(tmp_path)).encode(), **CASE)
    assert ask(**read["fields"])["error"]["field"] == "model"


def test_a_dropped_model_config_keeps_the_rest_of_the_case(ask):
    read = ask("serve", "file", file=LLAMA.read_bytes(), **CASE)
    assert (read["kind"], read["fields"]["device"]) == ("serve", "l40s")
    assert json.loads(read["fields"]["model"]) == json.loads(LLAMA.read_text())


def test_a_training_config_with_a_model_type_is_not_taken_for_a_models(ask):
    swift = {"model": "Qwen/Qwen3-8B", "model_type": "qwen3", "tuner_type": "lora"}
    fields = ask(ask="file", file=json.dumps(swift).encode(), **CASE)["fields"]
    assert (fields["model"], fields["method"]) == ("qwen3-8b", "lora")


def test_a_config_in_doubt_is_read_once_its_tool_is_chosen(ask):
    text = b"model_name_or_path: gpt2\nlora_size: 8\n"
    assert "Choose its tool" in ask(ask="file", file=text, **CASE)["error"]["message"]
    assert ask(ask="file", file=text, tool="trl", **CASE)["fields"]["engine"] == "trl"


@pytest.mark.parametrize(
    ("raw", "cause"), [(b"a: [", "line 1"), (b"\x80\x04K.", "pickle"), (b"#" * (2**20 + 1), "1 MiB")], ids=range(3)
)
def test_a_file_that_is_no_config_says_why(ask, raw, cause):
    assert cause in ask(ask="file", file=raw, **CASE)["error"]["message"]
