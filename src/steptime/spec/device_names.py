"""How devices and their generations are spelt, and what to say about a name that we do not know."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Literal

from steptime.spec.errors import SteptimeError, either

Vendor = Literal["nvidia", "amd", "intel", "apple"]
#: The CUDA compute capability of each of NVIDIA's generations, the oldest first.
COMPUTE_CAPABILITIES = {
    "pascal": (6, 0), "volta": (7, 0), "turing": (7, 5), "ampere": (8, 0), "ampere-gddr": (8, 6), "ada": (8, 9),
    "hopper": (9, 0), "blackwell": (10, 0), "blackwell-gddr": (12, 0),
}  # fmt: skip
_GENERATIONS: dict[Vendor, tuple[str, ...]] = {
    "nvidia": tuple(COMPUTE_CAPABILITIES),
    "amd": ("cdna1", "cdna2", "cdna3", "cdna4", "rdna2", "rdna3", "rdna4", "rocm"),
    "intel": ("xe", "xe2"),
    "apple": ("apple-m1", "apple-m2", "apple-m3", "apple-m4", "apple-m5", "mps"),
}
#: The maker of each generation that we know.
VENDORS = {generation: vendor for vendor, generations in _GENERATIONS.items() for generation in generations}

_BRANDS = re.compile(r"^((nvidia|geforce|tesla|amd|instinct|intel|apple)-)*(radeon-(?=rx))?")
# "rtx4070" is two words, and "mi300x" and "a100" are one each.
_WORD = re.compile(r"rx|[a-z]{3,}|[a-z]{0,2}\d+[a-z]*|[a-z]+")
_MODEL_NUMBER = re.compile(r"[a-z]*\d+")
_MOST_SUGGESTIONS = 6

DEVICE_FILE = """\
Save this as my-gpu.toml, fill it in from the datasheet, and use --device my-gpu.toml:

generation = ""  # ampere, ampere-gddr, ada, hopper, blackwell, blackwell-gddr, cdna3, rdna3, ...
fp32_tflops = 0  # without tensor cores
fp16_tflops = 0  # dense: halve a figure quoted "with sparsity"
bf16_tflops = 0  # delete a format that the device lacks
fp8_tflops = 0
memory_mib = 0   # as nvidia-smi reports it
memory_gbps = 0  # memory bandwidth, GB/s
sms = 0          # streaming multiprocessors or compute units
l2_mb = 0"""


def normal_name(name: str) -> str:
    """'NVIDIA GeForce RTX 4090' as 'rtx-4090'."""
    plain = re.sub(r"\((r|tm)\)", "", name.strip().lower())
    return _BRANDS.sub("", re.sub(r"[\s_-]+", "-", plain))


def misspelt_generation(generation: str) -> str | None:
    """The generation that was probably meant. A later number in a known series, such as cdna5, is no slip."""
    series = {known.rstrip("0123456789") for known in VENDORS}
    if generation in VENDORS or re.sub(r"(?<=[a-z])\d[\d.]*$", "", generation) in series:
        return None
    return next(iter(get_close_matches(unicodedata.normalize("NFKC", generation), VENDORS, n=1, cutoff=0.8)), None)


def unknown_device(name: str, known: Mapping[str, Iterable[str]]) -> SteptimeError:
    """The error for `name`, given each known device's drivers' names. Its note is a device file to fill in.

    Similar spelling says nothing about speed: an H200 has 6.7 times the rate of an H20. So a device is offered only if
    it has the same model number and accounts for every other word, such as "laptop" or "MIG".
    """
    typed = _words(name)
    words = {device: _words(device, *drivers_names) for device, drivers_names in known.items()}
    exact = [device for device in known if typed and typed <= words[device]]
    near = exact or [device for device in known if typed and all(_is_near(word, words[device]) for word in typed)]
    # A name with more words is a variant that was not asked for, as an M1 Max is of an M1.
    fewest = min((len(_words(device)) for device in near), default=0)
    offered = [device for device in near if len(_words(device)) == fewest][:_MOST_SUGGESTIONS]
    hint = f" Did you mean {either(offered)}?" if offered else ""
    fixes = "or give a TOML file" if hint else "give a TOML file, or if it is this machine run `steptime calibrate`"
    error = SteptimeError(f"unknown or ambiguous device {name!r}.{hint} See `steptime devices`, {fixes}")
    if not exact:
        error.add_note(DEVICE_FILE)
    return error


def _words(*names: str) -> set[str]:
    return {word for name in names for word in _WORD.findall(normal_name(name))}


def _is_near(word: str, known: set[str]) -> bool:
    if number := _MODEL_NUMBER.match(word):
        return any(found[0] == number[0] for other in known if (found := _MODEL_NUMBER.match(other)))
    return bool(get_close_matches(word, known, n=1, cutoff=0.65))
