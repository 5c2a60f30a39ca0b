"""Lowers small models and adds up their launches, whatever their order or grouping."""

import json
from hashlib import sha256

import pytest

from steptime.prediction.job import prepare
from steptime.spec.fields import parse_case


class Work:
    """What one GPU launches in the whole case, as (stage name, role, operator, calls)."""

    def __init__(self, graph, launches):
        self.graph, self.launches = graph, launches

    def of(self, operator_type=object, *, stage=None, role=None, **fields):
        """The launches that match. `stage` and `role` are names joined by spaces; `fields` are the operator's."""
        kept = [
            (its_stage, its_role, op, calls)
            for its_stage, its_role, op, calls in self.launches
            if isinstance(op, operator_type)
            and (stage is None or its_stage in stage.split())
            and (role is None or its_role in role.split())
            and all(getattr(op, name) == value for name, value in fields.items())
        ]
        return Work(self.graph, kept)

    def total(self, measure):
        return sum(measure(op) * calls for _, _, op, calls in self.launches)

    @property
    def flops(self):
        return self.total(lambda op: op.flops)

    @property
    def bytes(self):
        return self.total(lambda op: op.bytes)

    @property
    def calls(self):
        return self.total(lambda op: 1)


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def write(config):
        text = json.dumps(config)
        path = folder / f"{sha256(text.encode()).hexdigest()[:12]}.json"
        if not path.exists():
            path.write_text(text)
        return str(path)

    return write


@pytest.fixture
def lower(model_file):
    def work(kind, config, **fields):
        graph = prepare(parse_case({"kind": kind, "model": model_file(config), "device": "h100-sxm"} | fields)).graph
        launches = [
            (stage.name, launch.role, launch.op, launch.calls * stage.repeats)
            for stage in graph.stages
            for launch in (*stage.launches, *stage.overlapped)
        ]
        return Work(graph, launches)

    return work
