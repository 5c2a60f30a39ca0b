"""Words a command line's faults. A flag of another command is answered with that command."""

from collections.abc import Iterator
from typing import Any

import typer

from steptime.spec.case import FIELD_NAMES
from steptime.spec.errors import either, flag

_MOST_NAMED = 3


def usage_message(error: typer.TyperException) -> str:
    """Click's own message, unless the unknown flag is one that another command takes."""
    typed, context = getattr(error, "option_name", ""), getattr(error, "ctx", None)
    name = typed.lstrip("-").replace("-", "_")
    if name == "model":
        return "this command has no --model; where it takes a model, write it as the first argument"
    if typed.startswith("--") and context and (owners := _commands_with(flag(name), context)):
        if context.command_path in owners:
            return f"flags use hyphens; write {flag(name)}"
        named = either(f"`{owner}`" for owner in _nearest(owners, context.command_path))
        noun = "field" if name in FIELD_NAMES else "flag"
        return f"{flag(name)} is a {noun} of {named}, not of `{context.command_path}`"
    return str(getattr(error, "format_message", error.__str__)())


def _commands_with(option: str, context: Any) -> list[str]:
    root = context.find_root()
    return [
        path
        for path, command in _leaves(root.command, root.command_path, root)
        if any(option in parameter.opts and not getattr(parameter, "hidden", False) for parameter in command.params)
    ]


def _leaves(command: Any, path: str, context: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "list_commands"):
        yield path, command
        return
    for name in command.list_commands(context):
        yield from _leaves(command.get_command(context, name), f"{path} {name}", context)


def _nearest(owners: list[str], command: str) -> list[str]:
    """Those that share the command's verb or its kind of case, as `predict train` does with `plan train`."""
    words = set(command.split()[1:])
    return ([owner for owner in owners if words.intersection(owner.split())] or owners)[:_MOST_NAMED]
