"""What a reader in a hurry sees first."""

import pytest

import steptime
from steptime import Generate, SteptimeError, Train
from steptime.reporting.units import plus_minus

PLAN = "plan train llama-3.2-1b --device l4,l40s --gpus 1,2 --tokens 1e8 --method lora"


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("command", "start"),
    [
        ("predict train gpt2 --device l4 --seq 512", "Fits: "),
        ("predict train llama-3.1-8b --device l4", "Does not fit: needs"),
        ("predict serve llama-3.2-1b --device l4 --rate 500 --requests 200", "Overloaded: "),
        ("predict train llama-3.1-8b --device l4,l40s", "llama-3.1-8b (8.03B parameters): 2 cases, and none fits."),
        ("models gpt2 qwen3-8b --device rtx-4090", "llama.cpp can run 2 models"),
        (PLAN, "Cheapest: "),
        (f"{PLAN} --deadline 1s", "Nothing meets the deadline of 1 s"),
    ],
)
@pytest.mark.parametrize("width", [60, 120])
def test_the_verdict_leads_and_no_setting_is_key_value(cli, monkeypatch, command, start, width):
    monkeypatch.setenv("COLUMNS", str(width))
    out = cli(command).out
    assert words(out).startswith(start)
    assert "=" not in out
    assert out.count("Evidence:") == 1
    assert max(len(line) for line in out.splitlines() if "steptime measure" not in line) <= width


def test_a_sweeps_winner_is_the_best_that_fits(cli):
    rows = cli("predict train gpt2 --device l4,h100-sxm --batch 8,4096 --seq 512 --format json").json
    best = max((row for row in rows if row["fits"]), key=lambda row: row["tokens_per_s"])
    assert best["tokens_per_s"] < max(row["tokens_per_s"] for row in rows)
    out = cli("predict train gpt2 --device l4,h100-sxm --batch 8,4096 --seq 512").out
    assert out.startswith(f"Most throughput: {best['device']}, batch {best['batch']}, at {best['tokens_per_s']:,.0f}")


def test_generation_is_cheapest_by_the_token_and_not_by_the_batch(cli):
    command = "predict generate llama-3.2-1b --device l4 --batch 1,32 --new-tokens 100 --price 3"
    small, large = cli(f"{command} --format json").json
    assert small["cost"] < large["cost"]
    assert cli(command).out.startswith(f"Cheapest: batch 32, at ${large['cost'] / 3200 * 1e6:.2f} a million tokens")


def test_a_sweep_of_job_sizes_has_no_winner(cli):
    out = cli("predict train gpt2 --device l4 --seq 512 --tokens 1e8,1e9 --price 1").out
    assert out.startswith("gpt2 (124M parameters) on l4: both cases fit.")


def test_a_sweep_of_rates_leads_with_the_most_that_the_server_holds(cli):
    out = cli("predict serve llama-3.2-1b --device l4 --rate 1,2,500 --requests 200").out
    assert out.startswith("Highest rate without overload: 2 requests/s")
    assert "(req/s)" in out


def test_a_row_of_a_sweep_has_the_memory_that_the_case_has_alone(cli):
    command = "predict train gpt2 --device l4 --seq 512 --batch 4"
    memory = words(cli(command).out).partition(" takes ")[2].partition(" of ")[0]
    assert memory in cli(f"{command},8").out


def test_a_note_for_one_of_a_plans_workloads_names_it(cli):
    out = words(cli("plan train gpt2 --seq 512 --device l4,l40s --tokens 1e6,1e12 --deadline 2h --gpus 16").out)
    assert "- [a job of 1M tokens] Start the command on all" in out
    assert "- Prices are from" in out


def test_a_plans_table_has_the_rival_that_its_verdict_names(cli):
    verdict, table, *_ = cli("plan generate qwen3-8b --device l40s,h100-sxm").out.split("\n\n")
    assert all(device in verdict and device in table for device in ("l40s", "h100-sxm"))


@pytest.mark.parametrize(("bounds", "text"), [((10, 22.5), "±50%"), ((1, 9), "within 3.0x")])
def test_a_wide_interval_is_a_factor(bounds, text):
    assert plus_minus(bounds) == text


def test_a_sweeps_evidence_is_one_sentence_that_keeps_every_gap(cli):
    out = words(cli("predict train gpt2 --seq 512 --device l40s,rtx-5090,mi300x --precision bf16,fp32").out)
    evidence = out.partition("Evidence: ")[2].partition(" - ")[0]
    assert all(gap in evidence for gap in ("mi300x: datasheet only", "rtx-5090: scaled from", "precision"))
    assert ". " not in evidence


def test_an_overloaded_server_never_wins_and_its_warning_names_it(cli):
    outcome = cli("predict serve llama-3.2-1b --device l4 --rate 1,500 --requests 200 --price 1")
    assert outcome.out.startswith("Cheapest: 1 requests/s")
    assert "1 overloaded" in words(outcome.out)
    assert max(map(len, outcome.out.splitlines())) <= 80
    assert "warning: [500 requests/s] Overloaded" in outcome.err


def test_warnings_that_differ_only_in_figures_are_said_once(cli):
    command = "predict train gpt2 --device l4 --seq 2048,4096,8192"
    assert cli(f"{command} --format csv").err.count("warning") == 3
    assert cli(command).err.count("warning") == 1


def test_a_plan_keeps_its_prices_in_sight_and_its_method_behind_explain(cli):
    brief, full = words(cli(PLAN).out), words(cli(f"{PLAN} --explain").out)
    assert all("not quotes" in text for text in (brief, full))
    for detail in ("Adapters multiply in fp32", "--lora-targets all-linear"):
        assert (detail in brief, detail in full) == (False, True)
    assert cli(f"{PLAN} --format csv").out == cli(f"{PLAN} --format csv --explain").out


@pytest.mark.parametrize(
    ("command", "owner"),
    [
        ("predict generate gpt2 --concurrency 4", "`steptime predict serve`"),
        ("predict train gpt2 --deadline 4h", "`steptime plan train`"),
        ("predict serve gpt2 --max-ttft-p99 1s", "`steptime plan serve`"),
        ("plan generate gpt2 --deadline 4h", "`steptime plan train`"),
    ],
)
def test_a_flag_of_another_command_names_it(cli, command, owner):
    outcome = cli(command)
    assert (outcome.status, owner in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("call", "owner"),
    [
        (lambda: Generate(model="gpt2", concurrency=4), "steptime predict serve"),
        (lambda: Train(model="gpt2", deadline="4h"), "steptime plan train"),
        (lambda: steptime.plan(Generate(model="gpt2"), deadline="4h"), "steptime plan train"),
        (lambda: steptime.plan(Train(model="gpt2"), max_ttft_p99="1s"), "steptime plan serve"),
    ],
)
def test_so_does_python(call, owner):
    with pytest.raises(SteptimeError, match=owner):
        call()


def test_colour_is_for_terminals_alone(cli, monkeypatch):
    command = "predict train gpt2 --device l4 --seq 512"
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert "\x1b" not in cli(command).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert cli(command).out.startswith("\x1b[1;32mFits")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli(command).out


def test_a_remedy_says_what_ram_it_needs_and_whether_it_keeps_up(cli):
    def remedy(command, start):
        return next(line for line in cli(command).out.splitlines() if line.startswith(start))

    # 60 layers of 256 experts, each of 3 x 7,168 x 2,048 weights, take over 300 GiB at 4 bits.
    offloaded = remedy("predict generate deepseek-r1 --engine llama.cpp --device rtx-4090", "--cpu-experts")
    assert 300 < float(offloaded.split()[4]) < 400
    assert remedy("predict serve qwen2.5-72b --device l40s --rate 5 --requests 200", "--gpus").endswith("overloaded")


def test_a_lone_prefill_replica_is_named_with_the_gpus_that_are_paid_for(cli):
    out = words(cli("predict serve qwen3-8b --device h100-sxm --gpus 2 --prefill-replicas 1").out)
    assert "1 prefill replica" in out
    assert "4 GPUs in all" in out


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("train qwen3-8b --method full --lora-rank 64 --dora", "No effect here: --dora, --lora-rank."),
        ("serve qwen3-8b --acceptance 0.8", "No effect here: --acceptance."),
        ("train qwen3-8b --engine megatron --compile", "compile is not modelled for megatron"),
        ("train qwen3-8b --method full,lora --lora-rank 64", None),
        ("train qwen3-8b --method full --engine llama-factory", None),
        ("train qwen3-8b --engine torchtitan --compile", None),
    ],
)
def test_a_flag_that_changes_nothing_is_named(cli, flags, warning):
    err = cli(f"predict {flags} --device b200").err
    assert warning in err if warning else "No effect" not in err and "compile" not in err
