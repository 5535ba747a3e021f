"""The moments A, b and C: all that the minimax objective needs to know about the rows."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxuplift.core.bases import Basis, as_pytree, basis_size
from jaxuplift.core.blocks import add_exactly, sum_groups
from jaxuplift.core.compiling import compiled
from jaxuplift.core.data import (
    TABLES,
    SeparateLabels,
    Table,
    check_data,
    minimax_label,
    population_scale,
)
from jaxuplift.core.encoding import Encoding, check_agree
from jaxuplift.core.linalg import dot, gram
from jaxuplift.core.status import is_traced


class Sums(NamedTuple):
    """Weighted sums over one table, with a leading axis for the population. l is z or w."""

    weight: Array
    gram: Array  # Σ ψψᵀ
    signal: Array  # Σ l·ψ
    noise: Array  # Σ l², with the weights squared
    cross: Array | None = None  # Σ w·φψᵀ, in the treatment table
    loss: Array | None = None  # Σ eeᵀ for e = (s̃·δ̂·φ, ỹ), in a summary's outcomes; no such axis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Moments:
    """Raw sums per table and population. `.A`, `.b` and `.C` normalise them when asked."""

    sums: dict[str, Sums]
    errors: dict[str, Sums]  # what rounding has dropped from the sums in merges
    basis: Basis
    critic: Basis | None
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    residualized: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    scales: Array | None = None  # in a summary, whose sums have axes for the scale and the fold

    def __repr__(self) -> str:
        shapes = [f"{name} {np.shape(sums.gram)}" for name, sums in self.sums.items()]
        return f"Moments({', '.join(shapes)})"

    @property
    def A(self) -> Array:
        """The mean over treatment rows of r·w·φψᵀ."""
        return self.mean("treatments", "cross")

    @property
    def b(self) -> Array:
        """The mean over outcome rows of r·z·ψ."""
        return self.mean("outcomes", "signal")

    @property
    def C(self) -> Array:
        """The mean of r·ψψᵀ, with each table counting half."""
        return (self.mean("outcomes", "gram") + self.mean("treatments", "gram")) / 2

    def total(self, table: str, field: str) -> Array:
        if table not in self.sums:
            raise ValueError(f"These moments hold no {table}. Merge them with that table's.")
        return getattr(self.sums[table], field) + getattr(self.errors[table], field)

    def mean(self, table: str, field: str, power: int = 1) -> Array:
        scale = population_scale(self.total(table, "weight"), table in self.residualized) ** power
        total = self.total(table, field)
        scale = scale.reshape(scale.shape + (1,) * (total.ndim - scale.ndim))
        return jnp.sum(scale * total, axis=self.sums[table].weight.ndim - 1)


def moments(data: SeparateLabels, basis: Basis, critic: Basis | None = None) -> Moments:
    """Reduce the rows to the moments of f = αᵀφ(x) and g = βᵀψ(x), in blocks.

    `basis` is φ and `critic` is ψ, which defaults to φ. With r the weight of Appendix I,

        A = mean(r·w·φψᵀ),   b = mean(r·z·ψ),   C = mean(r·ψψᵀ) over both tables.

    The data may hold one table, or a batch: `merge` completes the moments.

    >>> m = ju.moments(data, ju.gaussian_basis(key, data, 20), critic=ju.LinearBasis())
    >>> m.A.shape, m.b.shape, m.C.shape
    ((20, 5), (5,), (5, 5))
    """
    check_data(data)
    basis, critic = as_pytree(basis), None if critic is None else as_pytree(critic)
    sums = {name: table_sums(name, table, basis, critic) for name, table in data.tables().items()}
    return from_sums(sums, data, basis, critic)


def from_sums(
    sums: dict[str, Sums], data: SeparateLabels, basis: Basis, critic: Basis | None
) -> Moments:
    residualized = tuple(name for name, table in data.tables().items() if table.residualized)
    return Moments(sums, _zeros(sums), basis, critic, data.encoding, residualized)


@compiled()
def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


@compiled("name", "parts")
def table_sums(
    name: str,
    table: Table,
    basis: Basis,
    critic: Basis | None,
    part: Array | None = None,
    parts: int = 1,
) -> Sums:
    """One table's sums. With `part`, such as each row's fold, they gain a leading axis for it."""
    columns = table.x.shape[1]
    width = basis_size(basis, columns) + (0 if critic is None else basis_size(critic, columns))
    group = table.population if part is None else 2 * part + table.population
    label, mass = minimax_label(name, table), table.mass

    def block_sums(x: Array, values: Array, with_cross: bool) -> Sums:
        weight, mass, signal = values
        psi = (basis if critic is None else critic)(x).astype(x.dtype)
        phi = psi if critic is None else basis(x).astype(x.dtype)
        cross = gram(phi, signal, psi) if with_cross else None
        return Sums(
            weight.sum(), gram(psi, mass, psi), dot(signal, psi), dot(signal, signal), cross
        )

    def by_group(group: Array, groups: int, with_cross: bool) -> Sums:
        values = jnp.stack([table.weight, mass, mass * label])
        function = partial(block_sums, with_cross=with_cross)
        return sum_groups(function, table.x, values, group, groups, width)

    def general() -> Sums:
        return by_group(group, 2 * parts, name == "treatments")

    def by_sign() -> Sums:
        """With ψ = φ and w = ±1, the Gram matrices of the two signs give both A and C."""
        sums = by_group(2 * group + (label < 0), 4 * parts, False)
        both = jax.tree.map(lambda s: s[::2] + s[1::2], sums)
        return both._replace(cross=sums.gram[::2] - sums.gram[1::2])

    if name == "treatments" and critic is None and not table.residualized:
        sums = lax.cond(_fixed_signs(label) > 0, by_sign, general)
    else:
        sums = general()
    if part is None:
        return sums
    return jax.tree.map(lambda s: s.reshape(parts, 2, *s.shape[1:]), sums)


@jax.custom_jvp
def _fixed_signs(label: Array) -> Array:
    """1 if every label is ±1 and none is being differentiated, since signs have no gradient."""
    return jnp.all(jnp.abs(label) == 1).astype(label.dtype)


_fixed_signs.defjvp(lambda labels, _: (jnp.zeros((), labels[0].dtype),) * 2)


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
        encoding = first.encoding if first.encoding.treated else other.encoding
        first = dataclasses.replace(
            first, sums=sums, errors=errors, encoding=encoding, residualized=residualized
        )
    return first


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
