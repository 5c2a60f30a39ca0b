"""The settings of LoRA that the tools pass on to peft."""

import re

from steptime.formats.configs import effects
from steptime.formats.configs.settings import Settings

_EMBEDDINGS = {"embed_tokens": "embed_tokens", "wte": "embed_tokens", "embed_in": "embed_tokens"}
_EMBEDDINGS |= {"lm_head": "lm_head", "embed_out": "lm_head"}
_MLP = ("gate_proj", "up_proj", "down_proj")


def read_targets(settings: Settings, key: str, default: str) -> None:
    targets = []
    for name in settings.names(key) or [default]:
        if re.fullmatch(r"[\w+.-]+", name):
            targets.append(_plain_target(name))
        else:
            settings.saving(key, effect=effects.FEWER_ADAPTERS, what="a pattern, taken to match in every layer")
            targets += _names_in(name)
    if embeddings := [name for name in targets if name in _EMBEDDINGS]:
        settings.unmodelled(key, f"adapters on {', '.join(embeddings)}", effects.WHOLE_LOGITS)
    linear = [name for name in dict.fromkeys(targets) if name not in embeddings]
    everything = not linear or "all" in linear or "all-linear" in linear
    settings.put("lora_targets", "all-linear" if everything else "+".join(linear), key)


def read_expert_targets(settings: Settings, key: str) -> None:
    """peft's target_parameters, which adapts the routed experts' stacked weights. Call it after `read_targets`."""
    names = [_plain_target(name) for name in settings.names(key)]
    if experts := [name for name in dict.fromkeys(names) if name.startswith("experts.")]:
        settings.put("lora_targets", "+".join([settings.fields["lora_targets"], *experts]))
    if not all(name.startswith("experts.") for name in names):
        settings.unmodelled(key, effect=effects.OTHER_ADAPTERS)
    elif any(re.search(r"\d", name) for name in settings.names(key)):
        settings.saving(key, effect=effects.FEWER_ADAPTERS, what="taken for every layer")


def read_extras(settings: Settings, *, saved_key: str, dora_key: str) -> None:
    names = [name.rpartition(".")[2] for name in settings.names(saved_key)]
    if tables := sorted({_EMBEDDINGS[name] for name in names if name in _EMBEDDINGS}):
        settings.put("modules_to_save", "+".join(tables))
    # Norms and a classifier's head are too small to matter.
    if others := [name for name in names if name not in _EMBEDDINGS and not re.search("norm|score|classifier", name)]:
        settings.unmodelled(saved_key, f"{', '.join(others)} trained in full")
    if settings.flag(dora_key):
        settings.put("dora", True)


def read_bits(settings: Settings, bits: float, library: str, key: str) -> None:
    """Sets method, for adapters on a base that `library` quantises to `bits`, or on one as it is if that is 0."""
    with_bitsandbytes = library.lower() in ("bnb", "bitsandbytes", "auto")
    is_qlora = bits == 4 and with_bitsandbytes
    settings.put("method", "qlora" if is_qlora else "lora")
    if bits and not is_qlora:
        settings.put("quantization", "int8" if bits > 4 else "int4")
    if bits not in (0, 4, 8):
        settings.unmodelled(key, f"{bits:g} bits with {library}", effects.FEWER_BITS)


def _plain_target(name: str) -> str:
    """A path matters only where it tells the routed experts from the shared one."""
    *path, leaf = name.split(".")
    return f"{path[-1]}.{leaf}" if path and "expert" in path[-1] else leaf


def _names_in(pattern: str) -> list[str]:
    """The layers that a regular expression spells out, as in (q|v)_proj. It is never run, since that can take hours."""
    stems = [stem for group in re.findall(r"\((?:\?:)?([\w|]+)\)_proj", pattern) for stem in group.split("|")]
    words = re.findall(r"\w+", pattern)
    names = [f"{stem}_proj" for stem in stems] + [word for word in words if "_proj" in word[1:] or word in _EMBEDDINGS]
    on_routed_experts = "experts" in words or "mlp" not in words
    return [f"mlp.{name}" if name in _MLP and not on_routed_experts else name for name in names] or ["all-linear"]
