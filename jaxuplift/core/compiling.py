"""`jax.jit`, with the options under which this library compiles and runs fastest on a CPU."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import jax

from jaxuplift.core.status import is_transformed

Function = TypeVar("Function", bound=Callable[..., Any])

# XLA's plain loop emitter halves both the compile time and the run time of `fit`.
_CPU_OPTIONS = {"xla_cpu_use_fusion_emitters": False}


@cache
def _options() -> dict[str, Any] | None:
    """XLA's options come and go between releases, and an unknown one is an error."""
    if jax.default_backend() != "cpu":
        return None
    try:
        jax.jit(lambda: None, compiler_options=_CPU_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return _CPU_OPTIONS


def compiled(*static: str) -> Callable[[Function], Function]:
    """Jit a function, given the names of its static arguments. No setting of JAX is changed."""

    def decorate(function: Function) -> Function:
        nested = jax.jit(function, static_argnames=static)

        @cache
        def outermost() -> Callable[..., Any]:
            return jax.jit(function, static_argnames=static, compiler_options=_options())

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # Only an outermost jit takes options.
            return (nested if is_transformed((args, kwargs)) else outermost())(*args, **kwargs)

        return cast(Function, call)

    return decorate
