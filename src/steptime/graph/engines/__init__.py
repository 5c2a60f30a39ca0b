"""One module an engine: its kernels, defaults, formats, capacity, refusals and host constants.

Each module has an `ENGINE`, and one line in `steptime.spec.engines`. Nothing else compares an engine's name.
"""

from functools import cache
from importlib import import_module

from steptime.graph.engines.base import Engine, GenerateEngine, TrainEngine
from steptime.graph.engines.server import ServerEngine
from steptime.spec.engines import GENERATE_ENGINES, TRAIN_ENGINES, EngineEntry


@cache
def train_engine(name: str) -> TrainEngine:
    engine = _load(TRAIN_ENGINES[name])
    assert isinstance(engine, TrainEngine)
    return engine


@cache
def generate_engine(name: str) -> GenerateEngine:
    engine = _load(GENERATE_ENGINES[name])
    assert isinstance(engine, GenerateEngine)
    return engine


def server_engine(name: str) -> ServerEngine:
    engine = generate_engine(name)
    assert isinstance(engine, ServerEngine)
    return engine


def all_engines() -> list[Engine]:
    """Leaves out those with cost models of their own, which hold their constants too."""
    return [_load(entry) for entry in (*TRAIN_ENGINES.values(), *GENERATE_ENGINES.values()) if not entry.reads_gguf]


def _load(entry: EngineEntry) -> Engine:
    engine: Engine = import_module(f"{__name__}.{entry.module}").ENGINE
    return engine
