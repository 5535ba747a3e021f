"""Whether code runs on concrete values, or under `jit`, `vmap` or `grad`."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():  # the first import may itself happen under a transformation
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no transformation is running, not even one whose values a function closes over."""
    return get_opaque_trace_state() == _EAGER


def is_traced(tree: object) -> bool:
    """Whether any of these values is out of the host's reach."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_transformed(tree: object) -> bool:
    """`is_traced`, or inside a `jit` that closes over the values: there even a constant is."""
    return not is_eager() and (is_traced(tree) or is_traced(jax.device_put(np.int32(0))))


def host_only(name: str, *arguments: Any) -> None:
    """Refuse a call whose result depends on values that a transformation hides."""
    if is_transformed(arguments):
        raise ValueError(f"{name} runs on the host, so call it outside jit, vmap and grad.")


def without_gradient(tree: object, message: str) -> None:
    """Raise this message as soon as any of the values is differentiated, inside `jit` or out."""

    @jax.custom_jvp
    def guard(*leaves: Any) -> Any:
        return leaves

    @guard.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError(message)

    guard(*filter(is_traced, jax.tree.leaves(tree)))
