"""What TRL's trainers add to a live Trainer's settings. Imports no TRL."""

from typing import Any

from steptime.formats.configs.settings import Settings
from steptime.graph.engines.base import is_older

# TRL's other trainers also do work outside their batches, such as generating, which a callback cannot describe.
_OBJECTIVES = {"SFTConfig": "sft", "DPOConfig": "dpo"}


def read_trl(settings: Settings, args: Any, version: str | None) -> None:
    """Corrects what was read as for a plain Trainer. A callback sees the arguments, but never the trainer itself."""
    config = next((kind.__name__ for kind in type(args).__mro__ if kind.__module__.startswith("trl.")), None)
    if config is None:
        return
    if config not in _OBJECTIVES:
        settings.unmodelled(f"TRL's {config.removesuffix('Config')} trainer")
        return
    fields = settings.fields
    fields |= {"engine": "trl", "engine_version": version, "objective": _OBJECTIVES[config]}
    # Left out, it would take this engine's default, which is on.
    fields.setdefault("checkpointing", False)
    if not is_older(version, 1, 20):
        fields["loss"] = "chunked"
    if fields["objective"] == "dpo":
        fields["reference"] = not args.precompute_ref_log_probs
