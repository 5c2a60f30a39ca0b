"""How release 0.1.0 would have stored a row that is read differently today.

It kept as tags the columns that are now fields, metrics or axes of parallelism, and it had fewer devices by name.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import product

from steptime.spec.identity import identity_of
from steptime.spec.other_names import catalogue_name, parallel_axis
from steptime.store.case_text import original_text
from steptime.store.records import Record, decode_case, fingerprint, original_outcome


class FirstRelease:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def readings(self, record: Record) -> dict[bytes, bool]:
        """The other outcomes that `record` may be stored under, each with whether that would have left tags."""
        # An importer may have learnt the version since, and that alone does not make a result another one.
        has_new_fields = bool(set(record.added_fields) - {"engine_version"})
        found = {record.original_outcome: has_new_fields} if record.added_fields else {}
        old_names = self._old_names.get(record.device or "", ())
        if not (record.former_tags or old_names):
            return found
        fields = identity_of(decode_case(record.case, None)).original
        metrics = json.loads(record.details).get("metrics", {})
        old_metrics = {name: value for name, value in metrics.items() if name not in record.former_tags}
        cases = [fields]
        if any(map(parallel_axis, record.former_tags)):
            # With no column for the GPUs, an axis now gives their number.
            unsharded = {name: value for name, value in fields.items() if name != "sharding"}
            cases.append(unsharded | {"gpus": 1, "nodes": 1})
        for case, device in product(cases, [{}, *({"device": name} for name in old_names)]):
            outcome = original_outcome(original_text(case | device), old_metrics, record)
            found[outcome] = has_new_fields or case != fields or len(old_metrics) < len(metrics)
        found.pop(record.outcome, None)
        return found

    def fingerprints(self, record: Record, origin: str | None) -> Iterator[bytes]:
        """Those of `readings`, less the ones whose stored result lacks the tags that it would have."""
        for outcome, needs_tags in self.readings(record).items():
            key = fingerprint(outcome, origin)
            if not needs_tags or self._has_tags(key, record):
                yield key

    def _has_tags(self, key: bytes, record: Record) -> bool:
        """Whether a result with the fingerprint `key` kept the columns that make `record` differ from it."""
        fields = set(record.added_fields) - {"engine_version", *map(parallel_axis, record.former_tags)}
        for (details,) in self._connection.execute("SELECT details FROM results WHERE fingerprint = ?", (key,)):
            tags, own = json.loads(details).get("tags", {}), json.loads(record.details)
            values = own.get("tags", {}) | own.get("metrics", {})
            if fields <= tags.keys() and all(tags.get(name) == values[name] for name in record.former_tags):
                return True
        return False

    @cached_property
    def _old_names(self) -> dict[str, list[str]]:
        """The names under which devices are stored, where the catalogue now has another."""
        names = defaultdict(list)
        query = "SELECT DISTINCT json_extract(fields, '$.given.device') FROM cases WHERE json_valid(fields)"
        for (stored,) in self._connection.execute(query):
            if isinstance(stored, str) and (listed := catalogue_name(stored)) != stored:
                names[listed].append(stored)
        return names
