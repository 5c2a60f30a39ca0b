"""The devices that steptime knows."""

from steptime.spec.device import LOCAL, Device, all_devices, load_device, local_device_path
from steptime.spec.device_names import normal_name
from steptime.spec.errors import SteptimeError


def devices(*names: str, filter: str | None = None) -> list[Device]:
    """The catalogue and this machine once calibrated, or the given names, drivers' names and TOML files.

    `filter` keeps those that have each of its words in their name, driver's name, vendor or generation.
    """
    if names:
        found = [load_device(name) for name in names]
    else:
        found = [*all_devices(), *([load_device(LOCAL)] if local_device_path().is_file() else [])]
    if not filter:
        return found
    words = filter.lower().split()
    if kept := [device for device in found if all(word in _description(device) for word in words)]:
        return kept
    raise SteptimeError(f"no device matches {filter!r}; try part of a name, a vendor or a generation")


def _description(device: Device) -> str:
    labels = (device.name, *device.driver_names, *map(normal_name, device.driver_names), device.generation)
    return " ".join((*labels, device.vendor or "")).lower()
