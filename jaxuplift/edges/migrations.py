"""How the header of each older format becomes that of the next. What is here never changes."""

from collections.abc import Callable
from typing import Any

Node = dict[str, Any]

# Format 1 did not store these two numbers of its learned features. The number of bins is the
# length of its tables.
_INTERCEPT_1 = 3.0
_WARP_1 = 0.9


def _node(tag: str, **fields: Any) -> Node:
    return {"type": tag, "fields": fields}


def _from_1(node: Node) -> Node:
    fields = node["fields"]
    match node["type"]:
        case "kernel":
            return _node("kernel_terms", intercept=_INTERCEPT_1, **fields)
        case "rules":
            return _node("rule_terms", warp=_WARP_1, **fields)
        case "features":
            terms = _node("terms", kernel=fields["kernel"], rules=fields["rules"])
            return _node("learned", scaler=fields["scaler"], terms=terms)
    return node


MIGRATIONS: dict[int, Callable[[Node], Node]] = {1: _from_1}


def migrated(value: Any, version: int) -> Any:
    """A header's value in the newest format. Each step sees a tagged node after its fields."""

    def walk(node: Any, step: Callable[[Node], Node]) -> Any:
        if isinstance(node, list):
            return [walk(part, step) for part in node]
        if not isinstance(node, dict) or "array" in node:
            return node
        place = "dict" if "dict" in node else "fields"
        node = node | {place: {name: walk(part, step) for name, part in node[place].items()}}
        return node if place == "dict" else step(node)

    for older in range(version, len(MIGRATIONS) + 1):
        value = walk(value, MIGRATIONS[older])
    return value
