"""The errors that a user can cause, and helpers that word them."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class SteptimeError(Exception):
    """Bad input or an unusable resource. The message is one line that names the cause and the fix."""


def suggest(word: str, known: Iterable[str]) -> str:
    """' Did you mean a or b?' for the known names nearest to `word`, or '' when none is near."""
    names, word = sorted(known), word.lower()
    near = [name for name in names if word and word in name][:6] or get_close_matches(word, names, n=3, cutoff=0.6)
    return f" Did you mean {either(near)}?" if near else ""


def either(choices: Iterable[str]) -> str:
    """'a, b or c'."""
    *rest, last = choices
    return f"{', '.join(rest)} or {last}" if rest else last


def flag(field: str) -> str:
    """--lora-rank for lora_rank."""
    return f"--{field.replace('_', '-')}"


def require_extra(extra: str, *modules: str) -> None:
    """Raise with the install line unless `modules` are installed. Imports none of them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise SteptimeError(f"this needs {', '.join(missing)}; run: pip install 'steptime[{extra}]'")
