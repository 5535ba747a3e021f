import ast

import pytest

from tests.helpers import ROOT

LAYERS = [
    *("numerics", "engines", "data", "minimax", "learner", "rates", "lever", "panels", "uplift"),
    *("stages", "answers", "reading", "files", "plots"),
]
PACKAGE = ROOT / "jaxuplift"
EDGE_ONLY = {"narwhals", "matplotlib"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for path in (PACKAGE / layer).rglob("*.py"):
        for parts in imports(path):
            assert parts[0] != "jaxuplift" or parts[1] in allowed, (path, parts)
            assert parts[0] not in EDGE_ONLY or layer in ("reading", "plots"), (path, parts)
            assert not any(part.startswith("_") for part in parts), (path, parts)


def test_the_numpy_modules_stand_apart():
    for path in (PACKAGE / "reference.py", *(PACKAGE / "scenarios").glob("*.py")):
        for parts in imports(path):
            assert parts[0] not in ("jaxuplift", "jax") or parts[1] == "scenarios", (path, parts)


def test_only_the_plumbing_asks_whether_a_call_is_plain_or_traced():
    asking = {
        path.parent.name for path in PACKAGE.rglob("*.py") if "is_eager" in path.read_text("utf-8")
    }
    assert asking == {"numerics"}
