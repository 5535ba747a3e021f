import ast
import re

import pytest

from tests.helpers import ROOT

LAYERS = [
    *("numerics", "engines", "data", "minimax", "learner", "stages", "answers", "designs"),
    *("sources", "reading", "files", "plots"),
]
PACKAGE = ROOT / "jaxuplift"
EDGE_ONLY = {"narwhals", "matplotlib"}


def imports(path):
    """Those that run. The interfaces in `data` name higher types, but only for the checker."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    if path.parent.name == "data":
        tree.body = [node for node in tree.body if "if TYPE_CHECKING" not in ast.unparse(node)]
    for node in ast.walk(tree):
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
            assert not any(re.match("_[^_]", part) for part in parts), (path, parts)


@pytest.mark.parametrize("layer", ["stages", "answers"])
def test_the_estimator_names_no_engine(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        assert not any(parts[:2] == ["jaxuplift", "engines"] for parts in imports(path)), path


def test_the_numpy_modules_stand_apart():
    for path in (PACKAGE / "reference.py", *(PACKAGE / "scenarios").glob("*.py")):
        for parts in imports(path):
            assert parts[0] not in ("jaxuplift", "jax") or parts[1] == "scenarios", (path, parts)


def test_only_the_plumbing_asks_whether_a_call_is_plain_or_traced():
    asking = {
        path.parent.name for path in PACKAGE.rglob("*.py") if "is_eager" in path.read_text("utf-8")
    }
    assert asking == {"numerics"}
