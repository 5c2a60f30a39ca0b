"""From the text in the page's fields to a case that names no file and needs no network."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from steptime.planning.prices import load_prices
from steptime.spec.device import load_device
from steptime.spec.errors import SteptimeError, suggest
from steptime.spec.fields import parse_case
from steptime.spec.models import catalogue
from steptime.spec.models.hub import HUB_ID
from steptime.spec.models.load import load_architecture
from steptime.ui.tabs import TABS, CalculatorTab, ModelCase
from steptime.ui.unmodelled import Unmodelled

#: What the equal command calls a config.json that was pasted.
PASTED_MODEL = "pasted-model.json"
#: The fields that hold for one device only, and so are dropped when another is tried.
OF_THE_DEVICE = ("price", "memory_gb", "ram_gb", "network_gbit", "nvlink_domain", "backend", "host")
_MOST_CHARACTERS = 1000
_PASTE_INSTEAD = "pick a model from the list, or paste the text of its config.json"


class FieldError(SteptimeError):
    """Bad input, with the field beside which the page shows it, if there is one."""

    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(message)
        self.field = field


class PageCase(NamedTuple):
    tab: CalculatorTab
    case: ModelCase
    unmodelled: Unmodelled
    #: Where the case's price came from, if the user gave none.
    price_origin: str = ""


def page_fields(tab: CalculatorTab) -> list[str]:
    """A trace is a file, so it is left to the command line."""
    return [name for name in tab.case_type.model_fields if name not in ("kind", "trace")]


def read_fields(kind: str, typed: Mapping[str, str], scratch: Path) -> PageCase:
    """A pasted config.json is saved in `scratch`. It is loaded here, so that an unknown family gets no dry run."""
    tab, fields = TABS[kind], {name: text.strip() for name, text in typed.items() if text.strip()}
    unmodelled = Unmodelled.of_text(fields.pop("unmodelled", ""))
    for name, text in fields.items():
        _check_text(tab, name, text)
    with _blaming("model"):
        fields["model"] = model_name(fields.get("model", ""), scratch)
    with _blaming("device"):
        fields["device"] = _device_name(fields.get("device", ""))
    return _with_listed_price(PageCase(tab, _case(kind, fields), unmodelled))


def on_device(asked: PageCase, device: str) -> PageCase:
    kept = {name: value for name, value in asked.case.given().items() if name not in OF_THE_DEVICE}
    case = _case(asked.case.kind, kept | {"device": device})
    return _with_listed_price(PageCase(asked.tab, case, asked.unmodelled))


def _case(kind: str, fields: Mapping[str, object]) -> ModelCase:
    case = parse_case({**fields, "kind": kind})
    assert isinstance(case, ModelCase)
    return case


def _with_listed_price(asked: PageCase) -> PageCase:
    if asked.case.price is None and asked.tab.is_rented:
        prices = load_prices(None, None)
        for device, price in prices.hourly.items():
            if load_device(device).name == asked.case.device:
                return asked._replace(case=asked.case.replace(price=price), price_origin=prices.origin)
    return asked


def field_at_fault(error: SteptimeError, kind: str, typed: Mapping[str, str]) -> str | None:
    """Messages name the fields that they are about, the cause first. One that the user filled in is likelier."""
    if isinstance(error, FieldError):
        return error.field
    known = page_fields(TABS[kind])
    words: list[str] = [word.strip("-").replace("-", "_") for word in re.findall(r"[\w-]+", str(error))]
    # A message that says "this model" or "this device" is seldom about the name.
    named = [word for word in words if word in known and word not in ("model", "device", "name")]
    if named and named[0] == words[0]:
        return named[0]
    by_value = [name for name in known if typed.get(name) in words and not typed[name].isdigit()]
    return next(iter([*(name for name in named if typed.get(name)), *named, *by_value]), None)


def model_name(text: str, scratch: Path) -> str:
    """A name in the catalogue, or the path under which pasted text was saved."""
    if text.startswith("{"):
        (path := scratch / PASTED_MODEL).write_text(text, encoding="utf-8", errors="replace")
        load_architecture(str(path))
        return str(path)
    if name := catalogue_model(text):
        return name
    if not text:
        raise SteptimeError(_PASTE_INSTEAD)
    hint = suggest(text.rpartition("/")[2], catalogue.catalogue_names())
    if HUB_ID.fullmatch(text):
        raise SteptimeError(
            f"{text} is not in the catalogue, and this page downloads nothing; paste the text of its config.json.{hint}"
        )
    if "/" in text or "\\" in text or text.lower().endswith((".json", ".gguf")):
        raise SteptimeError(f"this page opens no file by its path; {_PASTE_INSTEAD}")
    raise SteptimeError(f"unknown model {text!r}.{hint}" if hint else f"unknown model {text!r}; {_PASTE_INSTEAD}")


def catalogue_model(text: str) -> str | None:
    if catalogue.has_name(text.lower()):
        return text.lower()
    hub_id = text.removeprefix("https://huggingface.co/").rstrip("/")
    return catalogue.name_of_hub_id(hub_id) if HUB_ID.fullmatch(hub_id) else None


def _device_name(text: str) -> str:
    if not text:
        raise SteptimeError("pick a device from the list")
    if text.lower().endswith(".toml"):
        raise SteptimeError("this page opens no file by its path; give a device file to `steptime predict`")
    try:
        return load_device(text).name
    except SteptimeError as error:
        # The rest of the message offers commands and files.
        raise SteptimeError(str(error).partition(" See `")[0]) from None


def _check_text(tab: CalculatorTab, name: str, text: str) -> None:
    if name not in (known := page_fields(tab)):
        raise FieldError(None, f"the link sets {name[:80]!r}, which this tab does not have.{suggest(name[:80], known)}")
    if name == "model" and text.startswith("{"):
        return
    if len(text) > _MOST_CHARACTERS or not text.isprintable():
        raise FieldError(name, f"{name} should be one line of at most {_MOST_CHARACTERS:,} printable characters")
    # On the command line a comma starts a sweep, so the command would not be equal.
    if "," in text and name not in ("name", "model", "device"):
        raise FieldError(name, f"{name} cannot be {text!r}: write one value with no comma, such as 4096 or 2.5")


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except SteptimeError as error:
        raise FieldError(field, str(error)) from None
