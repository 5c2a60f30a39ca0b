"""Rules of the code's design that no linter knows."""

import ast
from collections import defaultdict
from pathlib import Path

import steptime
from steptime.graph.engines import generate_engine, train_engine
from steptime.spec.engines import GENERATE_ENGINES, TRAIN_ENGINES

SOURCE = Path(steptime.__file__).parent
MODULES = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}
ENGINE_NAMES = {*TRAIN_ENGINES, *GENERATE_ENGINES}


def compares_an_engine(node):
    if isinstance(node, ast.Match):
        sides = [node.subject, *(case.pattern for case in node.cases)]
    elif isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
    else:
        return False
    words = {part.value for side in sides for part in ast.walk(side) if isinstance(part, ast.Constant)}
    return bool(words & ENGINE_NAMES) and any("engine" in ast.unparse(side).lower() for side in sides)


def test_the_rule_on_engines_names_can_fail():
    assert compares_an_engine(ast.parse('case.engine in ("vllm", "sglang")', mode="eval").body)
    assert not compares_an_engine(ast.parse('case.backend == "triton"', mode="eval").body)


def test_no_engines_name_is_compared():
    found = [
        f"{name}:{node.lineno}" for name, tree in MODULES.items() for node in ast.walk(tree) if compares_an_engine(node)
    ]
    assert found == []


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for name, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_each_registered_engine_answers_to_its_name():
    assert [train_engine(name).name for name in TRAIN_ENGINES] == list(TRAIN_ENGINES)
    assert [generate_engine(name).name for name in GENERATE_ENGINES] == list(GENERATE_ENGINES)
