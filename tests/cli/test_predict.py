import subprocess
import sys

import pytest

LORA = "predict train llama-3.1-8b --device h100-sxm --method lora"


def test_an_answer_shows_figures_memory_and_every_default(cli):
    outcome = cli(f"{LORA} --tokens 2e9 --price 2.50")
    assert outcome.status == 0
    for text in ("8.03B", "Step time", "Tokens/s", "MFU", "Cost", "Fits:", "weights", "activations", "Evidence"):
        assert text in outcome.out
    assert "LoRA, rank 16, bf16, batch 1, 2,048 tokens a sequence" in " ".join(outcome.out.split())
    explained = cli(f"{LORA} --explain").out
    for default in ("--batch 1", "--seq 2048", "--precision bf16", "--optimizer adamw-fused", "--lora-dropout 0"):
        assert default in explained
    assert all(len(line) <= 80 and line == line.rstrip() for line in outcome.out.splitlines())


def test_not_fitting_is_an_answer_with_remedies(cli):
    outcome = cli(f"{LORA} --batch 8")
    assert outcome.status == 0
    for text in ("Does not fit", "if it fitted", "--batch 2 --accumulation 4", "--checkpointing"):
        assert text in outcome.out
    (row,) = cli(f"{LORA} --batch 8 --format json").json
    assert (row["status"], row["fits"]) == ("oom", False)
    assert row["step_ms_low"] < row["step_ms"] < row["step_ms_high"]
    assert "--checkpointing" in row["message"]


def test_hypothetical_times_are_bracketed_in_a_sweep(cli):
    fitting, too_large = cli(f"{LORA} --batch 1,64").out.split("\n\n")[1].splitlines()[-2:]
    assert "(" not in fitting
    assert "(" in too_large


def test_a_sweep_is_answered_in_the_order_given(cli):
    rows = cli("predict train gpt2 --batch 16,1 --device l40s,b200 --seq 512 --format csv").csv
    assert [(row["batch"], row["device"]) for row in rows] == [
        ("16", "l40s"),
        ("16", "b200"),
        ("1", "l40s"),
        ("1", "b200"),
    ]


@pytest.mark.parametrize(
    ("flags", "values"), [("--compile", [True]), ("--compile false,true", [False, True]), ("--compile=no", [False])]
)
def test_a_switch_works_bare_and_swept(cli, flags, values):
    assert [row["compile"] for row in cli(f"predict train {flags} gpt2 --device l4 --format json").json] == values


def test_explain_names_operators_communication_host_and_bounds(cli):
    text = cli("predict train llama-3.2-1b --device l40s --gpus 4 --explain").out
    for word in ("operators", "down_proj", "communication", "all_gather", "host", "compute", "link"):
        assert word in text
    (row,) = cli("predict train llama-3.2-1b --device l40s --gpus 4 --explain --format json").json
    groups = sum(row[f"explain_{group}_us"] for group in ("operators", "communication", "host"))
    assert groups == pytest.approx(1e3 * row["step_ms"])


def test_an_operator_has_a_time_and_rates(cli):
    (row,) = cli("predict op gemm --device h100-sxm --m 4096 --n 4096 --k 4096 --format json").json
    assert row["gflops"] == pytest.approx(2 * 4096**3 / row["time_us"] / 1e3)
    assert row["gflops"] < 989e3


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("predict train lama-3.1-8b --device l4", "llama-3.1-8b"),
        ("predict train gpt2 --device h100", "h100-sxm"),
        ("predict train gpt2", "--device"),
        ("predict train --device l4", "model"),
        ("predict train gpt2 --device l4 --batch 0", "batch cannot be '0'"),
        ("predict train gpt2 --device l4 --batch 1.5", "batch"),
        ("predict train gpt2 --device l4 --batch 1,,2", "empty value"),
        ("predict train gpt2 --device l4 --seq 4,096", "without separators"),
        ("predict train gpt2 --device l4 --price nan", "price"),
        ("predict train gpt2 --device v100-pcie-32gb", "no bf16 arithmetic; use precision fp16"),
        ("predict train gpt2 --device t4 --precision fp16 --attention flash", "use attention sdpa"),
        ("predict train gpt2 --device l4 --prompt 5", "prompt is a field of `steptime predict generate`"),
        ("predict train gpt2 --device l4 --method dpo", "DPO is an objective"),
        ("predict train gpt2 --device l4 --method grpo", "GRPO is an objective"),
        ("predict train gpt2 --device l4 --gpus 12 --nodes 5", "split evenly"),
        ("predict train gpt2 --device l4 --tokens 1e6 --samples 10", "keep one"),
        ("predict train gpt2 --device l4 --mean-seq 4096", "mean_seq"),
        ("predict train gpt2 --device l4 --bach 2", "--batch"),
        ("predict generate llama-3.1-8b --device l4 --gpus 3", "heads"),
        ("predict op gemm --device l4 --m 4", "--n and --k"),
        ("predict cases missing.csv", "missing.csv"),
        ("predct", "predict"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(cli, command, words):
    outcome = cli(command)
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.count("\n") == 1
    assert words in outcome.err


def test_a_field_with_no_effect_is_not_an_error(cli):
    assert (
        cli("predict train gpt2 --device l4 --lora-rank 4 --format json").json
        == cli("predict train gpt2 --device l4 --format json").json
    )


def test_cases_answers_every_row_in_order_and_ignores_metrics(cli, tmp_path):
    table = tmp_path / "cases.csv"
    table.write_text(
        "kind,model,op,device,batch,rows,cols,step_ms,note\n"
        "train,gpt2,,l4,2,,,not a number,first\n"
        "train,gpt2,,l4,0,,,1,second\n"
        "train,nothing,,l4,1,,,1,third\n"
        "op,,softmax,l4,,64,64,,=1+1\n"
    )
    outcome = cli("predict cases --format csv", table)
    assert outcome.status == 2
    assert [(row["kind"], row["status"], row["note"]) for row in outcome.csv] == [
        ("train", "ok", "first"),
        ("train", "error", "second"),
        ("train", "error", "third"),
        ("op", "ok", "'=1+1"),
    ]
    assert "batch cannot be" in outcome.csv[1]["message"]
    assert outcome.csv[1]["step_ms"] == ""


def test_its_own_output_predicts_the_same_again(cli, tmp_path):
    first = cli("predict train gemma-2-2b,qwen3-8b --device l40s --method full,lora --gpus 1,16 --format csv")
    (tmp_path / "again.csv").write_text(first.out)
    again = cli("predict cases --format csv", tmp_path / "again.csv")
    assert [row["step_ms"] for row in again.csv] == [row["step_ms"] for row in first.csv]


def test_predicting_loads_no_heavy_library():
    script = (
        "import sys; from steptime.cli.main import run; run(sys.argv[1:]);"
        "sys.exit(' '.join({'torch', 'rich', 'pandas', 'scipy', 'huggingface_hub', 'transformers', 'yaml'}"
        " & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, *LORA.split()], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_wide_sweep_drops_columns_before_it_folds_cells(cli):
    out = cli("predict generate llama-3.1-8b,qwen3-32b --device h100-sxm,b200 --batch 1,64 --price 2").out
    assert len([line for line in out.splitlines() if line.endswith("yes")]) == 8
    assert max(map(len, out.splitlines())) <= 80
    assert "No room for total, MFU" in out


def test_absurd_sizes_are_answered_without_overflow(cli):
    (row,) = cli("predict train gpt2 --device l4 --batch 1e18 --seq 1e18 --gpus 1e18 --format json").json
    assert row["fits"] is False
