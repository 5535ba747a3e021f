"""The moments A, b and C: all that the minimax objective needs to know about the rows."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.sampling import pad
from jaxuplift.data.tables import Data, SeparateLabels, Table, sample_of
from jaxuplift.minimax.bases import Basis, as_pytree, basis_size, concatenate
from jaxuplift.minimax.labels import (
    Labelled,
    Layout,
    labelled_tables,
    population_scale,
    residualized,
    with_labels,
)
from jaxuplift.minimax.learned import PerTreatment
from jaxuplift.numerics.blocks import gathered, round_size, sum_groups, unsharded
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import gram, ratio
from jaxuplift.numerics.settings import own_settings
from jaxuplift.numerics.threads import concurrent_map, most_programs
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Values, length, pick

MAX_SUMS = 2**27  # numbers in the sums of all populations
_PADDED_NUMBERS = 2**19  # in x: a larger table is not worth copying to share its program
# The fewest rows that are worth a program of their own, in all and for each population's sums.
_SPAN_ROWS = 2**16
_SPAN_ROWS_PER_GROUP = 2**13


class Span(NamedTuple):
    start: int
    size: int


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Moments:
    """Raw sums per table and population. `.A`, `.b` and `.C` normalise them when asked.

    Several treatments stack their blocks of A. With more than two populations, each has a critic
    of its own, or on the lever each treatment has, and A and b have a leading axis for the critic.
    """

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
        cross = self._contrast("treatments", "cross")
        treatments = len(self.encoding.treatments)
        if treatments == 1:
            return cross
        if self.groups == 1:
            cross = cross.swapaxes(-4, -3)  # the critics go before the treatments
        return cross.reshape(*cross.shape[:-3], -1, cross.shape[-1])

    @property
    def b(self) -> Array:
        """The mean over outcome rows of r·z·ψ."""
        return self._contrast("outcomes", "signal")

    @property
    def C(self) -> Array:
        """The mean of r·ψψᵀ, with each table counting half."""
        return (self.mean("outcomes", "gram") + self.mean("treatments", "gram")) / 2

    @property
    def groups(self) -> int:
        return next(iter(self.sums.values())).weight.shape[-1]

    def of(self, table: str) -> Sums:
        if table not in self.sums:
            raise ValueError(f"These moments hold no {table}. Merge them with that table's.")
        return self.sums[table]

    def total(self, table: str, field: str) -> Array:
        return getattr(self.of(table), field) + getattr(self.errors[table], field)

    @own_settings()
    def mean(self, table: str, field: str, power: int = 1) -> Array:
        scale = population_scale(self.total(table, "weight"), table in self.residualized) ** power
        total = self.total(table, field)
        return jnp.sum(_along(scale, total) * total, axis=scale.ndim - 1)

    @own_settings()
    def _contrast(self, table: str, field: str) -> Array:
        """The paper's mean, or each population's own less that of all, times √ω."""
        if self.groups <= 2:
            return self.mean(table, field)
        total = self.total(table, field)
        weight = self.total("outcomes", "weight")
        share = ratio(weight, weight.sum(axis=-1, keepdims=True))
        omega = share / (2 * (1 - jnp.sum(share**2, axis=-1, keepdims=True)))
        means = ratio(total, _along(self.total(table, "weight"), total))
        overall = jnp.sum(_along(share, means) * means, axis=share.ndim - 1, keepdims=True)
        root = jnp.where(omega > 0, jnp.sqrt(jnp.where(omega > 0, omega, 1)), 0)
        return _along(root, means) * (means - overall)


def _along(leading: Values, array: Array) -> Array:
    """Line an array up with the leading axes of another."""
    return jnp.reshape(leading, leading.shape + (1,) * (array.ndim - leading.ndim))


def moments(data: Data, basis: Basis, critic: Basis | None = None) -> Moments:
    """Reduce the rows to the moments of f = αᵀφ(x) and g = βᵀψ(x), in blocks.

    `basis` is φ and `critic` is ψ, which defaults to φ. With r the weight of Appendix I,

        A = mean(r·w·φψᵀ),   b = mean(r·z·ψ),   C = mean(r·ψψᵀ) over both tables.

    The data may hold one table, or a batch: `merge` completes the moments.

    Args:
        data: the result of `separate_labels` or `from_frames`.
        basis: φ, the features of the uplift f.
        critic: ψ, the features of the critic g. It defaults to the basis.

    Returns:
        `Moments`, for `solve`, `merge` or `save`.

    >>> m = ju.moments(data, ju.gaussian_basis(key, data, 20), critic=ju.LinearBasis())
    >>> m.A.shape, m.b.shape, m.C.shape
    ((20, 5), (5,), (5, 5))
    """
    sample = sample_of(data)
    if sample is not data:
        return _of_all_rows(data, basis, critic)
    rows, layout = labelled_tables(sample)
    rows = {
        name: pad(s, round_size(len(s.x))) if s.x.size < _PADDED_NUMBERS else s
        for name, s in rows.items()
    }
    return moments_of(sample, rows, layout, basis, critic)


def _of_all_rows(data: Data, basis: Basis, critic: Basis | None) -> Moments:
    """The sample's moments, with the sums of any table that it does not hold whole."""
    host_only("On a table that is not loaded, the closed form", basis, critic)
    encoding = data.encoding
    if encoding.strata or encoding.shared_names is not None or data.sample.rates:
        raise checks.needs_memory("The closed form with strata, periods, rates or extra features")
    data.check_readable(None)
    of_sample = moments(data.sample, basis, critic)
    bases = of_sample.basis, of_sample.critic
    tables, layout = labelled_tables(data.sample)

    def of_batch(name: str, batch: Table) -> Sums:
        rows = pad(batch._replace(x=encoding.pooled(batch.x)), round_size(len(batch.x)))
        sums, _ = _sums_by_spans({name: rows}, layout, *bases)
        return jax.tree.map(lambda part: np.asarray(part, float), sums[name])

    sources = {name: data.source(name) for name in tables}
    exact = {
        name: source.sum(functools.partial(of_batch, name))
        for name, source in sources.items()
        if not source.is_whole
    }
    return dataclasses.replace(of_sample, sums=of_sample.sums | checks.tree_on_device(exact))


def moments_of(
    data: SeparateLabels,
    tables: dict[str, Table],
    layout: Layout,
    basis: Basis,
    critic: Basis | None,
) -> Moments:
    """`moments`, of the data's tables after any padding."""
    basis, critic = as_bases(basis, critic)
    sums, no_errors = _sums_by_spans(gathered(tables), layout, basis, critic)
    return Moments(sums, no_errors, basis, critic, data.encoding, residualized(data))


def _sums_by_spans(
    tables: dict[str, Table], layout: Layout, basis: Basis, critic: Basis | None
) -> tuple[dict[str, Sums], dict[str, Sums]]:
    """Each table's sums, from spans that run on several cores, and zeros of the same shapes."""
    jobs = [(name, span) for name in tables for span in _spans(len(tables[name].x), layout)]

    def of_span(job: tuple[str, Span]) -> Sums:
        name, span = job
        return _span_sums(name, tables[name], layout, basis, critic, *span)

    parts: dict[str, list[Sums]] = {name: [] for name in tables}
    for (name, _), sums in zip(jobs, concurrent_map(of_span, jobs), strict=True):
        parts[name].append(sums)
    return _totals(parts)


def as_bases(basis: Basis, critic: Basis | None) -> tuple[Basis, Basis | None]:
    """The bases that `fit` has learned for several treatments go side by side."""

    def flat(given: Basis) -> Basis:
        if not isinstance(given, PerTreatment):
            return as_pytree(given)
        return concatenate(*(pick(given.bases, j) for j in range(length(given.bases))))

    return flat(basis), None if critic is None else flat(critic)


def _spans(rows: int, layout: Layout) -> list[Span]:
    """Equal parts of a table, for a program each."""
    wanted = rows // max(_SPAN_ROWS, _SPAN_ROWS_PER_GROUP * layout.groups)
    size = -(-rows // min(max(wanted, 1), most_programs()))
    return [Span(start, size) for start in range(0, rows, size)]


@compiled("name", "layout", "size")
def _span_sums(
    name: str, table: Table, layout: Layout, basis: Basis, critic: Basis, start: int, size: int
) -> Sums:
    return table_sums(name, table, layout, basis, critic, span=Span(start, size))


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
    basis: Basis,
    critic: Basis | None,
    part: Values | None = None,
    parts: int = 1,
    span: Span | None = None,
) -> Sums:
    """One table's sums. With `part`, such as each row's fold, they gain a leading axis for it."""
    table = unsharded(table)
    rows = with_labels(name, table, layout)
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
        return Sums(
            weight.sum(),
            gram(psi, mass, psi, 1),
            jnp.stack([jnp.sum(psi * one[None], axis=1) for one in signal]).reshape(*axes, -1),
            noise.sum(axis=1).reshape(axes),
            None if cross is None else cross.reshape(*axes, *cross.shape[1:]),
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
    if name == "treatments" and critic is None and is_raw_flag:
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
