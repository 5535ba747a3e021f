"""The moments A, b and C: all that the minimax objective needs to know about the rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.sampling import pad
from jaxuplift.data.tables import Data, SeparateLabels, Table, sample_of
from jaxuplift.minimax.bases import Basis, as_pytree, concatenate
from jaxuplift.minimax.labels import (
    LABEL_SCALES,
    Layout,
    label_shifts,
    labelled_tables,
    population_scale,
    residualized,
)
from jaxuplift.minimax.learned import PerTreatment
from jaxuplift.minimax.sums import Sums, sums_by_spans
from jaxuplift.numerics.blocks import gathered, round_size
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.settings import own_settings
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Values, length, pick

_PADDED_NUMBERS = 2**19  # in x: a larger table is not worth copying to share its program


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
    # What has been taken from y and from doses before they were summed. `A` and `b` put it back.
    shifts: dict[str, Array] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        shapes = [f"{name} {np.shape(sums.gram)}" for name, sums in self.sums.items()]
        return f"Moments({', '.join(shapes)})"

    @property
    def A(self) -> Array:
        """The mean over treatment rows of r·w·φψᵀ."""
        cross = self.about({})._contrast("treatments", "cross")
        treatments = len(self.encoding.treatments)
        if treatments == 1:
            return cross
        if self.groups == 1:
            cross = cross.swapaxes(-4, -3)  # the critics go before the treatments
        return cross.reshape(*cross.shape[:-3], -1, cross.shape[-1])

    @property
    def b(self) -> Array:
        """The mean over outcome rows of r·z·ψ."""
        return self.about({})._contrast("outcomes", "signal")

    @property
    def C(self) -> Array:
        """The mean of r·ψψᵀ, with each table counting half."""
        return (self.mean("outcomes", "gram") + self.mean("treatments", "gram")) / 2

    @property
    def groups(self) -> int:
        return next(iter(self.sums.values())).weight.shape[-1]

    @own_settings()
    def about(self, shifts: dict[str, Array]) -> "Moments":
        """The same moments with other `shifts`. A table that has none gets the paper's labels."""
        sums = dict(self.sums)
        errors = dict(self.errors)
        for name in self.sums.keys() & (self.shifts.keys() | shifts.keys()):
            unit, papers_shift = LABEL_SCALES[name]
            step = jnp.asarray(
                unit * (self.shifts.get(name, papers_shift) - shifts.get(name, papers_shift))
            )
            sums[name] = sums[name].raised(step)
            errors[name] = errors[name].raised(step)
        kept = {name: shift for name, shift in shifts.items() if name in sums}
        return dataclasses.replace(self, sums=sums, errors=errors, shifts=kept)

    def whole(self, table: str) -> Sums:
        """Its sums, with what rounding has dropped."""
        return jax.tree.map(jnp.add, self.of(table), self.errors[table])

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
        return contrasts(ratio(total, _along(self.total(table, "weight"), total)), self.shares())

    def shares(self) -> Array:
        """Each population's weight: a half, if there are two, or its share of the outcomes."""
        weight = self.total("outcomes", "weight")
        if self.groups == 2:
            return jnp.full_like(weight, 0.5)
        return ratio(weight, weight.sum(axis=-1, keepdims=True))


def critic_weights(share: Array) -> Array:
    """ω, for the critic of each population. With it, two equal populations give the paper's J."""
    return share / (2 * (1 - jnp.sum(share**2, axis=-1, keepdims=True)))


def contrasts(means: Array, share: Array) -> Array:
    """Each population's means less those of all, times √ω."""
    omega = critic_weights(share)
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
    if data.fitted is not None:
        raise checks.needs_memory("The closed form after cross_fit")
    data.check_readable(None)
    of_sample = moments(data.sample, basis, critic)
    given = of_sample.shifts, of_sample.basis, of_sample.critic
    tables, layout = labelled_tables(data.sample)

    def of_batch(name: str, batch: Table) -> Sums:
        rows = pad(batch._replace(x=encoding.pooled(batch.x)), round_size(len(batch.x)))
        sums, _ = sums_by_spans({name: rows}, layout, *given)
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
    tables = gathered(tables)
    shifts = label_shifts(tables, layout)
    sums, no_errors = sums_by_spans(tables, layout, shifts, basis, critic)
    return Moments(sums, no_errors, basis, critic, data.encoding, residualized(data), shifts=shifts)


def as_bases(basis: Basis, critic: Basis | None) -> tuple[Basis, Basis | None]:
    """The bases that `fit` has learned for several treatments go side by side."""

    def flat(given: Basis) -> Basis:
        if not isinstance(given, PerTreatment):
            return as_pytree(given)
        return concatenate(*(pick(given.bases, j) for j in range(length(given.bases))))

    return flat(basis), None if critic is None else flat(critic)


def bare(moments: Moments) -> Moments:
    """The moments without their bases and labels, so that others can share their programs."""
    encoding = Encoding((), (), treatments=tuple(range(len(moments.encoding.treatments))))
    return dataclasses.replace(moments, basis=None, critic=None, encoding=encoding)
