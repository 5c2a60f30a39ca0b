"""What a GPU-hour costs: from a flag, the user's file, or the shipped examples. Sources are never mixed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from steptime.spec.device import all_devices, load_device
from steptime.spec.errors import SteptimeError
from steptime.spec.paths import home, user_path
from steptime.spec.toml_file import read_toml

EXAMPLES = Path(__file__).with_name("example-prices.toml")
FORMAT_VERSION = 1
FLAG = "--price"
_FORMS = "2.5, l40s:0.9+h100-sxm:2.5 or a .toml file"

PriceSource = float | str | Path | Mapping[str, float] | None


class NoPriceError(SteptimeError):
    """A device that was named has no price."""


class Prices(NamedTuple):
    #: Dollars a GPU-hour, for each device to search, by the name that a case gives it.
    hourly: dict[str, float]
    #: Where they came from, in words.
    origin: str
    are_examples: bool = False


def load_prices(source: PriceSource, devices: Sequence[str] | None) -> Prices:
    """Prices for `devices`. With none named, the search covers every device that has a price."""
    if source is None:
        source = own if (own := home() / "prices.toml").is_file() else EXAMPLES
    if isinstance(source, str) and ":" in source and not source.lower().endswith(".toml"):
        pairs = [part.rpartition(":") for part in source.split("+")]
        if not all(name.strip() for name, _, _ in pairs):
            raise SteptimeError(f"price is {source!r}; write it as {_FORMS}")
        prices = Prices(_checked((name.strip(), price) for name, _, price in pairs), FLAG)
    elif isinstance(source, Path) or str(source).lower().endswith(".toml"):
        prices = _read_file(user_path(str(source)))
    elif isinstance(source, Mapping):
        prices = Prices(_checked(source.items()), FLAG)
    else:
        return Prices(dict.fromkeys(devices or _rentable(), _dollars(source)), FLAG)
    return prices._replace(hourly=_select(prices, devices)) if devices else prices


def _rentable() -> list[str]:
    """One price says nothing of Macs, laptops and CPUs, which nobody rents by the GPU-hour. They must be named."""
    return [
        device.name
        for device in all_devices()
        if device.runs_cuda_kernels and (device.data_centre or device.gpus_per_node > 1)
    ]


def _select(prices: Prices, devices: Sequence[str]) -> dict[str, float]:
    by_name = {load_device(device).name: price for device, price in prices.hourly.items()}
    if missing := [device for device in devices if load_device(device).name not in by_name]:
        raise NoPriceError(f"there is no price for {missing[0]} in {prices.origin}; give --price as {_FORMS}")
    return {device: by_name[load_device(device).name] for device in devices}


def _read_file(path: Path) -> Prices:
    content = read_toml(path, "the prices in", FORMAT_VERSION)
    if not isinstance(table := content.get("prices"), dict):
        raise SteptimeError(f"{path} needs a [prices] table, with lines such as l40s = 0.9")
    try:
        hourly = _checked(table.items())
    except SteptimeError as error:
        raise SteptimeError(f"{path}: {error}") from None
    if path == EXAMPLES:
        return Prices(hourly, f"the examples of {content['date']}", are_examples=True)
    return Prices(hourly, f"{path}, dated {content['date']}" if "date" in content else str(path))


def _checked(pairs: Iterable[tuple[str, object]]) -> dict[str, float]:
    hourly, seen = {}, set()
    for device, price in pairs:
        if (name := load_device(device).name) in seen:
            raise SteptimeError(f"{name} has two prices; keep one")
        seen.add(name)
        hourly[device] = _dollars(price)
    if not hourly:
        raise SteptimeError(f"no device has a price; give --price as {_FORMS}")
    return hourly


def _dollars(value: object) -> float:
    try:
        price = float(str(value).strip().removeprefix("$"))
    except ValueError:
        price = math.nan
    if not 0 <= price < math.inf:
        raise SteptimeError(f"a price cannot be {value!r}; give dollars a GPU-hour, as {_FORMS}")
    return price
