"""The settings of JAX under which the library's own code runs, whatever the caller's are."""

import contextlib
import functools
from collections.abc import Callable, Iterator, ValuesView
from typing import Any

import jax

from jaxuplift.numerics.blas import one_blas_thread
from jaxuplift.numerics.tracing import is_traced

# JAX keeps these for each thread. They decide what a program computes, or which program it is.
_BY_THREAD = (
    "enable_x64",
    "default_device",
    "default_matmul_precision",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "debug_nans",
)


def callers_settings() -> dict[str, Any]:
    return {name: getattr(jax, name).value for name in _BY_THREAD}


@contextlib.contextmanager
def under(settings: dict[str, Any]) -> Iterator[None]:
    """Those of `callers_settings`, in another thread."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(getattr(jax, name)(value))
        yield


def platform() -> str:
    """That of the device on which a plain call computes."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Formulas may multiply flags by floats. Kernels stay compiled, or a fit would take hours."""
    with jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        yield


def entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """A public function, under `own_settings` and with one thread for BLAS.

    As in JAX, it computes on the device that its arguments are committed to, though some of their
    values pass through the host.
    """

    @functools.wraps(function)
    def entered(*args: Any, **kwargs: Any) -> Any:
        device = _committed_device((*args, *kwargs.values())) or jax.default_device.value
        with own_settings(), jax.default_device(device), one_blas_thread():
            return function(*args, **kwargs)

    entered.__module__ = "jaxuplift"  # where pickle looks for it
    return entered


def _committed_device(arguments: tuple[Any, ...]) -> Any:
    def is_opaque(node: Any) -> bool:
        """A list may be a long column, a dict's keys unsortable, and JAX warns of an iterator."""
        return isinstance(node, list | dict | Iterator | ValuesView)

    for leaf in jax.tree.leaves(arguments, is_opaque):
        is_committed = isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed
        if is_committed and len(leaf.devices()) == 1:
            return next(iter(leaf.devices()))
    return None
