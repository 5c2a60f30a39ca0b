"""Words the fields of cases: in brief for people in a hurry, and in full as flags."""

from collections.abc import Callable, Collection, Sequence

from steptime.reporting.units import count, counted, dollars
from steptime.reporting.view import Row
from steptime.spec.case import CASE_TYPES
from steptime.spec.engines import GGUF_ENGINE
from steptime.spec.errors import flag
from steptime.spec.result import Cell, Result, cell_text

#: The fields that decide most of an answer, in the order that they are said. They are said even at their defaults.
_MAIN_PHRASES = {
    "engine": "{}",
    "method": "{}",
    "lora_rank": "rank {}",
    "precision": "{}",
    "quantization": "{} weights",
    "batch": "batch {}",
    "seq": "{} tokens a sequence",
    "prompt": "{} tokens in",
    "new_tokens": "{} tokens out",
    "checkpointing": "{} checkpointing",
    "sharding": "{} sharding",
    "optimizer": "the {} optimizer",
    "rate": "{} requests/s",
    "arrivals": "{} arrivals",
    "backend": "the {} backend",
}
_PHRASES = {
    **dict.fromkeys(("name", "op", "model", "device"), "{}"),
    **_MAIN_PHRASES,
    "attention": "{} attention",
    "loss": "{} loss",
    "tokens": "a job of {} tokens",
    "memory_utilization": "{} of memory for the server",
    "price": "{} a GPU-hour",
    "mean_seq": "{} tokens a sample on average",
    "max_len": "a context of {} tokens",
    "prompt_std": "a spread of {} tokens in",
    "new_tokens_std": "a spread of {} tokens out",
    "network_gbit": "a {} Gbit/s network",
    "memory_gb": "{} GB of device memory",
    "ram_gb": "{} GB of RAM",
    "ram_gbps": "RAM at {} GB/s",
}
_COUNTED = {"gpus": "GPU", "nodes": "node", "replicas": "replica", "samples": "sample", "epochs": "epoch"}
_COUNTED |= {"virtual_stages": "virtual stage", "requests": "request", "prefill_replicas": "prefill replica"}
_NUMBER_FORMS: dict[str, Callable[[float], str]] = {
    "price": dollars,
    "tokens": count,
    "memory_utilization": "{:.0%}".format,
}
_METHODS = {"full": "training every weight", "lora": "LoRA", "qlora": "QLoRA"}
_COUNTS = ("nodes", "_parallel", "accumulation", "stages", "epochs")
_IN_THE_SUBJECT = ("kind", "model", "op", "device", "gpus")
# Another field says which cases use these, so a column of their own would add nothing.
_DEPENDENT = (
    *("lora_rank", "lora_targets", "lora_dropout", "autocast"),
    *("sharding", "memory_utilization", "layout", "causal"),
)


def split_fields(results: Sequence[Result]) -> tuple[dict[str, Cell], list[str]]:
    """The fields on which the cases agree, with their values, and the names of those on which they differ."""
    cases = [result.case.effective() for result in results]
    shared: dict[str, Cell] = {}
    varying = []
    for name in dict.fromkeys(name for case in cases for name in case):
        values = {case[name] for case in cases if name in case}
        if len(values) == 1 and (name in _DEPENDENT or all(name in case for case in cases)):
            shared[name] = values.pop()
        else:
            varying.append(name)
    return shared, varying


def subject(fields: Row, params: float | None = None) -> str:
    """What runs where, as far as `fields` say: llama-3.1-8b (8.03B parameters) on 2 x l40s."""
    what = str(fields.get("model") or fields.get("op") or fields.get("name") or "")
    if what and params:
        what += f" ({count(params)} parameters)"
    gpus = fields.get("gpus", 1)
    if device := fields.get("device"):
        return f"{what} on {device if gpus == 1 else f'{gpus} x {device}'}".strip()
    return what if gpus == 1 else f"{what} on {gpus} GPUs".strip()


def in_brief(fields: Row, left_out: Collection[str] = ()) -> str:
    """The main fields that `subject` leaves unsaid, and any others that are not at their defaults."""
    declared = CASE_TYPES[str(fields["kind"])].model_fields if "kind" in fields else {}

    def is_telling(name: str, value: Cell) -> bool:
        if name in _MAIN_PHRASES:
            return True
        # A switch that is off, or an axis of parallelism that is not used.
        is_idle = value in (False, "none") or (value == 1 and name.endswith(_COUNTS))
        return not is_idle and (name not in declared or value != declared[name].default)

    said = (*_IN_THE_SUBJECT, *left_out)
    if fields.get("engine") == GGUF_ENGINE:
        # The file's own type stands in for it.
        said += ("precision",)
    named = subject(fields).split(" on ")[0]
    return in_words(
        {
            name: value
            for name, value in fields.items()
            if name not in said and value != named and is_telling(name, value)
        }
    )


def described(fields: Row) -> str:
    return ", ".join(filter(None, (subject(fields), in_brief(fields))))


def in_words(fields: Row) -> str:
    """Such as: LoRA, bf16, batch 4, no checkpointing."""
    names = [*filter(fields.__contains__, _PHRASES), *(name for name in fields if name not in _PHRASES)]
    return ", ".join(_phrase(name, fields[name]) for name in names)


def case_label(result: Result, names: Sequence[str]) -> str:
    """In words, those of the fields `names` that its case has."""
    fields = result.case.effective()
    return in_words({name: fields[name] for name in names if name in fields})


def _phrase(name: str, value: Cell) -> str:
    label = name.replace("_", " ")
    if isinstance(value, bool):
        return label if value else f"no {label}"
    if name == "method":
        return _METHODS.get(str(value), str(value))
    if name == "quantization" and value == "none":
        return "no quantization"
    if name in _COUNTED and isinstance(value, int | float):
        return counted(value, _COUNTED[name])
    if isinstance(value, int | float):
        value = _NUMBER_FORMS.get(name, "{:,}".format if isinstance(value, int) else as_typed)(value)
    return _PHRASES.get(name, f"{label} {{}}").format(value)


def as_flags(fields: Row) -> str:
    typed = {flag(name): value for name, value in fields.items() if name != "kind"}
    return " ".join(
        name if value is True else f"{name} {as_typed(value)}" for name, value in typed.items() if value is not None
    )


def every_setting(fields: Row) -> str:
    """A note with all of `fields`, as one would type them."""
    flags = as_flags({name: value for name, value in fields.items() if name not in ("model", "op")})
    return f"Every setting: {flags}"


def as_pairs(fields: Row) -> str:
    """A short label, such as batch=4 seq=512."""
    return " ".join(f"{name}={as_typed(value)}" for name, value in fields.items())


def as_typed(value: object) -> str:
    """A field's value as one would type it, exactly: 2e9, 0.05, true."""
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return cell_text(value)
    short = f"{value:g}".replace("e+0", "e").replace("e+", "e")
    return short if float(short) == value else str(value)
