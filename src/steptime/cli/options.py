"""Flags that several commands share, and flags derived from the declaration of a case."""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from steptime.reporting.tables import Format
from steptime.reporting.text import printable
from steptime.reporting.view import shown
from steptime.spec.case import CASE_TYPES, FIELD_NAMES, BaseCase, Train
from steptime.spec.errors import either, flag

FormatOption = Annotated[Format, typer.Option("--format", help="How to print the results.")]
StoreOption = Annotated[
    Path | None, typer.Option("--store", envvar="STEPTIME_STORE", help="The SQLite file that holds results.")
]
ProfileOption = Annotated[
    Path | None, typer.Option("--profile", help="A profile written by calibrate, used before the shipped ones.")
]
DeviceDefault = Annotated[str | None, typer.Option("--device", help="The device of rows that name none.")]
HostDefault = Annotated[str | None, typer.Option("--host", help="The host of rows that name none.")]


def _model_names() -> list[str]:
    from steptime.spec.models.catalogue import catalogue_names

    return list(catalogue_names())


def _device_names() -> list[str]:
    from steptime.spec.device import catalogue_devices

    return catalogue_devices()


_MODEL = typer.Argument(metavar="MODEL", help=Train.model_fields["model"].description, autocompletion=_model_names)
ModelArgument = Annotated[str, _MODEL]
#: For a command whose --from-config can name the model.
OptionalModelArgument = Annotated[str | None, _MODEL]

Command = Callable[..., None]
_BOOLEAN_WORDS = {"true", "false", "yes", "no", "on", "off", "1", "0", "selective", "layers"}


def new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(help=help, add_completion=False)


def examples(*commands: str) -> str:
    """An epilog for --help."""
    return "\n\n".join(["Examples:", *(f"steptime {command}" for command in commands)])


def say(message: str) -> None:
    """One line of progress, warning or error, on stderr."""
    print(printable(message), file=sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    """Each distinct warning once."""
    for warning in dict.fromkeys(warnings):
        say(f"warning: {warning}")


def case_flags(case_type: type[BaseCase], panel: str | None = None) -> Callable[[Command], Command]:
    """Give a command one flag for each field of `case_type` that it does not declare itself.

    The command's `fields` parameter receives the flags that were typed, as text and in the order typed, ready for
    `spec.fields.expand`. With `BaseCase`, the fields of every kind are accepted too, as hidden flags.
    `panel` heads the flags in --help for a command that neither sweeps them nor takes their defaults.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        declared = case_type.model_fields
        others = sorted(FIELD_NAMES - declared.keys()) if case_type is BaseCase else []
        names = [name for name in (*declared, *others) if name not in (*own, "kind")]

        @wraps(command)
        def with_fields(ctx: typer.Context, **arguments: Any) -> None:
            fields = {name: ",".join(arguments[name]) for name in ctx.params if name in names and arguments[name]}
            command(fields=fields, **{name: value for name, value in arguments.items() if name not in names})

        parameters = [
            inspect.Parameter("ctx", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context),
            *(parameter for parameter in own.values() if parameter.name != "fields"),
            *(_parameter(name, declared.get(name), panel) for name in names),
        ]
        with_fields.field_names = frozenset(names)  # type: ignore[attr-defined]
        return _with_parameters(with_fields, parameters)

    return decorate


def without_untyped_fields(command: Any, args: Sequence[str]) -> Any:
    """`command` without the fields that `args` leave out. Help and hints for a misspelt flag need them all."""
    typed = {arg.partition("=")[0] for arg in args if arg.startswith("-")}
    parameters = inspect.signature(command).parameters
    if not typed <= set(map(flag, parameters)):
        return command
    fields = getattr(command, "field_names", ())
    kept = [one for name, one in parameters.items() if name not in fields or flag(name) in typed]
    return _with_parameters(command, kept)


def _with_parameters(function: Command, parameters: list[inspect.Parameter]) -> Command:
    """A wrapper of `function` in which Typer sees `parameters`."""

    @wraps(function)
    def wrapper(**arguments: Any) -> None:
        function(**arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def fill_bare_flags(args: list[str]) -> list[str]:
    """Let `--compile` stand for `--compile true`. Such flags take a value so that they can be swept."""
    fields = (item for case_type in CASE_TYPES.values() for item in case_type.model_fields.items())
    switches = {flag(name) for name, info in fields if _is_switch(info.annotation)}
    filled: list[str] = []
    for index, (arg, following) in enumerate(zip(args, [*args[1:], ""], strict=False)):
        if arg == "--":
            return filled + args[index:]
        bare = arg in switches and following.lower().split(",")[0] not in _BOOLEAN_WORDS
        filled.append(f"{arg}=true" if bare else arg)
    return filled


def _parameter(name: str, info: FieldInfo | None, panel: str | None) -> inspect.Parameter:
    if info is None:
        option = typer.Option(None, flag(name), hidden=True)
    else:
        words = _choices(info.annotation)
        default = "" if panel or info.is_required() else shown(name, info.default)
        sentences = (
            info.description,
            f"One of {either(words)}." if words[1:] else "",
            default and f"Default: {default}.",
        )
        option = typer.Option(
            None,
            flag(name),
            help=" ".join(filter(None, sentences)),
            metavar="[BOOL]" if _is_switch(info.annotation) else "VALUE",
            show_default=False,
            rich_help_panel=panel or "Fields (a comma list is a sweep)",
            autocompletion=_device_names if name == "device" else (lambda: words) if words else None,
        )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=list[str] | None)


def _is_switch(annotation: object) -> bool:
    return annotation is bool or bool in get_args(annotation)


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for part in get_args(annotation) for word in _choices(part)]
