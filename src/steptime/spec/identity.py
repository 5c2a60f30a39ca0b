"""Describes a case in a way that stays the same when a release adds a field with a default."""

from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

from steptime.spec.case import Case

# The fields of release 0.1.0. Stores hold digests of them, so these lists never change.
_COMMON = "kind name device host gpus nodes precision price"
_ORIGINAL_FIELDS = {
    "train": """model engine method phase batch seq accumulation sharding checkpointing attention optimizer loss compile
        lora_rank lora_targets lora_dropout autocast offload mean_seq packing eval_batch tokens samples epochs""",
    "generate": "model engine batch prompt new_tokens quantization kv_dtype memory_utilization max_len compile backend",
    "op": """op backend variant timer m n k layout batch heads kv_heads head_dim q_len kv_len causal phase rows cols
        bytes""",
}


class CaseIdentity(NamedTuple):
    #: The fields of the first release that apply to the case, defaults included.
    original: dict[str, Any]
    #: The fields added since, where they differ from their declared defaults.
    added: dict[str, Any]


def identity_of(case: Case) -> CaseIdentity:
    original = case.effective()
    added = {}
    for name, default in later_defaults(type(case)).items():
        if (value := original.pop(name, default)) != default:
            added[name] = value
    return CaseIdentity(original, added)


def shape_of(case: Case) -> Hashable:
    """Equal for cases whose `effective()` differs only in the values that they were given. It is far quicker."""
    given, values = frozenset(case.model_fields_set), case.__dict__.copy()
    for name in given:
        values[name] = values[name] is None
    # A field that was not given may still follow from the others, as a server's gpus does.
    return type(case), given, frozenset(case._idle_fields()), case.node_count, tuple(values.values())


@cache
def later_defaults(case_type: type[Case]) -> dict[str, Any]:
    """The fields added since the first release, with their defaults."""
    declared = case_type.model_fields
    original = {*_COMMON.split(), *_ORIGINAL_FIELDS.get(declared["kind"].default, "").split()}
    return {name: field.default for name, field in declared.items() if name not in original}
