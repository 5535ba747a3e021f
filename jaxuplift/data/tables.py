"""The two tables, as one pytree."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.design import Design, TreatmentSide
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.source import InMemory, Source
from jaxuplift.numerics.fixed_effects import Factors, factors
from jaxuplift.numerics.linalg import as_counts
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import Tree, Values, local, pick, xp

if TYPE_CHECKING:
    from jaxuplift.stages.rates.result import Rates
    from jaxuplift.stages.rows import CrossFit

TABLES = ("outcomes", "treatments")
FEW_POPULATIONS = 16  # up to so many are each large enough to be examined alone
_STATIC = {"static": True}  # marks a field as the structure of a pytree, and not a leaf


class RowRates(NamedTuple):
    """The rates π(x, k) at each row's x, as they would be if x told nothing about k."""

    own: Values  # (rows, treatments): of the row's own population
    centre: Values  # (rows, treatments): their mean over the populations
    variance: Values  # (rows, treatments, treatments): their covariance over the populations
    with_overall: Values  # the same shape: the covariance of the overall rates with them

    def apart(self) -> Values:
        """How far the row's own population departs from the others, at its x."""
        return self.own - self.centre


class LeverLabels(NamedTuple):
    """What `residualize` puts in the place of the population's sign, beyond the paper's case."""

    lever: Values  # (rows, treatments)
    contrast: Values  # the same shape: the lever, whitened to the size of a sign
    response: Values  # (rows, contrasts, treatments): unbiased for E[contrast·t̃]


class Table(NamedTuple):
    """The rows of one table, or a batch of them. Each field that is present has one entry per row.

    A report is a table too. Its rows are the cells, its label their rates, and its weight their
    people.
    """

    x: Values  # (rows, features)
    label: Values  # y; or t, which is rows by treatments if there are several
    population: Values  # a position in the encoding's populations
    weight: Values
    cluster: Values | None = None

    # What else was read.
    controls: Values | None = None  # (rows, controls)
    strata: Values | None = None  # (rows, strata): positions among their levels
    unit: Values | None = None  # with strata and no cells: a position among `units`, or -1
    cell: Values | None = None  # an outcome row's cell in the report, or -1 for no treatment data
    noise: Values | None = None  # in a report, the variance of each rate
    # In a panel, whether an outcome row's cell is tested. On the treatment side it is the user's
    # mark, or if the encoding names none, whether there was any exposure.
    tested: Values | None = None

    # What `reweight`, `residualize` and `with_nuisances` attach.
    density_ratio: Values | None = None  # p(x) / p_k(x)
    mean: Values | None = None  # E[label | x], out of fold
    share: Values | None = None  # in the paper's case, P(population 0 | x), out of fold
    gap: Values | None = None  # and π_0(x) - π_1(x)
    known: RowRates | None = None  # the rates that the user has given
    levers: LeverLabels | None = None

    # What a source adds to the rows of a table that is not loaded.
    identity: Values | None = None  # a random word, which decides the row's fold
    copies: Values | None = None  # in the sample, how many of the table's rows each stands for
    place: Values | None = None  # see `Source`

    @property
    def mass(self) -> Values:
        """The weight, times any density ratio."""
        return self.weight if self.density_ratio is None else self.weight * self.density_ratio

    @property
    def sign(self) -> Values:
        """s: +1 for population 0 and -1 for population 1."""
        return (1 - 2 * self.population).astype(self.x.dtype)

    @property
    def residualized(self) -> bool:
        return self.mean is not None and self.share is not None

    def residuals(self) -> tuple[Values, Values, Values]:
        """The label and s, each less its mean given x, and v(x), the variance of s given x."""
        assert self.mean is not None
        assert self.share is not None
        centre = 2 * self.share - 1
        return self.label - self.mean, self.sign - centre, 1 - centre**2

    def lever(self) -> Values:
        """s̃·δ: how far the population moves the chance of treatment, so ỹ per unit of uplift."""
        assert self.gap is not None
        return self.residuals()[1] * self.gap / 2

    def counted(self) -> "Table":
        """The rows as a regression takes them.

        x holds the features and then the controls. The weights are *counts*: the mass, scaled to
        sum to the effective number of rows.
        """
        rows = local(self)
        x = rows.x if rows.controls is None else xp.concatenate([rows.x, rows.controls], axis=1)
        return rows._replace(
            x=x,
            label=xp.asarray(rows.label, float),
            weight=as_counts(xp.asarray(rows.mass, float)),
            controls=None,
            density_ratio=None,
        )

    def from_places(self, values: Tree) -> Tree:
        """At each row, its place's entry of values that a source has given `by_place`."""
        return values if self.place is None else pick(values, self.place)

    def is_matched(self) -> Values:
        """Whether the treatment side has each row's cell or unit."""
        matched = xp.ones(len(self.weight), bool)
        for position in (self.cell, self.unit):
            if position is not None:
                matched = matched & (position >= 0)
        return matched

    def unit_or_population(self) -> Values:
        """What has a rate of its own, among treatment rows."""
        return self.population if self.unit is None else xp.maximum(self.unit, 0)

    def within(self, encoding: Encoding) -> Factors:
        """The strata, as factors over these rows and weights."""
        levels = [len(stratum.levels) for stratum in encoding.effective_strata()]
        codes = [] if self.strata is None else [*self.strata.T]
        return factors(codes, levels, self.weight)._replace(copies=self.copies)


class Data(abc.ABC):
    """An outcome table and a treatment side, whether or not the tables are loaded."""

    encoding: Encoding
    sample: "SeparateLabels"  # the rows that are in memory
    fitted: "CrossFit | None"

    @abc.abstractmethod
    def source(self, name: str) -> Source[Table]:
        """That of the outcomes, or of the treatments."""

    @abc.abstractmethod
    def check_readable(self, key: Array | None) -> None:
        """Refuse a table that has changed since it was read, or that a trace cannot read."""

    @abc.abstractmethod
    def with_progress(self, shown: bool) -> "Data":
        """With or without a progress bar for each pass over a table."""

    @abc.abstractmethod
    def with_fitted(self, fitted: "CrossFit") -> Self:
        """With nuisances for later calls to use."""

    @abc.abstractmethod
    def with_design(self, design: Design) -> Self:
        """The same rows, compared in another way. Any nuisances are dropped."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class SeparateLabels(Data):
    """An outcome table and a treatment side. Build it with `separate_labels` or `from_frames`."""

    outcomes: Table | None
    treatments: Table | None  # rows, or the cells of a report
    encoding: Encoding = dataclasses.field(metadata=_STATIC)
    design: Design = dataclasses.field(metadata=_STATIC)
    side: TreatmentSide = dataclasses.field(metadata=_STATIC)
    clusters: int = dataclasses.field(default=0, metadata=_STATIC)
    rates: "Rates | None" = None  # the result of `fit_rates`, in place of the treatment table
    fitted: "CrossFit | None" = None  # the nuisances, after `cross_fit`
    # The `treatment_checksum` when a lever was fitted, to tell whether it is still of these rows.
    lever_checksum: Values | None = None
    # Whether each population lies within one cluster, so that folds must cut through clusters.
    nested: bool = dataclasses.field(default=False, metadata=_STATIC)
    # With strata, what has a rate of its own: a population and its nested and crossed levels.
    units: Values | None = None
    # The part of the outcomes' weight whose population or level the other side lacks.
    dropped: float = dataclasses.field(default=0.0, metadata=_STATIC)

    def __repr__(self) -> str:
        shapes = [f"{name} {np.shape(table.x)}" for name, table in self.tables().items()]
        shapes += ["fitted rates"] * (self.rates is not None)
        labels = checks.show(self.encoding.populations)[1:-1]
        return f"SeparateLabels({', '.join(shapes)}, populations ({labels}))"

    @property
    def sample(self) -> "SeparateLabels":  # type: ignore[override]
        return self

    def source(self, name: str) -> Source[Table]:
        return InMemory(local(self.table_of(name)))

    def check_readable(self, key: Array | None) -> None:
        pass

    def with_progress(self, shown: bool) -> "SeparateLabels":
        return self

    def with_fitted(self, fitted: "CrossFit") -> Self:
        return dataclasses.replace(self, fitted=fitted, lever_checksum=self.treatment_checksum())

    def with_design(self, design: Design) -> Self:
        return dataclasses.replace(self, design=design, fitted=None, lever_checksum=None)

    def treatment_checksum(self) -> Values | None:
        """Of the bits of the treatments and their weights, so that it is exact in any program."""
        if self.treatments is None:
            return None
        values = local((self.treatments.weight, self.treatments.label))
        bits = xp.concatenate([part.astype(np.float32).ravel() for part in values]).view(np.uint32)
        odd = 2 * xp.arange(len(bits), dtype=np.uint32) + 1
        return checks.on_device(xp.sum((bits ^ (bits >> 16)) * odd, dtype=np.uint32), np.uint32)

    def people(self) -> dict[str, Table]:
        """The tables whose rows are a sample of people, and not the cells of a report."""
        tables = self.tables().items()
        return {name: rows for name, rows in tables if name == "outcomes" or self.side.has_people}

    def tables(self) -> dict[str, Table]:
        """The tables that are present, by name."""
        return {name: getattr(self, name) for name in TABLES if getattr(self, name) is not None}

    def table_of(self, name: str) -> Table:
        return self.tables()[name]

    def map(self, change: Callable[[str, Table], Table]) -> "SeparateLabels":
        changed: dict[str, Any] = {name: change(name, t) for name, t in self.tables().items()}
        return dataclasses.replace(self, **changed, fitted=None, lever_checksum=None)

    def with_fields(self, name: str, **fields: Values | LeverLabels | None) -> "SeparateLabels":
        """The data with these fields of one table replaced."""
        return self.map(lambda each, table: table._replace(**fields) if each == name else table)  # type: ignore[arg-type]

    def both(self) -> tuple[Table, Table]:
        if self.outcomes is None or self.treatments is None:
            raise ValueError("This needs both tables, but the data hold only one.")
        return self.outcomes, self.treatments

    def outcome_table(self) -> Table:
        """The outcomes, of data that also have a treatment side: rows, cells or fitted rates."""
        return self.both()[0] if self.rates is None or self.outcomes is None else self.outcomes

    @property
    def has_cells(self) -> bool:
        return self.treatments is not None and self.treatments.noise is not None

    @property
    def is_papers_case(self) -> bool:
        """Two populations, one treatment, and rows with only the same features in both tables."""
        encoding = self.encoding
        plain = encoding.shared_names is None and not encoding.control_names
        plain = plain and self.rates is None and not self.has_cells and not encoding.strata
        return plain and (len(encoding.populations), len(encoding.treatments)) == (2, 1)


def sample_of(data: Data) -> SeparateLabels:
    """The rows that are in memory, of an argument that must be data."""
    if not isinstance(data, Data):
        raise ValueError(f"Expected data from separate_labels, not {type(data).__name__}.")
    return data.sample


def check_data(data: Data) -> None:
    """Refuse anything but data in memory."""
    if sample_of(data) is not data:
        raise checks.needs_memory()


def check_complete(data: SeparateLabels, fewest: int = 1) -> None:
    """Refuse data that cannot be fitted on their own, as a batch or a subset may be."""
    check_data(data)
    labels = data.encoding.populations
    for name, table in data.tables().items():
        if is_traced((table.weight, table.population)):
            continue
        counted = np.asarray(table.population)[np.asarray(table.weight) > 0]
        sizes = np.bincount(counted, minlength=len(labels))
        needed = fewest if name in data.people() else 1
        # Among many populations some may be small, or absent from a holdout.
        if len(labels) > 2 and np.count_nonzero(sizes) > 1 and sizes.sum() >= 2 * needed:
            continue
        if sizes.min() < needed:
            raise ValueError(
                f"The sample of population {labels[sizes.argmin()]!r} in {name} is empty or too "
                f"small: it has {sizes.min()} row(s) of positive weight, and needs {needed}."
            )
