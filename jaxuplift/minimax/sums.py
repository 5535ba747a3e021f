"""The pass over a table's rows, which gives the sums behind the moments."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxuplift.data.tables import Table
from jaxuplift.minimax.bases import Basis, basis_size
from jaxuplift.minimax.labels import Labelled, Layout, with_labels
from jaxuplift.numerics.blocks import sum_groups, unsharded
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import diagonals, dot, gram
from jaxuplift.numerics.threads import concurrent_map, most_programs
from jaxuplift.numerics.values import Values

MAX_SUMS = 2**27  # numbers in the sums of all populations
# The fewest rows that are worth a program of their own, in all and for each population's sums.
_SPAN_ROWS = 2**16
_SPAN_ROWS_PER_GROUP = 2**13
_WORTH_SIGNS = 2**25  # products in a Gram matrix, from which sparing one is worth compiling for


class Span(NamedTuple):
    start: int
    size: int


class BasisSums(NamedTuple):
    """Those of φ, where it is not the critic ψ."""

    total: Array  # Σ φ
    squares: Array  # Σ φ²
    signal: Array  # Σ l·φ
    overlap: Array | None  # Σ φψᵀ, in the treatment table


class Totals(NamedTuple):
    """The sums against a constant, which a basis may lack and a baseline needs."""

    mass: Array  # Σ 1
    critic: Array  # Σ ψ
    label: Array  # Σ l
    basis: BasisSums | None


class Sums(NamedTuple):
    """Weighted sums over one table, with a leading axis for the population. l is z or w.

    Any axes that l has for treatments and critics come next.
    """

    weight: Array
    gram: Array  # Σ ψψᵀ
    signal: Array  # Σ l·ψ
    noise: Array  # Σ l², with the weights squared
    cross: Array | None = None  # Σ w·φψᵀ, in the treatment table
    loss: Array | None = None  # Σ eeᵀ for e = (d·φ, ỹ), in a summary's outcomes; no such axis
    totals: Totals | None = None  # files up to format 3 have none

    def of_basis(self) -> BasisSums:
        assert self.totals is not None
        same = BasisSums(self.totals.critic, diagonals(self.gram), self.signal, self.gram)
        return self.totals.basis or same

    def raised(self, step: Array) -> "Sums":
        """As if every raw y or 2t had been higher by `step`, which has any axis for treatments."""
        assert self.totals is not None
        leading = self.weight.ndim
        signs = population_signs(self.weight.shape[-1])
        steps = signs.reshape(-1, *[1] * step.ndim) * step[None]

        def times(total: Array) -> Array:
            total = jnp.expand_dims(total, range(leading, leading + step.ndim))
            trailing = total.ndim - leading - step.ndim
            return steps.reshape((1,) * (leading - 1) + steps.shape + (1,) * trailing) * total

        mass, critic, label, basis = self.totals
        if basis is not None:
            basis = basis._replace(signal=basis.signal + times(basis.total))
        overlap = self.of_basis().overlap
        return self._replace(
            signal=self.signal + times(critic),
            cross=None if self.cross is None or overlap is None else self.cross + times(overlap),
            totals=Totals(mass, critic, label + times(mass), basis),
        )


def population_signs(groups: int) -> np.ndarray:
    """What the raw labels of each population are multiplied by: s, if there are two."""
    return np.array([1, -1]) if groups == 2 else np.ones(groups, int)


def sums_by_spans(
    tables: dict[str, Table],
    layout: Layout,
    shifts: dict[str, Array],
    basis: Basis,
    critic: Basis | None,
) -> tuple[dict[str, Sums], dict[str, Sums]]:
    """Each table's sums, from spans that run on several cores, and zeros of the same shapes."""
    jobs = [(name, span) for name in tables for span in _spans(len(tables[name].x), layout)]

    def of_span(job: tuple[str, Span]) -> Sums:
        name, span = job
        return _span_sums(name, tables[name], layout, shifts.get(name), basis, critic, *span)

    parts: dict[str, list[Sums]] = {name: [] for name in tables}
    for (name, _), sums in zip(jobs, concurrent_map(of_span, jobs), strict=True):
        parts[name].append(sums)
    return _totals(parts)


def _spans(rows: int, layout: Layout) -> list[Span]:
    """Equal parts of a table, for a program each."""
    wanted = rows // max(_SPAN_ROWS, _SPAN_ROWS_PER_GROUP * layout.groups)
    size = -(-rows // min(max(wanted, 1), most_programs()))
    return [Span(start, size) for start in range(0, rows, size)]


@compiled("name", "layout", "size")
def _span_sums(
    name: str,
    table: Table,
    layout: Layout,
    shift: Array | None,
    basis: Basis,
    critic: Basis,
    start: int,
    size: int,
) -> Sums:
    return table_sums(name, table, layout, shift, basis, critic, span=Span(start, size))


@compiled()
def _totals(parts: dict[str, list[Sums]]) -> tuple[dict[str, Sums], dict[str, Sums]]:
    sums = {name: functools.reduce(optax.tree.add, terms) for name, terms in parts.items()}
    return sums, optax.tree.zeros_like(sums)


def _within(rows: Labelled, span: Span) -> Labelled:
    """The last span steps back to end at the last row, and gives no weight to rows before it."""
    if span.size == len(rows.x):
        return rows
    first = jnp.minimum(span.start, len(rows.x) - span.size)
    rows = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, first, span.size), rows)
    is_own = first + jnp.arange(span.size) >= span.start
    return rows._replace(weight=rows.weight * is_own, mass=rows.mass * is_own)


def table_sums(
    name: str,
    table: Table,
    layout: Layout,
    shift: Array | None,
    basis: Basis,
    critic: Basis | None,
    part: Values | None = None,
    parts: int = 1,
    span: Span | None = None,
) -> Sums:
    """One table's sums. With `part`, such as each row's fold, they gain a leading axis for it."""
    table = unsharded(table)
    rows = with_labels(name, table, layout, shift)
    x, label, group, weight, mass, noise = rows if span is None else _within(rows, span)
    groups = layout.groups * parts
    axes = label.shape[1:]
    labels = label[0].size
    group = group if part is None else layout.groups * part + group
    width = sum(basis_size(one, x.shape[1]) for one in (basis, critic) if one is not None)
    if groups * labels * width**2 > MAX_SUMS:
        raise ValueError(
            f"{layout.groups:,} populations with {width:,} basis functions are past the limit of "
            f"{MAX_SUMS:,} sums. Call residualize first: its labels need no sums per population."
        )

    def block_sums(x: Array, values: Array, with_cross: bool) -> Sums:
        weight, mass = values[:2]
        signal, noise = jnp.split(values[2:], 2)
        psi = (basis if critic is None else critic)(x).astype(x.dtype).T
        phi = psi if critic is None else basis(x).astype(x.dtype).T
        cross = jnp.stack([gram(phi, one, psi, 1) for one in signal]) if with_cross else None

        def against(features: Array) -> tuple[Array, Array]:
            """Their sums, and those of their products with the label."""
            sums = dot(features, values[1 : 2 + labels].T).T
            return sums[0], sums[1:].reshape(*axes, -1)

        of_basis = None
        if critic is not None:
            total, products = against(phi)
            overlap = gram(phi, mass, psi, 1) if with_cross else None
            of_basis = BasisSums(total, dot(phi**2, mass), products, overlap)
        total, products = against(psi)
        return Sums(
            weight=weight.sum(),
            gram=gram(psi, mass, psi, 1),
            signal=products,
            noise=noise.sum(axis=1).reshape(axes),
            cross=None if cross is None else cross.reshape(*axes, *cross.shape[1:]),
            totals=Totals(mass.sum(), total, signal.sum(axis=1).reshape(axes), of_basis),
        )

    def by_group(group: Values, groups: int, with_cross: bool) -> Sums:
        signal, scatter = (part.reshape(len(x), -1).T for part in (label, noise))
        values = jnp.vstack([weight, mass, mass[None] * signal, mass[None] ** 2 * scatter])
        function = functools.partial(block_sums, with_cross=with_cross)
        return sum_groups(function, x, values, group, groups, width)

    def general() -> Sums:
        return by_group(group, groups, name == "treatments")

    def by_sign() -> Sums:
        """With ψ = φ and w = ±1, the Gram matrices of the two signs give both A and C."""
        sums = by_group(2 * group + (label < 0), 2 * groups, False)
        both = jax.tree.map(lambda s: s[::2] + s[1::2], sums)
        return both._replace(cross=sums.gram[::2] - sums.gram[1::2])

    is_raw_flag = not (axes or layout.doses or layout.groups == 1 or table.residualized)
    if name == "treatments" and critic is None and is_raw_flag and len(x) * width**2 > _WORTH_SIGNS:
        sums = lax.cond(_fixed_signs(label) > 0, by_sign, general)
    else:
        sums = general()
    if part is None:
        return sums
    return jax.tree.map(lambda s: s.reshape(parts, layout.groups, *s.shape[1:]), sums)


@jax.custom_jvp
def _fixed_signs(label: Array) -> Array:
    """1 if every label is ±1 and none is being differentiated, since signs have no gradient."""
    return jnp.all(jnp.abs(label) == 1).astype(label.dtype)


_fixed_signs.defjvp(lambda labels, _: (jnp.zeros((), labels[0].dtype),) * 2)
