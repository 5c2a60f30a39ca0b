import os
import signal
import subprocess
import sys

import pytest

import steptime

STEPTIME = [sys.executable, "-m", "steptime"]
SWEEP = ["predict", "train", "gpt2", "--device", "l4", "--seq", ",".join(map(str, range(1, 1000))), "--format", "csv"]


def run(*args, **environment):
    return subprocess.run([*STEPTIME, *args], env=os.environ | environment, capture_output=True, text=True)


def test_version(cli):
    assert cli("--version").out == f"steptime {steptime.__version__}\n"


def test_no_command_prints_the_commands(cli):
    outcome = cli("")
    assert outcome.status == 0
    assert "predict" in outcome.out


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("steptime pre", "predict"),
        ("steptime predict train gpt2 --method q", "qlora"),
        ("steptime predict train llama-3.1-8", "llama-3.1-8b"),
        ("steptime predict train gpt2 --device h100-s", "h100-sxm"),
    ],
)
def test_completion(typed, offered):
    words = str(len(typed.split()) - 1)
    assert offered in run(_STEPTIME_COMPLETE="complete_bash", COMP_WORDS=typed, COMP_CWORD=words).stdout.split()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal_unless_no_color(no_color, coloured):
    leader, follower = os.openpty()
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run(
        [*STEPTIME, "predict", "train", "gpt2", "--device", "l4"], stdout=follower, env=environment, check=True
    )
    shown = os.read(leader, 65536)
    os.close(leader)
    os.close(follower)
    assert (b"32m" in shown) == coloured


def test_an_ascii_pipe_gets_readable_output():
    done = run("predict", "train", "gpt2", "--device", "l4", "--batch", "1,2", "--explain", PYTHONIOENCODING="ascii")
    assert done.returncode == 0
    assert "?" not in done.stdout
    assert "\x1b" not in done.stdout


def test_a_closed_pipe_is_quiet():
    process = subprocess.Popen([*STEPTIME, *SWEEP, "--price", "1"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.read(10)
    process.stdout.close()
    assert process.communicate()[1] == b""


def test_ctrl_c_exits_130_without_a_traceback():
    process = subprocess.Popen(
        [*STEPTIME, *SWEEP],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # Tests that a shell runs in the background ignore Ctrl-C, and the command would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    # The command is now blocked on writing the rest.
    process.stdout.read(10)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130


@pytest.mark.parametrize(
    "command",
    [
        "devices ~no-such-user/gpu.toml",
        "predict train --device l4 --from-config ~no-such-user/sft.yaml",
        "calibrate --from runs.csv --output ~no-such-user/profile.toml",
        "trace train gpt2 --perfetto ~no-such-user/step.json",
        "export --store ~no-such-user/results.db",
    ],
)
def test_a_path_in_nobodys_home_gets_one_line(cli, command):
    done = cli(command)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "~no-such-user" in done.err


@pytest.mark.parametrize("format", ["table", "csv"])
def test_a_closed_pipe_is_not_a_regression(format):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "steptime", "models", "--format", format], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("command", ["predict train --batch 1,2", "plan train --gpus 1"])
def test_offloading_shows_the_ram_that_it_needs(cli, command):
    assert "RAM" in cli(f"{command} llama-3.1-8b --device h100-sxm --offload optimizer --checkpointing").out
