"""`jax.jit`, with the options that this library needs of XLA on each platform."""

import inspect
import threading
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, TypeVar, cast

import jax

from jaxuplift.numerics.settings import own_settings, platform
from jaxuplift.numerics.tracing import is_eager

Function = TypeVar("Function", bound=Callable[..., Any])

# A program holds up to some hundreds of memory mappings, and Linux allows a process 65,530. So only
# this many of the most recently used are kept.
MOST_PROGRAMS = 64
_LOOKUP = threading.Lock()  # so that two threads do not each compile the same program

_OPTIONS: dict[str, dict[str, Any]] = {
    # XLA's plain loop emitter halves both the compile time and the run time of `fit`.
    "cpu": {"xla_cpu_use_fusion_emitters": False},
    # A GPU otherwise adds in any order, and picks its kernels by timing them, so results differ
    # from run to run. That timing is also three quarters of a first `fit`.
    "gpu": {"xla_gpu_deterministic_ops": True},
}


@cache
def _options(platform_name: str) -> dict[str, Any] | None:
    """XLA's options come and go between releases, and an unknown one is an error."""
    options = _OPTIONS.get(platform_name)
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


@lru_cache(maxsize=MOST_PROGRAMS)
def _program(function: Callable[..., Any], static: tuple[str, ...], signature: Any) -> Any:
    """JAX keeps a program for as long as its function lives, so each signature gets its own."""

    @wraps(function)
    def own(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return jax.jit(own, static_argnames=static, compiler_options=_options(platform()))


def compiled(*static: str) -> Callable[[Function], Function]:
    """Jit a function, given the names of its static arguments. No setting of JAX is changed."""

    def decorate(function: Function) -> Function:
        nested = jax.jit(function, static_argnames=static)
        parameters = [*inspect.signature(function).parameters]

        @wraps(function)
        @own_settings()
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_eager():  # only an outermost jit takes options
                return nested(*args, **kwargs)
            leaves, structure = jax.tree.flatten((args, kwargs))
            shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
            given = dict(zip(parameters, args, strict=False)) | kwargs
            signature = platform(), structure, shapes, tuple(map(given.get, static))
            with _LOOKUP:
                program = _program(function, static, signature)
            return program(*args, **kwargs)

        return cast(Function, call)

    return decorate
