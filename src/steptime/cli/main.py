"""Finds the command, and turns errors into exit codes."""

import os
import sys
from collections.abc import Sequence
from copy import copy
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from steptime.cli.options import examples, fill_bare_flags, say, without_untyped_fields
from steptime.spec.errors import SteptimeError, suggest
from steptime.spec.version import __version__

# Each is a module of this package with a Typer named `app`, imported only when it is needed.
COMMANDS = (
    *("predict", "plan", "measure", "trace", "diagnose", "run", "calibrate", "evaluate"),
    *("compare", "history", "report", "ui", "import", "export", "models", "devices"),
)
BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


class _LazyCommands(TyperGroup):
    """Typer takes longer to build every command and flag than steptime takes to predict, so it builds those typed."""

    #: The command line from the command's name on, while it is being resolved.
    _typed: Sequence[str] = ()

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        self._typed = () if ctx.resilient_parsing else args
        try:
            return super().resolve_command(ctx, args)
        finally:
            self._typed = ()

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            raise SteptimeError(f"unknown command {cmd_name!r}.{suggest(cmd_name, COMMANDS)} See `steptime --help`")
        module = import_module(f"steptime.cli.{'import_' if cmd_name == 'import' else cmd_name}")
        inner, words = module.app, self._typed[1:]
        named = [info for info in inner.registered_commands if words and _name_of(info) == words[0]]
        if named and len(inner.registered_commands) > 1 and not inner.registered_groups:
            inner, info = copy(inner), copy(named[0])
            info.callback = without_untyped_fields(info.callback, words[1:])
            inner.registered_commands = [info]
            command: Any = typer.main.get_group(inner)
        else:
            command = typer.main.get_command(inner)
        command.name = cmd_name
        return command


def _name_of(info: Any) -> str:
    return info.name or typer.main.get_command_name(info.callback.__name__)


app = typer.Typer(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})


@app.callback(
    invoke_without_command=True,
    epilog=examples("predict train llama-3.1-8b --device h100-sxm --method lora", "plan train --help"),
)
def _root(
    ctx: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """How long an LLM workload takes, whether it fits, what it costs, and whether it got slower."""
    if version:
        print(f"steptime {__version__}")
        raise typer.Exit
    if ctx.invoked_subcommand is None:
        print(ctx.get_help())


def run(args: list[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        status = typer.main.get_command(app).main(fill_bare_flags(args), "steptime", standalone_mode=False)
        sys.stdout.flush()
    except SteptimeError as error:
        say(f"error: {error}")
        _say_notes(error)
        return BAD_INPUT
    except typer.TyperException as error:
        from steptime.cli.usage import usage_message

        say(f"error: {usage_message(error)}")
        return BAD_INPUT
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except (BrokenPipeError, SystemExit) as error:
        # Typer and rich turn a closed pipe into status 1, which here means a regression.
        if isinstance(error, SystemExit) and not isinstance(error.__context__, BrokenPipeError):
            raise
        # Python flushes stdout again on exit, and would report the closed pipe then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except OSError as error:
        say(f"error: {error}")
        _say_notes(error)
        return BAD_INPUT
    return status if isinstance(status, int) else 0


def _say_notes(error: BaseException) -> None:
    for note in getattr(error, "__notes__", ()):
        for line in note.splitlines():
            say(line)
