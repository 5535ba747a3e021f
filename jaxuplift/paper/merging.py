"""Moments of separate rows, added up."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxuplift.data.encoding import check_agree
from jaxuplift.data.tables import TABLES
from jaxuplift.data.treatments import check_same_treatments
from jaxuplift.numerics.blocks import add_exactly
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.paper.moments import Moments


def merge(first: Moments, *others: Moments) -> Moments:
    """The moments of all the rows: of batches, of devices, or of two parties' tables.

    The bases and encodings must agree. Rounding errors are carried along, so float32 stays
    accurate over any number of merges.

    >>> a, b = (ju.moments(part, ju.LinearBasis()) for part in ju.split(key, data))
    >>> bool(np.allclose(ju.merge(a, b).A, ju.moments(data, ju.LinearBasis()).A, atol=1e-5))
    True
    """
    for other in others:
        _check_mergeable(first, other)
        residualized = tuple(n for n in TABLES if n in first.residualized + other.residualized)
        sums, errors = _add(first.sums, first.errors, other.sums, other.errors)
        # The encoding that has seen more of the treatments knows more of their labels.
        encoding = max(first, other, key=_labels_seen).encoding
        first = dataclasses.replace(
            first, sums=sums, errors=errors, encoding=encoding, residualized=residualized
        )
    return first


def _labels_seen(moments: Moments) -> tuple[bool, ...]:
    return "treatments" in moments.sums, moments.encoding.untreated is not None


@compiled()
def _add(sums: Any, errors: Any, more: Any, more_errors: Any) -> tuple[Any, Any]:
    total, error = {**sums, **more}, {**errors, **more_errors}
    for name in sums.keys() & more.keys():
        carried = jax.tree.map(jnp.add, errors[name], more_errors[name])
        total[name], error[name] = add_exactly(sums[name], carried, more[name])
    return total, error


def _check_mergeable(first: Moments, second: Moments) -> None:
    if not isinstance(first, Moments) or not isinstance(second, Moments):
        raise ValueError("merge takes moments, one argument each.")
    check_agree(first.encoding, second.encoding, labels=True)
    if "treatments" in first.sums and "treatments" in second.sums:
        check_same_treatments(first.encoding, second.encoding)
    if first.groups != second.groups:
        raise ValueError("Only one of the moments to merge is of residualized data.")
    if not _same((first.basis, first.critic), (second.basis, second.critic)):
        raise ValueError("These moments come from different bases, so they cannot be merged.")
    if not _same(first.scales, second.scales):
        raise ValueError("These moments differ in their scales, or only one is a summary.")
    for name in first.sums.keys() & second.sums.keys():
        if (name in first.residualized) != (name in second.residualized):
            raise ValueError(f"The {name} are residualized in only one of the moments to merge.")


def _same(first: Any, second: Any) -> bool:
    """Equal in structure, and in value as far as the less precise of the two can tell."""

    def equal(a: Any, b: Any) -> bool:
        if np.shape(a) != np.shape(b):
            return False
        if a is b or is_traced((a, b)):
            return True
        single = np.float32 in (np.asarray(a).dtype, np.asarray(b).dtype)
        dtype = np.float32 if single else None
        return np.array_equal(np.asarray(a, dtype), np.asarray(b, dtype))

    (ours, structure), (theirs, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    return structure == other and all(map(equal, ours, theirs))  # type: ignore[operator]
