"""The one way to report trouble.

Bad input raises ValueError. A numerical failure is a `status` field, which a call outside `jit`
turns into a NumericalError. A doubt about the data is an UpliftWarning.
"""

import enum
import inspect
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxuplift.numerics.tracing import is_traced

IDENTIFIED = 3.0  # standard errors that the first stage must stand from zero
STRONGEST = 1e4  # exact rates have no standard error, but a report should hold a number
NOT_IDENTIFIED = (
    "The uplift is not identified: the populations' treatment policies cannot be told apart, "
    "so the estimate is noise. Use populations whose policies differ more, or more treatment rows."
)


class NumericalError(ValueError):
    """A computation failed. The message names the remedy."""


class UpliftWarning(UserWarning):
    """The numbers were computed, but the data give a reason to doubt them."""


class Status(enum.IntEnum):
    """The value of a result's `status` field, to be checked under `jit` and `vmap`."""

    OK = 0
    SINGULAR = 1
    NOT_CONVERGED = 2
    DIVERGED = 3


_REMEDIES = {
    Status.SINGULAR: (
        "The moments are singular or not finite at this precision. Raise ridge_f and ridge_g, "
        "centre and scale the columns of a linear basis, or turn on JAX's float64."
    ),
    Status.NOT_CONVERGED: (
        "The solver did not converge. Allow more steps, raise ridge_f and ridge_g, "
        "or widen bounds that the basis cannot meet."
    ),
    Status.DIVERGED: (
        "Training diverged. Lower the learning rates, use an optimistic optimiser, "
        "or raise ridge_f and ridge_g."
    ),
}


def status_unless(ok: Array, failure: Status) -> Array:
    return jnp.where(ok, jnp.int32(Status.OK), jnp.int32(failure))


def raise_on_failure(status: ArrayLike) -> None:
    if not is_traced(status) and (worst := int(np.asarray(status).max())):
        raise NumericalError(_REMEDIES[Status(worst)])


def _own_calls() -> list[str]:
    """The names of this library's functions that are running, from the innermost to the user's."""
    frame = inspect.currentframe()
    names = list[str]()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jaxuplift."):
        names.append(frame.f_code.co_qualname)
        frame = frame.f_back
    return names


def called_function() -> str:
    return [name for name in _own_calls() if not name.startswith("entry_point.")][-1]


def warn(message: str) -> None:
    """Warn at the caller's line. Python shows a text once per line, so ours would hide repeats."""
    warnings.warn(message, UpliftWarning, stacklevel=len(_own_calls()))


def is_identified(strength: Any) -> Any:
    return strength >= IDENTIFIED
